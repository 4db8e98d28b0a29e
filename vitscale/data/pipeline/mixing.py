"""Mixup and CutMix within pairs: chosen in the workers, applied on the device."""

import math
import random
from typing import NamedTuple

import torch
from torch import Tensor

from vitscale.config import AugmentConfig
from vitscale.config.model import Size
from vitscale.data.sample import Box


class PairMix(NamedTuple):
    """Both samples of a pair take the other's pixels in `box`, and keep `blend` of the rest."""

    blend: float = 1.0
    box: Box = (0, 0, 0, 0)


class Mixes(NamedTuple):
    """The PairMix of each sample of a micro-batch."""

    partner: Tensor  # (batch,) Each sample mixes with this row of the loaded images.
    blend: Tensor  # (batch,)
    box: Tensor  # (batch, 4)


def choose_mix(config: AugmentConfig, size: Size, seed: int) -> PairMix:
    rng = random.Random(seed)
    if rng.random() >= config.mix_probability:
        return PairMix()
    if config.mixup and (not config.cutmix or rng.random() < 0.5):
        return PairMix(blend=rng.betavariate(config.mixup, config.mixup))
    (height, width), side = size, math.sqrt(1 - rng.betavariate(config.cutmix, config.cutmix))
    dx, dy = int(width * side) // 2, int(height * side) // 2
    x, y = rng.randrange(width), rng.randrange(height)
    return PairMix(box=(max(0, x - dx), max(0, y - dy), min(width, x + dx), min(height, y + dy)))


def apply_mixes(loaded: Tensor, mixes: Mixes) -> tuple[Tensor, Tensor]:
    """Mix uint8 (rows, height, width, 3). Return floats (batch, height, width, 3) and weights.

    The micro-batch is the first rows of `loaded`; partners from outside it follow.
    """
    height, width = loaded.shape[1:3]
    left, top, right, bottom = mixes.box.unbind(dim=1)
    line = torch.arange(max(height, width), device=loaded.device)
    in_rows = (line[:height] >= top[:, None]) & (line[:height] < bottom[:, None])
    in_columns = (line[:width] >= left[:, None]) & (line[:width] < right[:, None])
    in_box = in_rows[:, :, None, None] & in_columns[:, None, :, None]
    kept = mixes.blend[:, None, None, None] * ~in_box

    # Avoid lerp: its fused multiply-add may round a pixel differently depending on its row.
    pixels = (loaded[: len(kept)] * kept).add_(loaded[mixes.partner] * (1 - kept))
    return pixels, mixes.blend * (1 - (right - left) * (bottom - top) / (height * width))
