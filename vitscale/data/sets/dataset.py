"""A set of samples, with their labels as numbers."""

import copy
import hashlib
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from vitscale.config.run import Task
from vitscale.data.io.images import Picture, Undecodable, at_white_level, decode
from vitscale.data.labels.class_lists import given_class_list
from vitscale.data.labels.classes import Labels
from vitscale.data.labels.lists import SEPARATORS, NameLists, guess_task, read_values
from vitscale.data.problems import Problem
from vitscale.data.sources.base import DataSource, LabelColumn, Pending
from vitscale.errors import UserError

_FINGERPRINTED_IMAGES = 64
_ROWS_AT_A_TIME = 2**20


class Dataset:
    """Labels are not required here: `with_classes` does that, for the objectives that need them."""

    def __init__(self, source: DataSource) -> None:
        self.source = source
        self.data = source.data
        self.problems, self.notes = list(source.problems), list(source.notes)
        self._doubts: list[Problem] = []
        self._column = source.label_column()
        self._places = self._column.places
        self._subset: np.ndarray | None = None  # each sample's number in the source
        self._own_list = list(source.class_names) if source.class_names is not None else None
        self._given_list = given_class_list(source.data)
        self.outputs = 0  # of the head, once `targets` are to be rows
        self.read_as(self.data.task or source.task or self._guess_task())
        if not len(self) and not self.problems:
            self.problems.append(Problem(f"There are no samples at {source.file_of(0)}."))

    def __len__(self) -> int:
        return len(self._places)

    def read_as(
        self, task: Task, class_names: Sequence[str] | None = None, separators: str = SEPARATORS
    ) -> None:
        """`class_names` are those that it will be matched to."""
        self.task, column = task, self._column
        written, self._of_values, firsts = column.distinct, list[Problem](), list[int]()

        def blame(place: int, message: str) -> Problem:
            return self._blame(firsts[place] if firsts else place, message)

        if task == "multi_label":
            known = class_names or self._own_list or self._given_list or ()
            self._lists = lists = NameLists(written, known, "" if column.are_names else separators)
            written, firsts = lists.names, lists.first_labels
        elif task == "regression":
            (self._values, self._of_values), written = read_values(written, blame), []
            if len(titles := self._own_list or []) == 1 < (outputs := self._values.shape[1]):
                self._own_list = [f"{titles[0]}_{n}" for n in range(outputs)]  # a column of lists
        self.classes = Labels(written, column.are_names, self._own_list, self._given_list, blame)

    def require_one_class(self, what: str) -> None:
        if self.task != "single_label":
            raise UserError(f"{what} needs one class for each image, but data.task is {self.task}.")

    def subset(self, samples: np.ndarray) -> Self:
        """Of a whole set, with all of its classes. `samples` ascend."""
        part = copy.copy(self)
        part._subset, part._places = samples, self._places[samples]
        vars(part).pop("fingerprint", None)
        return part

    @property
    def class_names(self) -> list[str] | None:
        return self.classes.class_names

    @property
    def label_problems(self) -> list[Problem]:
        doubts = self._doubts if self.task == "single_label" else []
        own = doubts or self.classes.problems + self._of_values
        return self.source.label_problems() + own if len(self) else []

    def labels(self, samples: np.ndarray | slice) -> np.ndarray:
        """Each one's class, or -1 if it hasn't exactly one."""
        places = self._places[samples]
        if self.task != "single_label":
            return np.full(places.shape, -1, np.int64)
        return self.classes.numbers[places]

    def label(self, sample: int) -> int:
        return int(self.labels(np.array([sample]))[0])

    def targets(self, samples: np.ndarray) -> np.ndarray:
        """What a batch holds: `labels`, or float32 (samples, outputs)."""
        if self.task == "single_label" or not self.outputs:
            return self.labels(samples)
        if self.task == "regression":
            return self.values(samples)
        marks = np.zeros((len(samples), self.outputs), np.float32)
        marks[self._pairs(self._places[samples], self.classes.numbers)] = 1
        return marks

    def values(self, samples: np.ndarray | slice) -> np.ndarray:
        """A regression's (samples, outputs)."""
        return self._values[self._places[samples]]

    def numbers_of(self, sample: int) -> list[Any]:
        """Its classes, or a regression's values."""
        if self.task == "regression":
            return [float(str(value)) for value in self._values[self._places[sample]]]
        return sorted(self._pairs(self._places[[sample]], self.classes.numbers)[1].tolist())

    def numbered_column(self) -> LabelColumn:
        """The whole set's, with the classes' numbers in place of how they were written."""

        def numbered(sample: int) -> str:
            numbers = self.numbers_of(sample)
            return str([*numbers, 0][0] if self.task == "single_label" else numbers)

        distinct = list(map(numbered, self._column.first_samples))
        return self._column._replace(distinct=distinct, are_names=False)

    def label_text(self, sample: int, class_names: Sequence[str] | None = None) -> str:
        if self._places[sample] < 0:
            return ""
        name = class_names.__getitem__ if class_names else self.classes.name
        return "|".join(map(str if self.task == "regression" else name, self.numbers_of(sample)))

    def class_counts(self, weights: np.ndarray | None = None) -> np.ndarray:
        """The samples of each class up to the last that has any, or the sum of their weights."""
        of_labels = np.bincount(self._places + 1, weights, 1 + len(self._column.distinct))[1:]
        labels, classes = self._pairs(np.arange(len(of_labels)), self.classes.numbers)
        return np.bincount(classes, of_labels[labels])

    def read(self, sample: int) -> Picture:
        return at_white_level(self.source.read(self._in_source(sample)), self.data.white_level)

    def request(self, samples: Sequence[int]) -> list[Pending]:
        def scaled(read: Pending) -> Picture:
            return at_white_level(read(), self.data.white_level)

        pending = self.source.request([self._in_source(sample) for sample in samples])
        return [partial(scaled, each) for each in pending] if self.data.white_level else pending

    @property
    def is_subset(self) -> bool:
        return self._subset is not None

    def examples_of_rarest_classes(self, most: int) -> list[int]:
        """Return a sample of each of at most that many labels, in ascending order."""
        if self.is_subset:
            _, firsts, counts = np.unique(self._places, return_index=True, return_counts=True)
        else:
            firsts, counts = np.array(self._column.first_samples), np.array(self._column.counts)
        return sorted(firsts[np.argsort(counts, kind="stable")[:most]].tolist())

    def key(self, sample: int) -> str:
        return self.source.key(self._in_source(sample))

    def file_of(self, sample: int) -> str:
        return self.source.file_of(self._in_source(sample))

    @property
    def sizes(self) -> np.ndarray | None:
        sizes = self.source.sizes()
        return sizes if sizes is None or self._subset is None else sizes[self._subset]

    @cached_property
    def fingerprint(self) -> str:
        """It follows the samples and their order, but not paths, times or how they are sharded."""
        digest, parts = hashlib.sha256(), 1 + len(self) // _ROWS_AT_A_TIME
        for part in () if (sizes := self.sizes) is None else np.array_split(sizes, parts):
            digest.update(part.tobytes())
        codes = self._codes(self.classes.own_numbers)
        for part in np.array_split(self._places, parts):
            digest.update(codes[part].astype("<i4").tobytes())
        spread = np.linspace(0, len(self) - 1, _FINGERPRINTED_IMAGES, dtype=int)
        for pending in self.request(spread.tolist()):
            with suppress(Undecodable):
                image = pending()
                digest.update(image if isinstance(image, bytes) else decode(image).tobytes())
        self.source.cancel_requests()
        return f"{len(self):,} samples ({digest.hexdigest()[:16]})"

    def files(self, as_matched: bool) -> list[tuple[str, int, str]]:
        """The source's, each with a checksum that covers its samples' sizes and labels too.

        `as_matched` takes the labels as they are numbered by the training set's class list.
        """
        numbers = self._codes(self.classes.numbers if as_matched else self.classes.own_numbers)
        files, start, sizes = [], 0, self.source.sizes()
        for name, count, checksum in self.source.files():
            own, start = slice(start, start + count), start + count
            labels = numbers[self._column.places[own]].astype("<i4")
            for part in labels, labels[:0] if sizes is None else sizes[own]:
                checksum = zlib.crc32(part.tobytes(), checksum)
            files.append((name, count, f"{checksum:08x}"))
        return files

    def undecodable(self, sample: int, reason: str) -> Problem:
        message = f"can't be decoded: {reason}."
        return Problem(message, self.file_of(sample), self.key(sample), stops_training=False)

    def _guess_task(self) -> Task:
        column = self._column
        labels = [] if column.are_names else column.distinct
        task, doubted = guess_task(labels, self._own_list or self._given_list or ())
        if doubted is not None:
            message = (
                f"has the label {labels[doubted]!r}, which could be one class or several. Set "
                "data.task to single_label or multi_label."
            )
            self._doubts = [self._blame(doubted, message)]
        if task != "single_label":
            self.notes.append(
                f"With labels such as {max(labels[:9], key=len)[:80]}, data.task is {task}."
            )
        return task

    def _pairs(self, places: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each class in those distinct labels: which of them has it, and its number."""
        rows, names = np.arange(len(places)), places
        if self.task != "single_label":
            rows, names = (
                self._lists.pairs(places) if self.task == "multi_label" else (rows[:0],) * 2
            )
        is_known = numbers[names] >= 0
        return rows[is_known], numbers[names][is_known]

    def _codes(self, numbers: np.ndarray) -> np.ndarray:
        """For each distinct label, a number that follows its meaning and not its spelling."""
        if self.task == "single_label":
            return numbers
        if self.task == "regression":
            return np.array([zlib.crc32(row.tobytes()) for row in self._values])
        codes = np.zeros(len(self._column.distinct) + 1, np.int64)
        labels, classes = self._pairs(np.arange(len(codes) - 1), numbers)
        np.add.at(codes, labels, (classes + 1) ** 2 * 2_654_435_761 % (2**31 - 1))
        return codes

    @property
    def numbers_in_source(self) -> np.ndarray:
        return np.arange(len(self)) if self._subset is None else self._subset

    def _in_source(self, sample: int) -> int:
        return int(sample if self._subset is None else self._subset[sample])

    def _blame(self, label: int, message: str) -> Problem:
        first, count = self._column.first_samples[label], self._column.counts[label]
        if others := count - 1:
            message += f" {others:,} more samples have that label."
        return Problem(message, self.source.file_of(first), self.source.key(first))
