"""Samples' bytes: a read for each from a file system, a request for each run from afar."""

import io
import os
import resource
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np

from vitscale.data.storage import LocalPlace, Place, Status
from vitscale.data.storage.disk_cache import DiskCache
from vitscale.data.storage.filesystems import CONCURRENT_REQUESTS
from vitscale.data.storage.ranges import REQUEST_BYTES
from vitscale.data.storage.remote import RemotePlace
from vitscale.errors import Fault

Pending = Callable[[], bytes]  # it waits for the bytes, if they are still on their way

_WIDEST_GAP = 64 * 2**10  # between neighbours that one request serves: headers, labels, captions


class _Span(NamedTuple):
    sample: int
    shard: int
    start: int
    stop: int


class Reader:
    def __init__(
        self, files: Sequence[tuple[Place, Status]], rows: np.ndarray, cache: DiskCache | None
    ) -> None:
        self.files = files
        self._cache = cache
        self._rows = rows
        self._open_files: OrderedDict[int, io.FileIO] = OrderedDict()
        self._pools: dict[int, ThreadPoolExecutor] = {}  # by process: threads don't survive a fork
        self.is_remote = any(isinstance(place, RemotePlace) for place, _ in files)

    def __del__(self) -> None:
        for file in self._open_files.values():
            file.close()

    def read(self, sample: int) -> bytes:
        offset, size, _, shard = self._rows[sample].item()
        place, _ = self.files[shard]
        try:
            if (file := self._open(shard)) is None:
                assert isinstance(place, RemotePlace)
                return place.read(offset, size)
            # pread, because forked workers share an inherited file's position.
            content = os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise Fault(f"Can't read the shard {place}: {error}.") from error
        if len(content) < size:
            raise _changed(place)
        return content

    def request(self, samples: Sequence[int]) -> list[Pending]:
        """Start fetching those that are remote."""
        pending: dict[int, Pending] = {}
        for run in self._runs(samples) if self.is_remote else ():
            place, _ = self.files[run[0].shard]
            if isinstance(place, RemotePlace) and self._open(run[0].shard) is None:
                start = run[0].start
                answer = self._pool().submit(place.read, start, run[-1].stop - start)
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
        if isinstance(place, LocalPlace):
            file = _open_unchanged(place, status)
        elif self._cache and (copy := self._cache.open(status)):
            file = copy
        else:
            return None
        # A quarter of the limit leaves room for validation shards, sockets and shared memory.
        if len(self._open_files) >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:
            self._open_files.popitem(last=False)[1].close()
        self._open_files[shard] = file
        return file


def _open_unchanged(place: LocalPlace, status: Status) -> io.FileIO:
    file = io.FileIO(place.path)
    # Not by its time, which those who fight a scratch purge keep touching.
    if os.fstat(file.fileno()).st_size != status.size:
        file.close()
        raise _changed(place)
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


def _changed(place: Place) -> Fault:
    return Fault(f"The shard {place} has changed since it was indexed. Run the command again.")
