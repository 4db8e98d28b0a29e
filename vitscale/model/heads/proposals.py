"""Faster R-CNN's first stage (Ren et al., arXiv 1506.01497), which proposes regions from anchors.

Anchors are numbered by point, and within a point by size and then by aspect ratio.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config.model import Size
from vitscale.model.heads.box_ops import clipped, has_area, moved, suppress, take
from vitscale.model.heads.layers import Conv3x3, new_classifier
from vitscale.model.heads.pyramid import Grids

_RATIOS = 3  # Their heights over their widths are 0.5, 1 and 2.
_NMS_IOU = 0.7


class Proposals(NamedTuple):
    boxes: Tensor  # (batch, n, 4)
    scores: Tensor  # (batch, n): the logits, or -inf for a slot that is empty
    anchors: Tensor  # (batch, n): the anchor that each has come from
    levels: Tensor  # (batch, n): that anchor's level

    def best(self, count: int) -> "Proposals":
        """Suppress duplicates within each level, and keep `count` slots."""
        kept, is_kept = suppress(self.boxes, self.scores, self.levels, _NMS_IOU, count)
        boxes, scores, anchors, levels = (take(each, kept) for each in self)
        return Proposals(boxes, scores.where(is_kept, -math.inf), anchors, levels)


class ProposalNetwork(nn.Module):
    """Gives each anchor five numbers: the logit of being an object, and the deltas to its box."""

    def __init__(self, width: int, convs: int, least_side: float, sizes: int) -> None:
        """A point's anchors have `least_side` strides, and each further size twice as many."""
        super().__init__()
        self.least_side, self.per_point = least_side, sizes * _RATIOS
        self.convs: Any = nn.ModuleList(
            new_classifier(Conv3x3(width, width, bias=True)) for _ in range(convs)
        )
        self.output = new_classifier(nn.Linear(width, 5 * self.per_point))

    def anchors(self, grids: Grids, device: torch.device) -> Tensor:
        """Return all anchors (anchors, 4)."""
        kinds = torch.arange(self.per_point, device=device)
        growth, stretch = (kinds // _RATIOS).float(), (kinds % _RATIOS - 1) / 2
        deltas = F.pad(math.log(2) * torch.stack([growth - stretch, growth + stretch], 1), (2, 0))
        return moved(grids.squares(self.least_side, device)[:, None], deltas).flatten(0, 1)

    def everywhere(self, level: Tensor) -> Tensor:
        """Return the outputs (batch, anchors, 5) of all of one level's anchors."""
        for conv in self.convs:
            level = F.relu(conv(level))
        return self.output(level).reshape(level.shape[0], -1, 5)

    def candidates(self, levels: list[Tensor], grids: Grids, size: Size, most: int) -> Proposals:
        """Return the boxes of each level's `most` likeliest anchors."""
        parts = []
        for number, (level, start) in enumerate(zip(levels, grids.starts, strict=True)):
            outputs = self.everywhere(level)
            best = outputs[..., 0].topk(min(most, outputs.shape[1])).indices
            anchors = start * self.per_point + best
            parts.append((take(outputs, best).float(), anchors, torch.full_like(best, number)))
        outputs, anchors, numbers = (torch.cat(each, dim=1) for each in zip(*parts, strict=True))
        boxes = clipped(moved(self.anchors(grids, anchors.device)[anchors], outputs[..., 1:]), size)
        return Proposals(boxes, outputs[..., 0].where(has_area(boxes), -math.inf), anchors, numbers)

    def at(self, levels: list[Tensor], grids: Grids, anchors: Tensor) -> Tensor:
        """Return the outputs (batch, n, 5) of some anchors, from only the pixels around them.

        The loss needs a few hundred of up to 260,000. So `everywhere` needs no backward pass.
        """
        points, reach = anchors // self.per_point, len(self.convs)
        # Find the first point, the rows and the columns of each anchor's level.
        start, rows, columns = (torch.zeros_like(points) for _ in range(3))
        for first, shape in zip(grids.starts, grids.shapes, strict=True):
            pairs = zip((first, *shape), (start, rows, columns), strict=True)
            start, rows, columns = (torch.where(points >= first, new, old) for new, old in pairs)
        points, start, rows, columns = (x[..., None, None] for x in (points, start, rows, columns))
        offsets = torch.arange(-reach, reach + 1, device=points.device)
        ys = (points - start) // columns + offsets[:, None]
        xs = (points - start) % columns + offsets
        is_inside = (ys >= 0) & (ys < rows) & (xs >= 0) & (xs < columns)

        # Cut a small square around each anchor, and run the convolutions on those alone. The
        # squares overlap, so their gradients are added up in fp32.
        pixels = torch.cat([level.flatten(1, 2) for level in levels], dim=1).float()
        around = take(pixels, (start + ys * columns + xs).where(is_inside, points).flatten(1))
        is_inside = is_inside.flatten(0, 1)[:, None]
        x = around.view(-1, *is_inside.shape[2:], pixels.shape[2]).permute(0, 3, 1, 2)
        x = x.to(levels[0].dtype)
        for conv in self.convs:  # Each takes off the outer pixels. Outside a level, all are zero.
            x = F.relu(F.conv2d(x * is_inside, conv.weight, conv.bias))
            is_inside = is_inside[:, :, 1:-1, 1:-1]
        outputs = self.output(x.flatten(1)).float().view(-1, self.per_point, 5)
        return take(outputs, anchors.reshape(-1, 1) % self.per_point).view(*anchors.shape, 5)
