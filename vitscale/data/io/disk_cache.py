"""Keep copies of remote shards on a node's own disk."""

import fcntl
import hashlib
import io
import logging
import multiprocessing
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from filelock import FileLock

from vitscale.config import DataConfig
from vitscale.data.io.cache import Checksums, FileSum, is_intact, is_untouched, report_damage
from vitscale.data.io.paths import Status, StoragePath
from vitscale.data.io.remote import RemotePath
from vitscale.errors import Failure, UserError
from vitscale.runtime.processes import die_with, forking_workers
from vitscale.store.access import PRIVATE_FILE, private_folder

log = logging.getLogger(__name__)

_DOWNLOADS = 4  # at a time, so that the loaders' requests still get through
_WHOLE, _DRAFT, _RECORD = ".shard", ".draft", ".checksums"

File = tuple[StoragePath, Status]


@dataclass(frozen=True)
class DiskCache:
    """Copies of remote shards on a node's own disk, which all of its ranks read.

    A node gets other samples in each epoch, so whole shards are copied, in the background. All
    are read equally often, so those that fit stay, and the rest stay remote. A file that is being
    written or read is locked, and no other run evicts it.
    """

    parent: Path
    limit: int  # in bytes

    @classmethod
    def of(cls, data: DataConfig) -> Self | None:
        if not data.disk_cache:
            return None
        parent = Path(os.path.expandvars(data.disk_cache)).expanduser()
        return cls(parent, int(1e9 * data.disk_cache_gb))

    @cached_property
    def folder(self) -> Path:
        """The cache's private subfolder, in which any file may be evicted."""
        if "$" in str(self.parent):
            raise UserError(f"data.disk_cache names a variable that is not set: {self.parent}.")
        try:
            return private_folder(self.parent / "vitscale-shards-1")
        except OSError as error:
            raise UserError(f"Can't make the folder of data.disk_cache: {error}.") from error

    def open(self, status: Status) -> io.FileIO | None:
        """Open and lock the shard's copy, or return None if it isn't whole yet."""
        try:
            file = io.FileIO(self._path(status)) if self.parent.is_dir() else None
        except (OSError, UserError):
            return None
        if file is None:
            return None
        fcntl.flock(file, fcntl.LOCK_SH)
        if is_untouched(self._path(status).with_suffix(_RECORD)):
            return file
        file.close()
        return None

    @contextmanager
    def filling(self, files: Sequence[File]) -> Iterator[None]:
        """Fill the cache from a separate process, which holds up neither a step nor a worker."""

        def work(parent: int) -> None:
            die_with(parent)
            self.fill(files)

        process = multiprocessing.get_context("fork").Process(target=work, args=[os.getpid()])
        with forking_workers():
            process.start()
        try:
            yield
        finally:
            process.kill()
            process.join()

    def fill(self, files: Sequence[File]) -> None:
        """Copy the remote shards that fit. A failure only leaves the rest remote."""
        remote = {self._path(file[1]): file for file in files if isinstance(file[0], RemotePath)}
        wanted = set(remote)
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            try:
                copied = sum(pool.map(lambda path: self._copy(*remote[path], wanted), remote))
            except (OSError, Failure) as error:
                log.warning("Shards are no longer copied to %s: %s", self.folder, error)
                return
        rest = " The others don't fit data.disk_cache_gb." if copied < len(remote) else ""
        log.info("%d of %d remote shards are in %s.%s", copied, len(remote), self.folder, rest)

    def _path(self, status: Status) -> Path:
        return self.folder / (hashlib.sha256(status.identity.encode()).hexdigest() + _WHOLE)

    def _copy(self, shard: StoragePath, status: Status, wanted: set[Path]) -> bool:
        """Copy one shard. Return whether it now has a copy, or another run is making one."""
        path, size = self._path(status), status.size or 0
        draft, record = path.with_suffix(_DRAFT), path.with_suffix(_RECORD)
        is_intact(record)  # This runs outside the lock, since it may read the whole copy.
        with FileLock(self.folder / "lock"):
            if is_untouched(record):
                record.touch()
                return True
            if path.exists():
                report_damage(path)
            path.unlink(missing_ok=True)
            if draft.exists() and not _evict(draft):
                return True
            if not self._make_room(size, wanted):
                return False
            draft.touch(PRIVATE_FILE)
            file = draft.open("wb")
            fcntl.flock(file, fcntl.LOCK_SH)
            file.truncate(size)  # The draft then counts in full against the limit.
        with file:
            try:
                shutil.copyfileobj(shard.open(status), file)
                if shard.status() != status:
                    raise OSError(f"{shard} has changed since it was indexed.")
                file.flush()
                os.fsync(file.fileno())
                written = FileSum.of(draft)
                with FileLock(self.folder / "lock"):
                    renamed = written._replace(changed_ns=draft.rename(path).stat().st_ctime_ns)
                    Checksums(files={path.name: renamed}).write(record)
            except BaseException:
                draft.unlink(missing_ok=True)
                raise
        return True

    def _make_room(self, size: int, wanted: set[Path]) -> bool:
        """Evict other runs' shards, least recently wanted first. Return whether `size` now fits."""
        held = {p: p.stat() for p in self.folder.iterdir() if p.suffix in (_WHOLE, _DRAFT)}
        over = size + sum(stat.st_size for stat in held.values()) - self.limit
        others = sorted(held.keys() - wanted, key=_last_wanted)
        if over > sum(held[path].st_size for path in others):
            return False
        for path in others:
            if over > 0 and _evict(path):
                over -= held[path].st_size
        return over <= 0


def _last_wanted(path: Path) -> float:
    record = path.with_suffix(_RECORD)
    return (record if record.exists() else path).stat().st_mtime


def _evict(path: Path) -> bool:
    """Delete a copy unless it is locked, and return whether it was deleted."""
    with path.open("rb") as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        path.with_suffix(_RECORD).unlink(missing_ok=True)
        return True
    return False
