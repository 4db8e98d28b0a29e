"""Which format a file of labels or classes is in, and the rows of those that aren't plain text."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from vitscale.data.remote import composed
from vitscale.data.storage import StoragePath
from vitscale.errors import UserError, missing_extra
from vitscale.formats import parse_json

_BY_START = {
    rb"PAR1": "Parquet",
    rb"PK\x03\x04": "a zip archive, as .xlsx, .ods and .npz files are",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ": "compressed",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"MATLAB \d": "a MATLAB file",
    rb"\x89HDF": "HDF5",
    rb"ARROW1|\xff{4}": "an Arrow file",
    rb"SQLite format": "an SQLite database",
    rb"\{\\rtf": "rich text",
    rb"(\xef\xbb\xbf)?\s*<(\?xml|!(?i:doctype)|html|annotations?>)": "XML or HTML",
    rb'(\xef\xbb\xbf)?\s*(\{\s*["}]|\[\s*["{[\]])': "JSON",
    rb"(\xef\xbb\xbf)?\s*(\{\s*(\d+\s*:|')|\[\s*')": "a Python literal",
}


def format_of(place: StoragePath, content: bytes) -> str | None:
    """None for plain text."""
    by_name = "YAML" if place.name.lower().endswith((".yaml", ".yml")) else None
    return next((kind for start, kind in _BY_START.items() if re.match(start, content)), by_name)


def as_text(place: StoragePath, content: bytes) -> str:
    try:
        return composed(content.decode("utf-8-sig"))
    except UnicodeError as error:
        raise UserError(
            f"{place} is not UTF-8 text ({error}). Save it as UTF-8; in a spreadsheet, CSV UTF-8."
        ) from error


def json_rows(text: str) -> Iterator[list[str]]:
    """The titles and then the rows of JSON Lines, a list of such objects, or {image: label}.

    Raises ValueError.
    """
    try:
        content = parse_json(text.encode())
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        content = [parse_json(line.encode()) for line in text.split("\n") if line.strip()]
    if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
        raise ValueError("it holds COCO-style annotations")
    if isinstance(content, dict):
        content = [{"image": image, "label": label} for image, label in content.items()]
    content = [{"image": each} if isinstance(each, str) else each for each in content]
    if not all(isinstance(record, dict) for record in content):
        raise ValueError("it is no list of objects")
    yield (titles := list(dict.fromkeys(title for record in content for title in record)))
    yield from ([as_cell(record.get(title)) for title in titles] for record in content)


def parquet_rows(content: bytes) -> Iterator[list[str]]:
    """The titles and then the rows. Raises ValueError."""
    arrow = import_arrow()
    try:
        file = arrow.parquet.ParquetFile(io.BytesIO(content))
        kinds = {field.name: str(field.type) for field in file.schema_arrow}
        yield (
            titles := [n for n, kind in kinds.items() if not re.search("binary|struct|map", kind)]
        )
        for batch in file.iter_batches(columns=titles):
            columns: Iterable[list[Any]] = (column.to_pylist() for column in batch.columns)
            yield from (list(map(as_cell, row)) for row in zip(*columns, strict=True))
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(str(error).rstrip(".")) from error


def import_arrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise missing_extra("Reading Parquet", "parquet", "pyarrow") from error
    return pyarrow


def as_cell(value: Any) -> str:
    """As a CSV file would hold it."""
    if value is None or value != value:
        return ""
    if isinstance(value, list | dict):
        return composed(json.dumps(value, ensure_ascii=False, default=str))
    return composed(str(value + 0 if isinstance(value, bool) else value).strip())


# Class lists.


def read_class_list(place: StoragePath) -> list[str]:
    content = place.content()
    try:
        if (kind := format_of(place, content)) not in (None, "JSON"):
            raise ValueError(f"it is {kind}")
        text = as_text(place, content)
        written = _names_in_json(text) if kind else _names_in_lines(text)
    except UserError:
        raise
    except ValueError as error:
        raise UserError(
            f"Can't read the class list {place}: {error}. Give a text file with a name on each "
            "line, or a JSON list of the names."
        ) from error
    if not written:
        raise UserError(f"The class list {place} is empty.")
    return told_apart(written)


def told_apart(written: Iterable[str]) -> list[str]:
    names, seen = [], Counter[str]()
    for name in written:
        seen[name] += 1  # ImageNet has two classes called missile
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return names


_NUMBERED_NAMES = {
    r'(?P<number>\d{1,9})\s*[\t,;:]\s*"?(?P<name>.+?)"?': True,
    r"(?P<number>\d{1,9}) +(?P<name>.+)": False,
    r'"?(?P<name>.+?)"?\s*[\t,;:]\s*(?P<number>\d{1,9})': False,
}


def _names_in_lines(text: str) -> list[str]:
    lines = list(filter(None, map(str.strip, text.splitlines())))
    has_header = len(lines) > 2 and re.fullmatch(r"\D*[\t,;]\D*", lines[0])
    for row, is_sure in _NUMBERED_NAMES.items():
        found = [re.fullmatch(row, line) for line in lines[bool(has_header) :]]
        pairs = [(int(each["number"]), each["name"]) for each in found if each]
        numbers, names = (set(column) for column in zip(*pairs or [(0, "")], strict=True))
        # "1 star", "2 stars" and "3 stars" are names.
        counts = len(names) == len(pairs) and max(numbers) <= len(pairs)
        if len(found) == len(pairs) > 1 and (is_sure or counts):
            return _in_order(pairs, "a table")
    # ImageNet's LOC_synset_mapping.txt has a gloss after each id.
    return [line[:9] if re.match(r"n\d{8}\s", line) else line for line in lines]


def _names_in_json(text: str) -> list[str]:
    """A list, {name: number}, {number: name}, {number: [id, name]}, or a config with id2label."""
    try:
        content = parse_json(text.encode())
    except ValueError as error:
        raise ValueError(f"it is JSON that is damaged: {error}") from error
    content = content.get("id2label", content) if isinstance(content, dict) else content
    pairs = content.items() if isinstance(content, dict) else enumerate(content or ())
    found = [(v, k) if type(v) is int else (k, v) for k, v in pairs]
    found = [(n, name[0] if name and isinstance(name, list) else name) for n, name in found]
    if not all(str(n).isdecimal() and isinstance(name, str) for n, name in found):
        raise ValueError("it is JSON, but no list of names or mapping of names and numbers")
    return _in_order([(int(number), composed(str(name))) for number, name in found], "JSON")


def _in_order(numbered: list[tuple[int, str]], kind: str) -> list[str]:
    numbers = sorted(number for number, _ in numbered)
    if numbers == list(range(1, len(numbered) + 1)) != []:
        raise ValueError(
            f"it is {kind} that counts from 1. If the labels do too, add an unused class 0; if "
            "they don't, take the numbers out"
        )
    if numbers != list(range(len(numbered))):
        raise ValueError(f"it is {kind} whose classes aren't numbered 0, 1, 2 and so on")
    return [name for _, name in sorted(numbered)]
