"""A table of labels: which column names the image, and which its class."""

import csv
import re
from collections import Counter
from itertools import chain, islice
from typing import NamedTuple

from vitscale.data.image_files import has_image_suffix
from vitscale.data.labelling.cells import Row, read_rows
from vitscale.data.labelling.devkit import read_devkit
from vitscale.data.storage import Place
from vitscale.data.text import composed, read_text
from vitscale.errors import UserError

_ROWS_STUDIED = 200
# In lower case and without punctuation. The earlier of two wins.
_KEY_TITLES = (
    *("filepath", "imagepath", "path", "filename", "file", "fname", "imagename", "imagefile"),
    *("image", "img", "imageid", "imgid", "key", "id", "name", "sample"),
)
_LABEL_TITLES = {
    *("label", "labels", "labelid", "labelname", "class", "classid", "classname", "classindex"),
    *("cls", "category", "categoryid", "target", "wnid", "synset", "predictionstring"),
}


class Table(NamedTuple):
    keys: list[str]
    labels: list[str]  # empty where a row has none


def read_table(place: Place, label_column: str | None) -> Table:
    if "devkit" in place.name.lower() and place.name.lower().endswith((".tar.gz", ".tgz", ".tar")):
        return Table(*read_devkit(place))
    try:
        return _parse(composed(read_text(place)), label_column)
    except (csv.Error, _Unclear) as error:
        raise UserError(f"Can't read the labels in {place}: {error}.") from error


class _Unclear(Exception):
    pass


def _parse(text: str, label_column: str | None) -> Table:
    rows = read_rows(text)
    first = list(islice(rows, _ROWS_STUDIED))
    header = next((row for row in first[:20] if _is_header(row, label_column)), None)
    if not header and len(first) > 1 and not first[0].cells[0] and first[1].cells[0].isdecimal():
        header = first[0]  # pandas and R write their row numbers under an empty title
    first = first[first.index(header) + 1 :] if header else first
    widths = Counter(len(row.cells) for row in first if len(row.cells) > 1)
    if not widths:
        raise _Unclear(
            "it needs rows with two columns, an image's name and its label. For ImageNet's "
            "ground truth, give the whole devkit archive, or LOC_val_solution.csv"
        )
    width = max(widths, key=lambda width: (widths[width], -width))
    body = [row.cells for row in first if len(row.cells) == width]
    titles = [_plain(cell) for cell in header.cells] if header else []
    if header and len(titles) < width:
        raise _Unclear(f"the header has {len(titles)} columns, but most rows have {width}")
    key, label = _choose_columns(body, titles, label_column)
    width = max(width, len(titles))

    table = Table([], [])
    for line, cells in chain(first, rows):
        if len(cells) > width and table.keys and not cells[0].startswith("#"):
            raise _Unclear(
                f"line {line:,} has {len(cells)} columns where others have {width}. "
                "Put quotes round a name that holds the separator"
            )
        if key < len(cells) <= width and cells[key]:
            text = cells[label] if label < len(cells) else ""
            is_kaggles = titles[label : label + 1] == ["predictionstring"]  # boxes follow the id
            table.keys.append(cells[key])
            table.labels.append(text.partition(" ")[0] if is_kaggles else text)
    return table


def _is_header(row: Row, label_column: str | None) -> bool:
    """A header that isn't known for one does no harm: it is a row that names no image."""
    titles = set(map(_plain, row.cells))
    if len(row.cells) < 2 or row.cells[0] == "#" or any(map(has_image_suffix, row.cells)):
        return False
    if label_column and not label_column.isdecimal():
        return _plain(label_column) in titles
    is_prose = len(titles) > 2 and len(titles & {*_KEY_TITLES, *_LABEL_TITLES}) < 2
    has_number = any(title.isdecimal() for title in titles)
    return not (is_prose or has_number) and not titles.isdisjoint({*_KEY_TITLES, *_LABEL_TITLES})


def _choose_columns(body: list[list[str]], titles: list[str], asked: str | None) -> tuple[int, int]:
    columns = list(zip(*body, strict=True))
    used = [n for n, column in enumerate(columns) if any(column) and (not titles or titles[n])]
    chosen = _asked_column(asked, titles, max(len(columns), len(titles)))
    candidates = [n for n in range(len(columns)) if any(columns[n]) and n != chosen]
    files = [n for n in candidates if 2 * sum(map(has_image_suffix, columns[n])) > len(body)]
    titled = [titles.index(title) for title in _KEY_TITLES if title in titles]
    untitled = [n for n in used if n != chosen and not _LABEL_TITLES & {*titles[n : n + 1]}]
    distinct = [n for n in untitled if len(set(columns[n])) == len(body)]
    key = next((n for n in files + titled + distinct + untitled + candidates if n != chosen), 0)
    if chosen is not None:
        return key, chosen

    others = [n for n in used if n != key]
    labelled = [n for n, title in enumerate(titles) if title in _LABEL_TITLES and n != key]
    for choice in [n for n in labelled if titles[n] == "label"], labelled, others:
        if len(choice) == 1:
            return key, choice[0]
    raise _Unclear(
        f"it is not clear which column of {', '.join(titles or body[0])} holds the label. "
        "Give its title, or its number from 1, as data.label_column"
    )


def _asked_column(asked: str | None, titles: list[str], width: int) -> int | None:
    if asked is None:
        return None
    if _plain(asked) in titles:
        return titles.index(_plain(asked))
    if asked.isdecimal() and 1 <= int(asked) <= width:
        return int(asked) - 1
    raise _Unclear(f"it has no column {asked!r} (data.label_column)")


def _plain(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())
