"""Users' own kinds of data, stopped on 2 ranks in stage 2 and resumed on 1 in stage 3."""

import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers

import vitscale
from tests.support.commands import evaluate, succeed
from tests.support.peers import plain_run
from tests.support.runs import (
    column,
    final_weights,
    tiny_config,
    tiny_flags,
    train,
    train_across_layouts,
)
from tests.support.shards import write_noise
from vitscale.training.configuration import run_config

FILES = [f"{n:02d}.png" for n in range(40)]
MIXED = {"augment.mixup": 0.8, "augment.cutmix": 1.0, "data.center_crop": 1.0}
MARKS = np.random.default_rng(0).random((40, 3)) < 0.4
VALUES = np.random.default_rng(0).normal([1000, 0, -5], [100, 1, 0.1], (40, 3))


def with_table(folder, rows, task):
    """The pixels, and the flags of a run that validates on its training images."""
    pixels = write_noise(folder / "photos", FILES)
    lines = (",".join(map(str, [file, *row])) for file, row in zip(FILES, rows, strict=True))
    (folder / "t.csv").write_text("\n".join(["file,ash,elm,fir", *lines]))
    flags = {"data.labels": str(folder / "t.csv"), "data.val": str(folder / "photos")}
    flags |= {"eval.seen": "val"}
    flags |= {"data.task": task, "data.label_column": "ash,elm,fir" if task else None}
    return pixels, MIXED | flags | {"model.num_classes": None}


def assert_follows(run, config, rows, loss, in_units=lambda weights: weights):
    config = config.with_model(num_classes=3)
    losses, _, weights = plain_run(config, rows=torch.from_numpy(rows).float(), loss=loss)
    assert column(run, "loss") == pytest.approx(losses, abs=2e-5)
    torch.testing.assert_close(final_weights(run), in_units(dict(weights)), atol=2e-5, rtol=1e-3)


def assert_used_alike(run, pixels, activation, problem_type):
    """By `predict`, `evaluate`, timm and transformers."""
    for library in "timm", "transformers":
        vitscale.export(run, run.parent / library, library)
    first = timm.create_model(f"local-dir:{run.parent / 'timm'}", pretrained=True).eval()
    second = transformers.ViTForImageClassification.from_pretrained(run.parent / "transformers")
    assert (second.config.problem_type, second.config.id2label[2]) == (problem_type, "fir")
    found = vitscale.predict(run, run.parent / "photos")
    ours = [[g.probability or g.value for g in sorted(p.top, key=lambda g: g.index)] for p in found]
    for theirs in first(pixels), second(pixels).logits:
        torch.testing.assert_close(torch.tensor(ours), activation(theirs), atol=1e-4, rtol=1e-5)

    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    data = "--data.val", run.parent / "photos", "--data.labels", run.parent / "t.csv"
    results = evaluate(1, "--init", run, *data)
    scores = {name: last[name] for name in last.keys() - {"step", "val_loss"}}
    assert {name: results[name] for name in scores} == pytest.approx(scores, rel=1e-4)


def test_several_classes_an_image(tmp_path):
    pixels, flags = with_table(tmp_path, MARKS.astype(int), None)
    run, config = train_across_layouts(tmp_path / "photos", tmp_path, flags)
    sigmoid = config.objective.model_copy(update={"loss": "sigmoid"})
    config = config.model_copy(update={"objective": sigmoid})
    assert_follows(run, config, MARKS, lambda x, y: 3 * F.binary_cross_entropy_with_logits(x, y))
    assert_used_alike(run, pixels, torch.sigmoid, "multi_label_classification")

    flags |= {"objective.name": "distill", "objective.teacher": f"{run}:best", "train.duration": 3}
    student = train(1, tiny_config(tmp_path / "photos", tmp_path / "student", flags))
    assert json.loads(succeed("status", student, "--json"))["best_metric"] == "map"


def test_a_regression_trains_on_standardised_values_and_gives_the_datas_own(tmp_path):
    pixels, flags = with_table(tmp_path, VALUES, "regression")
    run, config = train_across_layouts(tmp_path / "photos", tmp_path, flags)
    mean, std = (
        torch.tensor(each, dtype=torch.float32) for each in (VALUES.mean(0), VALUES.std(0))
    )

    def in_units(weights):
        weight, bias = weights["head.weight"] * std[:, None], weights["head.bias"] * std + mean
        return weights | {"head.weight": weight, "head.bias": bias}

    assert_follows(run, config, (VALUES - VALUES.mean(0)) / VALUES.std(0), F.mse_loss, in_units)
    assert_used_alike(run, pixels, lambda values: values, "regression")

    flags |= {"init": str(run), "train.duration": 1, "train.warmup": 0, "optim.lr": 0}
    again = train(1, run_config(tiny_flags(tmp_path / "photos", tmp_path / "again", flags), False))
    torch.testing.assert_close(final_weights(again), final_weights(run))


def test_weighted_sets_balance_and_turns_do_not_depend_on_the_layout(tmp_path):
    write_noise(tmp_path / "a", [f"{'xxxy'[n % 4]}/{n}.png" for n in range(30)])
    write_noise(tmp_path / "b", [f"{'yz'[n % 2]}/{n}.png" for n in range(7)], seed=1)
    flags = MIXED | {
        "data.train": [str(tmp_path / "a"), str(tmp_path / "b")],
        "data.weights": [1, 2],
    }
    flags |= {"data.balance": 0.5, "objective.class_weights": 0.5, "model.num_classes": None}
    flags |= {"augment.vertical_flip": 0.5, "augment.quarter_turns": True, "augment.rotation": 20}
    run, _ = train_across_layouts("", tmp_path, flags)
    unbroken = train(1, tiny_config("", tmp_path / "unbroken", flags | {"ds_config": "zero0"}))
    assert column(run, "loss") == pytest.approx(column(unbroken, "loss"), abs=2e-5)
    assert vitscale.load_model(run).card.class_names == ["x", "y", "z"]
