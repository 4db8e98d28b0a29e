"""A stopped run goes on as if it had not stopped."""

import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.marks import slow
from tests.support.peers import plain_evaluation, plain_run
from tests.support.runs import (
    EVERYTHING_RANDOM,
    assert_same_run,
    column,
    final_weights,
    metrics,
    objective_with_random_head,
    poison,
    saved_steps,
    saved_tensors,
    shipped_with,
    tiny_config,
    train,
)
from vitscale import load_model
from vitscale.data.pipeline.batches import TrainBatches
from vitscale.weights.checkpoint import Header

BF16 = {"bf16": {"enabled": True}}
AUTOCAST = {"torch_autocast": {"enabled": True}}
SGD = {"optim.name": "sgd", "optim.lr": 0.05}
RARER_LAYOUTS = [
    ("zero3_offload", {}, SGD),
    ("zero3", AUTOCAST | {"zero_optimization": {"stage3_param_persistence_threshold": 100}}, {}),
    ("zero0", BF16, {}),
    ("zero2_bf16", {"zero_optimization": {"stage": 1}}, {}),
    ("zero1", {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, {}),
]


@pytest.mark.parametrize(
    ("ds_config", "sections", "flags"),
    [
        # The shipped files as they are: in stage 3, small tensors then stay gathered.
        *((name, None, {}) for name in ("zero2", "zero3")),
        slow("zero0", None, {}),
        slow("zero2_bf16", None, {}),
        *(slow(*case) for case in RARER_LAYOUTS),
    ],
    ids=str,
)
def test_stopped_in_mid_epoch_and_resumed_equals_unbroken(
    ds_config, sections, flags, train_shards, few_val_shards, tmp_path
):
    flags = (EVERYTHING_RANDOM | flags) | {
        "ds_config": ds_config
        if sections is None
        else shipped_with(ds_config, tmp_path, **sections),
        "data.val": str(few_val_shards),
        "eval.every": 4,
        "model.dropout": 0.1,
        "optim.ema": 0.9,
        "train.micro_batch_size": 3,
    }
    # A skipped step leaves Adam's count behind the run's.
    unbroken = train(2, tiny_config(train_shards, tmp_path / "unbroken", flags), poison({2}))
    broken = tmp_path / "broken"
    train(2, tiny_config(train_shards, broken, flags | {"train.stop_at": 5}), poison({2}))
    assert saved_steps(broken)[-1] == 5
    assert not (broken / "model").exists()
    train(2, tiny_config(train_shards, broken, flags))
    assert_same_run(broken, unbroken)


def test_a_chain_of_layouts_follows_the_unbroken_run(train_shards, tmp_path):
    flags = EVERYTHING_RANDOM | {"optim.ema": 0.9, "train.duration": 16, "model.dropout": 0.1}
    unbroken = train(1, tiny_config(train_shards, tmp_path / "unbroken", flags))
    chain = [(2, "zero2", 3, 3), (1, "zero0", 4, 7), (3, "zero3", 1, 12), (3, "zero1", 4, None)]
    for ranks, stage, micro, stop_at in chain:
        layout = {
            "ds_config": shipped_with(stage, tmp_path),
            "train.micro_batch_size": micro,
            "train.stop_at": stop_at,
            "model.recompute": "full" if ranks == 3 else "none",
        }
        broken = train(ranks, tiny_config(train_shards, tmp_path / "broken", flags | layout))
    assert column(broken, "loss") == pytest.approx(column(unbroken, "loss"), abs=1e-5)
    states = saved_tensors(broken, 16), saved_tensors(unbroken, 16)
    torch.testing.assert_close(*states, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("stage", "zero"),
    [
        ("zero0", {}),
        ("zero2", {}),
        slow("zero2", {"round_robin_gradients": True}),
        slow("zero1", {"round_robin_gradients": True, "parameter_alignment": True}),
        ("zero3", {"sub_group_size": 1000}),
    ],
    ids=str,
)
def test_a_checkpoint_holds_plain_torchs_state_and_ema_by_name(
    stage, zero, train_shards, val_shards, tmp_path
):
    flags = {
        "ds_config": shipped_with(stage, tmp_path, zero_optimization=zero),
        "optim.ema": 0.8,
        "optim.ema_warmup": False,
        "data.val": str(val_shards),
    }
    config = tiny_config(train_shards, tmp_path / "run", flags)
    folder = train(2, config)

    torch.manual_seed(0)
    first = objective_with_random_head(config).model.state_dict()
    expected = {f"ema/model.{name}": tensor for name, tensor in first.items()}

    def after_step(model, optimizer):
        for name, parameter in model.named_parameters():
            expected[f"ema/model.{name}"].mul_(0.8).add_(0.2 * parameter.detach())
            expected[f"weights/model.{name}"] = parameter.detach()
            for kind in "exp_avg", "exp_avg_sq":
                expected[f"{kind}/model.{name}"] = optimizer.state[parameter][kind]

    plain_run(config, after_step=after_step)
    saved = saved_tensors(folder, 10)
    torch.testing.assert_close(saved, expected, atol=1e-5, rtol=1e-4)

    checkpoint = folder / "checkpoints" / "step-00000010"
    sizes = [path.stat().st_size for path in checkpoint.glob("*.safetensors")]
    assert len(sizes) == 2
    assert max(sizes) < 0.65 * sum(sizes)
    torch.testing.assert_close(dict(load_model(checkpoint).state_dict()), final_weights(folder))
    assert torch.equal(load_model(folder / "model_ema").head.weight, saved["ema/model.head.weight"])
    (line,) = metrics(folder, "val_top1")
    for prefix, source in ("val", folder), ("ema", folder / "model_ema"):
        loss = plain_evaluation(source, val_shards)["val_loss"]
        assert line[f"{prefix}_loss"] == pytest.approx(loss, abs=1e-5)


def test_records_go_on_without_doubled_steps(train_shards, few_val_shards, tmp_path):
    flags = {
        "checkpoint.every": 4,
        "data.val": str(few_val_shards),
        "eval.every": 2,
        "checkpoint.keep": 9,
    }
    unbroken = train(1, tiny_config(train_shards, tmp_path / "unbroken", flags))
    broken = shutil.copytree(unbroken, tmp_path / "broken")
    for late in broken / "model", *broken.glob("checkpoints/step-000000[01][068]"):
        shutil.rmtree(late)
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "lo')

    train(1, tiny_config(train_shards, broken, flags))
    assert_same_run(broken, unbroken)
    board = EventAccumulator(str(broken / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("loss")] == list(range(1, 11))
    assert [event.step for event in board.Scalars("val_top1")] == [2, 4, 6, 8, 10]


def test_resuming_at_step_a_million_reads_no_earlier_batch(train_shards, tmp_path):
    flags = {"train.duration": 1_000_002}
    train(1, tiny_config(train_shards, tmp_path, flags | {"train.stop_at": 1}))
    path = (tmp_path / "checkpoints" / "step-00000001").rename(
        tmp_path / "checkpoints" / "step-01000000"
    )
    header = json.loads((path / "checkpoint.json").read_text())
    Header(**header | {"step": 1_000_000}).write(path / "checkpoint.json")

    def note_batches():
        make = TrainBatches.begin

        def noted(self, number):
            (tmp_path / f"batch-{number}").touch()
            return make(self, number)

        TrainBatches.begin = noted

    train(1, tiny_config(train_shards, tmp_path, flags), note_batches)
    assert sorted(path.name for path in tmp_path.glob("batch-*")) == [
        "batch-1000000",
        "batch-1000001",
    ]
    assert column(tmp_path, "step") == [1, 1_000_001, 1_000_002]
