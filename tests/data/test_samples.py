import resource
import shutil

import numpy as np
import pytest
import torch

from tests.support.ranks import run_ranks
from tests.support.runs import tiny_config
from tests.support.shards import flat_png, read_with_tarfile, write_labelled, write_tar
from vitscale import UserError
from vitscale.data import index
from vitscale.data.batches import EvalBatches, Share
from vitscale.data.labels import settle_classes
from vitscale.data.loader import Loader
from vitscale.data.manifest import Manifest, write_manifest
from vitscale.data.samples import Samples
from vitscale.data.scan import scan_shard


def contents(samples):
    labels = samples.labels(np.arange(len(samples)))
    return [(samples.read(i), label) for i, label in enumerate(labels)]


def test_the_index_agrees_with_tarfile(val_shards):
    assert contents(Samples([str(val_shards)])) == read_with_tarfile(val_shards)


def test_members_may_have_any_order_case_and_dots(tmp_path):
    members = [
        ("./d/b.1.cls", b"4\n"),
        ("./d/._a.JPEG", b"litter"),
        ("./d/a.JPEG", b"first"),
        ("./d/b.1.png", b"second"),
        ("./d/a.json", b"{}"),
        ("d/a.CLS", b"3"),
    ]
    samples = Samples([str(write_tar(tmp_path / "0.tar", members))])
    assert contents(samples) == [(b"first", 3), (b"second", 4)]


def test_a_shard_is_indexed_again_only_when_it_changes(tmp_path, monkeypatch):
    shard = write_labelled(tmp_path / "0.tar", [1, 2])
    assert len(Samples([str(shard)])) == 2
    write_labelled(shard, [1, 2, 3])
    assert len(Samples([str(shard)])) == 3
    monkeypatch.setattr(index, "scan_shard", None)
    assert len(Samples([str(shard)])) == 3


def test_a_cache_without_room_is_named(tmp_path):
    shard = write_labelled(tmp_path / "0.tar", [1, 2])

    def index_without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        Samples([str(shard)])

    with pytest.raises(UserError, match=r"Can't write the index .* VITSCALE_CACHE"):
        run_ranks(1, index_without_room)


def test_a_cut_tar_is_named_wherever_the_cut_falls(tmp_path):
    shard = write_labelled(tmp_path / "0.tar", [1, 2])
    whole = shard.read_bytes()
    for length in [*range(0, 4096, 64), 1536 + 1, 4096, 4096 + 511]:
        shard.write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"0\.tar is not a whole"):
            scan_shard(shard)


def test_tars_joined_with_cat_are_not_read_as_the_first_alone(tmp_path):
    shard = write_labelled(tmp_path / "0.tar", [1, 2])
    shard.write_bytes(shard.read_bytes() * 2)
    with pytest.raises(UserError, match="is not a whole"):
        scan_shard(shard)


@pytest.mark.parametrize(
    ("members", "classes", "message"),
    [
        ([("a.png", b"."), ("a.cls", b"7")], 7, r"label 7 of a.png in .*0.tar is out of range"),
        ([("a.png", b"."), ("a.cls", b"-1")], None, "a.cls .* out of range"),
        ([("a.png", b"."), ("a.cls", b"1440764000")], None, "out of range"),
        ([("a.png", b".")], None, "a.png in .* has no label"),
        ([("a.cls", b"1")], None, "a label but no image"),
        ([("a.png", b"."), ("a.jpg", b".")], None, "two images"),
        ([], None, "hold no images"),
    ],
)
def test_bad_samples_are_named(members, classes, message, tmp_path):
    shard = write_tar(tmp_path / "0.tar", members)
    with pytest.raises(UserError, match=message):
        settle_classes(Samples([str(shard)]), None, classes)


def packed(folder, classes, labels):
    write_labelled(folder / "0.tar", labels)
    write_manifest(folder, Manifest(classes=classes, shards={"0.tar": len(labels)}))
    return Samples([str(folder)])


def test_a_class_missing_from_validation_shifts_no_label(tmp_path):
    train = packed(tmp_path / "train", ["ant", "bee", "cat"], [0, 1])
    val = packed(tmp_path / "val", ["ant", "cat"], [1, 0])
    assert settle_classes(train, val, None) == 3
    assert val.labels(np.arange(2)).tolist() == [2, 0]


def test_class_lists_that_disagree_are_refused(tmp_path):
    train, val = packed(tmp_path / "a", ["ant", "bee"], [0]), packed(tmp_path / "b", ["dog"], [0])
    with pytest.raises(UserError, match="such as 'dog'"):
        settle_classes(train, val, None)
    with pytest.raises(UserError, match=r"has 2 classes, but model\.num_classes is 1"):
        settle_classes(train, None, 1)
    with pytest.raises(UserError, match="different class lists"):
        Samples([str(tmp_path / "a"), str(tmp_path / "b")])


def test_a_validation_label_past_the_training_labels_is_refused(tmp_path):
    train, val = (Samples([str(write_labelled(tmp_path / f"{n}.tar", [0, n]))]) for n in (2, 3))
    assert settle_classes(train, None, None) == 3
    with pytest.raises(UserError, match=r"label 3 of 1\.png"):
        settle_classes(train, val, None)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_undecodable_image_is_named_without_a_traceback(workers, tmp_path):
    shard = write_tar(tmp_path / "0.tar", [("bad.png", flat_png()[:45]), ("bad.cls", b"0")])
    config = tiny_config(shard, flags={"data.workers": workers})
    batches = EvalBatches(Samples([str(shard)]), config, Share(0, 1, 1, 1))
    with (
        Loader(batches, range(1), config.data, torch.device("cpu")) as loader,
        pytest.raises(UserError, match=r"^Can't decode bad\.png in .*0\.tar"),
    ):
        next(iter(loader))


def test_4096_shards_work_with_1024_open_files(tmp_path):
    first = write_labelled(tmp_path / "0.tar", [5])
    for number in range(1, 4096):
        shutil.copy(first, tmp_path / f"{number}.tar")

    def count_samples():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        config = tiny_config(tmp_path, flags={"data.workers": 1})
        batches = EvalBatches(Samples(config.data.train), config, Share(0, 1, 64, 1))
        with Loader(batches, range(64), config.data, torch.device("cpu")) as loader:
            return sum(int((batch.labels == 5).sum()) for batch in loader)

    assert run_ranks(1, count_samples) == [4096]
