"""Resizing. Pixels are uint8 arrays of (height, width, 3)."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from vitscale.config import DataConfig
from vitscale.config.model import Size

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
    image: Image.Image, size: Size, share: float, interpolation: str, squash: bool = False
) -> np.ndarray:
    """Resize, then crop: timm's evaluation pixels exactly."""
    larger = int(size[0] / share), int(size[1] / share)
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
