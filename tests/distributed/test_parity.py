"""Every layout is held against one plain torch loop."""

import pytest
import torch

from tests.support.marks import slow
from tests.support.peers import assert_follows_plain_torch, plain_run
from tests.support.ranks import run_ranks
from tests.support.runs import (
    EVERYTHING_RANDOM,
    column,
    final_weights,
    metrics,
    poison,
    randomise_heads,
    shipped_with,
    tiny_config,
    train,
)
from vitscale.errors import Failure
from vitscale.training.loop import pretrain

STAGES = ["zero0", "zero1", "zero2", "zero3"]
SGD = {"optim.name": "sgd", "optim.lr": 0.05, "optim.weight_decay": 0.01}
ACCUMULATING = {"train.micro_batch_size": 2, "model.recompute": "full"}
# Adam hides a wrongly scaled gradient, and so does clipping.
UNCLIPPED = SGD | {"optim.clip": 0, "train.micro_batch_size": 3, "model.recompute": "cheap"}


@pytest.mark.parametrize(
    ("stage", "ranks", "flags"),
    [
        pytest.param("zero3", 2, ACCUMULATING, id="zero3-accumulating"),
        *(pytest.param(stage, 2, UNCLIPPED, id=f"{stage}-unclipped sgd") for stage in STAGES),
        slow("zero0", 2, ACCUMULATING),
        slow("zero1", 1, ACCUMULATING),
        slow("zero3", 1, UNCLIPPED),
    ],
)
def test_stages(stage, ranks, flags, train_shards, tmp_path):
    flags = flags | {"ds_config": shipped_with(stage, tmp_path)}
    config = tiny_config(train_shards, tmp_path / "run", flags)
    assert_follows_plain_torch(train(ranks, config), config)


@pytest.mark.parametrize(
    ("stage", "ranks", "micro", "flags"),
    [
        ("zero2", 2, 3, {}),
        ("zero3_offload", 2, 3, {}),
        slow("zero1", 2, 3, {}),
        slow("zero2", 1, 12, SGD),
        slow("zero3_offload", 1, 12, SGD),
    ],
    ids=str,
)
def test_offload(stage, ranks, micro, flags, train_shards, tmp_path):
    offload = {"offload_optimizer": {"device": "cpu"}}
    flags = flags | {
        "ds_config": shipped_with(stage, tmp_path, zero_optimization=offload),
        "train.micro_batch_size": micro,
        "model.recompute": "mlp",
    }
    config = tiny_config(train_shards, tmp_path / "run", flags)
    assert_follows_plain_torch(train(ranks, config), config)


@pytest.mark.parametrize(
    ("stage", "ranks", "micro", "workers", "recompute"),
    [
        ("zero0", 1, 18, 0, "none"),
        slow("zero2", 1, 9, 3, "cheap"),
        slow("zero1", 2, 9, 1, "mlp"),
        ("zero2", 2, 1, 0, "none"),  # often a branch keeps nothing on one rank only
        ("zero3", 3, 3, 2, "full"),
        slow("zero3", 2, 1, 0, "cheap"),
        slow("zero2", 3, 2, 0, "none"),
    ],
)
def test_augmentation_mixing_and_drop_path_are_free_of_the_layout(
    stage, ranks, micro, workers, recompute, train_shards, tmp_path
):
    flags = EVERYTHING_RANDOM | {
        "ds_config": shipped_with(stage, tmp_path),
        "train.batch_size": 18,
        "train.micro_batch_size": micro,
        "train.duration": 7,
        "data.workers": workers,
        "model.recompute": recompute,
    }
    config = tiny_config(train_shards, tmp_path / "run", flags)
    assert_follows_plain_torch(train(ranks, config), config)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.slow
