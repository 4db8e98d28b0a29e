"""A set's labels, in three kinds: one class for each image, several classes, or values.

As in a categorical column of pandas, each distinct label is a *category*, and each sample has the
*code* of its category, or -1 if it has no label. A kind says what the categories mean.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from vitscale.config.run import Task
from vitscale.data.labels.classes import ClassNumbers, ProblemAt
from vitscale.data.labels.lists import SEPARATORS, NameLists, guess_task, read_values, split_names
from vitscale.data.problems import Problem


class LabelColumn(NamedTuple):
    """The labels of a source's samples, as they are written."""

    categories: list[str]
    codes: np.ndarray
    first_samples: Sequence[int] = ()  # This is the first sample of each category.
    counts: Sequence[int] = ()  # This is the number of samples in each category.
    are_names: bool = False  # If true, the labels are names even if they look like numbers.

    @classmethod
    def of(cls, labels: Iterable[str | None], are_names: bool = False) -> "LabelColumn":
        """Build the column from each sample's label."""
        seen: dict[str, int] = {}
        numbered = (-1 if text is None else seen.setdefault(text, len(seen)) for text in labels)
        codes = np.fromiter(numbered, np.int32)
        found, first, counts = np.unique(codes, return_index=True, return_counts=True)
        is_label = found >= 0
        return cls(
            list(seen), codes, first[is_label].tolist(), counts[is_label].tolist(), are_names
        )


@dataclass(frozen=True)
class WrittenLabels:
    """A column of labels with its class lists, before it is read as one of the kinds."""

    column: LabelColumn
    stored_list: list[str] | None  # This list came with the data.
    given_list: list[str] | None  # This list is data.classes.
    problem_at: ProblemAt

    @property
    def class_list(self) -> Sequence[str]:
        return self.stored_list or self.given_list or ()

    def read_as(self, task: Task | None) -> "Labels":
        """Read the labels for this task or, without one, for the task that they look like."""
        if task:
            return KINDS[task].read(self)
        categories = [] if self.column.are_names else self.column.categories
        task, unclear = guess_task(categories, self.class_list)
        labels = KINDS[task].read(self)
        if unclear is None:
            return labels
        message = (
            f"has the label {categories[unclear]!r}, which could be one class or several. Set "
            "data.task to single_label or multi_label."
        )
        return replace(labels, reading_problems=[self.problem_at(unclear, message)])

    def number(self, names: Sequence[str], problem_at: ProblemAt | None = None) -> ClassNumbers:
        """Give a class number to each of these names."""
        lists = self.stored_list, self.given_list
        return ClassNumbers.read(
            names, self.column.are_names, *lists, problem_at or self.problem_at
        )


