from collections import Counter
from contextlib import ExitStack

import pytest
import torch

from tests.support.runs import EVERYTHING_RANDOM, tiny_config
from tests.support.shards import open_labelled, training_set, write_labelled
from vitscale import UserError
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.pipeline.loader import Loader


def global_batches(config, ranks, micro, steps):
    """Return each step's tensors, joined over ranks and micro-batches in the order of position."""
    samples, accumulation = training_set(config), config.train.batch_size // ranks // micro
    numbers = range(steps.start * accumulation, steps.stop * accumulation)
    with ExitStack() as stack:
        streams = []
        for rank in range(ranks):
            share, on_device = BatchShard(rank, ranks, micro, accumulation), config.data.augment_on
            batches = TrainBatches(samples, config, share, on_device == "device")
            loader = Loader(batches, numbers, config.data, torch.device("cpu"))
            streams.append(iter(stack.enter_context(loader)))
        result = []
        for _ in steps:
            batches = [next(stream) for stream in streams for _ in range(accumulation)]
            parts = [vars(batch) | {"images": batch.images} for batch in batches]
            names = [name for name, value in parts[0].items() if torch.is_tensor(value)]
            result.append({name: torch.cat([part[name] for part in parts]) for name in names})
    return result


@pytest.mark.parametrize(
    ("batch", "ranks", "micro", "workers"),
    [(30, 1, 5, 1), (30, 2, 15, 2), (30, 2, 3, 0), (30, 3, 10, 0), (30, 3, 1, 3), (21, 3, 7, 0)],
)
@pytest.mark.parametrize(
    "more",
    [
        {},
        {
            "data.augment_on": "device",
            "augment.repeats": 3,
            "augment.three_augment": True,
            "augment.color_jitter": 0.3,
            "data.decode_side": 10,
        },
    ],
    ids=["in workers", "on the device"],
)
def test_batches_are_the_same_pixels_in_every_layout(
    more, batch, ranks, micro, workers, train_shards
):
    def config(workers):
        flags = EVERYTHING_RANDOM | {"train.batch_size": batch, "data.workers": workers}
        return tiny_config(train_shards, flags=flags | more)

    # Across the end of an epoch, and starting in the middle of one.
    expected = global_batches(config(0), 1, batch, range(5))[2:]
    actual = global_batches(config(workers), ranks, micro, range(2, 5))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_another_seed_gives_other_batches(train_shards):
    first, second = (
        global_batches(tiny_config(train_shards, flags={"train.seed": seed}), 1, 12, range(1))[0]
        for seed in (0, 1)
    )
    assert not torch.equal(first["labels"], second["labels"])


def test_every_sample_counts_once_an_epoch(tmp_path):
    for shard, labels in enumerate([range(3), range(3, 90), range(90, 103)]):
        write_labelled(tmp_path / f"{shard}.tar", labels)
    batches = global_batches(tiny_config(tmp_path), 3, 2, range(16))
    epochs = [torch.cat([b["labels"] for b in batches[i : i + 8]]).tolist() for i in (0, 8)]
    assert [len(set(epoch)) for epoch in epochs] == [96, 96]
    assert set(epochs[0]) != set(epochs[1])


def test_class_sorted_shards_give_mixed_batches(tmp_path):
    for label in range(8):
        write_labelled(tmp_path / f"{label}.tar", [label] * 64)
    for batch in global_batches(
        tiny_config(tmp_path, flags={"train.batch_size": 64}), 2, 32, range(8)
    ):
        counts = Counter(batch["labels"].tolist())
        assert len(counts) == 8
        assert max(counts.values()) <= 18


@pytest.mark.parametrize("mix", ["augment.mixup", "augment.cutmix"])
def test_a_mixed_image_holds_its_labels_in_the_shares_of_its_target(mix, tmp_path):
    write_labelled(tmp_path / "0.tar", range(0, 250, 5))
    config = tiny_config(tmp_path, flags={mix: 1.0, "train.batch_size": 50})
    (batch,) = global_batches(config, 2, 5, range(1))
    weight, grey = batch["mix_weight"], (batch["images"].mean(dim=(1, 2, 3)) + 1) * 127.5
    expected = weight * batch["labels"] + (1 - weight) * batch["partner_labels"]
    torch.testing.assert_close(grey, expected, atol=1e-3, rtol=0)
    assert torch.equal(batch["partner_labels"], batch["labels"].view(-1, 2).flip(1).flatten())
    assert weight.std() > 0.1


def test_runs_over_class_sorted_shards_are_refused(tmp_path):
    open_labelled(write_labelled(tmp_path / "0.tar", [0, 1, 2] * 20), run_length=8)
    with pytest.raises(UserError, match="sorted by class"):
        open_labelled(write_labelled(tmp_path / "1.tar", sorted([0, 1, 2] * 20)), run_length=8)


@pytest.mark.parametrize("workers", [1, 3])
def test_a_batch_that_is_kept_is_not_written_over(workers, train_shards):
    config = tiny_config(train_shards, flags={"data.workers": workers, "train.early_sizes": 8})
    batches = TrainBatches(training_set(config), config, BatchShard(0, 1, 3, 4))
    with Loader(batches, range(40), config.data, torch.device("cpu")) as loader:
        next(loader.host_batches())  # a pass that is given up, as an evaluation may be
        kept = [batch.pixels for batch in loader.host_batches()]
    torch.testing.assert_close(kept, [batches[n].pixels for n in range(40)], rtol=0, atol=0)
