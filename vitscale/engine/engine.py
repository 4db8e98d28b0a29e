"""A DeepSpeed engine that behaves alike in every stage and precision."""

import copy
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from vitscale.config import OptimConfig
from vitscale.config.layout import Layout
from vitscale.engine import internals
from vitscale.engine.exchange import DTYPES, Exchange
from vitscale.engine.flat import flatten
from vitscale.engine.fp8 import use_fp8
from vitscale.engine.graphs import BlockGraphs
from vitscale.engine.optimizers import OPTIMIZERS, treatments
from vitscale.engine.state import TrainingState, share_of_frozen
from vitscale.engine.world import World
from vitscale.launcher import cpus_per_rank
from vitscale.model.network import Unit


class Engine:
    """It takes `module` over: from then on, only `state` knows the parameters by name."""

    def __init__(self, module: nn.Module, optim: OptimConfig, layout: Layout, world: World) -> None:
        self.module = module
        self.layout = layout
        self.world = world
        self._micro_steps = 0
        shapes = {name: tuple(p.shape) for name, p in module.named_parameters()}
        # DeepSpeed makes its masters from the weights that it is given, rounded or not.
        is_rounded = layout.precision == "bf16" or layout.has_bf16_linears
        exact = module.state_dict() if is_rounded else None
        frozen, by_name = share_of_frozen(module, world), treatments(module, optim)
        _prepare_units(module, layout, world)
        self.flats = flatten(module, layout)

        # A group is sharded as a whole. With one for each flat, every rank has a shard of each.
        parameters: list[Tensor] = [flat.parameter for flat in self.flats]
        groups = [[parameter] for parameter in parameters] if layout.scatters else [parameters]
        self.optimizer = OPTIMIZERS[optim.name](groups, by_name, optim)
        internals.disable_shared_memory_op()
        internals.use_default_group()
        internals.vouch_for(self.optimizer)
        self._engine, *_ = deepspeed.initialize(
            model=module, optimizer=self.optimizer, config=copy.deepcopy(layout.deepspeed)
        )

        masters = internals.masters(self._engine)
        trained = list(internals.fragments(self._engine, self.flats))
        self.optimizer.bind(masters, trained, world if layout.stage else None)
        self.exchange = Exchange(self.flats, masters, layout, world) if layout.scatters else None
        if self.exchange:
            internals.route_through(self.exchange, self._engine, self.optimizer.update)
        else:
            internals.reduce_in(self._engine, DTYPES[layout.wire_type])
        self.state = TrainingState(self._engine, shapes, trained, frozen, optim.ema, world)
        if exact:
            self.state.restore(lambda _, name: exact[name], lambda _: ["weights"], 0)
        if world.device.type == "cuda" and masters[0].is_cpu:
            torch.set_num_threads(cpus_per_rank())  # torchrun leaves an offloaded step only one
        self.graphs = BlockGraphs(module, self.flats, world) if layout.cuda_graphs else None

    def __call__(self, *inputs: Any) -> Any:
        """The module's forward pass. In stage 3 all ranks must make it together."""
        if self.graphs and self.module.training:
            if not self.graphs.calls:
                device, enabled = self.world.device.type, self.layout.precision == "bf16 autocast"
                self.graphs.capture(
                    inputs, partial(torch.autocast, device, torch.bfloat16, enabled)
                )
            self.graphs.rewind()
        return self._engine(*inputs)

    def train(self, mode: bool = True) -> None:
        self._engine.train(mode)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of a micro-batch's mean loss."""
        self._engine.backward(loss)
        self._micro_steps += 1
        if self._micro_steps % self.layout.accumulation:
            self._engine.step()  # between updates it only counts

    def update(self, lr: float) -> Tensor:
        """Clip and step. Returns the norm before clipping; if not finite, no step was made."""
        self.optimizer.lr, norm = lr, None
        if self.exchange:
            self.exchange.finish_reducing()
            norm = self.optimizer.clip(summed_over=self.world.ranks)
        elif self._engine.optimizer is self.optimizer:
            # In stage 0 with fp32 weights, DeepSpeed reports no norm and applies a NaN.
            norm = self.optimizer.clip(summed_over=1)
        self._engine.step()
        self.state.update_ema()
        return self._deepspeeds_norm() if norm is None else norm

    def close(self) -> None:
        if self.exchange:
            self.exchange.finish_gathering()
        self._engine.destroy()

    def _deepspeeds_norm(self) -> Tensor:
        norm = self._engine.get_global_grad_norm() if self._engine.was_step_applied() else torch.inf
        return torch.as_tensor(norm, dtype=torch.float32).reshape(()).to(self.world.device)


def _prepare_units(module: nn.Module, layout: Layout, world: World) -> None:
    if layout.fp8:
        use_fp8(module, world.device)
    for unit in (inner for inner in module.modules() if isinstance(inner, Unit)):
        unit.static_shapes = layout.static_shapes
        if layout.stage == 3:
            _gather_whole(unit)


def _gather_whole(unit: Unit) -> None:
    """In stage 3. Hooks inside a block would break its compiled graph."""
    set_z3_leaf_module(unit, True)
    # DeepSpeed frees the weights once the input has its gradient: at once, if it needs none.
    if any(parameter.requires_grad for parameter in unit.parameters()):
        unit.register_forward_pre_hook(_ask_for_input_gradient)


def _ask_for_input_gradient(block: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
    (tokens,) = inputs
    is_lacking = torch.is_grad_enabled() and not tokens.requires_grad
    return (tokens.detach().requires_grad_(),) if is_lacking else None
