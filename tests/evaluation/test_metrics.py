"""The scores of `evaluate`, on two ranks, against scikit-learn's."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.calibration import calibration_curve

from tests.support.commands import call, evaluate, refusal, rows_of
from tests.support.models import WHOLE, save_small_model
from tests.support.ranks import run_ranks
from tests.support.shards import write_noise
from vitscale.evaluation.evaluators.multi_label import average_precision

SAMPLES, NAMES = 61, list("abcde")
FILES = [f"{n:02d}.png" for n in range(SAMPLES)]


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def scored(folder, labels, *flags, **fields):
    """The results, and the model's outputs."""
    model = save_small_model(folder / "model", image_size=16, data=WHOLE, pool="mean", **fields)
    outputs = model(write_noise(folder / "photos", FILES))
    lines = (json.dumps({"file": f, "label": each}) for f, each in zip(FILES, labels, strict=True))
    (folder / "labels.jsonl").write_text("\n".join(lines))
    flags += "--data.val", folder / "photos", "--data.labels", folder / "labels.jsonl"
    flags += "--report", folder / "report.html", "--predictions", folder / "each.csv"
    return evaluate(2, "--init", folder / "model", "--train.micro_batch_size", 7, *flags), outputs


def assert_percent(found, expected):
    assert np.divide(found, 100) == pytest.approx(expected, abs=1e-6)


def assert_by_class(results, true, guesses, **options):
    expected = metrics.precision_recall_fscore_support(true, guesses, zero_division=0, **options)
    for name, values in zip(("precision", "recall", "f1"), expected, strict=False):
        assert_percent([each[name] for each in results["classes"]], values)
    assert [each["samples"] for each in results["classes"]] == expected[3].tolist()
    assert_percent(results["val_macro_f1"], expected[2].mean())


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_one_class_an_image(tmp_path):
    labels = np.random.default_rng(0).choice(5, SAMPLES, p=[0.5, 0.2, 0.2, 0, 0.1])
    results, logits = scored(tmp_path, [NAMES[n] for n in labels])
    confidences, guesses = logits.softmax(1).max(1)
    assert len(guesses.unique()) > 2
    assert_percent(results["val_top1"], metrics.accuracy_score(labels, guesses))
    assert_percent(results["val_mean_class_top1"], metrics.balanced_accuracy_score(labels, guesses))
    assert_by_class(results, labels, guesses, labels=[0, 1, 2, 4])

    matrix = metrics.confusion_matrix(labels, guesses, labels=range(5)) * (1 - np.eye(5))
    confusions = {(c["label"], c["guess"]): c["samples"] for c in results["confusions"]}
    assert confusions == {(NAMES[a], NAMES[b]): matrix[a, b] for a, b in np.argwhere(matrix)}

    right, sure = calibration_curve(labels == guesses.numpy(), confidences, n_bins=15)
    bins, counts = results["calibration"]["bins"], np.histogram(confidences, 15, (0, 1))[0]
    assert_percent([[each["accuracy"], each["confidence"]] for each in bins], np.c_[right, sure])
    error = np.average(abs(right - sure), weights=counts[counts > 0])
    assert_percent(results["calibration"]["expected_error"], error)


def test_several_classes_an_image(tmp_path):
    marks = np.random.default_rng(0).random((SAMPLES, 5)) < 0.3
    labels = [np.compress(row, NAMES).tolist() for row in marks]
    results, logits = scored(tmp_path, labels, head_activation="sigmoid")
    assert_percent(results["val_map"], metrics.average_precision_score(marks, logits))
    assert_percent(results["val_micro_f1"], metrics.f1_score(marks, logits > 0, average="micro"))
    assert_by_class(results, marks, logits > 0)
    assert [row["label"] for row in rows_of(tmp_path / "each.csv")] == list(map("|".join, labels))


