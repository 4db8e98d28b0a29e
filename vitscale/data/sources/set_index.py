"""A set's index: its shards' scans and its labels, joined into one cached table of samples."""

import json
import os
import posixpath
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from filelock import FileLock

from vitscale.data.io.cache import (
    Checksums,
    digest,
    is_intact,
    is_untouched,
    report_damage,
    writing_the_cache,
)
from vitscale.data.io.images import is_visible
from vitscale.data.io.paths import StoragePath
from vitscale.data.io.text import composed
from vitscale.data.labels.classes import MAX_CLASSES
from vitscale.data.labels.join import Lookup, NoLabel
from vitscale.data.labels.kinds import LabelColumn
from vitscale.data.labels.tables import ColumnChoice, read_table
from vitscale.data.sources.index import CachedShard, index_folder, shard_checksum, skipped_rows
from vitscale.data.sources.scan import (
    ROW,
    ScanResult,
    folder_of,
    load_field_rows,
    load_names,
    load_paths,
    load_rows,
    load_scan,
    probe,
)
from vitscale.data.sources.tar import NO_LABEL
from vitscale.errors import UserError
from vitscale.store.atomic import staged

MAX_PROBLEMS = 100_000
FOLDER, TABLE = "folder", "table"
# Raise this when Summary changes or labels are read differently. It is part of a cached set's name,
# so two releases that share a cache share the shards' scans, but never read each other's sets.
_JOIN_VERSION = 3

ShardProblem = tuple[int, str | None, str]  # It holds the shard's number, a key and a message.


class LabelSource(NamedTuple):
    field: str | None = None  # None means cls, or else the folder.
    table: StoragePath | None = None
    columns: ColumnChoice = ColumnChoice()

    @property
    def most_labels(self) -> int:
        """The limit on distinct labels. It is higher for values and combinations of classes."""
        return MAX_CLASSES * (1 if self.columns.task in (None, "single_label") else 20)

    @property
    def identity(self) -> str:
        if not self.table:
            return f"{self.field}"
        status = self.table.status()
        version = status.version if status.is_versioned else zlib.crc32(self.table.content())
        return f"{version} {self.columns}"


@dataclass
class Summary:
    """What joining found out about a set. It is cached as JSON, so the names are a format."""

    source: str | None = None  # This is a field, FOLDER or TABLE, or None if there are no labels.
    labels: list[str] = field(default_factory=list)  # These are the distinct labels, as written.
    counts: list[int] = field(default_factory=list)  # There is one for each label.
    first_samples: list[int] = field(default_factory=list)  # There is one for each label.
    shard_sizes: list[int] = field(default_factory=list)  # They include skipped samples.
    probes: list[int] = field(default_factory=list)  # There is one for each shard.
    checksums: list[int] = field(default_factory=list)  # Manifests hold the same for each shard.
    fields: dict[str, int] = field(default_factory=dict)
    skipped: int = 0  # These samples have a negative label in a JSON field.
    strays: int = 0
    first_stray: str | None = None
    unused_rows: int = 0  # These rows of the table name no image.
    first_row: str | None = None
    columns: list[str] | None = None  # These title its columns of classes or values.
    merged_folders: list[str] = field(default_factory=list)  # These two folders give one class.
    problems: list[ShardProblem] = field(default_factory=list)
    label_problems: list[ShardProblem] = field(default_factory=list)
    unlabelled: list[ShardProblem] = field(default_factory=list)  # These lack the label's field.


def join(
    shards: Sequence[CachedShard], source: LabelSource, file: BinaryIO, fields_file: BinaryIO
) -> tuple[Summary, np.ndarray]:
    """Write the set's rows, a shard at a time. Return the summary and the table's used rows."""
    is_nested = source.field in (None, FOLDER) and not source.table and _is_nested(shards)
    joiner = _Joiner(source, source.field or _usual_field(shards, is_nested), is_nested)
    for number, shard in enumerate(shards):
        file.write(joiner.add(number, shard).tobytes())
        if shard.fields.others:
            fields_file.write(_field_rows(number, shard, joiner.summary.skipped > 0).tobytes())
    summary, lookup = joiner.summary, joiner.lookup
    summary.labels = list(joiner.codes)
    if not summary.labels and not lookup:
        summary.source = None
    if lookup:
        summary.unused_rows, summary.first_row = lookup.unused()
        summary.columns = lookup.table.columns
    return summary, lookup.used if lookup else np.zeros(0, bool)


def _field_rows(number: int, shard: CachedShard, may_skip: bool) -> np.ndarray:
    rows = shard.load(load_field_rows)
    rows["shard"] = number
    if may_skip:
        return rows[~skipped_rows(shard, shard.load(load_scan), shard.load(load_rows))]
    return rows


