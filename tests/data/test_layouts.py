"""Each kind of data set that people have, made here with its samples known beforehand."""

import gzip
import json
import lzma
import os
import subprocess
import unicodedata

import pytest

from tests.support.shards import (
    contents,
    flat_png,
    named_contents,
    open_labelled,
    open_samples,
    tar_bytes,
    write_labelled,
    write_tar,
)
from vitscale import UserError


def labels(samples):
    return [label for _, label in contents(samples)]


def messages(samples):
    return "\n".join(map(str, samples.problems))


def timm_set(folder, side_file="_info.json"):
    """Both splits' keys start from 0. label_12k is the label less 2."""
    shards = {"train": [[0, 1, 2], [3, 4]], "validation": [[4, 1]]}
    splits = {}
    for split, parts in shards.items():
        names = [f"in22k-{split}-{number:04d}.tar" for number in range(len(parts))]
        for name, part in zip(names, parts, strict=True):
            members = []
            for key, label in enumerate(part):
                about = json.dumps({"label": label, "label_12k": label - 2}).encode()
                members += [(f"{key}.cls", b"%d" % label), (f"{key}.jpg", b"image %d" % label)]
                members += [(f"{key}.json", about)]
            write_tar(folder / name, members)
        lengths = list(map(len, parts))
        splits[split] = {"filenames": names, "shard_lengths": lengths, "num_samples": sum(lengths)}
    (folder / side_file).write_text(json.dumps({"splits": splits}))
    return folder


@pytest.mark.parametrize("side_file", ["_info.json", "info.json"])
def test_timms_two_splits_in_one_folder(side_file, tmp_path):
    train, val, classes = open_labelled(
        timm_set(tmp_path, side_file), tmp_path, task="single_label"
    )
    assert (labels(train), labels(val), classes) == ([0, 1, 2, 3, 4], [4, 1], 5)
    assert not train.problems + val.problems


def test_timms_second_label_skips_where_it_is_negative(tmp_path):
    train, val, classes = open_labelled(timm_set(tmp_path), tmp_path, label_field="json.label_12k")
    assert contents(train) == [(b"image 2", 0), (b"image 3", 1), (b"image 4", 2)]
    assert (labels(val), classes, train.key(0), train.problems) == ([2], 3, "2.jpg", [])
    assert "2 samples are skipped" in " ".join(train.notes)


def test_splits_that_only_the_side_file_tells_apart(tmp_path):
    write_labelled(tmp_path / "a.tar", [1]), write_labelled(tmp_path / "b.tar", [2])
    splits = {"train": {"filenames": ["b.tar"]}, "validation": {"filenames": ["a.tar"]}}
    (tmp_path / "_info.json").write_text(json.dumps({"splits": splits}))
    assert labels(open_samples(tmp_path)) == [2]
    with pytest.raises(UserError, match="several splits"):
        open_samples(tmp_path / "*.tar")


def test_a_shard_that_a_side_file_lists_must_be_there_unless_a_glob_says_otherwise(tmp_path):
    (timm_set(tmp_path) / "in22k-train-0001.tar").unlink()
    with pytest.raises(UserError, match=r"train-0001\.tar is missing, though _info\.json lists"):
        open_samples(tmp_path)
    assert len(open_samples(tmp_path, role="val")) == 2
    assert len(open_samples(tmp_path / "*train*")) == 3


def img2dataset(folder):
    for number, keys in enumerate([[0, 1, 4], [], [7]]):
        members = []
        for key in keys:
            about = json.dumps({"url": "u", "status": "success", "exif": {"Make": "x"}}).encode()
            members += [(f"{key:09d}.jpg", b"%d" % key), (f"{key:09d}.json", about)]
            members += [(f"{key:09d}.txt", b"a caption")]
        write_tar(folder / f"{number:05d}.tar", members)
        (folder / f"{number:05d}.parquet").write_bytes(b"PAR1")
        stats = {"count": 10, "successes": len(keys)}
        (folder / f"{number:05d}_stats.json").write_text(json.dumps(stats))
    return folder


def test_img2datasets_shards_serve_without_labels(tmp_path):
    samples = open_samples(img2dataset(tmp_path))
    assert contents(samples) == [(b"0", -1), (b"1", -1), (b"4", -1), (b"7", -1)]
    assert not samples.problems


