"""The ranks of a job, and this rank's device."""

import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from vitscale.errors import Failure, Fault, storage_failure
from vitscale.runtime.launcher import cpus_per_rank, export_placement, placement

T = TypeVar("T")

TIMEOUT = timedelta(minutes=60)  # Ranks can be far apart after indexing, loading or compiling.
LOOPBACK_VARIABLES = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"
_stores: list[dist.Store] = []  # These belong to the worlds that this process has left.


@dataclass(frozen=True)
class World:
    rank: int
    ranks: int
    device: torch.device
    host_group: Any  # gloo, for what ranks tell each other without waiting for the GPU
    is_adopted: bool = False  # whether the caller made the process group

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def on_all(self, action: Callable[[], T]) -> list[T]:
        """Return every rank's result, on every rank. If any rank fails, all raise its Failure."""
        outcomes: list[Any] = [None] * self.ranks
        dist.all_gather_object(outcomes, _attempt(action), group=self.host_group)
        return [_unwrap(outcome) for outcome in outcomes]

    def first_of(self, find_fault: Callable[[], str | None]) -> str | None:
        """Return, on every rank, the first fault that any rank finds, with that rank's number."""
        faults = enumerate(self.on_all(find_fault))
        return next((f"On rank {rank}, {fault}" for rank, fault in faults if fault), None)

    def on_first(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. All ranks get its result, or raise its Failure."""
        box: list[Any] = [_attempt(action) if self.is_first else None]
        dist.broadcast_object_list(box, src=0, group=self.host_group)
        return _unwrap(box[0])


def _attempt(action: Callable[[], T]) -> T | Failure:
    try:
        return action()
    except Failure as failure:
        return failure
    except OSError as error:
        return storage_failure("Can't go on", error)


def _unwrap(outcome: T | Failure) -> T:
    if isinstance(outcome, Failure):
        raise outcome
    return outcome


def same_draws(device: torch.device) -> AbstractContextManager[None]:
    """Put torch's generators back afterwards, so that what follows draws as if nothing had run."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def device_type() -> str:
    return get_accelerator().device_name()


@cache
def join_world() -> World:
    """Connect to the other ranks. Without a launcher, the process is a world of one.

    A process group that the caller has made is used as it is.
    """
    export_placement()
    here = placement()
    device = _claim_device(here.local_rank)
    on_gpu, is_adopted = device.type == "cuda", dist.is_initialized()
    if not is_adopted:
        if here.ranks == here.local_ranks:  # They need no port that other machines can reach.
            for name in LOOPBACK_VARIABLES:
                os.environ.setdefault(name, "lo")
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.HashStore() if here.ranks == 1 else _fresh_store(),
            rank=here.rank,
            world_size=here.ranks,
            timeout=TIMEOUT,
            device_id=device if on_gpu else None,
        )
    host_group = dist.new_group(backend="gloo", timeout=TIMEOUT)
    return World(here.rank, here.ranks, device, host_group, is_adopted)


def leave_world() -> None:
    if join_world.cache_info().currsize:
        world = join_world()
        if world.ranks > 1 and not world.is_adopted:
            _stores.append(dist.distributed_c10d._get_default_store())
        dist.destroy_process_group(world.host_group if world.is_adopted else None)
        join_world.cache_clear()


def _fresh_store() -> dist.Store | None:
    """Return where the ranks meet. None leaves that to torch and the launcher's variables.

    A later world meets in the first one's store, where it must not find that one's addresses.
    """
    if _stores:
        return dist.PrefixStore(f"vitscale/{len(_stores)}", _stores[0])
    here, env = placement(), os.environ
    if here.ranks > here.local_ranks or env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None
    # The store has no authentication, and torch would have it listen on every interface.
    address, is_host = ("127.0.0.1", int(env.get("MASTER_PORT", 29500))), here.rank == 0
    listener = socket.create_server(address).detach() if is_host else None
    return dist.TCPStore(*address, here.ranks, is_host, TIMEOUT, master_listen_fd=listener)


def _claim_device(local_rank: int) -> torch.device:
    if device_type() != "cuda":
        if "OMP_NUM_THREADS" not in os.environ:  # Otherwise every rank would take every core.
            torch.set_num_threads(cpus_per_rank())
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise Fault(
            f"No CUDA device for local rank {local_rank}, which sees {torch.cuda.device_count()}. "
            "Start one rank for each GPU, and let every rank see all the GPUs of its node."
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
