"""A table of images and their labels."""

import csv
from collections import Counter
from itertools import chain, islice
from typing import NamedTuple

from vitscale.data.labelling.cells import read_rows
from vitscale.data.labelling.columns import Asked, Unclear, choose_columns, folded, is_header
from vitscale.data.labelling.devkit import read_devkit
from vitscale.data.storage import Place
from vitscale.data.text import composed, read_text
from vitscale.errors import UserError

_ROWS_STUDIED = 200


class Table(NamedTuple):
    keys: list[str]
    labels: list[str]  # empty where a row has none


def read_table(place: Place, asked: Asked) -> Table:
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
