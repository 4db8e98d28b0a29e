"""Data that changes during a run, or between its attempts."""

import gzip
import json
import os
import shutil
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest

from tests.support.commands import check, refusal
from tests.support.marks import slow
from tests.support.ranks import run_ranks
from tests.support.runs import at_step, saved_steps, tiny_config, train
from tests.support.servers import BUCKET, Server, google_storage, s3, web
from tests.support.shards import (
    contents,
    encode,
    open_labelled,
    open_samples,
    tar_bytes,
    write_labelled,
    write_noise,
)
from vitscale import UserError
from vitscale.data.sets.pack import pack
from vitscale.data.sources.side_files import Manifest, write_manifest
from vitscale.errors import Fault
from vitscale.store.run_folder import RunFolder
from vitscale.training.checkpointing import check_resumable
from vitscale.training.spec import make_spec

SHARDS = 80  # more than the fingerprint has images


def bitmaps(seed, labels=(0, 1)):
    """Return samples whose shards all have one size."""
    rng, members = np.random.default_rng(seed), []
    for key, label in enumerate(labels):
        pixels = rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)
        members += [(f"{key}.bmp", encode(pixels, "BMP")), (f"{key}.cls", b"%d" % label)]
    return tar_bytes(members)


def overwrite(path, content):
    """Rewrite a file in place and set its time back, as `rsync --inplace --times` does."""
    before = path.stat()
    time.sleep(0.02)  # a file's times move in ticks
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def write_set(folder, classes=tuple("abcdefg")):
    folder.mkdir(exist_ok=True)
    for number in range(SHARDS):
        (folder / f"{number}.tar").write_bytes(bitmaps(number))
    counts = {f"{number}.tar": 2 for number in range(SHARDS)}
    write_manifest(folder, Manifest(classes=list(classes), shards=counts))
    return folder


@pytest.fixture
def shards(tmp_path):
    return write_set(tmp_path / "shards")


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    return train(1, tiny_config(write_set(folder / "shards"), folder / "run", {"train.stop_at": 2}))


def resume(shards, run, flags=None):
    check_resumable(RunFolder(run), spec := make_spec(tiny_config(shards, run, flags), 1, False))
    return spec


@pytest.mark.parametrize("number", [2, 7, 79])
@pytest.mark.parametrize("kind", ["replaced", "relabelled"])
def test_between_attempts_a_shard_is_named(kind, number, shards, stopped):
    resume(shards, stopped)
    other = bitmaps(999) if kind == "replaced" else bitmaps(number, (1, 1))
    overwrite(shards / f"{number}.tar", other)
    with pytest.raises(UserError, match=rf"replaced or relabelled: {number}\.tar\n"):
        resume(shards, stopped)


def test_a_stray_shard_is_refused_before_a_run_and_at_a_resume(shards, stopped):
    shutil.copy(shards / "1.tar", shards / "1 (copy).tar")
    for source in shards, shards / "*.tar":
        assert "1 (copy).tar is a copy of" in refusal("pretrain", "--data.train", source)
    with pytest.raises(UserError, match=r"added: 1 \(copy\)\.tar"):
        resume(shards, stopped, {"data.check_manifest": False})


@pytest.mark.parametrize(
    ("name", "count", "message"),
    [
        ("shard-000000.tar", 4, "is not the one that vitscale.json lists"),
        ("shard-000000.tar", 6, "has 6 samples, but vitscale.json says 4"),
        ("more.tar", 4, "is not listed in vitscale.json"),
    ],
)
def test_a_shard_of_another_pack_is_refused(name, count, message, tmp_path):
    for seed, (owner, size) in enumerate([("ours", 4), ("theirs", count)]):
        write_noise(tmp_path / "in" / owner, [f"{'ab'[n % 2]}/{n}.png" for n in range(size)], seed)
        pack(tmp_path / "in" / owner, tmp_path / owner, 9, workers=1)
    assert open_samples(shutil.copytree(tmp_path / "ours", tmp_path / "moved")).problems == []
    shutil.copy(tmp_path / "theirs" / "shard-000000.tar", tmp_path / "ours" / name)
    with pytest.raises(UserError, match=rf"{message}.*--data\.check_manifest false"):
        open_samples(tmp_path / "ours")
    assert len(open_samples(tmp_path / "ours", check_manifest=False)) >= count


