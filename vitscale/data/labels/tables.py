"""Label tables, as spreadsheets, scripts and people save them."""

import csv
import io
import json
import re
import tarfile
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain, islice, starmap
from typing import NamedTuple

from vitscale.data.io.images import IMAGE_SUFFIXES, has_image_suffix
from vitscale.data.io.paths import StoragePath
from vitscale.data.io.text import as_text, composed
from vitscale.data.labels.classes import as_number
from vitscale.data.labels.file_formats import format_of, json_rows, parquet_rows
from vitscale.errors import UserError, missing_extra

_SEPARATORS = "\t;,|"
_SAMPLED_CHARACTERS = 2**16
_SUFFIXES = "|".join(map(re.escape, IMAGE_SUFFIXES))
_NAME_THEN_REST = re.compile(rf"(.+?(?:{_SUFFIXES}))\s+(.+)", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]  # stripped, and without the empty ones at the end
    width: int = 0  # with those


def read_rows(text: str) -> Iterator[Row]:
    """Those that hold anything."""
    start = text[:_SAMPLED_CHARACTERS]
    separator = max(_SEPARATORS, key=lambda separator: _agreement(start, separator))
    if 2 * _agreement(start, separator) < sum(1 for _ in _sample(_spaced(start))):
        return _spaced(text)
    return _separated(text, separator)


def _agreement(start: str, separator: str) -> int:
    """Count the rows that have one shape: the commonest width above 1, or marks and blanks."""
    rows = list(_sample(_separated(start, separator)))
    widths = Counter(len(row.cells) for row in rows), Counter(row.width for row in rows)
    counts = [count for each in widths for width, count in each.items() if width > 1]
    marked = [row.cells[1:] for row in rows if {*map(str.lower, row.cells[1:])} <= {"", *_MARKS}]
    return max([len(marked) if any("" in cells for cells in marked) else 0, *counts])


def _sample(rows: Iterator[Row]) -> Iterator[Row]:
    """Without comments, and the empty rows that a spreadsheet writes as separators alone."""
    cells = (row for row in rows if row.cells[0][:1] != "#" and "".join(row.cells).strip(",;|"))
    return islice(cells, 200)


