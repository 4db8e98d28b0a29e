"""What changes in an objective without a gradient: its state, and its averaged modules.

Their parameters are held as buffers, so that DeepSpeed neither rounds nor shards them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vitscale.config.layout import Layout
from vitscale.engine.flat import Flat
from vitscale.engine.internals import Fragment
from vitscale.engine.stepping import undone_if
from vitscale.errors import UserError
from vitscale.objectives import Objective
from vitscale.objectives.markers import averaged_modules, frozen_modules
from vitscale.optim.sharding import Sharding

_PERSISTENCE_THRESHOLD = 1e5  # DeepSpeed's default


def unchanging_parameters(objective: Objective) -> dict[str, nn.Parameter]:
    """Return the saved parameters that nothing changes: no gradient, average or `after_step`."""
    changing = {*ObjectiveState(objective).parameters, *Averages(objective).follows}
    named = objective.saved_parameters().items()
    return {name: p for name, p in named if not (p.requires_grad or name in changing)}


def hold_as_buffers(objective: Objective, names: list[str]) -> None:
    for name in names:
        layer, attribute = _owner(objective, name)
        layer._buffers[attribute] = layer._parameters.pop(attribute).detach()


def hold_small_frozen(objective: Objective, flats: list[Flat], layout: Layout) -> None:
    """Hold small frozen parameters as buffers, or stage 3 gathers them again after every step."""
    most = float(layout.zero.get("stage3_param_persistence_threshold", _PERSISTENCE_THRESHOLD))
    of_flats = {flat.parameter for flat in flats}
    named = ((name, p) for name, p in objective.named_parameters() if p not in of_flats)
    small = {name: p for name, p in named if not p.requires_grad and p.numel() <= most}
    if layout.precision == "bf16":
        for parameter in small.values():
            parameter.data = parameter.data.bfloat16()
    hold_as_buffers(objective, list(small))


class ObjectiveState:
    def __init__(self, objective: Objective) -> None:
        """List the objective's state. Do this before the engine takes the objective over."""
        self._objective = objective
        elsewhere = [objective.model, *frozen_modules(objective), *averaged_modules(objective)]
        constant = {parameter for module in elsewhere for parameter in module.parameters()}
        self.parameters = [
            name
            for name, parameter in objective.named_parameters()
            if not parameter.requires_grad and parameter not in constant
        ]
        self.buffers = saved_buffers(objective)
        self.has_hook = objective.overrides("after_step")
        self._sums: dict[str, Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        return getattr(*_owner(self._objective, name))

    def add(self, sums: Mapping[str, Tensor], device: torch.device) -> None:
        for name, value in sums.items():
            self._sums[name] = self._sums.get(name, 0) + value.detach().to(device, torch.float32)

    @torch.no_grad()
    def after_step(self, step: int, skipped: Tensor, flats: list[Flat]) -> None:
        sums, self._sums = self._sums, {}
        for value in sums.values():
            dist.all_reduce(value)
        held = {name: self.tensor(name) for name in (*self.parameters, *self.buffers)}
        with undone_if(skipped, list(held.values())):
            with self._as_written(flats):
                self._objective.after_step(step, sums)
            for name, tensor in held.items():  # Copy back what was assigned, not changed in place.
                if (assigned := self.tensor(name)) is not tensor:
                    layer, attribute = _owner(self._objective, name)
                    layer._buffers[attribute] = tensor.copy_(assigned)

    @contextmanager
    def _as_written(self, flats: list[Flat]) -> Iterator[None]:
        """Make the state's parameters parameters again, and put the trained ones out of reach."""
        slots = [_owner(self._objective, name) for name in self.parameters]
        trained = {member.layer for flat in flats for member in flat.members}
        sharded = [m for m in self._objective.modules() if not trained.isdisjoint(m.modules())]
        for layer, attribute in slots:
            layer._parameters[attribute] = layer._buffers.pop(attribute)
        for module in sharded:
            vars(module).update(named_parameters=_refuse, state_dict=_refuse)
        for flat in flats:
            flat.unbind(_Unreadable())
        yield
        for flat in flats:
            flat.unbind()
        for module in sharded:
            del module.named_parameters, module.state_dict
        for layer, attribute in slots:
            layer._buffers[attribute] = layer._parameters.pop(attribute)


def saved_buffers(module: nn.Module) -> list[str]:
    """Return the names of the buffers that are in the module's state dict."""
    kept = module.state_dict().keys()
    return [name for name, _ in module.named_buffers() if name in kept]


def _refuse(*_: object, **__: object) -> None:
    raise UserError(
        "after_step can't read trained weights, which ZeRO shards. For a module that follows "
        "another, such as a teacher, use vitscale.ema."
    )


class _Unreadable:
    """Stands in for a trained weight, and raises when it is used."""

    __getattr__ = __add__ = __mul__ = __rmul__ = __sub__ = __getitem__ = _refuse
    __torch_function__ = staticmethod(_refuse)


class Averages:
    """Moving averages, in fp32 and sharded like the weights they follow. All ranks get a copy."""

    def __init__(self, objective: Objective) -> None:
        """Pair averages with their sources. Do this before the engine takes the objective over."""
        self._objective = objective
        names = {parameter: name for name, parameter in objective.named_parameters()}
        self.follows: dict[str, str] = {}
        self._by_momentum = defaultdict[Callable[[int], float], list[int]](list)
        for average, (source, momentum) in averaged_modules(objective).items():
            for parameter, followed in zip(average.parameters(), source.parameters(), strict=True):
                if followed.requires_grad:
                    self._by_momentum[momentum].append(len(self.follows))
                    self.follows[names[parameter]] = names[followed]
        self._first = {name: objective.get_parameter(name).detach() for name in self.follows}
        self.fragments: list[Fragment] = []
        self._followed: list[Tensor] = []
        self._copies: list[tuple[list[Tensor], list[list[Tensor]]]] = []  # for each type

    def bind(self, trained: list[Fragment], flats: list[Flat], sharding: Sharding) -> None:
        by_name = {part.name: part for part in trained}
        dtypes = {member.name: flat.parameter.dtype for flat in flats for member in flat.members}
        by_type: dict[torch.dtype, tuple[list[Tensor], list[list[Tensor]]]] = {}
        for name, source in self.follows.items():
            part, (layer, attribute) = by_name[source], _owner(self._objective, name)
            shard = self._first.pop(name).reshape(-1)[part.span].to(part.master, copy=True)
            self.fragments.append(replace(part, name=name, master=shard, offset=0))
            self._followed.append(part.within(part.master))
            whole = layer._buffers[attribute] = layer._buffers[attribute].to(dtypes[source])
            shards, targets = by_type.setdefault(whole.dtype, ([], [[] for _ in sharding.spans]))
            shards.append(shard)
            for rank_targets, spans in zip(targets, sharding.spans, strict=True):
                if source in spans:
                    rank_targets.append(whole.view(-1)[spans[source]])
        self._copies = list(by_type.values())

    @torch.no_grad()
    def update(self, step: int, skipped: Tensor) -> None:
        shards = [part.master for part in self.fragments]
        moves = torch._foreach_sub(self._followed, shards)
        for momentum, places in self._by_momentum.items():
            weight = ((1 - momentum(step)) * ~skipped).to(shards[0].device)
            torch._foreach_mul_([moves[place] for place in places], weight)
        torch._foreach_add_(shards, moves)
        for local_shards, targets in self._copies:
            _gather_into(targets, local_shards)


def _gather_into(targets: list[list[Tensor]], local_shards: list[Tensor]) -> None:
    """Gather every rank's shards into that rank's entry of `targets`."""
    like = next(target for rank_targets in targets for target in rank_targets)
    lengths = [list(map(len, rank_targets)) for rank_targets in targets]
    longest, joined = max(map(sum, lengths)), torch.cat(local_shards)
    gathered = sent = like.new_empty(longest)
    sent[: len(joined)] = joined
    if len(targets) > 1:
        gathered = like.new_empty(len(targets) * longest)
        dist.all_gather_into_tensor(gathered, sent)
    for row, rank_targets, sizes in zip(gathered.view(-1, longest), targets, lengths, strict=True):
        if rank_targets:
            torch._foreach_copy_(rank_targets, row[: sum(sizes)].split(sizes))


def _owner(root: nn.Module, name: str) -> tuple[Any, str]:
    path, _, attribute = name.rpartition(".")
    return root.get_submodule(path), attribute
