"""Every use of DeepSpeed's private names. setup.cfg bounds its version for this file's sake."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero.partition_parameters import MultipleAllGatherHandles
from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS
from deepspeed.utils import groups
from torch import Tensor

from vitscale.engine.exchange import Exchange
from vitscale.engine.flat import Flat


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
        """This fragment's view of the master, or of state that has its shape."""
        return like_master.detach().view(-1)[self.offset : self.offset + self.length]


def disable_shared_memory_op() -> None:
    """On a CPU it would compile for over a minute at the first start, and leak shared memory."""
    # Marking it incompatible would first probe every op, with a compiler, for seconds.
    vars(import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None


def vouch_for(optimizer: object) -> None:
    """Or DeepSpeed warns in every run that it hasn't tested the class under ZeRO."""
    if type(optimizer) not in ZERO_SUPPORTED_OPTIMIZERS:
        ZERO_SUPPORTED_OPTIMIZERS.append(type(optimizer))


def use_default_group() -> None:
    """DeepSpeed would make a second communicator, with NCCL's time-out of 10 minutes."""
    groups._WORLD_GROUP = dist.group.WORLD


def masters(engine: Any) -> list[Tensor]:
    if engine.zero_optimization_stage() == 3:  # its groups are empty between steps
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [master for group in engine.basic_optimizer.param_groups for master in group["params"]]


def fragments(engine: Any, flats: list[Flat]) -> Iterator[Fragment]:
    """One for each trained parameter, even if empty. Only in stage 0 do the ranks' overlap.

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
    """Element i of the flat, if it is in the range, is element `at + i` of the master."""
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


def reduce_in(engine: Any, dtype: torch.dtype) -> None:
    """Under autocast, DeepSpeed's own reduction would ignore communication_data_type."""
    optimizer = engine.optimizer
    if getattr(optimizer, "torch_autocast_enabled", False):
        (bucket,) = optimizer.ipg_buckets.values()
        _override(optimizer, ipg_buckets={dtype: bucket}, torch_autocast_enabled=False)


def route_through(exchange: Exchange, engine: Any, update: Callable[[list[Tensor]], None]) -> None:
    """Replace how DeepSpeed reduces a gradient and ends a step. Each flat is a group of its own.

    Its stages 1 and 2 all-reduce, and gather with nothing to overlap. All stages copy a gradient
    three times, and wait for the GPU to learn its norm. DeepSpeed still partitions the state, hooks
    the gradients, counts micro-steps and, in stage 3, gathers and frees the weights.
    """
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()

    def step(closure: None = None) -> None:
        update(exchange.masters)
        for master in exchange.masters:
            master.grad = None
        refresh_compute_weights(engine)

    def on_gradient(parameter: Tensor, _group: int = 0) -> None:
        if stage > 1 or engine.is_gradient_accumulation_boundary():
            exchange.reduce(parameter)

    _override(optimizer, step=step, independent_gradient_partition_epilogue=exchange.reduce_rest)
    if stage == 3:
        # Frozen ones too: which parameter is asked to gather the others differs by rank.
        for parameter in engine.module.parameters():
            _gather_singly(parameter)
        _override(
            optimizer,
            reduce_ready_partitions_and_remove_grads=on_gradient,
            # The buffers of its own reduction.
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
            update_lp_params=exchange.gather,
            use_grad_accum_attribute=False,
        )


def _gather_singly(parameter: Any) -> None:
    """Gathered together, flats are copied twice. DeepSpeed's own switch ends prefetching."""
    gather = parameter.all_gather_coalesced

    def singly(parameters: list[Any], **options: Any) -> MultipleAllGatherHandles:
        in_order = sorted(parameters, key=lambda each: each.ds_id)  # the same on all ranks
        frozen = [each for each in in_order if not each.requires_grad]  # many, and not flattened
        calls = [[each] for each in in_order if each.requires_grad] + [frozen] * bool(frozen)
        return MultipleAllGatherHandles([gather(call, **options) for call in calls])

    parameter.all_gather_coalesced = singly


def _override(target: object, **attributes: Any) -> None:
    for name, value in attributes.items():
        getattr(target, name)  # a name that DeepSpeed has dropped must fail, not be passed over
        setattr(target, name, value)


def refresh_compute_weights(engine: Any) -> None:
    """After the masters were written: the model computes with a copy of them."""
    stage, optimizer = engine.zero_optimization_stage(), engine.optimizer
    if stage == 0:
        for low, full in _stage0_copies(engine):
            low.data.copy_(full)
    elif stage == 3:
        optimizer.checkpoint_event_prologue()  # drops what is gathered
        for group in range(len(optimizer.fp32_partitioned_groups_flat)):
            optimizer._reassign_or_swap_out_partitioned_parameters(group)
        # Its epilogue would also gather the small flats, and wait. Their next use gathers them.
        optimizer.invalidate_secondary_tensor()
    else:
        optimizer.update_lp_params()


def _stage0_copies(engine: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each bf16 parameter with its master. In fp32 the parameters are their own masters."""
    if engine.bfloat16_enabled():
        for low, full in zip(
            engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True
        ):
            yield from zip(low, full, strict=True)
