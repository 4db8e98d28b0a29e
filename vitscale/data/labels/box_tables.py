"""Boxes as any format gives them, and a whole set's boxes as a few flat arrays."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from vitscale.config.model import Size
from vitscale.data.labels.legends import UNKNOWN, Legend
from vitscale.store.atomic import staged

USUAL, CROWD, DIFFICULT = range(3)  # Only objects of the usual kind are learned and must be found.
MAX_BOXES = 100_000  # An image may have this many.
MAX_CATEGORY = 2**53

# The corners are x0, y0, x1, y1. The area is NaN unless the file gives one, as COCO's do.
ROW = np.dtype([("corners", "<f8", 4), ("area", "<f8"), ("category", "<i4"), ("kind", "u1")])
_FARTHEST = 1e9


class Object(NamedTuple):
    corners: tuple[float, float, float, float]
    category: int | str  # It is an id or a name.
    kind: int = USUAL
    area: float = np.nan


class Annotation(NamedTuple):
    """What a file says of one image."""

    objects: Sequence[Object] = ()
    size: Size | None = None  # The corners are in the pixels of an image of this size.
    image_id: int | str | None = None


def checked_corners(*values: str | float) -> tuple[float, float, float, float]:
    """Return four finite numbers, or raise ValueError."""
    if len(values) != 4:
        raise ValueError(f"a box has {len(values)} numbers, and not 4")
    a, b, c, d = map(float, values)
    if not abs(a) + abs(b) + abs(c) + abs(d) < _FARTHEST:
        raise ValueError(f"a box has the numbers {a:g}, {b:g}, {c:g} and {d:g}")
    return a, b, c, d


def stated_area(written: str | float | None) -> float:
    """Return an object's area, or NaN for a placeholder such as 0 or -1."""
    return area if 0 < (area := float(written or 0)) < _FARTHEST else np.nan


def areas_of(corners: np.ndarray) -> np.ndarray:
    """Return the areas of boxes (..., 4). One whose corners are the wrong way round has none."""
    return (corners[..., 2:] - corners[..., :2]).clip(min=0).prod(axis=-1)


@dataclass(frozen=True, eq=False)
class BoxTable:
    """The boxes of many images. They are in arrays, which forked workers share without copying."""

    rows: np.ndarray  # Each box has a ROW, whose category is a row of the legend.
    starts: np.ndarray  # Image n has the rows from starts[n] to starts[n + 1].
    sizes: np.ndarray  # They are (images, 2): the height and the width, or zeros if unknown.
    image_ids: np.ndarray  # Each is JSON.
    legend: Legend  # It has the categories' ids, their names, or both.

    @classmethod
    def of(cls, images: Iterable[Annotation], legend: Legend = UNKNOWN) -> Self:
        """Collect the images' boxes. Without a legend, their categories are listed in order."""
        images = list(images)
        objects = list(chain.from_iterable(image.objects for image in images))
        if not legend.classes:
            legend = _legend_of({each.category for each in objects})
        numbers = {key: n for keys in (legend.ids, legend.names) for n, key in enumerate(keys)}
        rows = np.empty(len(objects), ROW)
        rows["corners"] = np.array([each.corners for each in objects]).reshape(-1, 4)
        rows["area"] = [each.area for each in objects]
        rows["category"] = [numbers[each.category] for each in objects]
        rows["kind"] = [each.kind for each in objects]
        return cls(
            rows,
            _starts([len(image.objects) for image in images]),
            np.array([image.size or (0, 0) for image in images], np.int64).reshape(-1, 2),
            np.array([json.dumps(image.image_id) for image in images], "S"),
            legend,
        )

    @classmethod
    def joined(cls, tables: Sequence["BoxTable"]) -> Self:
        """Join tables that have the same legend."""
        return cls(
            np.concatenate([table.rows for table in tables]),
            _starts(np.concatenate([table.counts for table in tables])),
            np.concatenate([table.sizes for table in tables]),
            np.concatenate([table.image_ids for table in tables]),
            tables[0].legend,
        )

    @property
    def counts(self) -> np.ndarray:
        return np.diff(self.starts)

    @property
    def owners(self) -> np.ndarray:
        """The image of each row."""
        return np.arange(len(self.sizes)).repeat(self.counts)

    @property
    def inside(self) -> np.ndarray:
        """Each row's corners, cut to its image."""
        return self.rows["corners"].clip(0, np.tile(self.sizes[self.owners, ::-1], 2))

    @property
    def is_learned(self) -> np.ndarray:
        """Whether training uses each row."""
        return (self.rows["kind"] == USUAL) & (areas_of(self.inside) > 0)

    def rows_of(self, image: int) -> np.ndarray:
        return self.rows[self.starts[image] : self.starts[image + 1]]

    def image_id(self, image: int) -> int | str | None:
        return json.loads(self.image_ids[image])

    def take(self, images: np.ndarray) -> Self:
        """Return the table of these images, in this order."""
        counts = self.counts[images]
        starts = _starts(counts)
        rows = np.arange(starts[-1]) + (self.starts[images] - starts[:-1]).repeat(counts)
        sizes, ids = self.sizes[images], self.image_ids[images]
        return replace(self, rows=self.rows[rows], starts=starts, sizes=sizes, image_ids=ids)

    def renumbered(self, numbers: Sequence[int], legend: Legend) -> Self:
        """Give each category its row in another legend. The objects of a -1 are left out."""
        rows = self.rows.copy()
        rows["category"] = np.array(numbers, np.int32)[rows["category"]]
        is_kept = rows["category"] >= 0
        starts = _starts(is_kept)[self.starts]
        return replace(self, rows=rows[is_kept], starts=starts, legend=legend)

    def save(self, path: Path, names: Sequence[str] = ()) -> None:
        """Write the table to the cache, with its images' names if they are needed to pair them."""
        about = json.dumps([self.legend.ids, self.legend.names, names]).encode()
        arrays = self.rows, self.starts, self.sizes, self.image_ids, np.frombuffer(about, "u1")
        with staged(path) as draft, draft.open("wb") as file:
            np.savez(file, *arrays)

    @classmethod
    def load(cls, path: Path) -> tuple[Self, list[str]]:
        with np.load(path) as arrays:
            rows, starts, sizes, image_ids, about = arrays.values()
        ids, classes, names = json.loads(about.tobytes())
        return cls(rows, starts, sizes, image_ids, Legend(tuple(ids), tuple(classes))), names


def _starts(counts: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def _legend_of(categories: set[int | str]) -> Legend:
    ids = sorted(each for each in categories if isinstance(each, int))
    names = sorted(each for each in categories if isinstance(each, str))
    if ids and names:
        raise ValueError(f"some classes are numbers, as {ids[0]} is, and some are names")
    return Legend(tuple(ids), tuple(names))
