"""From class labels as people write them to class numbers."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from vitscale.data.io.text import is_plain_text
from vitscale.data.problems import Problem
from vitscale.errors import did_you_mean

MAX_CLASSES = 1_000_000
# It matches 3, 3.0, numpy's 3.000e+00, and a spreadsheet's 3,0.
_NUMBER = re.compile(r"[-+]?(\d{1,30}(\.\d*|,0{1,2})?|\.\d+)(e[-+]?\d{1,2})?", re.ASCII | re.I)
_MISSING_VALUES = {"na", "n/a", "#n/a", "nan", "null", "<na>"}
_LIST_THEM = "If that is meant, list the classes' names in a file, and give it as data.classes."

# Given a label's index and a message, it names the first sample that has the label.
ProblemAt = Callable[[int, str], Problem]


def as_number(label: str) -> float | None:
    return float(label.replace(",", ".")) if _NUMBER.fullmatch(label) else None


@dataclass(frozen=True, eq=False)
class ClassNumbers:
    """The class number of each of a set's distinct labels."""

    written: Sequence[str]
    problem_at: ProblemAt
    numbers: np.ndarray  # An unknown label has -1, and so has the extra entry at the end.
    class_names: list[str] | None
    problems: Sequence[Problem]
    unmatched_numbers: np.ndarray  # Matching to another set leaves these as they are.
    # If data.classes lists numbers, a label could be a class's name or its index in that list.
    # This is the guess that was made, or None if none was needed.
    guessed_names: bool | None = None

    @classmethod
    def read(
        cls,
        written: Sequence[str],
        are_names: bool,
        stored_list: list[str] | None,
        given_list: list[str] | None,
        problem_at: ProblemAt,
    ) -> Self:
        """Number the labels. `stored_list` came with the data, and `given_list` is data.classes."""
        guess = None
        if given_list and not stored_list and not are_names:
            are_names = guess = set(written) <= set(given_list)
        numbering = _number_labels(written, are_names, stored_list or given_list, problem_at)
        classes = cls(written, problem_at, *numbering, numbering.numbers, guess)
        if stored_list and given_list:
            classes = classes.matched_to(given_list, "data.classes")
        return replace(classes, unmatched_numbers=classes.numbers)

    def name(self, number: int) -> str:
        return self.class_names[number] if self.class_names else str(number)

    def read_like(self, other: "ClassNumbers") -> Self:
        """Adopt another set's guess, so that one number doesn't mean two classes in the two."""
        if self.guessed_names is None or other.guessed_names is None:
            return self
        if any(as_number(label) is None for label in (*self.written, *other.written)):
            return self
        numbering = _number_labels(
            self.written, other.guessed_names, self.class_names, self.problem_at
        )
        return replace(self._with(numbering), unmatched_numbers=numbering.numbers)

    def matched_to(self, class_names: list[str], owner: str) -> Self:
        """Renumber the classes by their names, in the order of `class_names`."""
        if not self.class_names or self.class_names == class_names or self.problems:
            return self
        names = [self.class_names[number] for number in self.numbers[:-1]]
        return self._with(_by_name(names, class_names, owner, self.problem_at))

    def numbered_by_name(self) -> Self:
        """Take each class's name for its number, as for folders that are called 0 to 10."""
        numbers = np.array(list(map(int, self.class_names or ())))[self.numbers[:-1]]
        return self._with(_Numbering(_with_no_label(numbers), None, []))

    def _with(self, numbering: "_Numbering") -> Self:
        return replace(self, **numbering._asdict())


class _Numbering(NamedTuple):
    numbers: np.ndarray
    class_names: list[str] | None
    problems: list[Problem]


def _with_no_label(numbers: Sequence[int] | np.ndarray) -> np.ndarray:
    """Append -1, so that a sample without a label, whose code is -1, gets no class."""
    return np.append(numbers, -1).astype(np.int64)


def _number_labels(
    labels: Sequence[str], are_names: bool, class_list: list[str] | None, problem_at: ProblemAt
) -> _Numbering:
    """Keep numbers as they are. Number names by `class_list`, or else in sorted order."""
    values = [None if are_names else as_number(label) for label in labels]
    if None not in values:
        return _as_indices(labels, class_list, problem_at)
    if class_list:
        return _by_name(labels, class_list, "the class list", problem_at)
    problems = _unprintable(labels, problem_at)
    if not (problems or are_names):
        problems = _likely_typos(labels, values, problem_at)
    return _by_name(labels, sorted(labels), "", problem_at)._replace(problems=problems)


def _by_name(
    labels: Sequence[str], class_names: list[str], owner: str, problem_at: ProblemAt
) -> _Numbering:
    numbers = {name: number for number, name in enumerate(class_names)}
    problems: list[Problem] = []
    for index, label in enumerate(labels):
        if label not in numbers:
            hint = "" if problems else did_you_mean(label, class_names)
            problems.append(
                problem_at(index, f"has the class {label!r}, which {owner} lacks.{hint}")
            )
    found = [numbers.get(label, -1) for label in labels]
    return _Numbering(_with_no_label(found), class_names, problems)


def _as_indices(
    labels: Sequence[str], class_list: list[str] | None, problem_at: ProblemAt
) -> _Numbering:
    classes = len(class_list) if class_list else MAX_CLASSES
    numbers, problems = np.full(len(labels), -1), []
    for index, label in enumerate(labels):
        value = as_number(label)
        if value is not None and value.is_integer() and 0 <= value < classes:
            numbers[index] = value
            continue
        reason = "as the class list has it" if class_list else "which is the limit"
        message = (
            f"has the label {label}, which is out of range. It must be a whole number from 0 to "
            f"{classes - 1:,}, {reason}."
        )
        if value is not None and (value < -1 or not value.is_integer()):
            message += " For a regression, set data.task to regression."
        problems.append(problem_at(index, message))
    return _Numbering(_with_no_label(numbers), class_list, problems)


def _unprintable(labels: Sequence[str], problem_at: ProblemAt) -> list[Problem]:
    reason = "which holds a control character or is not UTF-8. Rename it."
    return [
        problem_at(index, f"has the label {label!r}, {reason}")
        for index, label in enumerate(labels)
        if not is_plain_text(label)
    ]


def _likely_typos(
    labels: Sequence[str], values: list[float | None], problem_at: ProblemAt
) -> list[Problem]:
    """Find labels that look mistyped. Each would become a class, and shift the others' numbers."""
    names = [index for index, value in enumerate(values) if value is None]
    numbers = [index for index, value in enumerate(values) if value is not None]
    if numbers:
        odd, usual = sorted([names, numbers], key=len)
        message = f"but others are like {labels[usual[0]]!r}: numbers and names are mixed."
        return [problem_at(n, f"has the label {labels[n]!r}, {message} {_LIST_THEM}") for n in odd]

    problems, spellings = [], dict[str, str]()
    for index, label in enumerate(labels):
        folded = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if folded in _MISSING_VALUES:
            reason = f"which stands for a missing value. {_LIST_THEM}"
        elif (first := spellings.setdefault(folded, label)) != label:
            reason = f"but others have {first!r}. Fix the typo, or list both in data.classes."
        else:
            continue
        problems.append(problem_at(index, f"has the label {label!r}, {reason}"))
    return problems
