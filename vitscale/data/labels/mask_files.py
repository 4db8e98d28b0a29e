"""Reading the values in a mask's file, which the image decoder would turn into colours."""

import io
from functools import reduce
from typing import Any, Literal

import numpy as np
from PIL import Image, ImageChops

from vitscale.data.io.images import Undecodable, decoding, open_image, orientation_of, turned

Reading = Literal["ids", "colours", "binary"]

GREY = 0x010101  # A grey value times this is its colour, as 0xRRGGBB.
_IS_UPRIGHT, _IS_LOSSY = "is_upright", "is_lossy"  # These are keys of an opened mask's `info`.
_NUMPY_FILE = b"\x93NUMPY"
_NEARLY_BLACK, _NEARLY_WHITE, _WIDEST_EDGE = 48, 207, 6
_FEWEST_BLENDS = 6


class BadMask(Exception):
    """A mask can't be used. The message continues "The mask FILE"."""


def open_mask(raw: Any) -> Image.Image:
    """Return a file's bytes, an image or an array as an image in the mode L, P, I or RGB.

    A mask with an EXIF orientation of its own is turned upright.
    """
    try:
        with decoding():
            if isinstance(raw, bytes) and raw.startswith(_NUMPY_FILE):
                raw = _from_numpy_file(raw)
            stored = open_image(raw) if isinstance(raw, bytes | Image.Image) else _from_array(raw)
            tag = orientation_of(stored) if stored.format == "TIFF" else 1
            stored.load()  # Pillow turns a TIFF itself, and then drops the tag.
            turn = orientation_of(stored)
            mask = turned(_in_a_usual_mode(stored), turn)
    except Undecodable as reason:
        raise BadMask(f"can't be decoded: {reason}.") from reason
    mask = mask.copy() if mask is raw else mask
    mask.info = {_IS_UPRIGHT: max(tag, turn) > 1, _IS_LOSSY: stored.format in ("JPEG", "MPO")}
    return mask


def _from_numpy_file(content: bytes) -> np.ndarray:
    try:
        return np.load(io.BytesIO(content), allow_pickle=False)
    except MemoryError as error:
        raise ValueError("its header gives a shape that doesn't fit in memory") from error


def _from_array(raw: Any) -> Image.Image:
    values = np.asarray(raw)
    if values.ndim == 3 and len(values) in (1, 3) and not isinstance(raw, np.ndarray):
        values = values.transpose(1, 2, 0)  # A tensor has its channels first.
    if values.ndim == 3 and 1 in (values.shape[0], values.shape[2]) and values.shape[2] != 3:
        values = values[..., 0] if values.shape[2] == 1 else values[0]
    if values.dtype == np.uint8 and values.ndim == 3 and values.shape[2] in (3, 4):
        return Image.fromarray(values)
    if values.ndim != 2 or values.dtype.kind not in "biuf":
        raise ValueError(f"it is {values.dtype} {values.shape}, not ids as (height, width)")
    return Image.fromarray(values) if values.dtype in (bool, np.uint8) else _as_ids(values)


def _as_ids(values: np.ndarray) -> Image.Image:
    with np.errstate(invalid="ignore"):
        ids = values.astype(np.int32)
    if (ids != values).any():
        raise ValueError(f"it holds {values[ids != values][0]:g}, which can't be a class's id")
    return Image.fromarray(ids)


def _in_a_usual_mode(mask: Image.Image) -> Image.Image:
    if mask.mode in ("L", "P", "I", "RGB"):
        return mask
    if mask.mode[0] in "IF":
        return _as_ids(np.asarray(mask))
    if mask.mode in ("LA", "RGBA"):
        return _without_alpha(mask)
    return mask.convert({"1": "L", "PA": "P"}.get(mask.mode, "RGB"))


def _without_alpha(mask: Image.Image) -> Image.Image:
    """Make what is wholly transparent 0. If all that shows is black, the alpha is the mask."""
    alpha, colours = mask.getchannel("A"), mask.convert(mask.mode[:-1])
    least, most = alpha.getextrema()
    if least or not (most or colours.getcolors(1)):  # Some tools leave the alpha at 0 throughout.
        return colours
    shown = Image.new(colours.mode, mask.size)
    shown.paste(colours, mask=alpha.point([0] + [255] * 255))
    return shown if shown.getbbox() else alpha


