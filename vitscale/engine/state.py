"""The fp32 training state, by kind and parameter name, however DeepSpeed has sharded it.

The kinds are `weights`, `ema` and the optimiser's own, such as `exp_avg`. A frozen parameter has
only the first two, which are the same, and in a LoRA run none. Buffers are apart: whole on every
rank, and of any type.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vitscale.engine import internals
from vitscale.engine.internals import Fragment
from vitscale.engine.untrained import ObjectiveState
from vitscale.engine.world import World


def shard_of_frozen(frozen: dict[str, nn.Parameter], world: World) -> list[Fragment]:
    """Return this rank's share of the frozen parameters, of which DeepSpeed keeps no master."""
    share = sorted(frozen.items(), key=lambda named: named[1].numel())[world.rank :: world.ranks]
    return [Fragment(name, 0, p.numel(), p.detach().clone(), 0) for name, p in share]


def _sum_of_bits(values: Tensor) -> Tensor:
    """Return a checksum. It wraps round, so it is exact in any order. All NaNs count alike."""
    bits = torch.int16 if values.dtype == torch.bfloat16 else torch.int32
    return values.nan_to_num().view(bits).sum(dtype=torch.int32)


class TrainingState:
    def __init__(
        self,
        engine: Any,
        shapes: dict[str, tuple[int, ...]],
        trained: list[Fragment],
        frozen: list[Fragment],
        averaged: list[Fragment],
        objective_state: ObjectiveState,
        refresh: Callable[[], None],  # It gives the model the masters' values.
        world: World,
    ) -> None:
        self.shapes = shapes
        names_trained = {part.name for part in trained}
        self.frozen = [name for name in shapes if name not in names_trained]
        self._with_masters = names_trained | {part.name for part in averaged}
        self._engine = engine
        self._refresh = refresh
        self._world = world
        self._objective_state = objective_state
        self._optim = engine.basic_optimizer.optimizer.config
        self._masters = internals.masters(engine)
        self._optimizer_state = engine.basic_optimizer.state
        self._ema = {m: m.detach().clone() for m in self._masters} if self._optim.ema else {}
        self._trained = [part for part in trained if part.length]
        master_fragments = self._trained + [part for part in averaged if part.length]
        state_fragments = [
            Fragment(name, 0, math.prod(shapes[name]), objective_state.tensor(name), 0)
            for name in objective_state.parameters[world.rank :: world.ranks]
        ]
        self._fragments = {part.name: part for part in master_fragments + frozen + state_fragments}
        sharded = master_fragments if engine.zero_optimization_stage() else []
        self._holders = self._find_holders(frozen + state_fragments + sharded)

    @property
    def buffers(self) -> dict[str, Tensor]:
        """Return the buffers of the objective and of the optimiser."""
        state = self._objective_state
        return {
            name: state.tensor(name) for name in state.buffers
        } | self._engine.basic_optimizer.buffers

    def unequal_among_ranks(self) -> list[str]:
        """Name the state that should be equal on all ranks but is not. All ranks call it."""
        state = self._objective_state
        held = self.buffers | {name: state.tensor(name) for name in state.parameters}
        if not held:
            return []
        sums = self._world.on_all(lambda: [t.double().abs().sum().item() for t in held.values()])
        is_equal = torch.tensor(sums).isclose(torch.tensor(sums[0]), equal_nan=True).all(dim=0)
        return [name for name, equal in zip(held, is_equal, strict=True) if not equal]

    @torch.no_grad()
    def unlike_masters(self, weights: Iterable[tuple[str, Tensor]]) -> list[str]:
        """Name the whole `weights` that differ from their rounded masters. All ranks call it.

        Each rank sums the bits of its own fragments, so no weight need be sent for it.
        """
        names, whole_sums, fragment_sums = [], [], []
        for name, weight in weights:
            part = self._fragments.get(name)
            shard = part.within(part.master).to(weight.dtype) if part else weight.flatten()[:0]
            names.append(name)
            whole_sums.append(_sum_of_bits(weight))
            fragment_sums.append(_sum_of_bits(shard).to(weight.device))
        found, expected = (torch.stack(sums).cpu().long() for sums in (whole_sums, fragment_sums))
        if self._engine.zero_optimization_stage():
            dist.all_reduce(expected, group=self._world.host_group)
        return list(compress(names, ((found - expected) % 2**32).tolist()))

    def has_own_replica(self) -> bool:
        """Return whether this rank's masters differ from rank 0's in stage 0. All ranks call it."""
        if self._engine.zero_optimization_stage():
            return False
        sizes = torch.stack([master.detach().abs().sum() for master in self._masters]).cpu()
        return not sizes.allclose(self._world.on_first(lambda: sizes), equal_nan=True)

    @property
    def kinds(self) -> list[str]:
        moments = [kind for kind in self._optimizer_state[self._masters[0]] if kind != "step"]
        return ["weights", *moments, "ema"] if self._ema else ["weights", *moments]

    @property
    def optimizer_steps(self) -> int:
        return int(self._optimizer_state[self._masters[0]]["step"])

    @torch.no_grad()
    def update_ema(self, step: int) -> None:
        if decay := self._optim.ema:
            decay = min(decay, (1 + step) / (10 + step)) if self._optim.ema_warmup else decay
            torch._foreach_lerp_(list(self._ema.values()), self._masters, 1 - decay)

    @contextmanager
    def using_ema(self) -> Iterator[None]:
        """Have the model compute with the averaged weights. All ranks enter together."""
        self._swap_ema()
        yield
        self._swap_ema()

    def assign_writers(self) -> dict[str, int]:
        """Choose a rank to write each parameter: one that holds all of it, or the least loaded."""
        kept = [name for name in self.shapes if name in self._with_masters or self._holders[name]]
        ranks = {name: next(iter(held)) for name, held in self._holders.items() if len(held) == 1}
        loads = [0] * self._world.ranks
        for name in sorted(kept, key=lambda name: name not in ranks):
            loads[ranks.setdefault(name, loads.index(min(loads)))] += math.prod(self.shapes[name])
        return ranks

    def collect(self, kind: str, ranks: dict[str, int]) -> dict[str, Tensor]:
        """Copy each whole tensor to the host memory of its rank. All ranks call it together.

        Fragments go from host to host, so each moves once and the GPU needs no room for them.
        """
        me, group = self._world.rank, self._world.host_group
        collected, transfers = {}, []
        for tag, (name, rank) in enumerate(ranks.items()):
            if name in self.frozen and kind not in ("weights", "ema"):
                continue
            part, holders = self._fragments.get(name), self._holders.get(name, {})
            if rank != me:
                if part and me in holders:
                    transfers.append(
                        dist.isend(self._view(part, kind).cpu().float(), rank, group, tag)
                    )
                continue
            collected[name] = torch.empty(self.shapes[name])
            whole = collected[name].view(-1)
            if part:
                whole[part.span] = self._view(part, kind)
            for holder in holders.keys() - {me}:
                transfers.append(dist.irecv(whole[holders[holder]], holder, group, tag))
        for transfer in filter(None, transfers):
            transfer.wait()
        return collected

    @torch.no_grad()
    def restore(
        self,
        read: Callable[[str, str], Tensor],
        stored: Callable[[str], Iterable[str]],
        optimizer_steps: int,
    ) -> None:
        """Take this rank's fragments from `read(kind, name)`. All ranks call it together.

        A kind that is not in `stored(name)` starts afresh: the optimiser's at 0, an EMA at the
        weights. Frozen parameters must have been set before the engine was made.
        """
        for part in self._trained:
            name = part.name
            sources = {"ema": "weights"} | {kind: kind for kind in stored(name)}
            for kind in filter(sources.__contains__, self.kinds):
                whole = read(sources[kind], name).view(-1)
                self._view(part, kind).copy_(whole[part.span])
        for state in self._optimizer_state.values():
            state["step"].fill_(optimizer_steps)
        self._refresh()

    def _view(self, part: Fragment, kind: str) -> Tensor:
        if kind == "weights" or part.name in self.frozen:
            return part.within(part.master)
        if kind == "ema":
            return part.within(self._ema[part.master])
        return part.within(self._optimizer_state[part.master][kind])

    @torch.no_grad()
    def _swap_ema(self) -> None:
        for master, average in self._ema.items():
            self._ema[master] = master.detach().clone()
            master.copy_(average)
        self._refresh()

    def _find_holders(self, unshared: list[Fragment]) -> dict[str, dict[int, slice]]:
        """Map each parameter that not all ranks have to the ranks that hold it, and their spans."""
        holders: dict[str, dict[int, slice]] = {name: {} for name in self.shapes}
        spans = self._world.on_all(lambda: {part.name: part.span for part in unshared})
        for rank, held in enumerate(spans):
            for name, span in held.items():
                holders[name][rank] = span
        return holders
