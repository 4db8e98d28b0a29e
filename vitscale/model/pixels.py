"""Pixels as tokens, as in iGPT: each pixel stands for the nearest colour of a palette.

A palette is (colours, 3), with each channel from -1 to 1, like the images that such a model takes.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig

_ROUNDS = 25  # of k-means


class PixelEmbedding(nn.Module):
    """A learned vector for each colour, and with a start token, one more for that."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.start = config.palette if config.start_token else None
        self.weight = nn.Parameter(torch.empty(config.pixel_vocabulary, config.width))
        nn.init.normal_(self.weight, std=0.02)

    def forward(self, colours: Tensor) -> Tensor:
        """Embed colours (batch, pixels). A start token goes first, and the last pixel is unused."""
        if self.start is not None:
            colours = F.pad(colours[:, :-1], (1, 0), value=self.start)
        return F.embedding(colours, self.weight)


def nearest_colours(images: Tensor, palette: Tensor) -> Tensor:
    """Map images (batch, 3, height, width) to colour numbers (batch, pixels), row by row.

    Pixels are rounded to 8 bits, and compared in fp64, so that a run's precision changes no token.
    """
    levels = (127.5 * (images.permute(0, 2, 3, 1).reshape(-1, 3).double() + 1)).round()
    pixels = images.shape[2] * images.shape[3]
    return _nearest(levels / 127.5 - 1, palette.double()).view(-1, pixels)


def _nearest(pixels: Tensor, palette: Tensor) -> Tensor:
    return torch.addmm(palette.square().sum(dim=1), pixels, palette.T, alpha=-2).argmin(dim=1)


def even_palette(count: int) -> Tensor:
    """Return colours that are spread over a regular grid. 512 are 3 bits of each channel."""
    side = math.ceil(count ** (1 / 3) - 1e-9)
    numbers = torch.arange(count) * (side**3 - 1) // (count - 1)
    cells = torch.stack([numbers // side**2, numbers // side % side, numbers % side], dim=1)
    return _rounded((2 * cells + 1) / side - 1)


def fit_palette(pixels: Tensor, count: int) -> Tensor:
    """Fit `count` different colours to uint8 pixels (n, 3) by k-means. No run's seed enters."""
    levels, weights = pixels.unique(dim=0, return_counts=True)
    points, weights = levels.double() / 127.5 - 1, weights.double()
    centres = points
    if len(points) > count:
        centres = _spread_out(points, weights, count)
        for _ in range(_ROUNDS):
            owners = torch.cat([_nearest(part, centres) for part in points.split(4096)])
            totals = owners.bincount(weights, count)[:, None]
            sums = torch.stack([owners.bincount(weights * axis, count) for axis in points.T], dim=1)
            centres = (sums / totals).where(totals > 0, centres)
    # Images with few colours, such as grey ones, leave room. The grid's colours fill it.
    candidates = torch.cat([_rounded(centres), even_palette(count)]).tolist()
    return torch.tensor(list(dict.fromkeys(map(tuple, candidates)))[:count])


def _spread_out(points: Tensor, weights: Tensor, count: int) -> Tensor:
    """Draw the first centres as k-means++ does: each by its squared distance from the others."""
    generator = torch.Generator().manual_seed(0)
    chosen, distances = [], torch.full_like(weights, 12.0)  # No two colours are further apart.
    for draw in torch.rand(count, generator=generator, dtype=torch.float64):
        odds = (weights * distances).cumsum(dim=0)
        chosen.append(points[torch.searchsorted(odds, draw * odds[-1], right=True)])
        distances = distances.minimum((points - chosen[-1]).square().sum(dim=1))
    return torch.stack(chosen)


def _rounded(colours: Tensor) -> Tensor:
    """Round to bf16, by a quarter of a level at most, so that a run in bf16 holds them exactly."""
    return colours.bfloat16().float()
