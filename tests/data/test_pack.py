import io
import os
import re
import signal
import tarfile
from collections import Counter

import numpy as np
import pytest
import webdataset
from PIL import ExifTags, Image

from tests.support.commands import refusal, succeed
from tests.support.processes import start, wait_for
from tests.support.shards import (
    contents,
    encode,
    flat_png,
    named_contents,
    open_labelled,
    open_samples,
    tar_bytes,
    write_files,
    write_tar,
)
from vitscale import UserError
from vitscale.config import DataConfig
from vitscale.data.sets.pack import pack

CLASSES = ["ant", "bee & wasp", "chèvre"]


@pytest.fixture
def tree(tmp_path):
    """Write 60 images. An image's grey level is 20 x its label, plus its number."""
    for label, name in enumerate(CLASSES):
        for i in range(20):
            path = tmp_path / "tree" / name / ("deeper" if i % 2 else "") / f"photo {i}.v2.PNG"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(flat_png(20 * label + i))
        (tmp_path / "tree" / name / "._photo.png").write_text("litter")
    (tmp_path / "tree" / "README.txt").write_text("notes")
    return tmp_path / "tree"


def test_plain_webdataset_reads_every_image_with_its_label(tree, tmp_path, caplog):
    caplog.set_level("INFO", "vitscale")
    pack(tree, tmp_path / "shards", samples_per_shard=25)
    assert "Left out 1 files" in caplog.text
    shards = sorted(map(str, (tmp_path / "shards").glob("*.tar")))
    read = list(webdataset.WebDataset(shards, shardshuffle=False).to_tuple("png", "cls"))
    assert len(shards) == 3
    assert sorted(read) == sorted((flat_png(grey), b"%d" % (grey // 20)) for grey in range(60))
    assert len({label for _, label in read[:10]}) == 3

    samples = open_samples(tmp_path / "shards")
    assert samples.class_names == CLASSES
    assert samples.classes_of(np.arange(60)).tolist() == [int(label) for _, label in read]


def test_the_shards_do_not_depend_on_the_workers(tree, tmp_path):
    for workers in 1, 2:
        pack(tree, tmp_path / str(workers), samples_per_shard=25, workers=workers)
    for path in (tmp_path / "1").iterdir():
        assert path.read_bytes() == (tmp_path / "2" / path.name).read_bytes()


def test_a_missing_shard_of_a_packed_folder_is_named(tree, tmp_path):
    pack(tree, tmp_path / "shards", samples_per_shard=25)
    (tmp_path / "shards" / "shard-000002.tar").unlink()
    with pytest.raises(UserError, match=r"shard-000002\.tar is missing"):
        open_samples(tmp_path / "shards")


def test_a_failed_pack_leaves_nothing(tree, tmp_path):
    (tree / "ant" / "broken.jpg").write_text("<html>")
    with pytest.raises(UserError, match=r"broken\.jpg"):
        pack(tree, tmp_path / "shards", samples_per_shard=25)
    assert list(tmp_path.iterdir()) == [tree]


@pytest.mark.parametrize(
    ("folder", "dest", "message"),
    [
        ("tree", "tree", "is an input"),
        ("tree/ant", "tree/README.txt", "already exists"),
        ("tree/ant", "new", "is in no class folder"),
        ("nowhere", "new", "No such file"),
    ],
)
def test_mistakes_are_named(folder, dest, message, tree, tmp_path):
    with pytest.raises(UserError, match=message):
        pack(tmp_path / folder, tmp_path / dest, samples_per_shard=25)


def test_a_tree_of_splits_is_not_packed_as_two_classes(tree, tmp_path):
    (tree / "ant").rename(tree / "train"), (tree / "chèvre").rename(tree / "val")
    with pytest.raises(UserError, match="holds several splits: train, val"):
        pack(tree, tmp_path / "shards", samples_per_shard=25)


def test_a_flat_folder_with_a_table_and_a_validation_share(tmp_path):
    (tmp_path / "flat").mkdir()
    names = ["owl"] * 30 + ["elk"] * 10 + ["yak"]
    for number in range(len(names)):
        (tmp_path / "flat" / f"{number}.png").write_bytes(flat_png(number))
    table, dest = tmp_path / "labels.csv", tmp_path / "shards"
    table.write_text("id;label\r\n" + "".join(f"{n};{name}\r\n" for n, name in enumerate(names)))
    said = succeed("pack", tmp_path / "flat", dest, "--data.labels", table, "--val_fraction", 0.2)
    assert f"Packed 8 images of 3 classes into 1 shard in {dest}/val" in said

    train, val, _ = open_labelled(dest, dest)
    assert Counter(name for _, name in named_contents(val)) == {"owl": 6, "elk": 2}
    expected = [(flat_png(number), name) for number, name in enumerate(names)]
    assert sorted(named_contents(train) + named_contents(val)) == sorted(expected)


def test_imagenets_archives_are_packed_without_unpacking(tmp_path):
    wnids = ["n03", "n01", "n02"]
    inner = [(f"{w}.tar", tar_bytes([(f"{w}_1.JPEG", flat_png(int(w[1:])))])) for w in wnids]
    pack(write_tar(tmp_path / "img_train.tar", inner), tmp_path / "train", 2)
    (tmp_path / "val.csv").write_text("ImageId,PredictionString\nval_1,n03 1 2 3 4\n")
    archive = write_tar(tmp_path / "img_val.tar", [("val_1.JPEG", flat_png(9))])
    pack(archive, tmp_path / "val", 2, data=DataConfig(labels=str(tmp_path / "val.csv")))
    train, val, _ = open_labelled(tmp_path / "train", tmp_path / "val")
    assert sorted(contents(train)) == sorted((flat_png(n + 1), n) for n in range(3))
    assert contents(val) == [(flat_png(9), 2)]


def test_no_members_name_becomes_a_path(tmp_path):
    names = ["../../ant/out.png", f"{tmp_path}/bee/absolute.png", "bee/$(x) `y`\n.png"]
    archive = write_tar(tmp_path / "deep" / "er" / "0.tar", [(name, flat_png()) for name in names])
    pack(archive, archive.parent / "shards", 10, data=DataConfig(label_field="folder"))
    written = {path.name for path in tmp_path.rglob("*")}
    assert written == {"deep", "er", "0.tar", "shards", "shard-000000.tar", "vitscale.json"}
    samples = open_samples(archive.parent / "shards")
    assert sorted(map(samples.key, range(3))) == sorted(name.lstrip("/") for name in names)
    with tarfile.open(archive.parent / "shards" / "shard-000000.tar") as tar:
        assert all(re.fullmatch(r"\w+\.\w+", name) for name in tar.getnames())


def test_only_images_over_the_cap_are_encoded_again(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    small = encode(Image.new("RGB", (32, 20), "red"), "JPEG", exif=exif)
    large = encode(Image.new("RGB", (128, 64), "red"), "JPEG", exif=exif)
    archive = write_tar(tmp_path / "0.tar", [("a/1.jpg", small), ("b/2.jpg", large)])
    pack(archive, tmp_path / "shards", 10, max_side=32)
    kept, reduced = (
        image
        for image, _ in sorted(contents(open_samples(tmp_path / "shards")), key=lambda s: s[1])
    )
    upright = Image.open(io.BytesIO(reduced))
    assert (kept, upright.size, dict(upright.getexif())) == (small, (16, 32), {})


@pytest.mark.parametrize(
    ("max_side", "sizes"),
    [
        (None, [(20, 50), (30, 24), (24, 96), (32, 24)]),
        (48, [(19, 48), (30, 24), (12, 48), (32, 24)]),
    ],
)
def test_the_short_side_is_bounded_too(max_side, sizes, tmp_path):
    for label, size in enumerate([(20, 50), (30, 24), (50, 200), (500, 375)]):
        (tmp_path / "images" / str(label)).mkdir(parents=True)
        Image.new("RGB", size).save(tmp_path / "images" / str(label) / "a.jpg")
    pack(tmp_path / "images", tmp_path / "shards", 10, short_side=24, max_side=max_side)
    packed = sorted(contents(open_samples(tmp_path / "shards")), key=lambda sample: sample[1])
    assert [Image.open(io.BytesIO(image)).size for image, _ in packed] == sizes


def test_unreadable_images_are_left_out_only_on_request(tree, tmp_path):
    (tree / "ant" / "cut.png").write_bytes(flat_png()[:45])
    (tree / "ant" / "page.jpg").write_text("<html>")
    (manifest,) = pack(tree, tmp_path / "shards", 25, skip_unreadable=True).values()
    samples = open_samples(tmp_path / "shards")
    assert (sum(manifest.shards.values()), len(samples), samples.problems) == (60, 60, [])


def test_images_may_be_packed_without_labels(tree, tmp_path):
    pack(tree / "ant", tmp_path / "shards", 25, unlabelled=True)
    expected = sorted((flat_png(grey), -1) for grey in range(20))
    assert sorted(contents(open_samples(tmp_path / "shards"))) == expected


def test_a_killed_pack_leaves_nothing_that_looks_whole(tree, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (2000, 2000, 3), np.uint8)
    (tmp_path / "slow.png").write_bytes(encode(noise, compress_level=0))
    for number in range(200):
        (tree / "ant" / f"{number}.png").symlink_to(tmp_path / "slow.png")
    dest, flags = tmp_path / "out" / "shards", ("--samples_per_shard", 1, "--max_side", 1999)
    packing = start("vitscale", "pack", tree, dest, *flags, log=tmp_path / "log")
    wait_for(lambda: list(tmp_path.glob("out/*/*.tar")))
    os.killpg(packing.pid, signal.SIGKILL)
    packing.wait()
    for source in dest, dest.parent, dest.parent / "*" / "*.tar":
        with pytest.raises(UserError, match=r"No such file|No images or \.tar shards|No shard at"):
            open_samples(source)


@pytest.mark.parametrize(
    ("folders", "options", "message"),
    [
        (["train", "test"], {"unlabelled": True}, "several splits"),
        (["seg_train/ant", "seg_test/ant"], {}, "several splits"),
        (["ant", "bee"], {"data": DataConfig(label_field="json.label")}, "holds loose files"),
        (["ant", os.fsdecode(b"ch\xe8vre")], {}, "is not UTF-8"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused(folders, options, message, tmp_path):
    for folder in folders:
        (tmp_path / "in" / folder).mkdir(parents=True)
        (tmp_path / "in" / folder / "0.png").write_bytes(flat_png())
    with pytest.raises(UserError, match=message):
        pack(tmp_path / "in", tmp_path / "out", 10, **options)


def test_each_image_keeps_its_path_through_two_packings(tree, tmp_path):
    pack(tree, tmp_path / "once", 25)
    pack(tmp_path / "once", tmp_path / "twice", 7, seed=1)
    samples = open_samples(tmp_path / "twice")
    assert len(samples) == 60
    assert all((tree / samples.key(n)).read_bytes() == samples.read(n) for n in range(60))


def test_one_folder_with_a_list_for_each_split(tmp_path):
    photos = write_files(tmp_path / "photos", {f"pet_{n}.png": flat_png(99 + n) for n in range(8)})
    (table := tmp_path / "train.txt").write_text("".join(f"pet_{n} {n % 2}\n" for n in range(4)))
    words = "pack", photos, tmp_path / "out", "--data.labels", table, "--workers", 1
    assert "as --list" in refusal(*words)
    succeed(*words, "--list", table)
    expected = [(flat_png(99 + n), n % 2) for n in range(4)]
    assert sorted(contents(open_samples(tmp_path / "out"))) == sorted(expected)
