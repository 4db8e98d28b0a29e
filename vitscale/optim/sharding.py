"""Sums and whole tensors from their shards. All ranks call each method together."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Shards = Mapping[str, Tensor]  # by parameter name, each like this rank's `weight` of it
_NOTHING = slice(0, 0)


class Sharding:
    """In ZeRO stage 0 every rank has all of each tensor, so `ranks` is 1 and nothing is sent."""

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        spans: Sequence[Mapping[str, slice]],
        rank: int,
        host_group: Any,
        replicas: "Sharding | None" = None,  # in stage 0: all ranks, each of which spans it all
    ) -> None:
        """`spans` are each rank's, by name. They ascend with the rank, and don't overlap."""
        self._replicas = replicas
        self.shapes = shapes
        self.spans = spans
        self.rank, self.ranks = rank, len(spans)
        self._host_group = host_group
        self._owners: dict[tuple[str, ...], dict[str, int]] = {}

    def sum(self, values: Tensor) -> Tensor:
        """Over the ranks, in place: from each shard's sums, those of whole tensors."""
        if self.ranks > 1:
            dist.all_reduce(values, group=self._group(values))
        return values

    def gather(self, shards: Shards) -> dict[str, Tensor]:
        """Each whole tensor, in its own shape, on one rank only. The ranks get like amounts."""
        owners = self._owners_of(shards)
        own = [name for name in shards if owners[name] == self.rank]
        sent = [[shards[n] for n in shards if owners[n] == rank] for rank in range(self.ranks)]
        wanted = [[self._length(rank, name) for name in own] for rank in range(self.ranks)]
        parts = zip(*self._exchange(sent, wanted, shards), strict=True)
        return {n: torch.cat(p).view(self.shapes[n]) for n, p in zip(own, parts, strict=True)}

    def scatter(self, wholes: Mapping[str, Tensor], shards: Shards) -> None:
        """The way back: write what `gather(shards)` gave, or tensors like them, into `shards`."""
        owners = self._owners_of(shards)
        by_owner = [[name for name in shards if owners[name] == rank] for rank in range(self.ranks)]
        flat = {name: wholes[name].reshape(-1) for name in by_owner[self.rank]}
        sent = [[flat[name][spans.get(name, _NOTHING)] for name in flat] for spans in self.spans]
        wanted = [[len(shards[name]) for name in names] for names in by_owner]
        for names, parts in zip(by_owner, self._exchange(sent, wanted, shards), strict=True):
            if names:
                torch._foreach_copy_([shards[name] for name in names], parts)

    def transform(self, function: Callable[[Shards], Shards], shards: Shards) -> None:
        """In place, by a function of whole tensors. In stage 0 too, each goes to one rank only."""
        if (replicas := self._replicas) is None:
            self.scatter(function(self.gather(shards)), shards)
            return
        own = (name for name, rank in replicas._owners_of(shards).items() if rank == replicas.rank)
        replicas.scatter(function({n: shards[n].view(self.shapes[n]) for n in own}), shards)

    def _exchange(
        self, sent: list[list[Tensor]], wanted: list[list[int]], like: Shards
    ) -> list[list[Tensor]]:
        """Tensors for each rank, and the lengths of those from each."""
        if self.ranks == 1 or not like:
            return sent
        empty = next(iter(like.values())).new_empty(0)
        outgoing = torch.cat([empty, *(part for parts in sent for part in parts)]).to(empty.dtype)
        incoming = empty.new_empty(sum(sizes := list(map(sum, wanted))))
        lengths = [sum(map(len, parts)) for parts in sent]
        dist.all_to_all_single(incoming, outgoing, sizes, lengths, self._group(empty))
        pairs = zip(incoming.split(sizes), wanted, strict=True)
        return [list(chunk.split(each)) if each else [] for chunk, each in pairs]

    def _owners_of(self, shards: Shards) -> dict[str, int]:
        if (names := tuple(shards)) not in self._owners:
            by_size = sorted(names, key=lambda name: -math.prod(self.shapes[name]))
            self._owners[names] = {name: i % self.ranks for i, name in enumerate(by_size)}
        return self._owners[names]

    def _length(self, rank: int, name: str) -> int:
        span = self.spans[rank].get(name, _NOTHING)
        return span.stop - span.start

    def _group(self, tensor: Tensor) -> Any:
        return self._host_group if tensor.is_cpu else None  # NCCL can't reach offloaded state
