"""Painting COCO's polygons and run lengths (RLE) into a mask, pixel for pixel as pycocotools does.

COCO numbers pixels down the columns. A shape is held here as its *switches*: the sorted numbers of
the pixels at which that walk enters or leaves it.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from vitscale.config.model import Size

_FINER = 5  # Polygons are traced on a grid that is this much finer than the pixels.
_MOST_TRACED = 2**24  # steps on that grid, for one polygon
_MOST_PAINTED = 2**36  # pixels, from the first to the last of each shape in one image
_MORE, _NEGATIVE, _BITS = 0x20, 0x10, 5  # These describe a character of packed run lengths.


def paint(objects: Iterable[tuple[int, Any]], size: Size) -> np.ndarray:
    """Return a mask with each object's value where it is, and 0 elsewhere.

    An object is its value and its `segmentation`. Where objects overlap, the smaller is on top.
    Raises ValueError if one is malformed.
    """
    shapes = [(value, _parts(outline, size)) for value, outline in objects]
    shapes.sort(key=lambda shape: (-_area(shape[1]), shape[0]))
    in_order = [(value, part) for value, parts in shapes for part in parts if len(part)]
    if sum(part[-1] - part[0] for _, part in in_order) > _MOST_PAINTED:
        raise ValueError(f"together, the image's objects span over {_MOST_PAINTED:,} pixels")
    is_small = all(value < 2**8 for value, _ in shapes)
    mask = np.zeros(size[0] * size[1], np.uint8 if is_small else np.uint16)
    for value, part in in_order:
        is_inside = np.arange(len(part) - 1) % 2 == 0
        mask[part[0] : part[-1]][is_inside.repeat(np.diff(part))] = value
    return np.ascontiguousarray(mask.reshape(size[::-1]).T)


def _parts(outline: Any, size: Size) -> list[np.ndarray]:
    """Return the switches of each part of an object."""
    if isinstance(outline, dict):
        return [_of_runs(outline, size)]
    polygons = outline if isinstance(outline[0], list) else [outline]
    return [_of_polygon(polygon, size) for polygon in polygons]


def _area(parts: list[np.ndarray]) -> int:
    """Count the pixels of the parts' union."""
    runs = np.concatenate([part[: len(part) // 2 * 2].reshape(-1, 2) for part in parts])
    starts, stops = runs[runs[:, 0].argsort()].T
    reached = np.maximum.accumulate(np.append(0, stops))
    return int((reached[1:] - np.maximum(starts, reached[:-1])).sum())


def _of_runs(rle: dict[str, Any], size: Size) -> np.ndarray:
    if tuple(rle["size"]) != tuple(size):
        raise ValueError(f"its RLE has the size {rle['size']}, but its image has {list(size)}")
    counts = rle["counts"]
    lengths = np.array(_unpacked(counts) if isinstance(counts, str) else counts, np.int64)
    pixels = size[0] * size[1]
    if not ((lengths >= 0) & (lengths <= pixels)).all() or lengths.sum() != pixels:
        raise ValueError(f"its run lengths don't add up to its image's {pixels:,} pixels")
    return lengths.cumsum()[: len(lengths) // 2 * 2]  # The first run is outside the object.


def _unpacked(text: str) -> list[int]:
    """Read signed numbers, 5 bits a character. From the fourth on, each adds to that two back."""
    lengths: list[int] = []
    number = shift = 0
    for character in text.encode():
        code = character - ord("0")
        number, shift = number | (code & (_MORE - 1)) << shift, shift + _BITS
        if not 0 <= code < 2 * _MORE or shift > 64:
            raise ValueError("its packed run lengths are damaged")
        if not code & _MORE:
            number -= (1 << shift) if code & _NEGATIVE else 0
            lengths.append(number + (lengths[-2] if len(lengths) > 2 else 0))
            number = shift = 0
    return lengths


def _of_polygon(coordinates: Any, size: Size) -> np.ndarray:
    """Trace the edges on the fine grid, and switch wherever they cross the middle of a column."""
    points = np.array(coordinates, float)
    if points.size % 2 or not (np.abs(points) < _MOST_TRACED).all():
        raise ValueError("a polygon is no list of pairs of coordinates")
    if points.size < 6:
        return np.zeros(0, np.int64)
    x, y = _traced((_FINER * points.reshape(-1, 2) + 0.5).astype(np.int64))
    (steps,) = np.nonzero(x[1:] != x[:-1])
    columns, within = np.divmod(np.minimum(x[steps], x[steps + 1]), _FINER)
    rows = np.ceil((np.minimum(y[steps], y[steps + 1]) + 0.5) / _FINER - 0.5).clip(0, size[0])
    crosses = (within == _FINER // 2) & (columns >= 0) & (columns < size[1])
    return np.sort((columns * size[0] + rows.astype(np.int64))[crosses])


def _traced(corners: np.ndarray) -> np.ndarray:
    """Return the grid points (2, points) along a polygon's edges, from its corners (corners, 2)."""
    spans = np.roll(corners, -1, axis=0) - corners
    is_steep = np.abs(spans[:, 1]) > np.abs(spans[:, 0])
    along = np.where(is_steep, spans[:, 1], spans[:, 0])
    lengths = np.abs(along)
    if lengths.sum() > _MOST_TRACED:
        raise ValueError(f"a polygon's outline is over {_MOST_TRACED // _FINER:,} pixels long")
    edge = np.arange(len(corners)).repeat(lengths + 1)
    step = np.arange(len(edge)) - (np.cumsum(lengths + 1) - lengths - 1)[edge]
    # An edge is rounded from its lower end, so that it is the same in either direction.
    is_reversed = along < 0
    origins = np.where(is_reversed[:, None], corners + spans, corners)
    slopes = np.where(is_reversed[:, None], -spans, spans) / np.maximum(lengths, 1)[:, None]
    step = np.where(is_reversed[edge], lengths[edge] - step, step)
    exact = origins[edge] + slopes[edge] * step[:, None]
    is_across = np.stack([is_steep, ~is_steep], axis=1)[edge]
    return np.where(is_across, exact + 0.5, exact).astype(np.int64).T