def test_values(tmp_path):
    values = np.random.default_rng(0).normal(1, 2, (SAMPLES, 5))
    results, outputs = scored(tmp_path, values.tolist(), head_activation="none")
    expected = {
        "val_mean_error": metrics.mean_absolute_error(values, outputs),
        "val_rms_error": metrics.root_mean_squared_error(values, outputs),
        "val_r2": metrics.r2_score(values, outputs),
    }
    assert {name: results[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    found = [float(row["predicted_c"]) for row in rows_of(tmp_path / "each.csv")]
    assert found == pytest.approx(outputs[:, 2].tolist(), abs=1e-5)


@given(st.integers(0, 2**32), st.integers(1, 30))
def test_average_precision_with_ties(seed, samples):
    rng = np.random.default_rng(seed)
    scores, true = rng.integers(-2, 3, (samples, 3)).astype("f4"), rng.random((samples, 3)) < 0.4
    true[0] = True
    expected = [metrics.average_precision_score(true[:, n], scores[:, n]) for n in range(3)]
    found = average_precision(torch.from_numpy(scores), torch.from_numpy(true))
    assert found.tolist() == pytest.approx(expected)


def test_each_named_set_has_its_score_and_may_keep_to_its_own_classes(tmp_path):
    model = save_small_model(tmp_path / "model", image_size=16, data=WHOLE, pool="mean")
    logits = model(write_noise(tmp_path / "photos", [f"{'bd'[n % 2]}/{n}.png" for n in range(31)]))
    labels, photos = torch.arange(31) % 2, tmp_path / "photos"
    flags = "--init", tmp_path / "model", "--data.val", photos, "--eval.own_classes", "hard"
    results = evaluate(1, *flags, "--eval.sets", f"hard={photos}", f"again={photos}")
    among_all = metrics.accuracy_score(1 + 2 * labels, logits.argmax(1))
    among_own = metrics.accuracy_score(labels, logits[:, [1, 3]].argmax(1))
    found = [results[f"val_top1{name}"] for name in ("", "/again", "/hard")]
    assert_percent(found, [among_all, among_all, among_own])
    assert among_own > among_all
    assert results["val_loss/hard"] == pytest.approx(F.cross_entropy(logits, 1 + 2 * labels).item())
    assert "no set that is called hard" in refusal("evaluate", *flags)


def test_an_order_of_classes_that_is_unknown_is_refused_and_the_advice_mends_it(tmp_path):
    save_small_model(tmp_path / "model", None, image_size=16, num_classes=12)
    names = [f"grade{n}" for n in range(1, 13)]
    write_noise(tmp_path / "photos", [f"{name}/0.png" for name in names])
    flags = "evaluate", "--init", tmp_path / "model", "--data.val", tmp_path / "photos", "--json"
    _, _, said = run_ranks(1, call, *flags)[0]
    assert "timm would put 'grade2' where torchvision puts 'grade10'" in said
    (tmp_path / "classes").write_text("\n".join(names))
    _, out, said = run_ranks(1, call, *flags, "--data.classes", tmp_path / "classes")[0]
    assert [each["name"] for each in json.loads(out)["classes"]] == names
    assert "warning" not in said


def test_a_regression_is_never_scored_against_another_quantity(tmp_path):
    save_small_model(tmp_path / "model", ["mass"], num_classes=1, head_activation="none")
    write_noise(tmp_path / "photos", ["0.png", "1.png"])
    (tmp_path / "t.csv").write_text("file,age\n0.png,1.5\n1.png,3.5\n")
    (tmp_path / "titles").write_text("mass\n")
    flags = (
        "--init",
        tmp_path,
        "--data.val",
        tmp_path / "photos",
        "--data.labels",
        tmp_path / "t.csv",
    )
    assert "are age, but the model has mass" in run_ranks(1, call, "evaluate", *flags)[0].err
    assert evaluate(1, *flags, "--data.classes", tmp_path / "titles")["val_samples"] == 2