def _separated(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells, width = [cell.strip() for cell in cells], len(cells)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(reader.line_num, cells, width)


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
_MARKS = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_LONGEST_LISTING = 300
_NUMBERED = re.compile(r"(?:.*/)?(\d{1,30})(?:\.0)?")


class Unclear(Exception):
    pass


class ColumnChoice(NamedTuple):
    """The columns that the user has named, by title or by number, and data.task."""

    key: str | None = None
    label: str | None = None
    task: str | None = None
    wants_labels: bool = True


def is_header(cells: list[str], asked: ColumnChoice) -> bool:
    """A header that isn't known for one does no harm: it is a row that names no image."""
    titles = set(map(folded, cells))
    if len(cells) < 2 or cells[0] == "#" or any(map(has_image_suffix, cells)):
        return False
    columns = [asked.key, asked.label, *(asked.label or "").split(",")]
    if named := {folded(column) for column in columns if column and not column.isdecimal()}:
        return bool(named & titles)
    is_prose = len(titles) > 2 and len(titles & _TITLES) < 2
    has_number = any(title.isdecimal() for title in titles)
    return not (is_prose or has_number) and not titles.isdisjoint(_TITLES)


def heads_numbers(cells: list[str], below: list[list[str]]) -> bool:
    """Whether it is a row of titles over columns of numbers, such as one for each class."""
    if len(cells) < 3 or any(map(has_image_suffix, cells)) or any(map(_is_number, cells)):
        return False
    if len(_blank_for_zero(cells, below)) > 1:
        return True
    rows = [row for row in below if len(row) == len(cells)]
    numbers = sum(all(map(_is_number, column)) for column in zip(*rows, strict=True))
    return 2 * len(rows) > len(below) and numbers > 1


def _blank_for_zero(header: list[str], rows: list[list[str]]) -> list[int]:
    """Return the titled columns that hold only 1 and blanks, unless another is of 0 and 1."""
    rows = [row for row in rows if row and row[0][:1] != "#"]
    seen = [{row[n].lower() for row in rows if n < len(row)} - {""} for n in range(len(header))]
    of_marks = [n for n, cells in enumerate(seen) if header[n] and cells <= _MARKS.keys()]
    marks = {_MARKS[cell] for n in of_marks for cell in seen[n]}
    return of_marks if marks == {1} and sum(bool(seen[n]) for n in of_marks) > 1 else []


def choose_columns(
    body: list[list[str]], header: list[str], asked: ColumnChoice
) -> tuple[int, list[int]]:
    """Return the key's column, and the label's: several if there is one for each class or value."""
    columns, titles = list(zip(*body, strict=True)), list(map(folded, header))
    shown, width = titles or body[0], max(len(columns), len(titles))
    used = [n for n, column in enumerate(columns) if any(column) and (not titles or titles[n])]
    given_key = _asked_column(asked.key, header, width, "data.key_column")
    is_one = asked.label in header or folded(asked.label or "") in filter(None, titles)
    parts = [asked.label] if is_one else (asked.label or "").split(",")
    found = (_asked_column(part or None, header, width, "data.label_column") for part in parts)
    labels = [column for column in found if column is not None]
    key = _likely_key(columns, titles, used, labels) if given_key is None else given_key
    if asked.wants_labels and not labels:
        labels = _likely_labels(columns, titles, [n for n in used if n != key], key, shown)

    # Numbered images would match a column of row numbers as well as their own.
    if given_key is None and key < len(columns) and (numbers := _as_numbered(columns[key])):
        for rival in set(used) - {key, *labels}:
            if not _is_label(titles, rival) and _as_numbered(columns[rival]) not in ([], numbers):
                raise _which(f"of {shown[key]} and {shown[rival]} names the image", "key")
    return key, labels


def folded(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _likely_key(
    columns: list[tuple[str, ...]], titles: list[str], used: list[int], labels: list[int]
) -> int:
    filled = [n for n, column in enumerate(columns) if any(column)]
    files = [n for n in filled if 2 * sum(map(has_image_suffix, columns[n])) > len(columns[n])]
    titled = [titles.index(title) for title in _KEY_TITLES if title in titles]
    others = [n for n in used if not _is_label(titles, n)]
    distinct = [n for n in others if len(set(columns[n])) == len(columns[n])]
    distinct.sort(key=lambda n: titles[n : n + 1] == ["index"])
    return next((n for n in files + titled + distinct + others + filled if n not in labels), 0)


def _likely_labels(
    columns: list[tuple[str, ...]], titles: list[str], others: list[int], key: int, shown: list[str]
) -> list[int]:
    labelled = [n for n in range(len(titles)) if _is_label(titles, n) and n != key]
    for choice in [n for n in labelled if titles[n] == "label"], labelled, others:
        if len(choice) == 1:
            return choice
    marked = [n for n in others if all(cell.lower() in (*_MARKS, "-1") for cell in columns[n])]
    if titles and others and marked == others:
        return marked
    listing = textwrap.shorten(", ".join(shown), _LONGEST_LISTING)
    unclear = _which(f"of {listing} holds the label", "label")
    several = ". With a column for each class (0 or 1) or value, give them all, as in a,b,c"
    raise Unclear(f"{unclear}{several * bool(titles)}")


def _is_number(cell: str) -> bool:
    return cell.lower() in _MARKS or as_number(cell) is not None


def _is_label(titles: list[str], column: int) -> bool:
    return column < len(titles) and titles[column] in _LABEL_TITLES


def _as_numbered(cells: tuple[str, ...]) -> list[int]:
    """Empty unless each cell is a number of its own."""
    numbers = [int(match[1]) for cell in cells if (match := _NUMBERED.fullmatch(cell))]
    return numbers if len(set(numbers)) == len(cells) else []


def _asked_column(asked: str | None, header: list[str], width: int, setting: str) -> int | None:
    """An exact title wins over one in another case, and that over one with other punctuation."""
    if asked is None:
        return None
    for spelling in str, str.casefold, folded:
        wanted = spelling(composed(asked.strip()))
        matches = [n for n, title in enumerate(header) if wanted and spelling(title) == wanted]
        if len(matches) > 1:
            first, second = (f"{header[n]!r} (column {n + 1})" for n in matches[:2])
            raise Unclear(f"{asked!r} could be {first} or {second}. Give one as {setting}")
        if matches:
            return matches[0]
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
_GIVE_A_TABLE = "Give a row for each image, with its name and label, as CSV, JSON Lines or Parquet."


class Table(NamedTuple):
    keys: list[str]
    labels: list[str]  # empty where a row has none. Several classes or values are a JSON list.
    columns: list[str] | None = None  # the titles, if each class or value has a column


def read_table(place: StoragePath, asked: ColumnChoice) -> Table:
    if "devkit" in place.name.lower() and place.name.lower().endswith((".tar.gz", ".tgz", ".tar")):
        return Table(*read_devkit(place))
    kind = format_of(place, content := place.content())
    if kind not in (None, "JSON", "Parquet"):
        raise UserError(f"Can't read the labels in {place}: it is {kind}. {_GIVE_A_TABLE}")
    text = "" if kind == "Parquet" else as_text(place, content)
    try:
        if kind:
            rows = json_rows(text) if kind == "JSON" else parquet_rows(content)
            return _under_titles(next(rows), starmap(Row, enumerate(rows, start=1)), asked)
        del content
        return _parse(text, asked)
    except (csv.Error, Unclear) as error:
        raise UserError(f"Can't read the labels in {place}: {error}.") from error
    except ValueError as error:
        reason = textwrap.shorten(str(error), _LONGEST_LISTING)
        raise UserError(
            f"Can't read the labels in {place} as {kind}: {reason}. {_GIVE_A_TABLE}"
        ) from error


def read_columns(place: StoragePath) -> dict[str, list[str]]:
    """Return the first rows of a table whose first row has the titles, by title."""
    kind = format_of(place, content := place.content())
    try:
        text = "" if kind == "Parquet" else as_text(place, content)
        plain = (row.cells for row in read_rows(text))
        rows = {"Parquet": parquet_rows(content), "JSON": json_rows(text)}.get(kind or "", plain)
        titles, *body = list(islice(rows, 10 * _ROWS_STUDIED)) or [[]]
    except (csv.Error, ValueError) as error:
        raise UserError(f"Can't read {place}: {textwrap.shorten(str(error), 200)}.") from error
    return {title: ["".join(row[n : n + 1]) for row in body] for n, title in enumerate(titles)}


def titles_a_label(title: str) -> bool:
    return folded(title) in _LABEL_TITLES


def read_list(place: StoragePath, key_column: str | None) -> Iterator[list[str]]:
    """What a split's images may be called: each whole line, or else a table's column."""
    if not format_of(place, content := place.content()):
        lines = map(str.strip, as_text(place, content).splitlines())
        if not (keys := [line for line in lines if line and line[0] != "#"]):
            raise UserError(f"The list {place} is empty.")
        yield keys
    try:
        yield read_table(place, ColumnChoice(key_column, wants_labels=False)).keys
    except UserError:  # key_column may be the label table's alone
        yield read_table(place, ColumnChoice(wants_labels=False)).keys


def _parse(text: str, asked: ColumnChoice) -> Table:
    rows = read_rows(text)
    first = list(islice(rows, _ROWS_STUDIED))
    cells = [row.cells for row in first]
    header = next((row for row in first[:20] if is_header(row.cells, asked)), None)
    over_numbers = (r for n, r in enumerate(first[:20]) if heads_numbers(r.cells, cells[n + 1 :]))
    header = header or next(over_numbers, None)
    if not header and len(first) > 1 and not first[0].cells[0] and first[1].cells[0].isdecimal():
        header = first[0]  # pandas and R write their row numbers under an empty title
    first = first[first.index(header) + 1 :] if header else first
    return _under_titles(header.cells if header else [], chain(first, rows), asked)


def _under_titles(header: list[str], rows: Iterator[Row], asked: ColumnChoice) -> Table:
    first = list(islice(rows, _ROWS_STUDIED))
    if asked.task != "regression" and _blank_for_zero(header, [row.cells for row in first]):
        whole = _with_zeros(header, [*first, *rows])
        first, rows = whole[:_ROWS_STUDIED], iter(whole[_ROWS_STUDIED:])
    widths = Counter(len(row.cells) for row in first if len(row.cells) > asked.wants_labels)
    if not widths:
        raise Unclear(
            "it needs rows with two columns, an image's name and its label. For ImageNet's "
            "ground truth, give the whole devkit archive, or LOC_val_solution.csv. A list of "
            "names alone is a data.train_list or data.val_list, or for pack, a --list"
        )
    width = max(widths, key=lambda width: (widths[width], -width))
    body = [row.cells for row in first if len(row.cells) == width]
    titles = [folded(cell) for cell in header]
    if header and len(titles) < width:
        raise Unclear(f"the header has {len(titles)} columns, but most rows have {width}")
    key, chosen = choose_columns(body, header, asked)

    width, keys, labels = max(width, len(titles)), list[str](), []
    is_kaggles = [titles[n : n + 1] for n in chosen] == [
        ["predictionstring"]
    ]  # boxes follow the id
    is_signed = {row[n] for row in body for n in chosen if n < len(row)} == {"-1", "1"}  # CelebA
    zeros = [""] * (asked.task == "multi_label") + ["-1"] * (
        is_signed and asked.task != "regression"
    )
    for line, cells, _ in chain(first, rows):
        if len(cells) > width and keys and not cells[0].startswith("#"):
            raise Unclear(
                f"line {line:,} has {len(cells)} columns where others have {width}. "
                "Put quotes round a name that holds the separator"
            )
        if key < len(cells) <= width and cells[key]:
            texts = [cells[column] if column < len(cells) else "" for column in chosen]
            keys.append(cells[key])
            if len(chosen) > 1:
                texts = ["0" if text in zeros else text for text in texts]
                labels.append(joined_cells(texts, asked.task, line) if all(texts) else "")
            elif chosen:
                nothing = "[]" if asked.task == "multi_label" else ""
                labels.append((texts[0].partition(" ")[0] if is_kaggles else texts[0]) or nothing)
    if not keys:
        raise Unclear(f"column {key + 1}, which should name the images, is empty")
    if asked.task == "multi_label" and len(chosen) == 1:
        keys, labels = _one_row_each(keys, labels)
    is_named = header and (len(chosen) > 1 or asked.task == "regression")
    if len(chosen) > 1 and asked.task in (None, "single_label"):
        is_one_hot = all(label[1:-1].isdecimal() for label in labels if label)
        labels = [label[1:-1] for label in labels] if is_one_hot else labels
    return Table(keys, labels, [header[column] for column in chosen] if is_named else None)


def _with_zeros(header: list[str], rows: list[Row]) -> list[Row]:
    """Fill in the zeros that a spreadsheet's user has left blank."""
    blank = set(_blank_for_zero(header, [row.cells for row in rows]))

    def filled(cells: list[str]) -> list[str]:
        padded = cells + [""] * (max(blank) + 1 - len(cells))
        return [cell or "0" * (n in blank) for n, cell in enumerate(padded)]

    are_data = [bool(blank) and row.cells[0][:1] != "#" for row in rows]
    return [
        row._replace(cells=filled(row.cells)) if is_data else row
        for row, is_data in zip(rows, are_data, strict=True)
    ]


def _one_row_each(keys: list[str], labels: list[str]) -> tuple[list[str], list[str]]:
    """From a table with a row for each class of each image."""
    classes = defaultdict[str, dict[str, None]](dict)
    for key, label in zip(keys, labels, strict=True):
        classes[key].update({} if label == "[]" else {label: None})
    if all(len(own) < 2 for own in classes.values()):
        return keys, labels
    return list(classes), [json.dumps(list(own)) for own in classes.values()]


def joined_cells(cells: list[str], task: str | None, line: int) -> str:
    """The values, or the places of the classes that are marked."""
    if task == "regression":
        return json.dumps(cells)
    if odd := [cell for cell in cells if cell.lower() not in _MARKS]:
        raise Unclear(
            f"row {line:,} has {odd[0][:40]!r} where a class's column must have 0 or 1. Recode it "
            "or, if the columns hold values to predict, set data.task to regression"
        )
    marked = [place for place, cell in enumerate(cells) if _MARKS[cell.lower()]]
    if task == "single_label" and len(marked) != 1:
        raise Unclear(f"row {line:,} marks {len(marked)} classes, but data.task is single_label")
    return str(marked)
