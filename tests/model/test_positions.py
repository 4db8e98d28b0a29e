import itertools

import pytest
import torch

from tests.support.models import images, save_small_model, small_model
from vitscale import UserError, load_model
from vitscale.model.sdpa import kernel_in_use

KINDS = ["learned", "none", "2d", "relative", "sincos"]


@pytest.mark.parametrize("pool", ["token", "mean"])
@pytest.mark.parametrize("positions", KINDS)
def test_shuffling_the_patches_matters_unless_there_are_no_positions(positions, pool):
    model, pixels = small_model(positions=positions, pool=pool), images()
    patches = torch.nn.functional.unfold(pixels, 4, stride=4)[..., torch.randperm(25)]
    change = model(torch.nn.functional.fold(patches, 20, 4, stride=4)) - model(pixels)
    assert change.abs().max() < 1e-5 if positions == "none" else change.abs().max() > 1e-3


def test_2d_joins_a_columns_half_to_a_rows():
    model = small_model(positions="2d", image_size="8x20")
    expected = torch.cat([model.pos_x[0, 3], model.pos_y[0, 1]])
    assert torch.equal(model.positions_on((2, 5))[0, 8], expected)


def plain_relative_attention(attn, x, places):
    """Attend one query and one key at a time. A place is a row and a column, or None."""
    q, k, v = attn.qkv(x).view(len(x), 3, 2, 16).unbind(1)
    table = attn.rel_pos[:-1].view(3, 5, 16)
    logits = torch.zeros(2, len(x), len(x))
    for (i, a), (j, b) in itertools.product(enumerate(places), repeat=2):
        offset = table[a[0] - b[0] + 1, a[1] - b[1] + 2] if a and b else attn.rel_pos[-1]
        logits[:, i, j] = (q[i] * (k[j] + offset)).sum(1) / 4
    return logits.softmax(2), torch.einsum("hij,jhd->ihd", logits.softmax(2), v).flatten(1)


@pytest.mark.parametrize("pool", ["token", "mean"])
def test_relative_attention_equals_a_plain_one(pool):
    attn = small_model(positions="relative", image_size="8x12", pool=pool).blocks[0].attn
    places = [None] * (pool == "token") + list(itertools.product(range(2), range(3)))
    x = torch.randn(len(places), 32)
    weights, expected = plain_relative_attention(attn, x, places)
    actual = attn.attend(*attn.project(x[None], None))[0]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(attn.attend(*attn.project(x[None], 1))[0], expected[:1])
    torch.testing.assert_close(attn.weights(x[None], (2, 3))[0], weights)
    gradients = (torch.autograd.grad(y.square().sum(), attn.rel_pos) for y in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_the_flash_kernel_refuses_relative_positions():
    config, cpu = small_model(positions="relative").config, torch.device("cpu")
    assert kernel_in_use(config, cpu, "fp32") == "math"
    with pytest.raises(UserError, match="relative positions' bias"):
        kernel_in_use(config.model_copy(update={"attention": "flash"}), cpu, "fp32")


@pytest.mark.parametrize("positions", KINDS)
def test_each_kind_is_resized_alike_on_loading_and_for_feature_maps(positions, tmp_path):
    old, pixels = save_small_model(tmp_path, positions=positions), torch.randn(2, 3, 12, 28)
    tokens = load_model(tmp_path, image_size="12x28").forward_features(pixels)
    torch.testing.assert_close(old.feature_maps(pixels, norm=True)[0].flatten(2).mT, tokens[:, 1:])


@pytest.mark.parametrize("positions", ["2d", "sincos"])
def test_a_learned_table_can_start_as_another_kind(positions, tmp_path):
    old = save_small_model(tmp_path, positions=positions)
    new = load_model(tmp_path, positions="learned")
    torch.testing.assert_close(new(images()), old(images()))
    assert new.pos_embed.requires_grad
