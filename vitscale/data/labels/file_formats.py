"""Detecting the format of a label or class file, and reading rows from JSON and Parquet."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from vitscale.data.io.paths import StoragePath
from vitscale.data.io.text import composed
from vitscale.errors import missing_extra
from vitscale.store.json_files import parse_json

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


def format_of(path: StoragePath, content: bytes) -> str | None:
    """Return the name of the file's format, or None if it is plain text."""
    by_name = "YAML" if path.name.lower().endswith((".yaml", ".yml")) else None
    return next((kind for start, kind in _BY_START.items() if re.match(start, content)), by_name)


def json_rows(text: str) -> Iterator[list[str]]:
    """Yield the titles and then the rows of JSON Lines, a list of objects, or {image: label}.

    Raises ValueError for any other content.
    """
    try:
        content = parse_json(text.encode())
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        content = [parse_json(line.encode()) for line in text.split("\n") if line.strip()]
    if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
        raise ValueError(
            "it holds COCO-style annotations, which need a recipe such as --recipe detect/small "
            "for boxes, --recipe segment/linear for masks, or --recipe clip/adapt for captions"
        )
    if isinstance(content, dict):
        content = [{"image": image, "label": label} for image, label in content.items()]
    content = [{"image": item} if isinstance(item, str) else item for item in content]
    if not all(isinstance(record, dict) for record in content):
        raise ValueError("it is no list of objects")
    yield (titles := list(dict.fromkeys(title for record in content for title in record)))
    yield from ([as_cell(record.get(title)) for title in titles] for record in content)


def parquet_rows(content: bytes) -> Iterator[list[str]]:
    """Yield the titles and then the rows. Raise ValueError if the file can't be read."""
    arrow = import_arrow()
    try:
        file = arrow.parquet.ParquetFile(io.BytesIO(content))
        kinds = {field.name: str(field.type) for field in file.schema_arrow}
        titles = [name for name, kind in kinds.items() if not re.search("binary|struct|map", kind)]
        yield titles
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
    """Return the value as the text that a CSV file would hold."""
    if value is None or value != value:
        return ""
    if isinstance(value, list | dict):
        return composed(json.dumps(value, ensure_ascii=False, default=str))
    return composed(str(int(value) if isinstance(value, bool) else value).strip())
