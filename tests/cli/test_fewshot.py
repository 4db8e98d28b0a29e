import io
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open
from sklearn.linear_model import Ridge
from timm.data import create_transform

from tests.support.commands import call, refusal
from tests.support.models import save_small_model
from tests.support.peers import timm_twin
from tests.support.ranks import run_ranks
from tests.support.runs import column, tiny_config, train
from tests.support.shards import CLASSES, flat_png, read_with_tarfile, write_labelled, write_tar
from vitscale.config import load_config
from vitscale.evaluation.evaluators.fewshot import FewShot
from vitscale.evaluation.ridge import fit_ridge


def scikit_learns_scores(x, labels, others, classes, penalty):
    def design(features):
        scaled = (features - x.mean(0)) / (x.std(0) + 1e-5)
        return np.hstack([scaled, np.full((len(features), 1), 100)])

    ridge = Ridge(penalty, fit_intercept=False).fit(design(x), 2 * np.eye(classes)[labels] - 1)
    return ridge.predict(design(others))


@given(st.integers(2, 60), st.integers(1, 30), st.sampled_from([0.1, 1024]))
def test_the_probe_equals_scikit_learns_ridge(samples, width, penalty):
    rng = np.random.default_rng(samples)
    x, others, labels = *rng.normal(3, 2, (2, samples, width)), rng.integers(0, 4, samples)
    ours = fit_ridge(torch.tensor(x), torch.tensor(labels), 4, penalty)(torch.tensor(others))
    np.testing.assert_allclose(ours, scikit_learns_scores(x, labels, others, 4, penalty), atol=1e-6)


def fewshot(ranks, *words):
    status, out, err = run_ranks(ranks, call, "fewshot", "--json", "--data.workers", 0, *words)[0]
    assert status == 0, err
    return json.loads(out), err


def test_on_three_ranks_it_is_scikit_learn_on_timms_features(train_shards, val_shards, tmp_path):
    model, file = save_small_model(tmp_path / "model"), tmp_path / "features.safetensors"
    flags = "--data.train", train_shards, "--data.val", val_shards, "--features", file
    flags += "--fewshot.shots", "5", "--fewshot.draws", 1, "--fewshot.ridge", 3
    report, _ = fewshot(3, "--init", tmp_path, *flags)
    with safe_open(file, "np") as saved:
        x, labels, others, truths = (
            saved.get_tensor(f"{split}_{kind}")
            for split in ("train", "val")
            for kind in ("features", "labels")
        )
        assert json.loads(saved.metadata()["val_keys"])[:2] == ["0000.jpg"] * 2

    transform = create_transform(20, crop_pct=0.875, mean=(0.5,) * 3, std=(0.5,) * 3)
    encoded, expected = zip(*read_with_tarfile(val_shards), strict=True)
    pixels = torch.stack([transform(Image.open(io.BytesIO(each))) for each in encoded])
    np.testing.assert_allclose(
        others, timm_twin(model).forward_features(pixels)[:, 0].detach(), atol=1e-5
    )
    assert (np.bincount(labels).tolist(), tuple(truths)) == ([5] * CLASSES, expected)
    hits = scikit_learns_scores(x, labels, others, CLASSES, 3).argmax(1) == truths
    assert report["fewshot_5"] == pytest.approx(100 * hits.mean())


def test_a_run_reports_what_the_command_does(train_shards, val_shards, tmp_path):
    flags = {"data.val": str(val_shards), "fewshot.every": 6, "data.subset": 0.5}
    train(2, tiny_config(train_shards, tmp_path, flags))
    report, log = fewshot(
        1, "--init", tmp_path, "--data.train", train_shards, "--data.val", val_shards
    )
    assert "has only 9 images, so the probe stops at 5 shots" in log
    assert "fewshot_10" not in report
    for name in "fewshot_1", "fewshot_5":
        assert column(tmp_path, name)[1:] == pytest.approx([report[name]])


def test_random_weights_and_a_bad_image(tmp_path):
    members = [
        (f"{name}/{i}.png", flat_png(grey + i))
        for name, grey in (("a", 0), ("b", 200))
        for i in range(4)
    ]
    bad = "a/bad.png", flat_png()[:40]
    shard = write_tar(tmp_path / "a.tar", [*members, ("b/4.png", flat_png(204)), bad])
    flags = "--recipe", "demo", "--data.train", shard, "--data.val", shard
    assert "--fewshot.shots 5." in refusal("fewshot", *flags, "--fewshot.shots", 9)
    flags += "--fewshot.shots", 5
    for advice in "--eval.seen val", "--from_scratch true":
        assert advice in run_ranks(1, call, "fewshot", *flags)[0].err
        flags += tuple(advice.split())
    report, log = fewshot(1, *flags)
    assert report["draws"] == {"5": [pytest.approx(90)] * 3}
    assert "2 of the probe's images" in log


def test_it_needs_labels_and_a_set_to_score(train_shards, tmp_path):
    assert "data.val or fewshot.val" in refusal("fewshot", "--data.train", train_shards)
    shard = write_tar(tmp_path / "a.tar", [("1.png", flat_png())])
    assert "needs labelled" in refusal("fewshot", "--data.train", shard, "--data.val", train_shards)
    assert "examples too" in refusal("fewshot", "--fewshot.val", train_shards)
    probed = "--objective.name", "mae", "--fewshot.every", 1, "--data.val", train_shards
    assert "needs labelled" in call("check", shard, *probed).out


@pytest.mark.parametrize(
    ("setting", "expected"), [("fewshot.train", [1, 0]), ("fewshot.val", [0, 1])]
)
def test_validations_table_labels_validation_alone(setting, expected, tmp_path):
    a, b, c = (str(write_labelled(tmp_path / f"{name}.tar", [0, 1])) for name in "abc")
    (table := tmp_path / "val.csv").write_text("0.png,1\n1.png,0\n")
    flags = {"data.train": a, "data.val": b, "data.val_labels": str(table), setting: c}
    assert FewShot(load_config([], flags)).val.classes_of(np.arange(2)).tolist() == expected
