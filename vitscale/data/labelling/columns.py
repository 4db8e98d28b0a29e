"""Which column of a table names the image, and which its class."""

import re
from typing import NamedTuple

from vitscale.config import DataConfig
from vitscale.data.image_files import has_image_suffix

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
