"""Scanning each shard once, and caching what was found. set_index.py joins the scans."""

import json
import tarfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import compress
from pathlib import Path
from typing import TypeVar

import numpy as np
from filelock import FileLock, Timeout

from vitscale.data.io.cache import Copy, FileSum, digest, report_damage, writing_the_cache
from vitscale.data.io.paths import LocalPath, Status, StoragePath
from vitscale.data.labels.classes import as_number
from vitscale.data.problems import Problem
from vitscale.data.sources.discovery import Shard
from vitscale.data.sources.scan import (
    Contents,
    DamagedScan,
    MemberChoice,
    ScanResult,
    load_names,
    load_paths,
    load_rows,
    load_scan,
    probe,
    scan_shard,
)
from vitscale.data.sources.tar import LABELS
from vitscale.errors import Unreachable
from vitscale.runtime.launcher import placement
from vitscale.runtime.parallel import map_with_progress
from vitscale.store.atomic import cache_folder, cache_root, remove_abandoned_drafts

T = TypeVar("T")

FORMAT_VERSION = 4  # Version 2 has no checksums, probes or paths, and ignores ctimes.


@dataclass(frozen=True)
class CachedShard:
    """A shard, with the cache files that hold its scan and, if it can't seek, its local copy."""

    shard: Shard
    fields: MemberChoice
    folder: Path
    copy: Copy | None

    @property
    def contents(self) -> Path:
        """The scan's file. It is named after the copy, since a pipe may give other bytes later."""
        version = self._stored_copy[1][:2] if self.copy else self.shard.status.version
        name = digest(self.shard.status.location, version, *self.fields.cache_key)
        return self.folder / f"shard-{name}.npz"

    @property
    def is_ready(self) -> bool:
        return (self.copy is None or self.copy.is_ready) and self.contents.exists()

    @property
    def file(self) -> tuple[StoragePath, Status]:
        """The file that samples are read from, and its status."""
        if self.copy:
            return (path := LocalPath(self._stored_copy[0])), path.status()
        assert isinstance(self.shard.source, StoragePath)
        return self.shard.source, self.shard.status

    def load(self, read: Callable[[Path], T]) -> T:
        """Read a part of the cached scan. If the cache is damaged, scan the shard again."""
        with suppress(DamagedScan):
            return read(self.contents)
        with writing_the_cache(), FileLock(self.lock):
            with suppress(DamagedScan):  # Another rank may have repaired it.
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
    shards: Sequence[Shard],
    fields: MemberChoice,
    are_joined: Callable[[list[CachedShard]], bool] = lambda cached: False,
) -> tuple[list[CachedShard], list[Problem]]:
    """Scan the shards not yet cached. Return the intact ones, and a problem for each other.

    If they `are_joined` in a set's index already, no scan is looked for: there may be 200,000.
    """
    index, copies = index_folder(), cache_folder("staged", may_be_shared=False)
    cached = [
        CachedShard(s, fields, index, Copy(s.source, s.status, copies) if s.needs_staging else None)
        for s in shards
    ]
    if not any(each.copy for each in cached) and are_joined(cached):
        return cached, []
    # Each rank starts at a different shard, skips those that others have locked, and then waits
    # for them. This shares the work with no collective, and works with a cache local to each node.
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
    except tarfile.ReadError as error:  # This isn't cached: the next download may be whole.
        return Problem(f"is not a whole tar: {error}. Copy or make it again.", str(cached.shard))
    return None


def _scan(cached: CachedShard) -> None:
    path, status = cached.file
    try:
        if not (contents := _contents_in_v2(status, cached.fields)):
            with path.open(status) as file:
                contents = scan_shard(file, status.size or 0, cached.fields)
        contents.scanned.probe = probe(contents.rows, path.read)
    except tarfile.ReadError:
        if cached.copy:
            cached.copy.discard()
        raise
    except OSError as error:
        raise Unreachable(f"Can't read the shard {path}: {error}.") from error
    contents.save(cached.contents)


def checksum_of_packed(path: Path, task: str | None, fields: Sequence[str] = ()) -> int:
    """Return the checksum that indexing will find for a shard that `pack` has just written."""
    shard = LocalPath(path)
    with shard.open(status := shard.status()) as file:
        members = MemberChoice.parse(None, task and LABELS, fields)
        contents = scan_shard(file, status.size or 0, members)
    contents.scanned.probe = probe(contents.rows, shard.read)
    return shard_checksum(contents.rows, contents.scanned)


def shard_checksum(rows: np.ndarray, scanned: ScanResult) -> int:
    """Return a checksum of each sample's offset, size and label, and of the probed bytes."""
    return zlib.crc32(rows.tobytes() + json.dumps(scanned.labels).encode(), scanned.probe)


def _contents_in_v2(status: Status, fields: MemberChoice) -> Contents | None:
    """Return the scan cached in format 2, if the shard is unchanged, to avoid reading it again."""
    path = cache_root() / "index-v2" / f"shard-{digest(status.identity, *fields.cache_key)}.npz"
    with suppress(FileNotFoundError, DamagedScan):
        is_current = status.changed_ns <= path.stat().st_mtime_ns
        # Format 2 reported a label that is a list as a problem, so such a shard is scanned again.
        if is_current and not (scanned := load_scan(path)).label_problems:
            return Contents(load_rows(path), load_names(path), scanned)
    return None


def _is_copy_of_v2(cached: CachedShard, copy: Path) -> bool:
    is_newer = cached.shard.status.changed_ns <= copy.stat().st_mtime_ns
    return is_newer and _contents_in_v2(LocalPath(copy).status(), cached.fields) is not None


@lru_cache(maxsize=8)
def names_of_samples(shard: CachedShard, may_skip: bool) -> list[str]:
    """Return the shard's sample names, in the order of its rows in the set."""
    if not may_skip:
        return shard.load(load_paths)
    is_skipped = skipped_rows(shard, shard.load(load_scan), shard.load(load_rows))
    return list(compress(shard.load(load_paths), ~is_skipped))


def skipped_rows(shard: CachedShard, scanned: ScanResult, rows: np.ndarray) -> np.ndarray:
    """Mark rows with a negative JSON label, as timm's label_12k has outside its classes."""
    labels = scanned.labels if shard.fields.json_path else []
    negative = [code for code, text in enumerate(labels) if (as_number(text) or 0) < 0]
    return np.isin(rows["label"], negative)
