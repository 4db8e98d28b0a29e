"""The per-pixel heads and their loss, against plain torch."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import vitscale
from benchmarks.cases import plain_heads
from vitscale.config import load_config
from vitscale.model.bilinear import _Resize
from vitscale.objectives import create_objective
from vitscale.objectives.pixel_loss import summed_cross_entropy

SIZES = st.tuples(st.integers(1, 9), st.integers(1, 9))
LARGER = st.tuples(st.integers(1, 40), st.integers(1, 40))
KEY = vitscale.RandomKey(0, 0, 0)


def gradient_of(output, leaf, seed=0):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(seed))
    return torch.autograd.grad(output, leaf, weights)[0]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(SIZES, LARGER, st.booleans())
def test_resizing_and_its_gradient_are_torchs(old, new, align_corners):
    torch.manual_seed(0)
    maps = torch.randn(2, *old, 3, requires_grad=True)
    ours = _Resize.apply(maps, new, align_corners)
    planes = maps.permute(0, 3, 1, 2)
    theirs = F.interpolate(planes, new, mode="bilinear", align_corners=align_corners)
    theirs = theirs.permute(0, 2, 3, 1)
    torch.testing.assert_close(ours, theirs)
    expected = gradient_of(theirs, maps)
    torch.testing.assert_close(gradient_of(ours, maps), expected, atol=1e-4, rtol=1e-4)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(SIZES, LARGER, st.integers(2, 6), st.sampled_from([1, 3, 11]), st.sampled_from([1, 60]))
def test_the_loss_and_its_gradient_are_torchs(grid, size, classes, batch, scale):
    torch.manual_seed(0)
    logits = (scale * torch.randn(batch, *grid, classes)).requires_grad_()
    masks = torch.randint(classes + 1, (batch, *size), dtype=torch.uint8)
    masks[1:2] = classes
    resized = F.interpolate(logits.permute(0, 3, 1, 2), size, mode="bilinear")
    by_pixel = F.cross_entropy(resized, masks.long(), ignore_index=classes, reduction="none")
    ours, theirs = summed_cross_entropy(logits, masks), by_pixel.sum(dim=(1, 2))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
    expected = gradient_of(theirs, logits)
    torch.testing.assert_close(gradient_of(ours, logits), expected, atol=1e-3, rtol=1e-3)


def test_the_loss_keeps_no_logits_at_full_size():
    saved, masks = [], torch.zeros(2, 64, 64, dtype=torch.uint8)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        summed_cross_entropy(torch.randn(2, 4, 4, 150, requires_grad=True), masks)
    assert max(saved) == masks.numel()


def objective_of(head, **model):
    flags = {"name": "Ti/16", "depth": 24, "width": 8, "heads": 2, "image_size": 32}
    flags |= {"head": head, "num_classes": 5, "recompute": "none"} | model
    flags |= {} if head == "segment_linear" else {"head_width": 6}
    flags = {f"model.{name}": value for name, value in flags.items() if value is not None}
    config = load_config([], flags | {"objective.name": "segment", "train.batch_size": 3}, False)
    torch.manual_seed(0)
    return create_objective(config)


def batch_of(masks):
    images = torch.randn(len(masks), 3, *masks.shape[1:])
    return vitscale.Batch([images], torch.zeros(len(masks)), len(masks), {"mask": masks})


def scored(objective, batch):
    (prepared,) = objective([(batch, KEY)], vitscale.Ranks())
    return objective(replace(batch, prepared=prepared), KEY).losses


@pytest.mark.parametrize("head", plain_heads.HEADS)
def test_a_head_gives_plain_torchs_logits_loss_and_gradients(head):
    objective, (create, blocks) = objective_of(head), plain_heads.HEADS[head]
    model, plain = objective.model, create(8, 5, 6)
    for parameter in model.head.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    plain_heads.copy_weights(model.head, plain)
    batch = batch_of(torch.randint(6, (3, 32, 48), dtype=torch.uint8))
    logits = plain(model.feature_maps(batch.images, blocks, norm=head == "segment_linear"))
    expected = plain_heads.loss(logits, batch.fields["mask"], ignore_index=5)
    loss = scored(objective, batch).mean()
    torch.testing.assert_close(loss, expected)

    first = model.patch_embed.proj.weight
    ours = torch.autograd.grad(loss, [first, *model.head.parameters()])
    theirs = torch.autograd.grad(expected, [first, *plain.parameters()])
    for found, wanted in zip(ours, theirs, strict=True):
        torch.testing.assert_close(found.view_as(wanted), wanted, atol=1e-4, rtol=1e-3)
    whole = F.interpolate(logits[0], (32, 48), mode="bilinear")
    torch.testing.assert_close(model.eval()(batch.images), whole, atol=1e-4, rtol=1e-4)


RESNET = {"name": "R26x1", "resnet_width": 0.5, "depth": None, "width": None, "heads": None}
BACKBONES = [
    {"depth": 1, "patch_size": 14, "image_size": 28},
    {"depth": 3, "patch_size": 2},
    RESNET,
]


@pytest.mark.parametrize("backbone", BACKBONES, ids=["patch 14", "patch 2", "ResNet"])
@pytest.mark.parametrize("head", plain_heads.HEADS)
def test_a_head_starts_at_even_odds_on_any_backbone(head, backbone):
    objective = objective_of(head, **backbone)
    batch = batch_of(torch.randint(5, (3, 28, 56), dtype=torch.uint8))
    assert scored(objective, batch).mean().item() == pytest.approx(objective.untrained_loss, 0.1)
    assert objective.model(batch.images).shape == (3, 5, 28, 56)
    assert not list(objective.buffers())


def test_the_auxiliary_heads_lie_as_deep_as_the_papers_and_can_be_left_out():
    assert objective_of("setr_naive", depth=12).model.head.blocks == (-1, 4, 7, 9)
    assert objective_of("setr_mla", depth=12).model.head.blocks == [11, 8, 5, 2]
    for head in "setr_pup", "setr_mla":
        objective = objective_of(head, depth=4, aux_heads=False)
        assert objective.untrained_loss == math.log(5)
        assert not [name for name in objective.state_dict() if "auxiliary" in name]


def test_a_batch_with_no_labelled_pixel_has_a_loss_and_gradients_of_zero():
    objective = objective_of("setr_pup", depth=2)
    losses = scored(objective, batch_of(torch.full((3, 32, 32), 5, dtype=torch.uint8)))
    gradients = torch.autograd.grad(losses.mean(), list(objective.model.head.parameters()))
    assert not losses.any()
    assert not any(gradient.any() for gradient in gradients)
