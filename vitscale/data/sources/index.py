"""The index: a cached, memory-mapped table of each sample's offset and label."""

import json
import os
import posixpath
import tarfile
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache, partial
from itertools import compress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import numpy as np
from filelock import FileLock, Timeout

from vitscale.data.io.cache import (
    Checksums,
    Copy,
    FileSum,
    digest,
    is_intact,
    report_damage,
    writing_the_cache,
)
from vitscale.data.io.images import is_visible
from vitscale.data.io.paths import LocalPath, Status, StoragePath
from vitscale.data.io.text import composed
from vitscale.data.labels.classes import MAX_CLASSES, as_number
from vitscale.data.labels.join import Lookup, NoLabel
from vitscale.data.labels.kinds import LabelColumn
from vitscale.data.labels.tables import ColumnChoice, read_table
from vitscale.data.problems import Problem
from vitscale.data.sources.discovery import Shard
from vitscale.data.sources.scan import (
    ROW,
    Contents,
    DamagedScan,
    MemberChoice,
    ScanResult,
    folder_of,
    load_field_rows,
    load_names,
    load_paths,
    load_rows,
    load_scan,
    probe,
    scan_shard,
)
from vitscale.data.sources.tar import LABELS, NO_LABEL
from vitscale.errors import Unreachable, UserError
from vitscale.runtime.launcher import placement
from vitscale.runtime.parallel import map_with_progress
from vitscale.store.atomic import cache_folder, cache_root, remove_abandoned_drafts, staged

T = TypeVar("T")

FORMAT_VERSION = 4  # 2 has no checksums, probes or paths, and doesn't look at ctimes


@dataclass(frozen=True)
class CachedShard:
    shard: Shard
    fields: MemberChoice
    folder: Path
    copy: Copy | None

    @property
    def contents(self) -> Path:
        """Named after the copy, if there is one: a command may give other bytes the next time."""
        version = self._stored_copy[1][:2] if self.copy else self.shard.status.version
        return (
            self.folder
            / f"shard-{digest(self.shard.status.location, version, *self.fields.cache_key)}.npz"
        )

    @property
    def is_ready(self) -> bool:
        return (self.copy is None or self.copy.is_ready) and self.contents.exists()

    @property
    def file(self) -> tuple[StoragePath, Status]:
        """Where its samples are read from."""
        if self.copy:
            return (place := LocalPath(self._stored_copy[0])), place.status()
        assert isinstance(self.shard.source, StoragePath)
        return self.shard.source, self.shard.status

    def load(self, read: Callable[[Path], T]) -> T:
        """A part of its contents. If those are damaged, it is scanned again."""
        with suppress(DamagedScan):
            return read(self.contents)
        with writing_the_cache(), FileLock(self.lock):
            with suppress(DamagedScan):  # another rank may have seen to it
                return read(self.contents)
            report_damage(self.contents)
            self.contents.unlink(missing_ok=True)
            _scan(self)
        return read(self.contents)

    @property
    def lock(self) -> Path:
        return (self.copy.record if self.copy else self.contents).with_suffix(".lock")

    @property
    def _stored_copy(self) -> tuple[Path, FileSum]:
        if not (stored := self.copy and self.copy.stored):
            raise Unreachable(
                f"The cache has lost its copy of {self.shard}. Run the command again."
            )
        return stored


def cache_shards(
    shards: Sequence[Shard], fields: MemberChoice
) -> tuple[list[CachedShard], list[Problem]]:
    """The whole shards, and a problem for each damaged one."""
    index, copies = index_folder(), cache_folder("staged", may_be_shared=False)
    cached = [
        CachedShard(s, fields, index, Copy(s.source, s.status, copies) if s.needs_staging else None)
        for s in shards
    ]
    # Each rank starts at its own place, passes over what another is at work on, and then waits
    # for those. That shares the work with no collective, and holds if the cache is local to a node.
    start = len(cached) * placement().rank // placement().ranks
    damage: dict[CachedShard, Problem] = {}
    jobs = cached[start:] + cached[:start]
    for waits, description in (False, "Indexing shards"), (True, "Waiting for others' shards"):
        with writing_the_cache():
            jobs = [job for job in jobs if job not in damage and not job.is_ready]
            if any(job.copy for job in jobs):
                remove_abandoned_drafts(copies)
            found = map_with_progress(partial(_cache, waits=waits), jobs, description)
        damage |= {job: problem for job, problem in zip(jobs, found, strict=True) if problem}
    return [s for s in cached if s not in damage], [damage[s] for s in cached if s in damage]


