"""Mixup and CutMix within pairs: chosen in the workers, applied on the device."""

import math
import random
from typing import NamedTuple

import torch
from torch import Tensor

from vitscale.config import AugmentConfig
from vitscale.data.decoding import Box


class PairMix(NamedTuple):
    """Both samples of a pair take the other's pixels in `box`, and keep `blend` of the rest."""

    blend: float = 1.0
    box: Box = (0, 0, 0, 0)


class Mixes(NamedTuple):
    """The PairMix of each sample of a micro-batch."""

    partner: Tensor  # (batch,) the row of the loaded images that it mixes with
    blend: Tensor  # (batch,)
    box: Tensor  # (batch, 4)


def choose_mix(config: AugmentConfig, size: int, seed: int) -> PairMix:
    rng = random.Random(seed)
    if rng.random() >= config.mix_probability:
        return PairMix()
    if config.mixup and (not config.cutmix or rng.random() < 0.5):
        return PairMix(blend=rng.betavariate(config.mixup, config.mixup))
    half = int(size * math.sqrt(1 - rng.betavariate(config.cutmix, config.cutmix))) // 2
    x, y = rng.randrange(size), rng.randrange(size)
    return PairMix(
        box=(max(0, x - half), max(0, y - half), min(size, x + half), min(size, y + half))
    )


def apply_mixes(loaded: Tensor, mixes: Mixes) -> tuple[Tensor, Tensor]:
    """uint8 (rows, size, size, 3) -> float (batch, size, size, 3), and each one's own share.

    The micro-batch is the first rows of `loaded`; partners from outside it follow.
    """
    size = loaded.shape[1]
    left, top, right, bottom = mixes.box.unbind(dim=1)
    line = torch.arange(size, device=loaded.device)
    in_rows = (line >= top[:, None]) & (line < bottom[:, None])
    in_columns = (line >= left[:, None]) & (line < right[:, None])
    in_box = in_rows[:, :, None, None] & in_columns[:, None, :, None]
    own = mixes.blend[:, None, None, None] * ~in_box

    # Not lerp: its fused multiply-add may round a pixel by where it lies in the micro-batch.
    pixels = (loaded[: len(own)] * own).add_(loaded[mixes.partner] * (1 - own))
    return pixels, mixes.blend * (1 - (right - left) * (bottom - top) / size**2)
