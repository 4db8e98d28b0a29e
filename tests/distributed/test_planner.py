"""The planner's model of DeepSpeed, against real ranks, and runs that choose by it."""

import json
import os
import re
from pathlib import Path

import pytest
import torch

from benchmarks.cases.probed_pretrain import weigh_in_first_step
from tests.support.ranks import run_ranks
from tests.support.runs import assert_same_run, at_step, column, shipped_with, tiny_config, train
from vitscale.config.layout import Fit
from vitscale.errors import Failure
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import exchanged_bytes
from vitscale.planning.workload import Workload
from vitscale.training import devices
from vitscale.training.loop import pretrain

SMALL_BUCKETS = {"reduce_bucket_size": 60_001}
NO_REUSE = {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": 0}


def bytes_written():
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


@pytest.mark.parametrize(
    ("name", "sections", "flags"),
    [
        ("zero0", {}, {"optim.name": "sgd"}),
        ("zero1", {}, {}),
        ("zero1", {}, {"train.micro_batch_size": 2}),
        ("zero2", {}, {"optim.ema": 0.9}),
        ("zero2", {}, {"optim.name": "lamb", "model.freeze": 6}),
        ("zero2", {"torch_autocast": {"enabled": True}}, {}),
        ("zero3", {}, {}),
        ("zero2_bf16", {}, {}),
        ("zero3", {"bf16": {"enabled": True}}, {}),
    ],
    ids=str,
)
@pytest.mark.slow
def test_state_and_traffic_are_as_predicted(name, sections, flags, train_shards, tmp_path):
    zero = SMALL_BUCKETS | (NO_REUSE if name == "zero3" else {})
    flags = {"train.micro_batch_size": 1} | flags
    flags |= {"model.width": 64, "model.depth": 12, "model.recompute": "none"}
    flags |= {"train.batch_size": 4, "train.duration": 3}
    flags |= {"train.self_check": False}  # It would gather the weights once more after step 2.
    flags["ds_config"] = shipped_with(name, tmp_path, zero_optimization=zero, **sections)
    config = tiny_config(train_shards, tmp_path / "run", flags)

    def rank():
        weigh_in_first_step(tmp_path / "state.json")
        marks = []
        for step in 2, 3:
            at_step(step, lambda step=step: marks.append((step, bytes_written())))()
        pretrain(config)
        return marks

    marks = dict(run_ranks(2, rank)[0][::-1])  # each step's first micro-step
    workload = Workload.of(config, 2, on_gpu=False)
    memory, state = predict_memory(workload), json.loads((tmp_path / "state.json").read_text())
    assert memory.weights + memory.gradients + memory.optimizer == pytest.approx(state, rel=0.05)
    # gloo's reduce-scatter is an all-reduce, so it sends the gradients twice.
    layout = workload.layout
    reductions = layout.scatters * (layout.accumulation if layout.stage > 1 else 1)
    twice = reductions * workload.trace.trained * workload.wire_bytes / 2
    on_gloo = exchanged_bytes(workload) + twice
    assert on_gloo == pytest.approx(marks[3] - marks[2], rel=0.05)


def with_usable_memory(config, fit, margin=0):
    """Simulate devices on which `fit` only just fits."""
    usable = predict_memory(Workload.of(config, 2, on_gpu=False).fitted(fit)).total + margin

    def prepare():
        devices.total_memory = lambda _: usable
        devices.usable_memory = lambda total, _: total

    return prepare


def recorded_fit(folder):
    newest = max((folder / "checkpoints").glob("step-*"))
    fit = json.loads((newest / "checkpoint.json").read_text())["fit"]
    return fit["micro_batch_size"], fit["recompute"], fit["recompute_blocks"]


TIGHT = Fit(micro_batch_size=6, recompute="cheap", recompute_blocks=4)
DEEP = {"model.depth": 8, "train.duration": 6}


@pytest.fixture(scope="module")
def roomy(train_shards, tmp_path_factory):
    return train(2, tiny_config(train_shards, tmp_path_factory.mktemp("roomy"), DEEP))


def test_a_run_on_small_devices_recomputes_just_enough_and_learns_the_same(
    roomy, train_shards, tmp_path
):
    config = tiny_config(train_shards, tmp_path / "tight", DEEP)
    tight = train(2, config, with_usable_memory(config, TIGHT))
    assert (recorded_fit(roomy), recorded_fit(tight)) == ((6, "none", None), (6, "cheap", 4))
    assert_same_run(tight, roomy)
    assert "recompute: auto" in (tight / "config.yaml").read_text()


def test_an_unset_micro_batch_shrinks_to_fit_the_smallest_device(roomy, train_shards, tmp_path):
    config = tiny_config(train_shards, tmp_path / "tight", DEEP | {"model.recompute": "none"})
    fit = Fit(micro_batch_size=2, recompute="none", recompute_blocks=None)
    shrink = with_usable_memory(config, fit)

    def only_on_rank_1():
        total_memory = devices.total_memory
        shrink()
        if os.environ["RANK"] == "0":
            devices.total_memory = total_memory

    tight = train(2, config, only_on_rank_1)
    assert recorded_fit(tight) == (2, "none", None)
    assert json.loads((tight / "deepspeed.json").read_text())["gradient_accumulation_steps"] == 3
    assert column(tight, "loss") == pytest.approx(column(roomy, "loss"), abs=1e-5)


def test_the_same_devices_reuse_a_checkpoints_choice_and_others_choose_again(
    train_shards, tmp_path
):
    def until(step, ranks, prepare=None, flags=None):
        flags = DEEP | {"train.stop_at": step} | (flags or {})
        return recorded_fit(train(ranks, tiny_config(train_shards, tmp_path, flags), prepare))

    def as_an_earlier_release():
        devices.choose_fit = lambda *_: TIGHT.model_copy(update={"micro_batch_size": 2})

    assert until(1, 2, as_an_earlier_release) == (2, "cheap", 4)
    assert until(2, 2) == (2, "cheap", 4)
    assert until(3, 1) == (12, "none", None)
    assert until(4, 1, flags={"model.recompute": "mlp"}) == (12, "mlp", None)


def test_running_out_of_memory_says_what_to_change(train_shards, tmp_path):
    config = tiny_config(train_shards, tmp_path, DEEP | {"ds_config": "zero0"})
    with pytest.raises(Failure, match="Out of memory on a CPU") as failure:
        train(1, config, at_step(2, lambda: torch.empty(2**60, dtype=torch.uint8)))
    assert "--train.micro_batch_size 6" in str(failure.value)
    assert "--model.recompute cheap" in str(failure.value)
