"""Tiny detectors, and random objects for them."""

import torch

from vitscale.config import load_config
from vitscale.data.sample import Batch
from vitscale.objectives import create_objective
from vitscale.objectives.detection import Objects

BACKBONE = {"model.image_size": 32, "model.patch_size": 4, "model.depth": 2, "model.width": 16}
BACKBONE |= {"model.heads": 2, "data.workers": 0, "log.every": 1, "train.batch_size": 6}
BACKBONE |= {"optim.lr": 1e-3, "optim.head_lr_scale": 1, "optim.layer_decay": 1, "train.warmup": 1}
_RCNN = {"model.head_width": 8, "model.proposals": 20}
_RCNN |= {"objective.sampled_anchors": 16, "objective.sampled_proposals": 12}
_WINDOWS = {"model.block_attention": "window,global", "model.window": 3}
_DETR = {"model.head_width": 32, "model.queries": 6}
DETECTORS = {
    "small": {"model.head_width": 8},
    "detr": _DETR | {"model.encoder_layers": 1, "model.decoder_layers": 2},
    "vit_frcnn": _RCNN,
    "vitdet_b16": _RCNN | _WINDOWS,
}


def detector_config(name, flags=None):
    return load_config([f"detect/{name}"], BACKBONE | DETECTORS[name] | (flags or {}), demo=False)


def detector(name, flags=None):
    """Return the objective around a new model with three classes."""
    torch.manual_seed(0)
    return create_objective(detector_config(name, {"model.num_classes": 3} | (flags or {})))


def random_boxes(*shape, size=(32, 32)):
    """Return boxes of all sizes inside an image."""
    ends = torch.rand(*shape, 2, 2).sort(dim=-2).values * (torch.tensor(size[::-1]) - 1)
    return torch.cat([ends[..., 0, :], ends[..., 1, :] + 1], dim=-1)


def random_batch(counts, size=(32, 32), capacity=None):
    """Return a batch whose images have these numbers of objects."""
    images, capacity = len(counts), capacity or max(1, *counts)
    is_object = torch.arange(capacity) < torch.tensor(counts)[:, None]
    boxes = random_boxes(images, capacity, size=size) * is_object[..., None]
    field = {"boxes": boxes, "classes": torch.randint(3, is_object.shape) * is_object}
    views, labels = [torch.randn(images, 3, *size)], torch.zeros(images)
    return Batch(views, labels, images, {"boxes": field | {"is_object": is_object}})


def random_objects(counts, size=(32, 32)):
    return Objects.of(random_batch(counts, size))
