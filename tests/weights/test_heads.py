"""Tests sigmoid and regression heads in predict, evaluate and export, against transformers."""

import csv
import io
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from tests.support.backbones import disturbed
from tests.support.commands import call, succeed
from tests.support.models import small_model
from tests.support.ranks import run_ranks
from tests.support.shards import flat_png, write_tar
from vitscale import load_model
from vitscale.config import Config
from vitscale.weights.card import Training, describe_model
from vitscale.weights.tensor_files import write_model

HEADS = {
    "one logit": {"id2label": {0: "ripe"}},
    "multi-label": {
        "id2label": dict(enumerate(["green", "ripe"])),
        "problem_type": "multi_label_classification",
    },
    "regression": {"id2label": {0: "weight"}, "problem_type": "regression"},
}


def save(folder, kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=20, patch_size=4, **sizes, **HEADS[kind])
    disturbed(transformers.ViTForImageClassification(config)).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size=20).save_pretrained(folder)
    return folder


def pipeline_scores(folder, image):
    found = transformers.pipeline("image-classification", str(folder), device="cpu")(image)
    return {guess["label"]: guess["score"] for guess in found}


def predicted(source, photograph, *flags):
    top = json.loads(succeed("predict", source, photograph, "--json", *flags))["top"]
    return {guess["label"]: guess.get("probability", guess.get("value")) for guess in top}


@pytest.mark.parametrize("kind", HEADS)
def test_a_head_keeps_its_activation_in_predictions_and_exports(kind, photograph, tmp_path):
    source = save(tmp_path / "in", kind)
    expected = pytest.approx(pipeline_scores(source, Image.open(photograph)), abs=5e-3)
    assert predicted(source, photograph) == expected
    assert ("%" in succeed("predict", source, photograph)) == (kind != "regression")
    for library in "timm", "transformers":
        succeed("export", source, tmp_path / library, "--format", library)
        assert predicted(tmp_path / library, photograph) == expected
        assert pipeline_scores(tmp_path / library, Image.open(photograph)) == expected
        assert "Don't take a softmax" in (tmp_path / library / "README.md").read_text()


def evaluated(source, classes, folder, *flags):
    members = [(f"{classes[n % 2]}/{n}.png", flat_png(40 * n)) for n in range(6)]
    flags += "--data.val", write_tar(folder / "val.tar", members), "--data.workers", 0
    return run_ranks(1, call, "evaluate", "--init", source, "--json", *flags)[0]


@pytest.mark.parametrize(
    ("kind", "classes"),
    [
        ("one logit", ("ripe", "unripe")),
        ("one logit", ("1", "0")),
        ("multi-label", ("ripe", "green")),
    ],
)
def test_evaluation_takes_the_sigmoid(kind, classes, tmp_path):
    source = save(tmp_path / "in", kind)
    status, out, err = evaluated(source, classes, tmp_path, "--predictions", tmp_path / "each.csv")
    assert status == 0, err
    model, is_ripe = load_model(source), torch.tensor([1.0, 0] * 3)
    pictures = (Image.open(io.BytesIO(flat_png(40 * n))) for n in range(6))
    logits = model(torch.stack([model.transform(picture) for picture in pictures]))
    targets = torch.stack([1 - is_ripe, is_ripe], dim=1)[:, -model.num_classes :]
    loss = F.binary_cross_entropy_with_logits(logits, targets, reduction="sum") / 6
    assert json.loads(out)["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
    found = {}
    for row in csv.DictReader((tmp_path / "each.csv").read_text().splitlines()):
        position = 1 if row["class_1"] == classes[0] else 2
        found[int(Path(row["key"]).stem)] = float(row[f"probability_{position}"])
    assert found == pytest.approx(dict(enumerate(logits[:, -1].sigmoid().tolist())), abs=1e-5)


def test_evaluation_refuses_what_it_would_have_to_guess(tmp_path):
    values = save(tmp_path / "values", "regression")
    assert "a regression needs a number" in evaluated(values, "ab", tmp_path).err
    source = save(tmp_path / "in", "one logit")
    assert "list them as data.classes" in evaluated(source, "ab", tmp_path).err
    (tmp_path / "classes.txt").write_text("b\na\n")
    given = evaluated(source, "ab", tmp_path, "--data.classes", tmp_path / "classes.txt")
    by_name = evaluated(source, ("ripe", "other"), tmp_path)
    assert json.loads(given.out)["val_loss"] == pytest.approx(json.loads(by_name.out)["val_loss"])


def test_a_runs_sigmoid_loss_and_a_flag_give_the_sigmoid(photograph, tmp_path):
    model = small_model().eval()
    logits = model(model.transform(Image.open(photograph))[None])[0]
    expected = pytest.approx(dict(zip("01234", logits.sigmoid().tolist(), strict=True)), abs=1e-5)
    training = Training(settings={"objective.loss": "bce"}, step=1, is_ema=False, evaluation={})
    card = describe_model(Config(model=model.config), None)
    write_model(
        tmp_path / "bce", model.state_dict(), card.model_copy(update={"training": training})
    )
    write_model(tmp_path / "plain", model.state_dict(), card)
    assert predicted(tmp_path / "bce", photograph) == expected
    assert (
        predicted(tmp_path / "plain", photograph, "--model.head_activation", "sigmoid") == expected
    )
    assert load_model(tmp_path / "bce", num_classes=3).config.activation == "softmax"
