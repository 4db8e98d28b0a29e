"""The detectors on a GPU's path: their values, and how often they wait for the device."""

import pytest

from benchmarks.speed.engine_step import vitscale_step
from tests.support.boxed_scenes import as_data, draw_boxed_scenes
from tests.support.detectors import detector_config
from tests.support.marks import slow
from tests.support.null_gpus import train_on
from tests.support.runs import column, self_checks, train
from vitscale.engine.world import join_world

pytestmark = pytest.mark.xdist_group("detectors on a GPU")

SIZES = {"model.image_size": 16, "model.width": 32, "model.depth": 1, "model.drop_path": 0}
SIZES |= {"model.block_attention": "window", "model.window": 3}
EAGER = {"train.compile": False}


@pytest.mark.parametrize("name", [slow("small"), slow("detr"), slow("vitdet_b16")])
def test_a_gpu_passes_its_self_check_and_gives_the_cpus_losses(name, one_gpu, tmp_path):
    shared = SIZES | as_data(draw_boxed_scenes(tmp_path / "data", 4, empty=[0]))
    shared |= {"train.batch_size": 2, "train.duration": 2}
    on_gpu, on_cpu = (
        detector_config(name, shared | {"output": str(tmp_path / each)}) for each in ("gpu", "cpu")
    )
    found, expected = train_on(one_gpu, on_gpu), train(1, on_cpu)
    (check,) = self_checks(found)
    assert check["fallbacks"] == []
    assert check["path"].startswith("compiled")
    assert column(found, "loss") == pytest.approx(column(expected, "loss"), rel=0.05)
    # After an update, rounding has tipped some matches. That changes the gradient, not the loss.
    assert column(found, "grad_norm")[0] == pytest.approx(column(expected, "grad_norm")[0], rel=0.1)


def counts_of_later_steps(config):
    from null_gpu import fakes

    step = vitscale_step(config, join_world())
    step(0)
    before = fakes.counts()
    step(1)
    step(2)
    return fakes.counts() - before


@pytest.mark.parametrize(("name", "syncs"), [("small", 0), ("detr", 1)])
def test_a_micro_batch_waits_at_most_once(name, syncs, first_of_32):
    flags = SIZES | EAGER | {"model.num_classes": 80, "model.recompute": "none"}
    flags |= {"train.batch_size": 32 * 4, "train.micro_batch_size": 2}
    (counted,) = first_of_32.run(counts_of_later_steps, detector_config(name, flags))
    assert counted["syncs"] == 2 * 2 * syncs
