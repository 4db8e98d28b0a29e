"""The rows and columns of a table, as spreadsheets, scripts and people save it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from vitscale.data.image_files import IMAGE_SUFFIXES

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
