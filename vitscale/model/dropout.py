"""Dropout whose masks follow each sample's position in the global batch.

Each token gets a random odd number, and so does each channel of each layer. An element is kept by
the upper bits of their 32-bit product, which is multiply-shift hashing. So a mask is the same in
every layout and in a recomputation, and the compiler makes it inside the kernel that applies it.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vitscale.rng import DROPOUT_STREAM, RandomKey, upload


class Noise(NamedTuple):
    """The draws that decide one mask."""

    tokens: Tensor  # (batch, tokens, 1) int32
    channels: Tensor  # (channels,) int32


class Dropout(nn.Dropout):
    def forward(self, x: Tensor, noise: Noise | None = None) -> Tensor:
        """Drop the elements that `noise` decides on. Without it, draw from torch's generator."""
        if noise is None or not (self.training and self.p):
            return super().forward(x)
        products = noise.tokens[:, : x.shape[1]] * noise.channels
        is_kept = products >= round(self.p * (2**32 - 1)) - 2**31
        return x * is_kept * (1 / (1 - self.p))


def dropped(layer: nn.Module, x: Tensor, noise: Noise | None) -> Tensor:
    """Apply a dropout layer, which a user may have replaced with one that takes no noise."""
    return layer(x, noise) if isinstance(layer, Dropout) else layer(x)


def draw_noise(
    key: RandomKey | None, x: Tensor, channels: list[int]
) -> tuple[Tensor, list[Tensor]]:
    """Draw noise for the tokens of `x`, and for layers with these numbers of channels."""
    batch, tokens = x.shape[:2]
    if key is None:
        token_noise, channel_noise = (
            torch.randint(-(2**31), 2**31 - 1, shape, dtype=torch.int32, device=x.device) | 1
            for shape in ((batch, tokens, 1), (sum(channels),))
        )
    else:
        token_noise = upload(_odd_numbers(key, 0, key.first * tokens, batch * tokens), x.device)
        token_noise = token_noise.view(batch, tokens, 1)
        channel_noise = upload(_odd_numbers(key, 1, 0, sum(channels)), x.device)
    # Return copies, as the compiler specialises on a view's offset.
    return token_noise, torch.ops.aten.split_with_sizes_copy(channel_noise, channels)


def _odd_numbers(key: RandomKey, part: int, skip: int, count: int) -> np.ndarray:
    bits = np.random.PCG64([DROPOUT_STREAM, key.seed, key.step, part]).advance(skip)
    return bits.random_raw(count).astype(np.uint32).view(np.int32) | 1
