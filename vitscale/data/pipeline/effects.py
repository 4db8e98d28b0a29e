"""Photometric draws applied on the device, to a whole batch: Pillow's pixels, to within rounding.

Every sample goes through every stage, with numbers that change nothing where it drew nothing. So
shapes are fixed, and the compiler fuses the stages into a few kernels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vitscale.config import AugmentConfig, DataConfig
from vitscale.config.model import Size
from vitscale.data.pipeline.photometric import Draws, Operation, turn_hue
from vitscale.data.pipeline.transforms import fill_colour

# RandAugment's other operations cost a worker little, or need a histogram.
_WARPS = ("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel")
_MOST_WARPS = 2
_NO_WARP = (1, 0, 0, 0, 1, 0)
_BLUR_PASSES = 3
# The table has this many columns for warps, 3-Augment, jitter, distortions and erasing.
_COLUMNS = (6 * _MOST_WARPS, 5, 9, 6, 5)


class Effects(NamedTuple):
    """A micro-batch's photometric draws, as tensors."""

    table: Tensor  # (rows, columns) float64
    noise: Tensor | None  # This holds the erased boxes' uint8 pixels, end to end.

    @classmethod
    def of(cls, all_draws: Sequence[Draws], size: Size, erases: bool) -> Self:
        # The noise starts with two spare values, because the compiler specialises sizes 0 and 1.
        rows, noise, offset = [], [np.zeros(2, np.uint8)], 2
        for draws in all_draws:
            warps = [_matrix(operation, size) for operation in draws.operations]
            warps += [_NO_WARP] * (_MOST_WARPS - len(warps))
            box = draws.erasure.box if draws.erasure else (0, 0, 0, 0)
            hue, is_grey, blur, is_solarised = draws.distortion
            distortion = hue, is_grey, is_solarised, *_blur_taps(blur)
            augments = _three_augment_row(draws), _jitter_row(draws), distortion
            numbers = *warps, *augments, box, [offset]
            rows.append([number for part in numbers for number in part])
            if draws.erasure:
                noise.append(draws.erasure.noise.ravel())
                offset += draws.erasure.noise.size
        table = torch.from_numpy(np.array(rows, np.float64))
        return cls(table, torch.from_numpy(np.concatenate(noise)) if erases else None)


def split_draws(draws: Draws) -> tuple[Draws, Draws]:
    """Split draws between a worker and the device, which starts at RandAugment's last warps."""
    operations = draws.operations
    first = len(operations)
    while first > max(0, len(operations) - _MOST_WARPS) and operations[first - 1].name in _WARPS:
        first -= 1
    return Draws(operations[:first]), draws._replace(operations=operations[first:])


class Stages(NamedTuple):
    """The stages of device augmentation that a recipe uses."""

    warps: bool
    is_bicubic: bool
    fill: tuple[int, ...]
    three_augment: bool
    jitter: bool
    distortion: bool

    @classmethod
    def of(cls, augment: AugmentConfig, data: DataConfig) -> Self:
        warping = bool(augment.rand_augment), data.interpolation == "bicubic", fill_colour(data)
        return cls(*warping, augment.three_augment, augment.jitters, augment.distorts)


def apply_effects(pixels: Tensor, effects: Effects, stages: Stages) -> Tensor:
    """Augment uint8 (rows, height, width, 3). As in Pillow, each stage rounds to uint8."""
    columns = effects.table.T[..., None, None, None]  # Each is (rows, 1, 1, 1).
    warps, three, jitter, distortion, erased = columns.split(list(_COLUMNS))
    for matrix in warps.split(6) if stages.warps else ():
        pixels = _warp(pixels, matrix, stages)
    if stages.three_augment:
        pixels = _three_augment(pixels, three.float())
    if stages.jitter:
        pixels = _jitter(pixels, jitter.float())
    if stages.distortion:
        pixels = _distort(pixels, distortion.float())
    return pixels if effects.noise is None else _erase(pixels, erased.long(), effects.noise)


def _matrix(operation: Operation, size: Size) -> tuple[float, ...]:
    """Return the affine map from a pixel of the output to its position in the input."""
    (amount,), (height, width) = operation.arguments, size
    cos, sin = math.cos(math.radians(amount)), math.sin(math.radians(amount))
    x, y = width / 2, height / 2
    return {
        "Rotate": (cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y),
        "ShearX": (1, amount, 0, 0, 1, 0),
        "ShearY": (1, 0, 0, amount, 1, 0),
        "TranslateXRel": (1, 0, amount * width, 0, 1, 0),
        "TranslateYRel": (1, 0, 0, 0, 1, amount * height),
    }[operation.name]


def _warp(pixels: Tensor, matrix: Tensor, stages: Stages) -> Tensor:
    height, width = pixels.shape[1:3]
    sample, row, column, channel = _coordinates(pixels)
    # This needs float64, or a pixel at the edge could fall on the other side of it.
    across, down = column.double() + 0.5, row.double() + 0.5
    x = matrix[0] * across + matrix[1] * down + matrix[2]
    y = matrix[3] * across + matrix[4] * down + matrix[5]
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    left, top = (x - 0.5).floor(), (y - 0.5).floor()
    dx, dy = (x - 0.5 - left).float(), (y - 0.5 - top).float()

    taps = (-1, 0, 1, 2) if stages.is_bicubic else (0, 1)
    xs = [(left.long() + tap).clamp(0, width - 1) for tap in taps]
    ys = [(top.long() + tap).clamp(0, height - 1) for tap in taps]
    lines = [_between([pixels[sample, y, x, channel].float() for x in xs], dx) for y in ys]
    red, green, blue = stages.fill
    fill = torch.where(channel == 0, red, torch.where(channel == 1, green, blue))
    return torch.where(is_inside, _between(lines, dy).clamp(0, 255), fill).byte()


