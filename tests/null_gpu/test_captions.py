"""Image-text training on a GPU's path: its values, and that the host never waits."""

import pytest

from benchmarks.speed.engine_step import configure, vitscale_step
from tests.support.captions import PAIR, on_bars
from tests.support.marks import slow
from tests.support.null_gpus import train_on
from tests.support.runs import column, self_checks, train
from vitscale.config import load_config
from vitscale.engine.world import join_world

pytestmark = pytest.mark.xdist_group("captions on a GPU")

WIDE = {"model.width": 32, "text.width": 32}
EAGER = {"train.compile": False, "train.cuda_graphs": True}


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        slow("siglip/b16", EAGER | {"ds_config": "zero3", "model.drop_path": 0.3}),
        slow("clip/b16", {}),
    ],
    ids=["eager", "default"],
)
def test_a_gpu_passes_its_self_check_and_gives_the_cpus_losses(recipe, flags, one_gpu, tmp_path):
    shared = on_bars(tmp_path) | WIDE | {"train.duration": 3, "train.batch_size": 4} | flags
    plain = {"train.cuda_graphs": False, "ds_config": "zero0"}
    on_gpu, on_cpu = (
        load_config([recipe], shared | own | {"output": str(tmp_path / name)})
        for name, own in (("gpu", {"train.micro_batch_size": 2}), ("cpu", plain))
    )
    found, expected = train_on(one_gpu, on_gpu), train(1, on_cpu)
    (check,) = self_checks(found)
    assert check["fallbacks"] == []
    assert check["path"].startswith("eager" if flags else "compiled")
    assert check["path"].endswith("CUDA graphs")
    for name in "loss", "val_loss":
        assert column(found, name) == pytest.approx(column(expected, name), rel=0.03)
    assert column(found, "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=0.15)


def counts_of_a_later_step(config):
    from null_gpu import fakes

    step = vitscale_step(config, join_world())
    step(0)
    before = fakes.counts()
    step(1)
    return fakes.counts() - before


@pytest.mark.parametrize(("recipe", "micro_steps"), [("clip/b16", 2), ("siglip/b16", 1)])
def test_the_host_never_waits(recipe, micro_steps, first_of_32):
    sizes = {"train.batch_size": 32 * 4 * micro_steps, "train.micro_batch_size": 4}
    config = configure(recipe, PAIR | WIDE | EAGER | sizes | {"text.vocabulary": 100})
    (counted,) = first_of_32.run(counts_of_a_later_step, config)
    assert (counted["syncs"], counted["replays"]) == (0, micro_steps * 2 * 4)  # directions, blocks
