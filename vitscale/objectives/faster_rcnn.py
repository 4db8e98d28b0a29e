"""Faster R-CNN's training, with detectron2's thresholds and losses.

Each stage learns from a fixed number of samples for each image, and that number divides its loss.
So no image depends on another. An anchor's draw follows its number, and a proposal's that of its
anchor, so neither depends on the order in which rounding has ranked the others.
"""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from vitscale.config import Config
from vitscale.config.built_in import FasterRcnnSettings
from vitscale.data.sample import Batch
from vitscale.model import Network, RandomKey
from vitscale.model.heads.box_ops import deltas_between, take
from vitscale.model.heads.faster_rcnn import FasterRcnnHead, weighted
from vitscale.model.heads.proposals import ProposalNetwork, Proposals
from vitscale.model.heads.pyramid import Grids
from vitscale.model.network import stores_only_sums
from vitscale.objectives.base import Scores
from vitscale.objectives.detection import Detection, Objects, boxes_or_pixel

_ANCHOR_IOUS = 0.3, 0.7  # An anchor under the first is background, and from the second an object.
_PROPOSAL_IOU = 0.5
_MOST_BOX_LOSS = 2.0  # Both stages have about this much, if the samples are full of objects.
_ROUNDING = 1e-5  # Anchors whose IoUs differ by less than this fraction fit an object equally.
_MOST_PAIRS = 2**24  # Without compilation, this many IoUs are held at a time.
_LOSSES = "objectness_loss", "proposal_loss", "class_loss", "box_loss"


class Samples(NamedTuple):
    """The boxes that a stage learns from. All are (batch, samples, ...)."""

    indices: Tensor  # These say which candidates they are.
    boxes: Tensor
    slots: Tensor  # These are the objects that they overlap most.
    is_positive: Tensor
    is_sampled: Tensor  # It is False where an image has too few candidates.


class FasterRcnn(Detection):
    Settings = FasterRcnnSettings
    recipe = "detect/vitdet_b16"
    loss_noise = 0.5  # Other proposals survive the suppression, and more or fewer are objects.

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model, config)
        # A healthy loss rises at first, as better proposals give more boxes to learn from.
        self.untrained_loss = math.log(2) + math.log(config.model.classes + 1) + _MOST_BOX_LOSS

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        head, objects = cast(FasterRcnnHead, self.model.head), Objects.of(batch)
        settings, size, tuned = self.settings, (images.shape[2], images.shape[3]), head.tuned
        # Evaluation's draws are the same for every image, wherever it stands in a batch.
        draws = key.rand("sampled boxes", (len(images), 2), images.device) * self.training
        levels, grids = head.levels_of(self.model.maps_for_head(images, key))

        network = head.proposal_network
        anchors = tuned(sample_anchors)(
            network, grids, objects, draws[:, :1], settings.sampled_anchors
        )
        first = tuned(anchor_losses)(network, levels, grids, objects, anchors)
        proposals = head.propose(levels, grids, size)
        regions = tuned(sample_proposals)(
            proposals, objects, draws[:, 1:], settings.sampled_proposals
        )
        second = tuned(region_losses)(*head.refine(levels, grids, regions.boxes), objects, regions)

        losses = torch.cat([first / settings.sampled_anchors, second / settings.sampled_proposals])
        found = None if self.training else head.detections(levels, grids, proposals, size)
        return Scores(losses.sum(dim=0), found, dict(zip(_LOSSES, losses, strict=True)))