def test_compiled_blocks_have_no_graph_break(stage, train_shards, val_shards, tmp_path):
    flags = EVERYTHING_RANDOM | {
        "ds_config": shipped_with(stage, tmp_path),
        "data.val": str(val_shards),
        "eval.every": 4,
        "train.micro_batch_size": 3,
        "train.compile": True,
        "model.depth": 3,
        "model.recompute": "cheap",
    }
    config = tiny_config(train_shards, tmp_path / "run", flags)

    def rank():
        randomise_heads()
        folder, counters = pretrain(config).folder, torch._dynamo.utils.counters
        return folder, counters["stats"]["unique_graphs"], len(counters["graph_break"])

    for _, graphs, breaks in (results := run_ranks(2, rank)):
        assert (graphs, breaks) == (2, 0)  # the last block, and all the others
    assert_follows_plain_torch(results[0][0], config)


BF16, AUTOCAST = {"bf16": {"enabled": True}}, {"torch_autocast": {"enabled": True}}


@pytest.mark.parametrize(
    ("stage", "sections"),
    [
        *((stage, BF16) for stage in ("zero0", "zero1", "zero3")),
        *((stage, AUTOCAST) for stage in ("zero0", "zero2")),
        ("zero2_bf16", {}),
        # With fp32 gradients, stage 1 takes an optimiser class of its own.
        ("zero2_bf16", {"zero_optimization": {"stage": 1}}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_bf16_stays_close_to_fp32(stage, sections, train_shards, val_shards, tmp_path):
    ds_config = shipped_with(stage, tmp_path, **sections)
    flags = {"ds_config": ds_config, "data.val": str(val_shards), "train.micro_batch_size": 3}
    config = tiny_config(train_shards, tmp_path / "run", EVERYTHING_RANDOM | flags)
    folder = train(2, config)
    losses, norms, weights = plain_run(config)

    assert column(folder, "loss") == pytest.approx(losses, abs=0.05)
    assert column(folder, "loss") != pytest.approx(losses, abs=1e-4)
    assert column(folder, "grad_norm") == pytest.approx(norms, rel=0.05)
    head = final_weights(folder)["head.weight"]
    torch.testing.assert_close(head, weights["head.weight"], atol=0.01, rtol=0)
    assert not torch.equal(head, head.bfloat16().float())


@pytest.mark.parametrize(
    ("stage", "flags"),
    [*((stage, {}) for stage in STAGES), slow("zero3_offload", {}), slow("zero0", SGD)],
    ids=str,
)
def test_a_non_finite_step_is_skipped_on_all_ranks(stage, flags, train_shards, tmp_path):
    flags = flags | {"ds_config": shipped_with(stage, tmp_path), "train.micro_batch_size": 3}
    config = tiny_config(train_shards, tmp_path / "run", flags | {"train.max_skipped": 3})
    folder = train(2, config, poison({1, 5, 6}))
    assert [(line["step"], line["loss"]) for line in metrics(folder, "skipped")] == [
        (1, None),
        (5, None),
        (6, None),
    ]
    assert_follows_plain_torch(folder, config, skip={1, 5, 6})


@pytest.mark.parametrize("stage", [slow("zero0"), slow("zero1"), "zero2", slow("zero3")])
def test_a_non_finite_step_is_skipped_in_bf16(stage, train_shards, tmp_path):
    flags = {"ds_config": shipped_with(stage, tmp_path, bf16={"enabled": True}), "log.every": 5}
    folder = train(2, tiny_config(train_shards, tmp_path / "run", flags), poison({2}))
    assert [line["step"] for line in metrics(folder, "skipped")] == [2]
    assert all(tensor.isfinite().all() for tensor in final_weights(folder).values())


def test_a_streak_of_non_finite_steps_stops_the_run(train_shards, tmp_path):
    config = tiny_config(train_shards, tmp_path, {"train.max_skipped": 3, "log.every": 4})
    with pytest.raises(Failure, match="3 steps in a row, up to step 5"):
        train(2, config, poison({3, 4, 5}))
    assert not (tmp_path / "model").exists()
