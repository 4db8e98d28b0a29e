"""This process's place in its job, as the launcher's environment tells it."""

import math
import os
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1


def placement() -> Placement:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return Placement(
            rank=int(env["RANK"]),
            ranks=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            # torchrun's name, then the deepspeed launcher's.
            local_ranks=int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1),
        )
    return Placement()


def cpus_per_rank() -> int:
    """This rank's share of the CPUs that the process may use."""
    return max(1, _usable_cpus() // placement().local_ranks)


def _usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    # A container's quota doesn't show in the affinity mask.
    limit = Path("/sys/fs/cgroup/cpu.max")
    if limit.exists():
        quota, period = limit.read_text().split()
        if quota != "max":
            return min(cpus, math.ceil(int(quota) / int(period)))
    return cpus
