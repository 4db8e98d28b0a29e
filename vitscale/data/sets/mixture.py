"""Several training sets as one, with their classes joined by name."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from vitscale.config.run import Task
from vitscale.credentials import redact_address
from vitscale.data.io.arrays import joined_if_known
from vitscale.data.io.cache import digest
from vitscale.data.io.images import Picture
from vitscale.data.labels.kinds import KINDS, LabelColumn, SeveralClasses
from vitscale.data.problems import Problem
from vitscale.data.sets.dataset import Dataset, written_labels
from vitscale.data.sources.base import DataSource, Pending
from vitscale.data.sources.spec import SetSpec
from vitscale.data.sources.stores import STORES


def mix(parts: list[Dataset], spec: SetSpec) -> Dataset:
    """Return the samples of all the parts, one after the other, under one class list."""
    tasks = {part.task for part in parts}
    task = next(task for task in ("multi_label", "regression", "single_label") if task in tasks)
    parts = [_read_as(part, task) for part in parts]
    names = list(dict.fromkeys(name for part in parts for name in part.classes.class_names or ()))
    unjoinable = _unjoinable(parts, task)
    if task != "regression":
        parts = [
            p.with_labels(classes=p.classes.matched_to(names, "the other sets")) for p in parts
        ]

    label_problems = [problem for part in parts for problem in part.label_problems] + unjoinable
    source = Mixture([part.source for part in parts], spec, label_problems)
    column = _joined([part.labels.written.column for part in parts], source.starts)
    numbers = [
        part.numbers_of(sample)
        for part in parts
        for sample in part.labels.written.column.first_samples
    ]
    labels = KINDS[task].from_numbers(written_labels(source, spec, column, names or None), numbers)
    problems = [problem for part in parts for problem in part.problems]
    notes, stores = [note for part in parts for note in part.notes], [p.store for p in parts]
    store = None
    if spec.store and all(stores):
        store = STORES[spec.store].join(source, list(filter(None, stores)))
        problems += store.problems
    return Dataset(source, spec, labels, problems, notes, store=store)


def _read_as(part: Dataset, task: Task) -> Dataset:
    written = part.labels.written
    if part.task == task:
        return part
    if task == "multi_label":  # Its class names may hold spaces and commas.
        return part.with_labels(SeveralClasses.read(written, separators="|;"))
    return part.with_labels(written.read_as(task))


def _unjoinable(parts: list[Dataset], task: Task) -> list[Problem]:
    lists = {tuple(part.class_names) for part in parts if part.class_names}
    if task == "regression":
        message = "The sets of data.train have other columns of values. Give the same."
        return [Problem(message)] if len(lists) > 1 else []
    message = (
        "has only numbers for its classes, so they can't be joined to the others' names. Give all "
        "the names as data.classes, with that set's first and in its order."
    )
    unnamed = [part for part in parts if lists and not part.class_names]
    return [Problem(f"{redact_address(part.spec.paths[0])} {message}") for part in unnamed]


def _joined(columns: list[LabelColumn], starts: list[int]) -> LabelColumn:
    if not any(column.categories for column in columns):  # This takes no memory for each sample.
        return LabelColumn([], np.broadcast_to(np.int32(-1), starts[-1]))
    categories, codes, first_samples, counts = list[str](), [], list[int](), list[int]()
    for column, start in zip(columns, starts, strict=False):
        codes.append(np.where(column.codes < 0, -1, column.codes + len(categories)))
        categories += column.categories
        first_samples += [start + first for first in column.first_samples]
        counts += column.counts
    return LabelColumn(categories, np.concatenate(codes), first_samples, counts)


class Mixture(DataSource):
    """A source that passes each request on to the part that holds the sample."""

    def __init__(self, parts: list[DataSource], spec: SetSpec, problems: list[Problem]) -> None:
        super().__init__(spec.paths, spec.data, spec.role)
        self.parts = parts
        self.starts = list(accumulate(map(len, parts), initial=0))
        self.is_remote = any(part.is_remote for part in parts)
        self._label_problems = problems

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, sample: int) -> Picture:
        part, index = self._locate(sample)
        return part.read(index)

    def request(self, samples: Sequence[int]) -> list[Pending]:
        return self._request(samples, lambda part, indices: part.request(indices))

    def request_field(self, samples: Sequence[int], name: str) -> list[Callable[[], Any]]:
        return self._request(samples, lambda part, indices: part.request_field(indices, name))

    def cancel_requests(self) -> None:
        for part in self.parts:
            part.cancel_requests()

    def key(self, sample: int) -> str:
        part, index = self._locate(sample)
        return part.key(index)

    def file_of(self, sample: int) -> str:
        part, index = self._locate(sample)
        return part.file_of(index) if len(part) else super().file_of(sample)

    def sizes(self) -> np.ndarray | None:
        return joined_if_known([part.sizes() for part in self.parts])

    def field_sizes(self, name: str) -> np.ndarray | None:
        return joined_if_known([part.field_sizes(name) for part in self.parts])

    @property
    def identity(self) -> str | None:
        identities = [part.identity for part in self.parts]
        return digest(*identities) if all(identities) else None

    def files(self) -> list[tuple[str, int, int]]:
        return [file for part in self.parts for file in part.files() or [("", len(part), 0)]]

    def changes(self) -> list[Problem]:
        return [problem for part in self.parts for problem in part.changes()]

    def label_problems(self) -> list[Problem]:
        return self._label_problems

    def survey(self) -> dict[str, Any]:
        shards = sum(part.survey().get("shards", 0) for part in self.parts)
        return {"shards": shards, "labels_from": f"{len(self.parts)} sets"}

    def _request(
        self, samples: Sequence[int], request: Callable[[DataSource, list[int]], list[Any]]
    ) -> list[Any]:
        located, wanted = list(map(self._locate, samples)), defaultdict(list)
        for part, index in located:
            wanted[part].append(index)
        pending = {part: iter(request(part, indices)) for part, indices in wanted.items()}
        return [next(pending[part]) for part, _ in located]

    def _locate(self, sample: int) -> tuple[DataSource, int]:
        number = min(bisect_right(self.starts, sample), len(self.parts)) - 1
        return self.parts[number], sample - self.starts[number]


def sources_of(samples: Dataset) -> list[DataSource]:
    """Return the parts of a mixture, or else the set's one source."""
    return samples.source.parts if isinstance(samples.source, Mixture) else [samples.source]
