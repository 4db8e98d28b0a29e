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

    def read(self, sample: int, rows: np.ndarray | None = None) -> bytes:
        """Read a sample's image, or the member that `rows` locates."""
        offset, size, _, shard = (self._rows if rows is None else rows)[sample].item()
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

    def request(self, samples: Sequence[int], rows: np.ndarray | None = None) -> list[Pending]:
        """Start fetching those that are remote."""
        pending: dict[int, Pending] = {}
        rows = self._rows if rows is None else rows
        for run in self._runs(samples, rows) if self.is_remote else ():
            place, _ = self.files[run[0].shard]
            if isinstance(place, RemotePath) and self._open(run[0].shard) is None:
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
