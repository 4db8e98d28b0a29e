"""Ends a rank that has stopped making progress, and shows where it was."""

import faulthandler
import os
import threading
from typing import Self

from vitscale.engine.world import TIMEOUT

_TICK_SECONDS = 0.5
_STDERR = 2


class Watchdog:
    def __init__(self, rank: int, seconds: float) -> None:
        self._rank = rank
        self._seconds = seconds
        self.expect_a_slow_step()
        self._idle = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def expect_a_slow_step(self) -> None:
        """One that indexes, loads or compiles."""
        self._allowed = max(self._seconds, TIMEOUT.total_seconds())

    def progress(self) -> None:
        self._idle, self._allowed = 0.0, self._seconds

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            # For a stall that holds the GIL, which stops this thread too.
            faulthandler.dump_traceback_later(2 * self._allowed, exit=True, file=_STDERR)
            self._idle += _TICK_SECONDS
            if self._idle > self._allowed:
                message = (
                    f"error on rank {self._rank}: no progress for {self._allowed:g} s, so a rank "
                    "or the storage has stalled. The same command resumes; if steps really take "
                    "that long, raise train.stall_timeout. This rank's stacks:\n"
                )
                os.write(_STDERR, message.encode())
                faulthandler.dump_traceback(_STDERR)
                os._exit(1)
