"""The interface between the engine and an optimiser."""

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
    """A parameter's factor on the learning rate, and its weight decay."""

    lr_scale: float
    weight_decay: float


@dataclass(eq=False)
class TensorShard:
    """This rank's part of one parameter: a slice of its flattened elements, which may be empty."""

    name: str  # The name in the objective, such as model.blocks.0.attn.qkv.weight.
    shape: tuple[int, ...]  # The whole parameter's shape.
    span: slice  # Where this part lies in the flattened parameter.
    lr_scale: float
    weight_decay: float
    weight: Tensor  # (elements,) fp32
    state: dict[str, Tensor]  # A tensor like `weight` for each kind of state, and any `buffers`.
    master: Tensor  # The engine's tensor that `weight` is a view of.
    offset: int  # Where `weight` starts in `master`.

    @property
    def grad(self) -> Tensor:
        """The clipped gradient of the global batch's mean loss. A step may overwrite it."""
        assert self.master.grad is not None
        return self.master.grad.view(-1)[self.offset : self.offset + len(self.weight)]


@dataclass
class Update:
    """One update of some tensors. All ranks get the same names, in the same order."""

    tensors: list[TensorShard]
    sharding: Sharding
    count: Tensor  # The number of updates so far, including this one. It stays on the device.
    lr: float = 0.0
    # Only a fused optimiser gets these two, in the form that torch's fused kernels take.
    grad_scale: Tensor | None = None  # The gradients have yet to be divided by it.
    found_inf: Tensor | None = None  # If it is 1, the step must change nothing.

    @cached_property
    def groups(self) -> dict[ParamOptions, list[TensorShard]]:
        """The non-empty shards by their options. One foreach or fused call can update a group."""
        groups = defaultdict(list)
        for tensor in self.tensors:
            if len(tensor.weight):
                groups[ParamOptions(tensor.lr_scale, tensor.weight_decay)].append(tensor)
        return dict(groups)


class Optimizer(Plugin):
    """An update rule. Define `step` and name its `state`. Nothing kept elsewhere is saved."""

    seam = "optim.name"
    fused = False  # Whether `step` honours `grad_scale` and `found_inf`, which saves state copies.
    steps_by_norm = False  # Whether a step scales with the tensor's norm, so a zero head is stuck.
    # For the planner, per element: the fp32 temporaries of a step, and the bytes that it moves.
    temporaries, bytes_moved = 1, 100

    def __init__(self, config: OptimConfig) -> None:
        self.config = config
        self.settings = self.settings_in(config)

    @property
    def state(self) -> Sequence[str]:
        """The names of the per-element state tensors, which start at 0 and are sharded."""
        return ()

    def buffers(self, name: str, shape: tuple[int, ...]) -> dict[str, Tensor]:
        """Return a parameter's state of any other shape. All ranks must keep it identical."""
        return {}

    def flops(self, name: str, shape: tuple[int, ...]) -> float:
        """Return the matmul FLOPs of one update of this parameter, which a single rank does."""
        return 0

    def check(self, config: Config) -> None:
        """Raise a UserError if this optimiser can't train the run."""

    def step(self, update: Update) -> None:
        """Change each tensor's `weight` and `state` in place."""
        raise NotImplementedError


def create_optimizer(config: OptimConfig) -> Optimizer:
    return find("optim.name", config.name)(config)


def norms(flat: list[Tensor]) -> Tensor:
    """Return the L2 norm of each tensor, in fp64."""
    if flat[0].is_cuda:
        return torch.stack(torch._foreach_norm(flat)).double()
    # On a CPU, `norm` is off by 1e-3 on a large tensor. `sum` adds pairwise, so it is accurate.
    return torch.stack([tensor.square().sum().sqrt() for tensor in flat]).double()
