"""LAMB and layer decay, which must find each tensor in ZeRO's partitions, against timm's."""

import pytest
import torch

from tests.support.marks import slow
from tests.support.peers import assert_follows_plain_torch, plain_run
from tests.support.runs import (
    assert_same_run,
    column,
    poison,
    shipped_with,
    tiny_config,
    train,
)
from vitscale.objectives import create_objective

LAMB = {"optim.name": "lamb", "optim.lr": 0.02, "optim.eps": 1e-4, "train.micro_batch_size": 3}
DEIT = {"model.layer_scale": 0.5, "model.class_position": False, "model.drop_path": 0.3}


@pytest.mark.parametrize(
    ("stage", "zero", "ranks"),
    [
        ("zero2", {}, 2),
        ("zero3", {}, 2),
        slow("zero0", {}, 2),
        slow("zero1", {}, 2),
        slow("zero3_offload", {}, 2),
        slow("zero2", {"offload_optimizer": {"device": "cpu"}, "round_robin_gradients": True}, 2),
        slow("zero3", {"sub_group_size": 1000}, 4),
    ],
    ids=str,
)
def test_lamb_follows_timms(stage, zero, ranks, train_shards, tmp_path):
    flags = LAMB | DEIT | {"ds_config": shipped_with(stage, tmp_path, zero_optimization=zero)}
    config = tiny_config(train_shards, tmp_path / "run", flags)
    assert_follows_plain_torch(train(ranks, config, poison({4})), config, skip={4}, atol=1e-5)


@pytest.mark.parametrize("stage", [slow("zero0"), "zero2_bf16"])
def test_lamb_in_bf16_stays_close(stage, train_shards, tmp_path):
    flags = LAMB | {"ds_config": shipped_with(stage, tmp_path, bf16={"enabled": True})}
    config = tiny_config(train_shards, tmp_path / "run", flags)
    assert column(train(2, config), "loss") == pytest.approx(plain_run(config)[0], abs=0.05)


@pytest.mark.slow
def test_lamb_resumes_across_layouts(train_shards, tmp_path):
    chain = [(2, "zero2", 2), (1, "zero0", 4), (3, "zero3", 7), (2, "zero1", None)]
    for ranks, stage, stop_at in chain:
        layout = {"ds_config": shipped_with(stage, tmp_path), "train.micro_batch_size": 2}
        flags = LAMB | layout | {"train.stop_at": stop_at}
        folder = train(ranks, config := tiny_config(train_shards, tmp_path / "run", flags))
    assert_follows_plain_torch(folder, config, atol=1e-5)


def test_lamb_resumes_bit_for_bit_with_repeated_samples(train_shards, tmp_path):
    flags = LAMB | {"augment.repeats": 3, "augment.three_augment": True, "augment.cutmix": 1}
    unbroken = train(2, tiny_config(train_shards, tmp_path / "unbroken", flags))
    train(2, tiny_config(train_shards, tmp_path / "broken", flags | {"train.stop_at": 5}))
    assert_same_run(train(2, tiny_config(train_shards, tmp_path / "broken", flags)), unbroken)


def test_lamb_takes_its_norms_in_one_collective_a_step(train_shards, tmp_path):
    def count_sums_of_squares():
        all_reduce = torch.distributed.all_reduce

        def counting(tensor, *args, **options):
            if tensor.dtype == torch.float64 and tensor.ndim == 2:
                with (tmp_path / f"rank-{torch.distributed.get_rank()}").open("a") as file:
                    print(tensor.numel(), file=file)
            return all_reduce(tensor, *args, **options)

        torch.distributed.all_reduce = counting

    train(2, tiny_config(train_shards, tmp_path / "run", LAMB), count_sums_of_squares)
    assert (tmp_path / "rank-0").read_text().split() == [str(2 * 32)] * 10  # for its 32 tensors


@pytest.mark.parametrize(
    ("stage", "optimizer"),
    [slow("zero0", "sgd"), slow("zero1", "lamb"), ("zero2", "adamw"), slow("zero3", "sgd")],
)
def test_layer_decay_follows_timms(stage, optimizer, train_shards, tmp_path):
    flags = {"optim.name": optimizer, "optim.layer_decay": 0.6, "optim.lr": 0.01}
    flags |= {"ds_config": shipped_with(stage, tmp_path), "optim.head_lr_scale": 2}
    config = tiny_config(train_shards, tmp_path / "run", flags)
    assert_follows_plain_torch(train(2, config), config)


@pytest.mark.parametrize("name", ["lamb", "adamw"])
def test_a_new_head_starts_at_zero_unless_its_steps_would_be_zero(name, train_shards):
    head = create_objective(tiny_config(train_shards, flags={"optim.name": name})).model.head
    assert head.weight.std().item() == pytest.approx(0.02 * (name == "lamb"), abs=0.005)
