"""Tests published weights against the libraries that they were published for."""

import json

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from timm.models.vision_transformer import checkpoint_filter_fn
from transformers import (
    AutoImageProcessor,
    AutoModel,
    ViTForImageClassification,
    ViTMAEForPreTraining,
    ViTModel,
)

from tests.support.backbones import pooler_output
from tests.support.commands import refusal, succeed
from tests.support.models import images
from vitscale import load_model
from vitscale.data.sample import Batch
from vitscale.evaluation.inspection import load_pixels, normalised, position_similarity
from vitscale.model import RandomKey
from vitscale.model.patches import shuffle_patches
from vitscale.training.configuration import run_config
from vitscale.training.initial_weights import objective_from_init

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hub")]  # One worker downloads them all.

DINOV2, SIGLIP2 = "facebook/dinov2-small", "google/siglip2-base-patch16-224"
MAE = "facebook/vit-mae-base"
IN1K, IN21K = "google/vit-base-patch16-224", "google/vit-base-patch16-224-in21k"


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def test_googles_b16_gives_transformers_logits_and_prediction(photograph):
    peer = ViTForImageClassification.from_pretrained(IN1K)
    processor = AutoImageProcessor.from_pretrained(IN1K, backend="pil")
    pixels = processor(Image.open(photograph), return_tensors="pt").pixel_values
    logits = peer(pixels).logits
    torch.testing.assert_close(load_model(IN1K)(pixels), logits, atol=1e-4, rtol=0)

    top = json.loads(succeed("predict", IN1K, photograph, "--json"))["top"]
    probabilities, classes = (tensor.tolist() for tensor in logits[0].softmax(0).topk(5))
    assert [guess["index"] for guess in top] == classes
    assert [guess["probability"] for guess in top] == pytest.approx(probabilities, abs=1e-4)
    assert [guess["label"] for guess in top] == [peer.config.id2label[n] for n in classes]
    assert "cat" in top[0]["label"]


@pytest.mark.slow
def test_b16_at_384_equals_timm_with_resampled_positions():
    norm = lambda width, **_: torch.nn.LayerNorm(width, eps=1e-12)  # noqa: E731
    peer = timm.create_model("vit_base_patch16_384", norm_layer=norm).eval()
    peer.load_state_dict(checkpoint_filter_fn(load_model(IN1K).state_dict(), peer))
    ours = load_model(IN1K, image_size=384)
    torch.testing.assert_close(ours(images(1, 384)), peer(images(1, 384)), atol=1e-4, rtol=0)


def test_the_21k_model_loads_with_its_pre_logits_layer(photograph):
    ours, peer = load_model(IN21K), ViTModel.from_pretrained(IN21K)
    assert (ours.config.pre_logits, ours.config.num_classes) == (True, 0)
    expected = peer(images(1, 224)).pooler_output
    torch.testing.assert_close(ours(images(1, 224)), expected, atol=1e-4, rtol=0)
    assert "has no head" in refusal("predict", IN21K, photograph)


@pytest.mark.slow
def test_facebooks_mae_gives_transformers_loss_for_the_same_mask(photograph):
    config = run_config({"init": MAE, "objective.name": "mae"}, demo=False).with_model(
        num_classes=0
    )
    ours, key = objective_from_init(config, None, 1), RandomKey(0, 0, 0)
    pixels = normalised([load_pixels(photograph, config)] * 2, config.data, "cpu")
    noise = torch.from_numpy(shuffle_patches(key, 2, 196).argsort()).float()
    expected = ViTMAEForPreTraining.from_pretrained(MAE)(pixels, noise=noise).loss
    losses = ours(Batch([pixels], torch.zeros(2), 2), key).losses
    assert losses.mean().item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.slow
def test_inspection_finds_what_the_paper_found(photograph, tmp_path):
    succeed("inspect", IN1K, photograph, "--output", tmp_path)
    distances = json.loads((tmp_path / "inspection.json").read_text())["attention_distance"]
    assert min(distances[0]) < 20 < 90 < max(distances[0])  # local and global heads
    assert min(distances[-1]) > 80

    similarity = position_similarity(load_model(IN1K))
    row, column, other_row, other_column = np.indices(similarity.shape)
    is_far = abs(row - other_row) + abs(column - other_column) > 4
    in_line = (row == other_row) | (column == other_column)
    assert similarity[is_far & in_line].mean() > 0.2 + similarity[is_far & ~in_line].mean()


def test_another_architecture_is_refused_by_name(photograph):
    assert "architecture resnet18" in refusal("predict", "timm/resnet18.a1_in1k", photograph)


@pytest.mark.parametrize(
    ("name", "native"),
    [(DINOV2, 518), ("facebook/dinov2-with-registers-small", 518), (SIGLIP2, 224)],
)
def test_an_open_backbone_gives_its_pooler_output_and_keeps_its_licence(
    name, native, photograph, tmp_path
):
    peer, ours = AutoModel.from_pretrained(name), load_model(name)
    processor = AutoImageProcessor.from_pretrained(name, backend="pil")
    pixels = processor(image := Image.open(photograph), return_tensors="pt").pixel_values
    torch.testing.assert_close(ours(pixels), pooler_output(peer, pixels), atol=1e-4, rtol=0)
    assert F.cosine_similarity(ours(ours.transform(image)[None]), ours(pixels)) > 0.99

    pixels = (ours := load_model(name, image_size=native)).transform(image)[None]
    torch.testing.assert_close(ours(pixels), pooler_output(peer, pixels), atol=1e-4, rtol=0)
    succeed("export", name, tmp_path / "out", "--format", "transformers")
    assert "\nlicense: apache-2.0\n" in (tmp_path / "out" / "README.md").read_text()


def test_timms_dinov2_equals_that_of_transformers():
    ours = load_model("timm/vit_small_patch14_dinov2.lvd142m")
    torch.testing.assert_close(ours.state_dict(), load_model(DINOV2, image_size=518).state_dict())
