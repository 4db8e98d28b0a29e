"""Decoding and resizing. Pixels are uint8 arrays of (height, width, 3)."""

import io

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

Box = tuple[int, int, int, int]  # left, top, right, bottom


def decode(encoded: bytes) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(encoded))
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # convert() would clip these to 255 instead of scaling
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def resized_crop(image: Image.Image, box: Box, size: int, interpolation: str) -> np.ndarray:
    """torch's vectorised uint8 resize: Pillow's picture to within rounding, and faster."""
    crop = torch.from_numpy(np.array(image.crop(box)))[None].permute(0, 3, 1, 2)
    resized = F.interpolate(crop, (size, size), mode=interpolation, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def center_crop(image: Image.Image, size: int, share: float, interpolation: str) -> np.ndarray:
    """Resize the short side, then crop: timm's evaluation pixels exactly."""
    short = int(size / share)
    width, height = (int(short * side / min(image.size)) for side in image.size)
    resized = image.resize((width, height), Image.Resampling[interpolation.upper()])
    left, top = round((width - size) / 2), round((height - size) / 2)
    return np.array(resized)[top : top + size, left : left + size]
