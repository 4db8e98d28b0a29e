"""Reading captions from a table, from Parquet, or from COCO's JSON."""

import csv
import json
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

from vitscale.data.io.images import has_image_suffix
from vitscale.data.io.paths import StoragePath
from vitscale.data.io.text import as_text
from vitscale.data.labels.captions import captions_in
from vitscale.data.labels.coco import read_coco_captions
from vitscale.data.labels.file_formats import format_of, json_rows, parquet_rows
from vitscale.data.labels.tables import (
    ColumnChoice,
    Row,
    Unclear,
    choose_columns,
    folded,
    is_header,
    read_columns,
    read_rows,
    titles_a_label,
)
from vitscale.errors import UserError

# Of these titles, an earlier one wins. open_clip's tables have "title", and Flickr30k's "comment".
CAPTION_TITLES = "caption", "captions", "text", "txt", "sentences", "title", "comment", "alttext"
_ROWS_STUDIED = 200
_NUMBERED_CAPTION = re.compile(r"#\d+$")  # Flickr8k names them as in 1000.jpg#3.


def read_captions(path: StoragePath, choice: ColumnChoice) -> dict[str, list[str]]:
    """Return each image's captions by its name. An image may have several rows."""
    kind = format_of(path, content := path.content())
    if kind == "JSON" and b'"annotations"' in content and b'"image_id"' in content:
        return {name: captions_in(texts) for name, texts in read_coco_captions(path).items()}
    try:
        if kind not in (None, "JSON", "Parquet"):
            raise ValueError(f"it is {kind}")
        if kind:
            cells = json_rows(as_text(path, content)) if kind == "JSON" else parquet_rows(content)
            header = next(cells)
            return _by_image(header, (Row(n, row) for n, row in enumerate(cells, 1)), choice)
        rows = read_rows(as_text(path, content))
        first = list(islice(rows, _ROWS_STUDIED))
        at = next((n for n, row in enumerate(first[:20]) if _is_header(row.cells, choice)), -1)
        return _by_image(first[at].cells if at >= 0 else [], chain(first[at + 1 :], rows), choice)
    except (csv.Error, Unclear, ValueError) as error:
        raise UserError(
            f"Can't read the captions in {path}: {textwrap.shorten(str(error), 400)}. Give a row "
            "for each caption, with its image's name, as CSV, JSON Lines or Parquet."
        ) from error


def has_captions(path: StoragePath, label_column: str | None) -> bool:
    """Return whether a table is of captions: its chosen column, or its only likely one, says so."""
    with suppress(UserError):
        return title_captions([label_column] if label_column else list(read_columns(path)))
    return False


def title_captions(titles: list[str]) -> bool:
    """Return whether one of these columns is called caption, and none is called label."""
    is_captioned = any(folded(title) in CAPTION_TITLES[:2] for title in titles)
    return is_captioned and not any(map(titles_a_label, titles))


def caption_title(titles: list[str]) -> str | None:
    """Return the title of the column that holds captions, if one has a usual title."""
    by_folded = {folded(title): title for title in reversed(titles)}
    return next((by_folded[title] for title in CAPTION_TITLES if title in by_folded), None)


def _is_header(cells: list[str], choice: ColumnChoice) -> bool:
    is_titled = len(cells) > 1 and caption_title(cells) and not any(map(has_image_suffix, cells))
    return bool(is_titled) or is_header(cells, choice)


def _by_image(header: list[str], rows: Iterator[Row], choice: ColumnChoice) -> dict[str, list[str]]:
    first = list(islice(rows, _ROWS_STUDIED))
    widths = [len(row.cells) for row in first if len(row.cells) > 1]
    if not widths:
        raise Unclear("it needs two columns")
    width = len(header) or max(set(widths), key=widths.count)
    body = [_padded(row.cells, width) for row in first if 1 < len(row.cells) <= width]
    choice = choice._replace(label=choice.label or caption_title(header))
    key, columns = choose_columns(body or [[""] * width], header, choice)

    captions = defaultdict[str, list[str]](list)
    for line, cells, _ in chain(first, rows):
        if len(cells) > width and not cells[0].startswith("#"):
            raise Unclear(
                f"line {line:,} has {len(cells)} columns where others have {width}. Put quotes "
                "round a caption that holds the separator"
            )
        if name := _NUMBERED_CAPTION.sub("", (cells := _padded(cells, width))[key]):
            captions[name] += [text for column in columns for text in _in_cell(cells[column])]
    return dict(captions)


def _padded(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _in_cell(cell: str) -> list[str]:
    """Return a cell's captions. JSON and Parquet may have a list of them."""
    with suppress(ValueError, RecursionError):
        listed = json.loads(cell) if cell.startswith(('["', "[]")) else None
        if isinstance(listed, list) and all(isinstance(text, str | None) for text in listed):
            return captions_in(listed)
    return captions_in(cell)
