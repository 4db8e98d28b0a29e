import io
import json

import pytest
import torch
from PIL import Image
from timm.data import create_transform

from tests.support.commands import evaluate, refusal, rows_of
from tests.support.marks import slow
from tests.support.models import save_small_model
from tests.support.peers import plain_evaluation, timm_twin
from tests.support.processes import REPOSITORY, command
from tests.support.ranks import free_port, run_ranks
from tests.support.runs import as_arguments, column, tiny_config, train
from tests.support.shards import CLASSES, flat_png, read_with_tarfile, write_tar


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_small_model(folder, "tuvwxyz", image_size=16, num_classes=CLASSES)


@pytest.mark.parametrize("launched", [False, slow(True)])
def test_on_two_ranks_every_figure_and_prediction_is_timms(launched, saved, val_shards, tmp_path):
    flags = "--init", saved[0], "--data.val", val_shards, "--train.micro_batch_size", 17
    flags += "--output", tmp_path, "--predictions", tmp_path / "each.csv"
    if launched:
        launcher = "deepspeed", "--num_gpus", 2, "--master_port", free_port()
        result = command(*launcher, REPOSITORY / "launch" / "evaluate.py", *flags)
        assert (result.returncode, result.stdout.count("on 103 images")) == (0, 1), result.stdout
    else:
        evaluate(2, *flags)
    report = json.loads((tmp_path / "evaluation.json").read_text())
    expected = plain_evaluation(saved[0], val_shards)
    assert {name: report[name] for name in expected} == pytest.approx(expected)

    transform = create_transform(16, crop_pct=0.875, mean=(0.5,) * 3, std=(0.5,) * 3)
    encoded, labels = zip(*read_with_tarfile(val_shards), strict=True)
    pixels = torch.stack([transform(Image.open(io.BytesIO(each))) for each in encoded])
    probabilities, best = timm_twin(saved[1])(pixels).softmax(1).max(1)
    rows = rows_of(tmp_path / "each.csv")
    assert [row["label"] for row in rows] == ["tuvwxyz"[n] for n in labels]
    assert [row["class_1"] for row in rows] == ["tuvwxyz"[n] for n in best]
    assert [float(row["probability_1"]) for row in rows] == pytest.approx(
        probabilities.tolist(), abs=1e-5
    )
    for number, each in enumerate(report["classes"]):
        hits = best[torch.tensor(labels) == number] == number
        top1 = pytest.approx(100 * hits.double().mean().item())
        assert (each["name"], each["samples"], each["top1"]) == ("tuvwxyz"[number], len(hits), top1)


def test_classes_go_by_name_and_a_bad_image_is_a_miss_with_more_ranks_than_samples(saved, tmp_path):
    members = [("z/1.png", flat_png()), ("u/2.png", flat_png()[:40])]
    flags = (
        "--data.val",
        write_tar(tmp_path / "a.tar", members),
        "--predictions",
        tmp_path / "p.csv",
    )
    report = evaluate(3, "--init", saved[0], *flags, "--data.max_undecodable", 0.5)
    assert (report["val_samples"], report["val_undecodable"]) == (2, 1)
    logits = saved[1](-torch.ones(1, 3, 16, 16))
    assert report["val_loss"] == pytest.approx(-logits.log_softmax(1)[0, 6].item(), abs=1e-5)
    rows = {row["label"]: row["class_1"] for row in rows_of(tmp_path / "p.csv")}
    assert rows == {"z": "tuvwxyz"[logits.argmax()], "u": ""}


def test_classes_that_the_model_lacks_are_refused(saved, tmp_path):
    assert "--data.val" in refusal("evaluate", "--init", saved[0])
    for name, message in ("owl", "as data.classes"), ("z", "elk"):
        shard = write_tar(
            tmp_path / f"{name}.tar", [(f"{name}/1.png", flat_png()), ("elk/2.png", flat_png())]
        )
        assert message in refusal("evaluate", "--init", saved[0], "--data.val", shard)


def test_nothing_changes_the_model_that_is_measured(saved, val_shards):
    flags = "--init", saved[0], "--data.val", val_shards
    for name, value in ("num_classes", 9), ("pre_logits", True), ("pool", "mean"):
        assert f"model.{name} comes with" in refusal("evaluate", *flags, f"--model.{name}", value)
    assert evaluate(1, *flags, "--recipe", "big_vision/s16") == evaluate(1, *flags)


def test_the_loss_is_the_runs_own(train_shards, few_val_shards, tmp_path):
    flags = {"objective.loss": "bce", "data.val": str(few_val_shards), "train.duration": 3}
    train(1, tiny_config(train_shards, tmp_path, flags))
    report = evaluate(1, "--init", tmp_path, "--data.val", few_val_shards)
    assert [report["val_loss"]] == pytest.approx(column(tmp_path, "val_loss"))


def test_it_runs_the_probes_that_a_run_does(train_shards, few_val_shards, tmp_path):
    flags = {"data.val": str(few_val_shards), "eval.knn": 3, "eval.linear_probe": True}
    flags |= {"fewshot.every": 9, "fewshot.shots": "1,2"}
    run = train(1, tiny_config(train_shards, tmp_path / "run", flags | {"train.duration": 2}))
    words = "--init", run, "--output", tmp_path, *as_arguments(flags)
    assert "need a data.train" in run_ranks(1, lambda: refusal("evaluate", *words))[0]
    evaluate(2, *words, "--data.train", train_shards)
    report = json.loads((tmp_path / "evaluation.json").read_text())
    for name in "val_top1", "val_knn_top1", "val_linear_top1", "fewshot_1", "fewshot_2":
        assert [report[name]] == pytest.approx(column(run, name))
