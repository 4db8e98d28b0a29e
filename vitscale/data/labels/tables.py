"""Reading label tables, in the many forms that spreadsheets, scripts and people save."""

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
from vitscale.errors import UserError

_SEPARATORS = "\t;,|"
_SAMPLED_CHARACTERS = 2**16
_SUFFIXES = "|".join(map(re.escape, IMAGE_SUFFIXES))
_FORMULA_GUARD = re.compile(r"^'(?=[-=+@])")  # It keeps a spreadsheet from running the cell.
_NAME_THEN_REST = re.compile(rf"(.+?(?:{_SUFFIXES}))\s+(.+)", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]  # They are stripped, and empty cells at the end are dropped.
    width: int = 0  # This counts the empty cells too.


def read_rows(text: str) -> Iterator[Row]:
    """Guess the separator, and return the rows that aren't empty."""
    start = text[:_SAMPLED_CHARACTERS]
    separator = max(_SEPARATORS, key=lambda separator: _agreement(start, separator))
    if 2 * _agreement(start, separator) < sum(1 for _ in _sample(_spaced(start))):
        return _spaced(text)
    return _separated(text, separator)


def _agreement(start: str, separator: str) -> int:
    """Count the rows that have one shape: the commonest width above 1, or marks and blanks."""
    rows = list(_sample(_separated(start, separator)))
    widths = Counter(len(row.cells) for row in rows), Counter(row.width for row in rows)
    counts = [count for counter in widths for width, count in counter.items() if width > 1]
    marked = [row.cells[1:] for row in rows if {*map(str.lower, row.cells[1:])} <= {"", *_MARKS}]
    return max([len(marked) if any("" in cells for cells in marked) else 0, *counts])


def _sample(rows: Iterator[Row]) -> Iterator[Row]:
    """Return the first rows, skipping comments and rows that hold only separators."""
    cells = (row for row in rows if row.cells[0][:1] != "#" and "".join(row.cells).strip(",;|"))
    return islice(cells, 200)


def _separated(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    for cells in reader:
        cells, width = [_FORMULA_GUARD.sub("", cell.strip()) for cell in cells], len(cells)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(reader.line_num, cells, width)


def _spaced(text: str) -> Iterator[Row]:
    """Split at spaces, except within a file name or a label that has no numbers."""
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


# Choosing which column names the image, and which holds its class.

# Titles are compared in lower case and without punctuation. An earlier key title wins.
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
    """The table can't be read without guessing. The message says why."""


class ColumnChoice(NamedTuple):
    """The columns that the user has named, by title or by number, and data.task."""

    key: str | None = None
    label: str | None = None
    task: str | None = None
    wants_labels: bool = True


def is_header(cells: list[str], choice: ColumnChoice) -> bool:
    """Return whether the row is a header. A missed one is harmless: it just names no image."""
    titles = set(map(folded, cells))
    if len(cells) < 2 or cells[0] == "#" or any(map(has_image_suffix, cells)):
        return False
    columns = [choice.key, choice.label, *(choice.label or "").split(",")]
    if named := {folded(column) for column in columns if column and not column.isdecimal()}:
        return bool(named & titles)
    is_prose = len(titles) > 2 and len(titles & _TITLES) < 2
    has_number = any(title.isdecimal() for title in titles)
    return not (is_prose or has_number) and not titles.isdisjoint(_TITLES)


def heads_numbers(cells: list[str], below: list[list[str]]) -> bool:
    """Return whether the row holds titles above columns of numbers, such as one per class."""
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
    body: list[list[str]], header: list[str], choice: ColumnChoice
) -> tuple[int, list[int]]:
    """Return the key's column and the label's columns, which may be one per class or value."""
    columns, titles = list(zip(*body, strict=True)), list(map(folded, header))
    shown, width = titles or body[0], max(len(columns), len(titles))
    used = [n for n, column in enumerate(columns) if any(column) and (not titles or titles[n])]
    given_key = _named_column(choice.key, header, width, "data.key_column")
    is_one = choice.label in header or folded(choice.label or "") in filter(None, titles)
    parts = [choice.label] if is_one else (choice.label or "").split(",")
    found = (_named_column(part or None, header, width, "data.label_column") for part in parts)
    labels = [column for column in found if column is not None]
    key = _likely_key(columns, titles, used, labels) if given_key is None else given_key
    if choice.wants_labels and not labels:
        labels = _likely_labels(columns, titles, [n for n in used if n != key], key, shown)

    # If the images are numbered, a column of row numbers would match them just as well.
    if given_key is None and key < len(columns) and (numbers := _as_numbered(columns[key])):
        for rival in set(used) - {key, *labels}:
            if not _is_label(titles, rival) and _as_numbered(columns[rival]) not in ([], numbers):
                raise _which(f"of {shown[key]} and {shown[rival]} names the image", "key")
    return key, labels


