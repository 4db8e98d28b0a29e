"""Every use of DeepSpeed's private names. setup.cfg bounds its version for this file's sake."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from torch import Tensor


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


def masters(engine: Any) -> list[Tensor]:
    if engine.zero_optimization_stage() == 3:  # its groups are empty between steps
        return list(engine.optimizer.fp32_partitioned_groups_flat)
    return [master for group in engine.basic_optimizer.param_groups for master in group["params"]]


def fragments(engine: Any) -> Iterator[Fragment]:
    """Of what is trained. In stage 0 every rank has it all; otherwise no two ranks overlap.

    DeepSpeed's safe_get and safe_set functions differ by stage, gather whole tensors, and fail
    with several groups or with sizes that the ranks don't divide.
    """
    names = {p: name for name, p in engine.module.named_parameters() if p.requires_grad}
    stage, optimizer, rank = engine.zero_optimization_stage(), engine.optimizer, engine.global_rank
    if stage == 0:
        copies = dict(_stage0_copies(engine))
        for parameter, name in names.items():
            yield Fragment(name, 0, parameter.numel(), copies.get(parameter, parameter), 0)
    elif stage == 3:
        flat = masters(engine)
        for parameter, name in names.items():
            group, offset, padded = optimizer.grad_position[optimizer.get_param_id(parameter)]
            if (length := min(padded, parameter.ds_numel - rank * padded)) > 0:
                yield Fragment(name, rank * padded, length, flat[group], offset)
    else:
        # A group's parameters are views of one buffer, and a master is a rank's slice of that.
        # DeepSpeed's own map of them, _hp_mapping, is wrong with round_robin_gradients.
        groups = getattr(optimizer, "bit16_groups", None) or optimizer.bf16_groups
        for master, group in zip(masters(engine), groups, strict=True):
            for parameter in group:
                at = parameter.storage_offset() - rank * master.numel()
                first, end = max(0, at), min(master.numel(), at + parameter.numel())
                if first < end:
                    yield Fragment(names[parameter], first - at, end - first, master, first)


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
        optimizer.checkpoint_event_epilogue()
    else:
        optimizer.update_lp_params()


def _stage0_copies(engine: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each bf16 parameter with its master. In fp32 the parameters are their own masters."""
    if engine.bfloat16_enabled():
        for low, full in zip(
            engine.optimizer.fp16_groups, engine.optimizer.fp32_groups, strict=True
        ):
            yield from zip(low, full, strict=True)
