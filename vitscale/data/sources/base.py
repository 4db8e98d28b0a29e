"""The interface of a data source, which gives samples by number."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from vitscale.config import DataConfig
from vitscale.config.plugins import Plugin
from vitscale.config.run import Task
from vitscale.credentials import redact_address
from vitscale.data.io.images import Picture
from vitscale.data.problems import Problem

Role = Literal["train", "val"]
Pending = Callable[[], Picture]  # it waits for the image, if that is still on its way


class LabelColumn(NamedTuple):
    distinct: list[str]  # as they are written
    places: np.ndarray  # each sample's among those, or -1
    first_samples: Sequence[int] = ()  # of each distinct label
    counts: Sequence[int] = ()
    are_names: bool = False  # even if they look like numbers

    @classmethod
    def of(cls, labels: Iterable[str | None], are_names: bool = False) -> "LabelColumn":
        seen: dict[str, int] = {}
        each = (-1 if text is None else seen.setdefault(text, len(seen)) for text in labels)
        places = np.fromiter(each, np.int32)
        found, first, counts = np.unique(places, return_index=True, return_counts=True)
        return cls(
            list(seen), places, first[found >= 0].tolist(), counts[found >= 0].tolist(), are_names
        )


class DataSource(Plugin):
    """Samples by number. Define `__len__` and `read`, and `labels` if there are any.

    Each rank makes one for each set, and forks its loader's workers from it.
    """

    seam = "data.source"
    class_names: Sequence[str] | None = None  # of labels that are numbers
    task: Task | None = None  # if it knows better than its labels show
    is_remote = False  # then `request` is called some batches ahead
    problems: Sequence[Problem] = ()  # found while opening
    notes: Sequence[str] = ()
    is_test_split = False  # it was taken for want of a validation split
    table_rows: tuple[str, np.ndarray] | None = None  # its label table, and which rows it uses

    def __init__(self, paths: Sequence[str], data: DataConfig, role: Role) -> None:
        """`paths` are those of data.train or data.val."""
        self.paths = paths
        self.data = data
        self.role = role
        self.settings = self.settings_in(data)

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, sample: int) -> Picture:
        """An image file's bytes, or a PIL image. It must be the same each time."""
        raise NotImplementedError

    def labels(self) -> Any:
        """For all samples, each one's class: a number or a name. With data.task, also lists."""
        return None

    def key(self, sample: int) -> str:
        """What predictions and messages call it."""
        return str(sample)

    # What a source may know better.

    def request(self, samples: Sequence[int]) -> list[Pending]:
        """A micro-batch at once. Fetching may start now."""
        return [partial(self.read, sample) for sample in samples]

    def cancel_requests(self) -> None:
        """Also before a fork, which threads don't survive."""

    def file_of(self, sample: int) -> str:
        return ", ".join(map(redact_address, self.paths[:3]))

    def sizes(self) -> np.ndarray | None:
        """Of all images, in bytes, if that is known without reading them."""
        return None

    def files(self) -> list[tuple[str, int, int]]:
        """Those that hold the samples, in order: a name, a count and a checksum of each."""
        return []

    def changes(self) -> list[Problem]:
        """What has become of the data since it was opened. Rank 0 asks before it saves."""
        return []

    def label_column(self) -> LabelColumn:
        if (given := self.labels()) is None or self._misshapen(given):
            return LabelColumn([], np.full(len(self), -1, np.int32))
        if len(self) and np.ndim(given[0]):
            return LabelColumn.of(json.dumps(np.asarray(each).tolist()) for each in given)
        labels = np.asarray(given)
        distinct, first, places, counts = np.unique(labels, True, True, True)
        are_numbers = labels.dtype.kind in "biuf"
        written = [str(v + 0 if are_numbers else v) for v in distinct.tolist()]
        return LabelColumn(written, places, first.tolist(), counts.tolist())

    def label_problems(self) -> list[Problem]:
        if (given := self.labels()) is None:
            return [Problem(f"The samples at {self.file_of(0)} have no labels.")]
        return self._misshapen(given)

    def _misshapen(self, labels: Any) -> list[Problem]:
        may_be_lists = (self.data.task or self.task) in ("multi_label", "regression")
        if len(labels) == len(self) and not (len(self) and np.ndim(labels[0]) > may_be_lists):
            return []
        found = f"{len(labels):,} labels, such as {labels[0]!r}" if len(labels) else "no labels"
        fix = "Give one class for each sample, or set data.task."
        return [Problem(f"{self.file_of(0)} has {len(self):,} samples and {found}. {fix}")]

    def shared_with(self, val: Any) -> int:
        """Count the samples of `val`, a source of the same class, that are in this one's files."""
        return 0

    def survey(self) -> dict[str, Any]:
        """For `vitscale check`."""
        return {}
