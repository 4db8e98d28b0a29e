"""Tests exported folders through timm's and transformers' ordinary calls."""

import json
import re

import pytest
import timm
import torch
import yaml
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoModelForImageClassification, pipeline

from tests.support.commands import refusal, succeed
from tests.support.marks import slow
from tests.support.models import images, save_small_model
from tests.support.runs import metrics, tiny_config, train
from vitscale import create_model, load_model
from vitscale.config import Config, DataConfig
from vitscale.data.io.images import decode
from vitscale.data.pipeline.transforms import evaluation_view
from vitscale.weights.card import Training, describe_model
from vitscale.weights.tensor_files import write_model

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "interpolation": "bicubic"}
LIBRARIES = ["timm", "transformers"]


def peer_logits(library, folder, photograph):
    image = Image.open(photograph)
    if library == "timm":
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model(transform(image)[None]), model.pretrained_cfg["label_names"]
    model = AutoModelForImageClassification.from_pretrained(folder)
    pixels = AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")
    return model(**pixels).logits, list(model.config.id2label.values())


def our_logits(model, photograph):
    data = DataConfig(**dict(model.card.preprocessing))
    pixels, _ = evaluation_view(decode(photograph.read_bytes()), model.config.input_size, data)
    normalised = (torch.from_numpy(pixels) / 255 - torch.tensor(data.mean)) / torch.tensor(data.std)
    return model(normalised.permute(2, 0, 1)[None])


@pytest.fixture(scope="module")
def run(train_shards, few_val_shards, tmp_path_factory):
    flags = {f"data.{name}": value for name, value in IMAGENET.items()}
    flags |= {"data.val": str(few_val_shards), "optim.ema": 0.5, "ds_config": "zero3"}
    return train(2, tiny_config(train_shards, tmp_path_factory.mktemp("run"), flags))


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(("inside", "ema"), [(".", False), ("checkpoints/step-00000010", True)])
def test_a_trained_model_gives_our_logits_and_comes_back_unchanged(
    library, inside, ema, run, photograph, tmp_path
):
    flags = ["--ema"] if ema else []
    succeed("export", run / inside, tmp_path / "out", "--format", library, *flags)
    ours, back = load_model(run, ema=ema), load_model(tmp_path / "out")
    logits, _ = peer_logits(library, tmp_path / "out", photograph)
    torch.testing.assert_close(logits, our_logits(ours, photograph), atol=1e-5, rtol=0)
    torch.testing.assert_close(back.state_dict(), ours.state_dict(), atol=0, rtol=0)
    assert back.config.model_dump(exclude={"name"}) == ours.config.model_dump(exclude={"name"})
    assert back.card.preprocessing == ours.card.preprocessing

    card, measured = (tmp_path / "out" / "README.md").read_text(), metrics(run, "val_top1")[-1]
    assert f"Top-1 {measured['ema_top1' if ema else 'val_top1']:.2f}%" in card
    assert yaml.safe_load(re.search("```yaml(.*)```", card, re.S)[1])["optim"]["lr"] == 3e-3
    assert str(run.parent) not in card


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize(
    ("fields", "data"),
    [
        ({"layer_scale": 0.3, "class_position": False}, IMAGENET | {"center_crop": 1.0}),
        ({"pool": "mean", "positions": "sincos", "gelu": "tanh"}, {"center_crop": 0.8}),
        ({"pool": "mean", "class_token": True, "fc_norm": True}, {"resize": "squash"}),
        ({"positions": "2d", "image_size": (12, 20)}, {}),
        ({"positions": "none"}, {}),
        slow({"name": "R50+B/16", "patch_size": 16, "image_size": 32}, {}),
        ({"qk_norm": True, "mlp_size": 59, "norm_eps": 1e-5}, {}),
        ({"image_size": (12, 24), "positions": "sincos", "fc_norm": True}, {}),
    ],
    ids=str,
)
def test_every_kind_of_model_round_trips(library, fields, data, photograph, tmp_path):
    names = ["ü", "b, c", "<b>", "b, c", "'"]
    save_small_model(tmp_path / "model", names, data, **fields)
    succeed("export", tmp_path / "model", tmp_path / "out", "--format", library)
    expected, back = our_logits(load_model(tmp_path), photograph), load_model(tmp_path / "out")
    logits, labels = peer_logits(library, tmp_path / "out", photograph)
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(our_logits(back, photograph), expected, atol=1e-5, rtol=0)
    assert labels == back.card.class_names == names