def index_folder() -> Path:
    return cache_folder(f"index-v{FORMAT_VERSION}")


def _cache(cached: CachedShard, waits: bool) -> Problem | None:
    try:
        with FileLock(cached.lock, timeout=-1 if waits else 0):
            if cached.copy:
                cached.copy.make(adopts=partial(_is_copy_of_v2, cached))
            if not cached.contents.exists():
                _scan(cached)
    except Timeout:
        pass
    except tarfile.ReadError as error:  # not cached: the next download may be whole
        return Problem(f"is not a whole tar: {error}. Copy or make it again.", str(cached.shard))
    return None


def _scan(cached: CachedShard) -> None:
    place, status = cached.file
    try:
        if not (contents := _contents_in_v2(status, cached.fields)):
            with place.open(status) as file:
                contents = scan_shard(file, status.size or 0, cached.fields)
        contents.scanned.probe = probe(contents.rows, place.read)
    except tarfile.ReadError:
        if cached.copy:
            cached.copy.discard()
        raise
    except OSError as error:
        raise Unreachable(f"Can't read the shard {place}: {error}.") from error
    contents.save(cached.contents)


def checksum_of_packed(path: Path, task: str | None) -> int:
    """Return the checksum that indexing will find for a shard that `pack` has just written."""
    place = LocalPath(path)
    with place.open(status := place.status()) as file:
        contents = scan_shard(file, status.size or 0, MemberChoice.parse(None, task and LABELS))
    contents.scanned.probe = probe(contents.rows, place.read)
    return _checksum(contents.rows, contents.scanned)


def _checksum(rows: np.ndarray, scanned: ScanResult) -> int:
    """It covers each sample's place, size and label, and the bytes of the probe."""
    return zlib.crc32(rows.tobytes() + json.dumps(scanned.labels).encode(), scanned.probe)


def _contents_in_v2(status: Status, fields: MemberChoice) -> Contents | None:
    """What format 2 found, if the shard hasn't changed since. It spares reading the shard."""
    path = cache_root() / "index-v2" / f"shard-{digest(status.identity, *fields.cache_key)}.npz"
    with suppress(FileNotFoundError, DamagedScan):
        is_current = status.changed_ns <= path.stat().st_mtime_ns
        if is_current and not (scanned := load_scan(path)).label_problems:  # a list was one
            return Contents(load_rows(path), load_names(path), scanned)
    return None


def _is_copy_of_v2(cached: CachedShard, copy: Path) -> bool:
    is_newer = cached.shard.status.changed_ns <= copy.stat().st_mtime_ns
    return is_newer and _contents_in_v2(LocalPath(copy).status(), cached.fields) is not None


# The shards' contents into one table, with the labels taken from where the user has them.

MAX_PROBLEMS = 100_000
FOLDER, TABLE = "folder", "table"
_TABLE_RULES = (
    2  # It rises when a table comes to be read otherwise, so that its set is joined anew.
)

ShardProblem = tuple[int, str | None, str]  # the shard's number, a key and a message


class LabelSource(NamedTuple):
    field: str | None = None  # None: cls, or else the folder
    table: StoragePath | None = None
    columns: ColumnChoice = ColumnChoice()

    @property
    def most_labels(self) -> int:
        """Values, and combinations of classes, may all differ."""
        return MAX_CLASSES * (1 if self.columns.task in (None, "single_label") else 20)

    @property
    def identity(self) -> str:
        if not self.table:
            return f"{self.field}"
        status = self.table.status()
        version = status.version if status.is_versioned else zlib.crc32(self.table.content())
        return f"{version} {self.columns} {_TABLE_RULES}"


