"""A DeepSpeed engine that behaves alike in every stage and precision."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from vitscale.config import OptimConfig
from vitscale.config.layout import Layout
from vitscale.data.device import Batch
from vitscale.data.draws import RandomKey
from vitscale.engine import internals
from vitscale.engine.exchange import DTYPES, Exchange
from vitscale.engine.flat import flatten
from vitscale.engine.fp8 import use_fp8
from vitscale.engine.graphs import BlockGraphs
from vitscale.engine.internals import Fragment
from vitscale.engine.state import TrainingState, shard_of_frozen
from vitscale.engine.stepping import Stepper
from vitscale.engine.untrained import Averages, ObjectiveState, hold_as_buffers, hold_small_frozen
from vitscale.engine.world import World
from vitscale.errors import UserError
from vitscale.launcher import cpus_per_rank
from vitscale.model.network import Unit, count_hooks
from vitscale.objectives.base import Objective, Scores
from vitscale.optim.base import Optimizer, create_optimizer
from vitscale.optim.sharding import Sharding


class Engine:
    """It takes `module` over: from then on, only `state` knows the parameters by name."""

    def __init__(self, module: Objective, optim: OptimConfig, layout: Layout, world: World) -> None:
        self.module = module
        self.layout = layout
        self.world = world
        self._micro_steps = self._step = 0
        self._names: dict[bool, list[str]] = {}  # of the metrics and sums, in training and not
        self.previews = module.previews(layout.micro_batch_size)
        named = module.saved_parameters()
        shapes = {name: tuple(p.shape) for name, p in named.items()}
        treatments = {name: module.treatment(name, p) for name, p in named.items()}
        # DeepSpeed makes its masters from the weights that it is given, rounded or not.
        is_rounded = layout.precision == "bf16" or layout.has_bf16_linears
        exact = module.state_dict() if is_rounded else None
        self._own, self._averages = ObjectiveState(module), Averages(module)
        changing = [*self._own.parameters, *self._averages.follows]
        frozen = shard_of_frozen({n: p for n, p in named.items() if n not in changing}, world)
        del named

        hooks = {layer: count_hooks(layer) for layer in module.modules()}
        _prepare_units(module, layout, world)
        hold_as_buffers(module, changing)
        self.flats = flatten(module, layout)
        if layout.stage == 3:
            hold_small_frozen(module, layout)
        self._initialise_deepspeed(create_optimizer(optim))
        for layer in module.modules():  # so that the model's shortcuts can tell a user's from ours
            vars(layer)["engine_hooks"] = count_hooks(layer) - hooks.get(layer, 0)

        masters = internals.masters(self._engine)
        trained = list(internals.fragments(self._engine, self.flats))
        sharding = _sharding(shapes, trained, layout, world)
        self.optimizer.bind(masters, trained, treatments, sharding)
        self._averages.bind(trained, self.flats, sharding)
        self.exchange = Exchange(self.flats, masters, layout, world) if layout.scatters else None
        if self.exchange:
            internals.route_through(self.exchange, self._engine, self.optimizer.update)
        else:
            internals.reduce_in(self._engine, DTYPES[layout.wire_type])
        self.state = TrainingState(
            self._engine, shapes, trained, frozen, self._averages.fragments, self._own, world
        )
        if exact:
            self.state.restore(lambda _, name: exact[name], lambda _: ["weights"], 0)
        if world.device.type == "cuda" and masters[0].is_cpu:
            torch.set_num_threads(cpus_per_rank())  # torchrun leaves an offloaded step only one
        self.graphs = BlockGraphs(module, self.flats, world) if layout.cuda_graphs else None

    def __call__(self, *inputs: Any) -> Any:
        """The module's forward pass. In stage 3 all ranks must make it together."""
        if self.graphs and self.module.training:
            if not self.graphs.calls:
                self.graphs.capture(inputs, self._autocast)
            self.graphs.rewind()
        scores = self._engine(*inputs)
        if isinstance(scores, Scores):
            self._check_names([*scores.metrics, *(f"the sum {name}" for name in scores.sums)])
            if self._own.has_hook and self.module.training:
                self._own.add(scores.sums, self.world.device)
        return scores

    @torch.no_grad()
    def couple(self, inputs: Iterable[tuple[Batch, RandomKey]]) -> list[tuple[Batch, RandomKey]]:
        """A step's micro-batches, each with what its loss needs of the whole global batch."""

        def total(own: Tensor) -> Tensor:
            dist.all_reduce(own)
            return own

        inputs = list(inputs)
        previews = [self._engine(batch, key, True) for batch, key in inputs]
        with self._autocast():
            pairs = zip(inputs, self.module.couple(previews, total), strict=True)
        return [(replace(batch, coupled=coupled), key) for (batch, key), coupled in pairs]

    def train(self, mode: bool = True) -> None:
        self._engine.train(mode)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of a micro-batch's mean loss."""
        self._engine.backward(loss)
        self._micro_steps += 1
        if self._micro_steps % self.layout.accumulation:
            self._engine.step()  # between updates it only counts

    def before_update(self, step: int) -> None:
        """The objective's schedules, for the update that makes `step`."""
        self._step = step
        self.optimizer.rescale(self.module.treatment_schedule(step))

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
        self.state.update_ema(self._step)
        return self._deepspeeds_norm() if norm is None else norm

    def after_update(self, step: int, grad_norm: Tensor) -> None:
        """The objective's own changes, once `step` steps are done."""
        if self._averages.follows:
            self._averages.update(step, ~grad_norm.isfinite())
        if self._own.has_hook:
            self._own.after_step(step, ~grad_norm.isfinite(), self.flats)

    def close(self) -> None:
        if self.exchange:
            self.exchange.finish_gathering()
        self._engine.destroy()

    def _autocast(self) -> torch.autocast:
        enabled = self.layout.precision == "bf16 autocast"
        return torch.autocast(self.world.device.type, torch.bfloat16, enabled)

    def _check_names(self, names: list[str]) -> None:
        """Each is reduced over the ranks, which would hang or pair up the wrong ones."""
        if (mode := self.module.training) not in self._names:
            self._names[mode] = self.world.on_first(lambda: names)
        if names != self._names[mode]:
            raise UserError(
                "The objective must give the same metrics and sums in every call and on all ranks, "
                f"but gave {self._names[mode]} and then {names}."
            )

    def _initialise_deepspeed(self, optimizer: Optimizer) -> None:
        # A group is sharded as a whole. With one for each flat, every rank has a shard of each.
        parameters: list[Tensor] = [flat.parameter for flat in self.flats]
        groups = [[each] for each in parameters] if self.layout.scatters else [parameters]
        self.optimizer = Stepper(groups, optimizer)
        internals.disable_shared_memory_op()
        internals.use_default_group()
        internals.vouch_for(self.optimizer)
        self._engine, *_ = deepspeed.initialize(
            model=self.module, optimizer=self.optimizer, config=copy.deepcopy(self.layout.deepspeed)
        )

    def _deepspeeds_norm(self) -> Tensor:
        norm = self._engine.get_global_grad_norm() if self._engine.was_step_applied() else torch.inf
        return torch.as_tensor(norm, dtype=torch.float32).reshape(()).to(self.world.device)


def _sharding(
    shapes: dict[str, tuple[int, ...]], trained: list[Fragment], layout: Layout, world: World
) -> Sharding:
    own = {part.name: part.span for part in trained if part.length}
    if not layout.stage:
        replicas = Sharding(shapes, [own] * world.ranks, world.rank, world.host_group)
        return Sharding(shapes, [own], 0, None, replicas)
    return Sharding(shapes, world.on_all(lambda: own), world.rank, world.host_group)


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
        unit.register_full_backward_hook(_stand_in_for_gradients)


def _ask_for_input_gradient(block: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
    (tokens,) = inputs
    is_lacking = torch.is_grad_enabled() and not tokens.requires_grad
    return (tokens.detach().requires_grad_(),) if is_lacking else None


def _stand_in_for_gradients(block: nn.Module, *_: object) -> None:
    """A block that ran twice has none until its last backward pass.

    DeepSpeed's hook, which comes next, would make zeros of the weights' type, and be refused.
    """
    for flat in block._parameters.values():
        if flat is not None and flat.requires_grad and flat.grad is None:
            flat.grad = torch.zeros_like(flat, dtype=flat.grad_dtype)
