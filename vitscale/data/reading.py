"""Reading samples' bytes: from a file system, from remote storage, or from the disk cache."""

import fcntl
import hashlib
import io
import logging
import multiprocessing
import os
import resource
import shutil
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from filelock import FileLock

from vitscale.access import PRIVATE_FILE, private_folder
from vitscale.config import DataConfig
from vitscale.data.cache import Checksums, FileSum, is_intact, is_untouched, report_damage
from vitscale.data.dataset import Pending
from vitscale.data.problems import Problem
from vitscale.data.remote import CONCURRENT_REQUESTS, REQUEST_BYTES, RemotePath
from vitscale.data.storage import LocalPath, Replaced, Status, StoragePath
from vitscale.data.tar import probe
from vitscale.errors import Failure, Fault, UserError
from vitscale.processes import die_with, forking_workers

log = logging.getLogger(__name__)

_DOWNLOADS = 4  # at a time, so that the loaders' requests still get through
_WHOLE, _DRAFT, _RECORD = ".shard", ".draft", ".checksums"

File = tuple[StoragePath, Status]


@dataclass(frozen=True)
class DiskCache:
    """Copies of remote shards on a node's own disk, which all of its ranks read.

    A node's samples are others in each epoch, so whole shards are copied, in the background. All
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
        """A private folder of its own, where it may delete what it likes."""
        if "$" in str(self.parent):
            raise UserError(f"data.disk_cache names a variable that is not set: {self.parent}.")
        try:
            return private_folder(self.parent / "vitscale-shards-1")
        except OSError as error:
            raise UserError(f"Can't make the folder of data.disk_cache: {error}.") from error

    def open(self, status: Status) -> io.FileIO | None:
        """The shard's copy, if it is whole by now."""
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
        """In a process of its own, whose Python then holds up neither a step nor a worker."""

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
        """A failure only leaves shards remote."""
        remote = {self._path(file[1]): file for file in files if isinstance(file[0], RemotePath)}
        wanted = set(remote)
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            try:
                copied = sum(pool.map(lambda path: self._copy(*remote[path], wanted), remote))
            except (OSError, Failure) as error:
                log.warning("Shards are no longer copied to %s: %s", self.folder, error)
                return
        rest = " The others don't fit data.disk_cache_gb." * (copied < len(remote))
        log.info("%d of %d remote shards are in %s.%s", copied, len(remote), self.folder, rest)

    def _path(self, status: Status) -> Path:
        return self.folder / (hashlib.sha256(status.identity.encode()).hexdigest() + _WHOLE)

    def _copy(self, place: StoragePath, status: Status, wanted: set[Path]) -> bool:
        """Whether it has a copy now, or another run is making one."""
        path, size = self._path(status), status.size or 0
        draft, record = path.with_suffix(_DRAFT), path.with_suffix(_RECORD)
        is_intact(record)  # outside the lock, since it may read the whole copy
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
            file.truncate(size)  # so that it counts in full from now on
        with file:
            try:
                shutil.copyfileobj(place.open(status), file)
                if place.status() != status:
                    raise OSError(f"{place} has changed since it was indexed.")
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
        """By evicting other runs' shards, those that were wanted longest ago first."""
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
    with path.open("rb") as file, suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        path.with_suffix(_RECORD).unlink(missing_ok=True)
        return True
    return False


# Samples' bytes: a read for each from a file system, a request for each run from afar.


_WIDEST_GAP = 64 * 2**10  # between neighbours that one request serves: headers, labels, captions


class _Span(NamedTuple):
    sample: int
    shard: int
    start: int
    stop: int


