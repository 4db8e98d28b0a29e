"""The detectors on real ranks."""

import json
import os
import signal
from dataclasses import replace

import pytest
import torch

import vitscale
from tests.support.boxed_scenes import CATEGORIES, as_data, draw_boxed_scenes
from tests.support.commands import evaluate, succeed
from tests.support.detectors import detector_config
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
from vitscale.errors import UserError

pytestmark = pytest.mark.xdist_group("detectors")

FEW_STEPS = {"train.duration": 4, "eval.every": 2, "model.drop_path": 0.3}
# Adam would blow up the rounding in a gradient that is truly zero, such as a key bias's.
BY_SGD = {"optim.name": "sgd", "optim.lr": 0.01}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    return (
        draw_boxed_scenes(folder / "train", 48, empty=range(12)),
        draw_boxed_scenes(folder / "val", 7, empty=[3]),
    )


def config_of(name, scenes, output, flags):
    return detector_config(name, as_data(*scenes) | {"output": str(output)} | flags)


@pytest.mark.parametrize("name", ["small", slow("detr"), slow("vit_frcnn"), slow("vitdet_b16")])
def test_ranks_stages_and_micro_batches_give_the_same_run(name, scenes, tmp_path):
    def run(folder, ranks, flags):
        return train(ranks, config_of(name, scenes, tmp_path / folder, FEW_STEPS | BY_SGD | flags))

    plain = run("plain", 1, {"ds_config": "zero0"})
    run("other", 3, {"ds_config": "zero2", "train.micro_batch_size": 1, "train.stop_at": 2})
    other = run(
        "other", 2, {"ds_config": shipped_with("zero3", tmp_path), "model.recompute": "full"}
    )
    for metric in "loss", "class_loss", "box_loss", "grad_norm", "val_loss", "val_ap50":
        assert column(other, metric) == pytest.approx(column(plain, metric), rel=1e-4)
    torch.testing.assert_close(final_weights(other), final_weights(plain), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", [slow("small"), "detr", slow("vitdet_b16")])
def test_a_killed_run_resumes_bit_for_bit(name, scenes, tmp_path):
    flags = FEW_STEPS | {"checkpoint.every": 1}
    whole, killed = (config_of(name, scenes, tmp_path / folder, flags) for folder in "ab")
    with pytest.raises(EOFError):  # The rank never answers.
        train(1, killed, at_step(4, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert saved_steps(tmp_path / "b")[-1] in (2, 3)
    assert_same_run(train(1, killed), train(1, whole))


LEARNING = {
    "small": {"train.duration": 60, "optim.lr": 1e-2, "model.head_width": 16},
    "detr": {"train.duration": 250, "optim.lr": 2e-3, "model.head_dropout": 0},
    "vit_frcnn": {"train.duration": 60, "optim.lr": 5e-3, "model.head_width": 16},
    "vitdet_b16": {"train.duration": 150, "optim.lr": 3e-3, "model.head_width": 16}
    | {"objective.sampled_anchors": 128, "objective.sampled_proposals": 24, "model.proposals": 200},
}
BY_HEART = {"eval.seen": "val", "eval.every": "100%", "log.every": 50, "train.batch_size": 3}
BY_HEART |= {"augment.scale_jitter": None, "augment.crop_scale": None, "augment.flip": 0}


@pytest.mark.parametrize("name", ["small", slow("detr"), slow("vit_frcnn"), slow("vitdet_b16")])
def test_it_learns_three_images_and_its_saved_model_scores_the_same(name, tmp_path):
    few = draw_boxed_scenes(tmp_path / "data", 3, sides=(60, 72))
    run = train(1, config_of(name, (few, few), tmp_path / "run", LEARNING[name] | BY_HEART))
    (ap50,) = column(run, "val_ap50")
    assert ap50 > 80
    data = "--data.val", few / "images", "--data.labels", few / "boxes.json"
    assert evaluate(1, "--init", f"{run}:best", *data)["val_ap50"] == pytest.approx(ap50)
    words = "predict", run, few / "images" / "0.png", "--json", "--min_score", 0
    found = json.loads(succeed(*words, *("--model.max_detections", 2) * (name != "detr")))["boxes"]
    assert len(found) == (6 if name == "detr" else 2)
    assert found[0]["label"] in CATEGORIES.values()
    assert vitscale.load_model(run)(torch.rand(2, 3, 16, 40)).boxes.shape[::2] == (2, 4)


@pytest.mark.parametrize(
    ("name", "limit"),
    [("small", "max_detections"), slow("detr", "queries"), slow("vit_frcnn", "proposals")],
)
def test_the_limit_on_detections_grows_with_the_data_unless_a_user_sets_it(name, limit, tmp_path):
    crowded = draw_boxed_scenes(tmp_path / "data", 6, most=190)
    flags = {"train.duration": 1, f"model.{limit}": 100}
    config = config_of(name, [crowded], tmp_path / "run", flags)
    with pytest.raises(UserError, match=rf"has 1\d\d objects, but model.{limit} .* only 100"):
        train(1, config)
    by_user = config.origins.by_user - {f"model.{limit}"}
    run = train(1, config.with_origins(replace(config.origins, by_user=by_user)))
    assert vitscale.load_model(run)(torch.rand(1, 3, 32, 32)).scores.shape in ((1, 200), (1, 300))
