"""From one set's labels, as they are written, to the numbers of classes."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from vitscale.data.problems import Problem
from vitscale.data.text import is_plain
from vitscale.errors import did_you_mean

MAX_CLASSES = 1_000_000

# 3, 3.0, numpy's 3.000e+00, and a spreadsheet's 3,0.
_NUMBER = re.compile(r"[-+]?(\d{1,30}(\.\d*|,0{1,2})?|\.\d+)(e[-+]?\d{1,2})?", re.ASCII | re.I)
_GAPS = {"na", "n/a", "#n/a", "nan", "null", "<na>"}
_LIST_THEM = "If that is meant, list the classes' names in a file, and give it as data.classes."

Blame = Callable[[int, str], Problem]  # the first sample with a label, by that label's place


@dataclass(frozen=True)
class Numbering:
    numbers: np.ndarray  # the class of each distinct label
    class_names: list[str] | None
    problems: list[Problem] = field(default_factory=list)


def as_number(label: str) -> float | None:
    return float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else None


def number_labels(
    labels: Sequence[str], are_names: bool, class_list: list[str] | None, blame: Blame
) -> Numbering:
    """Numbers stay as they are. Names follow `class_list`, or else their sorted order."""
    values = [None if are_names else as_number(label) for label in labels]
    if None not in values:
        return _as_indices(labels, class_list, blame)
    if class_list:
        return by_name(labels, class_list, "the class list", blame)
    problems = _unprintable(labels, blame) or ([] if are_names else _doubts(labels, values, blame))
    numbering = by_name(labels, sorted(labels), "", blame)
    return Numbering(numbering.numbers, numbering.class_names, problems)


def by_name(labels: Sequence[str], class_names: list[str], source: str, blame: Blame) -> Numbering:
    numbers = {name: number for number, name in enumerate(class_names)}
    unknown = [place for place, label in enumerate(labels) if label not in numbers]
    problems = [
        blame(
            place,
            f"has the class {labels[place]!r}, which {source} lacks."
            + (did_you_mean(labels[place], class_names) if place == unknown[0] else ""),
        )
        for place in unknown
    ]
    found = np.array([numbers.get(label, -1) for label in labels], dtype=np.int64)
    return Numbering(found, class_names, problems)


def _as_indices(labels: Sequence[str], class_list: list[str] | None, blame: Blame) -> Numbering:
    classes = len(class_list) if class_list else MAX_CLASSES
    numbers, problems = np.full(len(labels), -1), []
    for place, label in enumerate(labels):
        value = as_number(label)
        if value is not None and value.is_integer() and 0 <= value < classes:
            numbers[place] = value
        else:
            source = "as the class list has it" if class_list else "which is the limit"
            message = f"It must be a whole number from 0 to {classes - 1:,}, {source}."
            problems.append(
                blame(place, f"has the label {label}, which is out of range. {message}")
            )
    return Numbering(numbers, class_list, problems)


def _unprintable(labels: Sequence[str], blame: Blame) -> list[Problem]:
    reason = "which holds a control character or is not UTF-8. Rename it."
    return [
        blame(place, f"has the label {label!r}, {reason}")
        for place, label in enumerate(labels)
        if not is_plain(label)
    ]


def _doubts(labels: Sequence[str], values: list[float | None], blame: Blame) -> list[Problem]:
    """A slip in a label must not become a class of its own, and shift the others."""
    names = [place for place, value in enumerate(values) if value is None]
    numbers = [place for place, value in enumerate(values) if value is not None]
    if numbers:
        odd, usual = sorted([names, numbers], key=len)
        message = f"while others have such as {labels[usual[0]]!r}: numbers and names are mixed."
        return [blame(p, f"has the label {labels[p]!r}, {message} {_LIST_THEM}") for p in odd]

    problems, spellings = [], dict[str, str]()
    for place, label in enumerate(labels):
        folded = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if folded in _GAPS:
            doubt = "which stands for a missing value"
        elif (first := spellings.setdefault(folded, label)) != label:
            doubt = f"which may be a slip for {first!r}"
        else:
            continue
        problems.append(blame(place, f"has the label {label!r}, {doubt}. {_LIST_THEM}"))
    return problems
