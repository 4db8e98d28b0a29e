"""DETR's training (Carion et al., arXiv 2005.12872): each object is matched to one query.

Every decoder layer's prediction is matched and scored, and the loss is their sum.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_convert, generalized_box_iou

from vitscale.config.built_in import DetrSettings
from vitscale.data.sample import Batch
from vitscale.model import RandomKey
from vitscale.model.heads.detr import DetrHead, QueryPredictions, scaled
from vitscale.objectives.base import Scores
from vitscale.objectives.detection import CountedDetection, ObjectCount, Objects, paired_giou
from vitscale.objectives.matching import UNMATCHED, match
from vitscale.rng import upload


class Detr(CountedDetection):
    Settings = DetrSettings
    recipe = "detect/detr"

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        head, (height, width) = cast(DetrHead, self.model.head), images.shape[2:]
        objects, settings = Objects.of(batch), self.settings
        objects = objects._replace(boxes=scaled(objects.boxes, (1 / height, 1 / width)))
        predicted = head.of_queries(self.model.maps_for_head(images, key), key)
        weights = settings.l1_weight, settings.giou_weight, settings.no_object_weight
        with torch.no_grad():
            costs = head.tuned(matching_costs)(predicted, objects, *weights[:2])
        slots = upload(match(costs, objects.is_object), images.device)
        of_classes, of_boxes = head.tuned(set_losses)(
            predicted, objects, slots, self.count_for(batch), *weights
        )
        metrics = {"class_loss": of_classes[-1], "box_loss": of_boxes[-1]}
        found = None if self.training else head.detections(predicted, (height, width))
        return Scores((of_classes + of_boxes).sum(dim=0), found, metrics)


def matching_costs(
    predicted: QueryPredictions, objects: Objects, l1_weight: float, giou_weight: float
) -> Tensor:
    """Return the cost (layers, batch, queries, slots) of giving a query an object."""
    logits, boxes = predicted
    odds = logits.softmax(dim=3).gather(3, objects.classes[:, None].expand(*logits.shape[:3], -1))
    distances = (boxes[..., None, :] - _centred(objects.boxes)[:, None]).abs().sum(dim=4)
    overlaps = generalized_box_iou(_corners(boxes), objects.boxes)
    return l1_weight * distances - giou_weight * overlaps - odds


def set_losses(
    predicted: QueryPredictions,
    objects: Objects,
    slots: Tensor,  # (layers, batch, queries), from `match`
    count: ObjectCount,
    l1_weight: float,
    giou_weight: float,
    no_object_weight: float,
) -> tuple[Tensor, Tensor]:
    """Return the class losses and the box losses, both (layers, batch)."""
    (logits, boxes), is_matched = predicted, slots != UNMATCHED
    queries, no_object = logits.shape[2], logits.shape[3] - 1
    matched: Any = torch.arange(slots.shape[1], device=slots.device)[:, None], slots.clamp(min=0)
    classes, targets = objects.classes[matched].where(is_matched, no_object), objects.boxes[matched]

    errors = F.cross_entropy(logits.flatten(0, 2), classes.flatten(), reduction="none")
    of_classes = (errors.view_as(slots) * torch.where(is_matched, 1, no_object_weight)).sum(dim=2)
    found = count.exact.clamp(max=queries)
    distances = (boxes - _centred(targets)).abs().sum(dim=3)
    misfits = l1_weight * distances + giou_weight * (1 - paired_giou(_corners(boxes), targets))
    of_boxes = (misfits * is_matched).sum(dim=2)
    return of_classes / (found + no_object_weight * (queries - found)), of_boxes / count.nonzero


def _corners(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "cxcywh", "xyxy")


def _centred(boxes: Tensor) -> Tensor:
    return box_convert(boxes, "xyxy", "cxcywh")
