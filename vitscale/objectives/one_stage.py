"""The one-stage detector's training, by task-aligned assignment (Feng et al., arXiv 2108.07755).

Each object is learned by the few points near its centre that predict it best already, in class and
in box together. A point's score is taught to tell how well it does. All other scores are taught 0.
"""

from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from vitscale.config.built_in import OneStageSettings
from vitscale.data.sample import Batch
from vitscale.model import RandomKey
from vitscale.model.heads.box_ops import take
from vitscale.model.heads.one_stage import OneStageHead, PointPredictions
from vitscale.model.heads.pyramid import Grids
from vitscale.objectives.base import Scores
from vitscale.objectives.detection import CountedDetection, Objects, paired_giou

_REACH = 2  # On each level, the 5 x 5 points around an object's centre may learn it.
_IOU_POWER = 6  # A point's alignment with an object is its score times its IoU to this power.
_TINY = 1e-30


class Assignment(NamedTuple):
    """What each point learns. All are (batch, points), and 0 for a point with no object."""

    slots: Tensor  # These are their objects' slots.
    scores: Tensor  # An object's best point is taught the best IoU, and the others less.
    shares: Tensor  # These weigh the boxes' loss. An object's add up to 1.


class OneStage(CountedDetection):
    Settings = OneStageSettings
    recipe = "detect/small"

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        head, objects = cast(OneStageHead, self.model.head), Objects.of(batch)
        size, points = (images.shape[2], images.shape[3]), self.settings.points_per_object
        predicted = head.at_points(self.model.maps_for_head(images, key))
        assignment = assign(predicted, objects, points)
        of_classes, of_boxes = head.tuned(summed_losses)(*predicted[:2], objects, assignment)
        count = self.count_for(batch).nonzero
        # An object's scores add up to about half of its points.
        metrics = {
            "class_loss": of_classes / (count * points / 2),
            "box_loss": self.settings.giou_weight * of_boxes / count,
        }
        found = None if self.training else head.detections(predicted, size)
        return Scores(metrics["class_loss"] + metrics["box_loss"], found, metrics)


def summed_losses(
    logits: Tensor, boxes: Tensor, objects: Objects, assignment: Assignment
) -> tuple[Tensor, Tensor]:
    """Return each image's quality focal loss (Li et al., arXiv 2006.04388) and its GIoU loss."""
    logits, classes = logits.float(), torch.arange(logits.shape[2], device=logits.device)
    is_class = take(objects.classes, assignment.slots)[:, :, None] == classes
    wanted = assignment.scores[:, :, None] * is_class
    errors = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    of_classes = (errors * (logits.sigmoid() - wanted).square()).sum(dim=(1, 2))
    misfits = 1 - paired_giou(boxes, take(objects.boxes, assignment.slots))
    return of_classes, (assignment.shares * misfits).sum(dim=1)


@torch.no_grad()
def assign(predicted: PointPredictions, objects: Objects, most: int) -> Assignment:
    """Give each object its `most` best aligned points.

    A point that several objects want goes to the one that its box overlaps most.
    """
    logits, boxes, grids = predicted
    points, is_candidate = candidates(grids, objects)  # These are (batch, slots, candidates).
    near = take(boxes, points.flatten(1)).unflatten(1, points.shape[1:])
    ious = box_iou(near, objects.boxes[:, :, None])[..., 0]
    own_logits = take(
        logits.flatten(1), (points * logits.shape[2] + objects.classes[:, :, None]).flatten(1)
    )
    alignments = own_logits.view_as(ious).float().sigmoid() * ious**_IOU_POWER + _TINY
    alignments, best = (alignments * is_candidate).topk(most)
    points, ious, is_chosen = points.gather(2, best), ious.gather(2, best), alignments > 0

    def largest_at_points(values: Tensor) -> Tensor:
        """Give each point (batch, points) the largest value of the objects that have chosen it."""
        empty = values.new_zeros(logits.shape[:2])
        return empty.scatter_reduce_(1, points.flatten(1), (values * is_chosen).flatten(1), "amax")

    # The highest IoU wins a point. Among equal ones, the highest slot does.
    slots = torch.arange(points.shape[1], device=points.device)[:, None].expand_as(points)
    for claims in ious, slots:
        is_chosen &= claims == take(largest_at_points(claims), points.flatten(1)).view_as(points)
    alignments, ious = alignments * is_chosen, ious * is_chosen
    relative = alignments / alignments.amax(dim=2, keepdim=True).clamp(min=_TINY)
    scores = relative * ious.amax(dim=2, keepdim=True)
    shares = relative / relative.sum(dim=2, keepdim=True).clamp(min=1)
    return Assignment(*map(largest_at_points, (slots, scores, shares)))


def candidates(grids: Grids, objects: Objects) -> tuple[Tensor, Tensor]:
    """Return the points around each object's centre, and whether each may learn it.

    A point inside the box may. So may the nearest point of the finest level, so that even a tiny
    object has one.
    """
    steps = torch.arange(-_REACH, _REACH + 1, device=objects.boxes.device)
    lows, highs = objects.boxes[..., :2, None], objects.boxes[..., 2:, None]
    points, allowed = [], []
    for (rows, columns), stride, start in zip(*grids, grids.starts, strict=True):
        cells = ((lows + highs) / (2 * stride)).long() + steps  # (batch, slots, x or y, steps)
        centres = (cells + 0.5) * stride
        is_inside = (centres > lows) & (centres < highs) | (steps == 0) & (start == 0)
        (xs, ys), (by_x, by_y) = cells.unbind(dim=2), is_inside.unbind(dim=2)
        by_x, by_y = by_x & (xs >= 0) & (xs < columns), by_y & (ys >= 0) & (ys < rows)
        xs, ys = xs.clamp(0, columns - 1), ys.clamp(0, rows - 1)
        points.append((start + ys[..., None] * columns + xs[..., None, :]).flatten(2))
        allowed.append((by_y[..., None] & by_x[..., None, :]).flatten(2))
    return torch.cat(points, dim=2), torch.cat(allowed, dim=2) & objects.is_object[:, :, None]
