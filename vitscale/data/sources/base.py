"""The interface of a data source, which gives samples by number."""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from vitscale.config import DataConfig
from vitscale.config.plugins import Plugin
from vitscale.config.run import Task
from vitscale.credentials import redact_address
from vitscale.data.io.images import Picture
from vitscale.data.labels.kinds import LabelColumn
from vitscale.data.problems import Problem
from vitscale.data.sources.spec import Role
from vitscale.errors import UserError

TO_SEGMENT = "To train on masks, give a recipe such as --recipe segment/linear."
TO_DETECT = "To train on boxes, give a recipe such as --recipe detect/small."
TO_CAPTION = "To train on captions, give a recipe such as --recipe clip/b16."

Pending = Callable[[], Picture]  # It waits for the image, if that is still on its way.


class DataSource(Plugin):
    """Samples by number. Define `__len__` and `read`, and `labels` if there are any.

    Each rank makes one for each set, and forks its loader's workers from it.
    """

    seam = "data.source"
    class_names: Sequence[str] | None = None  # They name labels that are numbers.
    task: Task | None = None  # Set this if the task can't be told from the labels.
    is_remote = False  # If true, `request` is called some batches ahead.
    problems: Sequence[Problem] = ()  # These were found while opening.
    notes: Sequence[str] = ()
    is_test_split = False  # If true, the test split stands in for a missing validation split.
    table_rows: tuple[str, np.ndarray] | None = None  # This is the label table and its used rows.

    def __init__(self, paths: Sequence[str], data: DataConfig, role: Role) -> None:
        """`paths` are those of data.train or data.val."""
        self.paths = paths
        self.data = data
        self.role = role
        self.settings = self.settings_in(data)

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, sample: int) -> Picture:
        """Return an image file's bytes or a PIL image, which must be the same each time."""
        raise NotImplementedError

    def labels(self) -> Any:
        """Return each sample's class, as a number or a name. With data.task, lists work too."""
        return None

    def read_field(self, sample: int, name: str) -> Any:
        """Return the raw value of the field that is stored under `name`, the same each time."""
        raise UserError(
            f"The objective needs the field {name}, but the data source {type(self).__name__} "
            "has no fields. Define its read_field(sample, name)."
        )

    def key(self, sample: int) -> str:
        """Return the name that predictions and messages use for the sample."""
        return str(sample)

    # The methods below have defaults, which a source may improve on.

    def request(self, samples: Sequence[int]) -> list[Pending]:
        """Start fetching a micro-batch. Return a function for each image, which waits for it."""
        return [partial(self.read, sample) for sample in samples]

    def request_field(self, samples: Sequence[int], name: str) -> list[Callable[[], Any]]:
        """Do for a field what `request` does for the images."""
        return [partial(self.read_field, sample, name) for sample in samples]

    def cancel_requests(self) -> None:
        """Drop pending fetches. This is also called before a fork, which threads don't survive."""

    def file_of(self, sample: int) -> str:
        return ", ".join(map(redact_address, self.paths[:3]))

    def name_of(self, sample: int) -> tuple[str, str]:
        """Return the names of the sample's shard or folder and of itself, as tables give them."""
        return container_of(self.file_of(sample)), self.key(sample)

    def sizes(self) -> np.ndarray | None:
        """Return each image's size in bytes, if that is known without reading it."""
        return None

    def field_sizes(self, name: str) -> np.ndarray | None:
        """Do for a field what `sizes` does for the images."""
        return None

    @property
    def identity(self) -> str | None:
        """A text that changes whenever a sample does. With one, a scan of the masks is cached."""
        return None

    def files(self) -> list[tuple[str, int, int]]:
        """Return the name, sample count and checksum of each file that holds samples, in order."""
        return []

    def changes(self) -> list[Problem]:
        """Return how the data has changed since it was opened. Rank 0 asks before it saves."""
        return []

    def label_column(self) -> LabelColumn:
        if (given := self.labels()) is None or self._misshapen(given):
            return LabelColumn([], np.full(len(self), -1, np.int32))
        if len(self) and np.ndim(given[0]):
            return LabelColumn.of(json.dumps(np.asarray(row).tolist()) for row in given)
        labels = np.asarray(given)
        categories, first, codes, counts = np.unique(labels, True, True, True)
        are_numbers = labels.dtype.kind in "biuf"
        written = [str(v + 0 if are_numbers else v) for v in categories.tolist()]
        return LabelColumn(written, codes, first.tolist(), counts.tolist())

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
        """Return facts about the source for the report of `vitscale check`."""
        return {}


@lru_cache(maxsize=1)  # A file's samples come one after the other.
def container_of(file: str) -> str:
    """Return the name by which a table or a list tells a shard's or folder's images apart."""
    path = Path(file)
    return (
        path.resolve().name if path.is_dir() else re.sub(r"(?i)\.(tar(\.\w+)?|tgz)$", "", path.name)
    )
