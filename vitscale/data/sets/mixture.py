"""Several training sets as one, with their classes joined by name."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from vitscale.config import DataConfig
from vitscale.credentials import redact_address
from vitscale.data.io.images import Picture
from vitscale.data.problems import Problem
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sources.base import DataSource, LabelColumn, Pending


class Mixture(DataSource):
    def __init__(self, parts: list[Dataset], data: DataConfig) -> None:
        super().__init__(data.train, data, "train")
        self.parts = parts
        self.starts = list(accumulate(map(len, parts), initial=0))
        self.is_remote = any(part.source.is_remote for part in parts)
        self.problems = [problem for part in parts for problem in part.problems]
        self.notes = [note for part in parts for note in part.notes]
        tasks = {part.task for part in parts}
        self.task = min(tasks)  # single labels may join lists
        for part in parts:
            if part.task != self.task:
                part.read_as(self.task, separators="|;")  # its names may have spaces and commas
        names = (name for part in parts for name in part.class_names or ())
        self.class_names = list(dict.fromkeys(names)) or None
        self._unjoinable = self._join_classes()

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, sample: int) -> Picture:
        part, own = self._locate(sample)
        return part.source.read(own)

    def request(self, samples: Sequence[int]) -> list[Pending]:
        wanted = defaultdict(list)
        for part, own in (located := list(map(self._locate, samples))):
            wanted[part].append(own)
        pending = {part: iter(part.source.request(own)) for part, own in wanted.items()}
        return [next(pending[part]) for part, _ in located]

    def cancel_requests(self) -> None:
        for part in self.parts:
            part.source.cancel_requests()

    def key(self, sample: int) -> str:
        part, own = self._locate(sample)
        return part.key(own)

    def file_of(self, sample: int) -> str:
        part, own = self._locate(sample)
        return part.file_of(own) if len(part) else super().file_of(sample)

    def sizes(self) -> np.ndarray | None:
        known = [sizes for part in self.parts if (sizes := part.sizes) is not None]
        return np.concatenate(known) if len(known) == len(self.parts) else None

    def files(self) -> list[tuple[str, int, int]]:
        of_parts = [part.source.files() or [("", len(part), 0)] for part in self.parts]
        return [file for files in of_parts for file in files]

    def changes(self) -> list[Problem]:
        return [problem for part in self.parts for problem in part.source.changes()]

    def label_column(self) -> LabelColumn:
        columns, places, distinct = [part.numbered_column() for part in self.parts], [], 0
        for column in columns:
            places.append(np.where(column.places < 0, -1, column.places + distinct))
            distinct += len(column.distinct)
        pairs = zip(columns, self.starts, strict=False)
        return LabelColumn(
            [label for column in columns for label in column.distinct],
            np.concatenate(places),
            [start + first for column, start in pairs for first in column.first_samples],
            [count for column in columns for count in column.counts],
        )

    def label_problems(self) -> list[Problem]:
        return [p for part in self.parts for p in part.label_problems] + self._unjoinable

    def survey(self) -> dict[str, Any]:
        shards = sum(part.source.survey().get("shards", 0) for part in self.parts)
        return {"shards": shards, "labels_from": f"{len(self.parts)} sets"}

    def _join_classes(self) -> list[Problem]:
        pairs = zip(map(redact_address, self.paths), self.parts, strict=True)
        named = {path: part.class_names for path, part in pairs}
        if self.task == "regression" and len({tuple(n) for n in named.values() if n}) > 1:
            return [Problem("The sets of data.train have other columns of values. Give the same.")]
        if not self.class_names or self.task == "regression":
            return []
        for part in self.parts:
            part.classes.renumber(list(self.class_names), "the other sets")
        message = "has only numbers for its classes, so they can't be joined to the others' names."
        fix = "Give all the names as data.classes, with that set's first and in its order."
        return [Problem(f"{path} {message} {fix}") for path, names in named.items() if not names]

    def _locate(self, sample: int) -> tuple[Dataset, int]:
        number = min(bisect_right(self.starts, sample), len(self.parts)) - 1
        return self.parts[number], sample - self.starts[number]


def sources_of(samples: Dataset) -> list[DataSource]:
    source = samples.source
    return [part.source for part in source.parts] if isinstance(source, Mixture) else [source]
