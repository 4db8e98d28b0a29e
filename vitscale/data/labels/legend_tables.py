"""Reading data.classes for masks: the classes' names, with their ids or colours if it has them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from vitscale.data.io.paths import StoragePath
from vitscale.data.io.text import as_text, composed
from vitscale.data.labels.class_lists import told_apart
from vitscale.data.labels.file_formats import format_of
from vitscale.data.labels.legends import MAX_ID, Legend
from vitscale.errors import UserError
from vitscale.store.json_files import parse_json

Row = Mapping[str, Any]  # It has a name, and may have an id and a colour.

_MOST_BYTES, _LONGEST_LINE, _LINES_ABOVE_TITLES = 2**24, 2000, 3
_TITLES = {  # Where a table has several titles of one part, the earliest here is taken.
    "name": ("name", "classname", "labelname", "title", "readable", "class", "category", "label"),
    "id": ("id", "classid", "labelid", "pixelvalue", "value", "index", "idx", "class", "label"),
    "colour": ("color", "colour", "rgb", "colorrgb", "rgbvalues", "hex", "hexcolor", "colorcode"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
}
_TITLE_OF_NAMES = re.compile(r"(?i)((class|label|category)[ _]?)?names?:?|class(es)?:?|labels:?")
_LISTS = ("id2label", "classes", "labels", "categories")

# A run of separators is taken whole, so a long line can't be split in very many ways.
_GAP, _END = r"(?<![\s,;:=|])[\s,;:=|]++", r"(?:(?<![\s,;:])[\s,;:]++)?"
_ID, _NAME = r"(?P<id>-?\d{1,9})", r"""["']?(?P<name>[\W\d]*+[^\W\d].*?)["']?"""
_COLOUR = r"""["'(\[]{0,3}(?P<colour>#[0-9a-fA-F]{6}|\d{1,3}(?:[\s,;]+\d{1,3}){2})["')\]]*"""
_WITH_COLOURS = [
    *((_ID, _NAME, _COLOUR), (_ID, _COLOUR, _NAME), (_NAME, _ID, _COLOUR), (_COLOUR, _NAME, _ID)),
    *((_COLOUR, _NAME), (_NAME, _COLOUR)),
]


def read_legend(path: StoragePath) -> Legend:
    """Read a list of names, or a table of names with ids, colours or both, as text or JSON."""
    content = path.content()
    try:
        if len(content) > _MOST_BYTES:
            raise ValueError(f"it is over the limit of {_MOST_BYTES >> 20} MiB")
        if (kind := format_of(path, content)) not in (None, "JSON"):
            raise ValueError(f"it is {kind}")
        text = as_text(path, content)
        return _legend(_rows_in_json(parse_json(text.encode())) if kind else _rows_in_text(text))
    except UserError:
        raise
    except (ValueError, csv.Error) as error:
        raise UserError(
            f"Can't read the classes in {path}: {error}. Give a name on each line, or a CSV file "
            "with the columns name and id, or name, r, g and b."
        ) from error


def _legend(rows: list[Row]) -> Legend:
    rows = [row for row in rows if row["name"] != "__ignore__"]  # labelme's lists start with it.
    if not rows:
        raise ValueError("it lists none")
    ids = tuple(_id(row["id"]) for row in rows if row.get("id") not in (None, ""))
    colours = tuple(_colour(row["colour"]) for row in rows if row.get("colour") not in (None, ""))
    for part, values in ("id", ids), ("colour", colours):
        if len(values) not in (0, len(rows)):
            raise ValueError(f"only some classes have their {part}")
    # Classes may look alike if their ids tell them apart.
    for value, count in Counter(ids or colours).most_common(1):
        if count > 1:
            raise ValueError(f"two classes have the {'id' if ids else 'colour'} {value}")
    names = told_apart(composed(str(row["name"]).strip()) for row in rows)
    order = sorted(range(len(rows)), key=ids.__getitem__) if ids else range(len(rows))
    return Legend(ids, tuple(names), colours).rows(order)


def _id(written: Any) -> int:
    if not re.fullmatch(r"-?\d{1,5}(\.0)?", str(written).strip()) or float(written) > MAX_ID:
        raise ValueError(f"the id {written!r} is no whole number up to {MAX_ID:,}")
    return int(float(written))


def _colour(written: Any) -> str:
    if found := re.fullmatch(r"#?([0-9a-f]{6})(ff)?", str(written).strip().lower()):
        return found[1]
    parts = re.findall(r"[-\d.]+", str(written))
    if len(parts) not in (3, 4) or not all(p.isdecimal() and int(p) < 256 for p in parts[:3]):
        raise ValueError(f"the colour {written!r} is neither like #ff8000 nor like 255,128,0")
    return bytes(map(int, parts[:3])).hex()


def _by_titles(cells: Iterable[tuple[str, Any]]) -> Row:
    """Pick a row's name, id and colour from its cells, by their titles."""
    left = {re.sub("[^a-z]", "", title.lower()): cell for title, cell in cells}
    row = {}
    for part, titles in _TITLES.items():
        if title := next((title for title in titles if title in left), None):
            row[part] = left.pop(title)
    if row.keys() >= set("rgb"):
        row["colour"] = [str(row[part]).strip() for part in "rgb"]
    return row


def _rows_in_json(content: Any) -> list[Row]:
    if isinstance(content, dict):
        content = next(
            (content[k] for k in _LISTS if type(content.get(k)) in (list, dict)), content
        )
    pairs = content.items() if isinstance(content, dict) else [(None, each) for each in content]
    rows: list[Row] = []
    for key, value in pairs:
        by_key = {"id" if re.fullmatch(r"-?\d+", key) else "name": key} if key else {}
        if isinstance(value, dict):
            row = by_key | dict(_by_titles(value.items()))
        elif isinstance(value, list) or re.fullmatch(_COLOUR, str(value)):
            row = {"name": key} | by_key | {"colour": value}
        elif isinstance(value, int):
            row = {"name": key, "id": value}
        elif key and re.fullmatch(_COLOUR, key):
            row = {"name": value, "colour": key}
        else:
            row = {"name": value, "id": key}
        if not isinstance(row.get("name"), str):
            raise ValueError(f"its entry {str(key or value)[:60]!r} has no name")
        rows.append(row)
    return rows


def _rows_in_text(text: str) -> list[Row]:
    lines = [line.strip() for line in text.splitlines() if line.strip(" \t,;")]
    if max(map(len, lines), default=0) > _LONGEST_LINE:
        raise ValueError(f"a line is over the limit of {_LONGEST_LINE:,} characters")
    for number in range(min(len(lines), _LINES_ABOVE_TITLES + 1)):
        if rows := _rows_under_titles(lines[number].lstrip("# "), lines[number + 1 :]):
            return rows
    lines = [line for line in lines if not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    for parts in *_WITH_COLOURS, (_ID, _NAME), (_NAME, _ID):
        if rows := _rows_like(parts, lines):
            return rows
    with_colours = [line for line in lines if re.search(_COLOUR, line)]
    if with_colours:
        odd = next((line for line in lines if line not in with_colours), lines[0])
        raise ValueError(f"its line {odd[:60]!r} is not like the others, or repeats a name")
    return _names_in(lines)


def _rows_like(parts: Sequence[str], lines: list[str]) -> list[Row]:
    """Return a row for each line, or none unless each has these parts and a name of its own."""
    pattern = re.compile(_GAP.join(parts) + _END)
    found = takewhile(bool, map(pattern.fullmatch, lines))
    rows: list[Row] = [match.groupdict() for match in found if match]
    # "class 1" and "class 2" are names.
    return rows if len({row["name"] for row in rows}) == len(lines) else []


def _names_in(lines: list[str]) -> list[Row]:
    """Read a name from each line. Raise on a title, which would shift the classes' ids."""
    for start in range(1, min(_LINES_ABOVE_TITLES + 2, len(lines) - 1)):
        rows = _rows_like((_ID, _NAME), lines[start:]) or _rows_like((_NAME, _ID), lines[start:])
        # Names such as "runway 1" and "zone 2" may end a list. Ids start at 0, or follow a title.
        if rows and (start == 1 or int(rows[0]["id"]) == 0):
            raise ValueError(f"its line {lines[0][:60]!r} is not like the others, which have ids")
    if lines and _TITLE_OF_NAMES.fullmatch(lines[0]):
        raise ValueError(f"its first line {lines[0]!r} may be a title or a class")
    return [{"name": line} for line in lines]


def _rows_under_titles(header: str, lines: list[str]) -> list[Row]:
    """Return the rows of a table, or none if `header` doesn't title its columns."""
    separator = next((mark for mark in "\t;,:|" if mark in header), " ")
    titles, *table = csv.reader([header, *lines], delimiter=separator, skipinitialspace=True)
    columns = _by_titles((title, number) for number, title in enumerate(titles))
    if "name" not in columns or not columns.keys() & {"id", "colour"}:
        return []
    for cells in table:
        if any(cells[len(titles) :]) or len(cells) <= columns["name"]:
            raise ValueError(f"its row {separator.join(cells)[:60]!r} doesn't fit the titles")
    return [_by_titles(zip(titles, cells, strict=False)) for cells in table]
