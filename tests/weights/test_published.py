"""Published weights, by name, against the libraries that they were published for."""

import json

import pytest
import timm
import torch
from PIL import Image
from timm.models.vision_transformer import checkpoint_filter_fn
from transformers import AutoImageProcessor, ViTForImageClassification, ViTModel

from tests.support.commands import refusal, succeed
from tests.support.models import images
from vitscale import load_model

pytestmark = pytest.mark.xdist_group("hub")  # so that each is downloaded once

IN1K, IN21K = "google/vit-base-patch16-224", "google/vit-base-patch16-224-in21k"


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def test_googles_b16_gives_transformers_logits_and_prediction(photograph):
    theirs = ViTForImageClassification.from_pretrained(IN1K)
    processor = AutoImageProcessor.from_pretrained(IN1K, backend="pil")
    pixels = processor(Image.open(photograph), return_tensors="pt").pixel_values
    logits = theirs(pixels).logits
    torch.testing.assert_close(load_model(IN1K)(pixels), logits, atol=1e-4, rtol=0)

    top = json.loads(succeed("predict", IN1K, photograph, "--json"))["top"]
    probabilities, classes = (each.tolist() for each in logits[0].softmax(0).topk(5))
    assert [guess["index"] for guess in top] == classes
    assert [guess["probability"] for guess in top] == pytest.approx(probabilities, abs=1e-4)
    assert [guess["label"] for guess in top] == [theirs.config.id2label[n] for n in classes]
    assert "cat" in top[0]["label"]


def test_at_384_it_equals_timm_with_resampled_positions():
    norm = lambda width, **_: torch.nn.LayerNorm(width, eps=1e-12)  # noqa: E731
    theirs = timm.create_model("vit_base_patch16_384", norm_layer=norm).eval()
    theirs.load_state_dict(checkpoint_filter_fn(load_model(IN1K).state_dict(), theirs))
    ours = load_model(IN1K, image_size=384)
    torch.testing.assert_close(ours(images(1, 384)), theirs(images(1, 384)), atol=1e-4, rtol=0)


def test_the_21k_model_loads_with_its_pre_logits_layer(photograph):
    ours, theirs = load_model(IN21K), ViTModel.from_pretrained(IN21K)
    assert (ours.config.pre_logits, ours.config.num_classes) == (True, 0)
    expected = theirs(images(1, 224)).pooler_output
    torch.testing.assert_close(ours(images(1, 224)), expected, atol=1e-4, rtol=0)
    assert "has no head" in refusal("predict", IN21K, photograph)


def test_another_architecture_is_refused_by_name(photograph):
    assert "architecture resnet18" in refusal("predict", "timm/resnet18.a1_in1k", photograph)
