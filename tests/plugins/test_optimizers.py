"""Tests a plug-in optimiser under ZeRO against the same rule on whole tensors in plain torch."""

import pytest
import torch

import vitscale
from tests.support.marks import slow
from tests.support.peers import assert_follows_plain_torch
from tests.support.runs import poison, shipped_with, tiny_config, train
from vitscale.config.plugins import register


def define_optimizers():
    def unit_rows(whole):
        return torch.nn.functional.normalize(whole.flatten(1), eps=1e-3).view_as(whole)

    class Rows(vitscale.Optimizer):
        """An optimiser that needs whole matrices, global norms, sharded state and a buffer."""

        state = ("velocity",)

        def buffers(self, name, shape):
            return {"total": torch.ones(())}

        def step(self, update):
            for t in update.tensors:
                t.state["velocity"] = (t.state["velocity"] + t.grad) / 2
            directions = {t.name: t.state["velocity"].clone() for t in update.tensors}
            matrices = {t.name: directions[t.name] for t in update.tensors if t.weight_decay}
            wholes = update.sharding.gather(matrices)
            update.sharding.scatter({name: unit_rows(w) for name, w in wholes.items()}, matrices)
            squares = torch.stack([t.grad.square().sum() for t in update.tensors])
            for t, square in zip(update.tensors, update.sharding.sum(squares), strict=True):
                total = t.state["total"].add_(square)
                t.weight.sub_(update.lr * t.lr_scale * directions[t.name] / total / update.count)

    class Plain(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    state["count"] = state.get("count", 0) + 1
                    state["total"] = state.get("total", 1) + p.grad.square().sum()
                    state["v"] = (state.get("v", 0) + p.grad) / 2
                    direction = unit_rows(state["v"]) if group["weight_decay"] else state["v"]
                    p -= group["lr"] * direction / state["total"] / state["count"]

    return Rows, Plain


@pytest.mark.parametrize(
    ("stage", "zero", "ranks"),
    [
        ("zero2", {}, 3),
        slow("zero3", {}, 2),
        slow("zero0", {}, 2),
        slow("zero1", {"reduce_scatter": False}, 2),
        slow("zero3_offload", {"sub_group_size": 1000}, 2),
    ],
    ids=str,
)
def test_a_plugin_follows_plain_torch_through_a_skipped_step_and_a_resume(
    stage, zero, ranks, train_shards, tmp_path
):
    rows, plain = define_optimizers()

    def prepare():
        register("rows")(rows)
        poison({4})()

    register("rows")(rows)
    flags = {"optim.name": "rows", "optim.lr": 0.05, "optim.layer_decay": 0.8}
    flags["ds_config"] = shipped_with(stage, tmp_path, zero_optimization=zero)
    flags["train.micro_batch_size"] = 2
    config = tiny_config(train_shards, tmp_path / "run", flags)
    train(ranks, config.with_train(stop_at=6), prepare)
    folder = train(ranks, config, prepare)
    assert_follows_plain_torch(folder, config, skip={4}, atol=1e-5, other=plain)