@stores_only_sums
def sample_anchors(
    network: ProposalNetwork, grids: Grids, objects: Objects, draws: Tensor, count: int
) -> Samples:
    anchors = network.anchors(grids, draws.device)
    ious, slots, is_best = match_anchors(anchors, objects)
    is_positive = is_best | (ious >= _ANCHOR_IOUS[1])
    is_negative = ~is_positive & (ious < _ANCHOR_IOUS[0])
    order = shuffled(torch.arange(len(anchors), device=draws.device), draws)
    indices, *kinds = sample(order, is_positive, is_negative, count, count // 2)
    return Samples(indices, anchors[indices], take(slots, indices), *kinds)


def match_anchors(anchors: Tensor, objects: Objects) -> tuple[Tensor, Tensor, Tensor]:
    """Return each anchor's highest IoU, that object's slot, and whether it is any object's best."""
    images, capacity = objects.is_object.shape
    at_a_time = max(1, _MOST_PAIRS // (images * len(anchors)))
    if torch.compiler.is_compiling():  # The compiled kernel never stores the IoUs.
        at_a_time = capacity
    highest = anchors.new_zeros(images, len(anchors))
    slots, is_best = torch.zeros_like(highest, dtype=torch.int64), highest > 0
    for first in range(0, capacity, at_a_time):
        boxes, _, is_object = (each[:, first : first + at_a_time] for each in objects)
        ious = box_iou(boxes, anchors) * is_object[:, :, None]
        values, indices = ious.max(dim=1)
        highest, slots = highest.maximum(values), slots.where(highest >= values, first + indices)
        best = ious.amax(dim=2, keepdim=True)
        is_best = is_best | (ious > best * (1 - _ROUNDING)).any(dim=1)
    return highest, slots, is_best


def sample_proposals(proposals: Proposals, objects: Objects, draws: Tensor, count: int) -> Samples:
    """Sample among the proposals and the objects' own boxes, so that there are always positives."""
    exists = torch.cat([proposals.scores > -math.inf, objects.is_object], dim=1)
    boxes = boxes_or_pixel(torch.cat([proposals.boxes, objects.boxes], dim=1), exists)
    ious, slots = (box_iou(objects.boxes, boxes) * objects.is_object[:, :, None]).max(dim=1)
    own_numbers = -1 - torch.arange(objects.boxes.shape[1], device=boxes.device)
    order = shuffled(torch.cat([proposals.anchors, own_numbers.expand(len(boxes), -1)], 1), draws)
    is_positive = ious >= _PROPOSAL_IOU
    indices, *kinds = sample(order, exists & is_positive, exists & ~is_positive, count, count // 4)
    return Samples(indices, take(boxes, indices), take(slots, indices), *kinds)


def shuffled(numbers: Tensor, draws: Tensor) -> Tensor:
    """Map numbers one to one to 31 random bits. Each image's draw (batch, 1) picks its map."""
    bits, x = 2**31 - 1, numbers + (draws * 2**31).long()
    for _ in range(3):
        x = (x & bits) * 0x45D9F3B & bits
        x = x ^ (x >> 16)
    return x.int()


def sample(
    order: Tensor, is_positive: Tensor, is_negative: Tensor, count: int, most_positive: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Take the positives that are highest in `order`, and fill up to `count` with negatives.

    Return their indices, whether each is positive, and whether it is a sample at all.
    """
    positives = order.where(is_positive, -1).topk(min(most_positive, order.shape[1]))
    negatives = order.where(is_negative, -1).topk(min(count, order.shape[1]))
    # The positives stay where they are, and the negatives start after the last of them.
    places = torch.arange(negatives.indices.shape[1], device=order.device)
    taken = (positives.values >= 0).sum(dim=1, keepdim=True)
    chosen = torch.where(places < taken, places, places - taken + positives.indices.shape[1])
    values, indices = (take(torch.cat(pair, dim=1), chosen) for pair in zip(positives, negatives))  # noqa: B905
    return indices, places < taken, values >= 0


def anchor_losses(
    network: ProposalNetwork, levels: list[Tensor], grids: Grids, objects: Objects, anchors: Samples
) -> Tensor:
    """Return the first stage's two sums (2, batch)."""
    outputs, wanted = network.at(levels, grids, anchors.indices), anchors.is_positive.float()
    errors = F.binary_cross_entropy_with_logits(outputs[..., 0], wanted, reduction="none")
    deltas = deltas_between(anchors.boxes, take(objects.boxes, anchors.slots))
    return _sums(errors, outputs[..., 1:] - deltas, anchors)


def region_losses(logits: Tensor, deltas: Tensor, objects: Objects, regions: Samples) -> Tensor:
    """Return the second stage's two sums (2, batch)."""
    classes, background = take(objects.classes, regions.slots), logits.shape[2] - 1
    wanted = classes.where(regions.is_positive, background)
    errors = F.cross_entropy(logits.flatten(0, 1), wanted.flatten(), reduction="none")
    is_class = classes[:, :, None] == torch.arange(background, device=classes.device)
    wanted_deltas = weighted(deltas_between(regions.boxes, take(objects.boxes, regions.slots)))
    own_deltas = (deltas * is_class[..., None]).sum(dim=2)
    return _sums(errors.view_as(wanted), own_deltas - wanted_deltas, regions)


def _sums(class_errors: Tensor, box_errors: Tensor, samples: Samples) -> Tensor:
    of_boxes = box_errors.abs().sum(dim=2) * samples.is_positive
    return torch.stack([class_errors * samples.is_sampled, of_boxes]).sum(dim=2)
