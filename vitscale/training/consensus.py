"""What a rank learns alone, agreed by all in one collective before any of them acts on it."""

import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from vitscale.engine.world import World
from vitscale.training.saving import Saver
from vitscale.training.signals import stop_signalled


class Consensus:
    """It needs no GPU, and runs in the background between `propose` and `agree`."""

    def __init__(
        self, world: World, stop_file: Path, saver: Saver, save_seconds: float | None
    ) -> None:
        self.signalled = self.asked_to_stop = self.time_to_save = False
        self._world = world
        self._stop_file = stop_file
        self._saver = saver
        self._save_seconds = save_seconds
        self._votes = torch.zeros(4, dtype=torch.int32)
        self._exchange: Any = None

    @property
    def stopping(self) -> bool:
        return self.signalled or self.asked_to_stop

    def propose(self) -> None:
        since_save = time.monotonic() - self._saver.last_began
        votes = [
            stop_signalled(),
            self._world.is_first and self._stop_file.exists(),  # one rank, to spare the file server
            self._save_seconds is not None and since_save >= self._save_seconds,
            self._saver.is_writing,
        ]
        self._votes = torch.tensor(votes, dtype=torch.int32)
        group = self._world.host_group
        self._exchange = dist.all_reduce(self._votes, dist.ReduceOp.MAX, group, async_op=True)

    def agree(self) -> None:
        """Learn the votes, and commit a checkpoint that every rank has finished writing."""
        self._exchange.wait()
        self.signalled, self.asked_to_stop, overdue, writing = map(bool, self._votes.tolist())
        # On slow storage, training goes on instead of queueing one save behind another.
        self.time_to_save = overdue and not writing
        if not writing:
            self._saver.finish()
