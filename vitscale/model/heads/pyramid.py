"""ViTDet's simple feature pyramid (Li et al., arXiv 2203.16527), and where its points lie.

All levels are made from one map, and nothing flows between them.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.config.model import Size
from vitscale.model.heads.layers import Conv3x3, pixel_shuffle

NORM_EPS = 1e-6


class Doubling(nn.Module):
    """A 2x2 transposed convolution with stride 2, which is a Linear from one pixel to four."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.expand = nn.Linear(inputs, 4 * outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = pixel_shuffle(self.expand(x))
        return x + self.bias.to(x.dtype)


class Halving(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x.permute(0, 3, 1, 2), 2, ceil_mode=True).permute(0, 2, 3, 1)


class Level(nn.Module):
    """Resizes a map by 4, 2, 1 or 0.5, and applies a 1x1 and a 3x3 convolution with norms."""

    def __init__(self, channels: int, width: int, scale: float) -> None:
        super().__init__()
        self.resize = nn.Sequential(Halving()) if scale < 1 else nn.Sequential()
        doublings = max(0, int(math.log2(scale)))
        for number in range(doublings):
            if number:
                self.resize.extend([nn.LayerNorm(channels, NORM_EPS), nn.GELU()])
            fewer = max(1, channels // 2)
            self.resize.append(Doubling(channels, fewer))
            channels = fewer
        self.lateral = nn.Linear(channels, width, bias=False)
        self.lateral_norm = nn.LayerNorm(width, NORM_EPS)
        self.conv = Conv3x3(width, width, bias=False)
        self.norm = nn.LayerNorm(width, NORM_EPS)

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(self.lateral_norm(self.lateral(self.resize(x))))
        return self.norm(x).to(x.dtype)  # Under autocast, the norm gives fp32.


class Grids(NamedTuple):
    """The levels' shapes, from the finest on. Points are numbered level by level, row by row."""

    shapes: tuple[Size, ...]
    strides: tuple[float, ...]  # These are the input's pixels between two points.

    @classmethod
    def of(cls, levels: Sequence[Tensor], finest_stride: float) -> "Grids":
        shapes = tuple((level.shape[1], level.shape[2]) for level in levels)
        return cls(shapes, tuple(finest_stride * 2**number for number in range(len(levels))))

    @property
    def sizes(self) -> list[int]:
        return [rows * columns for rows, columns in self.shapes]

    @property
    def starts(self) -> list[int]:
        return list(accumulate(self.sizes[:-1], initial=0))

    def squares(self, side: float, device: torch.device) -> Tensor:
        """Return a box (points, 4) around each point, whose side is this many strides."""
        boxes = []
        for shape, stride in zip(self.shapes, self.strides, strict=True):
            ys, xs = (torch.arange(n, device=device, dtype=torch.float32) + 0.5 for n in shape)
            centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), dim=2).flatten(0, 1)
            boxes.append(stride * torch.cat([centres - side / 2, centres + side / 2], dim=1))
        return torch.cat(boxes)


def stride_of(config: ModelConfig) -> int:
    """Return the input's pixels between two points of the backbone's last map."""
    return config.resnet_stride if config.is_resnet else config.patch_size
