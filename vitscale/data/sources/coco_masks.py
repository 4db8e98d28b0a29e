"""Masks that are painted from a COCO file. The file is parsed once, into the cache."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vitscale.data.io.cache import digest, make_once, version_of
from vitscale.data.io.images import MAX_PIXELS, size_and_orientation
from vitscale.data.io.paths import StoragePath
from vitscale.data.labels.class_lists import told_apart
from vitscale.data.labels.coco import Coco, read_coco
from vitscale.data.labels.legends import BACKGROUND, MAX_ID, Legend
from vitscale.data.labels.mask_files import BadMask
from vitscale.data.labels.outlines import paint
from vitscale.data.problems import printable
from vitscale.data.sources.base import DataSource
from vitscale.data.sources.field_stores import PairedStore
from vitscale.data.sources.index import index_folder
from vitscale.errors import UserError
from vitscale.store.atomic import staged

_VERSION = 1  # Raise this when the cached files change. It is part of their names.


class CocoMasks(PairedStore):
    """Each category is a class, and what no object covers is the class background, with id 0."""

    def __init__(self, source: DataSource, file: StoragePath) -> None:
        self._cached = _parsed(file)
        index = json.loads(self._cached.with_suffix(".json").read_bytes())
        super().__init__(source, str(file), index["names"], None)
        self.legend = Legend(tuple(index["ids"]), tuple(index["classes"]))
        self._starts = np.array(index["starts"], np.int64)
        self._lines = np.memmap(self._cached, np.uint8, "r")

    def request(self, samples: Sequence[int]) -> list[Callable[[], Any]]:
        return [partial(self._painted, sample) for sample in samples]

    def name(self, sample: int) -> str:
        return f"of {printable(self.stored_name(self.chosen[sample]))} in {self.place}"

    def sizes(self) -> None:
        return None

    @property
    def identity(self) -> str | None:
        return self.source.identity and f"{self.source.identity} {self._cached.name}"

    def _painted(self, sample: int) -> np.ndarray:
        start, stop = self._starts[self.chosen[sample] :][:2]
        size, objects = json.loads(self._lines[start:stop].tobytes())
        size, turn = (size, 1) if size else size_and_orientation(self.source.read(sample))
        if turn > 1:
            raise BadMask("has no width and height, which would show if it follows the EXIF turn.")
        if size[0] * size[1] > MAX_PIXELS:
            raise BadMask(f"is over the limit of {MAX_PIXELS:,} pixels.")
        try:
            if not all(outline and any(outline) for _, outline in objects):
                raise BadMask("has an object with no polygon or RLE. A box alone gives no mask.")
            return paint(objects, size)
        except (ValueError, TypeError, LookupError, OverflowError) as error:
            raise BadMask(f"has an object that can't be painted: {error}.") from error


def _parsed(file: StoragePath) -> Path:
    """Return the cached file that has a line for each image. An index lies beside it."""
    path = index_folder() / f"coco-{digest(_VERSION, version_of(file))}.lines"
    index = path.with_suffix(".json")
    make_once([path, index], partial(_write, file, path, index))
    return path


def _write(file: StoragePath, path: Path, index: Path) -> None:
    coco = read_coco(file)
    if not any(image.objects for image in coco.images):
        raise UserError(f"{file} has no annotations, so it gives no masks.")
    values, names = _classes(coco)
    starts = [0]
    with staged(path) as draft, draft.open("wb") as lines:
        for _, size, objects, _ in coco.images:
            outlines = [(values[each["category_id"]], each.get("segmentation")) for each in objects]
            line = json.dumps([size, outlines], separators=(",", ":"))
            starts.append(starts[-1] + lines.write(f"{line}\n".encode()))
    content = {"names": [image.file_name for image in coco.images], "starts": starts}
    content |= {"ids": list(names), "classes": told_apart(names.values())}
    with staged(index) as draft:
        draft.write_text(json.dumps(content))


def _classes(coco: Coco) -> tuple[dict[int, int], dict[int, str]]:
    """Return each category's value in the masks, and each value's name.

    Categories keep their ids if they can. If one has the background's 0, all count from 1.
    """
    backgrounds = [c for c in coco.categories if c.name.strip("_").lower() == BACKGROUND]
    kept = [c for c in coco.without_headings() if c not in backgrounds]
    ids_fit = all(0 < category.id < MAX_ID for category in kept)
    values = {c.id: c.id if ids_fit else number for number, c in enumerate(kept, 1)}
    names = {0: BACKGROUND} | {values[category.id]: category.name for category in kept}
    return values | {category.id: 0 for category in backgrounds}, names
