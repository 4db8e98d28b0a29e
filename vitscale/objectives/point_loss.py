"""Mask2Former's losses between predicted and labelled masks, BCE and Dice, at sampled points.

The points are the crossings of a few random rows and columns, one in each of equal strips of the
image. So they take few draws, and their gradient returns to the logits' grid through two matmuls,
with no atomic adds. Labels are read from the mask of class numbers, and never made one-hot.
Points count by how much of them lies on labelled pixels.
"""

import math
from collections.abc import Callable
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.model.network import Tune
from vitscale.rng import RandomKey, upload

_OVERSAMPLING = 3  # The least certain points are chosen among this many times the points.
_PAIRS_FOR_EACH_IMAGE = 16  # A call scores this many matched pairs, times the micro-batch's size.


class Points(NamedTuple):
    """The crossings of some rows and columns."""

    lines: Tensor  # (..., 2, n): the rows' and the columns' positions, from 0 to 1
    is_always_used: Tensor  # (..., 2, n): where two such lines cross, the loss takes the point


def draw_lines(key: RandomKey, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return positions (batch, ..., n) between 0 and 1, one in each of n equal strips."""
    return (torch.arange(shape[-1], device=device) + key.rand(name, shape, device)) / shape[-1]


class PointLoss(NamedTuple):
    """Compares masks at `across` x `across` points.

    The matching spreads them evenly. The loss spreads a quarter evenly, and takes the rest where a
    query is least certain.
    """

    classes: int  # Pixels with this value are ignored.
    across: int
    bce_weight: float
    dice_weight: float

    def draw_for_matching(self, key: RandomKey, images: int, device: torch.device) -> Tensor:
        return draw_lines(key, "matching points", (images, 2, self.across), device)

    def draw_for_loss(
        self, key: RandomKey, images: int, layers: int, device: torch.device
    ) -> Points:
        """Return the candidates (layers, batch, 2, n). All masks of an image share them."""
        count, even = round(self.across * math.sqrt(_OVERSAMPLING)), self.across // 2
        lines = draw_lines(key, "loss points", (images, layers, 2, count), device)
        offsets = (key.rand("even points", (images, layers, 2, 1), device) * count).long()
        is_even = (torch.arange(count, device=device) * even + offsets) % count < even
        return Points(*(each.transpose(0, 1).contiguous() for each in (lines, is_even)))

    def labels_at(self, masks: Tensor, targets: Tensor, lines: Tensor) -> tuple[Tensor, Tensor]:
        """Return the labels (batch, slots, points) of the classes `targets` (batch, slots).

        Also return each point's weight (batch, 1, points).
        """
        images = torch.arange(len(masks), device=masks.device)[:, None]
        labels, weights = self._read_labels(masks, images, targets, lines[:, None])
        return labels.flatten(2), weights.flatten(2)

    def costs(self, logits: Tensor, lines: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        """Return the loss (batch, queries, slots) of each query's logits for each target."""
        images, queries = (torch.arange(n, device=logits.device) for n in logits.shape[:2])
        rows = images[:, None] * len(queries) + queries
        x = _read(logits.flatten(0, 1), rows, lines[:, None], Tensor.float).flatten(2)
        odds = x.sigmoid()
        return self._loss(
            cross_entropy=(F.softplus(x) * weights).sum(dim=2, keepdim=True) - x @ labels.mT,
            points=weights.sum(dim=2, keepdim=True),
            overlap=odds @ labels.mT,
            areas=(odds * weights).sum(dim=2, keepdim=True) + labels.sum(dim=2)[:, None],
        )

    def of_matched(
        self,
        logits: Tensor,  # (layers, batch, queries, rows, columns)
        is_matched: np.ndarray,  # (layers, batch, queries)
        targets: Tensor,  # (layers, batch, queries): each query's class
        masks: Tensor,  # (batch, height, width)
        points: Points,
        tune: Tune,
    ) -> Tensor:
        """Return each query's loss (layers, batch, queries). An unmatched one's is 0."""
        return _Matched.apply(logits, self, is_matched, targets, masks, points, tune)

    def losses_and_gradients(
        self, pairs: Tensor, logits: Tensor, targets: Tensor, masks: Tensor, points: Points
    ) -> tuple[Tensor, Tensor]:
        """Score the queries whose flat indices are `pairs`, and differentiate each one's loss."""
        _, images, queries, rows, columns = logits.shape
        of_image = pairs // queries
        lines, is_even = (each.flatten(0, 1)[of_image] for each in points)
        x = _read(logits.flatten(0, 2), pairs, lines, Tensor.float)
        labels, weights = self._read_labels(
            masks, of_image % images, targets.flatten()[pairs], lines
        )

        # A threshold takes all of any tied points, where an order among them would be arbitrary.
        certainty = x.abs().where(weights > 0, torch.inf)
        count = self.across**2 - (self.across // 2) ** 2
        least = certainty.flatten(1).topk(count, largest=False, sorted=False).values
        uses = (certainty <= least.amax(dim=1)[:, None, None]).float()
        uses = uses + (is_even[:, 0, :, None] & is_even[:, 1, None, :])
        labels, weights, odds = labels * uses, weights * uses, x.sigmoid()

        terms = (
            F.softplus(x) * weights - x * labels,
            weights,
            odds * labels,
            odds * weights + labels,
        )
        cross_entropy, total, overlap, areas = (t.sum(dim=(1, 2), keepdim=True) for t in terms)
        of_bce = (odds * weights - labels) / total.clamp(min=1)
        of_dice = (weights * (2 * overlap + 1) / (areas + 1) - 2 * labels) / (areas + 1)
        at_points = self.bce_weight * of_bce + self.dice_weight * of_dice * odds * (1 - odds)
        gradients = _shares(lines[:, 0], rows).mT @ at_points @ _shares(lines[:, 1], columns)
        losses = self._loss(cross_entropy, total, overlap, areas)
        return losses.flatten(), gradients.to(logits.dtype)

    def _loss(
        self, cross_entropy: Tensor, points: Tensor, overlap: Tensor, areas: Tensor
    ) -> Tensor:
        """Combine sums over the points into the mean BCE plus the Dice loss."""
        dice = 1 - (2 * overlap + 1) / (areas + 1)
        return self.bce_weight * cross_entropy / points.clamp(min=1) + self.dice_weight * dice

    def _read_labels(
        self, masks: Tensor, images: Tensor, targets: Tensor, lines: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return how much of each point lies on its target class, and how much isn't ignored."""
        labels = _read(masks, images, lines, lambda pixels: pixels == targets[..., None, None])
        ignored = _read(masks, images, lines, lambda pixels: pixels == self.classes)
        labelled = _read(masks, images, lines, lambda pixels: pixels < self.classes)
        return labels, labelled / (labelled + ignored)  # At the edges, the two add up to under 1.


class _Matched(torch.autograd.Function):
    """Scores the matched pairs in parts of one size, and keeps only their gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        loss: PointLoss,
        is_matched: np.ndarray,
        targets: Tensor,
        masks: Tensor,
        points: Points,
        tune: Tune,
    ) -> Tensor:
        logits, score = logits.detach(), tune(PointLoss.losses_and_gradients)
        losses = logits.new_zeros(is_matched.shape, dtype=torch.float32)
        gradients = torch.zeros_like(logits)
        pairs, size = np.flatnonzero(is_matched), _PAIRS_FOR_EACH_IMAGE * len(masks)
        for start in range(0, len(pairs), size):
            part = pairs[start : start + size]
            is_compiled = score is not PointLoss.losses_and_gradients
            indices = upload(np.resize(part, size) if is_compiled else part, logits.device)
            results = score(loss, indices, logits, targets, masks, points)
            for whole, found in zip((losses, gradients), results, strict=True):
                whole.flatten(0, 2).index_copy_(0, indices[: len(part)], found[: len(part)])
        ctx.save_for_backward(gradients)
        return losses

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        (gradients,) = ctx.saved_tensors
        scaled = torch.mul(gradients, weights[..., None, None], out=torch.empty_like(gradients))
        return scaled, *[None] * 6


def _read(
    planes: Tensor, which: Tensor, lines: Tensor, value: Callable[[Tensor], Tensor]
) -> Tensor:
    """Interpolate `value(planes[which])` where `lines` (..., 2, n) cross, giving (..., n, n).

    As in grid_sample, there are zeros beyond the edges.
    """
    rows = _neighbours(lines[..., 0, :, None], planes.shape[1])
    columns = _neighbours(lines[..., 1, None, :], planes.shape[2])
    first, *rest = (
        value(planes[which[..., None, None], y, x]) * (y_share * x_share)
        for (y, y_share), (x, x_share) in product(rows, columns)
    )
    return sum(rest, first)


def _neighbours(lines: Tensor, length: int) -> list[tuple[Tensor, Tensor]]:
    """Return the pixel on each side of the lines, with its share in the interpolation."""
    positions = lines * length - 0.5
    before, beyond = positions.floor().long(), positions - positions.floor()
    return [
        (pixels.clamp(0, length - 1), share * ((pixels >= 0) & (pixels < length)))
        for pixels, share in ((before, 1 - beyond), (before + 1, beyond))
    ]


def _shares(lines: Tensor, length: int) -> Tensor:
    """Return `_neighbours` as a matrix (..., n, length)."""
    distances = lines[..., None] * length - 0.5 - torch.arange(length, device=lines.device)
    return (1 - distances.abs()).clamp(min=0)