def test_classes_may_be_renamed_but_not_reordered(shards, stopped, caplog):
    resume(write_set(shards, ["ant", *"bcdefg"]), stopped)
    assert "'a' is now 'ant'" in caplog.text
    with pytest.raises(UserError, match="class 0 of the class list: 'a' -> 'b'"):
        resume(write_set(shards, "bacdefg"), stopped)


def test_the_same_samples_in_other_files_are_no_change(shards, stopped, tmp_path):
    for number in range(SHARDS):
        (shards / f"{number}.tar").rename(tmp_path / f"renamed-{number}.tar")
    resume(tmp_path, stopped)
    assert saved_steps(stopped) == [2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shard_that_is_overwritten_stops_the_run(workers, shards, tmp_path):
    config = tiny_config(shards, tmp_path / "run", {"checkpoint.every": 3, "data.workers": workers})

    def overwrite_some():
        for number in range(50, 60):
            overwrite(shards / f"{number}.tar", bitmaps(999))

    with pytest.raises(Fault, match=r"/5\d\.tar has changed"):
        train(1, config, at_step(4, overwrite_some))
    assert not (tmp_path / "run" / "model").exists()


def test_no_byte_of_an_overwritten_shard_is_given_out(shards):
    samples = open_samples(shards)
    first = samples.read(0)
    os.utime(shards / "0.tar")
    assert samples.read(0) == first
    overwrite(shards / "0.tar", bitmaps(999))
    with pytest.raises(Fault, match=r"/0\.tar has changed"):
        samples.read(0)


def test_a_run_goes_on_with_what_it_indexed_and_names_the_rest(shards, tmp_path):
    def meddle():
        sys.stdout = (tmp_path / "log").open("w")
        overwrite(shards / "3.tar", bitmaps(3, (1, 1)))
        (shards / "new.tar").write_bytes(bitmaps(999))
        manifest = json.loads((shards / "vitscale.json").read_text())
        (shards / "vitscale.json").write_text(json.dumps(manifest | {"classes": list("gfedcba")}))

    run = train(1, tiny_config(shards, tmp_path / "run"), at_step(4, meddle))
    log = (tmp_path / "log").read_text()
    for remark in "/3.tar has been written to", "/new.tar has been added", "class list of":
        assert log.count(remark) == 1
    assert json.loads((run / "model/vitscale.json").read_text())["class_names"] == list("abcdefg")


def test_a_remote_shard_that_is_replaced_is_named(shards):
    with Server(web(shards)) as server:
        source = open_samples(f"{server.url}/{{0..2}}.tar").source
        assert source.changes() == []
        time.sleep(0.02)
        os.utime(shards / "0.tar")
        (shards / "1.tar").write_bytes(bitmaps(999))
        found = [(problem.shard[-5:], problem.stops_training) for problem in source.changes()]
    assert found == [("0.tar", False), ("1.tar", True)]


@pytest.mark.parametrize("scheme", ["http", slow("s3"), slow("gs")])
def test_no_byte_of_a_replaced_remote_shard_is_given_out(scheme, tmp_path):
    (tmp_path / "site").mkdir()
    (shard := tmp_path / "site" / "0.tar").write_bytes(bitmaps(0))

    def rank():
        with ExitStack() as stack:
            answer = stack.enter_context(s3(shard.parent)) if scheme == "s3" else None
            answer = answer or {"http": web, "gs": google_storage}[scheme](shard.parent)
            server = stack.enter_context(Server(answer))
            os.environ.update(AWS_ENDPOINT_URL=server.url, STORAGE_EMULATOR_HOST=server.url)
            address = server.url if scheme == "http" else f"{scheme}://{BUCKET}"
            samples = open_samples(f"{address}/0.tar")
            first = samples.read(0)
            for content in bitmaps(0), bitmaps(999):
                assert samples.read(0) == first
                time.sleep(0.02)
                shard.write_bytes(content)
                if scheme == "s3":
                    answer("PUT", f"/{BUCKET}/0.tar", {}, content)
            samples.read(1)

    with pytest.raises(Fault, match=r"/0\.tar has changed"):
        run_ranks(1, rank)


def test_each_command_runs_a_pipe_again_but_a_run_keeps_its_copy(tmp_path):
    source, run = f"pipe:cd {tmp_path}; cat today", tmp_path / "run"
    flags = {"train.batch_size": 4, "train.duration": 4}
    for count in 4, 8:
        write_labelled(tmp_path / "today", [0, 1] * count)
        assert check(source)[1]["samples"] == 2 * count
    train(1, tiny_config(source, run, flags | {"train.stop_at": 2}))
    (tmp_path / "today").unlink()
    assert saved_steps(train(1, tiny_config(source, run, flags)))[-1] == 4


def test_each_command_fetches_a_web_shard_that_has_no_version(tmp_path):
    def answer(*request):
        status, headers, body = web(tmp_path)(*request)
        return status, {name: value for name, value in headers.items() if name != "ETag"}, body

    with Server(answer) as server:
        for labels in (0, 1), (1, 2):
            (tmp_path / "0.tar").write_bytes(bitmaps(0, labels))
            assert [*check(f"{server.url}/0.tar")[1]["class_counts"]] == list(map(str, labels))


def test_a_label_table_that_keeps_its_size_and_time_is_read_again(tmp_path):
    shard, table = write_labelled(tmp_path / "0.tar", [0, 0]), tmp_path / "labels.csv"
    table.write_text("0.png,1\n1.png,2\n")
    before = open_samples(shard, labels=table)
    overwrite(table, b"0.png,2\n1.png,1\n")
    assert "labels.csv has been written to" in str(*before.source.changes())
    assert [label for _, label in contents(open_samples(shard, labels=table))] == [2, 1]


def test_a_compressed_shard_has_one_copy_whatever_becomes_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("VITSCALE_CACHE", str(tmp_path / "cache"))
    (shard := tmp_path / "0.tar.gz").write_bytes(gzip.compress(bitmaps(0)))
    expected = contents(open_samples(shard))
    (copy,) = tmp_path.glob("cache/staged/*.tar")
    made = copy.stat()
    for moment in 1, 2:
        os.utime(shard, (moment, moment))
        assert contents(open_samples(shard)) == expected
    assert copy.stat().st_ino == made.st_ino
    shard.write_bytes(gzip.compress(bitmaps(0, (1, 0, 1))))
    assert [label for _, label in contents(open_samples(shard))] == [1, 0, 1]
    assert sorted(path.suffix for path in copy.parent.iterdir() if path.suffix != ".lock") == [
        ".json",
        ".tar",
    ]


def test_a_stray_label_is_refused_unless_the_classes_are_stated(tmp_path):
    shard = write_labelled(tmp_path / "0.tar", [0, 1, 999_999, 2])
    with pytest.raises(UserError, match=r"2\.png in .* label 999999.*--model.num_classes 1000000"):
        open_labelled(shard)
    assert open_labelled(shard, **{"model.num_classes": 10**6})[2] == 10**6


def test_the_validation_sets_classes_may_not_be_reordered_either(shards, tmp_path):
    flags = {"data.val": str(val := write_set(tmp_path / "val")), "train.stop_at": 1}
    flags |= {"eval.seen": "val"}
    run = train(1, config := tiny_config(shards, tmp_path / "run", flags))
    write_set(val, "bacdefg")
    with pytest.raises(UserError, match=r"data\.val: .*relabelled: 0\.tar"):
        check_resumable(RunFolder(run), make_spec(config, 1, False))


def test_a_class_list_that_goes_is_kept_and_one_that_changes_is_named(shards, stopped, tmp_path):
    (shards / "vitscale.json").unlink()
    assert resume(shards, stopped).class_names == list("abcdefg")
    (classes := tmp_path / "classes.txt").write_text("a\nb\n")
    source = open_samples(shards, classes=classes).source
    classes.write_text("b\na\n")
    assert "class list of" in str(*source.changes())
