"""A task of a user's own, the key-point example: its head travels with the model."""

import csv
import json
import runpy

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import vitscale
from tests.support.commands import refusal, succeed
from tests.support.processes import REPOSITORY
from tests.support.ranks import run_ranks
from tests.support.runs import as_arguments, column, final_weights
from vitscale.config.plugins import registered

EXAMPLE = str(REPOSITORY / "examples" / "key_point.py")
TASK = {"plugins": EXAMPLE, "model.head": "key_point", "objective.name": "key_point"}
SMALL = {"model.name": "Ti/8", "model.image_size": 32, "model.depth": 1, "model.width": 32}
SMALL |= {"model.heads": 2, "model.hidden": 16, "train.batch_size": 16, "data.workers": 0}


def on_ranks(ranks, *words):
    """Run a command in processes that haven't imported the example."""
    return run_ranks(ranks, lambda: succeed(*words))[0]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("key_point")

    def rank():
        draw_dots = runpy.run_path(EXAMPLE)["draw_dots"]
        data = {f"data.{n}": draw_dots(folder / n, c) for n, c in (("train", 96), ("val", 11))}
        flags = {"train.duration": 80, "optim.lr": 0.01, "augment.crop_scale": "0.6,1"}
        flags |= {"eval.every": 40, "output": folder / "run", "augment.quarter_turns": True}
        vitscale.train(settings=TASK | SMALL | data | flags)

    run_ranks(1, rank)
    return folder


def test_it_learns_and_evaluate_gives_the_runs_scores_on_any_ranks(trained):
    run, flags = trained / "run", ("--plugins", EXAMPLE, "--data.val", trained / "val")
    assert column(run, "val_point_error")[-1] < 0.1  # The view's centre is about 0.25 off.
    assert json.loads(succeed("status", run, "--json"))["best_score"] < 0.1
    scores = json.loads(on_ranks(2, "evaluate", "--init", run, *flags, "--json"))
    for name in "val_point_error", "val_loss", "val_samples":
        assert scores[name] == pytest.approx(column(run, name)[-1], rel=1e-4)
    assert "point_error 0.0" in on_ranks(1, "evaluate", "--init", run, *flags)


def test_predict_gives_points_in_the_images_own_pixels(trained, tmp_path):
    Image.open(trained / "val" / "0.png").resize((640, 480)).save(large := tmp_path / "large.png")
    words = "predict", trained / "run", trained / "val" / "0.png", large, "--plugins", EXAMPLE
    lines = on_ranks(1, *words, "--json", "--output", tmp_path / "points.csv").splitlines()
    small, ten_times = (json.loads(line)["result"] for line in lines)
    true = json.loads((trained / "val" / "0.json").read_text())["point"]
    assert small == pytest.approx(true, abs=4)
    assert ten_times == pytest.approx([10 * each for each in small], abs=10)
    rows = list(csv.DictReader((tmp_path / "points.csv").read_text().splitlines()))
    assert json.loads(rows[0]["result"]) == small


def test_the_whole_network_is_loaded_saved_and_fine_tuned(trained, tmp_path):
    run = trained / "run"

    def rank():
        with pytest.raises(vitscale.UserError, match=r"Unknown model.head 'key_point'.*--plugins"):
            vitscale.load_model(run)
        runpy.run_path(EXAMPLE)
        model = vitscale.load_model(run)
        torch.testing.assert_close(model.state_dict(), final_weights(run))
        vitscale.save_model(model, tmp_path / "saved")
        pixels = torch.rand(2, 3, 32, 48)
        assert vitscale.load_model(tmp_path / "saved")(pixels).equal(model(pixels))
        assert vitscale.load_model(run, head=None, num_classes=5)(pixels).shape == (2, 5)

        flags = {"data.train": trained / "train", "train.duration": 1, "train.warmup": 0}
        flags |= {"optim.lr": 0, "train.batch_size": 4, "data.workers": 0}
        for hidden in 16, 8:
            settings = TASK | flags | {"model.hidden": hidden}
            tuned = vitscale.train(settings=settings, init=run, output=tmp_path / str(hidden))
            old, new = final_weights(run), final_weights(tuned.folder)
            assert new["blocks.0.mlp.fc1.weight"].equal(old["blocks.0.mlp.fc1.weight"])
            assert new["head.mlp.0.weight"].equal(old["head.mlp.0.weight"]) == (hidden == 16)

    run_ranks(1, rank)


def test_export_takes_the_backbone_alone_and_only_if_asked(trained, tmp_path):
    words = "export", trained / "run", tmp_path / "out", "--format", "timm", "--plugins", EXAMPLE
    assert "--headless" in run_ranks(1, lambda: refusal(*words))[0]
    on_ranks(1, *words, "--headless")
    exported, weights = (
        load_file(tmp_path / "out" / "model.safetensors"),
        final_weights(trained / "run"),
    )
    torch.testing.assert_close(exported, {n: t for n, t in weights.items() if "head." not in n})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"objective.name": "mae"}, "is trained with --objective.name key_point"),
        ({"model.head": None}, "model.hidden has no effect with model.head null"),
        ({"model.patch_dropout": 0.5}, "patch_dropout"),
        ({"augment.cutmix": 1}, "can't follow mixed images"),
    ],
)
def test_settings_that_would_spoil_it_are_refused(flags, message, trained):
    words = as_arguments(TASK | SMALL | {"data.train": trained / "train"} | flags)
    assert message in run_ranks(1, lambda: refusal("pretrain", *words))[0]


@pytest.mark.parametrize("name", ["Ti/4", "R26x1"])
def test_a_head_gets_its_blocks_maps_and_keeps_its_own_first_weights(name, monkeypatch):
    class Two(vitscale.Head):
        blocks = (0, 1)

        def __init__(self, config):
            super().__init__(config)
            self.pose = torch.nn.Linear(1, 1)
            torch.nn.init.ones_(self.pose.weight)

        def forward(self, maps, size):
            return maps, size

    monkeypatch.setitem(registered["model.head"], "two", Two)
    fields = {"depth": 3, "width": 8, "heads": 2} if "/" in name else {"resnet_width": 0.5}
    model = vitscale.create_model(name, image_size=16, head="two", **fields).eval()
    pixels, options = torch.rand(2, 3, 16, 32), {"norm": True} if "/" in name else {}
    maps, size = model(pixels)
    torch.testing.assert_close(maps, model.feature_maps(pixels, (0, 1), **options))
    assert (size, model.head.pose.weight.item()) == ((16, 32), 1)
    with pytest.raises(vitscale.UserError, match=r"Unknown setting .*hiden"):
        vitscale.create_model(name, head="two", hiden=3)
