"""The speed of an all-reduce between the ranks."""

import statistics
import time

import torch
import torch.distributed as dist

from vitscale.engine.world import World

_ROUNDS = 5


def all_reduce_speed(world: World) -> float | None:
    """The bytes a second that each rank sends, which nccl-tests calls the bus bandwidth."""
    if world.ranks == 1:
        return None
    bucket = torch.zeros(2**26 if world.device.type == "cuda" else 2**22, device=world.device)
    seconds = []
    for _ in range(1 + _ROUNDS):  # the first makes the connections
        start = time.perf_counter()
        dist.all_reduce(bucket)
        bucket[0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * (world.ranks - 1) / world.ranks * bucket.nbytes / statistics.median(seconds[1:])
