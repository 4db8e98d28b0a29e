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


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({}, id="adamw", marks=pytest.mark.slow),
        pytest.param({"train.micro_batch_size": 2, "model.recompute": "full"}, id="accumulating"),
        # Adam hides a wrongly scaled gradient, and so does clipping.
        pytest.param(
            SGD | {"optim.clip": 0, "train.micro_batch_size": 3, "model.recompute": "cheap"},
            id="unclipped sgd",
        ),
    ],
)
@pytest.mark.parametrize("ranks", [slow(1), 2])
@pytest.mark.parametrize("stage", STAGES)
def test_stages(stage, ranks, flags, train_shards, tmp_path):
    flags = flags | {"ds_config": shipped_with(stage, tmp_path)}
    config = tiny_config(train_shards, tmp_path / "run", flags)
    assert_follows_plain_torch(train(ranks, config), config)


@pytest.mark.parametrize(
    ("ranks", "micro", "flags"), [slow(1, 12, {}), (2, 3, {}), slow(2, 2, SGD)], ids=str
)
@pytest.mark.parametrize("stage", ["zero1", "zero2", "zero3_offload"])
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


@pytest.mark.parametrize("section", ["bf16", "torch_autocast"])
@pytest.mark.parametrize("stage", [*STAGES, "zero2_bf16"])
@pytest.mark.slow
def test_bf16_stays_close_to_fp32(stage, section, train_shards, val_shards, tmp_path):
    if stage == "zero2_bf16":  # with fp32 gradients, stage 1 takes an optimiser class of its own
        ds_config = shipped_with(
            stage, tmp_path, zero_optimization={"stage": 1 + (section == "bf16")}
        )
    else:
        ds_config = shipped_with(stage, tmp_path, **{section: {"enabled": True}})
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


@pytest.mark.parametrize("stage", STAGES)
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
