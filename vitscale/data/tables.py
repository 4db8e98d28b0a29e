"""Label tables, as spreadsheets, scripts and people save them."""

import csv
import io
import itertools
import posixpath
import re
import tarfile
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from vitscale.config import DataConfig
from vitscale.data.images import IMAGE_SUFFIXES, has_image_suffix
from vitscale.data.remote import composed, read_text
from vitscale.data.storage import StoragePath
from vitscale.errors import UserError, missing_extra

_SEPARATORS = "\t;,|"
_SAMPLED_CHARACTERS = 2**16
_SUFFIXES = "|".join(map(re.escape, IMAGE_SUFFIXES))
_NAME_THEN_REST = re.compile(rf"(.+?(?:{_SUFFIXES}))\s+(.+)", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and without the empty ones at the end


def read_rows(text: str) -> Iterator[Row]:
    """Those that hold anything."""
    start = text[:_SAMPLED_CHARACTERS]
    separator = max(_SEPARATORS, key=lambda separator: _agreement(start, separator))
    if 2 * _agreement(start, separator) < sum(1 for _ in _sample(_spaced(start))):
        return _spaced(text)
    return _separated(text, separator)


def _agreement(start: str, separator: str) -> int:
    """How many rows have the commonest width above 1."""
    widths = Counter(len(row.cells) for row in _sample(_separated(start, separator)))
    return max((rows for width, rows in widths.items() if width > 1), default=0)


def _sample(rows: Iterator[Row]) -> Iterator[Row]:
    """Without comments, and the empty rows that a spreadsheet writes as separators alone."""
    cells = (row for row in rows if row.cells[0][:1] != "#" and "".join(row.cells).strip(",;|"))
    return islice(cells, 200)


def _separated(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(reader.line_num, cells)


def _spaced(text: str) -> Iterator[Row]:
    """A file's name may hold spaces if its suffix ends it, and so may a label without numbers."""
    for number, line in enumerate(map(str.strip, io.StringIO(text, newline=None)), start=1):
        if line.startswith('"'):
            (cells,) = csv.reader([line], delimiter=" ", skipinitialspace=True)
        elif named := _NAME_THEN_REST.fullmatch(line):
            words = named[2].split()
            is_numbers = any(re.fullmatch(r"[-+\d.]+", word) for word in words)
            cells = [named[1], *(words if is_numbers else [named[2]])]
        else:
            cells = line.split()
        if cells:
            yield Row(number, cells)


# Which column of a table names the image, and which its class.

# In lower case and without punctuation. The earlier of two wins.
_KEY_TITLES = (
    *("filepath", "imagepath", "path", "filename", "file", "fname", "imagename", "imagefile"),
    *("image", "img", "photo", "picture", "imageid", "imgid", "photoid", "key", "id", "name"),
    "sample",
)
_LABEL_TITLES = {
    *("label", "labels", "labelid", "labelname", "class", "classid", "classname", "classindex"),
    *("cls", "category", "categoryid", "target", "wnid", "synset", "predictionstring"),
}
_TITLES = {*_KEY_TITLES, *_LABEL_TITLES, "index"}
_NUMBERED = re.compile(r"(?:.*/)?(\d{1,30})(?:\.0)?")


class Unclear(Exception):
    pass


class Asked(NamedTuple):
    """The columns that the user has named, by title or by number."""

    key: str | None = None
    label: str | None = None

    @classmethod
    def of(cls, data: DataConfig) -> "Asked":
        return cls(data.key_column, data.label_column)


def is_header(cells: list[str], asked: Asked) -> bool:
    """A header that isn't known for one does no harm: it is a row that names no image."""
    titles = set(map(folded, cells))
    if len(cells) < 2 or cells[0] == "#" or any(map(has_image_suffix, cells)):
        return False
    if named := {folded(column) for column in asked if column and not column.isdecimal()}:
        return bool(named & titles)
    is_prose = len(titles) > 2 and len(titles & _TITLES) < 2
    has_number = any(title.isdecimal() for title in titles)
    return not (is_prose or has_number) and not titles.isdisjoint(_TITLES)


def choose_columns(body: list[list[str]], titles: list[str], asked: Asked) -> tuple[int, int]:
    """The key's and the label's."""
    columns = list(zip(*body, strict=True))
    shown, width = titles or body[0], max(len(columns), len(titles))
    used = [n for n, column in enumerate(columns) if any(column) and (not titles or titles[n])]
    given_key = _asked_column(asked.key, titles, width, "data.key_column")
    label = _asked_column(asked.label, titles, width, "data.label_column")
    key = _likely_key(columns, titles, used, label) if given_key is None else given_key
    if label is None:
        label = _only_label(titles, [n for n in used if n != key], key, shown)

    # Numbered images would match a column of row numbers as well as their own.
    if given_key is None and key < len(columns) and (numbers := _as_numbered(columns[key])):
        for rival in set(used) - {key, label}:
            if not _is_label(titles, rival) and _as_numbered(columns[rival]) not in ([], numbers):
                raise _which(f"of {shown[key]} and {shown[rival]} names the image", "key")
    return key, label


def folded(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _likely_key(
    columns: list[tuple[str, ...]], titles: list[str], used: list[int], label: int | None
) -> int:
    filled = [n for n, column in enumerate(columns) if any(column)]
    files = [n for n in filled if 2 * sum(map(has_image_suffix, columns[n])) > len(columns[n])]
    titled = [titles.index(title) for title in _KEY_TITLES if title in titles]
    others = [n for n in used if not _is_label(titles, n)]
    distinct = [n for n in others if len(set(columns[n])) == len(columns[n])]
    distinct.sort(key=lambda n: titles[n : n + 1] == ["index"])
    return next((n for n in files + titled + distinct + others + filled if n != label), 0)


def _only_label(titles: list[str], others: list[int], key: int, shown: list[str]) -> int:
    labelled = [n for n in range(len(titles)) if _is_label(titles, n) and n != key]
    for choice in [n for n in labelled if titles[n] == "label"], labelled, others:
        if len(choice) == 1:
            return choice[0]
    raise _which(f"of {', '.join(shown)} holds the label", "label")


def _is_label(titles: list[str], column: int) -> bool:
    return column < len(titles) and titles[column] in _LABEL_TITLES


def _as_numbered(cells: tuple[str, ...]) -> list[int]:
    """Empty unless each cell is a number of its own."""
    numbers = [int(match[1]) for cell in cells if (match := _NUMBERED.fullmatch(cell))]
    return numbers if len(set(numbers)) == len(cells) else []


def _asked_column(asked: str | None, titles: list[str], width: int, setting: str) -> int | None:
    if asked is None:
        return None
    if folded(asked) in titles:
        return titles.index(folded(asked))
    if asked.isdecimal() and 1 <= int(asked) <= width:
        return int(asked) - 1
    raise Unclear(f"it has no column {asked!r} ({setting})")


def _which(question: str, role: str) -> Unclear:
    return Unclear(
        f"it is not clear which column {question}. "
        f"Give its title, or its number from 1, as data.{role}_column"
    )


# ImageNet's validation labels, from ILSVRC2012_devkit_t12.tar.gz.


def read_devkit(place: StoragePath) -> tuple[list[str], list[str]]:
    """Each image's name and WordNet id. The devkit's own ids follow meta.mat, not their order."""
    try:
        from scipy.io import loadmat
    except ImportError as error:
        raise missing_extra(f"Reading {place}", "devkit", "scipy") from error

    archive = io.BytesIO(place.content())
    try:
        with tarfile.open(fileobj=archive) as tar:
            meta = loadmat(io.BytesIO(_member(tar, "data/meta.mat")), squeeze_me=True)
            truth = _member(tar, "data/ILSVRC2012_validation_ground_truth.txt").split()
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in meta["synsets"]}
        labels = [wnids[int(number)] for number in truth]
    except (tarfile.TarError, EOFError, OSError, ValueError, LookupError) as error:
        raise UserError(f"{place} is not a whole devkit of ILSVRC2012: {error}") from error
    return [f"ILSVRC2012_val_{n:08d}.JPEG" for n in range(1, len(labels) + 1)], labels


def _member(tar: tarfile.TarFile, ending: str) -> bytes:
    for info in tar:
        if info.name.endswith(ending) and (file := tar.extractfile(info)):
            return file.read()
    raise ValueError(f"it has no {ending}")


# A table of images and their labels.

_ROWS_STUDIED = 200


class Table(NamedTuple):
    keys: list[str]
    labels: list[str]  # empty where a row has none


def read_table(place: StoragePath, asked: Asked) -> Table:
    if "devkit" in place.name.lower() and place.name.lower().endswith((".tar.gz", ".tgz", ".tar")):
        return Table(*read_devkit(place))
    try:
        return _parse(composed(read_text(place)), asked)
    except (csv.Error, Unclear) as error:
        raise UserError(f"Can't read the labels in {place}: {error}.") from error


def _parse(text: str, asked: Asked) -> Table:
    rows = read_rows(text)
    first = list(islice(rows, _ROWS_STUDIED))
    header = next((row for row in first[:20] if is_header(row.cells, asked)), None)
    if not header and len(first) > 1 and not first[0].cells[0] and first[1].cells[0].isdecimal():
        header = first[0]  # pandas and R write their row numbers under an empty title
    first = first[first.index(header) + 1 :] if header else first
    widths = Counter(len(row.cells) for row in first if len(row.cells) > 1)
    if not widths:
        raise Unclear(
            "it needs rows with two columns, an image's name and its label. For ImageNet's "
            "ground truth, give the whole devkit archive, or LOC_val_solution.csv"
        )
    width = max(widths, key=lambda width: (widths[width], -width))
    body = [row.cells for row in first if len(row.cells) == width]
    titles = [folded(cell) for cell in header.cells] if header else []
    if header and len(titles) < width:
        raise Unclear(f"the header has {len(titles)} columns, but most rows have {width}")
    key, label = choose_columns(body, titles, asked)
    width = max(width, len(titles))

    table = Table([], [])
    for line, cells in chain(first, rows):
        if len(cells) > width and table.keys and not cells[0].startswith("#"):
            raise Unclear(
                f"line {line:,} has {len(cells)} columns where others have {width}. "
                "Put quotes round a name that holds the separator"
            )
        if key < len(cells) <= width and cells[key]:
            text = cells[label] if label < len(cells) else ""
            is_kaggles = titles[label : label + 1] == ["predictionstring"]  # boxes follow the id
            table.keys.append(cells[key])
            table.labels.append(text.partition(" ")[0] if is_kaggles else text)
    if not table.keys:
        raise Unclear(f"column {key + 1}, which should name the images, is empty")
    return table


# Finding an image's row in a label table, however the table spells its name.

_CONFLICT = -1

Spelling = Callable[[str], str]


class NoLabel(Exception):
    """Its message goes on from the image's name."""


class Lookup:
    """Each row labels one image. An exact name wins over a loose one, a long path over a short."""

    def __init__(self, table: Table, name: str) -> None:
        self.table = table
        self.name = name
        self.used = np.zeros(len(table.keys), dtype=bool)
        self._rows = cache(self._index)  # most tables need only one of the six

    def label(self, image: str, container: str) -> str:
        """`container` is the shard or folder, with which a table may tell equal keys apart."""
        row = self._find(composed(image), composed(container))
        if row is None:
            raise NoLabel(f"has no row in {self.name}.")
        if row == _CONFLICT:
            raise NoLabel(f"has several rows in {self.name}, with different labels.")
        if self.used[row]:
            raise NoLabel(
                f"shares the row {self.table.keys[row]!r} of {self.name} with another image. "
                f"Tell them apart with the folder or shard, as in {container}/{image}."
            )
        self.used[row] = True
        if not self.table.labels[row]:
            raise NoLabel(f"has an empty label in {self.name}.")
        return self.table.labels[row]

    def unused(self) -> tuple[int, str]:
        """How many rows name no image so far, and the key of the first."""
        return int((~self.used).sum()), self.table.keys[int(self.used.argmin())]

    def _find(self, image: str, container: str) -> int | None:
        qualified = f"{container}/{image}"
        for spelling in _SPELLINGS:
            rows = self._rows(spelling, False)
            for path in _tails(spelling(qualified)):
                if path in rows:
                    return rows[path]
        # The table's paths may start higher up than the image's.
        for path, spelling in itertools.product((qualified, image), _SPELLINGS):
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


def _as_path(key: str) -> str:
    return posixpath.normpath(key.replace("\\", "/").lstrip("/")).replace(".tar/", "/")


def _tails(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.partition("/")[2]


def _without_suffix(path: str) -> str:
    return (path.rpartition(".")[0] or path) if has_image_suffix(path) else path


def _loosely(path: str) -> str:
    """A spreadsheet turns the key 00012 into 12, and pandas may turn that into 12.0."""
    return re.sub(r"(?<![^/])0*(\d+)(?:\.0)?$", r"\1", _without_suffix(path).casefold())


_SPELLINGS: tuple[Spelling, ...] = (str, _without_suffix, _loosely)
