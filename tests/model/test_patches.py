import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import PatchDropout

from tests.support.models import images, logits_and_gradients, small_model
from tests.support.peers import drop_patches, timm_twin
from vitscale.config import ModelConfig
from vitscale.model import RandomKey
from vitscale.model.patches import choose_visible


@given(st.integers(0, 2**32), st.integers(0, 10**7), st.integers(0, 30), st.integers(1, 20))
def test_a_micro_batch_sees_its_slice_of_the_global_choice(seed, step, first, count):
    whole = choose_visible(RandomKey(seed, step, 0), 50, 25, 9)
    part = choose_visible(RandomKey(seed, step, first), count, 25, 9)
    assert (part == whole[first : first + count]).all()
    assert (np.diff(part) > 0).all()


def test_every_patch_is_as_likely_to_stay():
    chosen = [choose_visible(RandomKey(0, step, 0), 40, 16, 4) for step in range(100)]
    assert np.bincount(np.ravel(chosen)) / 4000 == pytest.approx([0.25] * 16, abs=0.025)


@pytest.mark.parametrize("rate", [0.1, 0.25, 0.5, 0.75, 0.999])
def test_as_many_stay_as_in_timm(rate):
    expected = PatchDropout(rate)(torch.zeros(1, 197, 1)).shape[1]
    assert ModelConfig(patch_dropout=rate).training_tokens == expected


@pytest.mark.parametrize("pool", ["token", "mean"])
def test_embedding_only_the_visible_patches_equals_picking_them_afterwards(pool):
    model, key = small_model(patch_dropout=0.6, pool=pool), RandomKey(3, 7, 5)
    twin = timm_twin(model)
    drop_patches(twin, model.config, key, 6)
    torch.testing.assert_close(
        logits_and_gradients(model, images(), key), logits_and_gradients(twin, images())
    )


def test_evaluation_sees_every_patch():
    model = small_model(patch_dropout=0.6)
    assert model.forward_features(images()).shape == (6, 11, 32)
    torch.testing.assert_close(model.eval()(images()), timm_twin(model)(images()))
