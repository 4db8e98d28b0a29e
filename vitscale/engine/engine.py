"""A DeepSpeed engine that behaves alike in every stage and precision."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.utils import set_z3_leaf_module
from torch import Tensor, nn

from vitscale.config import OptimConfig
from vitscale.config.layout import Layout
from vitscale.data.sample import Batch
from vitscale.engine import internals
from vitscale.engine.exchange import DTYPES, Exchange
from vitscale.engine.flat import Flat, flatten
from vitscale.engine.graphs import BlockGraphs
from vitscale.engine.internals import Fragment
from vitscale.engine.self_check import SelfCheck
from vitscale.engine.state import TrainingState, shard_of_frozen
from vitscale.engine.stepping import Stepper
from vitscale.engine.untrained import (
    Averages,
    ObjectiveState,
    hold_as_buffers,
    hold_small_frozen,
    unchanging_parameters,
)
from vitscale.engine.world import World
from vitscale.errors import Fault, UserError
from vitscale.model.network import Unit, count_hooks
from vitscale.model.tuning import Tuning, refuse_unfit_for_fp8, tune
from vitscale.objectives.base import Objective, Ranks, Scores
from vitscale.optim.base import Optimizer, ParamOptions, create_optimizer
from vitscale.optim.sharding import Sharding
from vitscale.rng import RandomKey
from vitscale.runtime.launcher import cpus_per_rank
from vitscale.store.run_folder import Fallback


class Engine:
    """Trains an objective. It takes `module` over, so only `state` knows parameters by name."""

    def __init__(self, module: Objective, optim: OptimConfig, layout: Layout, world: World) -> None:
        self.module = module
        self.layout = layout
        self.world = world
        self._micro_steps = self._step = 0
        # The metrics' and sums' names, in training and evaluation.
        self._names: dict[bool, list[str]] = {}
        self.prepares = module.prepares_at(layout.micro_batch_size)
        named = module.saved_parameters()
        shapes = {name: tuple(p.shape) for name, p in named.items()}
        self._outlines = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
        # DeepSpeed makes its masters from the weights that it is given, rounded or not.
        is_rounded = layout.precision == "bf16" or layout.has_bf16_linears
        exact = module.state_dict() if is_rounded else None
        self._objective_state, self._averages = ObjectiveState(module), Averages(module)
        changing = [*self._objective_state.parameters, *self._averages.follows]
        is_stored_once = module.config.model.lora_rank  # Such a run has written them already.
        frozen = [] if is_stored_once else shard_of_frozen(unchanging_parameters(module), world)
        del named

        hooks = {layer: count_hooks(layer) for layer in module.modules()}
        tuning = Tuning(layout.compiles, layout.fused_kernels, layout.fp8)
        if layout.fp8:
            refuse_unfit_for_fp8(module, world.device)
        tune(module, tuning)
        hold_as_buffers(module, changing)
        flats = flatten(module, layout)
        self.flats = [flat for flat in flats if not flat.is_frozen]
        if layout.stage == 3:
            hold_small_frozen(module, flats, layout)
        _prepare_units(module, layout)
        self._initialise_deepspeed(create_optimizer(optim))

        masters = internals.masters(self._engine)
        trained = list(internals.fragments(self._engine, self.flats))
        sharding = _sharding(shapes, trained, layout, world)
        self.optimizer.bind(masters, trained, self._options_at(1), sharding)
        self.optimizer.bounds = module.bounds
        self._averages.bind(trained, self.flats, sharding)
        self.exchange: Exchange | None = None
        refresh = self._set_up_collectives(masters, [f for f in flats if f.is_frozen])
        # Count our hooks, so that the model's shortcuts can tell a user's from them.
        for layer in module.modules():
            vars(layer)["engine_hooks"] = count_hooks(layer) - hooks.get(layer, 0)
        averaged = self._averages.fragments
        self.state = TrainingState(
            self._engine, shapes, trained, frozen, averaged, self._objective_state, refresh, world
        )
        if exact:
            self.state.restore(lambda _, name: exact[name], lambda _: ["weights"], 0)
        if world.device.type == "cuda" and masters[0].is_cpu:
            # torchrun would leave an offloaded step one thread.
            torch.set_num_threads(cpus_per_rank())
        self.graphs = BlockGraphs(module, self.flats, world) if layout.cuda_graphs else None
        self.self_check = SelfCheck(module, self.flats, tuning, world)

    def __call__(self, *inputs: Any) -> Any:
        """Run the module's forward pass. In stage 3 all ranks must call it together."""
        if self.graphs and self.module.training:
            self._capture_graphs(inputs)
            self.graphs.rewind()
        scores = self._engine(*inputs)
        if isinstance(scores, Scores):
            self._check_names([*scores.metrics, *(f"the sum {name}" for name in scores.sums)])
            if self._objective_state.has_hook and self.module.training:
                self._objective_state.add(scores.sums, self.world.device)
        return scores

    def check_kernels(self, inputs: list[tuple[Batch, RandomKey]]) -> bool:
        """Compare the tuned path with the plain one, on the first of a step's micro-batches.

        All ranks call it together. It changes no state, and returns whether the check was
        conclusive.
        """

        def first() -> tuple[Batch, RandomKey]:
            return (self.prepare(inputs) if self.prepares else inputs)[0]

        if self.graphs:
            self.graphs.discard()
        is_tuned = self.world.device.type == "cuda" or self.self_check.tuning != Tuning()
        if is_tuned and not self.self_check.run(first, lambda args: self._engine(*args).losses):
            return False
        internals.release_gathered(self._engine)
        if self.graphs:
            self._capture_graphs(first())
        return True

    def check_weights(self, step: int) -> None:
        """Stop unless every rank computes with the masters' weights. All ranks call it together."""
        wrong = self.state.unlike_masters(self._compute_weights())
        problem = f"{wrong[0]} differs from its master weight" if wrong else None
        if self.state.has_own_replica():
            problem = "the weights are not those of rank 0"
        if fault := self.world.first_of(lambda: problem):
            raise Fault(
                f"The self-check has failed after step {step:,}. {fault}. No checkpoint has been "
                "made of these weights. Run `vitscale doctor` on the same nodes, and leave out any "
                "that fails. The same command then resumes."
            )

    @torch.no_grad()
    def prepare(self, inputs: Iterable[tuple[Batch, RandomKey]]) -> list[tuple[Batch, RandomKey]]:
        """Return a step's micro-batches, each with what its loss needs of the global batch."""
        inputs = list(inputs)
        prepared = self._engine(inputs, Ranks(self.world.ranks))
        if not isinstance(prepared, list | tuple) or len(prepared) != len(inputs):
            raise UserError("prepare must return a list with an entry for each micro-batch.")
        pairs = zip(inputs, prepared, strict=True)
        return [(replace(batch, prepared=each), key) for (batch, key), each in pairs]

    def train(self, mode: bool = True) -> None:
        self._engine.train(mode)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of a micro-batch's mean loss."""
        self._engine.backward(loss)
        self._micro_steps += 1
        if self._micro_steps % self.layout.accumulation:
            self._engine.step()  # Between updates, this only counts the micro-step.

    def before_update(self, step: int) -> None:
        """Apply the objective's schedules for the update that completes `step`."""
        self._step = step
        if self.module.overrides("param_options"):
            self.optimizer.set_options(self._options_at(step))

    def _options_at(self, step: int) -> Callable[[str], ParamOptions]:
        return lambda name: self.module.param_options(name, self._outlines[name], step)

    def update(self, lr: float) -> Tensor:
        """Clip and step. Return the norm before clipping. If it isn't finite, no step was made."""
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
        """Update the objective's averaged modules and state, once `step` steps are done."""
        if self._averages.follows:
            self._averages.update(step, ~grad_norm.isfinite())
        if self._objective_state.has_hook:
            self._objective_state.after_step(step, ~grad_norm.isfinite(), self.flats)

    def close(self) -> None:
        if self.exchange:
            self.exchange.finish_gathering()
        if self.graphs:
            self.graphs.discard()
        self._engine.destroy()

    def _set_up_collectives(self, masters: list[Tensor], frozen: list[Flat]) -> Callable[[], None]:
        """Decide whether we or DeepSpeed make the collectives.

        Return the function that copies the master weights into the model.
        """
        engine, layout = self._engine, self.layout
        if layout.stage == 3:
            internals.order_gathers_after_steps(engine)
        if layout.weights_move:
            internals.skip_missing_gradients(engine)
        if not layout.scatters:
            internals.reduce_in(engine, DTYPES[layout.wire_type])
            return partial(internals.refresh_compute_weights, engine)
        shards = internals.shards(engine, self.flats)
        self.exchange = Exchange(self.flats, masters, shards, frozen, layout, self.world)
        internals.route_through(self.exchange, engine, self.optimizer.update)
        return self.exchange.gather

    def _capture_graphs(self, inputs: tuple[Any, ...]) -> None:
        if self.graphs and self.graphs.await_capture:
            if failure := self.graphs.capture(inputs, self._autocast):
                self.graphs = None
                self.self_check.fallbacks.append(Fallback(what="CUDA graphs", why=failure))
            internals.release_gathered(self._engine)

    def _compute_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each changing weight by name, fetched as a forward pass would fetch it."""
        for flat in self.flats:
            with internals.gathered(flat) if self.layout.weights_move else nullcontext():
                flat.await_whole()
                yield from zip((member.name for member in flat.members), flat.views(), strict=True)
        yield from ((name, self._objective_state.tensor(name)) for name in self._averages.follows)

    def _autocast(self) -> torch.autocast:
        enabled = self.layout.precision == "bf16 autocast"
        return torch.autocast(self.world.device.type, torch.bfloat16, enabled)

    def _check_names(self, names: list[str]) -> None:
        """Refuse metric names that vary, since reducing them would hang or mix them up."""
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
        groups = [[parameter] for parameter in parameters] if self.layout.scatters else [parameters]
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
    spans = {part.name: part.span for part in trained if part.length}
    if not layout.stage:
        replicas = Sharding(shapes, [spans] * world.ranks, world.rank, world.host_group)
        return Sharding(shapes, [spans], 0, None, replicas)
    return Sharding(shapes, world.on_all(lambda: spans), world.rank, world.host_group)


def _prepare_units(module: nn.Module, layout: Layout) -> None:
    for unit in (inner for inner in module.modules() if isinstance(inner, Unit)):
        unit.static_shapes = layout.static_shapes
        if layout.stage == 3 and list(unit.parameters()):
            _gather_whole(unit)


def _gather_whole(unit: Unit) -> None:
    """Have DeepSpeed gather a unit as a whole. Hooks inside would break its compiled graph."""
    set_z3_leaf_module(unit, True)
    # DeepSpeed frees the weights once the input has its gradient: at once, if it needs none.
    if any(parameter.requires_grad for parameter in unit.parameters()):
        unit.register_forward_pre_hook(_ask_for_input_gradient)
        unit.register_full_backward_hook(internals.note_missing_gradients)


def _ask_for_input_gradient(block: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
    (tokens,) = inputs
    is_lacking = torch.is_grad_enabled() and not tokens.requires_grad
    return (tokens.detach().requires_grad_(),) if is_lacking else None
