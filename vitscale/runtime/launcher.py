"""Reads this process's rank and its share of the machine from the launcher's environment."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from vitscale.errors import Failure, Fault, UserError


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1


def placement() -> Placement:
    """Return this process's ranks under torchrun, deepspeed or srun. Alone, it is rank 0 of 1."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return Placement(
            rank=int(env["RANK"]),
            ranks=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            # torchrun sets the first of these, and the deepspeed launcher the second.
            local_ranks=int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1),
        )
    if _started_by_srun():
        # "8(x3),4" means 8 tasks on each of 3 nodes, and 4 on the next.
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        tasks = [int(count) for count, nodes in groups for _ in range(int(nodes or 1))]
        return Placement(
            rank=int(env["SLURM_PROCID"]),
            ranks=sum(tasks),
            local_rank=int(env["SLURM_LOCALID"]),
            local_ranks=tasks[int(env["SLURM_NODEID"])],
        )
    return Placement()


def export_placement() -> None:
    """Set the variables that torch and DeepSpeed read, whichever launcher started this process."""
    env, here = os.environ, placement()
    if _started_by_srun():
        first_node = re.sub(r"\[(\d+)[^]]*]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]
        # The port is below Linux's ephemeral range, and differs between jobs on one node.
        port = 20_000 + (7 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])) % 9_000
        env.setdefault("MASTER_ADDR", first_node)
        env.setdefault("MASTER_PORT", str(port))
    env.update(RANK=str(here.rank), WORLD_SIZE=str(here.ranks))
    env.update(LOCAL_RANK=str(here.local_rank), LOCAL_WORLD_SIZE=str(here.local_ranks))


def refuse_idle_tasks() -> None:
    """Stop a batch script that has started one process where Slurm holds tasks for more."""
    env = os.environ
    tasks = int(env.get("SLURM_NTASKS") or env.get("SLURM_JOB_NUM_NODES") or 1)
    if tasks > 1 and in_a_batch_job() and not ("RANK" in env or _started_by_srun()):
        raise UserError(
            f"This job has {tasks} tasks, but the command was started without srun, so only one "
            "would train. Put srun before it, or set SLURM_NTASKS=1 to use only one."
        )


def in_a_batch_job() -> bool:
    """Return whether this process runs under Slurm with nobody at a terminal."""
    return "SLURM_JOB_ID" in os.environ and not os.isatty(0)


def no_usable_gpu(way_out: str) -> Failure:
    """Return the error for a job whose GPUs torch can't use: a Fault if the node has GPUs."""
    if any(Path("/dev").glob("nvidia*")):
        return Fault("No CUDA device works on this node, though it has GPUs. See nvidia-smi.")
    return Failure(
        f"The job has asked for GPUs, but torch sees none. Check the partition, the driver and "
        f"that torch is built for CUDA. {way_out}"
    )


def _started_by_srun() -> bool:
    """Tell an srun task from a batch script or `srun --pty` shell, which have like variables."""
    # Tasks that are started from such a shell inherit its variable, but not its terminal.
    in_a_shell = "SLURM_PTY_PORT" in os.environ and os.isatty(0)
    return "SLURM_STEP_TASKS_PER_NODE" in os.environ and not in_a_shell


def cpus_per_rank() -> int:
    """Return this rank's share of the CPUs that the process may use."""
    usable = _usable_cpus()
    # Slurm may have bound each rank to its share already.
    on_node = int(os.environ.get("SLURM_CPUS_ON_NODE", usable))
    return max(1, min(usable, on_node // placement().local_ranks))


def memory_per_rank() -> int:
    """Return this rank's share of the machine's or the container's memory, in bytes."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (quota := limit.read_text().strip()) != "max":
        total = min(total, int(quota))
    return total // placement().local_ranks


def _usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0))
    # A container's quota doesn't show in the affinity mask.
    limit = Path("/sys/fs/cgroup/cpu.max")
    if limit.exists():
        quota, period = limit.read_text().split()
        if quota != "max":
            return min(cpus, math.ceil(int(quota) / int(period)))
    return cpus
