"""The fp32 training state, by kind and parameter name, however DeepSpeed has sharded it.

The kinds are `weights`, `ema` and the optimiser's own, such as `exp_avg`.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.config import OptimConfig
from vitscale.engine import internals
from vitscale.engine.internals import Fragment
from vitscale.engine.optimizers import initial_state
from vitscale.engine.world import World


class TrainingState:
    def __init__(
        self, engine: Any, shapes: dict[str, tuple[int, ...]], optim: OptimConfig, world: World
    ) -> None:
        self.shapes = shapes
        self._engine = engine
        self._world = world
        self._ema_decay = optim.ema
        self._masters = internals.masters(engine)
        self._optimizer_state = engine.basic_optimizer.state
        for master in self._masters:
            self._optimizer_state[master] = initial_state(master, optim)
        self._ema = {m: m.detach().clone() for m in self._masters} if optim.ema else {}
        self._fragments = {fragment.name: fragment for fragment in internals.fragments(engine)}
        self._sharded = engine.zero_optimization_stage() > 0
        self._sole_owners = self._find_sole_owners() if self._sharded else {}

    @property
    def kinds(self) -> list[str]:
        of_optimizer = [kind for kind in self._optimizer_state[self._masters[0]] if kind != "step"]
        return ["weights", *of_optimizer, *(["ema"] if self._ema else [])]

    @property
    def optimizer_steps(self) -> int:
        return int(self._optimizer_state[self._masters[0]].get("step", 0))

    @torch.no_grad()
    def update_ema(self) -> None:
        if self._ema_decay:
            torch._foreach_lerp_(list(self._ema.values()), self._masters, 1 - self._ema_decay)

    @contextmanager
    def using_ema(self) -> Iterator[None]:
        """The model computes with the averaged weights. All ranks enter together."""
        self._swap_ema()
        yield
        self._swap_ema()

    def share_out(self) -> dict[str, int]:
        """A rank for each parameter: the one that holds all of it, or else the least loaded."""
        loads, ranks = [0] * self._world.ranks, {}
        for name in sorted(self.shapes, key=lambda name: name not in self._sole_owners):
            ranks[name] = self._sole_owners.get(name, loads.index(min(loads)))
            loads[ranks[name]] += math.prod(self.shapes[name])
        return ranks

    def collect(self, kind: str, ranks: dict[str, int]) -> dict[str, Tensor]:
        """Copy each whole tensor to the host memory of its rank. All ranks call it together."""
        collected = {}
        for name, rank in ranks.items():
            if not self._sharded or self._sole_owners.get(name) == rank:
                if rank == self._world.rank:
                    collected[name] = self._view(self._fragments[name], kind).to("cpu", copy=True)
                continue
            whole = torch.zeros(math.prod(self.shapes[name]), device=self._world.device)
            if part := self._fragments.get(name):
                whole[part.start : part.start + part.length] = self._view(part, kind)
            dist.reduce(whole.view(torch.int32), dst=rank)  # as integers, so that -0.0 survives
            if rank == self._world.rank:
                collected[name] = whole.cpu()
        return {name: tensor.view(self.shapes[name]) for name, tensor in collected.items()}

    @torch.no_grad()
    def restore(
        self, read: Callable[[str, str], Tensor], stored: Iterable[str], optimizer_steps: int
    ) -> None:
        """Take this rank's fragments from `read(kind, name)`. All ranks call it together.

        A kind that is not `stored` starts afresh: the optimiser's at 0, an EMA at the weights.
        """
        sources = {"ema": "weights"} | {kind: kind for kind in stored}
        for name, part in self._fragments.items():
            for kind in filter(sources.__contains__, self.kinds):
                whole = read(sources[kind], name).view(-1)
                self._view(part, kind).copy_(whole[part.start : part.start + part.length])
        for state in self._optimizer_state.values():
            if "step" in state:
                state["step"].fill_(optimizer_steps)
        internals.refresh_compute_weights(self._engine)

    def _view(self, part: Fragment, kind: str) -> Tensor:
        if kind == "weights":
            return part.within(part.master)
        if kind == "ema":
            return part.within(self._ema[part.master])
        return part.within(self._optimizer_state[part.master][kind])

    @torch.no_grad()
    def _swap_ema(self) -> None:
        for master, average in self._ema.items():
            self._ema[master] = master.detach().clone()
            master.copy_(average)
        internals.refresh_compute_weights(self._engine)

    def _find_sole_owners(self) -> dict[str, int]:
        owners = torch.full((len(self.shapes),), -1)
        for number, (name, shape) in enumerate(self.shapes.items()):
            if name in self._fragments and self._fragments[name].length == math.prod(shape):
                owners[number] = self._world.rank
        dist.all_reduce(owners, dist.ReduceOp.MAX, group=self._world.host_group)
        pairs = zip(self.shapes, owners.tolist(), strict=True)
        return {name: rank for name, rank in pairs if rank >= 0}
