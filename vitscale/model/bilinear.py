"""Bilinear resizing of maps (batch, rows, columns, channels), with a gradient that only gathers.

torch's own gradient scatters with atomic adds. The compiler can't fuse those, and they add in no
fixed order.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.config.model import Size


def resize(maps: Tensor, size: Size, align_corners: bool = False) -> Tensor:
    """Compute what F.interpolate does in its bilinear mode, with the channels last."""
    if maps.shape[1:3] == size:
        return maps
    if torch.compiler.is_compiling() and maps.requires_grad:
        return _Resize.apply(maps, size, align_corners)
    planes = maps.permute(0, 3, 1, 2)
    planes = F.interpolate(planes, size, mode="bilinear", align_corners=align_corners)
    return planes.permute(0, 2, 3, 1)


def positions_of(indices: Tensor, old: int, new: int, align_corners: bool = False) -> Tensor:
    """Return where these pixels of an axis of `new` pixels lie on one of `old` pixels."""
    if align_corners:
        return (indices * ((old - 1) / max(new - 1, 1))).clamp(0, old - 1)
    return ((indices + 0.5) * (old / new) - 0.5).clamp(0, old - 1)


def sample(maps: Tensor, dim: int, positions: Tensor) -> Tensor:
    """Interpolate along `dim` at `positions`, which may have any shape. The result is fp32."""
    below = positions.long()
    above = (below + 1).clamp(max=maps.shape[dim] - 1)
    first, second = (take(maps, dim, indices).float() for indices in (below, above))
    return first + (second - first) * _along(positions - below, dim, maps)


def stretch(maps: Tensor, dim: int, new: int, align_corners: bool = False) -> Tensor:
    """Resize one axis to `new` pixels."""
    indices = torch.arange(new, device=maps.device)
    return sample(maps, dim, positions_of(indices, maps.shape[dim], new, align_corners))


def stretch_gradient(gradient: Tensor, dim: int, old: int, align_corners: bool = False) -> Tensor:
    """Return the gradient of `stretch`'s input, which had `old` pixels along `dim`."""
    indices, weights = readers(old, gradient.shape[dim], gradient.device, align_corners)
    return (take(gradient, dim, indices) * _along(weights, dim, gradient)).sum(dim + 1)


def readers(
    old: int, new: int, device: torch.device, align_corners: bool = False
) -> tuple[Tensor, Tensor]:
    """For each old pixel, return the new pixels that read it and their weights. Both are (old, n).

    Where fewer than n read it, the rest have a weight of 0.
    """
    pixels = torch.arange(old, device=device)[:, None]
    if align_corners:
        first = (pixels - 1) * (new - 1) // max(old - 1, 1)
        count = math.ceil(2 * (new - 1) / max(old - 1, 1))
    else:
        first, count = ((2 * pixels - 1) * new - old) // (2 * old), math.ceil(2 * new / old)
    indices = first + 1 + torch.arange(count, device=device) if new > 1 else 0 * pixels
    weights = (1 - (positions_of(indices, old, new, align_corners) - pixels).abs()).clamp(min=0)
    return indices.clamp(0, new - 1), weights * ((indices >= 0) & (indices < new))


def take(maps: Tensor, dim: int, indices: Tensor) -> Tensor:
    """Index one axis. The shape of `indices` takes its place."""
    if torch.compiler.is_compiling():  # A view would keep it from being fused into a sum.
        return maps[(slice(None),) * dim + (indices,)]
    return maps.index_select(dim, indices.flatten()).unflatten(dim, indices.shape)


def _along(values: Tensor, dim: int, maps: Tensor) -> Tensor:
    """Add trailing axes, so that `values` broadcast along `dim` of `maps`."""
    return values.view(*values.shape, *[1] * (maps.ndim - 1 - dim))


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, size: Size, align_corners: bool) -> Tensor:
        ctx.old_size, ctx.align_corners = maps.shape[1:3], align_corners
        wide = stretch(maps, 2, size[1], align_corners)
        return stretch(wide, 1, size[0], align_corners).to(maps.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        wide = stretch_gradient(gradient, 1, ctx.old_size[0], ctx.align_corners)
        narrow = stretch_gradient(wide, 2, ctx.old_size[1], ctx.align_corners)
        return narrow.to(gradient.dtype), None, None
