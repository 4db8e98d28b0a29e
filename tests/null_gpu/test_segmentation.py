"""Segmentation on a GPU's default path: its values, and what its loss keeps in memory."""

import pytest
import torch

from benchmarks.speed.engine_step import configure, head_pass
from tests.support.marks import slow
from tests.support.null_gpus import train_on
from tests.support.runs import column, self_checks, train
from tests.support.scenes import SMALL, as_data, draw_scenes
from vitscale.config import load_config

pytestmark = pytest.mark.xdist_group("values")


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("setr_naive", {"model.aux_heads": False}),
        slow("setr_mla", {"ds_config": "zero3", "model.aux_heads": False}),
        slow("setr_pup", {"model.patch_size": 3, "model.image_size": 6}),
    ],
)
def test_the_default_path_gives_the_cpus_losses_and_scores(recipe, flags, one_gpu, tmp_path):
    data = as_data(draw_scenes(tmp_path / "train", 8), draw_scenes(tmp_path / "val", 2))
    # The interpreter's time grows with the pixels.
    flags = (
        SMALL | data | {"model.width": 32, "model.head_width": 16, "model.image_size": 8} | flags
    )
    flags |= {"train.batch_size": 2, "train.duration": 2, "eval.every": None, "optim.lr": 1e-3}

    def config(name):
        return load_config([f"segment/{recipe}"], flags | {"output": str(tmp_path / name)})

    on_gpu, on_cpu = train_on(one_gpu, config("gpu")), train(1, config("cpu"))
    (check,) = self_checks(on_gpu)
    assert (check["path"].startswith("compiled"), check["fallbacks"]) == (True, [])
    for name, tolerance in {"loss": 0.02, "val_loss": 0.02, "grad_norm": 0.1}.items():
        assert column(on_gpu, name) == pytest.approx(column(on_cpu, name), rel=tolerance)


def peak_and_syncs_of_the_head(recipe, settings):
    from null_gpu import fakes

    run = head_pass(configure(recipe, settings), "vitscale", torch.device("cuda"))
    run()
    torch.cuda.reset_peak_memory_stats()
    before, counts = torch.cuda.memory_allocated(), fakes.counts()
    run()
    return torch.cuda.max_memory_allocated() - before, (fakes.counts() - counts)["syncs"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["linear", "setr_pup", "setr_mla"])
def test_no_kernel_writes_the_logits_at_full_size(recipe, first_of_32):
    settings = {"model.name": "Ti/16", "model.depth": 4, "model.num_classes": 150}
    settings |= {"train.batch_size": 2} | ({} if recipe == "linear" else {"model.head_width": 8})
    ((peak, syncs),) = first_of_32.run(peak_and_syncs_of_the_head, f"segment/{recipe}", settings)
    assert syncs == 0
    assert peak < 2 * 150 * 512**2 * 4
