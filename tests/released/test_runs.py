"""Runs that a release began go on as that release continued them.

Each folder is named for a commit. There, `vitscale pretrain --recipe NAME.yaml --output NAME` ran
on two ranks until step 5. NAME-to-the-end.jsonl has the metrics of a copy that it then finished.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.commands import evaluate
from tests.support.runs import column, tiny_flags, train
from tests.support.shards import write_noise
from vitscale import load_model
from vitscale.config import dotted_settings, load_config
from vitscale.config.plugins import declared_settings
from vitscale.data.sets import splits
from vitscale.errors import UserError
from vitscale.training.configuration import run_config

RELEASED = Path(__file__).with_name("a84cd1c")
RECIPES = json.loads((RELEASED / "recipes.json").read_text())  # each as it differs from `defaults`
DEFAULTS = RECIPES.pop("defaults")


@pytest.mark.parametrize(
    ("name", "ranks", "flags"),
    [
        ("adamw", 2, {}),
        ("lamb", 2, {"train.cuda_graphs": True}),
        ("lamb", 1, {"ds_config": "zero3"}),
    ],
    ids=str,
)
def test_a_run_of_a84cd1c_resumes(name, ranks, flags, tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED, tmp_path / "copy")
    monkeypatch.chdir(folder)
    config = run_config(flags | {"recipe": [f"{name}.yaml"], "output": name})
    train(ranks, config, lambda: os.chdir(folder), random_head=False)

    lines = list(map(json.loads, (folder / f"{name}-to-the-end.jsonl").read_text().splitlines()))
    assert column(folder / name, "images_per_s")[:5] == [line["images_per_s"] for line in lines[:5]]
    for metric in "loss", "grad_norm", "lr":
        expected = [line[metric] for line in lines]
        assert column(folder / name, metric) == pytest.approx(expected, rel=1e-5)


def begun_with(settings, folder):
    checkpoint = folder / "checkpoints" / "step-00000005"
    checkpoint.mkdir(parents=True)
    header = json.loads(next(RELEASED.glob("lamb/checkpoints/*/checkpoint.json")).read_text())
    (checkpoint / "checkpoint.json").write_text(json.dumps(header | {"settings": settings}))
    return checkpoint


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_keeps_the_values_that_its_recipe_had_in_a84cd1c(name, tmp_path):
    then = DEFAULTS | RECIPES[name] | {"output": str(tmp_path)}
    checkpoint = begun_with(then, tmp_path)
    expected = dotted_settings(load_config(demo=False)) | {"optim.ema_warmup": False} | then
    flags = {"recipe": [name], "output": str(tmp_path)}
    now = dotted_settings(run_config(flags, demo=False))
    # The settings of other objectives and optimisers had no effect, and are no longer kept.
    assert all(name in declared_settings() for name in expected.keys() - now.keys())
    assert {"optim.name", "objective.name"} < now.keys()
    assert now == (expected := {name: expected[name] for name in now})

    branching = {"output": str(tmp_path / "new"), "checkpoint.branch_from": str(checkpoint)}
    assert dotted_settings(run_config(flags | branching, demo=False)) == expected | branching


def test_a_flag_still_wins_and_a_new_run_gets_the_corrected_values(tmp_path):
    begun_with(DEFAULTS | RECIPES["vit/l16"], tmp_path / "old")
    flags = {"recipe": ["vit/l16"], "output": str(tmp_path / "old"), "objective.loss": "bce"}
    config = run_config(flags, demo=False)
    assert (config.objective.loss, config.augment.crop_scale) == ("bce", (0.08, 1))

    corrected = load_config(["vit/l16"], {"output": str(tmp_path / "new")}, demo=False)
    begun_with(dotted_settings(corrected), tmp_path / "new")
    assert run_config({"recipe": ["vit/l16"], "output": corrected.output}, demo=False) == corrected


def test_a_run_in_which_each_combination_of_names_was_a_class_keeps_those_classes(tmp_path):
    write_noise(tmp_path / "photos", [f"{n}.png" for n in range(12)])
    cells = ["ash", "elm", "ash|elm"] * 4
    (tmp_path / "t.csv").write_text("".join(f"{n}.png,{cell}\n" for n, cell in enumerate(cells)))
    flags = {"data.labels": str(tmp_path / "t.csv"), "model.num_classes": None}
    flags = tiny_flags(tmp_path / "photos", run := tmp_path / "run", flags)
    train(1, load_config([], flags | {"data.task": "single_label", "train.stop_at": 2}))
    (path,) = run.glob("checkpoints/*/checkpoint.json")
    header = json.loads(path.read_text())
    del header["checksum"], header["settings"]["data.task"]
    path.write_text(json.dumps(header | {"format_version": 1}))

    data = "--data.val", tmp_path / "photos", "--data.labels", tmp_path / "t.csv"
    assert len(evaluate(1, "--init", run, *data)["classes"]) == 3
    for stop_at in 3, None:
        train(1, run_config(flags | {"train.stop_at": stop_at}, demo=False))
    assert load_model(run).card.class_names == ["ash", "ash|elm", "elm"]


def test_a_run_that_began_on_a_single_class_goes_on(tmp_path):
    write_noise(tmp_path / "photos", [f"ash/{n}.png" for n in range(12)])
    flags = {"data.label_field": "folder", "model.num_classes": None}
    flags = tiny_flags(tmp_path / "photos", run := tmp_path / "run", flags)
    with pytest.raises(UserError, match="have one class"):
        train(1, load_config([], flags))

    def as_released():
        splits.odd_classes = lambda *_, **__: []

    train(1, load_config([], flags | {"train.stop_at": 2}), as_released)
    train(1, run_config(flags, demo=False))
    assert load_model(run).card.class_names == ["ash"]
