"""Operations on batches of boxes, whose results' shapes never depend on their values.

A box is x0, y0, x1, y1 in float32 pixels.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torchvision.ops import batched_nms

from vitscale.config.model import Size
from vitscale.model.heads.detection import Detections

_MOST_GROWTH = math.log(1000 / 16)  # This is detectron2's limit on the log of a change in size.
_CANDIDATES_PER_DETECTION = 30


def moved(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Apply R-CNN's deltas: the centre's shift over the size, and the log of the growth."""
    sizes = boxes[..., 2:] - boxes[..., :2]
    centres = boxes[..., :2] + sizes * (0.5 + deltas[..., :2])
    halves = sizes / 2 * deltas[..., 2:].clamp(max=_MOST_GROWTH).exp()
    return torch.cat([centres - halves, centres + halves], dim=-1)


def deltas_between(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return the deltas that move `boxes` to `targets`. Both must have an area."""
    sizes, wanted = (each[..., 2:] - each[..., :2] for each in (boxes, targets))
    shifts = targets[..., :2] + wanted / 2 - (boxes[..., :2] + sizes / 2)
    return torch.cat([shifts / sizes, (wanted / sizes).log()], dim=-1)


def clipped(boxes: Tensor, size: Size) -> Tensor:
    """Cut boxes to an image of this height and width."""
    sides = size[1], size[0], size[1], size[0]
    return torch.stack([boxes[..., n].clamp(0, side) for n, side in enumerate(sides)], dim=-1)


def has_area(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Take each image's own rows: (batch, n, ...) at (batch, k) gives (batch, k, ...)."""
    rest = values.shape[2:]
    return values.gather(1, indices[(..., *[None] * len(rest))].expand(-1, -1, *rest))


def suppress(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou: float, most: int
) -> tuple[Tensor, Tensor]:
    """Run non-maximum suppression within each image's groups. It waits for the device.

    Return the indices (batch, most) of the best boxes that are left, and a mask that is False
    where too few are left to fill a slot. A box with the score -inf is never kept.
    """
    has_values = not (isinstance(boxes, FakeTensor) or torch.compiler.is_exporting())
    indices = (nms_indices if has_values else _traced_nms_indices)(boxes, scores, groups, iou, most)
    is_kept, indices = indices >= 0, indices.clamp(min=0)
    return indices, is_kept & (scores.gather(1, indices) > -math.inf)


def nms_indices(boxes: Tensor, scores: Tensor, groups: Tensor, iou: float, most: int) -> Tensor:
    """Return the indices (batch, most) of the boxes that are left, best first, and then -1."""
    kept = (batched_nms(*image, iou)[:most] for image in zip(boxes, scores, groups))  # noqa: B905
    return torch.stack([F.pad(each, (0, most - len(each)), value=-1) for each in kept])


# The planner and an export trace shapes without values, so to them it is one operator.
_traced_nms_indices = torch.library.custom_op("vitscale::nms_indices", nms_indices, mutates_args=())
_traced_nms_indices.register_fake(
    lambda boxes, scores, groups, iou, most: groups.new_empty(groups.shape[0], most)
)


def best_detections(
    boxes: Tensor, scores: Tensor, size: Size, least: float, iou: float, most: int
) -> Detections:
    """Choose detections by the scores (batch, n, classes), and suppress duplicates in each class.

    `boxes` are (batch, n, 1, 4), or (batch, n, classes, 4) if each class has its own.
    """
    classes, candidates = scores.shape[2], _CANDIDATES_PER_DETECTION * most
    scores, pairs = scores.flatten(1).topk(min(candidates, scores.shape[1] * classes))
    boxes = take(boxes.flatten(1, 2), pairs if boxes.shape[2] == classes else pairs // classes)
    boxes, labels = clipped(boxes, size), pairs % classes
    ranked = scores.where((scores > least) & has_area(boxes), -math.inf)
    best, is_kept = suppress(boxes, ranked, labels, iou, most)
    # Multiplying keeps a NaN, so that a diverged model isn't taken for one that finds nothing.
    return Detections(take(boxes, best), take(scores, best) * is_kept, take(labels, best))
