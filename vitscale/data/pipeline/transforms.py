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
from vitscale.data.io.images import Box, decode

_LONGEST_ASPECT = 64


def resize(pixels: np.ndarray, size: Size, interpolation: str) -> np.ndarray:
    """torch's vectorised uint8 resize: Pillow's picture to within rounding, and faster."""
    # With these strides, and not those of a new axis, the result stays channels-last too.
    batch = np.ascontiguousarray(pixels).reshape(1, *pixels.shape)
    planes = torch.from_numpy(batch.transpose(0, 3, 1, 2))
    resized = F.interpolate(planes, size, mode=interpolation, antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def flip(pixels: np.ndarray) -> np.ndarray:
    return torch.from_numpy(pixels).flip(1).numpy()  # many times faster than numpy's or Pillow's


def center_crop(
    image: Image.Image, size: Size, fraction: float, interpolation: str, squash: bool = False
) -> np.ndarray:
    """Resize, then crop: timm's evaluation pixels exactly."""
    larger = int(size[0] / fraction), int(size[1] / fraction)
    if squash:
        pixels = np.array(image.resize(larger[::-1], Image.Resampling[interpolation.upper()]))
    else:
        pixels = cover(image, larger, interpolation)
    top, left = round((pixels.shape[0] - size[0]) / 2), round((pixels.shape[1] - size[1]) / 2)
    return pixels[top : top + size[0], left : left + size[1]]


def cover(image: Image.Image, size: Size, interpolation: str) -> np.ndarray:
    """The least that covers `size` and keeps its aspect."""
    if max(image.size) > _LONGEST_ASPECT * min(image.size):  # a thin strip would grow to gigabytes
        width, height = (min(side, _LONGEST_ASPECT * min(image.size)) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    if size[0] == size[1]:  # timm rounds down for a square, and to the nearest otherwise
        width, height = (int(size[0] * side / min(image.size)) for side in image.size)
    else:
        zoom = min(image.height / size[0], image.width / size[1])
        width, height = (round(side / zoom) for side in image.size)
    return np.array(image.resize((width, height), Image.Resampling[interpolation.upper()]))


def evaluation_pixels(image: Image.Image, size: Size, data: DataConfig) -> np.ndarray:
    return center_crop(image, size, data.center_crop, data.interpolation, data.resize == "squash")


@dataclass(frozen=True)
class EvalTransform:
    """A PIL image -> a model's input (3, height, width)"""

    size: Size
    data: DataConfig

    def __call__(self, image: Image.Image) -> Tensor:
        pixels = torch.from_numpy(evaluation_pixels(decode(image), self.size, self.data))
        mean, std = (255 * torch.tensor(values) for values in (self.data.mean, self.data.std))
        return ((pixels - mean) / std).permute(2, 0, 1)


# Random boxes: the Inception crop, as torchvision and as TensorFlow draw it.

Range = tuple[float, float]


def random_box(
    width: int, height: int, scale: Range, ratio: Range, rng: random.Random
) -> Box | None:
    """A uniform fraction of the area and a log-uniform aspect, given ten tries to fit."""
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
    """A uniform aspect, then a uniform height among those that fit. It favours small crops."""
    for _ in range(10):
        aspect = rng.uniform(*ratio)
        least, most = (round(math.sqrt(width * height * each / aspect)) for each in scale)
        most = min(most, height, int(width / aspect))
        if max(1, least) <= most:
            h = rng.randint(max(1, least), most)
            return _placed(max(1, round(h * aspect)), h, width, height, rng)
    return None


def widest_box(width: int, height: int, ratio: Range) -> Box:
    w = max(1, min(width, round(height * ratio[1])))
    h = max(1, min(height, round(width / ratio[0])))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def _placed(w: int, h: int, width: int, height: int, rng: random.Random) -> Box:
    left, top = rng.randint(0, width - w), rng.randint(0, height - h)
    return left, top, left + w, top + h