def _is_nested(shards: Sequence[CachedShard]) -> bool:
    """Return whether the layout is CLASS/images/FILE, where the class is one folder further up."""
    folders: set[str] = set()
    for shard in shards:
        folders.update(shard.load(load_scan).folders)
        if len(folders) > 1 or "" in folders:
            return False
    above = {folder_of(posixpath.dirname(n)) for shard in shards for n in shard.load(load_names)}
    return len(above) > 1 and "" not in above


def _usual_field(shards: Sequence[CachedShard], is_nested: bool) -> str:
    """Choose the label's field: the folder if there are several and no label members, else cls."""
    folders = set()
    for shard in shards:
        scanned = shard.load(load_scan)
        if scanned.fields.keys() & {"cls", "json", "txt"}:
            return "cls"
        folders.update(scanned.folders)
    return FOLDER if len(folders - {""}) > 1 or is_nested else "cls"


class _Joiner:
    """Adds shards to a set one at a time, turning each shard's label codes into the set's."""

    def __init__(self, source: LabelSource, label_field: str, is_nested: bool) -> None:
        table = source.table
        self.is_nested, self.most_labels = is_nested, source.most_labels
        self.folders: dict[str, str] = {}  # This has the first path of each class folder.
        self.lookup = Lookup(read_table(table, source.columns), str(table)) if table else None
        self.summary = Summary(TABLE if table else label_field)
        self.is_chosen = source.field is not None
        self.codes: dict[str, int] = {}  # This gives each label's index in the summary's lists.
        self.samples = 0

    def add(self, number: int, shard: CachedShard) -> np.ndarray:
        summary, scanned = self.summary, shard.load(load_scan)
        rows = shard.load(load_rows)
        summary.shard_sizes.append(len(rows))
        summary.checksums.append(shard_checksum(rows, scanned))
        summary.fields = dict(Counter(summary.fields) + Counter(scanned.fields))
        summary.strays += scanned.strays
        summary.first_stray = summary.first_stray or scanned.first_stray
        _extend(summary.problems, number, scanned.problems)

        if summary.source in (FOLDER, TABLE):
            labels, rows["label"] = self._by_name(number, shard)
        else:
            labels, rows = self._from_members(number, shard, scanned, rows)
        # The probe must cover only the rows that are kept, since a reader knows no others.
        is_whole = len(rows) == summary.shard_sizes[-1]
        summary.probes.append(scanned.probe if is_whole else probe(rows, shard.file[0].read))
        rows["label"] = self._count(labels, rows["label"])
        rows["shard"] = number
        self.samples += len(rows)
        return rows

    def _from_members(
        self, number: int, shard: CachedShard, scanned: ScanResult, rows: np.ndarray
    ) -> tuple[list[str], np.ndarray]:
        _extend(self.summary.label_problems, number, scanned.label_problems)
        problems = self.summary.unlabelled
        unlabelled = np.flatnonzero(rows["label"] == NO_LABEL)
        if len(unlabelled) and len(problems) < MAX_PROBLEMS:
            names, reported = shard.load(load_names), {_key(n) for n, _ in scanned.label_problems}
            message = f"has no label in its field {self.summary.source}."
            others = [names[row] for row in unlabelled if _key(names[row]) not in reported]
            _extend(problems, number, [(name, message) for name in others])
        is_skipped = skipped_rows(shard, scanned, rows)
        self.summary.skipped += int(is_skipped.sum())
        return scanned.labels, rows[~is_skipped]

    def _by_name(self, number: int, shard: CachedShard) -> tuple[list[str], np.ndarray]:
        names, paths, stem = shard.load(load_names), shard.load(load_paths), shard.shard.stem
        within = list(map(posixpath.dirname, names)) if self.is_nested else names
        if not (self.lookup or self.is_chosen):
            self._check_class_folders(number, within)
        if self.lookup:  # A table may name a packed image as it was called before.
            labels = self.lookup.join((stem, *both) for both in zip(paths, names, strict=True))
        else:
            labels = [self._folder(name, stem) for name in within]
        pairs = zip(paths, labels, strict=True)
        failures = [(path, str(label)) for path, label in pairs if isinstance(label, NoLabel)]
        _extend(self.summary.label_problems, number, failures)
        column = LabelColumn.of(None if isinstance(label, NoLabel) else label for label in labels)
        return column.categories, column.codes

    def _folder(self, name: str, shard_stem: str) -> str | NoLabel:
        """Return the image's class folder, or the shard's name, as for ImageNet's inner tars."""
        if folder := folder_of(name):
            parent = posixpath.dirname(name)
            if (first := self.folders.setdefault(folder, parent)) != parent:
                self.summary.merged_folders = self.summary.merged_folders or [first, parent]
            return folder
        if self.is_chosen:
            return shard_stem
        return NoLabel("is in no class folder.")

    def _check_class_folders(self, number: int, names: list[str]) -> None:
        """Report class folders that are hidden, or that don't share the others' parent."""
        examples = {posixpath.dirname(name): name for name in reversed(names) if "/" in name}
        usual = Counter(map(posixpath.dirname, examples)).most_common(1)
        for folder, name in examples.items():
            if posixpath.dirname(folder) != usual[0][0] or not is_visible(folder_of(name)):
                message = (
                    "is in a folder that is hidden, or not beside the other classes' folders. If "
                    "each image's own folder is its class, set data.label_field to folder. "
                    "Otherwise unpack the tar: a folder's top-level folders are its classes."
                )
                _extend(self.summary.label_problems, number, [(name, message)])

    def _count(self, labels: list[str], shard_codes: np.ndarray) -> np.ndarray:
        """Count a shard's labels, and return its samples' codes among the labels of the set."""
        summary, codes = self.summary, np.full(len(labels) + 1, NO_LABEL)
        found = np.unique(shard_codes, return_index=True, return_counts=True)
        for local, first, count in zip(*(column.tolist() for column in found), strict=True):
            if local == NO_LABEL:
                continue
            code = codes[local] = self.codes.setdefault(composed(labels[local]), len(self.codes))
            if code == len(summary.counts):
                summary.counts.append(0)
                summary.first_samples.append(self.samples + first)
            summary.counts[code] += count
        if len(self.codes) > self.most_labels:
            raise UserError(
                f"The labels in {summary.source} take over {self.most_labels:,} values, which is "
                "the limit. Is it the right field or column?"
            )
        return codes[shard_codes]


