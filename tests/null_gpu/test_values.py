"""A GPU's default path, compiled and in bf16, gives the CPU's losses, and checks that it does."""

import gc
import json
import os
import weakref
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from tests.support.commands import call
from tests.support.marks import slow
from tests.support.null_gpus import train_on
from tests.support.runs import (
    assert_same_run,
    column,
    saved_steps,
    self_checks,
    tiny_config,
    train,
)
from vitscale.engine import graphs
from vitscale.errors import Fault
from vitscale.weights.checkpoint import Header

pytestmark = pytest.mark.xdist_group("values")

PLAIN_VIT = {"model.width": 32, "model.depth": 2, "train.duration": 5, "optim.lr": 1e-3}
AUGMENTED = {"augment.three_augment": True, "augment.color_jitter": 0.3, "augment.erase": 0.5}
AUGMENTED |= {"augment.mixup": 0.8, "augment.cutmix": 1.0}
DEIT3 = {"model.drop_path": 0.4, "model.layer_scale": 0.5, "optim.name": "lamb"}
ROPE = {"model.positions": "rope", "model.registers": 2, "model.mlp": "swiglu"}
ROPE |= {"model.qkv_bias": "qv", "model.layer_scale": 0.5, "model.qk_norm": True}
ROPE |= {"model.initialisation": "normal"}  # A class token of zeros has a huge gradient.
MAE = {"objective.name": "mae", "model.positions": "sincos", "model.num_classes": 0}
EAGER = {"train.compile": False, "train.cuda_graphs": False}
TUNED = "compiled, fused kernels, cudnn attention, CUDA graphs"


@pytest.fixture
def config(train_shards, tmp_path):
    return lambda name, flags: tiny_config(train_shards, tmp_path / name, PLAIN_VIT | flags)


def assert_follows_the_cpu(folder, config, flags, tolerance=0.02):
    on_cpu = train(1, config("cpu", flags | EAGER | {"train.fp8": False, "ds_config": "zero0"}))
    assert column(folder, "loss") == pytest.approx(column(on_cpu, "loss"), rel=tolerance)
    expected = column(on_cpu, "grad_norm")
    assert column(folder, "grad_norm") == pytest.approx(expected, rel=2 * tolerance)


@pytest.mark.parametrize(
    "flags",
    [
        AUGMENTED,
        slow(DEIT3 | {"ds_config": "zero3", "augment.rand_augment": "rand-m9-mstd0.5-inc1"}),
        slow(DEIT3 | {"model.recompute": "cheap", "model.drop_path_by_depth": "linear"}),
        slow(ROPE | {"ds_config": "zero0"}),
        slow(MAE | {"ds_config": "zero2_bf16"}),
        slow({"model.gelu": "quick", "model.recompute": "full", "model.freeze": 1}),
    ],
    ids=lambda flags: str(flags)[:60],
)
def test_the_default_path_gives_the_cpus_losses(flags, one_gpu, config):
    folder = train_on(one_gpu, config("gpu", flags))
    assert [(check["path"], check["fallbacks"]) for check in self_checks(folder)] == [(TUNED, [])]
    assert_follows_the_cpu(folder, config, flags)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{"model.gelu": "tanh"}, DEIT3], ids=["plain", "deit3"])
def test_fp8_stays_close_to_the_cpus_losses(flags, one_gpu, config):
    folder = train_on(one_gpu, config("gpu", flags | {"train.fp8": True}))
    (check,) = self_checks(folder)
    assert ("fused kernels, FP8" in check["path"], check["fallbacks"]) == (True, [])
    assert_follows_the_cpu(folder, config, flags, tolerance=0.1)


@pytest.mark.parametrize("flags", [EAGER | {"train.cuda_graphs": True}, slow({})], ids=str)
def test_the_self_check_changes_no_draw(flags, one_gpu, config):
    flags = flags | {"model.dropout": 0.2, "train.duration": 4}
    checked = train_on(one_gpu, config("checked", flags))
    assert [check["fallbacks"] for check in self_checks(checked)] == [[]]
    unchecked = train_on(one_gpu, config("unchecked", flags | {"train.self_check": False}))
    assert_same_run(checked, unchecked)


def test_a_run_that_began_without_graphs_resumes_without_them(one_gpu, config):
    """This includes a run whose checkpoint says nothing about graphs."""
    folder = train_on(one_gpu, config("run", EAGER | {"train.stop_at": 2}))
    (path,) = folder.glob("checkpoints/*/checkpoint.json")
    header = json.loads(path.read_text())
    del header["fit"]["cuda_graphs"], header["checksum"]
    Header.model_validate(header).write(path)
    train_on(one_gpu, config("run", {"train.compile": False}))
    train_on(one_gpu, config("new", {"train.compile": False}))
    assert [check["path"] for check in self_checks(folder)] == ["eager, cudnn attention"] * 2
    assert self_checks(folder.with_name("new"))[0]["path"].endswith("CUDA graphs")


# Each of these breaks something, as a faulty driver or compiler might.


