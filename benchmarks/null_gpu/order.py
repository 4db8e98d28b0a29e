"""Finds races: two streams touch the same bytes, one of them writes, and neither waits.

It follows streams, events and the host's waits, and compares ranges of bytes. It remembers memory
that has been freed, so it also finds a block that is reused while another stream still needs it.
The host counts as a stream where it touches pinned memory.
"""

import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.cuda import _gpu_trace as trace

from null_gpu.launches import Launch, Memory, Watcher

Clocks = dict[int, int]
_HOST = None


@dataclass
class _Access:
    clock: int
    start: int
    end: int
    writes: bool
    where: str


class Races(Watcher):
    """Counts races. A process can have only one of these, as torch's callbacks stay for good."""

    def __init__(self) -> None:
        self.found: Counter[str] = Counter()
        self._clock = 0  # It counts the launches.
        # For each stream, each event and the host: the last launch on each stream that it follows.
        self._streams: dict[int | None, Clocks] = defaultdict(dict)
        self._events: dict[int, Clocks] = defaultdict(dict)
        self._history: dict[int, list[_Access]] = defaultdict(list)  # by stream
        self._lent: dict[int, list[tuple[int, int]]] = defaultdict(list)  # by a block's address
        self._deferred: list[Clocks] | None = None
        self._is_copy = False
        streams, events = self._streams, self._events
        torch._C._activate_gpu_trace()
        trace.register_callback_for_event_record(lambda e, s: events.update({e: dict(streams[s])}))
        trace.register_callback_for_event_wait(lambda e, s: _merge(streams[s], events[e]))
        trace.register_callback_for_event_synchronization(lambda e: self._host_waits(events[e]))
        trace.register_callback_for_stream_synchronization(lambda s: self._host_waits(streams[s]))
        trace.register_callback_for_device_synchronization(
            lambda: self._host_waits(*streams.values())
        )
        trace.register_callback_for_memory_deallocation(self._freed)
        torch.cuda.Event.query = lambda _: False  # A busy GPU is behind the host.

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Defer the host's waits: a blocking copy waits for itself, but only after its accesses."""
        self._deferred, self._is_copy = [], False
        try:
            yield
        finally:
            waits, self._deferred = self._deferred, None
            if waits:
                self._host_waits(*waits)

    def launched(self, launch: Launch) -> None:
        self._is_copy = True  # That is, if it has CPU tensors too.
        self._touch(launch.name, launch.reads, launch.writes, _current_stream())

    def on_host(self, name: str, reads: list[torch.Tensor], writes: list[torch.Tensor]) -> None:
        pinned = [[t for t in each if t.is_pinned()] for each in (reads, writes)]
        if any(pinned):
            stream = _current_stream() if self._is_copy else _HOST
            self._touch(name, *([Memory.of(t) for t in each] for each in pinned), stream)
        for tensor in pinned[0] + pinned[1] if self._is_copy else ():
            storage = tensor.untyped_storage()  # Its allocator reuses it only after the copy.
            weakref.finalize(storage, self._forget, storage.data_ptr(), storage.nbytes(), None)

    def lent(self, tensor: torch.Tensor, stream: torch.Stream) -> None:
        storage = tensor.untyped_storage()
        cuda_stream = torch.cuda.Stream(
            stream_id=stream.stream_id,
            device_index=stream.device_index,
            device_type=stream.device_type,
        )
        self._lent[storage.data_ptr()].append((storage.nbytes(), cuda_stream.cuda_stream))

    def _touch(
        self, name: str, reads: list[Memory], writes: list[Memory], stream: int | None
    ) -> None:
        where, self._clock = f"{name} ({_caller()})", self._clock + 1
        accesses = [
            _Access(self._clock, each.address, each.address + each.extent, is_written, where)
            for memories, is_written in ((reads, False), (writes, True))
            for each in memories
        ]
        for other in self._history.keys() - {stream}:
            for earlier in reversed(self._history[other]):
                if self._follows(stream, earlier, other):
                    break
                if any(_conflict(earlier, access) for access in accesses):
                    self.found[f"{where} does not wait for {earlier.where}"] += 1
        if stream is not _HOST:
            self._streams[stream][stream] = self._clock
            self._history[stream] += accesses

    def _follows(self, stream: int | None, earlier: _Access, earlier_stream: int) -> bool:
        """Return whether this stream, or the host, has waited for the earlier access."""
        reached = (self._streams[each].get(earlier_stream, 0) for each in (stream, _HOST))
        return earlier.clock <= max(reached)

    def _host_waits(self, *awaited: Clocks) -> None:
        if self._deferred is not None:
            self._deferred += awaited
            return
        for clocks in awaited:
            _merge(self._streams[_HOST], clocks)
        for stream, accesses in self._history.items():
            accesses[:] = [each for each in accesses if not self._follows(_HOST, each, stream)]

    def _freed(self, address: int) -> None:
        """Forget the accesses to a freed block that record_stream makes the allocator wait for."""
        for size, stream in self._lent.pop(address, ()):
            self._forget(address, size, stream)

    def _forget(self, address: int, size: int, awaited: int | None) -> None:
        for stream, accesses in list(self._history.items()):
            for each in accesses:
                is_within = address <= each.start < address + size
                if is_within and (awaited is None or self._follows(awaited, each, stream)):
                    each.start = each.end = 0


def _merge(clocks: Clocks, others: Clocks) -> None:
    clocks |= {stream: max(clock, clocks.get(stream, 0)) for stream, clock in others.items()}


def _conflict(first: _Access, second: _Access) -> bool:
    return first.start < second.end and second.start < first.end and (first.writes or second.writes)


def _current_stream() -> int:
    return torch._C._cuda_getCurrentRawStream(0)


def _caller() -> str:
    """Return the innermost place in vitscale, DeepSpeed or a test."""
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if any(part in file for part in ("/vitscale/", "/deepspeed/runtime/", "/tests/")):
            return f"{Path(file).name}:{line}"
    return "the backward pass"