def test_transformers_pipeline_gives_our_prediction(photograph, tmp_path):
    save_small_model(tmp_path / "model")
    succeed("export", tmp_path, tmp_path / "out", "--format", "transformers")
    peer = pipeline("image-classification", str(tmp_path / "out"), device="cpu")(str(photograph))
    ours = json.loads(succeed("predict", tmp_path, photograph, "--json"))["top"]
    expected = {guess["label"]: guess["probability"] for guess in ours}
    assert {guess["label"]: guess["score"] for guess in peer} == pytest.approx(expected, abs=1e-5)


def test_another_size_is_exported_without_the_accuracy_of_the_old_one(run, photograph, tmp_path):
    succeed("export", run, tmp_path / "out", "--format", "timm", "--model.image_size", 24)
    expected = our_logits(load_model(run, image_size=24), photograph)
    torch.testing.assert_close(peer_logits("timm", tmp_path / "out", photograph)[0], expected)
    assert "None was measured" in (tmp_path / "out" / "README.md").read_text()


@pytest.mark.parametrize(
    ("init", "shown"),
    [
        ("google/vit-base-patch16-224", "google/vit-base-patch16-224"),
        ("/home/private/h14", "h14"),
        ("~/private/h14", "h14"),
        ("private/h14", "h14"),
    ],
)
def test_the_readme_names_the_starting_weights_without_their_folders(
    init, shown, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").mkdir()
    save_small_model(tmp_path / "model")
    model = load_model(tmp_path / "model")
    training = Training(settings={"init": init}, step=5, is_ema=False, evaluation={})
    card = model.card.model_copy(update={"training": training})
    write_model(tmp_path / "tuned", model.state_dict(), card)
    succeed("export", tmp_path / "tuned", tmp_path / "out", "--format", "timm")
    assert f"after 5 steps from {shown}.\n" in (tmp_path / "out" / "README.md").read_text()


def test_a_model_with_pre_logits_is_exported_only_headless(tmp_path):
    model, out = save_small_model(tmp_path / "model", pre_logits=True), tmp_path / "out"
    token = model.forward_features(images())[:, 0]
    for library in LIBRARIES:
        assert "--headless" in refusal("export", tmp_path, out / library, "--format", library)
        assert not (out / library).exists()
        succeed("export", tmp_path, out / library, "--format", library, "--headless")
    in_timm = timm.create_model(f"local-dir:{out / 'timm'}", pretrained=True).eval()
    torch.testing.assert_close(in_timm(images()), token)
    pooled = AutoModel.from_pretrained(out / "transformers")(images()).pooler_output
    torch.testing.assert_close(pooled, model.pre_logits(token))


def test_a_resnet_goes_to_timm_and_back(photograph, tmp_path):
    model = create_model("R50x1", num_classes=5, image_size=32, initialisation="normal")
    write_model(
        tmp_path / "model", model.state_dict(), describe_model(Config(model=model.config), None)
    )
    succeed("export", tmp_path, tmp_path / "out", "--format", "timm")
    expected = our_logits(load_model(tmp_path), photograph)
    torch.testing.assert_close(peer_logits("timm", tmp_path / "out", photograph)[0], expected)
    torch.testing.assert_close(our_logits(load_model(tmp_path / "out"), photograph), expected)


@pytest.mark.parametrize(
    ("fields", "named"), [({"positions": "relative"}, "relative"), ({"resnet_stages": 1}, "stages")]
)
def test_what_neither_library_can_hold_is_refused(fields, named, tmp_path):
    save_small_model(tmp_path / "model", **fields)
    for library in LIBRARIES:
        assert named in refusal("export", tmp_path, tmp_path / "out", "--format", library)


def test_mean_pooling_with_pre_logits_is_exported_headless(tmp_path):
    model = save_small_model(tmp_path / "model", pre_logits=True, pool="mean")
    succeed("export", tmp_path, tmp_path / "out", "--format", "transformers", "--headless")
    pooled = AutoModel.from_pretrained(tmp_path / "out")(images()).pooler_output
    torch.testing.assert_close(pooled, model.forward_features(images()).mean(1))


def test_nothing_is_overwritten(run, tmp_path):
    (tmp_path / "mine").write_text("kept")
    assert "already exists" in refusal("export", run, tmp_path, "--format", "timm")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