def broken_kernel():
    """The norm's kernel is given twice the weight."""
    from vitscale.model import kernels

    right = kernels.norm_backward
    return patch.object(kernels, "norm_backward", lambda *a: right(*a[:3], 2 * a[3], *a[4:]))


def broken_generated_kernels(part):
    """Make the kernels with these Inductor names write nothing."""

    def patched():
        from null_gpu import interpreter

        run = interpreter.run

        def skipping(kernel, args, grid):
            return None if part in kernel.fn.__name__ else run(kernel, args, grid)

        return patch.object(interpreter, "run", skipping)

    return patched


@contextmanager
def broken_cudnn_on_rank_1():
    from null_gpu import values

    name = values.aten._scaled_dot_product_cudnn_attention_backward
    right = values._STAND_INS[name]
    wrong = {name: lambda *a, **k: [torch.nan * tensor for tensor in right(*a, **k)]}
    with patch.dict(values._STAND_INS, wrong if os.environ["RANK"] == "1" else {}):
        yield


def test_unchecked_a_broken_kernel_shows_in_the_values(one_gpu, config):
    folder = train_on(one_gpu, config("gpu", {"train.self_check": False}), broken_kernel)
    with pytest.raises(AssertionError):
        assert_follows_the_cpu(folder, config, {})


@pytest.mark.parametrize(
    ("fault", "flags", "lost", "why"),
    [
        (broken_kernel, {}, ["fused kernels"], "model.blocks.0 is off by"),
        slow(broken_generated_kernels("gelu"), {}, ["fused kernels", "compilation"], "blocks.0"),
        slow(broken_generated_kernels("index"), AUGMENTED, ["compiled augmentation"], "pixels"),
        slow(
            lambda: patch("torch._scaled_mm", side_effect=RuntimeError("no algorithm")),
            EAGER | {"train.fp8": True},
            ["FP8 matmuls"],
            "raised RuntimeError: no algorithm",
        ),
        slow(
            lambda: patch.object(graphs.BlockCall, "run_backward", lambda c: [c.x.sum().item()]),
            EAGER | {"train.cuda_graphs": True},
            ["CUDA graphs"],
            "can't be captured",
        ),
    ],
    ids=["triton", "inductor", "augmentation", "fp8", "capture"],
)
def test_a_broken_fast_path_is_turned_off_and_recorded(fault, flags, lost, why, one_gpu, config):
    folder = train_on(one_gpu, config("gpu", flags), fault)
    (check,) = self_checks(folder)
    assert [fallback["what"] for fallback in check["fallbacks"]] == lost
    assert why in check["fallbacks"][0]["why"]
    assert_follows_the_cpu(folder, config, flags)


@pytest.mark.slow
def test_attention_that_fails_on_one_rank_is_turned_off_on_all(two_gpus, config):
    folder = train_on(two_gpus, config("gpu", EAGER), broken_cudnn_on_rank_1)
    (check,) = self_checks(folder)
    assert check["path"] == "eager, flash attention"
    assert check["fallbacks"][0]["why"].startswith("On rank 1, model.blocks.0 gave numbers that")
    assert_follows_the_cpu(folder, config, {})


@pytest.mark.slow
def test_the_doctor_makes_the_same_checks_on_all_ranks(two_gpus):
    def doctor():
        sizes = "--model.width", 32, "--model.heads", 2, "--model.image_size", 32
        with broken_cudnn_on_rank_1():
            return call("doctor", "--json", "--train.compile", "false", "--data.workers", 0, *sizes)

    report = json.loads(two_gpus.run(doctor)[0].out)
    assert report["self_check"] == "eager, flash attention, CUDA graphs"
    assert (
        "switched off cudnn attention, on all ranks. On rank 1" in report["findings"][0]["message"]
    )


def test_graphs_free_their_memory_before_those_of_another_size_are_made(one_gpu, config):
    @contextmanager
    def without_the_cycle_collector():
        made, build = [], graphs.Graph.__init__

        def noting(graph, *args):
            build(graph, *args)
            made.append(weakref.ref(graph))
            assert sum(ref() is not None for ref in made) <= 4  # two for each block

        gc.disable()
        with patch.object(graphs.Graph, "__init__", noting):
            yield
        gc.enable()
        assert (len(made), [ref for ref in made if ref()]) == (8, [])

    flags = EAGER | {"train.cuda_graphs": True, "train.early_sizes": "8"}
    folder = train_on(one_gpu, config("gpu", flags), without_the_cycle_collector)
    assert [check["step"] for check in self_checks(folder)] == [0, 2]


def test_a_device_whose_plain_path_is_wrong_stops_the_run(one_gpu, config):
    def wrong_in_large_batches():
        from null_gpu import values

        def gelu(x, **options):
            return torch.nn.functional.gelu(x, **options) * (2 if len(x) > 8 else 1)

        return patch.dict(values._STAND_INS, {values.aten.gelu: gelu})

    with pytest.raises(Fault, match=r"no plainer kernel is left to try\. On rank 0"):
        train_on(one_gpu, run := config("gpu", EAGER), wrong_in_large_batches)
    assert not saved_steps(Path(run.output))
