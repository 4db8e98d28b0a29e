"""Drawing a mask or boxes over an image, with a colour for each class."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_OPACITY = 0.55
_GOLDEN_RATIO = 0.618034  # Steps of this length keep any run of hues far apart.


def palette(classes: int, colours: Sequence[str] = ()) -> np.ndarray:
    """Return each class's colour as uint8 (classes, 3): the given ones, like ff8000, or our own."""
    if colours:
        return np.array([list(bytes.fromhex(colour)) for colour in colours], np.uint8)
    hsv = (
        (0.6 + n * _GOLDEN_RATIO, (0.9, 0.55)[n // 3 % 2], (1, 0.9, 0.7)[n % 3])
        for n in range(classes)
    )
    return (255 * np.array([colorsys.hsv_to_rgb(h % 1, s, v) for h, s, v in hsv])).astype(np.uint8)


def overlay(picture: Image.Image, mask: np.ndarray, colours: np.ndarray) -> Image.Image:
    """Tint the picture by a mask of class numbers, which is resized to fit it.

    Numbers beyond `colours` are ignored pixels, and stay as they are.
    """
    mask = resize_mask(mask, picture.size)
    tint = Image.fromarray(colours.take(mask, axis=0, mode="clip"))
    opacity = (mask < len(colours)) * np.uint8(255 * _OPACITY)
    return Image.composite(tint, picture, Image.fromarray(opacity))


def draw_boxes(
    picture: Image.Image, corners: np.ndarray, colours: np.ndarray, captions: Sequence[str] = ()
) -> Image.Image:
    """Return a copy with boxes (n, 4), each in its colour (n, 3). The first ones lie on top."""
    picture, longest = picture.copy(), max(picture.size)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(max(10, longest // 50))
    corners = corners.clip(0, np.tile(picture.size, 2) - 1)
    for number in reversed(range(len(corners))):
        (x0, y0, x1, y1), colour = corners[number].tolist(), tuple(colours[number].tolist())
        pen.rectangle((x0, y0, max(x0, x1), max(y0, y1)), None, colour, 1 + longest // 400)
        if captions:
            caption = " ".join(captions[number].split())[:60].encode(errors="replace").decode()
            pen.rectangle((x0, y0, *pen.textbbox((x0 + 1, y0), caption, font)[2:]), colour)
            pen.text((x0 + 1, y0), caption, "black" if colour[1] > 128 else "white", font)
    return picture


def resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize to (width, height) by the nearest pixels."""
    return np.asarray(Image.fromarray(mask).resize(size, Image.Resampling.NEAREST))
