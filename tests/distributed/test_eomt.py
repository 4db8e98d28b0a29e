"""EoMT on real ranks."""

import os
import signal

import pytest
import torch

import vitscale
from tests.support.commands import evaluate
from tests.support.marks import slow
from tests.support.runs import (
    assert_same_run,
    at_step,
    column,
    final_weights,
    saved_steps,
    shipped_with,
    train,
)
from tests.support.scenes import SMALL, as_data, draw_scenes
from vitscale.config import load_config

pytestmark = pytest.mark.xdist_group("eomt")

FEW_STEPS = {"train.duration": 6, "eval.every": 3, "model.drop_path": 0.3, "model.dropout": 0.1}
FROZEN = {"model.freeze": "all", "from_scratch": True, "model.positions": "rope", "model.heads": 1}
WINDOWS = {"model.block_attention": "window", "model.window": 3}
BACKBONES = {"trained": {}, "frozen": FROZEN, "windows": WINDOWS}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return draw_scenes(folder / "train", 48, all_ignored=range(12)), draw_scenes(folder / "val", 5)


def config_of(scenes, output, flags):
    own = {"model.queries": 5, "model.upscalings": 2, "optim.lr": 1e-3, "output": str(output)}
    return load_config(["segment/eomt"], SMALL | as_data(*scenes) | own | flags)


@pytest.mark.parametrize("backbone", ["trained", slow("frozen"), slow("windows")])
def test_ranks_stages_and_micro_batches_give_the_same_run(backbone, scenes, tmp_path):
    def run(name, ranks, flags):
        flags = FEW_STEPS | BACKBONES[backbone] | flags
        return train(ranks, config_of(scenes, tmp_path / name, flags))

    plain = run("plain", 1, {"ds_config": "zero0"})
    run("other", 3, {"ds_config": "zero2", "train.micro_batch_size": 1, "train.stop_at": 2})
    other = run(
        "other", 2, {"ds_config": shipped_with("zero3", tmp_path), "model.recompute": "full"}
    )
    for name in "loss", "class_loss", "mask_loss", "grad_norm", "val_loss":
        assert column(other, name) == pytest.approx(column(plain, name), rel=1e-4)
    assert column(other, "masked_attention") == pytest.approx(
        [1, 0.768, 0.5, 0.268, 0, 0], abs=1e-3
    )
    torch.testing.assert_close(final_weights(other), final_weights(plain), atol=1e-4, rtol=1e-3)


def test_a_killed_run_resumes_bit_for_bit(scenes, tmp_path):
    flags = FEW_STEPS | {"checkpoint.every": 1}
    whole, killed = (config_of(scenes, tmp_path / name, flags) for name in "ab")
    with pytest.raises(EOFError):  # The rank never answers.
        train(1, killed, at_step(4, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert saved_steps(tmp_path / "b")[-1] in (2, 3)
    assert_same_run(train(1, killed), train(1, whole))


def test_it_learns_and_its_saved_model_scores_the_same(scenes, tmp_path):
    flags = {"train.duration": 50, "optim.lr": 1e-2, "eval.every": 50, "model.upscalings": 1}
    run = train(1, config_of(scenes, tmp_path / "run", flags))
    (miou,) = column(run, "val_miou")
    assert miou > 60
    data = "--data.val", scenes[1] / "images", "--data.val_labels", scenes[1] / "masks"
    assert evaluate(1, "--init", run, *data)["val_miou"] == pytest.approx(miou)
    assert vitscale.load_model(run)(torch.rand(2, 3, 16, 40)).shape == (2, 3, 16, 40)