def folded(title: str) -> str:
    """Return the title in lower case and without punctuation."""
    return re.sub(r"[\W_]", "", title.casefold())


def _likely_key(
    columns: list[tuple[str, ...]], titles: list[str], used: list[int], labels: list[int]
) -> int:
    filled = [n for n, column in enumerate(columns) if any(column)]
    files = [n for n in filled if 2 * sum(map(has_image_suffix, columns[n])) > len(columns[n])]
    titled = [titles.index(title) for title in _KEY_TITLES if title in titles]
    others = [n for n in used if not _is_label(titles, n)]
    unique = [n for n in others if len(set(columns[n])) == len(columns[n])]
    unique.sort(key=lambda n: titles[n : n + 1] == ["index"])
    return next((n for n in files + titled + unique + others + filled if n not in labels), 0)


def _likely_labels(
    columns: list[tuple[str, ...]], titles: list[str], others: list[int], key: int, shown: list[str]
) -> list[int]:
    labelled = [n for n in range(len(titles)) if _is_label(titles, n) and n != key]
    for candidates in [n for n in labelled if titles[n] == "label"], labelled, others:
        if len(candidates) == 1:
            return candidates
    marked = [n for n in others if all(cell.lower() in (*_MARKS, "-1") for cell in columns[n])]
    if titles and others and marked == others:
        return marked
    listing = textwrap.shorten(", ".join(shown), _LONGEST_LISTING)
    unclear = _which(f"of {listing} holds the label", "label")
    several = ". With a column for each class (0 or 1) or value, give them all, as in a,b,c"
    raise Unclear(f"{unclear}{several}") if titles else unclear


def _is_number(cell: str) -> bool:
    return cell.lower() in _MARKS or as_number(cell) is not None


def _is_label(titles: list[str], column: int) -> bool:
    return column < len(titles) and titles[column] in _LABEL_TITLES


def _as_numbered(cells: tuple[str, ...]) -> list[int]:
    """Return the cells as numbers, or an empty list unless they are all different numbers."""
    numbers = [int(match[1]) for cell in cells if (match := _NUMBERED.fullmatch(cell))]
    return numbers if len(set(numbers)) == len(cells) else []


def _named_column(name: str | None, header: list[str], width: int, setting: str) -> int | None:
    """Find a column by its exact title, then ignoring case, then punctuation, then by number."""
    if name is None:
        return None
    for spelling in str, str.casefold, folded:
        wanted = spelling(composed(name.strip()))
        matches = [n for n, title in enumerate(header) if wanted and spelling(title) == wanted]
        if len(matches) > 1:
            first, second = (f"{header[n]!r} (column {n + 1})" for n in matches[:2])
            raise Unclear(f"{name!r} could be {first} or {second}. Give one as {setting}")
        if matches:
            return matches[0]
    if name.isdecimal() and 1 <= int(name) <= width:
        return int(name) - 1
    raise Unclear(f"it has no column {name!r} ({setting})")


def _which(question: str, role: str) -> Unclear:
    return Unclear(
        f"it is not clear which column {question}. "
        f"Give its title, or its number from 1, as data.{role}_column"
    )


# ImageNet's validation labels, from ILSVRC2012_devkit_t12.tar.gz.


