"""Every use of DeepSpeed's private names. setup.cfg bounds its version for this file's sake."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import GatheredParameters
from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS
from deepspeed.utils import groups
from torch import Tensor, nn

from vitscale.engine.exchange import Exchange
from vitscale.engine.flat import FLATS, Flat


@dataclass(frozen=True)
class Fragment:
    """The run of one parameter's elements that this rank's optimiser updates, in fp32."""

    name: str
    start: int  # in the flattened parameter
    length: int
    master: Tensor  # the tensor that the optimiser steps; it may hold many fragments
    offset: int  # in the flattened master

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.length)

    def within(self, like_master: Tensor) -> Tensor:
        """Return this fragment's view of the master, or of state that has the master's shape."""
        return like_master.detach().view(-1)[self.offset : self.offset + self.length]


def disable_shared_memory_op() -> None:
    """Stop DeepSpeed from building its CPU op, which takes a minute and leaks shared memory."""
    # Marking it incompatible would first probe every op, with a compiler, for seconds.
    vars(import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None


def vouch_for(optimizer: object) -> None:
    """List the optimiser as supported, or DeepSpeed warns in every run that it is untested."""
    if type(optimizer) not in ZERO_SUPPORTED_OPTIMIZERS:
        ZERO_SUPPORTED_OPTIMIZERS.append(type(optimizer))


def use_default_group() -> None:
    """Keep DeepSpeed from making a second communicator, with NCCL's time-out of 10 minutes."""
    groups._WORLD_GROUP = dist.group.WORLD


def masters(engine: Any) -> list[Tensor]:
    """Return the fp32 tensors that this rank's optimiser steps."""
    if engine.zero_optimization_stage() == 3:  # Its groups are empty between steps.
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [master for group in engine.basic_optimizer.param_groups for master in group["params"]]


def fragments(engine: Any, flats: list[Flat]) -> Iterator[Fragment]:
    """Yield a fragment of each trained parameter, even if empty. Ranks overlap only in stage 0.

    DeepSpeed's safe_get and safe_set functions differ by stage, gather whole tensors, and fail
    with several groups or with sizes that the ranks don't divide.
    """
    for flat in flats:
        master, at, held = _shard_of(engine, flat)
        for member in flat.members:
            start, end = max(member.offset, held.start), min(member.end, held.stop)
            if start < end:
                yield Fragment(member.name, start - member.offset, end - start, master, at + start)
            else:
                yield Fragment(member.name, 0, 0, master, 0)


def _shard_of(engine: Any, flat: Flat) -> tuple[Tensor, int, range]:
    """Return a master, `at` and a range: the flat's element i in that range is master[at + i]."""
    stage, optimizer, rank = engine.zero_optimization_stage(), engine.optimizer, engine.global_rank
    parameter = flat.parameter
    if stage == 0:
        return dict(_stage0_copies(engine)).get(parameter, parameter), 0, range(flat.length)
    if stage == 3:
        group, offset, length = optimizer.grad_position[optimizer.get_param_id(parameter)]
        first = rank * length
        return masters(engine)[group], offset - first, range(first, first + length)
    # A group's parameters are views of one buffer, and a master is a rank's slice of that.
    # DeepSpeed's own map of them, _hp_mapping, is wrong with round_robin_gradients.
    all_groups = getattr(optimizer, "bit16_groups", None) or optimizer.bf16_groups
    pairs = zip(masters(engine), all_groups, strict=True)
    master = next(master for master, group in pairs if any(p is parameter for p in group))
    at = parameter.storage_offset() - rank * master.numel()
    return master, at, range(-at, master.numel() - at)


def shards(engine: Any, flats: list[Flat]) -> list[Tensor]:
    """Return this rank's part of each flat, if each is a group of its own."""
    if engine.zero_optimization_stage() == 3:
        return [flat.parameter.ds_tensor.data for flat in flats]  # type: ignore[attr-defined]
    return [flat.whole.view(engine.world_size, -1)[engine.global_rank] for flat in flats]


def gathered(flat: Flat) -> AbstractContextManager[None]:
    """Hold a flat whole, in layouts where DeepSpeed gathers it."""
    return GatheredParameters([flat.parameter])


def reduce_in(engine: Any, dtype: torch.dtype) -> None:
    """Make DeepSpeed reduce in `dtype`. Under autocast it ignores communication_data_type."""
    optimizer = engine.optimizer
    if getattr(optimizer, "torch_autocast_enabled", False):
        (bucket,) = optimizer.ipg_buckets.values()
        _override(optimizer, ipg_buckets={dtype: bucket}, torch_autocast_enabled=False)


def note_missing_gradients(block: nn.Module, *_: object) -> None:
    """Mark the flats that have no gradient yet, in a hook that runs before DeepSpeed's.

    A block that ran twice has no gradient until its last backward pass.
    """
    for flat in block._parameters.values():
        if flat is not None:
            vars(flat)["lacks_gradient"] = flat.grad is None


