"""Decoding and resizing. Pixels are uint8 arrays of (height, width, 3)."""

import io
import struct
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps

Box = tuple[int, int, int, int]  # left, top, right, bottom
ChooseBox = Callable[[int, int], Box]  # from the width and height

_BASELINE_FRAME = b"\xff\xc0\x00\x11\x08"  # three 8-bit channels; the height and width follow
_END_OF_IMAGE = b"\xff\xd9"
_CHROMA_REACH = 4  # rows below a pixel that its upsampled colour can depend on


def decode(encoded: bytes, choose_box: ChooseBox | None = None) -> Image.Image:
    """The upright RGB picture, or the part of it that `choose_box` asks for."""
    file = io.BytesIO(encoded)
    image: Image.Image = Image.open(file)
    if choose_box and (frame := _baseline_frame(image, encoded, header_end=file.tell())):
        box = choose_box(*image.size)
        # A JPEG is decoded from the top, so a smaller height in its frame spares the rows below.
        rows = min(image.height, box[3] + _CHROMA_REACH)
        shorter = encoded[:frame] + struct.pack(">H", rows) + encoded[frame + 2 :]
        with suppress(ValueError):  # then Pillow's own reading decides
            image = Image.frombytes("RGB", (image.width, rows), shorter, "jpeg", "RGB", "")
        return image.crop(box)
    image.load()
    ImageOps.exif_transpose(image, in_place=True)
    return _as_rgb(image.crop(choose_box(*image.size)) if choose_box else image)


def _baseline_frame(image: Image.Image, encoded: bytes, header_end: int) -> int | None:
    """Where the height stands, if this is the usual JPEG: whole, in colour and upright."""
    if image.format != "JPEG" or image.mode != "RGB" or image.info.get("progressive"):
        return None
    if encoded.rfind(_END_OF_IMAGE, header_end) < 0:  # a cut file must fail whatever the crop
        return None
    frame = _BASELINE_FRAME + struct.pack(">HH", image.height, image.width)
    # It is found twice if the header holds a preview of the same size.
    if encoded.count(frame, 0, header_end) != 1:
        return None
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    return encoded.index(frame) + len(_BASELINE_FRAME) if is_upright else None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # convert() would clip these to 255 instead of scaling
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def resize(image: Image.Image, size: int, interpolation: str) -> np.ndarray:
    """torch's vectorised uint8 resize: Pillow's picture to within rounding, and faster."""
    pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    resized = F.interpolate(pixels, (size, size), mode=interpolation, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def flip(pixels: np.ndarray) -> np.ndarray:
    return torch.from_numpy(pixels).flip(1).numpy()  # many times faster than numpy's or Pillow's


def center_crop(image: Image.Image, size: int, share: float, interpolation: str) -> np.ndarray:
    """Resize the short side, then crop: timm's evaluation pixels exactly."""
    short = int(size / share)
    width, height = (int(short * side / min(image.size)) for side in image.size)
    resized = image.resize((width, height), Image.Resampling[interpolation.upper()])
    left, top = round((width - size) / 2), round((height - size) / 2)
    return np.array(resized)[top : top + size, left : left + size]
