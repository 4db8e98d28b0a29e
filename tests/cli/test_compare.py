import json
from dataclasses import replace

import pytest

from tests.support.commands import refusal, succeed
from tests.support.runs import column, tiny_config, train
from vitscale.evaluation.comparison import Experiment, choose_metric
from vitscale.evaluation.plots import against_compute, against_data
from vitscale.planning.trace import run_flops


@pytest.fixture(scope="module")
def runs(train_shards, val_shards, tmp_path_factory):
    """Two sizes of data, a second seed, and another model that has not finished."""
    shared = {"data.val": str(val_shards), "eval.every": 2, "train.duration": 4}
    own = [{"data.subset": 0.3}, {}, {"train.seed": 1}, {"model.depth": 1, "train.stop_at": 2}]
    configs = [tiny_config(train_shards, tmp_path_factory.mktemp("$run$"), shared | f) for f in own]
    return [train(1, config) for config in configs]


def test_the_table_has_what_differs_and_what_was_reached(runs, train_shards, tmp_path):
    rows = json.loads(succeed("compare", *runs, "--json", "--output", tmp_path))
    assert {name for name in rows[0] if "." in name} == {"data.subset", "train.seed", "model.depth"}
    assert [(row["samples"], row["step"]) for row in rows] == [
        (30, 4),
        (100, 4),
        (100, 4),
        (100, 2),
    ]
    assert [row["val_top1"] for row in rows] == [column(run, "val_top1")[-1] for run in runs]
    assert rows[0]["flops"] == 4 * 12 * run_flops(tiny_config(train_shards))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["compute.png", "data.png"]
    assert f"{rows[3]['val_top1']:.4g}" in succeed("compare", *runs).splitlines()[4]


def test_seeds_are_averaged_and_sizes_of_data_share_a_line(runs):
    experiments, top1 = list(map(Experiment.read, runs)), [column(r, "val_top1")[-1] for r in runs]
    lines = against_data(experiments, "val_top1").axes[0].lines
    assert [line.get_xydata().tolist() for line in lines] == [
        [[30, top1[0]], [100, pytest.approx((top1[1] + top1[2]) / 2)]]
    ]
    lines = against_compute(experiments, "val_top1").axes[0].lines
    assert [len(line.get_xdata()) for line in lines] == [2, 2, 1]


def test_a_line_is_named_by_its_model_and_not_by_its_layout(runs):
    run = Experiment.read(runs[0])
    changes = {}, {"ds_config": "zero3"}, {"model.name": "S/16", "model.width": 8, "optim.lr": 1}
    variants = [replace(run, settings=run.settings | change) for change in changes]
    lines = against_data(variants, "val_top1").axes[0].lines
    assert [line.get_label() for line in lines] == ["model.name B/16", "model.name S/16"]


def test_the_usual_metric_is_no_sign_of_collapse(runs):
    curves = {name: {1: 1.0} for name in ("val_teacher_entropy", "val_knn_top1", "val_loss")}
    assert choose_metric([replace(Experiment.read(runs[0]), curves=curves)], None) == "val_knn_top1"


def test_mistakes_are_named(runs, tmp_path):
    assert "no run folder" in refusal("compare", runs[0], tmp_path)
    assert "Did you mean val_top1" in refusal("compare", *runs, "--metric", "val-top1")