def _extend(
    problems: list[ShardProblem], shard: int, found: Sequence[tuple[str | None, str]]
) -> None:
    problems += [(shard, key, text) for key, text in found[: max(0, MAX_PROBLEMS - len(problems))]]


def _key(name: str) -> str:
    return name.rpartition(".")[0]


_ALWAYS_VERIFIED_BYTES = 2**30  # That is about 50 million samples.


@dataclass(frozen=True)
class Index:
    """The cached table of all of a set's samples, memory-mapped and shared by all processes."""

    path: Path  # This file holds the rows. The other files differ in their suffix.

    @cached_property
    def rows(self) -> np.ndarray:
        """A ROW for each sample, whose label is an index into `summary.labels`."""
        return _mapped(self.path)

    def field_rows(self, members: int) -> np.ndarray:
        """Return ROW (samples, members) for the members that hold fields."""
        return _mapped(self.path.with_suffix(".fields")).reshape(-1, members)

    @cached_property
    def summary(self) -> Summary:
        return Summary(**json.loads(self.path.with_suffix(".json").read_bytes()))

    @property
    def rows_used(self) -> np.ndarray:
        """Which rows of the label table name a sample."""
        return np.fromfile(self.path.with_suffix(".used"), bool)


def _mapped(path: Path) -> np.ndarray:
    is_empty = not path.stat().st_size  # An empty file can't be mapped.
    return np.empty(0, ROW) if is_empty else np.asarray(np.memmap(path, ROW, "r"))


def _index_path(shards: Sequence[CachedShard], source: LabelSource) -> Path:
    parts = [f"{shard.contents.name} {shard.shard.stem}" for shard in shards]
    return index_folder() / f"set-{digest(_JOIN_VERSION, source.identity, *parts)}.rows"


def has_index(shards: Sequence[CachedShard], source: LabelSource) -> bool:
    return is_untouched(_index_path(shards, source).with_suffix(".checksums"))


def build_index(shards: Sequence[CachedShard], source: LabelSource) -> Index:
    """Return the set's index, and build it first unless the cache has an intact one."""
    path = _index_path(shards, source)
    record = path.with_suffix(".checksums")
    files = [path.with_suffix(suffix) for suffix in (".json", ".used", ".rows")]
    if any(shard.fields.others for shard in shards):
        files.append(path.with_suffix(".fields"))
    if not is_intact(record, _ALWAYS_VERIFIED_BYTES):
        with writing_the_cache(), FileLock(path.with_suffix(".lock")):
            if not is_intact(record, _ALWAYS_VERIFIED_BYTES):
                if record.exists():
                    report_damage(path)
                for file in record, *files:
                    file.unlink(missing_ok=True)
                _write(shards, source, files)
                Checksums.record(record, files)
    return Index(path)


def _write(shards: Sequence[CachedShard], source: LabelSource, files: list[Path]) -> None:
    with ExitStack() as stack:
        drafts = {file.suffix: stack.enter_context(staged(file, replace=False)) for file in files}
        rows = stack.enter_context(drafts[".rows"].open("wb"))
        fields = stack.enter_context(drafts.get(".fields", Path(os.devnull)).open("wb"))
        summary, used = join(shards, source, rows, fields)
        drafts[".json"].write_text(json.dumps(asdict(summary)))
        drafts[".used"].write_bytes(used.tobytes())