class Reader:
    def __init__(
        self,
        files: Sequence[File],
        rows: np.ndarray,
        probes: Sequence[int],
        cache: DiskCache | None,
    ) -> None:
        self.files = files
        self._probes = probes
        self._changed_ns = [status.changed_ns for _, status in files]  # when last found the same
        self._tags = [status.tag for _, status in files]  # likewise, for remote shards
        self._cache = cache
        self._rows = rows
        self._open_files: OrderedDict[int, io.FileIO] = OrderedDict()
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process: threads don't survive a fork
        self.is_remote = any(isinstance(place, RemotePath) for place, _ in files)

    def __del__(self) -> None:
        for file in self._open_files.values():
            file.close()

    def read(self, sample: int) -> bytes:
        offset, size, _, shard = self._rows[sample].item()
        place, _ = self.files[shard]
        try:
            if (file := self._open(shard)) is None:
                return self._read_remote(shard, offset, size)
            # pread, because forked workers share an inherited file's position.
            content = os.pread(file.fileno(), size, offset)
            self._check_unchanged(shard, file)
        except OSError as error:
            raise Fault(f"Can't read the shard {place}: {error}.") from error
        return content

    def is_same(self, shard: int, size: int | None, read: Callable[[int, int], bytes]) -> bool:
        """By its size and its probe. Those who fight a scratch purge keep touching their files."""
        first, last = (bisect_left(self._rows["shard"], number) for number in (shard, shard + 1))
        is_as_long = size == self.files[shard][1].size
        return is_as_long and probe(self._rows[first:last], read) == self._probes[shard]

    def _read_remote(self, shard: int, start: int, size: int) -> bytes:
        """Ask for the version that was indexed, so that no byte of a replaced shard is used."""
        place = self.files[shard][0]
        assert isinstance(place, RemotePath)
        with suppress(Replaced):
            return place.read(start, size, self._tags[shard])
        place.parent.forget_listings()
        if not self.is_same(shard, (status := place.status()).size, place.read):
            raise Fault(str(changed(place)))
        self._tags[shard] = status.tag
        return place.read(start, size)

    def _check_unchanged(self, shard: int, file: io.FileIO) -> None:
        """After each read, so that no byte of a rewritten shard is used."""
        found, (place, status) = os.fstat(descriptor := file.fileno()), self.files[shard]
        if (found.st_size, found.st_ctime_ns) != (status.size, self._changed_ns[shard]):
            if not self.is_same(shard, found.st_size, lambda at, n: os.pread(descriptor, n, at)):
                raise Fault(str(changed(place)))
            self._changed_ns[shard] = found.st_ctime_ns

    def request(self, samples: Sequence[int]) -> list[Pending]:
        """Start fetching those that are remote."""
        pending: dict[int, Pending] = {}
        for run in self._runs(samples) if self.is_remote else ():
            place, _ = self.files[run[0].shard]
            if isinstance(place, RemotePath) and self._open(run[0].shard) is None:
                start = run[0].start
                answer = self._pool().submit(
                    self._read_remote, run[0].shard, start, run[-1].stop - start
                )
                for span in run:
                    part = slice(span.start - start, span.stop - start)
                    pending[span.sample] = partial(_part, answer, part)
        return [pending.get(sample) or partial(self.read, sample) for sample in samples]

    def cancel_requests(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.shutdown(wait=False, cancel_futures=True)

    def _runs(self, samples: Sequence[int]) -> Iterator[list[_Span]]:
        run: list[_Span] = []
        for sample in sorted(set(samples)):
            offset, size, _, shard = self._rows[sample].item()
            span = _Span(sample, shard, offset, offset + size)
            if run and not _continues(run, span):
                yield run
                run = []
            run.append(span)
        if run:
            yield run

    def _pool(self) -> ThreadPoolExecutor:
        if os.getpid() not in self._pools:
            self._pools[os.getpid()] = ThreadPoolExecutor(CONCURRENT_REQUESTS, "read-ahead")
        return self._pools[os.getpid()]

    def _open(self, shard: int) -> io.FileIO | None:
        """None for a remote shard that has no copy here."""
        if shard in self._open_files:
            self._open_files.move_to_end(shard)
            return self._open_files[shard]
        place, status = self.files[shard]
        if isinstance(place, LocalPath):
            file = io.FileIO(place.path)
        elif self._cache and (copy := self._cache.open(status)):
            file = copy
        else:
            return None
        # A quarter of the limit leaves room for validation shards, sockets and shared memory.
        if len(self._open_files) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
            self._open_files.popitem(last=False)[1].close()
        self._open_files[shard] = file
        return file


def _continues(run: list[_Span], span: _Span) -> bool:
    last = run[-1]
    return (
        (span.shard, span.sample) == (last.shard, last.sample + 1)
        and 0 <= span.start - last.stop <= _WIDEST_GAP
        and span.stop - run[0].start <= REQUEST_BYTES
    )


def _part(answer: Future[bytes], part: slice) -> bytes:
    return answer.result()[part]


def changed(shard: object) -> Problem:
    return Problem("has changed since it was indexed. Run the command again.", str(shard))
