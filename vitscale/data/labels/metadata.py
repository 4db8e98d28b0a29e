"""The metadata files that Hugging Face's image folders have, as a table of labels."""

import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vitscale.data.io.paths import LocalPath
from vitscale.data.labels.tables import (
    ColumnChoice,
    Table,
    read_columns,
    read_table,
    titles_a_label,
)
from vitscale.errors import UserError

METADATA = "metadata.jsonl", "metadata.csv", "metadata.parquet"
BY_FOLDER = "To take the folders' names as the classes, set --data.label_field folder."


def is_metadata(name: str) -> bool:
    return posixpath.basename(name).lower() in METADATA


def read_metadata(files: Sequence[Path], choice: ColumnChoice) -> Table | None:
    """Return the files' labels, by each image's absolute path, or None if they hold no labels.

    The image names in each file are relative to its folder.
    """
    keys, labels, columns = [], list[Any](), None
    for file in files:
        path = LocalPath(file)
        cells = read_columns(path)
        if not (choice.label or any(map(titles_a_label, cells))):
            _refuse_if_any_has_classes(file, cells)
            return None
        table = read_table(path, choice)
        keys += [posixpath.normpath(file.parent.absolute() / key) for key in table.keys]
        labels, columns = labels + table.labels, table.columns
    return Table(keys, labels, columns) if keys else None


def groups_alike(first: Sequence[object], second: Sequence[object]) -> bool:
    """Return whether two labellings group the images alike, whatever they call the classes."""
    return len(set(first)) == len(set(second)) == len(set(zip(first, second, strict=True)))


def _refuse_if_any_has_classes(file: Path, cells: dict[str, list[str]]) -> None:
    """Raise if a column repeats its values, as classes do and captions or sizes don't."""
    folders = [posixpath.dirname(name) for name in cells.get("file_name", ())]
    for title, column in cells.items():
        repeats = 1 < len(set(column)) <= len(column) / 2
        if repeats and not (len(folders) == len(column) and groups_alike(folders, column)):
            raise UserError(
                f"The column {title!r} of {file} may hold the labels. If so, name it as "
                "--data.label_column."
            )
