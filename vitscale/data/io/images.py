"""Recognising image files, and decoding them to the RGB picture that a viewer shows."""

import io
import os
import re
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from vitscale.config.model import Size
from vitscale.data.sample import Box
from vitscale.errors import Failure, UserError

MAX_FILE_BYTES = 256 * 2**20
MAX_PIXELS = 150_000_000
SIGNATURE_BYTES = 12

# Fixed, so that Pillow's version doesn't decide how many samples a shard has.
IMAGE_SUFFIXES = frozenset(
    {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".gif"),
        *(".bmp", ".dib", ".tif", ".tiff", ".jp2", ".j2k", ".jpx", ".jpf", ".ppm", ".pgm", ".pbm"),
        *(".pnm", ".pfm", ".tga", ".pcx", ".ico", ".psd", ".qoi", ".sgi", ".dds", ".xbm", ".xpm"),
        *(".heic", ".heif", ".jxl"),  # These need a plug-in, but mustn't be skipped silently.
    }
)
_SIGNATURES = re.compile(rb"(?s)\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*")


def has_signature(start: bytes) -> bool:
    """Return whether these first bytes are those of a JPEG, PNG, GIF, WebP or TIFF."""
    return bool(_SIGNATURES.match(start))


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_system_file(name: str) -> bool:
    """Return whether this is a file that desktops and notebooks leave in folders."""
    *folders, base = name.split("/")
    return (
        base.startswith("._")
        or base in (".DS_Store", "Thumbs.db", "desktop.ini")
        or not {"__MACOSX", ".AppleDouble", ".ipynb_checkpoints", "@eaDir"}.isdisjoint(folders)
    )


def files_under(folder: Path) -> list[str]:
    """Return the sorted relative paths of all visible files below the folder."""
    with os.scandir(folder) as listing:  # It tells folders from files without a stat for each.
        entries = sorted((e for e in listing if is_visible(e.name)), key=lambda e: e.name)
    files = []
    for entry in entries:
        inner = files_under(Path(entry)) if entry.is_dir() else None
        files += [entry.name] if inner is None else [f"{entry.name}/{name}" for name in inner]
    return files


def is_visible(name: str) -> bool:
    return not (name.startswith(".") or is_system_file(name) or is_system_file(f"{name}/"))


