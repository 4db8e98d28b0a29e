"""Each shard's contents, and its copy if it needs one, made once for all ranks and jobs."""

import hashlib
import os
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from vitscale.data.finding.shards import Shard
from vitscale.data.indexing.scan import Fields, scan_shard
from vitscale.data.parallel import map_with_progress
from vitscale.data.problems import Problem
from vitscale.data.storage import LocalPlace, Place, Status
from vitscale.data.storage.staging import stage
from vitscale.errors import Unreachable
from vitscale.files import cache_folder
from vitscale.launcher import placement

FORMAT_VERSION = 2


@dataclass(frozen=True)
class CachedShard:
    shard: Shard
    fields: Fields
    folder: Path
    copy: Path | None

    @property
    def contents(self) -> Path:
        """Named after the copy, if there is one: a command may give other bytes the next time."""
        return self.folder / f"shard-{digest(self.file[1].identity, *self.fields)}.npz"

    @property
    def is_ready(self) -> bool:
        return (self.copy is None or self.copy.exists()) and self.contents.exists()

    @property
    def file(self) -> tuple[Place, Status]:
        """Where its samples are read from."""
        if self.copy:
            return LocalPlace(self.copy), LocalPlace(self.copy).status()
        assert isinstance(self.shard.source, Place)
        return self.shard.source, self.shard.status


def cache_shards(
    shards: Sequence[Shard], fields: Fields
) -> tuple[list[CachedShard], list[Problem]]:
    """The whole shards, and a problem for each damaged one."""
    index, copies = index_folder(), cache_folder("staged")
    cached = [
        CachedShard(
            shard,
            fields,
            index,
            copies / f"{digest(shard.status.identity)}.tar" if shard.needs_staging else None,
        )
        for shard in shards
    ]
    # Each rank starts at its own place, passes over what another is at work on, and then waits
    # for those. That shares the work with no collective, and holds if the cache is local to a node.
    start = len(cached) * placement().rank // placement().ranks
    damage: dict[CachedShard, Problem] = {}
    jobs = cached[start:] + cached[:start]
    for waits, description in (False, "Indexing shards"), (True, "Waiting for others' shards"):
        with writing_the_cache():
            jobs = [job for job in jobs if job not in damage and not job.is_ready]
            found = map_with_progress(partial(_cache, waits=waits), jobs, description)
        damage |= {job: problem for job, problem in zip(jobs, found, strict=True) if problem}
    return [s for s in cached if s not in damage], [damage[s] for s in cached if s in damage]


def index_folder() -> Path:
    return cache_folder(f"index-v{FORMAT_VERSION}")


def digest(*parts: object) -> str:
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:32]


@contextmanager
def writing_the_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unreachable(
            f"Can't write the index or a copy in {index_folder().parent}: {error.strerror}. "
            "Set VITSCALE_CACHE to a folder that you can write, and that has room."
        ) from error


def _cache(cached: CachedShard, waits: bool) -> Problem | None:
    lock = (cached.copy or cached.contents).with_suffix(".lock")
    try:
        with FileLock(lock, timeout=-1 if waits else 0):
            if not cached.is_ready:
                _stage_and_scan(cached)
    except Timeout:
        pass
    except tarfile.ReadError as error:  # not cached: the next download may be whole
        return Problem(f"is not a whole tar: {error}. Copy or make it again.", str(cached.shard))
    return None


def _stage_and_scan(cached: CachedShard) -> None:
    if cached.copy and not cached.copy.exists():
        stage(cached.shard.source, cached.shard.status, cached.copy)
    place, status = cached.file
    try:
        with place.open(status) as file:
            contents = scan_shard(file, status.size or 0, cached.fields)
    except tarfile.ReadError:
        if cached.copy:
            cached.copy.unlink()
        raise
    except OSError as error:
        raise Unreachable(f"Can't read the shard {place}: {error}.") from error
    contents.save(cached.contents)
