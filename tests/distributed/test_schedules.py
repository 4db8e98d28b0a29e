"""Cool-downs, longer runs, progressive resolution, and patch dropout that ends."""

import json
import shutil

import pytest
import torch
from timm.layers import resample_abs_pos_embed

from tests.support.commands import call, succeed
from tests.support.marks import slow
from tests.support.peers import assert_follows_plain_torch, timm_twin
from tests.support.ranks import run_ranks
from tests.support.runs import (
    EVERYTHING_RANDOM,
    as_arguments,
    assert_same_run,
    column,
    final_weights,
    objective_with_random_head,
    randomise_heads,
    saved_steps,
    shipped_with,
    tiny_config,
    tiny_flags,
    train,
)
from vitscale.config import Config
from vitscale.errors import UserError
from vitscale.planning.trace import run_flops
from vitscale.training.loop import pretrain

RSQRT = {"optim.schedule": "rsqrt", "train.warmup": "30%", "checkpoint.keep": 1}
PROGRESSIVE = {"train.early_sizes": "8 12", "train.early_sizes_until": "3 60%"}
PHASES = EVERYTHING_RANDOM | PROGRESSIVE | {"train.patch_dropout_until": 8}


@pytest.fixture(scope="module")
def trunk(train_shards, tmp_path_factory):
    flags = RSQRT | {"checkpoint.milestones": "40% 6", "checkpoint.every": 1, "train.cooldown": 2}
    return train(1, tiny_config(train_shards, tmp_path_factory.mktemp("trunk"), flags))


def branch(trunk, step):
    return RSQRT | {"checkpoint.branch_from": str(trunk / "checkpoints" / f"step-{step:08d}")}


def test_milestones_and_the_start_of_the_cool_down_are_kept(trunk):
    assert saved_steps(trunk) == [4, 6, 8, 10]
    assert json.loads(succeed("status", trunk, "--json"))["milestones"] == [4, 6, 8]


@pytest.mark.parametrize(("step", "duration"), [(4, 7), slow(8, 16)])
def test_a_cool_down_that_branches_is_the_run_of_that_length(
    step, duration, trunk, train_shards, tmp_path
):
    """The warm-up keeps its 3 steps, through a resume too."""
    flags = {"train.duration": duration, "train.cooldown": 3, "optim.final_lr": 1e-4}
    whole = train(
        1, tiny_config(train_shards, tmp_path / "whole", RSQRT | flags | {"train.warmup": 3})
    )
    for stop_at in step + 1, None:
        flags |= branch(trunk, step) | {"train.stop_at": stop_at}
        branched = train(1, tiny_config(train_shards, tmp_path / "branch", flags))
    assert column(branched, "lr") == column(whole, "lr")[step:]
    torch.testing.assert_close(final_weights(branched), final_weights(whole), rtol=0, atol=0)


def test_a_finished_constant_run_is_made_longer_with_no_flag(train_shards, tmp_path):
    flags = {"optim.schedule": "constant", "checkpoint.keep": 1}
    first = {"train.duration": 5, "checkpoint.milestones": "2"}
    train(1, tiny_config(train_shards, tmp_path / "longer", flags | first))
    longer = train(1, tiny_config(train_shards, tmp_path / "longer", flags))
    assert saved_steps(longer) == [2, 10]
    assert_same_run(longer, train(1, tiny_config(train_shards, tmp_path / "whole", flags)))


@pytest.mark.parametrize(
    ("step", "flags", "message"),
    [
        (
            6,
            {"train.duration": 8, "train.cooldown": 4},
            r"jumps from 0.00212 to 0.00106.\n.* of 10 ",
        ),
        (10, {"train.duration": 20, "train.cooldown": 2}, r"jumps.*\n.*cooled down since step 8"),
        (6, {"optim.schedule": "linear", "train.cooldown": 2}, "jumps from 0.00212 to 0.00171"),
    ],
)
def test_a_jump_in_the_learning_rate_is_named(step, flags, message, trunk, train_shards, tmp_path):
    with pytest.raises(UserError, match=message):
        train(1, tiny_config(train_shards, tmp_path, branch(trunk, step) | flags))


def test_an_allowed_jump_is_named_too(trunk, train_shards, tmp_path):
    flags = branch(trunk, 6) | {"optim.lr": 6e-4, "checkpoint.allow_changes": True}
    words = as_arguments(tiny_flags(train_shards, tmp_path, flags))
    status, out, err = run_ranks(1, call, "pretrain", *words)[0]
    assert status == 0
    assert "After step 6 the learning rate jumps from 0.00212 to 0.000424." in out + err


