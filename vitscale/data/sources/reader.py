"""Reading samples' bytes from local shards, remote shards or the disk cache."""

import io
import os
import resource
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from vitscale.data.io.disk_cache import DiskCache, File
from vitscale.data.io.paths import LocalPath, Replaced
from vitscale.data.io.remote import CONCURRENT_REQUESTS, REQUEST_BYTES, RemotePath
from vitscale.data.problems import Problem
from vitscale.data.sources.base import Pending
from vitscale.data.sources.scan import probe
from vitscale.errors import Fault

_WIDEST_GAP = 64 * 2**10  # One request spans gaps this wide, such as headers and labels.


class _Span(NamedTuple):
    sample: int
    shard: int
    start: int
    stop: int


class Reader:
    """Reads the bytes that the index locates, and raises if a shard has changed since."""

    def __init__(
        self,
        files: Sequence[File],
        rows: np.ndarray,
        probes: Sequence[int],
        cache: DiskCache | None,
    ) -> None:
        self.files = files
        self._probes = probes
        # These are each shard's ctime and remote tag when it was last found to be unchanged.
        self._changed_ns = [status.changed_ns for _, status in files]
        self._tags = [status.tag for _, status in files]
        self._cache = cache
        self._rows = rows
        self._open_files: OrderedDict[int, io.FileIO] = OrderedDict()
        self._pools: dict[int, ThreadPoolExecutor] = {}  # Each forked process needs its own pool.
        self.is_remote = any(isinstance(path, RemotePath) for path, _ in files)

    def __del__(self) -> None:
        for file in self._open_files.values():
            file.close()

    def read(self, sample: int, rows: np.ndarray | None = None) -> bytes:
        """Read a sample's image, or the member that `rows` locates."""
        offset, size, _, shard = (self._rows if rows is None else rows)[sample].item()
        path, _ = self.files[shard]
        try:
            if (file := self._open(shard)) is None:
                return self._read_remote(shard, offset, size)
            # pread, because forked workers share an inherited file's position.
            content = os.pread(file.fileno(), size, offset)
            self._check_unchanged(shard, file)
        except OSError as error:
            raise Fault(f"Can't read the shard {path}: {error}.") from error
        return content

    def is_same(self, shard: int, size: int | None, read: Callable[[int, int], bytes]) -> bool:
        """Compare a shard by size and probe. Times won't do: users touch files to avoid purges."""
        first, last = (bisect_left(self._rows["shard"], number) for number in (shard, shard + 1))
        is_as_long = size == self.files[shard][1].size
        return is_as_long and probe(self._rows[first:last], read) == self._probes[shard]

    def _read_remote(self, shard: int, start: int, size: int) -> bytes:
        """Ask for the version that was indexed, so that no byte of a replaced shard is used."""
        path = self.files[shard][0]
        assert isinstance(path, RemotePath)
        with suppress(Replaced):
            return path.read(start, size, self._tags[shard])
        path.parent.forget_listings()
        if not self.is_same(shard, (status := path.status()).size, path.read):
            raise Fault(str(changed(path)))
        self._tags[shard] = status.tag
        return path.read(start, size)

    def _check_unchanged(self, shard: int, file: io.FileIO) -> None:
        """Raise if the shard has changed. It runs after each read, so no rewritten byte is used."""
        found, (path, status) = os.fstat(descriptor := file.fileno()), self.files[shard]
        if (found.st_size, found.st_ctime_ns) != (status.size, self._changed_ns[shard]):
            if not self.is_same(shard, found.st_size, lambda at, n: os.pread(descriptor, n, at)):
                raise Fault(str(changed(path)))
            self._changed_ns[shard] = found.st_ctime_ns

    def request(self, samples: Sequence[int], rows: np.ndarray | None = None) -> list[Pending]:
        """Start fetching the remote samples. Return a function that reads each sample."""
        pending: dict[int, Pending] = {}
        rows = self._rows if rows is None else rows
        for run in self._runs(samples, rows) if self.is_remote else ():
            path, _ = self.files[run[0].shard]
            if isinstance(path, RemotePath) and self._open(run[0].shard) is None:
                start = run[0].start
                answer = self._pool().submit(
                    self._read_remote, run[0].shard, start, run[-1].stop - start
                )
                for span in run:
                    part = slice(span.start - start, span.stop - start)
                    pending[span.sample] = partial(_part, answer, part)
        return [pending.get(sample) or partial(self.read, sample, rows) for sample in samples]

    def cancel_requests(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.shutdown(wait=False, cancel_futures=True)

    def _runs(self, samples: Sequence[int], rows: np.ndarray) -> Iterator[list[_Span]]:
        """Group the samples into runs of neighbours, each of which one request can fetch."""
        run: list[_Span] = []
        for sample in sorted(set(samples)):
            offset, size, _, shard = rows[sample].item()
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
        """Return the shard's open file, or None for a remote shard that has no local copy."""
        if shard in self._open_files:
            self._open_files.move_to_end(shard)
            return self._open_files[shard]
        path, status = self.files[shard]
        if isinstance(path, LocalPath):
            file = io.FileIO(path.path)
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
