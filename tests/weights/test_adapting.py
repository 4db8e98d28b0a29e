"""Tests loading weights at another size, with another pooling or with another head."""

import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import resample_abs_pos_embed

from tests.support.models import images, save_small_model
from vitscale import UserError, load_model


@pytest.fixture(scope="module")
def oblong(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oblong")
    return folder, save_small_model(folder, image_size="12x20", depth=1)


@given(rows=st.integers(1, 9), columns=st.integers(1, 9))
def test_positions_are_resized_as_in_timm(rows, columns, oblong):
    folder, old = oblong
    expected = resample_abs_pos_embed(old.pos_embed, [rows, columns], [3, 5])
    new = load_model(folder, image_size=(4 * rows, 4 * columns))
    torch.testing.assert_close(new.pos_embed, expected)


def test_all_that_is_dropped_resized_or_new_is_listed(tmp_path, caplog):
    old = save_small_model(tmp_path, pre_logits=True)
    fields = {"num_classes": 3, "pre_logits": False, "pool": "mean", "fc_norm": True}
    with caplog.at_level(logging.INFO, "vitscale"):
        new = load_model(tmp_path, image_size=24, class_token=False, **fields)
    expected = {("resized", "pos_embed"), ("dropped", "cls_token")}
    layers = ("moved", "norm"), ("dropped", "pre_logits.fc"), ("dropped", "head"), ("new", "head")
    for change, layer in layers:
        expected |= {(change, f"{layer}.weight"), (change, f"{layer}.bias")}
    assert {tuple(line.replace(":", "").split()[:2]) for line in caplog.messages[1:]} == expected
    assert torch.equal(new.fc_norm.weight, old.norm.weight)
    assert torch.equal(new(images(2, 24)), torch.zeros(2, 3))
    assert new.card.class_names is None


def test_mean_pooling_keeps_the_token_that_the_blocks_were_trained_with(tmp_path):
    old = save_small_model(tmp_path)
    expected = old.head(old.forward_features(images())[:, 1:].mean(1))
    torch.testing.assert_close(load_model(tmp_path, pool="mean")(images()), expected)


@pytest.mark.parametrize("fields", [{"heads": 4}, {"depth": 2}, {"gelu": "tanh"}], ids=str)
def test_a_setting_that_contradicts_the_weights_is_refused(fields, tmp_path):
    save_small_model(tmp_path)
    with pytest.raises(UserError, match=f"model.{next(iter(fields))} is .* comes with the weights"):
        load_model(tmp_path, **fields)