@dataclass(frozen=True, eq=False)
class Labels:
    """What all kinds of labels can do. Each method takes the samples' codes."""

    task: ClassVar[Task]
    written: WrittenLabels
    classes: ClassNumbers
    reading_problems: Sequence[Problem] = field(default=(), kw_only=True)
    outputs: int = field(default=0, kw_only=True)  # This is 0 until a head is matched.

    @classmethod
    def read(cls, written: WrittenLabels) -> Self:
        raise NotImplementedError

    @classmethod
    def from_numbers(cls, written: WrittenLabels, numbers: Sequence[list[Any]]) -> Self:
        """Build the labels from what `numbers_of` returns for each category."""
        raise NotImplementedError

    @property
    def problems(self) -> list[Problem]:
        return [*self.reading_problems] or [*self.classes.problems]

    def single_classes(self, codes: np.ndarray) -> np.ndarray:
        """Return each sample's class, or -1 if this kind doesn't give it exactly one."""
        return np.full(codes.shape, -1, np.int64)

    def collate(self, codes: np.ndarray) -> np.ndarray:
        """Return what a batch holds as its labels."""
        return self.single_classes(codes)

    def numbers_of(self, code: int) -> list[Any]:
        """Return one sample's class numbers, or its values."""
        return sorted(self.memberships(np.array([code]))[1].tolist())

    def as_text(self, code: int, class_names: Sequence[str] | None = None) -> str:
        name = class_names.__getitem__ if class_names else self.classes.name
        return "|".join(map(name, self.numbers_of(code)))

    def memberships(
        self, codes: np.ndarray, numbers: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return an entry for each class that a sample has: the sample's row, and the class."""
        rows, names = self._names_in(codes)
        classes = (self.classes.numbers if numbers is None else numbers)[names]
        return rows[classes >= 0], classes[classes >= 0]

    def checksums(self, numbers: np.ndarray) -> np.ndarray:
        """Return for each code a number that follows the label's meaning, not its spelling."""
        raise NotImplementedError

    def _names_in(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return an entry for each name that a sample has: its row, and its index in `classes`."""
        return np.zeros(0, int), np.zeros(0, int)


@dataclass(frozen=True, eq=False)
class OneClass(Labels):
    task = "single_label"

    @classmethod
    def read(cls, written: WrittenLabels) -> Self:
        return cls(written, written.number(written.column.categories))

    @classmethod
    def from_numbers(cls, written: WrittenLabels, numbers: Sequence[list[Any]]) -> Self:
        return cls(written, written.number([str(found[0] if found else 0) for found in numbers]))

    def single_classes(self, codes: np.ndarray) -> np.ndarray:
        return self.classes.numbers[codes]

    def checksums(self, numbers: np.ndarray) -> np.ndarray:
        return numbers

    def _names_in(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(len(codes)), codes


@dataclass(frozen=True, eq=False)
class SeveralClasses(Labels):
    task = "multi_label"
    lists: NameLists

    @classmethod
    def read(
        cls,
        written: WrittenLabels,
        known_names: Sequence[str] | None = None,
        separators: str = SEPARATORS,
    ) -> Self:
        """Split each label into names. No character within `known_names` is a separator."""
        column, known = written.column, known_names or written.class_list
        lists = split_names(column.categories, known, "" if column.are_names else separators)
        return cls._from_lists(written, NameLists(lists))

    @classmethod
    def from_numbers(cls, written: WrittenLabels, numbers: Sequence[list[Any]]) -> Self:
        return cls._from_lists(written, NameLists([list(map(str, found)) for found in numbers]))

    @classmethod
    def _from_lists(cls, written: WrittenLabels, lists: NameLists) -> Self:
        def problem_at(name: int, message: str) -> Problem:
            return written.problem_at(lists.first_labels[name], message)

        return cls(written, written.number(lists.names, problem_at), lists)

    def collate(self, codes: np.ndarray) -> np.ndarray:
        if not self.outputs:
            return self.single_classes(codes)
        marks = np.zeros((len(codes), self.outputs), np.float32)
        marks[self.memberships(codes)] = 1
        return marks

    def checksums(self, numbers: np.ndarray) -> np.ndarray:
        checksums = np.zeros(len(self.written.column.categories) + 1, np.int64)
        codes, classes = self.memberships(np.arange(len(checksums) - 1), numbers)
        np.add.at(checksums, codes, (classes + 1) ** 2 * 2_654_435_761 % (2**31 - 1))
        return checksums

    def _names_in(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.lists.pairs(codes)


@dataclass(frozen=True, eq=False)
class Values(Labels):
    """The targets of a regression. The class names are the titles of its outputs."""

    task = "regression"
    values: np.ndarray  # The shape is (categories + 1, outputs). The last row serves code -1.

    @classmethod
    def read(cls, written: WrittenLabels) -> Self:
        values, problems = read_values(written.column.categories, written.problem_at)
        titles, width = written.stored_list or [], values.shape[1]
        titled = written
        if len(titles) == 1 < width:  # One column holds a list of values.
            titled = replace(written, stored_list=[f"{titles[0]}_{n}" for n in range(width)])
        return cls(written, titled.number([]), values, reading_problems=problems)

    @classmethod
    def from_numbers(cls, written: WrittenLabels, numbers: Sequence[list[Any]]) -> Self:
        column = written.column._replace(categories=list(map(str, numbers)))
        return cls.read(replace(written, column=column))

    def collate(self, codes: np.ndarray) -> np.ndarray:
        return self.values[codes] if self.outputs else self.single_classes(codes)

    def numbers_of(self, code: int) -> list[Any]:
        # Going through text lets a float32 keep its short spelling.
        return [float(str(value)) for value in self.values[code]]

    def as_text(self, code: int, class_names: Sequence[str] | None = None) -> str:
        return "|".join(map(str, self.numbers_of(code)))

    def checksums(self, numbers: np.ndarray) -> np.ndarray:
        return np.array([zlib.crc32(row.tobytes()) for row in self.values])


KINDS: dict[Task, type[Labels]] = {kind.task: kind for kind in (OneClass, SeveralClasses, Values)}
