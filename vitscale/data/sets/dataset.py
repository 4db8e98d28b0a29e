"""A set of samples with their labels. It never changes once it is opened."""

import hashlib
import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from vitscale.config.run import Task
from vitscale.data.io.arrays import in_parts
from vitscale.data.io.cache import digest as digest_of
from vitscale.data.io.cache import make_once
from vitscale.data.io.images import Picture, Undecodable, at_white_level, decode
from vitscale.data.labels.classes import ClassNumbers
from vitscale.data.labels.kinds import LabelColumn, Labels, Values, WrittenLabels
from vitscale.data.labels.mask_files import BadMask
from vitscale.data.problems import Problem
from vitscale.data.sample import Field
from vitscale.data.sources.base import DataSource, Pending
from vitscale.data.sources.field_stores import FieldStore
from vitscale.data.sources.index import index_folder
from vitscale.data.sources.mask_scan import MaskScan
from vitscale.data.sources.spec import SetSpec
from vitscale.data.sources.stores import STORES
from vitscale.errors import UserError
from vitscale.store.atomic import write_text

_FINGERPRINTED_SAMPLES = 64
_LARGE = 2**22


@dataclass(frozen=True, eq=False)
class Dataset:
    """A source's samples, or some of them, numbered from 0.

    Missing or faulty labels don't stop it from opening, since some objectives need none. They are
    listed in `label_problems`.

    A *category* is a distinct label as it is written, such as "cat|dog". A sample's *code* is the
    index of its category, or -1. `labels` turns codes into class numbers or values. A set is
    *matched* once its classes are numbered as a training set's or a model's are.
    """

    source: DataSource
    spec: SetSpec
    labels: Labels
    problems: list[Problem]
    notes: list[str]
    indices: np.ndarray | None = None  # In a subset, these are the samples' numbers in the source.
    store: FieldStore | None = None  # It holds the field that names one, such as the masks.
    mask_scan: MaskScan | None = None  # It is set once the masks are matched to classes.

    @classmethod
    def of(cls, source: DataSource, spec: SetSpec) -> Self:
        """Read a source's labels, and return the set of all its samples."""
        column, stated_task = source.label_column(), spec.task or source.task
        labels = written_labels(source, spec, column, source.class_names).read_as(stated_task)
        problems, notes = list(source.problems), list(source.notes)
        if not stated_task and labels.task != "single_label":
            example = max(column.categories[:9], key=len)[:80]
            notes.append(f"With labels such as {example}, data.task is {labels.task}.")
        if not len(column.codes) and not problems:
            problems.append(Problem(f"There are no samples at {source.file_of(0)}."))
        if store := STORES[spec.store].find(source, spec) if spec.store and len(source) else None:
            problems, notes = [*problems, *store.problems], [*notes, *store.notes]
        return cls(source, spec, labels, problems, notes, store=store)

    def __len__(self) -> int:
        return len(self._codes)

    def subset(self, samples: np.ndarray) -> Self:
        """Return a view of these sorted sample indices. It keeps the full class list."""
        return replace(self, indices=self.source_indices[samples] if self.is_subset else samples)

    def with_labels(self, labels: Labels | None = None, **changes: Any) -> Self:
        """Return the same samples with other labels, or with these changes to their labels."""
        return replace(self, labels=replace(labels or self.labels, **changes))

    def without_fields(self) -> Self:
        return replace(self, spec=replace(self.spec, fields={}), store=None, mask_scan=None)

    def with_field(self, field: Field, **changes: Any) -> Self:
        """Return the same samples, with their store read as this field says."""
        fields = {n: field if kind.store else kind for n, kind in self.spec.fields.items()}
        return replace(self, spec=replace(self.spec, fields=fields), **changes)

    @property
    def has_field_classes(self) -> bool:
        """Whether the set's classes are those of a store's field, such as its masks."""
        return bool(self.store and self.spec.annotated and self.spec.annotated.has_classes)

    @property
    def is_subset(self) -> bool:
        return self.indices is not None

    @property
    def source_indices(self) -> np.ndarray:
        return np.arange(len(self)) if self.indices is None else self.indices

    # The images and the fields.

    def read(self, sample: int) -> Picture:
        return at_white_level(self.source.read(self._in_source(sample)), self.spec.white_level)

    def request(self, samples: Sequence[int]) -> list[Pending]:
        """Start fetching these images. Return a function for each, which waits for it."""

        def scaled(read: Pending) -> Picture:
            return at_white_level(read(), self.spec.white_level)

        pending = self.source.request([self._in_source(sample) for sample in samples])
        return [partial(scaled, read) for read in pending] if self.spec.white_level else pending

    def request_fields(self, samples: Sequence[int]) -> dict[str, list[Callable[[], Any]]]:
        """Start fetching these samples' fields. By field, return a function for each value."""
        rows = list(map(self._in_source, samples)) if self.spec.fields else []
        return {
            name: self.store.request(rows)
            if self.store and kind.store
            else self.source.request_field(rows, kind.stored_as)
            for name, kind in self.spec.fields.items()
        }

    def lacking_fields(self, samples: Sequence[int]) -> dict[int, str]:
        """Return the reason for each of these samples that lacks a field, such as its caption."""
        lacking, kind = {}, self.spec.annotated
        if self.store and kind and kind.may_be_missing:
            pending = self.store.request(list(map(self._in_source, samples)))
            for sample, read in zip(samples, pending, strict=True):
                try:
                    kind.decode(read())
                except Undecodable as reason:
                    lacking[sample] = str(reason)
        return lacking

    def bad_mask(self, sample: int, reason: object) -> Problem:
        assert self.store
        return Problem(f"The mask {self.store.name(self._in_source(sample))} {reason}")

    def changes(self) -> list[Problem]:
        """Return how the files have changed since the set was opened."""
        return self.source.changes() + (self.store.changes() if self.store else [])

    def key(self, sample: int) -> str:
        return self.source.key(self._in_source(sample))

    def file_of(self, sample: int) -> str:
        return self.source.file_of(self._in_source(sample))

    @property
    def sizes(self) -> np.ndarray | None:
        """The size in bytes of each image, if the source knows it without reading them."""
        return self._of_subset(self.source.sizes())

    def undecodable(self, sample: int, reason: str) -> Problem:
        message = f"can't be decoded: {reason}."
        return Problem(message, self.file_of(sample), self.key(sample), stops_training=False)

    # The labels.

    @property
    def task(self) -> Task:
        return self.labels.task

    @property
    def classes(self) -> ClassNumbers:
        return self.labels.classes

    @property
    def class_names(self) -> list[str] | None:
        if field := self.spec.annotated:
            return field.class_names
        return self.classes.class_names

    @property
    def outputs(self) -> int:
        """The size of the head that the labels are matched to, or 0."""
        return self.labels.outputs

    @property
    def label_problems(self) -> list[Problem]:
        return self.source.label_problems() + self.labels.problems if len(self) else []

    def require_one_class(self, what: str) -> None:
        if self.task != "single_label":
            raise UserError(f"{what} needs one class for each image, but data.task is {self.task}.")

    def classes_of(self, samples: np.ndarray | slice) -> np.ndarray:
        """Return each sample's class, or -1 if it hasn't exactly one."""
        return self.labels.single_classes(self._codes[samples])

    def label(self, sample: int) -> int:
        """Return one sample's class, or -1 if it hasn't exactly one."""
        return int(self.classes_of(np.array([sample]))[0])

    def targets(self, samples: np.ndarray) -> np.ndarray:
        """Return a batch's labels: classes (samples,), or float32 (samples, outputs)."""
        return self.labels.collate(self._codes[samples])

    def values(self, samples: np.ndarray | slice) -> np.ndarray:
        """Return a regression's targets (samples, outputs)."""
        assert isinstance(self.labels, Values)
        return self.labels.values[self._codes[samples]]

    def numbers_of(self, sample: int) -> list[Any]:
        """Return the sample's class numbers, or its values."""
        return self.labels.numbers_of(self._codes[sample])

    def label_text(self, sample: int, class_names: Sequence[str] | None = None) -> str:
        code = self._codes[sample]
        return "" if code < 0 else self.labels.as_text(code, class_names)

    def class_counts(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Count the samples of each class, or sum their weights, up to the last class with any."""
        by_code = np.bincount(self._codes + 1, weights, 1 + len(self._column.categories))[1:]
        codes, classes = self.labels.memberships(np.arange(len(by_code)))
        return np.bincount(classes, by_code[codes])

    def examples_of_rarest_classes(self, most: int) -> list[int]:
        """Return one sample for each of the `most` rarest labels, in ascending order."""
        if self.is_subset:
            _, firsts, counts = np.unique(self._codes, return_index=True, return_counts=True)
        else:
            firsts, counts = np.array(self._column.first_samples), np.array(self._column.counts)
        return sorted(firsts[np.argsort(counts, kind="stable")[:most]].tolist())

    # What a resumed run compares. Checkpoints store these, so how they are computed is a format.

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all labels and file sizes in order, and of 64 samples. Paths don't count."""
        checksums = self.labels.checksums(self.classes.unmatched_numbers)
        return self._cached_if_large(self._fingerprint, checksums)

    def _fingerprint(self, checksums: np.ndarray) -> str:
        digest = hashlib.sha256()
        of_fields = [self.source.field_sizes(name) for name in self.spec.stored_fields]
        for sizes in self.source.sizes(), *of_fields, self.store.sizes() if self.store else None:
            for part in () if (own := self._of_subset(sizes)) is None else in_parts(own):
                digest.update(part.tobytes())
        digest.update(self.store.checksum if self.store else b"")
        if self.mask_scan:
            digest.update(self.mask_scan.checksum.to_bytes(8))
        for part in in_parts(self._codes):
            digest.update(checksums[part].astype("<i4").tobytes())
        spread = np.linspace(0, len(self) - 1, _FINGERPRINTED_SAMPLES, dtype=int).tolist()
        for read in self.request(spread):
            with suppress(Undecodable):
                image = read()
                digest.update(image if isinstance(image, bytes) else decode(image).tobytes())
        for pending in self.request_fields(spread).values():
            for read in pending:
                with suppress(Undecodable, BadMask):
                    digest.update(_as_bytes(read()))
        self.source.cancel_requests()
        return f"{len(self):,} samples ({digest.hexdigest()[:16]})"

    def files(self, as_matched: bool) -> list[tuple[str, int, str]]:
        """Return each file's name, number of samples, and checksum, which covers sizes and labels.

        With `as_matched` the labels are the matched class numbers, and otherwise the set's own.
        """
        numbers = self.classes.numbers if as_matched else self.classes.unmatched_numbers
        return list(map(tuple, self._cached_if_large(self._files, self.labels.checksums(numbers))))

    def _files(self, checksums: np.ndarray) -> list[tuple[str, int, str]]:
        files, start, sizes = [], 0, self.source.sizes()
        for name, count, checksum in self.source.files():
            rows, start = slice(start, start + count), start + count
            labels = checksums[self._column.codes[rows]].astype("<i4")
            checksum = zlib.crc32(labels.tobytes(), checksum)
            if sizes is not None:
                checksum = zlib.crc32(sizes[rows].tobytes(), checksum)
            files.append((name, count, f"{checksum:08x}"))
        return files

    def _cached_if_large(self, compute: Callable[[np.ndarray], Any], checksums: np.ndarray) -> Any:
        """Return `compute(checksums)`. For billions of samples, that takes minutes."""
        if len(self) < _LARGE or not self.source.identity or self.mask_scan or self.is_subset:
            return compute(checksums)
        store = self.store and (self.store.identity, self.store.checksum)
        about = self.source.identity, store, self.spec.stored_fields, self.spec.white_level
        name = digest_of(compute.__name__, *about, hashlib.sha256(checksums.tobytes()).hexdigest())
        path = index_folder() / f"facts-{name}.json"
        make_once([path], lambda: write_text(path, json.dumps(compute(checksums))))
        return json.loads(path.read_bytes())

    @property
    def _column(self) -> LabelColumn:
        return self.labels.written.column

    @cached_property
    def _codes(self) -> np.ndarray:
        return self._column.codes if self.indices is None else self._column.codes[self.indices]

    def _of_subset(self, values: np.ndarray | None) -> np.ndarray | None:
        return values if values is None or self.indices is None else values[self.indices]

    def _in_source(self, sample: int) -> int:
        return int(sample if self.indices is None else self.indices[sample])


def written_labels(
    source: DataSource, spec: SetSpec, column: LabelColumn, class_names: Sequence[str] | None
) -> WrittenLabels:
    """Join a source's column of labels with its class lists."""

    def problem_at(category: int, message: str) -> Problem:
        first, others = column.first_samples[category], column.counts[category] - 1
        if others:
            message += f" {others:,} more samples have that label."
        return Problem(message, source.file_of(first), source.key(first))

    stored_list = None if class_names is None else list(class_names)
    return WrittenLabels(column, stored_list, spec.read_classes(), problem_at)


def _as_bytes(raw: Any) -> bytes:
    """Return the content of a field's raw value, which must be the same in every process."""
    if isinstance(raw, dict):
        raw = list(raw.items())
    if isinstance(raw, list | tuple):
        return b",".join(map(_as_bytes, raw))
    array = np.asarray(raw)
    return b"" if array.dtype == object else array.tobytes()  # An object's bytes are its address.
