"""EoMT and its loss as one would write them in plain torch, on a ViT of timm's.

    network = Eomt(timm_vit, classes).compile_parts()
    one_hot, labels = targets(masks, classes)  # The paper's loader does this on the host.
    loss = network.loss(network(images), one_hot, labels)

`one_hot` and `labels` are lists with a tensor for each image, which must be moved to the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitscale.objectives import matching

CLASS_WEIGHT, MASK_WEIGHT, DICE_WEIGHT, NO_OBJECT_WEIGHT = 2, 5, 5, 0.1
# The null GPU refuses cuDNN's attention with a mask.
_TAKE_MASKS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

Prediction = tuple[Tensor, Tensor]  # The logits of the classes, and those of the masks.


class Head(nn.Module):
    def __init__(self, width: int, classes: int, queries: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(queries, width))
        self.classifier = nn.Linear(width, classes + 1)
        first, second, third = (nn.Linear(width, width) for _ in range(3))
        self.mask_mlp = nn.Sequential(first, nn.GELU(), second, nn.GELU(), third)
        self.upscale = nn.Sequential()
        for _ in range(2):
            self.upscale.append(nn.ConvTranspose2d(width, width, 2, stride=2)).append(nn.GELU())
            self.upscale.append(nn.Conv2d(width, width, 3, padding=1, groups=width, bias=False))
            self.upscale.append(LayerNorm2d(width))

    def forward(self, x: Tensor, grid: tuple[int, int]) -> Prediction:
        queries, patches = x[:, : len(self.queries)], x[:, -grid[0] * grid[1] :]
        maps = self.upscale(patches.mT.unflatten(2, grid))
        masks = torch.einsum("bqc,bchw->bqhw", self.mask_mlp(queries), maps)
        return self.classifier(queries), masks


class Eomt(nn.Module):
    """All of the queries' blocks are masked, as in the first part of a run."""

    def __init__(
        self, vit: Any, classes: int, queries: int = 100, blocks: int = 4, points: int = 112**2
    ) -> None:
        super().__init__()
        self.vit, self.head = vit, Head(vit.embed_dim, classes, queries)
        self.blocks, self.points = blocks, points
        self.costs, self.mask_loss = _costs, _mask_loss
        self.class_weights = nn.Buffer(F.pad(torch.ones(classes), (0, 1), value=NO_OBJECT_WEIGHT))

    def compile_parts(self) -> Self:
        """Compile the blocks, the head, the costs and the masks' loss."""
        for module in *self.vit.blocks, self.head:
            module.compile(dynamic=False)
        self.costs, self.mask_loss = torch.compile(_costs), torch.compile(_mask_loss)
        return self

    def forward(self, images: Tensor) -> list[Prediction]:
        vit, grid, predictions = self.vit, self.vit.patch_embed.grid_size, []
        x = vit._pos_embed(vit.patch_embed(images))
        for block in vit.blocks[: -self.blocks]:
            x = block(x)
        x = torch.cat([self.head.queries.expand(len(x), -1, -1), x], dim=1)
        for block in vit.blocks[-self.blocks :]:
            predictions.append(self.head(vit.norm(x), grid))
            inside = (
                F.interpolate(predictions[-1][1].detach(), grid, mode="bilinear").flatten(2) > 0
            )
            allowed = inside.new_ones(len(x), 1, x.shape[1], x.shape[1])
            allowed[:, 0, : inside.shape[1], -inside.shape[2] :] = inside
            with sdpa_kernel(_TAKE_MASKS):
                x = block(x, attn_mask=allowed)
        return [*predictions, self.head(vit.norm(x), grid)]

    def loss(
        self, predictions: list[Prediction], one_hot: list[Tensor], labels: list[Tensor]
    ) -> Tensor:
        all_masks, all_labels = torch.cat(one_hot), torch.cat(labels)
        total = all_masks.new_zeros((), dtype=torch.float32)
        for classes, masks in predictions:
            images, queries = self._match(classes, masks, one_hot, labels)
            wanted = all_labels.new_full(classes.shape[:2], classes.shape[2] - 1)
            wanted[images, queries] = all_labels
            total = total + CLASS_WEIGHT * F.cross_entropy(classes.mT, wanted, self.class_weights)
            total = total + self.mask_loss(masks[images, queries], all_masks, self.points)
        return total

    @torch.no_grad()
    def _match(
        self, classes: Tensor, masks: Tensor, one_hot: list[Tensor], labels: list[Tensor]
    ) -> Tensor:
        """Return the image and the query of each target."""
        pairs = []
        for image, parts in enumerate(zip(classes, masks, one_hot, labels, strict=True)):
            costs = np.nan_to_num(self.costs(*parts, self.points).float().cpu().numpy())
            pairs += [(image, query) for query in linear_sum_assignment(costs.T)[1]]
        return torch.tensor(pairs, device=masks.device).T


def targets(masks: Tensor, classes: int) -> tuple[list[Tensor], list[Tensor]]:
    """Return each image's boolean masks (n, height, width) and their classes (n,)."""
    labels = [mask[mask < classes].unique().long() for mask in masks]
    return [mask == own[:, None, None] for mask, own in zip(masks, labels, strict=True)], labels


@contextmanager
def matching_as_if(classes_in_a_crop: int) -> Iterator[None]:
    """Have vitscale match this many classes in each crop. The null GPU's costs are not real."""
    solve = matching.solve

    def solve_others(costs: np.ndarray) -> np.ndarray:
        is_target = np.arange(costs.shape[-1]) < classes_in_a_crop
        return solve(np.broadcast_to(np.where(is_target, 0, np.inf), costs.shape))

    with patch.object(matching, "solve", solve_others):
        yield


def _sample(planes: Tensor, points: Tensor) -> Tensor:
    """Read planes (n, height, width) at points (n, count, 2)."""
    grid = 2 * points[:, None] - 1
    return F.grid_sample(planes[:, None].float(), grid, align_corners=False)[:, 0, 0]


def _costs(classes: Tensor, masks: Tensor, one_hot: Tensor, labels: Tensor, count: int) -> Tensor:
    points = torch.rand(1, count, 2, device=masks.device)
    x, y = (_sample(planes, points.expand(len(planes), -1, -1)) for planes in (masks, one_hot))
    bce = (F.softplus(-x) @ y.T + F.softplus(x) @ (1 - y).T) / count
    dice = 1 - (2 * x.sigmoid() @ y.T + 1) / (x.sigmoid().sum(1)[:, None] + y.sum(1) + 1)
    return MASK_WEIGHT * bce + DICE_WEIGHT * dice - CLASS_WEIGHT * classes.softmax(1)[:, labels]


def _mask_loss(masks: Tensor, one_hot: Tensor, count: int) -> Tensor:
    with torch.no_grad():
        candidates = torch.rand(len(masks), 3 * count, 2, device=masks.device)
        chosen = _sample(masks, candidates).abs().topk(3 * count // 4, largest=False).indices
        anywhere = torch.rand(len(masks), count - chosen.shape[1], 2, device=masks.device)
        points = torch.cat([candidates.take_along_dim(chosen[..., None], 1), anywhere], dim=1)
        y = _sample(one_hot, points)
    x = _sample(masks, points)
    dice = 1 - (2 * (x.sigmoid() * y).sum(1) + 1) / (x.sigmoid().sum(1) + y.sum(1) + 1)
    return MASK_WEIGHT * F.binary_cross_entropy_with_logits(x, y) + DICE_WEIGHT * dice.mean()
