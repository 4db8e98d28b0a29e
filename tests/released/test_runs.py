"""Runs that a release began go on as that release continued them.

Each folder is named for a commit. There, `vitscale pretrain --recipe NAME.yaml --output NAME` ran
on two ranks until step 5. NAME-to-the-end.jsonl has the metrics of a copy that it then finished.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.runs import column, train
from vitscale.config import load_config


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
    folder = shutil.copytree(Path(__file__).with_name("a84cd1c"), tmp_path / "copy")
    monkeypatch.chdir(folder)
    config = load_config([f"{name}.yaml"], flags | {"output": name})
    train(ranks, config, lambda: os.chdir(folder), random_head=False)

    lines = list(map(json.loads, (folder / f"{name}-to-the-end.jsonl").read_text().splitlines()))
    assert column(folder / name, "images_per_s")[:5] == [line["images_per_s"] for line in lines[:5]]
    for metric in "loss", "grad_norm", "lr":
        expected = [line[metric] for line in lines]
        assert column(folder / name, metric) == pytest.approx(expected, rel=1e-5)
