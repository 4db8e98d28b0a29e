"""Persistent worker processes that make micro-batches ahead of the step."""

import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, Dataset

from vitscale.config import DataConfig
from vitscale.data.batches import HostBatch, HostBatches
from vitscale.data.device import Batch, device_batches
from vitscale.errors import Failure
from vitscale.launcher import cpus_per_rank
from vitscale.processes import die_with, forking_workers

_MAX_DEFAULT_WORKERS = 16
_SAMPLES_AHEAD = 256  # for each worker


def default_workers(device: torch.device) -> int:
    cpus = cpus_per_rank()
    # One core drives a GPU. Without one, the model itself needs most of them.
    return min(_MAX_DEFAULT_WORKERS, max(1, cpus - 1) if device.type == "cuda" else cpus // 4)


class Loader:
    """Yields the micro-batches `numbers`, in order, each time it is iterated."""

    def __init__(
        self, batches: HostBatches, numbers: range, config: DataConfig, device: torch.device
    ) -> None:
        self.config = config
        self.device = device
        self.workers = default_workers(device) if config.workers is None else config.workers
        self.seconds_waited = 0.0
        self._reader = batches.samples.reader
        self._first_pass: Any = None
        rank_process = os.getpid()
        self._loader = DataLoader(
            _ReadingAhead(batches, numbers, stride=max(1, self.workers)),
            batch_size=None,
            sampler=numbers,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            # Forked, they share the mapped index and start with everything imported.
            multiprocessing_context="fork" if self.workers else None,
            worker_init_fn=lambda _: die_with(rank_process),
            pin_memory=device.type == "cuda",
        )

    def __iter__(self) -> Iterator[Batch]:
        return device_batches(self.host_batches(), self.config, self.device)

    def __enter__(self) -> Self:
        """Start the workers. Do it early: each keeps alive the memory that it was forked with."""
        with forking_workers():
            self._first_pass = iter(self._loader)
        return self

    def __exit__(self, *_: object) -> None:
        self._reader.cancel_requests()
        # DataLoader has no public way to end its workers.
        running: Any = self._loader._iterator
        if running is not None:
            running._shutdown_workers()
            for worker in running._workers:
                worker.kill()  # one that is still busy ignores TERM, and would hold up the exit

    def host_batches(self) -> Iterator[HostBatch]:
        """As the workers deliver them."""
        asked = time.perf_counter()
        batches, self._first_pass = self._first_pass or iter(self._loader), None
        for batch in batches:
            self.seconds_waited += time.perf_counter() - asked
            if isinstance(batch, Failure):
                raise batch
            yield batch
            asked = time.perf_counter()


class _ReadingAhead(Dataset[HostBatch | Failure]):
    """DataLoader deals the numbers to its workers in turn, so each knows what it is asked next."""

    def __init__(self, batches: HostBatches, numbers: range, stride: int) -> None:
        self._batches = batches
        self._numbers = numbers
        self._stride = stride
        is_remote = batches.samples.reader.is_remote
        self._ahead = -(-_SAMPLES_AHEAD // batches.share.micro_batch_size) if is_remote else 0
        self._begun: dict[int, Callable[[], HostBatch]] = {}

    def __getitem__(self, number: int) -> HostBatch | Failure:
        wanted = self._numbers[self._numbers.index(number) :: self._stride][: 1 + self._ahead]
        try:
            self._begun = {n: self._begun.get(n) or self._batches.begin(n) for n in wanted}
            return self._begun.pop(number)()
        except Failure as failure:  # DataLoader would wrap its message in a traceback
            return failure
