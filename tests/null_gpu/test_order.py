"""Whole runs on two null GPUs that compute: no stream races another, and the values are the CPU's.

Each run accumulates, prefetches its batches, saves in the background and evaluates with an EMA.
A wait of the host's would hide a race, and there is none from step 4 to step 6.
"""

from unittest.mock import patch

import pytest
import torch

from tests.support.marks import slow
from tests.support.models import save_small_model
from tests.support.null_gpus import Race, train_on
from tests.support.runs import (
    EVERYTHING_RANDOM,
    column,
    self_checks,
    shipped_with,
    tiny_config,
    train,
)

pytestmark = pytest.mark.xdist_group("order")

RUN = EVERYTHING_RANDOM | {"model.width": 32, "model.depth": 3, "train.compile": False}
RUN |= {"train.duration": 6, "train.micro_batch_size": 3, "train.cuda_graphs": False}
RUN |= {"optim.lr": 1e-3}
RUN |= {"eval.every": 3, "checkpoint.every": 3, "optim.ema": 0.9, "log.every": 3}
QUICK = {"train.self_check": False, "model.depth": 2}
GRAPHS = {"train.cuda_graphs": True}
DINO = {"objective.name": "dino", "objective.prototypes": 32, "objective.local_crops": 2}
DINO |= {"objective.local_size": 8, "objective.head_width": 16, "objective.bottleneck": 8}
DINO |= {"augment.mixup": 0, "augment.cutmix": 0, "model.patch_dropout": 0, "model.num_classes": 0}
DINO |= {"objective.smoothing": None, "optim.ema": None}
LORA = {"model.lora_rank": 2, "optim.lora_lr_scale": 1, "from_scratch": True}
DISTILL = {"objective.name": "distill", "objective.smoothing": None}
# A flat for each block. Stage 3 has room for two blocks, so it gathers the others again.
SMALL_BUCKETS = {"reduce_bucket_size": 1}
FEW_GATHERED = {"stage3_max_live_parameters": 25_000, "stage3_prefetch_bucket_size": 10_000}


def is_in_fp32(flags):
    """In so small a model, DINO's sharp targets magnify bf16's rounding to several percent."""
    return flags.get("objective.name") == "dino"


@pytest.fixture
def config_for(train_shards, few_val_shards, tmp_path):
    def config(name, ds_config, flags=None, zero=None):
        sizes = FEW_GATHERED if "zero3" in ds_config else SMALL_BUCKETS
        sections = {"zero_optimization": sizes | (zero or {})}
        sections |= {"torch_autocast": {"enabled": False}} if is_in_fp32(flags or {}) else {}
        ds_config = shipped_with(ds_config, tmp_path, **sections)
        flags = RUN | {"data.val": str(few_val_shards), "ds_config": ds_config} | (flags or {})
        if flags.get("objective.name") == "distill":
            flags["objective.teacher"] = str(tmp_path / "teacher")
            if not (tmp_path / "teacher").exists():
                save_small_model(tmp_path / "teacher", None, num_classes=7, image_size=16)
        flags = {name: value for name, value in flags.items() if value is not None}
        return tiny_config(train_shards, tmp_path / name, flags)

    return config


@pytest.mark.parametrize(
    ("ds_config", "flags", "zero"),
    [
        slow("zero0", GRAPHS | {"optim.name": "muon"}, {}),
        slow("zero1", QUICK | {"optim.name": "sgd"}, {}),
        ("zero2", QUICK | GRAPHS | {"optim.name": "lamb", "data.workers": 1}, {}),
        slow("zero2", QUICK | DINO, {}),
        ("zero3", GRAPHS | {"optim.name": "muon", "log.diagnostics": 2}, {}),
        slow("zero3_offload", QUICK | {"optim.name": "lamb"}, {}),
        slow("zero3", DISTILL, {}),
        slow("zero3", DINO | GRAPHS, {}),
        slow("zero3", {"model.freeze": 1, "model.recompute": "full"}, {"overlap_comm": False}),
        ("zero3", LORA | GRAPHS, {}),
        slow("zero2", LORA | {"train.compile": True, "model.drop_path": 0}, {}),
        slow("zero3_offload", LORA | QUICK, {}),
        slow("zero3", {"model.resnet_stages": "1", "model.resnet_width": 0.5}, {}),
        slow("zero3", {"model.positions": "relative", "model.patch_dropout": 0}, {}),
        slow("zero3", {}, {"reduce_scatter": False}),
        slow("zero3", {}, {"offload_optimizer": {"device": "cpu"}}),
        slow("zero3_offload", DINO, {}),
        slow("zero2", {}, {"reduce_scatter": False}),
        slow("zero2", DINO, {"offload_optimizer": {"device": "cpu"}}),
        slow("zero1", GRAPHS, {"offload_optimizer": {"device": "cpu"}}),
        slow("zero2_bf16", GRAPHS, {}),
    ],
    ids=lambda value: str(value)[-60:],
)
def test_no_stream_races_another(ds_config, flags, zero, two_gpus, config_for):
    on_gpus = train_on(two_gpus, config_for("gpu", ds_config, flags, zero))
    on_cpu = train(1, config_for("cpu", "zero0", flags | {"train.cuda_graphs": False}))
    if (on_gpus / "self_check.json").exists():
        assert [check["fallbacks"] for check in self_checks(on_gpus)] == [[]]
    close = 1e-3 if is_in_fp32(flags) else 0.03
    for name in "loss", "val_loss", "ema_loss":
        assert column(on_gpus, name) == pytest.approx(column(on_cpu, name), rel=close)
    expected = column(on_cpu, "grad_norm")
    assert column(on_gpus, "grad_norm") == pytest.approx(expected, rel=3 * close)


def without(target):
    return lambda: patch(target, lambda *_: None)


@pytest.mark.parametrize(
    ("ds_config", "zero", "removed", "race"),
    [
        ("zero3", {}, "flat.Flat.settle", "does not wait for all_gather"),
        slow("zero2", {}, "flat.Flat.settle", "does not wait for all_gather"),
        slow("zero1", {}, "exchange.Exchange._wait", "does not wait for reduce_scatter"),
        slow(
            "zero3", {"reduce_scatter": False}, "internals._order_gathers", "wait for _fused_adam"
        ),
        slow("zero0", {}, "engine.torch.Tensor.record_stream", r"\(device.py:\d+\) does not wait"),
    ],
    ids=str,
)
def test_a_wait_that_is_taken_away_is_missed(ds_config, zero, removed, race, two_gpus, config_for):
    short = {"train.self_check": False, "data.val": None, "train.duration": 3}
    config = config_for("run", ds_config, short, zero)
    with pytest.raises(Race, match=race):
        train_on(two_gpus, config, without(f"vitscale.engine.{removed}"))


def test_the_host_must_wait_before_it_reads_or_rewrites_pinned_memory(two_gpus):
    def copy(waits):
        pinned = torch.ones(8).pin_memory()
        on_device = pinned.to("cuda", non_blocking=True)
        if waits:
            torch.cuda.current_stream().synchronize()
        pinned.zero_()
        return on_device.sum().item()

    assert two_gpus.run(copy, True) == [8, 8]
    with pytest.raises(Race, match=r"zero_ .* does not wait for _to_copy"):
        two_gpus.run(copy, False)