def timm_at_any_size(config):
    torch.manual_seed(0)
    twin = timm_twin(objective_with_random_head(config).model)
    twin.patch_embed.strict_img_size = False

    def add_positions(x):
        side = round(x.shape[1] ** 0.5)
        table = resample_abs_pos_embed(twin.pos_embed, (side, side), (4, 4))
        return torch.cat([twin.cls_token.expand(len(x), -1, -1), x], dim=1) + table

    twin._pos_embed = add_positions
    return twin


@pytest.mark.parametrize(
    ("stage", "ranks", "flags"),
    [
        ("zero2", 2, {"train.cuda_graphs": True, "train.micro_batch_size": 3}),
        slow("zero3", 3, {"data.workers": 2}),
        slow("zero0", 1, {"model.recompute": "full"}),
    ],
    ids=str,
)
def test_the_phases_follow_timm_in_any_layout(stage, ranks, flags, train_shards, tmp_path):
    flags = PHASES | flags | {"ds_config": shipped_with(stage, tmp_path)}
    config = tiny_config(train_shards, tmp_path / "run", flags)
    assert_follows_plain_torch(train(ranks, config), config, model=timm_at_any_size(config))


def test_the_phases_resume_and_their_flops_are_counted(train_shards, few_val_shards, tmp_path):
    flags = PHASES | {"data.val": str(few_val_shards), "eval.every": 5, "log.every": 4}
    flags |= {"data.augment_on": "device", "model.drop_path": 0}
    unbroken = train(2, config := tiny_config(train_shards, tmp_path / "unbroken", flags))
    for stop_at in 3, 7, None:
        stopping = tiny_config(
            train_shards, tmp_path / "broken", flags | {"train.stop_at": stop_at}
        )
        broken = train(2, stopping)
    assert_same_run(broken, unbroken)
    assert sorted(set(column(unbroken, "step"))) == [3, 4, 5, 6, 8, 10]  # each phase ends in a line

    inputs = 3 * [(8, 0.25)] + 3 * [(12, 0.25)] + 2 * [(16, 0.25)] + 2 * [(16, 0)]
    models = (config.with_model(image_size=s, patch_dropout=d).model for s, d in inputs)
    (row,) = json.loads(succeed("compare", unbroken, "--json"))
    assert row["flops"] == pytest.approx(
        12 * sum(run_flops(Config(model=model)) for model in models)
    )


@pytest.mark.parametrize(
    "flags",
    [
        {"objective.name": "mae", "model.positions": "sincos"},
        slow({"objective.name": "masked_patch", "model.positions": "relative"}),
        slow(
            {"model.positions": "2d", "model.image_size": "16x24", "train.early_sizes": "8x12 12"}
        ),
        slow({"model.resnet_stages": "1", "model.resnet_width": 0.5, "optim.name": "sgd"}),
    ],
    ids=str,
)
def test_other_objectives_and_positions_are_free_of_the_layout(flags, train_shards, tmp_path):
    flags = PROGRESSIVE | flags
    one = train(1, tiny_config(train_shards, tmp_path / "one", flags))
    flags |= {"ds_config": shipped_with("zero3", tmp_path), "train.micro_batch_size": 2}
    train(2, tiny_config(train_shards, tmp_path / "two", flags | {"train.stop_at": 4}))
    two = train(2, tiny_config(train_shards, tmp_path / "two", flags))
    assert column(two, "loss") == pytest.approx(column(one, "loss"), abs=2e-5)


def test_each_phase_compiles_once(train_shards, tmp_path):
    flags = PHASES | {"train.compile": True, "model.pool": "mean", "model.depth": 3}

    def rank():
        randomise_heads()
        with torch.compiler.set_stance(force_backend="eager"):
            pretrain(tiny_config(train_shards, tmp_path, flags))
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    assert run_ranks(1, rank) == [4]


def test_a_longer_run_may_not_move_a_phase_that_has_begun(train_shards, tmp_path):
    flags = PROGRESSIVE | {"optim.schedule": "constant", "train.stop_at": 7}
    shutil.copytree(train(1, tiny_config(train_shards, tmp_path / "a", flags)), tmp_path / "b")
    flags |= {"train.duration": 20, "train.stop_at": 8}
    with pytest.raises(UserError, match="resolution or the patch dropout would have changed"):
        train(1, tiny_config(train_shards, tmp_path / "a", flags))
    pinned = tiny_config(train_shards, tmp_path / "b", flags | {"train.early_sizes_until": "3 6"})
    assert saved_steps(train(1, pinned))[-1] == 8