def read_devkit(path: StoragePath) -> tuple[list[str], list[str]]:
    """Return each image's name and WordNet id. Only meta.mat says what the devkit's ids mean."""
    from scipy.io import loadmat  # It is slow to import.

    archive = io.BytesIO(path.content())
    try:
        with tarfile.open(fileobj=archive) as tar:
            meta = loadmat(io.BytesIO(_member(tar, "data/meta.mat")), squeeze_me=True)
            truth = _member(tar, "data/ILSVRC2012_validation_ground_truth.txt").split()
        wnids = {int(synset["ILSVRC2012_ID"]): str(synset["WNID"]) for synset in meta["synsets"]}
        labels = [wnids[int(number)] for number in truth]
    except (tarfile.TarError, EOFError, OSError, ValueError, LookupError) as error:
        raise UserError(f"{path} is not a whole devkit of ILSVRC2012: {error}") from error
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
    labels: list[str]  # No label is "", and several classes or values are a JSON list.
    columns: list[str] | None = None  # These are the titles, if each class or value has a column.


def read_table(path: StoragePath, choice: ColumnChoice) -> Table:
    """Read each image's name and label from a text table, JSON, Parquet or ImageNet's devkit."""
    if "devkit" in path.name.lower() and path.name.lower().endswith((".tar.gz", ".tgz", ".tar")):
        return Table(*read_devkit(path))
    kind = format_of(path, content := path.content())
    if kind not in (None, "JSON", "Parquet"):
        raise UserError(f"Can't read the labels in {path}: it is {kind}. {_GIVE_A_TABLE}")
    text = "" if kind == "Parquet" else as_text(path, content)
    try:
        if kind:
            rows = json_rows(text) if kind == "JSON" else parquet_rows(content)
            return _under_titles(next(rows), starmap(Row, enumerate(rows, start=1)), choice)
        del content
        return _parse(text, choice)
    except (csv.Error, Unclear) as error:
        raise UserError(f"Can't read the labels in {path}: {error}.") from error
    except ValueError as error:
        reason = textwrap.shorten(str(error), _LONGEST_LISTING)
        raise UserError(
            f"Can't read the labels in {path} as {kind}: {reason}. {_GIVE_A_TABLE}"
        ) from error


def read_columns(path: StoragePath) -> dict[str, list[str]]:
    """Return the first rows of a table whose first row has the titles, by title."""
    kind = format_of(path, content := path.content())
    try:
        text = "" if kind == "Parquet" else as_text(path, content)
        plain = (row.cells for row in read_rows(text))
        rows = {"Parquet": parquet_rows(content), "JSON": json_rows(text)}.get(kind or "", plain)
        titles, *body = list(islice(rows, 10 * _ROWS_STUDIED)) or [[]]
    except (csv.Error, ValueError) as error:
        raise UserError(f"Can't read {path}: {textwrap.shorten(str(error), 200)}.") from error
    return {title: ["".join(row[n : n + 1]) for row in body] for n, title in enumerate(titles)}


def titles_a_label(title: str) -> bool:
    return folded(title) in _LABEL_TITLES


def read_list(path: StoragePath, key_column: str | None) -> Iterator[list[str]]:
    """Yield ways to read a list of images: first as whole lines, then as a table's column."""
    if not format_of(path, content := path.content()):
        lines = map(str.strip, as_text(path, content).splitlines())
        if not (keys := [line for line in lines if line and line[0] != "#"]):
            raise UserError(f"The list {path} is empty.")
        yield keys
    try:
        yield read_table(path, ColumnChoice(key_column, wants_labels=False)).keys
    except UserError:  # key_column may be meant only for the label table.
        yield read_table(path, ColumnChoice(wants_labels=False)).keys


def _parse(text: str, choice: ColumnChoice) -> Table:
    rows = read_rows(text)
    first = list(islice(rows, _ROWS_STUDIED))
    cells = [row.cells for row in first]
    header = next((row for row in first[:20] if is_header(row.cells, choice)), None)
    over_numbers = (r for n, r in enumerate(first[:20]) if heads_numbers(r.cells, cells[n + 1 :]))
    header = header or next(over_numbers, None)
    if not header and len(first) > 1 and not first[0].cells[0] and first[1].cells[0].isdecimal():
        header = first[0]  # pandas and R write their row numbers under an empty title.
    first = first[first.index(header) + 1 :] if header else first
    return _under_titles(header.cells if header else [], chain(first, rows), choice)


