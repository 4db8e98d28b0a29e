"""Persistent worker processes that make micro-batches ahead of the step."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, get_worker_info

from vitscale.config import DataConfig
from vitscale.data.pipeline.batches import HostBatch, HostBatches
from vitscale.data.pipeline.device import Vet, device_batches, plain_batches
from vitscale.data.sample import Batch
from vitscale.errors import Failure, UserError
from vitscale.runtime.launcher import cpus_per_rank
from vitscale.runtime.processes import die_with, forking_workers, keep_freed_memory

_MAX_DEFAULT_WORKERS, _MAX_WORKERS = 16, 1024
# Each worker builds this many batches ahead, and requests this many remote samples ahead.
_BATCHES_AHEAD, _SAMPLES_AHEAD = 2, 256
_MOST_PICKLED_BYTES = 2**16


def default_workers(device: torch.device) -> int:
    cpus = cpus_per_rank()
    # One core drives a GPU. Without one, the model itself needs most of them.
    return min(_MAX_DEFAULT_WORKERS, max(1, cpus - 1) if device.type == "cuda" else cpus // 4)


class Loader:
    """Yields the micro-batches `numbers`, in order, each time it is iterated."""

    def __init__(
        self,
        batches: HostBatches,
        numbers: range,
        config: DataConfig,
        device: torch.device,
        compiles: bool = False,  # Whether to compile the augmentation on the device.
    ) -> None:
        self.config = config
        self.device = device
        self.workers = default_workers(device) if config.workers is None else config.workers
        if self.workers > _MAX_WORKERS:
            raise UserError(f"data.workers is over the limit of {_MAX_WORKERS:,} for each rank.")
        self.workers = min(self.workers, batches.most_workers or self.workers)
        self.seconds_waited = 0.0
        self.vet: Vet | None = None
        self._source = batches.samples.source
        self._stages, self._stays_uint8 = batches.stages, batches.stays_uint8
        self._compiles = compiles
        self._first_pass: Any = None
        rank_process = os.getpid()
        self._loader = DataLoader(
            _ReadingAhead(batches, numbers, stride=max(1, self.workers)),
            batch_size=None,
            sampler=numbers,
            num_workers=self.workers,
            prefetch_factor=_BATCHES_AHEAD if self.workers else None,
            persistent_workers=self.workers > 0,
            # Forked workers share the mapped index, and start with everything imported.
            multiprocessing_context="fork" if self.workers else None,
            worker_init_fn=lambda _: _begin_work(rank_process),
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # Otherwise it would draw from the global generator.
        )

    def __iter__(self) -> Iterator[Batch]:
        batches, stages = self.host_batches(), self._stages
        if self._stays_uint8:
            return plain_batches(batches, self.device)
        return device_batches(batches, self.config, self.device, stages, self._compiles, self.vet)

    def __enter__(self) -> Self:
        """Start the workers. Do it early: each keeps alive the memory that it was forked with."""
        with forking_workers():
            self._first_pass = iter(self._loader)
        return self

    def __exit__(self, *_: object) -> None:
        self._source.cancel_requests()
        # DataLoader has no public way to end its workers.
        running: Any = self._loader._iterator
        if running is not None:
            running._shutdown_workers()
            for worker in running._workers:
                worker.kill()  # A busy worker ignores TERM, and would hold up the exit.

    def host_batches(self) -> Iterator[HostBatch]:
        """Yield the batches as the workers deliver them, before they go to the device."""
        started = time.perf_counter()
        batches, self._first_pass = self._first_pass or iter(self._loader), None
        for batch in batches:
            self.seconds_waited += time.perf_counter() - started
            if isinstance(batch, Failure):
                raise batch
            # The worker will write there again. For a GPU, pinning has copied them already.
            is_shared = self.workers and not self._loader.pin_memory
            yield batch.with_pixels(batch.pixels.clone()) if is_shared else batch
            started = time.perf_counter()


class _ReadingAhead(torch.utils.data.Dataset[HostBatch | Failure]):
    """Requests batches early. DataLoader deals numbers in turn, so a worker knows its next."""

    def __init__(self, batches: HostBatches, numbers: range, stride: int) -> None:
        self._batches = batches
        self._numbers = numbers
        self._stride = stride
        is_remote = batches.samples.source.is_remote
        self._ahead = -(-_SAMPLES_AHEAD // batches.batch_shard.micro_batch_size) if is_remote else 0
        self._begun: dict[int, Callable[[], HostBatch]] = {}
        # One buffer is spare, because the rank copies a batch only after it asks for the next.
        self._buffers = deque([torch.empty(0, dtype=torch.uint8)] * (_BATCHES_AHEAD + 1))

    def __getitem__(self, number: int) -> HostBatch | Failure:
        wanted = self._numbers[self._numbers.index(number) :: self._stride][: 1 + self._ahead]
        try:
            self._begun = {n: self._begun.get(n) or self._batches.begin(n) for n in wanted}
            batch = self._begun.pop(number)()
        except Failure as failure:  # DataLoader would wrap its message in a traceback.
            return failure
        if get_worker_info() is None:
            return batch
        small = tree_map_only(Tensor, _for_the_queue, batch)
        return small.with_pixels(self._in_shared_memory(batch.pixels))

    def _in_shared_memory(self, pixels: Tensor) -> Tensor:
        """Copy into a reused buffer, as new pages would cost a seventh of a small image's time."""
        self._buffers.rotate()
        if len(self._buffers[0]) < pixels.numel():
            self._buffers[0] = pixels.new_empty(pixels.numel()).share_memory_()
        return self._buffers[0][: pixels.numel()].view_as(pixels).copy_(pixels)


def _begin_work(rank_process: int) -> None:
    die_with(rank_process)
    keep_freed_memory()


def _for_the_queue(tensor: Tensor) -> object:
    return _Pickled(tensor) if tensor.nbytes <= _MOST_PICKLED_BYTES else tensor


class _Pickled:
    """Sends a small tensor by value. torch would make a shared-memory file for each."""

    def __init__(self, tensor: Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)
