"""Whole runs on undecodable images and on remote shards."""

import json
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tests.support import servers
from tests.support.marks import slow
from tests.support.ranks import run_ranks
from tests.support.runs import (
    EVERYTHING_RANDOM,
    assert_same_run,
    column,
    learning,
    metrics,
    saved_steps,
    tiny_config,
    train,
)
from tests.support.shards import CLASSES, encode, flat_png, open_samples, write_tar
from vitscale import UserError
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.training import spec


def write_with_bad(folder, count, bad, label=None):
    """Image n is flat, at grey level n."""
    members = []
    for n in range(count):
        members += [(f"{n}.png", flat_png(n)[: 45 if n in bad else None])]
        members += [(f"{n}.cls", b"%d" % (n % 7 if label is None else label))]
    return write_tar(folder / "0.tar", members)


def undecodable(folder):
    return list(map(json.loads, (folder / "undecodable.jsonl").read_text().splitlines()))


def test_a_replacement_is_a_real_sample_and_the_same_in_every_layout(tmp_path):
    config = tiny_config(write_with_bad(tmp_path, 24, bad={3, 10, 11}), flags={"augment.mixup": 1})

    def epoch(micro):
        batches = TrainBatches(open_samples(tmp_path), config, BatchShard(0, 1, micro, 12 // micro))
        made = [batches[number] for number in range(24 // micro)]
        greys = torch.cat([batch.pixels[:micro, 0, 0, 0] for batch in made])
        assert torch.equal(torch.cat([batch.labels[:micro] for batch in made]), greys.long() % 7)
        return greys.tolist(), sorted(image.sample for batch in made for image in batch.rows.bad)

    greys, bad = epoch(micro=12)
    assert (set(greys), bad) == (set(range(24)) - {3, 10, 11}, [3, 10, 11])
    assert epoch(micro=3) == (greys, bad)


def test_bad_images_are_named_and_counted_across_ranks_and_a_resume(tmp_path):
    shard = write_with_bad(tmp_path / "train", 48, bad={5, 20, 33})
    flags = {"train.duration": 8, "log.every": 4, "data.workers": 1}
    whole = train(2, tiny_config(shard, tmp_path / "whole", flags))
    assert column(whole, "replaced_samples") == [3, 3]
    named = [(line["shard"], line["key"]) for line in undecodable(whole)]
    assert sorted(named) == sorted([(str(shard), f"{n}.png") for n in (5, 20, 33)] * 2)

    train(2, tiny_config(shard, tmp_path / "parts", flags | {"train.stop_at": 7}))
    parts = train(2, tiny_config(shard, tmp_path / "parts", flags))
    assert_same_run(parts, whole)
    assert undecodable(parts) == undecodable(whole)


@pytest.mark.parametrize(
    ("bad", "flags", "message"),
    [
        (range(11), {}, r"makes 11 of the 48 samples .* data\.max_undecodable allows 10"),
        ([7], {"data.max_undecodable": 0}, r"^7\.png in .*0\.tar can't be decoded: .* allows 0"),
        (range(48), {"data.workers": 1}, r"^\d+\.png in .* Nor can 32 others"),
    ],
)
def test_a_run_stops_past_the_share(bad, flags, message, tmp_path):
    config = tiny_config(write_with_bad(tmp_path, 48, set(bad)), tmp_path / "run", flags)
    with pytest.raises(UserError, match=message):
        train(1, config, unvetted)


def test_a_run_stops_at_a_class_or_a_validation_set_that_it_cannot_decode(train_shards, tmp_path):
    names = [f"{name}/{n}.png" for name in ("ash", "elm") for n in range(11)]
    files = [*((name, flat_png()) for name in names), ("yew/0.png", b"cut"), ("yew/1.png", b"cut")]
    with pytest.raises(UserError, match="'yew' would never be seen"):
        train(2, tiny_config(write_tar(tmp_path / "a.tar", files), tmp_path / "a"), unvetted)

    flags = {"data.val": str(write_with_bad(tmp_path / "val", 12, range(6))), "eval.every": 4}
    with pytest.raises(UserError, match="6 of the 12 images tried"):
        train(2, tiny_config(train_shards, tmp_path / "b", flags), unvetted)
    assert saved_steps(tmp_path / "b") == [4]


def unvetted():
    """Stand for a large set, whose sample before the first step has missed the bad images."""
    spec.vet = lambda *_: []


def test_an_undecodable_validation_image_is_a_miss_and_is_reported(tmp_path):
    # The model has seen one class only, so every image that can be decoded is a hit.
    shard = write_with_bad(tmp_path / "train", 12, bad=(), label=0)
    val = write_with_bad(tmp_path / "val", 25, bad={0, 24}, label=0)
    flags = {"data.val": str(val), "train.duration": 2, "model.num_classes": 2}
    flags |= {"eval.seen": "val"}
    folder = train(2, tiny_config(shard, tmp_path / "run", flags))
    (line,) = metrics(folder, "val_top1")
    assert (line["val_samples"], line["val_undecodable"], line["val_top1"]) == (25, 2, 92)
    assert [(x["split"], x["key"]) for x in undecodable(folder)] == [
        ("val", "0.png"),
        ("val", "24.png"),
    ]


def test_names_reach_the_checkpoint_and_the_final_model(tmp_path):
    members = [(f"{name}/{n}.png", flat_png(n)) for name in ("owl", "elk") for n in range(6)]
    flags = {"train.duration": 1, "model.num_classes": None}
    folder = train(1, tiny_config(write_tar(tmp_path / "0.tar", members), tmp_path / "run", flags))
    header = json.loads(next(folder.glob("checkpoints/step-*/checkpoint.json")).read_text())
    card = json.loads(next(folder.glob("model/*.json")).read_text())
    assert header["card"]["class_names"] == card["class_names"] == ["elk", "owl"]


REMOTE = EVERYTHING_RANDOM | {"data.workers": 1, "data.run_length": 3, "train.duration": "2ep"}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """120 images of about 12 kB."""
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for shard in range(3):
        members = []
        for n in range(40):
            image = encode(rng.integers(0, 256, (64, 64, 3), dtype=np.uint8))
            members += [(f"{n}.png", image), (f"{n}.cls", b"%d" % rng.integers(7))]
        write_tar(folder / "set" / f"{shard}.tar", members)
    return folder


@pytest.fixture(scope="module")
def local_run(photos, tmp_path_factory):
    return train(2, tiny_config(photos / "set", tmp_path_factory.mktemp("local"), REMOTE))


@pytest.mark.parametrize("kind", ["http", slow("s3")])
def test_unreliable_storage_gives_the_local_run(
    kind, photos, local_run, tmp_path, monkeypatch, capfd
):
    secret = "hunter2"
    backend = (
        servers.s3(photos) if kind == "s3" else nullcontext(servers.web(photos, secret=secret))
    )
    with backend as answer, servers.Server(answer, failures=0.1) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        url = f"s3://key:{secret}@{servers.BUCKET}/set"
        url = url if kind == "s3" else f"{server.url}/set?token={secret}"
        assert run_ranks(1, lambda: len(open_samples(url))) == [120]
        server.reset()
        folder = train(2, tiny_config(url, tmp_path / "run", REMOTE))

    assert_same_run(folder, local_run)
    assert len(learning(folder)) == 20
    assert set(server.failed) == {"503", "drop", "cut"}
    data = sum(path.stat().st_size for path in photos.glob("set/*"))
    at_start = (64 + 120 + CLASSES) * data / 120  # for the fingerprint, and to vet the images
    assert (server.sent - at_start) / 2 <= 1.1 * data
    saved = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    assert not any(secret.encode() in content for content in saved)
