"""What ranks send each other in stages 1 to 3, without making the host wait for it.

Each flat is sharded over all ranks. Its gradient is reduce-scattered during the backward pass. In
stages 1 and 2 its updated weights are gathered during the next forward pass. Stage 3's gathers are
in `gathering`.
"""

import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from deepspeed import comm
from torch import Tensor

from vitscale.config.layout import Layout
from vitscale.engine.flat import Flat
from vitscale.engine.gathering import Gatherer
from vitscale.engine.world import World

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Exchange:
    def __init__(
        self,
        flats: list[Flat],
        masters: list[Tensor],
        shards: list[Tensor],  # They are this rank's parts of the weights, in the flats' types.
        frozen: list[Flat],  # Only stage 3 has any. They are gathered, and never reduced.
        layout: Layout,
        world: World,
    ) -> None:
        """Reduces gradients and gathers weights, in place of DeepSpeed's own collectives."""
        self.masters = masters
        self.is_timed = False
        self._flats = flats
        self._frozen = frozen
        self._shards = shards
        self._master_of: dict[Tensor, Tensor] = {
            flat.parameter: m for flat, m in zip(flats, masters, strict=True)
        }
        self._world = world
        self._wire = DTYPES[layout.wire_type]
        self._overlaps = layout.overlaps
        self._in_flight: deque[tuple[Any, Tensor, Tensor, Tensor]] = deque()
        self._waits: list[Callable[[], float]] = []
        sums_locally = layout.stage == 1 and layout.accumulation > 1
        for flat in flats:
            flat.parameter.grad_dtype = DTYPES[layout.gradient_type] if sums_locally else self._wire
        self._gatherer = None
        if layout.stage == 3:
            by_flat = dict(zip(flats, shards, strict=True))
            for flat in frozen:
                own = flat.parameter.data.chunk(world.ranks)[world.rank]
                by_flat[flat] = own.to(world.device, copy=True)
                flat.parameter.data = own.new_empty(0)
            for flat, shard in by_flat.items():
                flat.divert = partial(self._send, flat.parameter)
                flat.place(shard)  # On a single rank, that is all of it.
            if world.ranks > 1:
                self._gatherer = Gatherer(by_flat, layout, self._wait)

    def reduce(self, parameter: Tensor) -> None:
        """Start adding a flat's gradient to its masters' on all ranks, and drop it here."""
        if parameter.grad is not None:
            gradient, parameter.grad = parameter.grad.to(self._wire), None
            self._send(parameter, gradient)

    def _send(self, parameter: Tensor, gradient: Tensor) -> None:
        shard, work = gradient, None
        if (ranks := self._world.ranks) > 1:
            shard = gradient.new_empty(len(gradient) // ranks)
            work = comm.reduce_scatter_tensor(shard, gradient, async_op=True)
        # The gradient is held until the GPU has sent it. Two in flight keep the network busy.
        self._in_flight.append((work, gradient, shard, self._master_of[parameter]))
        self._receive(leave=2 * self._overlaps)

    def reduce_rest(self) -> None:
        for flat in self._flats[::-1]:
            self.reduce(flat.parameter)

    def finish_reducing(self) -> None:
        """Wait until the masters' gradients are the sums over all ranks and micro-batches."""
        self._receive(leave=0)
        self.finish_gathering()  # The update may write a shard that a prefetch still reads.

    @torch.no_grad()
    def gather(self) -> None:
        """Round the masters to their flats' types, and before stage 3 start sending them."""
        self.finish_gathering()
        for flat, shard, master in zip(self._flats, self._shards, self.masters, strict=True):
            shard.copy_(master)
            if self._world.ranks > 1 and not self._gatherer:
                work = comm.all_gather_into_tensor(flat.whole, shard, async_op=True)
                flat.await_weights = partial(self._wait, work)
        if self._gatherer:
            self._gatherer.forget()
        if not self._overlaps:
            self.finish_gathering()

    def finish_gathering(self) -> None:
        for flat in *self._flats, *self._frozen:
            flat.settle()

    def seconds_waited(self) -> float | None:
        """Return how long the device has waited while `is_timed`, since the last call."""
        waits, self._waits = self._waits, []
        return sum(wait() for wait in waits) if waits else None

    def _receive(self, leave: int) -> None:
        while len(self._in_flight) > leave:
            work, _, shard, master = self._in_flight.popleft()
            if work:
                self._wait(work)
            master.grad = shard.float() if master.grad is None else master.grad.add_(shard)

    def _wait(self, work: Any) -> None:
        """Wait for a collective. On a GPU the stream waits, and the host goes on."""
        if not self.is_timed:
            work.wait()
        elif self._world.device.type == "cuda":
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            work.wait()
            end.record()
            self._waits.append(lambda: start.elapsed_time(end) / 1000)
        else:
            began = time.perf_counter()
            work.wait()
            self._waits.append(partial(float, time.perf_counter() - began))
