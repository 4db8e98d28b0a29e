"""Every shipped recipe compiles for an H100 at its own width, image size and batch on 32 ranks.

It is a few blocks deep: the last block has kernels of its own, and the others share theirs.
"""

import gc

import pytest
import torch

from benchmarks.speed.engine_step import configure, vitscale_step
from tests.support.models import save_small_model
from vitscale.config.loading import shipped_recipes
from vitscale.engine.world import join_world

# These take their architecture from --init.
BACKBONES = {
    "clip/finetune": "vit_base_patch16_clip_quickgelu_224",
    "dinov2/adapt": "vit_small_patch14_reg4_dinov2",
    "dinov2/finetune": "vit_small_patch14_dinov2",
    "dinov3/finetune": "vit_small_plus_patch16_dinov3",
    "siglip/finetune": "vit_so400m_patch14_siglip_224",
}


def counts_of_a_step(recipe, settings):
    from null_gpu import fakes, roofline

    gc.collect()
    torch.cuda.empty_cache()
    step = vitscale_step(configure(recipe, settings), join_world())
    step(0)
    before = fakes.counts()
    with roofline.recording() as kernels:
        step(1)
    return fakes.counts() - before, before["escaped"], {kernel.name for kernel in kernels}


def assert_compiles(gpu, recipe, fp8, folder):
    has_rates = configure(recipe, {}).model.drop_path_by_depth == "linear"  # They share a graph.
    settings = {"model.depth": 2 + 2 * has_rates, "train.compile": True, "train.fp8": fp8}
    waits = 0
    if recipe.startswith("segment/"):
        settings |= {"model.name": "B/16", "model.num_classes": 150, "train.batch_size": 64}
        settings |= {"model.depth": 4, "model.freeze": None}
        waits = recipe == "segment/eomt"  # Its matching runs on the host.
    if recipe.startswith("detect/"):
        settings |= {"model.depth": 4, "model.num_classes": 80, "train.batch_size": 64}
        settings |= {"model.block_attention": "window,global"} if "vitdet" in recipe else {}
        # Faster R-CNN waits twice to suppress the proposals of each of a rank's two images.
        waits = {"detect/small": 0, "detect/detr": 1}.get(recipe, 2 * 2)
    if configure(recipe, {}).objective.name == "contrastive":
        settings |= {"text.depth": 2, "train.batch_size": 32 * 64}
    settings |= {"train.batch_size": 64} if recipe.startswith("demo_") else {}
    settings |= {"model.name": BACKBONES[recipe]} if recipe in BACKBONES else {}
    if recipe.startswith("distill/"):
        save_small_model(folder, None, num_classes=1000, depth=1, image_size=224, patch_size=16)
        settings |= {"objective.teacher": str(folder)}
    gpu.run(torch.compiler.reset)
    for graphs in False, True:
        ((counted, escaped, kernels),) = gpu.run(
            counts_of_a_step, recipe, settings | {"train.cuda_graphs": graphs}
        )
        assert (counted["syncs"], counted["compiled_graphs"], escaped) == (waits, 0, 0)
        assert (counted["replays"] > 0, "_scaled_mm" in kernels) == (graphs, fp8)
        assert any(kernel.startswith("triton_") for kernel in kernels)


@pytest.mark.slow
def test_fp8_compiles_with_no_dropout_and_no_drop_path(first_of_32, tmp_path):
    """The last block of this model can trigger a fault in Inductor."""
    assert_compiles(first_of_32, "vit/h14_jft", True, tmp_path)


@pytest.mark.recipes
@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("recipe", shipped_recipes())
def test_a_recipe_compiles_with_and_without_graphs(recipe, fp8, first_of_32, tmp_path):
    assert_compiles(first_of_32, recipe, fp8, tmp_path)