@dataclass
class Summary:
    source: str | None = None  # a field, FOLDER or TABLE. None: nothing labels the samples
    labels: list[str] = field(default_factory=list)  # each distinct one, as it is written
    counts: list[int] = field(default_factory=list)  # for each label
    first_samples: list[int] = field(default_factory=list)  # likewise
    shard_sizes: list[int] = field(default_factory=list)  # with the samples that are skipped
    probes: list[int] = field(default_factory=list)  # for each shard
    checksums: list[int] = field(default_factory=list)  # likewise, as a manifest has them
    fields: dict[str, int] = field(default_factory=dict)
    skipped: int = 0  # by a negative label in a JSON field
    strays: int = 0
    first_stray: str | None = None
    unused_rows: int = 0  # of the table
    first_row: str | None = None
    columns: list[str] | None = None  # its titles, if it has a column for each class or value
    merged_folders: list[str] = field(default_factory=list)  # two that give one class
    problems: list[ShardProblem] = field(default_factory=list)
    label_problems: list[ShardProblem] = field(default_factory=list)
    unlabelled: list[ShardProblem] = field(default_factory=list)  # These lack the label's field.


def join(
    shards: Sequence[CachedShard], source: LabelSource, file: BinaryIO, fields_file: BinaryIO
) -> tuple[Summary, np.ndarray]:
    """Write the rows, a shard at a time. Also returns which rows of the table were used."""
    is_nested = source.field in (None, FOLDER) and not source.table and _is_nested(shards)
    joiner = _Joiner(source, source.field or _usual_field(shards, is_nested), is_nested)
    for number, shard in enumerate(shards):
        file.write(joiner.add(number, shard).tobytes())
        if shard.fields.others:
            fields_file.write(_field_rows(number, shard, joiner.summary.skipped > 0).tobytes())
    summary, lookup = joiner.summary, joiner.lookup
    summary.labels = list(joiner.places)
    if not summary.labels and not lookup:
        summary.source = None
    if lookup:
        summary.unused_rows, summary.first_row = lookup.unused()
        summary.columns = lookup.table.columns
    return summary, lookup.used if lookup else np.zeros(0, bool)


@lru_cache(maxsize=8)
def names_of_samples(shard: CachedShard, may_skip: bool) -> list[str]:
    """In the order of the shard's rows in the set."""
    if not may_skip:
        return shard.load(load_paths)
    is_skipped = _is_skipped(shard, shard.load(load_scan), shard.load(load_rows))
    return list(compress(shard.load(load_paths), ~is_skipped))


def _field_rows(number: int, shard: CachedShard, may_skip: bool) -> np.ndarray:
    rows = shard.load(load_field_rows)
    rows["shard"] = number
    if may_skip:
        return rows[~_is_skipped(shard, shard.load(load_scan), shard.load(load_rows))]
    return rows


def _is_skipped(shard: CachedShard, scanned: ScanResult, rows: np.ndarray) -> np.ndarray:
    """timm's label_12k is negative for the samples outside its classes."""
    labels = scanned.labels if shard.fields.json_path else []
    return np.isin(
        rows["label"], [n for n, text in enumerate(labels) if (as_number(text) or 0) < 0]
    )


def _is_nested(shards: Sequence[CachedShard]) -> bool:
    """As CLASS/images/FILE is: all images' own folders have one name, and those above differ."""
    folders: set[str] = set()
    for shard in shards:
        folders.update(shard.load(load_scan).folders)
        if len(folders) > 1 or "" in folders:
            return False
    above = {folder_of(posixpath.dirname(n)) for shard in shards for n in shard.load(load_names)}
    return len(above) > 1 and "" not in above


def _usual_field(shards: Sequence[CachedShard], is_nested: bool) -> str:
    """Folders are classes only if there are several, and the images have nothing beside them."""
    folders = set()
    for shard in shards:
        scanned = shard.load(load_scan)
        if scanned.fields.keys() & {"cls", "json", "txt"}:
            return "cls"
        folders.update(scanned.folders)
    return FOLDER if len(folders - {""}) > 1 or is_nested else "cls"


