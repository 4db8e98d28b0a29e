"""Resizing. Pixels are uint8 arrays of (height, width, 3)."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

_LONGEST_ASPECT = 64


def resize(image: Image.Image, size: int, interpolation: str) -> np.ndarray:
    """torch's vectorised uint8 resize: Pillow's picture to within rounding, and faster."""
    pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    resized = F.interpolate(pixels, (size, size), mode=interpolation, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def flip(pixels: np.ndarray) -> np.ndarray:
    return torch.from_numpy(pixels).flip(1).numpy()  # many times faster than numpy's or Pillow's


def center_crop(image: Image.Image, size: int, share: float, interpolation: str) -> np.ndarray:
    """Resize the short side, then crop: timm's evaluation pixels exactly."""
    if max(image.size) > _LONGEST_ASPECT * min(image.size):  # a thin strip would grow to gigabytes
        width, height = (min(side, _LONGEST_ASPECT * min(image.size)) for side in image.size)
        left, top = (image.width - width) // 2, (image.height - height) // 2
        image = image.crop((left, top, left + width, top + height))
    short = int(size / share)
    width, height = (int(short * side / min(image.size)) for side in image.size)
    resized = image.resize((width, height), Image.Resampling[interpolation.upper()])
    left, top = round((width - size) / 2), round((height - size) / 2)
    return np.array(resized)[top : top + size, left : left + size]
