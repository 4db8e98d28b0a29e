"""Muon on real ranks, against torch's, with AdamW for what isn't a block's matrix."""

from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch.optim import _muon

from tests.support.marks import slow
from tests.support.peers import assert_follows_plain_torch
from tests.support.ranks import run_ranks
from tests.support.runs import (
    EVERYTHING_RANDOM,
    poison,
    randomise_heads,
    saved_tensors,
    shipped_with,
    tiny_config,
    train,
    train_across_layouts,
)
from vitscale import UserError
from vitscale.config import load_config
from vitscale.optim import muon
from vitscale.optim.base import create_optimizer
from vitscale.training.loop import pretrain

MUON = {"optim.name": "muon", "optim.layer_decay": 0.8, "optim.clip": 0.5}


class TorchsOwn:
    """torch's two optimisers as one. In this model, a block's matrix is 2-D and has no class."""

    def __init__(self, groups, _, rule="match_rms_adamw"):
        def part(of_muon):
            def chosen(group):
                return [p for p in group["params"] if (p.ndim == 2 and len(p) != 7) == of_muon]

            return [group | {"params": chosen(group)} for group in groups if chosen(group)]

        self.parts = (
            torch.optim.Muon(part(True), adjust_lr_fn=rule),
            torch.optim.AdamW(part(False), eps=1e-5),
        )
        self.param_groups = [group for each in self.parts for group in each.param_groups]

    def zero_grad(self):
        for each in self.parts:
            each.zero_grad()

    def step(self):
        with patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):  # a CPU run is in fp32
            for each in self.parts:
                each.step()


def test_in_bf16_the_iteration_is_torchs():
    torch.manual_seed(0)
    for shape in (3, 16, 48), (3, 48, 16), (2, 20, 20):
        batch = torch.randn(shape)
        expected = [
            _muon._zeropower_via_newtonschulz(m, (3.4445, -4.775, 2.0315), 5, 1e-7) for m in batch
        ]
        torch.testing.assert_close(
            muon.orthogonalise(batch.bfloat16()), torch.stack(expected), atol=0.03, rtol=0
        )


@pytest.mark.parametrize(
    ("stage", "ranks"), [("zero0", 2), slow("zero1", 3), slow("zero2", 3), slow("zero3", 3)]
)
def test_it_follows_torchs_through_a_skipped_step(stage, ranks, train_shards, tmp_path):
    flags = MUON | {"ds_config": shipped_with(stage, tmp_path), "train.micro_batch_size": 2}
    config = tiny_config(train_shards, tmp_path / "run", flags)
    assert_follows_plain_torch(train(ranks, config, poison({3})), config, {3}, other=TorchsOwn)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "zero"),
    [
        ("zero3_offload", {}),
        ("zero2", {"reduce_scatter": False}),
        ("zero3", {"sub_group_size": 1000}),
    ],
    ids=str,
)
def test_so_it_does_where_deepspeed_clips(stage, zero, train_shards, tmp_path):
    flags = MUON | {"ds_config": shipped_with(stage, tmp_path, zero_optimization=zero)}
    config = tiny_config(train_shards, tmp_path / "run", flags | {"optim.muon_scale": "original"})
    assert_follows_plain_torch(train(2, config), config, other=partial(TorchsOwn, rule="original"))


def test_stopped_in_stage_2_and_resumed_in_stage_3(train_shards, tmp_path):
    folder, config = train_across_layouts(
        train_shards, tmp_path, MUON | EVERYTHING_RANDOM | {"augment.erase": 0}
    )
    assert_follows_plain_torch(folder, config, other=TorchsOwn)


@pytest.mark.parametrize("stage", ["zero0", "zero2"])
def test_each_matrix_goes_to_one_rank_and_like_ones_are_batched(stage, train_shards, tmp_path):
    flags = MUON | {"ds_config": stage, "model.depth": 4, "optim.muon_split_qkv": True}
    config = tiny_config(train_shards, tmp_path, flags | {"train.duration": 1, "train.warmup": 0})

    def rank():
        randomise_heads()
        seen, orthogonalise = [], muon.orthogonalise
        muon.orthogonalise = lambda batch: (seen.append(tuple(batch.shape)), orthogonalise(batch))[
            1
        ]
        pretrain(config)
        return sorted(seen)

    of_attention = [(2, 20, 20), (6, 20, 20)]
    assert run_ranks(2, rank) == [
        sorted([*of_attention, mlp]) for mlp in ((4, 80, 20), (4, 20, 80))
    ]


def test_adamw_does_not_take_over_its_state(train_shards, tmp_path):
    train(1, tiny_config(train_shards, tmp_path, MUON | {"train.stop_at": 3}))
    flags = {"optim.name": "adamw", "train.stop_at": 4, "checkpoint.allow_changes": True}
    train(1, tiny_config(train_shards, tmp_path, MUON | flags))
    name = "weights/model.blocks.1.mlp.fc1.weight"
    moved = saved_tensors(tmp_path, 4)[name] - saved_tensors(tmp_path, 3)[name]
    assert 0 < moved.abs().max() < 3e-3  # Adam's first step is the learning rate at most


def test_a_resnet_is_refused():
    config = load_config([], {"model.name": "R26x1", "optim.name": "muon"})
    with pytest.raises(UserError, match="ResNet has none"):
        create_optimizer(config.optim).check(config)