def read_image_file(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise OSError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return path.read_bytes()


# Decoding.

Picture = bytes | Image.Image  # This is an image file's bytes, or an image already decoded.
ChooseBoxes = Callable[[int, int], list[Box]]  # It is given the image's width and height.

_BASELINE_FRAME = b"\xff\xc0\x00\x11\x08"  # It means three 8-bit channels. The size follows.
_END_OF_IMAGE = b"\xff\xd9"
_CHROMA_REACH = 4  # A pixel's upsampled colour can depend on this many rows below it.
_USUAL_OVERSHOOT, _MOST_OVERSHOOT = 2, 16  # These apply to a float image whose white is 1.
_TURNED_BY = "turned_by"  # An image that was turned upright keeps its EXIF tag under this key.
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# MAX_PIXELS is the limit that counts.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Undecodable(Exception):
    """The image itself is at fault, so decoding it would fail on any machine."""


def open_image(encoded: Picture) -> Image.Image:
    """Open an image, reading only its header."""
    if isinstance(encoded, Image.Image):
        return encoded
    with decoding():
        return _open(io.BytesIO(encoded))


def decode(encoded: Picture, least_side: int | None = None) -> Image.Image:
    """Return the upright RGB picture.

    A JPEG is decoded at 1/2, 1/4 or 1/8 scale, if its short side stays at least `least_side`.
    """
    if not isinstance(encoded, bytes | Image.Image):
        encoded = as_picture(encoded, "The data source")
    with decoding():
        return _picture(open_image(encoded), least_side)


def size_and_orientation(encoded: Picture) -> tuple[Size, int]:
    """Return the upright image's full height and width, and the EXIF tag that turns it upright."""
    with decoding():
        image = open_image(as_picture(encoded, "The data source"))
        tag = orientation_of(image)
        if image.format == "TIFF":
            image.load()  # Pillow turns a TIFF itself, and then drops the tag.
        is_sideways = orientation_of(image) >= 5
        return image.size if is_sideways else image.size[::-1], image.info.get(_TURNED_BY, tag)


def is_deep(encoded: Picture) -> bool:
    """Return whether the image is greyscale in 16 bits, 32 bits or floats."""
    return open_image(encoded).mode[0] in "IF"


def has_deep_colour(encoded: Picture) -> bool:
    """Return whether this is a PNG or TIFF in 16-bit colour. Pillow reads its upper 8 bits."""
    tiles = getattr(open_image(encoded), "tile", ())
    return not is_deep(encoded) and any(";16" in str(tile.args) for tile in tiles)


def spans_0_to_1(values: np.ndarray) -> bool:
    """Return whether a float image's white is 1 rather than 255. A few pixels may overshoot."""
    return bool(values.max() <= _MOST_OVERSHOOT and (values > _USUAL_OVERSHOOT).mean() <= 0.01)


def at_white_level(encoded: Picture, white_level: float | None) -> Picture:
    """Apply data.white_level, which leaves 8-bit images as they are."""
    if white_level is None or white_level == 65535 or not is_deep(encoded):
        return encoded
    return stretch(encoded, white_level)


def stretch(encoded: Picture, white_level: float) -> Image.Image:
    """Decode an image with `white_level` as white, as 10 or 12 bits stored in 16 need."""
    with decoding():
        image = open_image(encoded)
        tag, turn = orientation_of(image), _turn(image)
        values = np.nan_to_num(np.asarray(image if is_deep(image) else _as_rgb(image), np.float32))
        picture = Image.fromarray(np.rint(255 / white_level * values).clip(0, 255).astype(np.uint8))
    picture.info[_TURNED_BY] = tag
    return picture if turn is None else picture.transpose(turn)


def as_picture(image: Any, origin: str) -> Picture:
    """Convert uint8 pixels: numpy's (height, width[, 3]) or torch's (1 or 3, height, width)."""
    if isinstance(image, bytes | Image.Image):
        return image
    pixels = np.asarray(image)
    if pixels.ndim == 3 and len(pixels) in (1, 3) and not isinstance(image, np.ndarray):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (1,), (3,)) or pixels.ndim < 2:
        raise UserError(
            f"{origin} gives a {type(image).__name__} of {pixels.dtype} {pixels.shape}. It must "
            "give a PIL image, an image file's bytes or uint8 pixels. Leave ToTensor and Normalize "
            "out: data.mean and data.std are applied on the device."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def decode_boxes(
    encoded: Picture, choose_boxes: ChooseBoxes, least_side: int | None = None
) -> list[np.ndarray]:
    """Decode the chosen boxes, each to uint8 (height, width, 3). The arrays may share memory."""
    if not isinstance(encoded, bytes):
        picture = decode(encoded, least_side)
        return [np.array(picture.crop(box)) for box in choose_boxes(*picture.size)]
    file = io.BytesIO(encoded)
    with decoding():
        image = _open(file)
        is_reduced = least_side and min(image.size) >= 2 * least_side
        if is_reduced or not (frame := _baseline_frame(image, encoded, header_end=file.tell())):
            pixels = np.array(_picture(image, least_side))
            boxes = choose_boxes(pixels.shape[1], pixels.shape[0])
        else:
            boxes = choose_boxes(*image.size)
            rows = min(image.height, max(box[3] for box in boxes) + _CHROMA_REACH)
            pixels = _top_rows(image, encoded, frame, rows)
    return [pixels[top:bottom, left:right] for left, top, right, bottom in boxes]


def _picture(image: Image.Image, least_side: int | None) -> Image.Image:
    if least_side:
        image.draft(None, (least_side, least_side))
    image.load()
    turn = _turn(image)
    image = _as_rgb(image)
    return image if turn is None else image.transpose(turn)


def _top_rows(image: Image.Image, encoded: bytes, frame: int, rows: int) -> np.ndarray:
    """Decode only a JPEG's top rows, by writing a lower height into its frame header."""
    shorter = encoded[:frame] + struct.pack(">H", rows) + encoded[frame + 2 :]
    try:
        # This is the same libjpeg-turbo as Pillow's, but it writes straight into an array.
        return simplejpeg.decode_jpeg(shorter, strict=False)
    except ValueError:  # Let Pillow decide whether the file can be read.
        return np.array(image)


@contextmanager
def decoding() -> Iterator[None]:
    """Turn whatever Pillow raises for a bad file into Undecodable."""
    try:
        yield
    except (MemoryError, Undecodable, Failure):
        raise
    except UnidentifiedImageError as error:
        raise Undecodable("it is in no format that Pillow reads") from error
    except Image.DecompressionBombError as error:
        raise Undecodable(f"it is over the limit of {MAX_PIXELS:,} pixels") from error
    except Exception as error:  # Each of Pillow's plug-ins fails in its own way.
        raise Undecodable(str(error).rstrip(".") or type(error).__name__) from error


@cache
def _formats() -> list[str]:
    """Return the formats to try. EPS is left out, because Pillow would run it in Ghostscript."""
    Image.init()
    return list(dict.fromkeys(["JPEG", "PNG", *(name for name in Image.ID if name != "EPS")]))


def _open(file: io.BytesIO) -> Image.Image:
    image = Image.open(file, formats=_formats())
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return image


def orientation_of(image: Image.Image) -> int:
    with suppress(Exception):  # A viewer shows the picture, whatever is wrong with its EXIF.
        if (tag := image.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
            return tag
    return 1


def turned(image: Image.Image, orientation: int) -> Image.Image:
    """Turn stored pixels upright, as this EXIF tag says."""
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _turn(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose would copy every upright image, and raise on damaged EXIF.
    return _TURNS.get(orientation_of(image))


def _baseline_frame(image: Image.Image, encoded: bytes, header_end: int) -> int | None:
    """Return the offset of the height in a whole, upright, baseline colour JPEG, else None."""
    if image.format != "JPEG" or image.mode != "RGB" or image.info.get("progressive"):
        return None
    if encoded.rfind(_END_OF_IMAGE, header_end) < 0:  # A cut file must fail, whatever the crop.
        return None
    frame = _BASELINE_FRAME + struct.pack(">HH", image.height, image.width)
    # It is found twice if the header holds a preview of the same size.
    if encoded.count(frame, 0, header_end) != 1:
        return None
    return encoded.index(frame) + len(_BASELINE_FRAME) if _turn(image) is None else None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode[0] in "IF":
        image = _as_8_bits(image)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # A viewer also falls back to a plain conversion.
            converted = ImageCms.profileToProfile(
                image, io.BytesIO(profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
            )
            image = converted or image
    if image.has_transparency_data:  # The colour under a transparent pixel is often noise.
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_8_bits(image: Image.Image) -> Image.Image:
    """Scale a deep image. Pillow's `convert` would clip 16-bit grey, and turn 0 to 1 black."""
    values = np.asarray(image)
    if image.mode == "F":
        values = np.nan_to_num(values, posinf=0)
        grey = np.rint(255 * values if spans_0_to_1(values) else values)
    else:
        grey = values >> 8
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey.clip(0, 255).astype(np.uint8))