def test_a_supervised_run_on_them_lists_the_fields(tmp_path):
    fields = "jpg, json, txt, json.status, json.url, json.exif.Make"
    with pytest.raises(UserError, match=f"have no labels.*The fields found are: {fields}"):
        open_labelled(img2dataset(tmp_path))


@pytest.mark.parametrize(
    ("side_file", "content"),
    [
        ("0_stats.json", {"successes": 3}),
        ("sizes.json", {"0.tar": 3}),
        ("_info.json", {"splits": {"train": {"filenames": ["0.tar"], "shard_lengths": [3]}}}),
        ("index.json", {"wids_version": 1, "shardlist": [{"url": "0.tar", "nsamples": 3}]}),
    ],
)
def test_a_side_files_count_is_verified_and_not_trusted(side_file, content, tmp_path, caplog):
    write_labelled(tmp_path / "0.tar", [0, 1])
    (tmp_path / side_file).write_text("\ufeff" + json.dumps(content))
    assert len(open_labelled(tmp_path)[0]) == 2
    assert f"0.tar has 2 samples, but {side_file} says 3" in caplog.text


@pytest.mark.parametrize("content", ["{", "[1]", '{"0.tar": "many"}'])
def test_another_tools_damaged_side_file_is_named_and_stops_nothing(content, tmp_path):
    write_labelled(tmp_path / "0.tar", [0, 1])
    (tmp_path / "sizes.json").write_text(content)
    samples = open_samples(tmp_path)
    assert len(samples) == 2
    assert "sizes.json can't be understood" in messages(samples)


def test_open_clips_sources_are_joined_with_two_colons(tmp_path):
    for name, parts in {"a": [[0], [1, 2]], "b": [[3]]}.items():
        for number, part in enumerate(parts):
            write_labelled(tmp_path / name / f"{number:02d}.tar", part)
        sizes = {f"{number:02d}.tar": len(part) for number, part in enumerate(parts)}
        (tmp_path / name / "sizes.json").write_text(json.dumps(sizes))
    samples = open_samples(f"{tmp_path}/a/{{00..01}}.tar::{tmp_path}/b/00.tar")
    assert (labels(samples), samples.problems) == ([0, 1, 2, 3], [])


def clip_benchmark(folder):
    names = [f"class {n}" for n in range(9)] + ["missile", "missile"]
    for split, shards in ("train", range(11)), ("test", [10, 3]):
        for number, label in enumerate(shards):
            members = [("s0.cls", b"%d" % label), ("s0.webp", b"image")]
            write_tar(folder / split / f"{number}.tar", members)
        (folder / split / "nshards.txt").write_text(f"{len(shards)}\n")
    (folder / "classnames.txt").write_text("\r\n".join(names) + "\r\n")
    return folder


@pytest.mark.parametrize(("train", "val"), [("train", "test"), ("", ""), ("train/*.tar", "test")])
def test_clip_benchmarks_numbered_shards_and_class_names(train, val, tmp_path):
    train, val, classes = open_labelled(
        clip_benchmark(tmp_path) / train, tmp_path / val, task="single_label"
    )
    assert (labels(train), labels(val), classes) == (list(range(11)), [10, 3], 11)
    assert train.class_names[8:] == ["class 8", "missile", "missile (2)"]


def test_fewer_shards_than_nshards_says_are_refused(tmp_path):
    (clip_benchmark(tmp_path) / "train" / "4.tar").unlink()
    with pytest.raises(UserError, match=r"holds 10 shards, but nshards\.txt says 11"):
        open_samples(tmp_path / "train")


def wids(path, *urls):
    shards = [{"url": str(url), "nsamples": 1} for url in urls]
    path.write_text(json.dumps({"wids_version": 1, "shardlist": shards}))
    return path


@pytest.mark.parametrize("source", ["index.json", ""])
def test_a_wids_list_with_relative_and_absolute_urls(source, tmp_path):
    shards = [write_labelled(tmp_path / "parts" / f"{n}.tar", [n]) for n in range(4)]
    wids(tmp_path / "index.json", "parts/2.tar", shards[0], f"file://{shards[1]}")
    assert labels(open_samples(tmp_path / source)) == [2, 0, 1]