def skip_missing_gradients(engine: Any) -> None:
    """Skip the marked flats. Stage 3 would reduce zeros, then fail on the real gradients."""
    reduce = engine.optimizer.reduce_ready_partitions_and_remove_grads

    def reduce_if_real(parameter: Tensor) -> None:
        if vars(parameter).pop("lacks_gradient", False):
            parameter.grad = None
        else:
            reduce(parameter)

    _override(engine.optimizer, reduce_ready_partitions_and_remove_grads=reduce_if_real)


def route_through(exchange: Exchange, engine: Any, update: Callable[[list[Tensor]], None]) -> None:
    """Replace how DeepSpeed reduces a gradient and ends a step. Each flat is a group of its own.

    Its stages 1 and 2 all-reduce, and gather with nothing to overlap. All stages copy a gradient
    three times, and wait for the GPU to learn its norm. DeepSpeed still partitions the state and
    counts micro-steps. It hooks the gradients in stages 1 and 2, and in stage 3 gathers what is
    frozen. docs/reference/development.md lists what each replaced method guaranteed.
    """
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()

    def step(closure: None = None) -> None:
        update(exchange.masters)
        for master in exchange.masters:
            master.grad = None
        exchange.gather()
        release_gathered(engine)

    def on_gradient(parameter: Tensor, _group: int = 0) -> None:
        if stage > 1 or engine.is_gradient_accumulation_boundary():
            exchange.reduce(parameter)

    _override(optimizer, step=step, independent_gradient_partition_epilogue=exchange.reduce_rest)
    if stage == 3:
        _unhook_all_but_frozen(engine)
        _override(
            optimizer,
            reduce_ready_partitions_and_remove_grads=on_gradient,
            # Free the buffers of DeepSpeed's own reduction.
            ipg_buckets={},
            grad_partitions_flat_buffer=None,
            grad_partitions_flat_buffers={},
            _DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition={},
        )
    else:
        _override(
            optimizer,
            process_gradients=on_gradient,
            reduce_gradients=lambda pipeline_parallel: exchange.reduce_rest(),
            use_grad_accum_attribute=False,
        )


def _unhook_all_but_frozen(engine: Any) -> None:
    """Remove needless stage 3 hooks, which cost the host more time than the rest of a step."""
    offload, root = engine.optimizer.parameter_offload, engine.module
    idle = [m for m in root.modules() if m is not root and not any(map(is_sharded, m.parameters()))]
    tables = {id(table) for m in idle for table in (m._forward_hooks, m._forward_pre_hooks)}
    for handle in offload.forward_hooks + offload.backward_hooks:
        if id(handle.hooks_dict_ref()) in tables:
            handle.remove()
    if not any(is_sharded(p) for name, p in root.named_parameters() if not name.startswith(FLATS)):
        _override(offload, partition_all_parameters=lambda: None)


def is_sharded(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_tensor")


def order_gathers_after_steps(engine: Any) -> None:
    """Make stage 3's gathers wait for each update.

    DeepSpeed orders them only by a gather of small parameters, and there may be none.
    """
    step = engine.optimizer.step

    def step_and_order(closure: None = None) -> None:
        step()
        _order_gathers(engine)

    _override(engine.optimizer, step=step_and_order)
    _order_gathers(engine)


def _order_gathers(engine: Any) -> None:
    """Make DeepSpeed's stream for gathers wait for the writes to the shards."""
    stream = engine.optimizer.parameter_offload._DeepSpeedZeRoOffload__allgather_stream
    if stream is not None:
        stream.wait_stream(torch.cuda.current_stream())


def release_gathered(engine: Any) -> None:
    """Free what DeepSpeed has gathered in stage 3, and wait for what it is still gathering."""
    if engine.zero_optimization_stage() == 3:
        engine.optimizer.checkpoint_event_prologue()


def _override(target: object, **attributes: Any) -> None:
    for name, value in attributes.items():
        getattr(target, name)  # This raises if DeepSpeed has dropped the name.
        setattr(target, name, value)


def refresh_compute_weights(engine: Any) -> None:
    """Copy the masters into the model's weights, in layouts where DeepSpeed makes the steps."""
    stage, optimizer = engine.zero_optimization_stage(), engine.optimizer
    if stage == 0:
        for low, full in _stage0_copies(engine):
            low.data.copy_(full)
    elif stage == 3:
        release_gathered(engine)
        for group in range(len(optimizer.fp32_partitioned_groups_flat)):
            optimizer._reassign_or_swap_out_partitioned_parameters(group)
        optimizer.invalidate_secondary_tensor()
        _order_gathers(engine)
    else:
        optimizer.update_lp_params()


def _stage0_copies(engine: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each bf16 parameter with its master. In fp32 the parameters are their own masters."""
    if engine.bfloat16_enabled():
        for low, full in zip(
            engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True
        ):
            yield from zip(low, full, strict=True)
