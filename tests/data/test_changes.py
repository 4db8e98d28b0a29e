"""Data that changes during a run, or between its attempts."""

import gzip
import json
import os
import shutil
import sys
import time

import numpy as np
import pytest

from tests.support.commands import succeed
from tests.support.runs import at_step, saved_steps, tiny_config, train
from tests.support.servers import Server, web
from tests.support.shards import (
    contents,
    encode,
    open_labelled,
    open_samples,
    tar_bytes,
    write_labelled,
)
from vitscale import UserError
from vitscale.data.discovery import Manifest, write_manifest
from vitscale.errors import Fault
from vitscale.run_folder import RunFolder
from vitscale.training.checkpointing import check_resumable
from vitscale.training.spec import make_spec

SHARDS = 80  # more than the fingerprint has images


def bitmaps(seed, labels=(0, 1)):
    """Shards of these all have one size."""
    rng, members = np.random.default_rng(seed), []
    for key, label in enumerate(labels):
        pixels = rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)
        members += [(f"{key}.bmp", encode(pixels, "BMP")), (f"{key}.cls", b"%d" % label)]
    return tar_bytes(members)


def overwrite(path, content):
    """In place, and with the time set back, as `rsync --inplace --times` does."""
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


def resume(shards, run):
    check_resumable(RunFolder(run), make_spec(tiny_config(shards, run), 1, False))


@pytest.mark.parametrize("number", [2, 7, 79])
@pytest.mark.parametrize("kind", ["replaced", "relabelled"])
def test_between_attempts_a_shard_is_named(kind, number, shards, stopped):
    resume(shards, stopped)
    other = bitmaps(999) if kind == "replaced" else bitmaps(number, (1, 1))
    overwrite(shards / f"{number}.tar", other)
    with pytest.raises(UserError, match=rf"replaced or relabelled: {number}\.tar\n"):
        resume(shards, stopped)


def test_a_stray_shard_is_named_before_a_run_and_at_a_resume(shards, stopped):
    shutil.copy(shards / "1.tar", shards / "1 (copy).tar")
    for source in shards, shards / "*.tar":
        assert "1 (copy).tar is not listed in vitscale.json" in succeed("check", source)
    with pytest.raises(UserError, match=r"added: 1 \(copy\)\.tar"):
        resume(shards, stopped)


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


def test_a_stray_label_is_named(tmp_path, caplog):
    shard = write_labelled(tmp_path / "0.tar", [0, 1, 999_999, 2])
    assert open_labelled(shard)[2] == 1_000_000
    assert f"2.png in {shard} has the label 999999" in caplog.text


def test_the_validation_sets_classes_may_not_be_reordered_either(shards, tmp_path):
    flags = {"data.val": str(val := write_set(tmp_path / "val")), "train.stop_at": 1}
    run = train(1, config := tiny_config(shards, tmp_path / "run", flags))
    write_set(val, "bacdefg")
    with pytest.raises(UserError, match=r"data\.val: .*relabelled: 0\.tar"):
        check_resumable(RunFolder(run), make_spec(config, 1, False))


def test_a_class_list_that_changes_or_goes_is_named(shards, stopped, tmp_path, caplog):
    (shards / "vitscale.json").unlink()
    resume(shards, stopped)
    assert "class list is gone" in caplog.text
    (classes := tmp_path / "classes.txt").write_text("a\nb\n")
    source = open_samples(shards, classes=classes).source
    classes.write_text("b\na\n")
    assert "class list of" in str(*source.changes())
