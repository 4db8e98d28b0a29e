"""A picture of samples with their labels, to see at a glance that the two belong together."""

import random
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont, ImageOps

from vitscale.data.decoding import Undecodable, decode
from vitscale.data.samples import Samples
from vitscale.errors import UserError

_COLUMNS, _ROWS = 8, 6
_SIDE, _CAPTION, _GAP = 160, 34, 6


def write_contact_sheet(samples: Samples, path: Path) -> None:
    """The same samples each time, in the order of their classes."""
    chosen = random.Random(0).sample(range(len(samples)), min(len(samples), _COLUMNS * _ROWS))
    chosen.sort(key=lambda sample: (samples.label(sample), sample))
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    rows = -(-len(chosen) // _COLUMNS)
    sheet = Image.new("RGB", (_GAP + _COLUMNS * width, _GAP + rows * height), "white")
    for place, sample in enumerate(chosen):
        row, column = divmod(place, _COLUMNS)
        sheet.paste(_cell(samples, sample), (_GAP + column * width, _GAP + row * height))
    try:
        sheet.save(path)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Can't write the contact sheet {path}: {error}") from error


def _cell(samples: Samples, sample: int) -> Image.Image:
    cell = Image.new("RGB", (_SIDE, _SIDE + _CAPTION), "white")
    pen = ImageDraw.Draw(cell)
    try:
        picture = decode(samples.read(sample))
        size = [max(1, _SIDE * side // max(picture.size)) for side in picture.size]
        cell.paste(ImageOps.pad(picture.resize(size), (_SIDE, _SIDE), color="lightgrey"))
    except Undecodable:
        pen.text((_GAP, _SIDE // 2), "can't be decoded", "red")
    label = samples.label(sample)
    name = samples.classes.name(label) if label >= 0 else "no label"
    pen.text((0, _SIDE + 2), name[:40], "black", ImageFont.load_default(14))
    key = samples.key(sample)[-28:].encode("ascii", "replace").decode()
    pen.text((0, _SIDE + 20), key, "grey", ImageFont.load_default(10))
    return cell
