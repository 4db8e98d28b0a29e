"""What the engine knows of an optimiser, and what an optimiser is told."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from vitscale.config import Config, OptimConfig
from vitscale.config.plugins import Plugin, find
from vitscale.optim.sharding import Sharding


class ParamOptions(NamedTuple):
    lr_scale: float
    weight_decay: float


@dataclass(eq=False)
class TensorShard:
    """This rank's part of one parameter: a run of its flattened elements, which may be empty."""

    name: str  # the objective's, so timm's after `model.`
    shape: tuple[int, ...]  # of the whole
    span: slice  # in the flattened whole
    lr_scale: float
    weight_decay: float
    weight: Tensor  # (elements,) fp32
    state: dict[str, Tensor]  # like `weight` for each kind, and the optimiser's `buffers`
    master: Tensor  # the engine's tensor that `weight` is a view of
    offset: int

    @property
    def grad(self) -> Tensor:
        """Like `weight`: of the global batch's mean loss, and clipped. It may be written over."""
        assert self.master.grad is not None
        return self.master.grad.view(-1)[self.offset : self.offset + len(self.weight)]


@dataclass
class Update:
    """One update of some tensors. All ranks get the same names, in the same order."""

    tensors: list[TensorShard]
    sharding: Sharding
    count: Tensor  # of the updates so far, with this one. It stays on the device.
    lr: float = 0.0
    # For a fused optimiser, as torch's fused kernels take them.
    grad_scale: Tensor | None = None  # the gradients are still to be divided by it
    found_inf: Tensor | None = None  # if 1, nothing may change

    @cached_property
    def groups(self) -> dict[ParamOptions, list[TensorShard]]:
        """Those that have elements here. One foreach or fused call can update a group."""
        groups = defaultdict(list)
        for tensor in self.tensors:
            if len(tensor.weight):
                groups[ParamOptions(tensor.lr_scale, tensor.weight_decay)].append(tensor)
        return dict(groups)


class Optimizer(Plugin):
    """Define `step`, and name its `state`. What it keeps elsewhere is not saved."""

    seam = "optim.name"
    fused = False  # it honours `grad_scale` and `found_inf`, which spares copies of the state
    steps_by_norm = False  # a step is in proportion to its tensor, so no head may start at zero
    # For the planner: fp32 numbers that a step holds, and bytes that it moves, for each element.
    temporaries, bytes_moved = 1, 100

    def __init__(self, config: OptimConfig) -> None:
        self.config = config
        self.settings = self.settings_in(config)

    @property
    def state(self) -> Sequence[str]:
        """The kinds with a number for each element. They start at 0, and are sharded."""
        return ()

    def buffers(self, name: str, shape: tuple[int, ...]) -> dict[str, Tensor]:
        """A parameter's state of any other shape. Every rank has it, and must keep it the same."""
        return {}

    def flops(self, name: str, shape: tuple[int, ...]) -> float:
        """For the planner: of the matmuls in one update of this parameter, which one rank makes."""
        return 0

    def check(self, config: Config) -> None:
        """Raise a UserError if the run doesn't suit it."""

    def step(self, update: Update) -> None:
        """Change each tensor's `weight` and `state` in place."""
        raise NotImplementedError


def create_optimizer(config: OptimConfig) -> Optimizer:
    return find("optim.name", config.name)(config)


def norms(flat: list[Tensor]) -> Tensor:
    """Each one's L2 norm, in fp64."""
    if flat[0].is_cuda:
        return torch.stack(torch._foreach_norm(flat)).double()
    # The host's `norm` is off by 1e-3 on a large tensor. Its `sum` adds in a tree.
    return torch.stack([tensor.square().sum().sqrt() for tensor in flat]).double()