class _Joiner:
    def __init__(self, source: LabelSource, label_field: str, is_nested: bool) -> None:
        table = source.table
        self.is_nested, self.most_labels = is_nested, source.most_labels
        self.folders: dict[str, str] = {}  # the first of each class
        self.lookup = Lookup(read_table(table, source.columns), str(table)) if table else None
        self.summary = Summary(TABLE if table else label_field)
        self.is_chosen = source.field is not None
        self.places: dict[str, int] = {}  # of each label in the summary's lists
        self.samples = 0

    def add(self, number: int, shard: CachedShard) -> np.ndarray:
        summary, scanned = self.summary, shard.load(load_scan)
        rows = shard.load(load_rows)
        summary.shard_sizes.append(len(rows))
        summary.checksums.append(_checksum(rows, scanned))
        summary.fields = dict(Counter(summary.fields) + Counter(scanned.fields))
        summary.strays += scanned.strays
        summary.first_stray = summary.first_stray or scanned.first_stray
        _extend(summary.problems, number, scanned.problems)

        if summary.source in (FOLDER, TABLE):
            labels, rows["label"] = self._by_name(number, shard)
        else:
            labels, rows = self._from_members(number, shard, scanned, rows)
        # Of the rows that are left, which are all that a reader knows.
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
            names, told = shard.load(load_names), {_key(n) for n, _ in scanned.label_problems}
            message = f"has no label in its field {self.summary.source}."
            untold = [names[row] for row in unlabelled if _key(names[row]) not in told]
            _extend(problems, number, [(name, message) for name in untold])
        is_skipped = _is_skipped(shard, scanned, rows)
        self.summary.skipped += int(is_skipped.sum())
        return scanned.labels, rows[~is_skipped]

    def _by_name(self, number: int, shard: CachedShard) -> tuple[list[str], np.ndarray]:
        names, paths, stem = shard.load(load_names), shard.load(load_paths), shard.shard.stem
        within = list(map(posixpath.dirname, names)) if self.is_nested else names
        if not (self.lookup or self.is_chosen):
            self._doubt_folders(number, within)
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
        """If the user has chosen folders, a flat shard is a class, as ImageNet's inner tars are."""
        if folder := folder_of(name):
            if (first := self.folders.setdefault(folder, own := posixpath.dirname(name))) != own:
                self.summary.merged_folders = self.summary.merged_folders or [first, own]
            return folder
        if self.is_chosen:
            return shard_stem
        return NoLabel("is in no class folder.")

    def _doubt_folders(self, number: int, names: list[str]) -> None:
        """Unless the user has said so, only the visible folders of one parent are classes."""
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

    def _count(self, labels: list[str], shards_places: np.ndarray) -> np.ndarray:
        """From places in a shard's labels to places in the set's."""
        summary, places = self.summary, np.full(len(labels) + 1, NO_LABEL)
        found = np.unique(shards_places, return_index=True, return_counts=True)
        for own, first, count in zip(*(column.tolist() for column in found), strict=True):
            if own == NO_LABEL:
                continue
            place = places[own] = self.places.setdefault(composed(labels[own]), len(self.places))
            if place == len(summary.counts):
                summary.counts.append(0)
                summary.first_samples.append(self.samples + first)
            summary.counts[place] += count
        if len(self.places) > self.most_labels:
            raise UserError(
                f"The labels in {summary.source} take over {self.most_labels:,} values, which is "
                "the limit. Is it the right field or column?"
            )
        return places[shards_places]


def _extend(
    problems: list[ShardProblem], shard: int, found: Sequence[tuple[str | None, str]]
) -> None:
    problems += [(shard, key, text) for key, text in found[: max(0, MAX_PROBLEMS - len(problems))]]


def _key(name: str) -> str:
    return name.rpartition(".")[0]


# The cached table of all a set's samples, memory-mapped and shared by all processes.


_ALWAYS_VERIFIED_BYTES = 2**30  # some 50 million samples


@dataclass(frozen=True)
class Index:
    path: Path  # of the rows; the other files differ in their suffix

    @cached_property
    def rows(self) -> np.ndarray:
        """A ROW for each sample. Its label is a place in `summary.labels`."""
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


def build_index(shards: Sequence[CachedShard], source: LabelSource) -> Index:
    parts = [f"{shard.contents.name} {shard.shard.stem}" for shard in shards]
    path = index_folder() / f"set-{digest(source.identity, *parts)}.rows"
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
