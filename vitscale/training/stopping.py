"""Stop a run, by agreement among the ranks or on a stall."""

import faulthandler
import os
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.engine.world import TIMEOUT, World
from vitscale.runtime.processes import stop_signalled
from vitscale.training.checkpointing import Saver

_SLOW_STEP_SECONDS = 1


def reads_votes_late(world: World) -> bool:
    """Return whether votes are read a step late, as a GPU's step is too short to wait for them."""
    return world.device.type == "cuda"


class Consensus:
    """The ranks' votes on stopping and saving. They travel in the background, with no GPU."""

    def __init__(
        self, world: World, stop_file: Path, saver: Saver, save_seconds: float | None
    ) -> None:
        self.signalled = self.asked_to_stop = self.time_to_save = False
        self._world = world
        self._stop_file = stop_file
        self._saver = saver
        self._save_seconds = save_seconds
        self._ballots: deque[tuple[Any, Tensor, float]] = deque()
        self._is_late = reads_votes_late(world)
        self._proposed_at = time.monotonic()

    @property
    def stopping(self) -> bool:
        return self.signalled or self.asked_to_stop

    def propose(self) -> None:
        """Send this rank's votes for this step."""
        now, last_save = time.monotonic(), self._saver.last_began
        votes = [
            stop_signalled(),
            # Only one rank asks the file server.
            self._world.is_first and self._stop_file.exists(),
            self._save_seconds is not None and now - last_save >= self._save_seconds,
            self._saver.is_writing,
            now - self._proposed_at >= _SLOW_STEP_SECONDS,
        ]
        self._proposed_at, counted = now, torch.tensor(votes, dtype=torch.int32)
        group = self._world.host_group
        exchange = dist.all_reduce(counted, dist.ReduceOp.MAX, group, async_op=True)
        self._ballots.append((exchange, counted, last_save))

    def agree(self) -> None:
        """Read the votes, and commit a checkpoint that every rank has finished writing.

        On GPUs these are the previous step's votes, unless steps are so slow that a stop can't
        wait.
        """
        self.time_to_save = False
        while len(self._ballots) > self._is_late:
            exchange, counted, last_save = self._ballots.popleft()
            exchange.wait()
            signalled, asked_to_stop, overdue, writing, is_slow = map(bool, counted.tolist())
            self.signalled |= signalled
            self.asked_to_stop |= asked_to_stop
            self._is_late = reads_votes_late(self._world) and not is_slow
            if last_save != self._saver.last_began:
                continue  # The votes are about an earlier save.
            # On slow storage, training goes on instead of queueing one save behind another.
            self.time_to_save = overdue and not writing
            if not writing:
                self._saver.finish()

    def close(self) -> None:
        """Wait for the votes of the last step, which may be unread."""
        while self._ballots:
            self._ballots.popleft()[0].wait()


_TICK_SECONDS = 0.5
_STDERR = 2


class Watchdog:
    """Ends a rank that has stopped making progress, and shows where it was."""

    def __init__(self, rank: int, seconds: float, may_exit: bool = True) -> None:
        """With `may_exit` false, as in a notebook's process, a stall is only reported."""
        self._may_exit = may_exit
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
        """Allow more time for the next step, which indexes, loads or compiles."""
        self._allowed = max(self._seconds, TIMEOUT.total_seconds())

    def progress(self) -> None:
        self._idle, self._allowed = 0.0, self._seconds

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            # This covers a stall that holds the GIL, which stops this thread too.
            faulthandler.dump_traceback_later(2 * self._allowed, exit=self._may_exit, file=_STDERR)
            self._idle += _TICK_SECONDS
            if self._idle > self._allowed:
                message = (
                    f"error on rank {self._rank}: no progress for {self._allowed:g} s, so a rank "
                    "or the storage has stalled. The same command resumes; if steps really take "
                    "that long, raise train.stall_timeout. This rank's stacks:\n"
                )
                os.write(_STDERR, message.encode())
                faulthandler.dump_traceback(_STDERR)
                if self._may_exit:
                    os._exit(1)
                self._idle = 0.0