def _between(values: list[Tensor], fraction: Tensor) -> Tensor:
    """Interpolate two values linearly, or four by Pillow's cubic convolution with a = -1."""
    if len(values) == 2:
        return values[0] + (values[1] - values[0]) * fraction
    a, b, c, d = values
    return b + fraction * (c - a + fraction * (2 * (a - b) + c - d + fraction * (b - a + d - c)))


def _three_augment_row(draws: Draws) -> tuple[float, ...]:
    chosen = draws.three_augment
    taps = _blur_taps(chosen) if isinstance(chosen, float) else (1, 0, 0)
    return chosen == "grey", chosen == "solarise", *taps


def _blur_taps(deviation: float) -> tuple[float, float, float]:
    """Return one pass's weights at distances 0, 1 and 2. A pass has a third of the variance.

    Pillow's Gaussian is an extended box filter (Gwosdek et al., 2011): equal weights out to a
    whole radius, and a fraction of one beyond it.
    """
    variance = deviation**2 / _BLUR_PASSES
    whole = int(variance >= 2 / 3)  # This is the variance of a box of three.
    beyond = (2 * whole + 1) * (whole * (whole + 1) / 3 - variance)
    beyond /= 2 * (variance - (whole + 1) ** 2)
    total = 2 * (whole + beyond) + 1
    return (1 / total, 1 / total, beyond / total) if whole else (1 / total, beyond / total, 0)


def _three_augment(pixels: Tensor, numbers: Tensor) -> Tensor:
    is_grey, is_solarised, *taps = numbers
    return _grey(_solarise(_blur(pixels, *taps), is_solarised), is_grey)


def _distort(pixels: Tensor, numbers: Tensor) -> Tensor:
    hue, is_grey, is_solarised, *taps = numbers
    return _solarise(_blur(_grey(turn_hue(pixels, hue), is_grey), *taps), is_solarised)


def _blur(pixels: Tensor, centre: Tensor, near: Tensor, far: Tensor) -> Tensor:
    for axis in (2,) * _BLUR_PASSES + (1,) * _BLUR_PASSES:
        indices = torch.arange(length := pixels.shape[axis], device=pixels.device)
        a, b, c, d, e = (
            pixels.index_select(axis, (indices + tap).clamp(0, length - 1)).float()
            for tap in range(-2, 3)
        )
        pixels = (centre * c + near * (b + d) + far * (a + e) + 0.5).byte()
    return pixels


def _solarise(pixels: Tensor, is_solarised: Tensor) -> Tensor:
    return torch.where((is_solarised > 0) & (pixels >= 128), 255 - pixels, pixels)


def _grey(pixels: Tensor, is_grey: Tensor) -> Tensor:
    return torch.where(is_grey > 0, _luma(pixels).byte(), pixels)


def _jitter_row(draws: Draws) -> list[float]:
    """Lay out the jitter. Contrast needs a mean, so it has a fixed slot, with two either side."""
    names = [enhancer for enhancer, _ in draws.jitter]
    at = names.index("Contrast") if names else 0
    steps = [(enhancer == "Color", factor) for enhancer, factor in draws.jitter] or [(False, 1)]
    before, after = ([*part, (0, 1), (0, 1)][:2] for part in (steps[:at], steps[at + 1 :]))
    return [*before[0], *before[1], steps[at][1], *after[0], *after[1]]


def _jitter(pixels: Tensor, numbers: Tensor) -> Tensor:
    def blend(pixels: Tensor, base: Tensor, factor: Tensor) -> Tensor:
        return (base + factor * (pixels - base)).clamp(0, 255).byte()

    for is_colour, factor in numbers[:4].split(2):  # Brightness, the other kind, blends with black.
        pixels = blend(pixels, is_colour * _luma(pixels), factor)
    count = pixels.shape[1] * pixels.shape[2]
    mean = (2 * _luma(pixels).sum(dim=(1, 2), keepdim=True) + count) // (2 * count)
    pixels = blend(pixels, mean.float(), numbers[4])
    for is_colour, factor in numbers[5:].split(2):
        pixels = blend(pixels, is_colour * _luma(pixels), factor)
    return pixels


def _luma(pixels: Tensor) -> Tensor:
    """Return the luma as int32 (rows, height, width, 1), by ITU-R 601 in 16-bit fixed point."""
    red, green, blue = pixels.int().split(1, dim=-1)
    return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16


def _erase(pixels: Tensor, numbers: Tensor, noise: Tensor) -> Tensor:
    left, top, right, bottom, offset = numbers
    _, y, x, channel = _coordinates(pixels)
    is_erased = (x >= left) & (x < right) & (y >= top) & (y < bottom)
    index = offset + 3 * ((y - top) * (right - left) + x - left) + channel
    return torch.where(is_erased, noise[index * is_erased], pixels)


def _coordinates(pixels: Tensor) -> list[Tensor]:
    """Return the indices along each axis, in shapes that broadcast."""
    return [
        torch.arange(size, device=pixels.device).view(-1, *[1] * (3 - axis))
        for axis, size in enumerate(pixels.shape)
    ]
