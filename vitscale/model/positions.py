"""Position embeddings: fixed ones, and learned ones on another grid."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.config.model import Size


def sincos_positions(grid: Size, width: int) -> Tensor:
    """(1, patches, width), as in big_vision: the column's sines and cosines, then the row's."""
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4)
    rows, columns = (place.reshape(-1, 1) * frequencies for place in np.indices(grid))
    table = np.hstack([np.sin(columns), np.cos(columns), np.sin(rows), np.cos(rows)])
    return torch.from_numpy(table).float()[None]


def resize_positions(table: Tensor, grid: Size, new_grid: Size) -> Tensor:
    """(1, patches, width) on `grid` -> on `new_grid`. Bicubic and antialiased, as in timm."""
    if grid == new_grid:
        return table
    planes = table.float().unflatten(1, grid).permute(0, 3, 1, 2)
    resized = F.interpolate(planes, new_grid, mode="bicubic", antialias=True)
    return resized.flatten(2).transpose(1, 2).to(table.dtype)
