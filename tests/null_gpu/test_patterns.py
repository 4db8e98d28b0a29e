"""Attention patterns and iGPT on a GPU's path: their values, and their kernels."""

import pytest

from tests.null_gpu.test_recipes import counts_of_a_step
from tests.support.marks import slow
from tests.support.null_gpus import train_on
from tests.support.runs import column, self_checks, tiny_config, train

pytestmark = pytest.mark.xdist_group("patterns on a GPU")

PATTERNS = {
    "window": {"model.block_attention": "window", "model.window": 3, "model.registers": 1},
    "strided": {"model.block_attention": "strided", "model.window": 3, "model.drop_path": 0.3},
    "neighbourhood": {"model.block_attention": "neighbourhood", "model.window": 3},
    "axial": {"model.block_attention": "axial", "model.pool": "mean", "model.recompute": "cheap"},
    "vitdet": {"model.block_attention": "window", "model.window": 3, "model.global_blocks": "0"}
    | {"model.pad_windows": True, "model.decomposed_positions": True, "model.pool": "mean"},
}
IGPT = {"objective.name": "next_pixel", "model.palette": 16, "model.start_token": True}
IGPT |= {"model.causal": True, "model.norm": "rms", "model.pool": "mean", "model.gelu": "quick"}
IGPT |= {"model.qkv_bias": False, "model.proj_bias": False, "train.duration": 3}
EAGER = {"train.compile": False, "train.cuda_graphs": True}
MIXED = {"model.block_attention": "neighbourhood,strided", "model.window": 3, "model.pool": "mean"}


@pytest.mark.parametrize(
    "flags",
    [MIXED | EAGER, slow(IGPT), *map(slow, PATTERNS.values())],
    ids=["eager", "igpt", *PATTERNS],
)
def test_a_gpu_passes_its_self_check_and_gives_the_cpus_losses(
    flags, one_gpu, train_shards, tmp_path
):
    sizes = {"model.width": 16, "model.patch_size": 1, "model.image_size": "2x17"}
    sizes |= {"train.batch_size": 4, "train.duration": 2, "model.initialisation": "normal"}
    plain = {"train.compile": False, "train.cuda_graphs": False, "ds_config": "zero0"}
    found = train_on(one_gpu, tiny_config(train_shards, tmp_path / "gpu", sizes | flags))
    expected = train(1, tiny_config(train_shards, tmp_path / "cpu", sizes | flags | plain))
    (check,) = self_checks(found)
    assert check["fallbacks"] == []
    assert check["path"].startswith("eager" if "train.compile" in flags else "compiled")
    assert check["path"].endswith("CUDA graphs")
    assert column(found, "loss") == pytest.approx(column(expected, "loss"), rel=0.02)
    assert column(found, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("name", PATTERNS)
def test_a_step_never_waits_and_only_neighbourhoods_need_a_mask(name, first_of_32):
    settings = {"model.name": "S/16", "model.depth": 3, "model.image_size": 512}
    settings |= {"train.batch_size": 32 * 8, "train.cuda_graphs": True}
    settings |= {"model.drop_path": 0} | PATTERNS[name]
    ((counted, escaped, kernels),) = first_of_32.run(counts_of_a_step, "finetune", settings)
    assert (counted["syncs"], counted["compiled_graphs"], escaped) == (0, 0, 0)
    assert counted["replays"] == 2 * 3
    assert ("_scaled_dot_product_efficient_attention" in kernels) == (name == "neighbourhood")
    assert not [kernel for kernel in kernels if "bmm" in kernel or "index_put" in kernel]