def is_lossy(mask: Image.Image) -> bool:
    return bool(mask.info[_IS_LOSSY])


def values_of(mask: Image.Image, reading: Reading) -> np.ndarray:
    """Return each pixel's id, or its colour as 0xRRGGBB, or for binary, 0 or 255."""
    if reading == "binary" or is_lossy(mask):
        values = _in_two_levels(mask)
        return values * np.int32(GREY) if reading == "colours" else values
    if reading == "colours" and mask.mode == "I":
        raise BadMask("has ids of over 8 bits, but the others have colours.")
    if reading == "ids" and mask.mode != "RGB":
        return np.asarray(mask)
    packed = np.frombuffer(mask.convert("RGB").tobytes("raw", "BGRX"), "<i4") & 0xFFFFFF
    colours = packed.reshape(mask.size[::-1])
    if reading == "colours":
        return colours
    ids = colours.astype(np.uint8)
    if (is_coloured := ids * np.int32(GREY) != colours).any():
        raise BadMask(
            f"has the colour {colours[is_coloured][0]:06x}, where ids are expected. For masks in "
            "colour, give a table of the classes' colours as --data.classes."
        )
    return ids


def _in_two_levels(mask: Image.Image) -> np.ndarray:
    """Split the brightest channel at half its range. A mask of only 0 and 1 keeps its meaning."""
    bands = (mask.convert("RGB") if mask.mode == "P" else mask).split()
    values = np.asarray(reduce(ImageChops.lighter, bands))
    if mask.mode == "P" and np.asarray(mask).max() <= 1 and values.max() < 128:
        values = np.asarray(mask)  # The object's colour is a dark one.
    is_0_or_1 = values.max() == 1 and not is_lossy(mask)
    return (values >= (1 if is_0_or_1 else 128)) * np.uint8(255)


def runs_of(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the value and the length of each run of equal pixels. Masks have few runs."""
    flat = values.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    return flat[starts], np.diff(starts, append=len(flat))


def has_a_third_level(mask: Image.Image) -> bool:
    """Return whether a JPEG has an area that is neither black nor white, and is no edge."""
    pixels = np.atleast_3d(np.asarray(mask))
    inside = (pixels.max(axis=2) > _NEARLY_BLACK) & (pixels.min(axis=2) < _NEARLY_WHITE)
    for _ in range(_WIDEST_EDGE - 1):
        inside = inside[1:, 1:] & inside[1:, :-1] & inside[:-1, 1:] & inside[:-1, :-1]
    return bool(inside.any())


def has_blended_edges(values: np.ndarray) -> bool:
    """Return whether most values lie only on slopes between others, as smoothing leaves them."""
    middle, sides = values[1:-1, 1:-1], []
    for first, second in (
        (values[:-2, 1:-1], values[2:, 1:-1]),
        (values[1:-1, :-2], values[1:-1, 2:]),
    ):
        sides.append((np.minimum(first, second) < middle) & (middle < np.maximum(first, second)))
    _, codes, counts = np.unique(middle.ravel(), return_inverse=True, return_counts=True)
    blends = (2 * np.bincount(codes, (sides[0] | sides[1]).ravel()) > counts).sum()
    return bool(blends >= _FEWEST_BLENDS and 2 * blends > len(counts))


# A photo's EXIF tag turns it upright. Its mask may have been drawn before that turn or after it.


def drawn_on(mask: Image.Image, size: tuple[int, int], orientation: int) -> str | None:
    """Say whether the mask fits the "stored" or the "upright" image, or "either" of the two.

    `size` is the upright image's height and width. None means that there is no turn to follow.
    """
    is_sideways = orientation >= 5 and size[0] != size[1]
    may_turn = orientation > 1 and not mask.info[_IS_UPRIGHT]
    if may_turn and is_sideways and mask.size == size:
        return "stored"
    if mask.size != size[::-1]:
        raise BadMask(
            f"has {mask.width}x{mask.height} pixels, but its image has {size[1]}x{size[0]}. If "
            "they belong together, resize the mask by nearest neighbour."
        )
    return ("upright" if is_sideways else "either") if may_turn else None


UNKNOWN_TURN = (
    "belongs to an image that is turned by its EXIF tag, and its size doesn't show whether it "
    "must turn too. Set --data.masks_drawn_on to stored if so, or to upright if it was drawn on "
    "what a viewer shows."
)
