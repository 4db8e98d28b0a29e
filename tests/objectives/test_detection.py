"""What holds for every detector."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.support.detectors import DETECTORS, detector, random_batch
from vitscale.config import load_config
from vitscale.engine.self_check import SelfCheck
from vitscale.model import RandomKey, network
from vitscale.model.tuning import Tuning, tune
from vitscale.objectives import create_objective

BACKBONES = {
    "resnet": {"model.name": "R50x1", "model.resnet_stages": "1,1", "model.resnet_width": 0.5},
    "dinov3": {"model.name": "Ti/14", "model.depth": 1, "model.positions": "rope"}
    | {"model.registers": 2},
}


@pytest.mark.parametrize("name", DETECTORS)
def test_images_without_objects_give_every_weight_of_the_head_a_finite_gradient(name):
    objective = detector(name)
    objective(random_batch([0, 0]), RandomKey(0, 0, 0)).losses.mean().backward()
    assert all(each.grad.isfinite().all() for each in objective.model.head.parameters())


@pytest.mark.parametrize("name", DETECTORS)
def test_in_evaluation_an_image_depends_on_neither_its_batch_nor_the_capacity(name):
    objective, batch = detector(name).eval(), random_batch([2, 0, 3], (20, 28), capacity=5)
    together = objective(batch, RandomKey(0, 0, 0))
    alone = random_batch([3], (20, 28))
    alone.images[:] = batch.images[2]
    for key, value in alone.fields["boxes"].items():
        value[:] = batch.fields["boxes"][key][2, :3]
    found = objective(alone, RandomKey(1, 2, 3))
    torch.testing.assert_close(found.losses[0], together.losses[2])
    torch.testing.assert_close(found.outputs.scores[0], together.outputs.scores[2])
    torch.testing.assert_close(found.outputs, objective.model(alone.images))


@pytest.mark.parametrize("name", DETECTORS)
def test_weights_that_are_not_finite_dont_look_like_an_empty_image(name):
    objective = detector(name)
    objective.model.patch_embed.proj.bias.data[:] = math.nan
    batch = random_batch([2, 1])
    assert objective(batch, RandomKey(0, 0, 0)).losses.isnan().all()
    assert objective.model.eval()(batch.images).scores.isnan().any(dim=1).all()


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("head", ["one_stage", "detr", "vit_frcnn", "vitdet"])
def test_each_head_takes_any_backbone_and_an_odd_grid(head, backbone):
    objective_name = "faster_rcnn" if "vit" in head else head
    flags = {"model.head": head, "objective.name": objective_name, "model.head_width": 32}
    flags |= {"model.num_classes": 3, "model.image_size": "42x70"} | BACKBONES[backbone]
    objective, batch = (
        create_objective(load_config([], flags, demo=False)),
        random_batch([2], (42, 70)),
    )
    assert objective(batch, RandomKey(0, 0, 0)).losses.isfinite().all()
    boxes, scores, classes = objective.model.eval()(batch.images)
    assert (boxes.shape, scores.shape, classes.shape) == ((1, 100, 4), (1, 100), (1, 100))
    assert scores.max() > 0


def self_check_of(objective):
    world = SimpleNamespace(device=torch.device("cpu"), on_all=lambda function: [function()])
    tune(objective, tuning := Tuning(compiled=True))
    return SelfCheck(objective, [], tuning, world)


@pytest.mark.parametrize(("name", "stays_compiled"), [("small", False), ("vitdet_b16", True)])
def test_only_sampled_proposals_let_a_compiled_loss_differ_from_the_plain(name, stays_compiled):
    check = self_check_of(objective := detector(name))
    assert check.run(lambda: None, lambda _: torch.ones(2) + 0.2 * objective.model.head.compiled)
    assert check.tuning.compiled == stays_compiled


@pytest.mark.parametrize("factor", [1, 2, math.nan])
@pytest.mark.parametrize("name", DETECTORS)
def test_the_self_check_finds_a_compiled_head_whose_gradient_alone_is_wrong(
    name, factor, monkeypatch
):
    def spoil(tensor):
        if tensor.requires_grad:
            tensor.register_hook(lambda gradient: factor * gradient)
        return tensor

    def compiled(function, _any_batch_size, is_unit):
        spoilt = lambda *inputs: tree_map_only(torch.Tensor, spoil, function(*inputs))  # noqa: E731
        return function if is_unit else spoilt

    monkeypatch.setattr(network, "_compiled", compiled)
    check, batch = self_check_of(objective := detector(name)), random_batch([2, 0])
    objective.model.blocks.requires_grad_(False)
    assert check.run(lambda: batch, lambda batch: objective(batch, RandomKey(0, 0, 0)).losses)
    found = [(each.what, "the head is off by" in each.why) for each in check.fallbacks]
    assert found == [("compilation", True)] * (factor != 1)
