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
from vitscale.config import load_config
from vitscale.data.sets import splits
from vitscale.errors import UserError
from vitscale.training.configuration import run_config

RELEASED = Path(__file__).with_name("a84cd1c")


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
