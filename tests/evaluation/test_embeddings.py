"""`embed`, and k-NN and the linear probe against scikit-learn's."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import vitscale
from tests.support.commands import call, refusal, succeed
from tests.support.marks import slow
from tests.support.models import WHOLE, save_small_model
from tests.support.ranks import run_ranks
from tests.support.runs import metrics, tiny_config, train
from tests.support.shards import write_files, write_noise
from vitscale.data.sets.pack import pack
from vitscale.evaluation import stored
from vitscale.evaluation.logistic import fit_logistic


def keys_in(tensors):
    return json.loads(tensors["keys"].numpy().tobytes())


@pytest.mark.parametrize(("ranks", "is_packed"), [(1, False), (2, True), slow(3, False)])
def test_each_sample_is_there_once_with_its_path_and_label(ranks, is_packed, tmp_path):
    model = save_small_model(tmp_path / "model", image_size=16, data=WHOLE)
    names = [f"{'xyé'[n % 3]}/{n}.png" for n in range(13)]
    expected = model(write_noise(data := tmp_path / "photos", names), output="features")
    if is_packed:
        pack(data, data := tmp_path / "shards", 5, workers=1)
    flags = "--output", (path := tmp_path / "out.safetensors"), "--train.micro_batch_size", 3
    results = run_ranks(ranks, call, "embed", tmp_path / "model", data, *flags)
    assert {result.status for result in results} == {0}, results

    tensors = load_file(path)
    order = list(map(names.index, keys_in(tensors)))
    assert sorted(order) == list(range(13))
    assert tensors["labels"].tolist() == [n % 3 for n in order]
    torch.testing.assert_close(tensors["features"], expected[order])
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["class_names"]) == list("xyé")


def test_without_labels_and_with_an_image_that_is_cut_short(tmp_path):
    model, path = save_small_model(tmp_path / "model"), tmp_path / "out.safetensors"
    write_noise(tmp_path / "photos", ["0.png", "2.png"])
    photos = write_files(tmp_path / "photos", {"1.png": b"cut"})
    vitscale.embed(model, photos, path, {"data.max_undecodable": 0.5})
    tensors = load_file(path)
    assert (set(tensors), keys_in(tensors)) == ({"features", "keys"}, ["0.png", "1.png", "2.png"])
    assert tensors["features"].isnan().any(dim=1).tolist() == [False, True, False]
    assert "has no labels" in refusal("knn", path, path)

    weights = tmp_path / "model" / "model.safetensors"
    before = weights.read_bytes()
    assert str(weights) in refusal(
        "embed", weights.parent, photos, "--output", weights, "--overwrite"
    )
    assert weights.read_bytes() == before


@pytest.fixture
def clusters(tmp_path, monkeypatch):
    """Two files' paths, and their features and labels. They are read in several parts."""
    monkeypatch.setattr(stored, "_ROWS_AT_A_TIME", 64)
    monkeypatch.setattr(stored, "_QUERIES_AT_A_TIME", 50)
    rng, sets = np.random.default_rng(0), {}
    centres = rng.normal(0, 0.5, (6, 12))
    for name, count in ("train", 400), ("val", 170):
        labels = rng.choice(6, count, p=[0.4, 0.2, 0.1, 0.1, 0.1, 0.1])
        features = np.float32((centres[labels] + rng.normal(1, 1, (count, 12))) * np.r_[1:13])
        sets[tmp_path / name] = features, labels
        tensors = {"features": torch.from_numpy(features), "labels": torch.from_numpy(labels)}
        save_file(tensors, tmp_path / name)
    return list(sets), list(sets.values())


def dinos_neighbours(k):
    return KNeighborsClassifier(k, weights=lambda d: np.exp((1 - d) / 0.07), metric="cosine")


def logistic_regression(penalty=1.0):
    return make_pipeline(StandardScaler(), LogisticRegression(C=1 / penalty, tol=1e-8))


def scores_of(classifier, train, val):
    guesses = classifier.fit(*train).predict(val[0])
    scores = {"top1": (guesses == val[1]).mean()}
    scores["mean_class_top1"] = balanced_accuracy_score(val[1], guesses)
    return {name: 100 * value for name, value in scores.items()} | {"samples": len(guesses)}


def test_knn(clusters):
    paths, sets = clusters
    found = json.loads(succeed("knn", *paths, "--k", 1, 20, 100, "--json"))
    for k in 1, 20, 100:
        assert found[str(k)] == pytest.approx(scores_of(dinos_neighbours(k), *sets))


@pytest.mark.parametrize("penalty", [1.0, 100.0])
def test_the_linear_probe(penalty, clusters):
    paths, sets = clusters
    theirs = logistic_regression(penalty)
    found = json.loads(succeed("probe", *paths, "--penalty", penalty, "--json"))
    assert found == pytest.approx(scores_of(theirs, *sets))
    features, labels = map(torch.from_numpy, sets[0])
    ours = fit_logistic(lambda: [(features, labels)], torch.zeros(6, 13), penalty)
    assert ours(features).softmax(1).numpy() == pytest.approx(
        theirs.predict_proba(features), abs=2e-3
    )


def test_two_files_classes_go_by_name(tmp_path):
    for name, classes in ("train", "abc"), ("val", "c"), ("other", "d"):
        tensors = {"features": torch.eye(3)[-len(classes) :], "labels": torch.arange(len(classes))}
        save_file(tensors, tmp_path / name, {"class_names": json.dumps(list(classes))})
    assert vitscale.knn(tmp_path / "train", tmp_path / "val")["top1"] == 100
    assert "has the class 'd'" in refusal("knn", tmp_path / "train", tmp_path / "other")


def test_too_many_rows_without_features_are_refused(tmp_path):
    features = torch.eye(4)
    features[:2] = torch.nan
    save_file({"features": features, "labels": torch.arange(4)}, path := tmp_path / "features")
    assert f"2 of the 4 images of the embedded set {path}" in refusal("knn", path, path)
    assert vitscale.knn(path, path, max_undecodable=0.5)["undecodable"] == 2


def test_a_run_on_two_ranks_logs_the_same_two_scores(train_shards, val_shards, tmp_path):
    flags = {"data.val": str(val_shards), "eval.knn": 5, "eval.linear_probe": True}
    flags |= {"train.duration": 4, "eval.best_by": "linear_top1"}
    (line,) = metrics(
        run := train(2, tiny_config(train_shards, tmp_path / "run", flags)), "val_loss"
    )
    sets = []
    for shards in train_shards, val_shards:
        vitscale.embed(
            f"{run}:best", shards, tmp_path / "features", {"data.workers": 0}, overwrite=True
        )
        sets.append([load_file(tmp_path / "features")[n].numpy() for n in ("features", "labels")])
    assert line["val_knn_top1"] == pytest.approx(scores_of(dinos_neighbours(5), *sets)["top1"])
    assert line["val_linear_top1"] == pytest.approx(scores_of(logistic_regression(), *sets)["top1"])
