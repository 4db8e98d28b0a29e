"""Labels that are more than one class: several names, or values to regress."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from vitscale.config.run import Task
from vitscale.data.labels.classes import ProblemAt, as_number
from vitscale.data.problems import Problem

SEPARATORS = "|;, "  # The first of these that any label contains is used.
_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,]+)""")  # It matches lists from Python and NumPy.


class Guess(NamedTuple):
    task: Task
    ambiguous: int | None = None  # This label could be one class or several.


def guess_task(labels: Sequence[str], class_list: Collection[str]) -> Guess:
    """Guess the task from a set's distinct labels."""
    if not labels or set(labels) <= set(class_list):
        return Guess("single_label")
    if all(map(_is_list, labels)):
        numbers = (as_number(item) or 0.0 for label in labels for item in _items(label))
        return Guess("multi_label" if all(n.is_integer() for n in numbers) else "regression")
    if any(map(_is_list, labels)) and any(map(str.isdecimal, labels)):
        return Guess("single_label", list(map(_is_list, labels)).index(True))
    separator = _separator(labels, ())
    if not separator or all(re.fullmatch(r"[-+]?\d+([.,]\d+)?", label) for label in labels):
        return Guess("single_label")
    lists = [_split(label, separator) for label in labels]
    uses = Counter(name for names in lists for name in set(names))
    recurring = (n for n, names in enumerate(lists) if names[1:] and max(map(uses.get, names)) > 1)  # type: ignore[type-var,operator]
    if (example := next(recurring, None)) is None:
        return Guess("single_label")
    are_combined = len(uses) <= len(labels) and len(set(map(len, lists))) > 1
    if all(map(str.isdecimal, uses)) or (class_list and uses.keys() <= set(class_list)):
        return Guess("multi_label")
    if are_combined and separator != " ":
        return Guess("multi_label")
    # "red apple" and "green apple" are two classes, and so are "fruit|apple" and "fruit|pear".
    return Guess("single_label", example if are_combined or separator in "|;" else None)


def look_combined(class_names: Sequence[str] | None) -> bool:
    """Return whether labels with these names could be mistaken for lists of classes."""
    return guess_task(class_names or (), ()) != Guess("single_label")


def split_names(
    labels: Sequence[str], class_list: Collection[str], separators: str
) -> list[list[str]]:
    """Split each label into the names of its classes."""
    cells = [label for label in labels if not _is_list(label)]
    separator = _separator(cells, class_list, separators)
    return _from_marks([_split(label, separator) for label in labels])


class NameLists:
    """The class names within each of a set's distinct labels, stored in flat arrays."""

    def __init__(self, lists: list[list[str]]) -> None:
        first: dict[str, int] = {}
        for label, names in enumerate(lists):
            for name in names:
                first.setdefault(name, label)
        self.names, self.first_labels = list(first), list(first.values())
        index_of = {name: index for index, name in enumerate(self.names)}
        self._flat = np.array([index_of[n] for names in lists for n in dict.fromkeys(names)], int)
        lengths = [len(set(names)) for names in lists]
        self._lengths = np.array([*lengths, 0])  # The code -1, for no label, finds an empty list.
        self._starts = self._lengths.cumsum() - self._lengths

    def pairs(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return for each name in these labels its row in `labels` and its index in `names`."""
        lengths = self._lengths[labels]
        rows = np.repeat(np.arange(len(labels)), lengths)
        within = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
        return rows, self._flat[self._starts[labels][rows] + within]


def read_values(labels: Sequence[str], problem_at: ProblemAt) -> tuple[np.ndarray, list[Problem]]:
    """Parse regression targets to (labels + 1, outputs). The last row stands for no label."""
    lists = [_items(label) if _is_list(label) else [label] for label in labels]
    outputs = max(1, Counter(map(len, lists)).most_common(1)[0][0]) if lists else 1
    values, problems = np.zeros((len(labels) + 1, outputs), np.float32), []
    for index, texts in enumerate(lists):
        row = list(map(_as_value, texts))
        if len(row) == outputs and all(abs(value) < 1e18 for value in row):  # Its square is finite.
            values[index] = row
        else:
            wanted = "a number" if outputs == 1 else f"{outputs} numbers"
            message = f"has the label {labels[index][:80]!r}, where a regression needs {wanted}."
            problems.append(problem_at(index, message))
    return values, problems


def _as_value(text: str) -> float:
    """Parse a number, or return NaN. A comma is decimal unless it could separate thousands."""
    with suppress(ValueError):
        is_unclear = re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text)
        return math.nan if is_unclear else float(text.replace(",", "."))
    return math.nan


def _is_list(label: str) -> bool:
    return label.startswith("[") and label.endswith("]")


def _items(label: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        return [str(int(item) if isinstance(item, bool) else item) for item in json.loads(label)]
    return ["".join(groups) for groups in _ITEM.findall(label[1:-1])]


def _separator(
    labels: Sequence[str], class_list: Collection[str], among: str = SEPARATORS
) -> str | None:
    """Return the first separator that occurs in the labels but in no class's name."""
    text, names = "".join(labels), "".join(class_list)
    return next((char for char in among if char in text and char not in names), None)


def _split(label: str, separator: str | None) -> list[str]:
    if _is_list(label):
        return list(filter(None, map(str.strip, _items(label))))
    return list(filter(None, map(str.strip, label.split(separator) if separator else [label])))


def _from_marks(lists: list[list[str]]) -> list[list[str]]:
    """Turn multi-hot lists such as [0, 1, 1] into class numbers. A lone [0, 1] is left as is."""
    if len(set(map(len, lists))) != 1 or len(lists[0]) < 2:
        return lists
    marks = [list(map(as_number, items)) for items in lists]
    if not all({*row} <= {0, 1} for row in marks) or marks == [[0, 1]]:
        return lists
    return [[str(index) for index, mark in enumerate(row) if mark] for row in marks]
