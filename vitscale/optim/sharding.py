"""Collectives that give an optimiser sums and whole tensors from the ranks' shards."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Shards = Mapping[str, Tensor]  # By parameter name, a tensor shaped like this rank's `weight`.
_NOTHING = slice(0, 0)


class Sharding:
    """How the parameters are split over the ranks. All ranks must call each method together.

    In ZeRO stage 0 every rank has each tensor whole, so `ranks` is 1 and `replicas` has the ranks.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        spans: Sequence[Mapping[str, slice]],
        rank: int,
        host_group: Any,
        replicas: "Sharding | None" = None,
    ) -> None:
        """`spans` has each rank's slices by name. They ascend with the rank, and don't overlap."""
        self._replicas = replicas
        self.shapes = shapes
        self.spans = spans
        self.rank, self.ranks = rank, len(spans)
        self._host_group = host_group
        self._owners: dict[tuple[str, ...], dict[str, int]] = {}

    def sum(self, values: Tensor) -> Tensor:
        """Sum `values` over the ranks in place, to turn per-shard sums into per-tensor ones."""
        if self.ranks > 1:
            dist.all_reduce(values, group=self._group(values))
        return values

    def gather(self, shards: Shards) -> dict[str, Tensor]:
        """Assemble each tensor whole on one rank, and return this rank's. The load is balanced."""
        owners = self._owners_of(shards)
        owned = [name for name in shards if owners[name] == self.rank]
        sent = [[shards[n] for n in shards if owners[n] == rank] for rank in range(self.ranks)]
        wanted = [[self._length(rank, name) for name in owned] for rank in range(self.ranks)]
        parts = zip(*self._exchange(sent, wanted, shards), strict=True)
        return {n: torch.cat(p).view(self.shapes[n]) for n, p in zip(owned, parts, strict=True)}

    def scatter(self, wholes: Mapping[str, Tensor], shards: Shards) -> None:
        """Undo `gather`: write the tensors that it returned, or others like them, into `shards`."""
        owners = self._owners_of(shards)
        by_owner = [[name for name in shards if owners[name] == rank] for rank in range(self.ranks)]
        flat = {name: wholes[name].reshape(-1) for name in by_owner[self.rank]}
        sent = [[flat[name][spans.get(name, _NOTHING)] for name in flat] for spans in self.spans]
        wanted = [[len(shards[name]) for name in names] for names in by_owner]
        for names, parts in zip(by_owner, self._exchange(sent, wanted, shards), strict=True):
            if names:
                torch._foreach_copy_([shards[name] for name in names], parts)

    def transform(self, function: Callable[[Shards], Shards], shards: Shards) -> None:
        """Apply a function of whole tensors in place. Even in stage 0, one rank computes each."""
        if (replicas := self._replicas) is None:
            self.scatter(function(self.gather(shards)), shards)
            return
        owners = replicas._owners_of(shards)
        owned = (name for name, rank in owners.items() if rank == replicas.rank)
        replicas.scatter(function({n: shards[n].view(self.shapes[n]) for n in owned}), shards)

    def _exchange(
        self, sent: list[list[Tensor]], wanted: list[list[int]], like: Shards
    ) -> list[list[Tensor]]:
        """Send `sent[r]` to rank r, and return its tensors, whose lengths are `wanted[r]`."""
        if self.ranks == 1 or not like:
            return sent
        empty = next(iter(like.values())).new_empty(0)
        outgoing = torch.cat([empty, *(part for parts in sent for part in parts)]).to(empty.dtype)
        sizes = list(map(sum, wanted))
        incoming = empty.new_empty(sum(sizes))
        lengths = [sum(map(len, parts)) for parts in sent]
        dist.all_to_all_single(incoming, outgoing, sizes, lengths, self._group(empty))
        pairs = zip(incoming.split(sizes), wanted, strict=True)
        return [list(chunk.split(splits)) if splits else [] for chunk, splits in pairs]

    def _owners_of(self, shards: Shards) -> dict[str, int]:
        """Deal the tensors to the ranks in turn, largest first."""
        if (names := tuple(shards)) not in self._owners:
            by_size = sorted(names, key=lambda name: -math.prod(self.shapes[name]))
            self._owners[names] = {name: i % self.ranks for i, name in enumerate(by_size)}
        return self._owners[names]

    def _length(self, rank: int, name: str) -> int:
        span = self.spans[rank].get(name, _NOTHING)
        return span.stop - span.start

    def _group(self, tensor: Tensor) -> Any:
        return self._host_group if tensor.is_cpu else None  # NCCL can't reach offloaded state.
