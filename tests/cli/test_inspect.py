import itertools
import json
import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

from tests.support.commands import refusal, succeed
from tests.support.models import images, save_small_model, small_model
from tests.support.peers import timm_twin
from vitscale.evaluation.inspection import filter_components, follow_attention


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def timms_attention(model, pixels):
    twin, maps = timm_twin(model), []
    for block in twin.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda _, __, weights: maps.append(weights))
    twin(pixels)
    return maps


def test_attention_its_distance_and_its_rollout_equal_plain_ones():
    model, pixels = small_model(qk_norm=True), images(1)
    maps = timms_attention(model, pixels)
    torch.testing.assert_close(list(model.attention_maps(pixels)), maps)

    distances, rollout = follow_attention(model, pixels)
    places, head = list(itertools.product(range(0, 20, 4), repeat=2)), maps[1][0, 1, 1:, 1:]
    by_query = [
        np.average([math.dist(a, b) for b in places], weights=row)
        for a, row in zip(places, head, strict=True)
    ]
    assert distances[0, 1, 1].item() == pytest.approx(np.mean(by_query), rel=1e-5)
    first, second, third = (0.5 * each[0].mean(0) + 0.5 * torch.eye(26) for each in maps)
    torch.testing.assert_close(rollout[0], (third @ second @ first)[0, 1:].view(5, 5))


def test_the_components_are_scikit_learns():
    model = small_model()
    expected = PCA(5).fit(model.patch_embed.proj.weight.flatten(1).numpy()).components_
    cosines = (filter_components(model, 5).flatten(1).numpy() * expected).sum(1)
    np.testing.assert_allclose(abs(cosines), 1, atol=1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        {"positions": "relative", "image_size": "12x20", "pool": "mean"},
        {"positions": "none", "resnet_stages": 1, "num_classes": 0},
    ],
    ids=str,
)
def test_each_figure_that_a_model_has_is_drawn(fields, photograph, tmp_path):
    save_small_model(tmp_path / "model", None, **fields)
    succeed("inspect", tmp_path, photograph, photograph.parent, "--output", tmp_path / "out")
    expected = {"filters", "attention_distance", "rollout"}
    expected |= {"positions"} if fields["positions"] != "none" else set()
    assert {path.stem for path in (tmp_path / "out").glob("*.png")} == expected
    numbers = json.loads((tmp_path / "out" / "inspection.json").read_text())
    assert (np.shape(numbers["attention_distance"]), len(numbers["rollout"])) == ((3, 2), 2)
    assert "Can't decode" in refusal("inspect", tmp_path, __file__, "--output", tmp_path / "new")
