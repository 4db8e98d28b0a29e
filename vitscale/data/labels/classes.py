"""From labels as people write them to class numbers."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from vitscale.data.io.text import is_plain_text
from vitscale.data.problems import Problem
from vitscale.errors import did_you_mean

# From one set's labels, as they are written, to the numbers of classes.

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
            if value is not None and (value < -1 or not value.is_integer()):
                message += " For a regression, set data.task to regression."
            problems.append(
                blame(place, f"has the label {label}, which is out of range. {message}")
            )
    return Numbering(numbers, class_list, problems)


def _unprintable(labels: Sequence[str], blame: Blame) -> list[Problem]:
    reason = "which holds a control character or is not UTF-8. Rename it."
    return [
        blame(place, f"has the label {label!r}, {reason}")
        for place, label in enumerate(labels)
        if not is_plain_text(label)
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


# One set's labels.


class Labels:
    """A sample's row points to one of the set's distinct labels, and that to a class."""

    numbers: np.ndarray
    problems: list[Problem]
    _numbering: Numbering

    def __init__(
        self,
        written: Sequence[str],
        are_names: bool,
        own_list: list[str] | None,
        given_list: list[str] | None,
        blame: Blame,
    ) -> None:
        """`own_list` came with the shards, and `given_list` is data.classes."""
        self.written = written
        self.blame = blame
        self._class_list = own_list or given_list
        # If data.classes holds numbers, a label could be a class's name or its place in the list.
        self._is_guess = bool(given_list and not own_list and not are_names)
        self._read(are_names or (self._is_guess and set(written) <= set(given_list or ())))
        if own_list and given_list:
            self.renumber(given_list, "data.classes")
            self.own_numbers = self.numbers

    @property
    def class_names(self) -> list[str] | None:
        return self._numbering.class_names

    def name(self, number: int) -> str:
        return self.class_names[number] if self.class_names else str(number)

    def read_like(self, other: "Labels") -> None:
        """So that the same number doesn't mean two classes in two sets."""
        are_numbers = all(as_number(label) is not None for label in (*self.written, *other.written))
        if self._is_guess and other._is_guess and are_numbers:
            self._read(other._are_names)

    def renumber(self, class_names: list[str], source: str) -> None:
        """Match the classes to `class_names` by name."""
        own = self.class_names
        if own and own != class_names and not self.problems:
            names = [own[number] for number in self._numbering.numbers]
            self._use(by_name(names, class_names, source, self.blame))

    def number_by_name(self) -> None:
        """For classes that are named by their numbers, as in folders 0 to 10."""
        numbers = np.array(list(map(int, self.class_names or ())))[self._numbering.numbers]
        self._use(Numbering(numbers, None))

    def _read(self, are_names: bool) -> None:
        self._are_names = are_names
        self._use(number_labels(self.written, are_names, self._class_list, self.blame))
        self.own_numbers = self.numbers

    def _use(self, numbering: Numbering) -> None:
        self._numbering, self.problems = numbering, list(numbering.problems)
        self.numbers = np.append(numbering.numbers, -1).astype(np.int64)  # NO_LABEL finds itself