def _under_titles(header: list[str], rows: Iterator[Row], choice: ColumnChoice) -> Table:
    """Build the table from the rows below the header, which may be empty."""
    first = list(islice(rows, _ROWS_STUDIED))
    if choice.task != "regression" and _blank_for_zero(header, [row.cells for row in first]):
        whole = _with_zeros(header, [*first, *rows])
        first, rows = whole[:_ROWS_STUDIED], iter(whole[_ROWS_STUDIED:])
    widths = Counter(len(row.cells) for row in first if len(row.cells) > choice.wants_labels)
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
    key, chosen = choose_columns(body, header, choice)

    width, keys, labels = max(width, len(titles)), list[str](), []
    # In Kaggle's ImageNet table, boxes follow the class's id. CelebA writes -1 for 0.
    is_kaggles = [titles[n : n + 1] for n in chosen] == [["predictionstring"]]
    is_signed = {row[n] for row in body for n in chosen if n < len(row)} == {"-1", "1"}
    zeros = [""] if choice.task == "multi_label" else []
    if is_signed and choice.task != "regression":
        zeros.append("-1")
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
                labels.append(joined_cells(texts, choice.task, line) if all(texts) else "")
            elif chosen:
                nothing = "[]" if choice.task == "multi_label" else ""
                labels.append((texts[0].partition(" ")[0] if is_kaggles else texts[0]) or nothing)
    if not keys:
        raise Unclear(f"column {key + 1}, which should name the images, is empty")
    if choice.task == "multi_label" and len(chosen) == 1:
        keys, labels = _one_row_each(keys, labels)
    is_named = header and (len(chosen) > 1 or choice.task == "regression")
    if len(chosen) > 1 and choice.task in (None, "single_label"):
        is_one_hot = all(label[1:-1].isdecimal() for label in labels if label)
        labels = [label[1:-1] for label in labels] if is_one_hot else labels
    return Table(keys, labels, [header[column] for column in chosen] if is_named else None)


def _with_zeros(header: list[str], rows: list[Row]) -> list[Row]:
    """Fill in the zeros that a spreadsheet's user has left blank."""
    blank = set(_blank_for_zero(header, [row.cells for row in rows]))

    def filled(cells: list[str]) -> list[str]:
        padded = cells + [""] * (max(blank) + 1 - len(cells))
        return ["0" if not cell and n in blank else cell for n, cell in enumerate(padded)]

    are_data = [bool(blank) and row.cells[0][:1] != "#" for row in rows]
    return [
        row._replace(cells=filled(row.cells)) if is_data else row
        for row, is_data in zip(rows, are_data, strict=True)
    ]


def _one_row_each(keys: list[str], labels: list[str]) -> tuple[list[str], list[str]]:
    """Merge the rows of a table that has a row for each class of each image."""
    classes = defaultdict[str, dict[str, None]](dict)
    for key, label in zip(keys, labels, strict=True):
        classes[key].update({} if label == "[]" else {label: None})
    if all(len(names) < 2 for names in classes.values()):
        return keys, labels
    return list(classes), [json.dumps(list(names)) for names in classes.values()]


def joined_cells(cells: list[str], task: str | None, line: int) -> str:
    """Join a row's cells into one label: its values, or the indices of the marked classes."""
    if task == "regression":
        return json.dumps(cells)
    if odd := [cell for cell in cells if cell.lower() not in _MARKS]:
        raise Unclear(
            f"row {line:,} has {odd[0][:40]!r} where a class's column must have 0 or 1. Recode it "
            "or, if the columns hold values to predict, set data.task to regression"
        )
    marked = [index for index, cell in enumerate(cells) if _MARKS[cell.lower()]]
    if task == "single_label" and len(marked) != 1:
        raise Unclear(f"row {line:,} marks {len(marked)} classes, but data.task is single_label")
    return str(marked)
