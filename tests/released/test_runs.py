"""Runs that a release began go on as that release continued them.

Each folder is named for a commit. There, `vitscale pretrain --recipe NAME.yaml --output NAME` ran
until step 5: adamw and lamb on two ranks, and the others on one. NAME-to-the-end.jsonl has the
metrics of a copy that it then finished.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.commands import evaluate
from tests.support.runs import column, train
from vitscale import load_model
from vitscale.errors import UserError
from vitscale.training.configuration import run_config

RELEASED = Path(__file__).with_name("a84cd1c")


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(RELEASED, tmp_path / "copy"))
    return folder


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


def resume(name, folder, **flags):
    config = run_config({"recipe": [f"{name}.yaml"], "output": name, **flags})
    train(1, config, lambda: os.chdir(folder), random_head=False)


def stored_losses(name):
    lines = (RELEASED / f"{name}-to-the-end.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def test_a_run_in_which_each_combination_of_names_was_a_class_keeps_those_classes(copy):
    data = "--data.val", copy / "packed", "--data.labels", copy / "combined.csv"
    assert len(evaluate(1, "--init", copy / "combined", *data)["classes"]) == 3
    for stop_at in 7, None:
        resume("combined", copy, **{"train.stop_at": stop_at})
    assert load_model("combined").card.class_names == ["ash", "ash|elm", "elm"]
    assert column(copy / "combined", "loss") == pytest.approx(stored_losses("combined"), rel=1e-5)


def test_a_run_that_began_on_a_single_class_goes_on(copy):
    with pytest.raises(UserError, match="have one class"):
        resume("one_class", copy, output="new")
    resume("one_class", copy)
    assert load_model("one_class").card.class_names == ["ash"]
    assert column(copy / "one_class", "loss") == stored_losses("one_class")
