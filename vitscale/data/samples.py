"""A set of shards as one array of samples, any of which can be read with one request."""

import copy
import hashlib
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np

from vitscale.config import DataConfig
from vitscale.data import diagnosis
from vitscale.data.finding.shards import Shard, find_shards
from vitscale.data.finding.splits import Role
from vitscale.data.indexing.index import Index, build_index
from vitscale.data.indexing.joining import FOLDER, TABLE, LabelSource, names_of_samples
from vitscale.data.indexing.scan import Fields
from vitscale.data.indexing.shard_cache import cache_shards
from vitscale.data.labelling.class_list import given_class_list
from vitscale.data.labelling.columns import Asked
from vitscale.data.labelling.labels import Labels
from vitscale.data.problems import Problem, refuse
from vitscale.data.reading import Reader
from vitscale.data.storage import Patience, Place
from vitscale.data.storage.disk_cache import DiskCache
from vitscale.data.text import locate_file

_FINGERPRINTED_IMAGES = 64
_ROWS_AT_A_TIME = 2**20
_DEFAULTS = DataConfig()


class Samples:
    """Labels are not required here: `with_classes` does that, for the objectives that need them."""

    def __init__(
        self,
        sources: Sequence[str],
        data: DataConfig = _DEFAULTS,
        role: Role = "train",
        strict: bool = True,
    ) -> None:
        """Unless `strict`, what is damaged is left out and only listed in `problems`."""
        self.sources = sources
        self.data = data
        patience = Patience.of(data)
        given_list = given_class_list(data)
        table_name = (role == "val" and data.val_labels) or data.labels
        table = locate_file(table_name, patience) if table_name else None

        found = find_shards(sources, role, patience)
        fields = Fields.parse(
            data.image_field, None if data.label_field == FOLDER else data.label_field
        )
        self._cached, damage = cache_shards(found.shards, fields)
        self.shards: list[Shard] = [cached.shard for cached in self._cached]
        self.index, self.table = self._labelled_index(table)
        self.rows = self.index.rows
        self._numbers: Any = range(len(self.rows))  # each sample's, in the whole set
        self.reader = Reader([each.file for each in self._cached], self.rows, DiskCache.of(data))

        summary = self.index.summary
        own_list = found.class_names if summary.source not in (TABLE, FOLDER, None) else None
        are_names = summary.source == FOLDER
        self.classes = Labels(summary.labels, are_names, own_list, given_list, self._blame)
        self.problems = found.problems + damage + diagnosis.shard_problems(summary, self.shards)
        if not len(self) and not damage:
            self.problems.append(diagnosis.no_images(summary, sources))
        self.notes = found.notes + diagnosis.notes(summary, self.table)
        if strict:
            refuse(self.problems)

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, samples: np.ndarray) -> Self:
        """Of a whole set, with all of its classes. `samples` ascend."""
        part = copy.copy(self)
        part.rows, part._numbers = self.rows[samples], samples
        part.reader = Reader(self.reader.files, part.rows, DiskCache.of(self.data))
        vars(part).pop("fingerprint", None)
        return part

    @property
    def class_names(self) -> list[str] | None:
        return self.classes.class_names

    @property
    def label_problems(self) -> list[Problem]:
        if not len(self):
            return []
        unlabelled = diagnosis.label_problems(
            self.index.summary, self.shards, self.sources, self.data
        )
        return unlabelled + self.classes.problems

    def labels(self, samples: np.ndarray) -> np.ndarray:
        return self.classes.numbers[self.rows["label"][samples]]

    def label(self, sample: int) -> int:
        return int(self.classes.numbers[self.rows["label"][sample]])

    def read(self, sample: int) -> bytes:
        return self.reader.read(sample)

    @cached_property
    def fingerprint(self) -> str:
        """It follows the samples and their order, but not paths, times or how they are sharded."""
        digest = hashlib.sha256()
        parts = np.array_split(self.rows, 1 + len(self) // _ROWS_AT_A_TIME)
        for part in parts:
            digest.update(part["size"].tobytes())
        for part in parts:
            digest.update(self.classes.own_numbers[part["label"]].astype("<i4").tobytes())
        spread = np.linspace(0, len(self) - 1, _FINGERPRINTED_IMAGES, dtype=int)
        for pending in self.reader.request(spread.tolist()):
            digest.update(pending())
        self.reader.cancel_requests()  # its threads, before the loader forks
        return f"{len(self):,} samples ({digest.hexdigest()[:16]})"

    def shards_shared_with(self, other: "Samples") -> list[Shard]:
        others = {shard.status.identity for shard in other.shards}
        return [shard for shard in self.shards if shard.status.identity in others]

    def key(self, sample: int) -> str:
        """The image's name in its shard."""
        shard = int(self.rows["shard"][sample])
        first = bisect_left(self.index.rows["shard"], shard)
        names = names_of_samples(self._cached[shard], may_skip=self.index.summary.skipped > 0)
        return names[self._numbers[sample] - first]

    def problem(self, sample: int, message: str, stops_training: bool = True) -> Problem:
        shard = self.shards[self.rows["shard"][sample]]
        return Problem(message, str(shard), self.key(sample), stops_training)

    def undecodable(self, sample: int, reason: str) -> Problem:
        return self.problem(sample, f"can't be decoded: {reason}.", stops_training=False)

    def _blame(self, label: int, message: str) -> Problem:
        summary = self.index.summary
        if others := summary.counts[label] - 1:
            message += f" {others:,} more samples have that label."
        return self.problem(summary.first_samples[label], message)

    def _labelled_index(self, table: Place | None) -> tuple[Index, Place | None]:
        data, own_labels = self.data, LabelSource(self.data.label_field)
        if table is None:
            return build_index(self._cached, own_labels), None
        index = build_index(self._cached, LabelSource(None, table, Asked.of(data)))
        # With two sets and one table, it may be for either, as ImageNet's is for validation.
        if data.val and not data.val_labels and not index.rows_used.any():
            without = build_index(self._cached, own_labels)
            if without.summary.source:
                return without, None
        return index, table
