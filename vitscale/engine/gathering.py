"""Stage 3's gathers: each block's weights arrive in one of a few buffers, just before their use.

Block i always takes buffer i modulo their number. So its weights have a fixed address, as CUDA
graphs need, and a pass allocates nothing. A collective first waits for all kernels that were
launched before it. That orders a gather after the update, and after the buffer's last reader.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from deepspeed import comm
from torch import Tensor

from vitscale.config.layout import Layout
from vitscale.engine.flat import Flat


@dataclass
class _Buffer:
    memory: Tensor
    holds: Flat | None = None
    is_current: bool = False


class Gatherer:
    def __init__(
        self, shards: dict[Flat, Tensor], layout: Layout, wait: Callable[[Any], None]
    ) -> None:
        """Give each flat a buffer. `shards` are this rank's, in the order of their first use."""
        self._shards = shards
        self._wait = wait
        self._buffers: dict[Flat, _Buffer] = {}
        # These are the flats to gather with each flat: in the forward pass, and in the backward.
        self._wanted: dict[Flat, tuple[list[Flat], list[Flat]]] = {}
        for flat in (flat for flat in shards if not flat.is_of_units):  # They stay gathered.
            self._place([flat], 1, 0)
        kinds = {flat: (shard.dtype, flat.is_frozen) for flat, shard in shards.items()}
        for kind in dict.fromkeys(kinds.values()):
            if flats := [flat for flat in shards if flat.is_of_units and kinds[flat] == kind]:
                self._place(flats, *_buffers_and_prefetches(layout, max(f.length for f in flats)))

    def fetch(self, flat: Flat, backward: bool = False) -> None:
        """Start gathering `flat`, unless it is there, and those that the pass needs next."""
        for wanted in self._wanted[flat][backward]:
            buffer = self._buffers[wanted]
            if buffer.holds is wanted and buffer.is_current:
                continue
            if buffer.holds:
                buffer.holds.settle()
            buffer.holds, buffer.is_current = wanted, True
            work = comm.all_gather_into_tensor(wanted.whole, self._shards[wanted], async_op=True)
            wanted.await_weights = partial(self._wait, work)

    def forget(self) -> None:
        """Mark the trained flats' buffers as stale, because their shards have changed."""
        for flat, buffer in self._buffers.items():
            buffer.is_current &= flat.is_frozen

    def _place(self, flats: list[Flat], count: int, ahead: int) -> None:
        like, longest = self._shards[flats[0]], max(flat.length for flat in flats)
        buffers = [_Buffer(like.new_zeros(longest)) for _ in flats[:count]]
        for number, flat in enumerate(flats):
            buffer = self._buffers[flat] = buffers[number % count]
            flat.place(buffer.memory[: flat.length])
            flat.fetch = partial(self.fetch, flat)
            self._wanted[flat] = flats[number:][: 1 + ahead], flats[number::-1][: 1 + ahead]


def _buffers_and_prefetches(layout: Layout, length: int) -> tuple[int, int]:
    """Return how many flats of this length are held at a time, and how many are gathered early."""
    live, reused, prefetched = (
        layout.stage3_size(key)
        for key in ("max_live_parameters", "max_reuse_distance", "prefetch_bucket_size")
    )
    ahead = (
        max(0, min(math.ceil(prefetched / length), live // length - 1)) if layout.overlaps else 0
    )
    return max(1 + ahead, min(live, reused) // length), ahead
