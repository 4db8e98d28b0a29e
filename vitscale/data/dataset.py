"""The seam for data sources, and the dataset that a run makes of one."""

import copy
import hashlib
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from vitscale.config import DataConfig
from vitscale.config.plugins import Plugin, find
from vitscale.credentials import redact
from vitscale.data.images import Picture, Undecodable, decode
from vitscale.data.labels import Labels, given_class_list
from vitscale.data.problems import Problem, refuse

Role = Literal["train", "val"]
Pending = Callable[[], Picture]  # it waits for the image, if that is still on its way

_FINGERPRINTED_IMAGES = 64
_ROWS_AT_A_TIME = 2**20
_DEFAULTS = DataConfig()


class LabelColumn(NamedTuple):
    distinct: list[str]  # as they are written
    places: np.ndarray  # each sample's among those, or -1
    first_samples: Sequence[int] = ()  # of each distinct label
    counts: Sequence[int] = ()
    are_names: bool = False  # even if they look like numbers


class DataSource(Plugin):
    """Samples by number. Define `__len__` and `read`, and `labels` if there are any.

    Each rank makes one for each set, and forks its loader's workers from it.
    """

    seam = "data.source"
    class_names: Sequence[str] | None = None  # of labels that are numbers
    is_remote = False  # then `request` is called some batches ahead
    problems: Sequence[Problem] = ()  # found while opening
    notes: Sequence[str] = ()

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
        """For all samples, each one's class: a number or a name."""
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
        return ", ".join(map(redact, self.paths[:3]))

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
        if len(labels) == len(self) and not (len(self) and np.ndim(labels[0])):
            return []
        found = f"{len(labels):,} labels, such as {labels[0]!r}" if len(labels) else "no labels"
        message = f"has {len(self):,} samples and {found}. Give one class for each sample."
        return [Problem(f"{self.file_of(0)} {message}")]

    def conflicts_with(self, val: Any) -> list[Problem]:
        """Between these labels and those of the validation set, a source of the same class."""
        return []

    def doubts(self, val: Any) -> list[Problem]:
        """About the two sets together: what is allowed, but seldom meant."""
        return []

    def survey(self) -> dict[str, Any]:
        """For `vitscale check`."""
        return {}


class Dataset:
    """Labels are not required here: `with_classes` does that, for the objectives that need them."""

    def __init__(self, source: DataSource) -> None:
        self.source = source
        self.data = source.data
        self.problems, self.notes = list(source.problems), list(source.notes)
        self._column = source.label_column()
        self._places = self._column.places
        self._subset: np.ndarray | None = None  # each sample's number in the source
        own_list = list(source.class_names) if source.class_names is not None else None
        distinct, are_names = self._column.distinct, self._column.are_names
        self.classes = Labels(
            distinct, are_names, own_list, given_class_list(source.data), self._blame
        )
        if not len(self) and not self.problems:
            self.problems.append(Problem(f"There are no samples at {source.file_of(0)}."))

    def __len__(self) -> int:
        return len(self._places)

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
        return self.source.label_problems() + self.classes.problems if len(self) else []

    def labels(self, samples: np.ndarray | slice) -> np.ndarray:
        return self.classes.numbers[self._places[samples]]

    def label(self, sample: int) -> int:
        return int(self.classes.numbers[self._places[sample]])

    def read(self, sample: int) -> Picture:
        return self.source.read(self._in_source(sample))

    def request(self, samples: Sequence[int]) -> list[Pending]:
        return self.source.request([self._in_source(sample) for sample in samples])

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
        for part in np.array_split(self._places, parts):
            digest.update(self.classes.own_numbers[part].astype("<i4").tobytes())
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
        numbers = self.classes.numbers if as_matched else self.classes.own_numbers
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

    def _in_source(self, sample: int) -> int:
        return int(sample if self._subset is None else self._subset[sample])

    def _blame(self, label: int, message: str) -> Problem:
        first, count = self._column.first_samples[label], self._column.counts[label]
        if others := count - 1:
            message += f" {others:,} more samples have that label."
        return Problem(message, self.source.file_of(first), self.source.key(first))


def open_dataset(
    paths: Sequence[str], data: DataConfig = _DEFAULTS, role: Role = "train", strict: bool = True
) -> Dataset:
    """Unless `strict`, what is damaged is left out and only listed in `problems`."""
    dataset = Dataset(find("data.source", data.source)(paths, data, role))
    if strict:
        refuse(dataset.problems)
    return dataset
