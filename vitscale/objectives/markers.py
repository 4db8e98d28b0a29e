"""Marking an objective's modules that no gradient trains: frozen ones, and moving averages."""

import copy
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from torch import nn

from vitscale.errors import UserError

Module = TypeVar("Module", bound=nn.Module)
_MARK = "vitscale_mark"  # A module's mark is a plain attribute, so its parameters keep their names.


class Frozen(NamedTuple):
    saved: bool


class Average(NamedTuple):
    source: nn.Module
    momentum: Callable[[int], float]


def frozen(module: Module, saved: bool = True) -> Module:
    """Mark a module that never changes, such as a pre-trained teacher, and return it.

    It stays in evaluation mode, and ZeRO stage 3 shards it. If `__init__` always loads its weights,
    `saved=False` leaves them out of checkpoints.
    """
    setattr(module, _MARK, Frozen(saved))
    return module.requires_grad_(False)


def ema(module: Module, momentum: float | Callable[[int], float] = 0.996) -> Module:
    """Return a copy of a trained module, which follows it as an exponential moving average.

    `momentum` is how much of itself the copy keeps in an update. It may be a function of the
    update's number, counted from 1.
    """
    if len(module.state_dict()) > len(list(module.parameters())):
        raise UserError(
            "vitscale.ema was given a module with buffers, as BatchNorm is, and only parameters "
            "are averaged."
        )
    average = copy.deepcopy(module).requires_grad_(False)
    schedule = momentum if callable(momentum) else lambda step: momentum
    setattr(average, _MARK, Average(module, schedule))
    return average


def frozen_modules(root: nn.Module) -> dict[nn.Module, Frozen]:
    return {module: mark for module, mark in _marks(root) if isinstance(mark, Frozen)}


def averaged_modules(root: nn.Module) -> dict[nn.Module, Average]:
    return {module: mark for module, mark in _marks(root) if isinstance(mark, Average)}


def _marks(root: nn.Module) -> list[tuple[nn.Module, object]]:
    return [(module, vars(module)[_MARK]) for module in root.modules() if _MARK in vars(module)]