def test_a_command_in_a_side_file_is_never_run(tmp_path):
    command = f"pipe:touch {tmp_path}/ran; cat {write_labelled(tmp_path / '0.tar', [0])}"
    with pytest.raises(UserError, match="never run"):
        open_samples(wids(tmp_path / "index.json", command))
    (tmp_path / "index.json").unlink()
    (tmp_path / "sizes.json").write_text(json.dumps({command: 1}))
    (tmp_path / "_info.json").write_text(
        json.dumps({"splits": {"train": {"filenames": [command]}}})
    )
    assert len(open_samples(tmp_path)) == 1
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("tar_format", ["gnu", "posix"])
def test_gnu_tar_of_a_class_tree(tar_format, tmp_path):
    cafe = unicodedata.normalize("NFD", "café")
    images = {
        "ant/IMG 1.v2.JPEG": "ant",
        "ant/same.jpg": "ant",
        "ant/same.png": "ant",
        f"ant/{'long' * 50}.Png": "ant",
        f"{cafe}/蜂.jpg": "café",
        os.fsdecode(b"zebra/latin-\xe9.jpg"): "zebra",
    }
    litter = [".DS_Store", "ant/._same.jpg", "__MACOSX/ant/x.jpg", "ant/.ipynb_checkpoints/a.jpg"]
    tree = tmp_path / "tree"
    for name in *images, *litter, "README.md":
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_bytes(os.fsencode(name))
    (tree / "zebra" / "no suffix").write_bytes(flat_png())
    (tree / "zebra" / "soft.jpg").symlink_to("../ant/same.jpg")
    (tree / "zebra" / "hard.jpg").hardlink_to(tree / "ant" / "same.png")
    subprocess.run(["tar", "cf", "../0.tar", f"--format={tar_format}", "."], cwd=tree, check=True)

    samples, _, classes = open_labelled(tmp_path / "0.tar")
    expected = [(os.fsencode(name), label) for name, label in images.items()]
    expected += [(image, "zebra") for image in (flat_png(), b"ant/same.jpg", b"ant/same.png")]
    assert sorted(named_contents(samples)) == sorted(expected)
    assert (samples.class_names, classes) == (["ant", "café", "zebra"], 3)
    assert "1 members belong to no image, such as 'README.md'." in samples.notes


def test_a_tar_of_a_tree_with_several_splits_is_refused(tmp_path):
    names = ["set/train/ant/1.jpg", "set/train/bee/2.jpg", "set/val/ant/3.jpg"]
    with pytest.raises(UserError, match="holds several splits: train, val"):
        open_samples(write_tar(tmp_path / "0.tar", [(name, b".") for name in names]))


def test_a_class_may_be_called_train(tmp_path):
    members = [(f"{name}/1.jpg", b".") for name in ("train", "test_tube", "car")]
    assert len(open_samples(write_tar(tmp_path / "0.tar", members)).class_names) == 3


def test_imagenets_tar_of_tars(tmp_path):
    inner = {w: [(f"{w}_{n}.JPEG", f"{w} {n}".encode()) for n in (1, 2)] for w in ("n02", "n01")}
    outer = write_tar(
        tmp_path / "train.tar", [(f"{w}.tar", tar_bytes(m)) for w, m in inner.items()]
    )
    expected = [(b"n02 1", 1), (b"n02 2", 1), (b"n01 1", 0), (b"n01 2", 0)]
    assert contents(open_labelled(outer)[0]) == expected

    for wnid, members in inner.items():
        write_tar(tmp_path / "unpacked" / f"{wnid}.tar", members)
    assert sorted(
        contents(open_labelled(tmp_path / "unpacked", label_field="folder")[0])
    ) == sorted(expected)


@pytest.mark.parametrize(
    ("name", "compress"),
    [("0.tar.gz", gzip.compress), ("0.TGZ", gzip.compress), ("0.tar.xz", lzma.compress)],
)
def test_compressed_shards(name, compress, tmp_path):
    whole = compress(tar_bytes([("a.jpg", b"image"), ("a.cls", b"4")]))
    (tmp_path / name).write_bytes(whole)
    assert contents(open_samples(tmp_path)) == [(b"image", 4)]
    for length in 0, 20, len(whole) // 2, len(whole) - 1:
        (tmp_path / name).write_bytes(whole[:length])
        with pytest.raises(UserError, match=f"{name} is not a whole tar"):
            open_samples(tmp_path)


def test_nothing_is_written_beside_the_shards(tmp_path):
    folder = timm_set(tmp_path / "set")
    before = {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())}
    folder.chmod(0o555)
    assert len(open_samples(folder)) == 5
    assert {path: path.stat().st_mtime_ns for path in (folder, *folder.iterdir())} == before
