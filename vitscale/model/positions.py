"""Position embeddings: fixed ones, rotary ones, relative ones, and learned ones on another grid."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.config.model import ModelConfig, Size
from vitscale.rng import ROPE_STREAM, RandomKey, uniform, upload


def sincos_positions(grid: Size, width: int, endpoint: bool = True) -> Tensor:
    """Return fixed positions (1, patches, width): the column's sines and cosines, then the row's.

    big_vision's frequencies end at 1 / 10,000. MAE's stop one step short of that `endpoint`.
    """
    return torch.from_numpy(_sincos(grid, width, endpoint).copy())


def sincos_on(grid: Size, width: int, device: torch.device, endpoint: bool = True) -> Tensor:
    """Return `sincos_positions` on a device, without computing them again or waiting for a copy."""
    return upload(_sincos(grid, width, endpoint), device)


@lru_cache(maxsize=8)
def _sincos(grid: Size, width: int, endpoint: bool) -> np.ndarray:
    frequencies = 10_000.0 ** -np.linspace(0, 1, width // 4, endpoint=endpoint)
    rows, columns = (index.reshape(-1, 1) * frequencies for index in np.indices(grid))
    table = np.hstack([np.sin(columns), np.cos(columns), np.sin(rows), np.cos(rows)])
    return table.astype(np.float32)[None]


def rope_table(config: ModelConfig, key: RandomKey | None, device: torch.device) -> Tensor:
    """Return the cosines and then the sines of DINOv3's angles (tokens, head width), rows first.

    The prefix tokens' angles are 0. With a `key`, the whole step's coordinates are rescaled.
    """
    scale = config.rope_rescale ** (2 * uniform(ROPE_STREAM, key, 0, (1,)) - 1) if key else 1
    count = config.width // config.heads // 4
    frequencies = 2 * np.pi * scale * config.rope_base ** -(np.arange(count) / count)
    rows, columns = (np.outer((2 * np.arange(n) + 1) / n - 1, frequencies) for n in config.grid)
    table = np.zeros((config.tokens, 2, 2, count), np.float32)
    table[:, 0] = 1
    patches = table[config.prefix_tokens :].reshape(*config.grid, 2, 2, count)
    for part, function in enumerate((np.cos, np.sin)):
        patches[:, :, part, 0], patches[:, :, part, 1] = function(rows)[:, None], function(columns)
    return upload(table.reshape(config.tokens, -1), device)


def with_unrotated_rows(rope: Tensor, count: int) -> Tensor:
    """Extend a table (tokens, head width) for `count` tokens in front, whose angles are 0."""
    cos, sin = rope.chunk(2, dim=1)
    return torch.cat([F.pad(cos, (0, 0, count, 0), value=1), F.pad(sin, (0, 0, count, 0))], dim=1)


def rotate(x: Tensor, rope: Tensor) -> Tensor:
    """Apply RoPE in fp32 to (batch, heads, tokens, head width).

    `rope` is one table, or one for each sample. A channel pairs with the one half a head away.
    """
    cos, sin = rope[..., : x.shape[2], None, :].unsqueeze(-4).chunk(2, dim=-1)
    # With no slices of x to join, the compiler makes one kernel of it in each direction.
    halves = x.view(*x.shape[:3], 2, x.shape[3] // 2)
    turned = halves * cos + halves.flip(-2) * torch.cat([-sin, sin], dim=-2)
    return turned.flatten(-2).to(x.dtype)


def join_axes(rows: Tensor, columns: Tensor) -> Tensor:
    """Join tables (1, rows or columns, width / 2) into (1, patches, width), the column's first."""
    halves = torch.broadcast_tensors(columns[:, None], rows[:, :, None])
    return torch.cat(halves, dim=-1).flatten(1, 2)


def resize_positions(table: Tensor, grid: Size, new_grid: Size, antialias: bool = True) -> Tensor:
    """Resize a table (1, patches, width) to `new_grid`, bicubically as timm does."""
    if grid == new_grid:
        return table
    if (table.requires_grad and torch.is_grad_enabled()) or torch.jit.is_tracing():
        # Use matmuls: on a GPU, interpolate's backward pass is slow and not deterministic, and the
        # TorchScript exporter has no antialiasing.
        rows, columns = (
            _resize_matrix(*sides, antialias, table.device)
            for sides in zip(grid, new_grid, strict=True)
        )
        with torch.autocast(table.device.type, enabled=False):
            narrower = columns @ table.float().view(*grid, -1)
            return (rows @ narrower.flatten(1)).view(1, -1, table.shape[2]).to(table.dtype)
    planes = table.float().unflatten(1, grid).permute(0, 3, 1, 2)
    resized = F.interpolate(planes, new_grid, mode="bicubic", antialias=antialias)
    return resized.flatten(2).transpose(1, 2).to(table.dtype)


def _resize_matrix(length: int, new_length: int, antialias: bool, device: torch.device) -> Tensor:
    """Return the matrix (new_length, length) that resizes one axis."""
    identity = torch.eye(length, dtype=torch.float32, device=device)[None, None]
    resized = F.interpolate(identity, (length, new_length), mode="bicubic", antialias=antialias)
    return resized[0, 0].T


def resize_axis(table: Tensor, length: int) -> Tensor:
    return resize_positions(table, (1, table.shape[1]), (1, length))


def offset_grid(grid: Size) -> Size:
    """Return the size of the grid of offsets between two patches. Offset 0 is at its centre."""
    return 2 * grid[0] - 1, 2 * grid[1] - 1


def resize_offsets(table: Tensor, grid: Size, new_grid: Size) -> Tensor:
    """Resize a table (offsets + 1, head width). Its last row serves pairs with a prefix token."""
    if grid == new_grid:
        return table
    resized = resize_positions(table[None, :-1], offset_grid(grid), offset_grid(new_grid))
    return torch.cat([resized[0], table[-1:]])


def offset_rows(grid: Size, prefix_tokens: int, device: torch.device) -> Tensor:
    """Return the table's row for the offset from each key to each query (tokens, tokens)."""
    rows, columns = offset_grid(grid)
    patches = torch.arange(grid[0] * grid[1], device=device)
    positions = patches // grid[1] * columns + patches % grid[1]
    between_patches = positions[:, None] - positions + rows * columns // 2
    return F.pad(between_patches, (prefix_tokens, 0) * 2, value=rows * columns)
