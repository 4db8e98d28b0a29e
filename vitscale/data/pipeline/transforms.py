"""Resizing, crops and flips, for evaluation and at random.

Pixels are uint8 arrays of (height, width, 3).
"""

import math
import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vitscale.config import DataConfig
from vitscale.config.model import Size
from vitscale.data.io.images import decode
from vitscale.data.sample import Box, Geometry

_LONGEST_ASPECT = 64
_MOST_SHORT_SIDES = 4  # In segmentation, the long side is resized to no more than this many.


def resize(pixels: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    """Resize with torch's uint8 kernel, which is faster than Pillow and equal up to rounding."""
    # With these strides, and not those of a new axis, the result stays channels-last too.
    batch = np.ascontiguousarray(pixels).reshape(1, *pixels.shape)
    planes = torch.from_numpy(batch.transpose(0, 3, 1, 2))
    resized = F.interpolate(planes, size, mode=interpolation, antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def flip(pixels: np.ndarray) -> np.ndarray:
    return torch.from_numpy(pixels).flip(1).numpy()  # It is many times faster than numpy or Pillow.


def covering(width: int, height: int, size: Size) -> Geometry:
    """Return the geometry of the smallest resize that covers `size` and keeps the aspect."""
    # Of a thin strip only the middle is taken, or it would grow to gigabytes.
    w, h = (min(side, _LONGEST_ASPECT * min(width, height)) for side in (width, height))
    left, top = (width - w) // 2, (height - h) // 2
    if size[0] == size[1]:  # timm rounds down for a square, and to the nearest otherwise.
        resized = int(size[0] * h / min(w, h)), int(size[0] * w / min(w, h))
    else:
        zoom = min(h / size[0], w / size[1])
        resized = round(h / zoom), round(w / zoom)
    whole = height, width
    return Geometry(whole, whole, (left, top, left + w, top + h), resized, (0, 0), size)


def centre_crop(width: int, height: int, size: Size, data: DataConfig) -> Geometry:
    """Return evaluation's geometry, which gives exactly timm's pixels."""
    larger = int(size[0] / data.center_crop), int(size[1] / data.center_crop)
    if data.resize == "pad":
        return _fitted(width, height, size, data.center_crop)
    geometry = covering(width, height, larger)
    if data.resize == "squash":
        geometry = geometry._replace(box=(0, 0, width, height), resized=larger)
    top, left = (round((geometry.resized[axis] - size[axis]) / 2) for axis in (0, 1))
    return geometry._replace(offset=(top, left), size=size)


def _fitted(width: int, height: int, size: Size, kept: float) -> Geometry:
    """Fit the image's centre into `size`, at the top left. `kept` is its fraction of each side."""
    w, h = max(1, round(kept * width)), max(1, round(kept * height))
    left, top, zoom = (width - w) // 2, (height - h) // 2, min(size[0] / h, size[1] / w)
    whole, resized = (height, width), (max(1, round(h * zoom)), max(1, round(w * zoom)))
    return Geometry(whole, whole, (left, top, left + w, top + h), resized, (0, 0), size)


def ending_top_left(geometry: Geometry) -> Geometry:
    """Put the pixels into the corner that the view's flips and turns will take to the top left."""
    is_low = (geometry.quarter_turns in (2, 3)) != geometry.vertical_flip
    is_right = (geometry.quarter_turns in (1, 2)) != geometry.flip
    top, left = (geometry.resized[axis] - geometry.size[axis] for axis in (0, 1))
    return geometry._replace(offset=(top * is_low, left * is_right))


def resize_with_pillow(image: Image.Image, geometry: Geometry, interpolation: str) -> np.ndarray:
    """Cut the geometry's box from the image, and resize it."""
    if geometry.box != (0, 0, *image.size):
        image = image.crop(geometry.box)
    return np.array(image.resize(geometry.resized[::-1], Image.Resampling[interpolation.upper()]))


def window(resized: np.ndarray, geometry: Geometry, padding: int = 0) -> np.ndarray:
    """Cut the view from the resized pixels, which have this much padding on each side."""
    (top, left), (height, width) = geometry.offset, geometry.size
    return resized[padding + top :][:height, padding + left :][:, :width]


def evaluation_view(
    image: Image.Image, size: Size, data: DataConfig
) -> tuple[np.ndarray, Geometry]:
    geometry = centre_crop(*image.size, size, data)
    pixels = window(resize_with_pillow(image, geometry, data.interpolation), geometry)
    return pad(pixels, size, fill_colour(data)), geometry


def zoomed_size(width: int, height: int, size: Size, data: DataConfig, scale: float) -> Size:
    """Return an image's size at `scale` times data.short_side, for crops or windows of `size`."""
    zoom = 1.0
    if isinstance(side := data.short_side, int):
        zoom = min(side / min(width, height), _MOST_SHORT_SIDES * side / max(width, height))
    elif side is None:
        by_axis = size[0] / height, size[1] / width
        most = 1 if data.resize == "pad" else _MOST_SHORT_SIDES  # Padding fits the whole image in.
        zoom = min(max(by_axis), most * min(by_axis))
    return max(1, int(height * zoom * scale + 0.5)), max(1, int(width * zoom * scale + 0.5))


def fill_colour(data: DataConfig) -> tuple[int, ...]:
    """Return the colour for padding, and for what a rotation, a shear or a shift uncovers."""
    return tuple(min(255, round(255 * mean)) for mean in data.mean)


def pad(pixels: np.ndarray, size: Size, colour: tuple[int, ...]) -> np.ndarray:
    """Pad at the bottom and the right, up to `size`."""
    if pixels.shape[:2] == size:
        return pixels
    (height, width), padded = pixels.shape[:2], np.empty((*size, 3), np.uint8)
    row = np.frombuffer(bytes(colour) * size[1], np.uint8).reshape(-1, 3)  # Rows copy fastest.
    padded[:height, :width], padded[:height, width:], padded[height:] = pixels, row[width:], row
    return padded


@dataclass(frozen=True)
class EvalTransform:
    """Turns a PIL image into a model's input (3, height, width), as evaluation does."""

    size: Size
    data: DataConfig

    def __call__(self, image: Image.Image) -> Tensor:
        pixels = torch.from_numpy(evaluation_view(decode(image), self.size, self.data)[0])
        mean, std = (255 * torch.tensor(values) for values in (self.data.mean, self.data.std))
        return ((pixels - mean) / std).permute(2, 0, 1)


# Random boxes: the Inception crop, as torchvision and as TensorFlow draw it.

Range = tuple[float, float]


def random_box(
    width: int, height: int, scale: Range, ratio: Range, rng: random.Random
) -> Box | None:
    """Draw a box with a uniform area and a log-uniform aspect. Return None after ten misses."""
    for _ in range(10):
        area = width * height * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            return _placed(w, h, width, height, rng)
    return None


def random_box_by_height(
    width: int, height: int, scale: Range, ratio: Range, rng: random.Random
) -> Box | None:
    """Draw a uniform aspect, then a uniform height that fits. This favours small crops."""
    for _ in range(10):
        aspect = rng.uniform(*ratio)
        least, most = (round(math.sqrt(width * height * bound / aspect)) for bound in scale)
        most = min(most, height, int(width / aspect))
        if max(1, least) <= most:
            h = rng.randint(max(1, least), most)
            return _placed(max(1, round(h * aspect)), h, width, height, rng)
    return None


def widest_box(width: int, height: int, ratio: Range) -> Box:
    """Return the largest centred box whose aspect is within `ratio`."""
    w = max(1, min(width, round(height * ratio[1])))
    h = max(1, min(height, round(width / ratio[0])))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def random_window(
    width: int, height: int, zoomed: Size, size: Size, rng: random.Random
) -> Geometry:
    """Draw a crop of `size` from the image at the size `zoomed`. Only its box is resized."""
    shown = min(size[0], zoomed[0]), min(size[1], zoomed[1])
    w, h = max(1, round(width * shown[1] / zoomed[1])), max(1, round(height * shown[0] / zoomed[0]))
    whole = height, width
    return Geometry(whole, whole, _placed(w, h, width, height, rng), shown, (0, 0), size)


def _placed(w: int, h: int, width: int, height: int, rng: random.Random) -> Box:
    left, top = rng.randint(0, width - w), rng.randint(0, height - h)
    return left, top, left + w, top + h
