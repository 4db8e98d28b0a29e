"""Dropout's masks follow each sample's position, and are as random as torch's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import images, small_model
from tests.support.peers import timm_twin
from vitscale import UserError
from vitscale.model.dropout import Dropout, Noise, draw_noise
from vitscale.rng import RandomKey, lending

KEY = RandomKey(0, 3, 0)


def kept(rate, key=KEY, shape=(16, 50, 256)):
    ones = torch.ones(shape)
    tokens, (channels,) = draw_noise(key, ones, [shape[-1]])
    return Dropout(rate)(ones, Noise(tokens, channels))


def test_dropout_follows_the_positions_and_every_dense_layer_but_qkv():
    model, masks = small_model(dropout=0.5, pool="mean", depth=1), []
    twin = timm_twin(model)
    for layer in (module for module in model.modules() if isinstance(module, Dropout)):
        layer.register_forward_hook(
            lambda layer, given, out: masks.append(layer.forward(torch.ones_like(out), given[1]))
        )
    found, block = model(images(), KEY), twin.blocks[0]
    timm_layers = twin.pos_drop, block.attn.proj_drop, block.mlp.drop1, block.mlp.drop2
    for layer, mask in zip(timm_layers, masks, strict=True):
        layer.register_forward_hook(lambda _, given, __, mask=mask: given[0] * mask)
    torch.testing.assert_close(found, twin(images()))


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_the_masks_have_the_statistics_of_independent_draws(rate):
    assert kept(rate).mean().item() == pytest.approx(1, abs=0.03)
    mask = (kept(rate) > 0).flatten(0, 1).double()  # (tokens, channels)
    for dimension, size in enumerate(mask.shape):
        binomial = rate * (1 - rate) / size
        assert mask.mean(dimension).var().item() == pytest.approx(binomial, rel=0.25)
    for rows in mask, mask.T:
        correlations = rows.corrcoef().triu(1)
        pairs = len(rows) * (len(rows) - 1) / 2
        assert (correlations.square().sum() / pairs).item() == pytest.approx(
            1 / rows.shape[1], rel=0.1
        )
    later = (kept(rate, KEY._replace(step=4)) > 0).flatten().double()
    assert torch.stack([mask.flatten(), later]).corrcoef()[0, 1].abs() < 0.01


@given(st.integers(1, 5), st.sampled_from(["forward", "feature_maps"]), st.booleans())
def test_no_split_of_the_batch_changes_a_draw(split, method, gives_the_key):
    model = small_model(dropout=0.3, drop_path=0.4)

    def outputs(first, last):
        key = KEY._replace(first=first)
        with lending(key, last - first), torch.no_grad():
            found = getattr(model, method)(images()[first:last], key=key if gives_the_key else None)
        return found if method == "forward" else found[0]

    torch.testing.assert_close(torch.cat([outputs(0, split), outputs(split, 6)]), outputs(0, 6))


def test_each_call_without_a_key_draws_anew_and_needs_one_image_of_each_sample():
    model = small_model(dropout=0.3)
    with lending(KEY, 6):
        assert not model(images()).equal(model(images()))
        with pytest.raises(UserError, match="12 images of 6 samples"):
            model(images(12))
