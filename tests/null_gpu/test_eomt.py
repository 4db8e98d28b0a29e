"""EoMT on a GPU's path: its values, its one wait for each micro-batch, and its kernels."""

import pytest

from benchmarks.cases.plain_eomt import matching_as_if
from benchmarks.speed.engine_step import vitscale_step
from tests.support.marks import slow
from tests.support.null_gpus import train_on
from tests.support.runs import column, self_checks, train
from tests.support.scenes import SMALL, as_data, draw_scenes
from vitscale.config import load_config
from vitscale.engine.world import join_world

pytestmark = pytest.mark.xdist_group("eomt on a GPU")

MODEL = SMALL | {"model.width": 32, "model.depth": 3, "model.query_blocks": 2, "model.queries": 5}
EAGER = {"train.compile": False, "train.cuda_graphs": True}
NOISY = {"model.drop_path": 0.3, "model.positions": "rope", "ds_config": "zero3"}


@pytest.mark.parametrize("flags", [slow(EAGER | NOISY), slow({})], ids=["eager", "default"])
def test_a_gpu_passes_its_self_check_and_gives_the_cpus_losses(flags, one_gpu, tmp_path):
    shared = MODEL | as_data(draw_scenes(tmp_path / "data", 8)) | {"model.upscalings": 2}
    shared |= {"train.batch_size": 4, "train.duration": 3, "objective.points_across": 8} | flags
    plain = {"train.cuda_graphs": False, "ds_config": "zero0"}
    on_gpu, on_cpu = (
        load_config(["segment/eomt"], shared | own | {"output": str(tmp_path / name)})
        for name, own in (("gpu", {}), ("cpu", plain))
    )
    found, expected = train_on(one_gpu, on_gpu), train(1, on_cpu)
    (check,) = self_checks(found)
    assert check["fallbacks"] == []
    assert check["path"].startswith("eager" if flags else "compiled")
    assert check["path"].endswith("CUDA graphs")
    assert column(found, "loss") == pytest.approx(column(expected, "loss"), rel=0.02)
    assert column(found, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=0.15)


def counts_of_later_steps(config):
    """Count two steps that differ from the first in their fading and their number of classes."""
    from null_gpu import fakes, roofline

    step = vitscale_step(config, join_world())
    with matching_as_if(1):
        step(0)
    before = fakes.counts()
    with matching_as_if(5):
        step(500)
    with matching_as_if(3), roofline.recording() as kernels:
        step(999)
    return fakes.counts() - before, {kernel.name for kernel in kernels}


@pytest.mark.parametrize(
    "flags", [EAGER, slow(NOISY | {"model.recompute": "cheap"})], ids=["eager", "compiled"]
)
def test_a_micro_batch_waits_once_and_compiles_nothing_new(flags, first_of_32):
    sizes = {"model.num_classes": 150, "model.queries": 16, "model.recompute": "none"}
    sizes |= {"train.batch_size": 32 * 4, "train.micro_batch_size": 2}
    config = load_config(["segment/eomt"], MODEL | sizes | flags, demo=False)
    ((counted, kernels),) = first_of_32.run(counts_of_later_steps, config)
    assert (counted["syncs"], counted["compiled_graphs"]) == (2 * 2, 0)
    assert counted["replays"] == 2 * 2 * 2 * 3  # steps, micro-batches, directions and blocks
    assert {f"_scaled_dot_product_{name}_attention" for name in ("cudnn", "efficient")} <= kernels
    assert not [name for name in kernels if "grid_sampler" in name or "2d_backward" in name]
