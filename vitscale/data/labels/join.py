"""Finding an image's row in a label table, however the table spells its name."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import compress, product
from typing import NamedTuple

import numpy as np

from vitscale.data.io.images import has_image_suffix
from vitscale.data.io.paths import StoragePath
from vitscale.data.io.text import composed
from vitscale.data.labels.tables import Table, read_list

_CONFLICT = -1

Spelling = Callable[[str], str]


class NoLabel(Exception):
    """The reason why an image has no label. The message continues from the image's name."""


class NoRow(NoLabel):
    """The table has no row for the image."""


class Lookup:
    """Matches images to rows. An exact name beats a loose one, and a long path a short one."""

    def __init__(self, table: Table, name: str, is_exact: bool = False) -> None:
        self._is_exact = is_exact
        self.table = table
        self.name = name
        self.used = np.zeros(len(table.keys), dtype=bool)
        self._rows = cache(self._index)  # Most tables need only one of the six indexes.

    def join(self, images: Iterable[tuple[str, ...]]) -> list[str | NoLabel]:
        """Return each image's label, or the reason why it has none.

        An image is given as its shard or folder, by which a table may tell equal keys apart, and
        then its name. A packed image has two names, of which the first with a row counts.
        """
        labels: list[str | NoLabel] = []
        for container, *names in images:
            label: str | NoLabel = NoRow(f"has no row in {self.name}.")
            for name in dict.fromkeys(names):
                if (row := self._find(composed(name), composed(container))) is not None:
                    label = self._take(row, f"{container}/{name}")
                    break
            labels.append(label)
        return labels

    def _take(self, row: int, path: str) -> str | NoLabel:
        if row == _CONFLICT:
            hint = "If it has all of those classes, set data.task to multi_label."
            return NoLabel(f"has several rows in {self.name}, with different labels. {hint}")
        if self.used[row]:
            return NoLabel(
                f"shares the row {self.table.keys[row]!r} of {self.name} with another image. "
                f"Tell them apart with the folder or shard, as in {path}."
            )
        self.used[row] = True
        if not self.table.labels[row]:
            hint = "If that stands for no class, set data.task to multi_label."
            return NoLabel(f"has an empty label in {self.name}. {hint}")
        return self.table.labels[row]

    def unused(self) -> tuple[int, str]:
        """Return the number of rows that have matched no image so far, and the first one's key."""
        return int((~self.used).sum()), self.table.keys[int(self.used.argmin())]

    def _find(self, image: str, container: str) -> int | None:
        qualified = f"{container}/{image}"
        for spelling in _SPELLINGS[:1] if self._is_exact else _SPELLINGS:
            rows = self._rows(spelling, False)
            for path in _tails(spelling(qualified)):
                if path in rows:
                    return rows[path]
        if self._is_exact:
            return None
        # The table's paths may start higher up than the image's.
        for path, spelling in product((qualified, image), _SPELLINGS):
            if (row := self._rows(spelling, True).get(spelling(path))) is not None:
                return row
        return None

    def _index(self, spelling: Spelling, by_tails: bool) -> dict[str, int]:
        rows: dict[str, int] = {}
        labels = self.table.labels
        for row, key in enumerate(self.table.keys):
            whole, *tails = _tails(spelling(_as_path(key)))
            for path in tails if by_tails else [whole]:
                first = rows.setdefault(path, row)
                if first != _CONFLICT and labels[first] != labels[row]:
                    rows[path] = _CONFLICT
        return rows


class Listing(NamedTuple):
    """What a list of images says of a set's."""

    rows: list[str | NoLabel]  # An image that isn't listed has NoRow.
    note: str
    lack: str | None  # It is a message, if the list has images that the set hasn't.

    @property
    def is_listed(self) -> list[bool]:
        return [isinstance(row, str) for row in self.rows]


def join_list(
    path: StoragePath, key_column: str | None, images: list[tuple[str, str]], place: object
) -> Listing:
    """Find the images in a list. If all its names are exact, 1.png in it doesn't name 1.jpg too."""
    for keys in read_list(path, key_column):
        table = Table(keys, ["listed"] * len(keys))
        rows = (lookup := Lookup(table, str(path), is_exact=True)).join(images)
        if not lookup.used.all():
            rows = (lookup := Lookup(table, str(path))).join(images)
        if 2 * (count := int(lookup.used.sum())) >= len(keys):
            break
    note, lack = f"{path} lists {count:,} of the {len(images):,} images.", None
    if missing := set(keys[bool(count) :]) - set(compress(keys, lookup.used)):  # Skip a title.
        lack = (
            f"{path} lists {len(missing):,} images, such as {min(missing)!r}, that {place} lacks."
        )
    return Listing(rows, note, lack)


def _as_path(key: str) -> str:
    return posixpath.normpath(key.replace("\\", "/").lstrip("/")).replace(".tar/", "/")


def _tails(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]


def _without_suffix(path: str) -> str:
    return (path.rpartition(".")[0] or path) if has_image_suffix(path) else path


def _loosely(path: str) -> str:
    """Ignore case, suffix and number format: spreadsheets turn 00012 into 12, or 12.0."""
    return re.sub(r"(?<![^/])0*(\d+)(?:\.0)?$", r"\1", _without_suffix(path).casefold())


_SPELLINGS: tuple[Spelling, ...] = (str, _without_suffix, _loosely)
