"""A report as one HTML page, which needs no other file and runs no script."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vitscale.credentials import redact_address
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import UserError
from vitscale.store.atomic import write_text

REPORT, ROWS_SHOWN, THUMBNAIL = "report.html", 25, 160

_START = "<!doctype html>\n<!-- vitscale report, format_version 1 -->"
_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 1em 0 }
td, th { padding: .2em .6em; text-align: right; border-bottom: 1px solid #ddd }
.name { text-align: left; max-width: 24em; overflow-wrap: anywhere }
.matrix td { text-align: center; padding: .2em .4em; min-width: 1.6em }
.matrix thead th { writing-mode: vertical-rl; rotate: 180deg; text-align: left; padding: .4em 0 }
.map { image-rendering: pixelated; width: min(100%, 1000px); border: 1px solid #ddd }
figure { display: inline-block; width: 160px; margin: 0 8px 14px 0; vertical-align: top }
figure img { width: 160px; height: 160px; object-fit: contain; background: #eee }
figcaption { font-size: 13px; overflow-wrap: anywhere }
.wide { width: 320px; margin-bottom: 0 }
.wide img { width: 320px; height: auto }
.swatch { border-left: 1em solid; padding: 0 1em 0 .3em; display: inline-block }
small { color: #666 }
"""


def write(
    path: Path, model: str, samples: Dataset, metrics: dict[str, float], parts: Iterable[str]
) -> None:
    """Write a page of the metrics, followed by `parts`, which are HTML."""
    scores = table([{"metric": name, "value": value} for name, value in metrics.items()])
    write_page(path, "Evaluation", samples.source.paths, [scores, *parts], f"{model} on ")


def write_page(
    path: Path, heading: str, data: Sequence[str], parts: Iterable[str], subject: str = ""
) -> None:
    title = escape(subject + ", ".join(map(redact_address, data[:3])))
    page = [
        f'{_START}\n<meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>',
        f"<h1>{heading}</h1><p>{title}</p>",
        *parts,
    ]
    try:
        write_text(path, "\n".join(page).encode(errors="backslashreplace").decode() + "\n")
    except OSError as error:
        raise UserError(f"Can't write the report to {path}: {error.strerror}.") from error


def figure(picture: Image.Image | None, lines: Iterable[str], name: str) -> str:
    """Shrink a picture in place, and return it above these lines and its name."""
    image = ""
    if picture:
        picture.thumbnail((THUMBNAIL, THUMBNAIL))
        image = f'<img alt="" src="{data_url(picture, "jpeg")}">'
    caption = "".join(f"{escape(line)}<br>" for line in lines if line)
    return (
        f"<figure>{image}<figcaption>{caption}<small>{escape(name)}</small></figcaption></figure>"
    )


def row_of_pictures(title: str, by_caption: Mapping[str, Image.Image]) -> str:
    figures = (
        f'<figure class="wide"><img alt="" src="{data_url(picture, "jpeg")}">'
        f"<figcaption>{escape(caption)}</figcaption></figure>"
        for caption, picture in by_caption.items()
    )
    return f"<h3>{escape(title)}</h3>{''.join(figures)}"


def legend(names: Sequence[str], colours: np.ndarray) -> str:
    entries = (
        f'<span class="swatch" style="border-color:#{bytes(colour).hex()}">{escape(name)}</span>'
        for name, colour in zip(names, colours, strict=True)
    )
    return f"<p>{''.join(entries)}</p>"


def long_table(rows: Sequence[dict[str, Any]], noun: str) -> str:
    """Show the first rows, and fold the whole table away below them."""
    whole = f"<details><summary>All {len(rows):,} {noun}</summary>{table(rows)}</details>"
    return table(rows[:ROWS_SHOWN]) + (whole if len(rows) > ROWS_SHOWN else "")


def table(rows: Sequence[dict[str, Any]]) -> str:
    if not rows:
        return ""
    head = "".join(
        table_cell(t.replace("_", " "), "th", isinstance(v, str)) for t, v in rows[0].items()
    )
    cells = ("".join(table_cell(v, "td", isinstance(v, str)) for v in row.values()) for row in rows)
    return f"<table>{table_rows([head, *cells])}</table>"


def table_rows(rows: Iterable[str]) -> str:
    return "".join(f"<tr>{row}</tr>\n" for row in rows)


def table_cell(value: Any, tag: str, is_name: bool = True) -> str:
    if not isinstance(value, str):
        value = f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
    opening = f'{tag} class="name"' if is_name else tag
    return f"<{opening}>{escape(value)}</{tag}>"


def data_url(picture: Image.Image, kind: str) -> str:
    picture.save(file := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
