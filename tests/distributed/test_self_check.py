"""A run checks that it computes with its master weights, and stage 3 that it has the right ones."""

import os

import pytest
import torch

from tests.support.marks import slow
from tests.support.runs import (
    column,
    extend_objectives,
    poison,
    saved_steps,
    self_checks,
    shipped_with,
    tiny_config,
    train,
)
from vitscale.engine.engine import Engine
from vitscale.errors import Fault

AUTOCAST = {"torch_autocast": {"enabled": True}}
DINO = {"objective.name": "dino", "objective.prototypes": 8, "model.num_classes": 0}


def on_rank_1_after(step, damage):
    """Return a `prepare` that calls `damage(engine)` once this step is done."""

    def prepare():
        after_update = Engine.after_update

        def damaging(engine, done, norm):
            after_update(engine, done, norm)
            if done == step and os.environ["RANK"] == "1":
                with torch.no_grad():
                    damage(engine)

        Engine.after_update = damaging

    return prepare


def flip_a_bit(tensor):
    tensor.view(-1)[:2].view(torch.int16)[0] ^= 1


def damage_gathered(engine):
    (flat := engine.flats[-1]).settle()
    flip_a_bit(flat.whole)


def damage_shard(engine):
    flip_a_bit(engine.flats[-1].parameter.ds_tensor)


def damage_teacher(engine):
    flip_a_bit(engine.module.teacher.blocks[0].attn.qkv.weight)


def damage_replica(engine):
    engine.flats[-1].whole.mul_(1.001)


@pytest.mark.parametrize(
    ("stage", "step", "damage", "flags", "message"),
    [
        ("zero2", 4, damage_gathered, {}, r"rank 1, model\.blocks\.0\.attn\.qkv\.weight"),
        ("zero3", 1, damage_shard, {}, r"rank 0, model\.blocks\.1\."),
        slow("zero3_offload", 2, damage_shard, {}, r"rank 0, model\.blocks\.1\."),
        slow("zero1", 4, damage_teacher, DINO, r"rank 1, teacher\.blocks\.0\.attn\.qkv\.weight"),
        slow("zero0", 1, damage_replica, {}, "rank 1, the weights are not those of rank 0"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:13]),
)
def test_wrong_weights_on_one_rank_stop_the_run_before_they_are_saved(
    stage, step, damage, flags, message, train_shards, tmp_path
):
    sections = {"bf16": {"enabled": True}} if "offload" in stage else AUTOCAST
    flags = flags | {"ds_config": shipped_with(stage, tmp_path, **sections), "checkpoint.every": 4}
    with pytest.raises(Fault, match=rf"failed after step {step}\. On {message}"):
        train(2, tiny_config(train_shards, tmp_path / "run", flags), on_rank_1_after(step, damage))
    assert not saved_steps(tmp_path / "run")


def test_a_first_batch_that_is_not_finite_puts_the_check_off(train_shards, tmp_path):
    flags = {"train.fp8": True, "model.width": 32, "train.duration": 4}
    train(2, tiny_config(train_shards, tmp_path, flags), poison({1}))
    (check,) = self_checks(tmp_path)
    assert (check["step"], check["fallbacks"]) == (1, [])
    assert "FP8" in check["path"]


def tapping(uses_the_output):
    """The loss also takes a tensor from inside the first block."""

    class Tapping:
        def __init__(self, model, config):
            super().__init__(model, config)
            keep = lambda *given: vars(self).update(tapped=given[2])  # noqa: E731
            model.blocks[0].mlp.register_forward_hook(keep)

        def score(self, images, batch, key):
            scores = super().score(images, batch, key)
            base = scores.losses if uses_the_output else scores.losses.detach()
            return scores._replace(losses=base + self.tapped.square().mean(dim=(1, 2)))

    return lambda: extend_objectives(Tapping)


@pytest.mark.parametrize("uses_the_output", [slow(True), False])
def test_a_tensor_from_inside_a_block_has_its_gradient(uses_the_output, train_shards, tmp_path):
    """Stage 3 has one buffer here, and graphs would leave the hook with a stale tensor."""
    one_buffer = {"stage3_max_live_parameters": 0}
    flags = {"ds_config": shipped_with("zero3", tmp_path, zero_optimization=one_buffer)}
    flags |= {"train.cuda_graphs": uses_the_output}
    plain = train(1, tiny_config(train_shards, tmp_path / "plain"), tapping(uses_the_output))
    tuned = train(2, tiny_config(train_shards, tmp_path / "tuned", flags), tapping(uses_the_output))
    assert column(tuned, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=1e-4)


@pytest.mark.parametrize("stage", ["zero3_offload", slow("zero3")])
def test_a_block_that_runs_twice_has_both_gradients(stage, train_shards, tmp_path):
    flags = DINO | {"objective.local_crops": 2, "train.duration": 4}
    plain = train(1, tiny_config(train_shards, tmp_path / "plain", flags))
    flags |= {"ds_config": shipped_with(stage, tmp_path)}
    sharded = train(2, tiny_config(train_shards, tmp_path / "sharded", flags))
    assert column(sharded, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=1e-3)
