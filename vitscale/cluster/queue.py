"""Hands a submission to Slurm through submitit. It imports no torch, so a broken node can too."""

import os
import shlex
import sys
from typing import Any

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import _make_sbatch_string

from vitscale.cluster.job import run_job
from vitscale.cluster.submission import Submission
from vitscale.config.slurm import SlurmConfig
from vitscale.errors import UserError

# -P keeps the working folder, which may be the checkout, off the import path.
PYTHON = [sys.executable, "-P"]

_RANK_VARIABLES = (
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
)
# The job must get the environment, keep its logs where they are looked for, and be one job.
_RESERVED_OPTIONS = ("export", "output", "error", "open_mode", "array", "wait", "get_user_env")
_MEMORY, _GPUS = ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"), ("GPUS", "GRES", "GPUS_PER_NODE")
_SBATCH_VARIABLES = {  # By option, the SBATCH_* variables that override or conflict with it.
    **dict.fromkeys(("mem", "mem_per_cpu", "mem_per_gpu"), _MEMORY),
    **dict.fromkeys(("gpus", "gres", "gpus_per_node"), (*_GPUS, "GPUS_PER_TASK")),
    "cpus_per_task": ("CPUS_PER_GPU",),
    "time": ("TIMELIMIT",),
    "array": ("ARRAY_INX",),
    "requeue": ("REQUEUE", "NO_REQUEUE"),
}


def enqueue(submission: Submission, slurm: SlurmConfig) -> str:
    """Submit the job, record its id in the submission, and return the id."""
    parameters = _submitit_parameters(submission, slurm)
    _unset_enclosing_job()
    _unset_sbatch_overrides(parameters)
    executor = SlurmExecutor(submission.path, python=shlex.join(PYTHON))
    executor.update_parameters(**parameters)
    try:
        job_id = executor.submit(run_job, str(submission.path)).job_id
    except (FailedJobError, FailedSubmissionError) as error:
        raise UserError(f"Slurm refused the job: {error}\nFix the --slurm flags.") from error
    submission.record_job_id(job_id)
    return job_id


def sbatch_script(submission: Submission, slurm: SlurmConfig) -> str:
    """Return the batch script. submitit has no public way to show one without submitting it."""
    command = shlex.join([*PYTHON, "-u", "-m", "submitit.core._submit", str(submission.path)])
    return _make_sbatch_string(command, submission.path, **_submitit_parameters(submission, slurm))


def _unset_enclosing_job() -> None:
    """Unset an enclosing job's ranks and limits, which the new job would otherwise inherit."""
    in_a_job = "SLURM_JOB_ID" in os.environ
    for name in list(os.environ):
        is_job_variable = name.startswith("SLURM") and not name.startswith(
            ("SLURM_CONF", "SLURM_JWT")
        )
        if name in _RANK_VARIABLES or (in_a_job and is_job_variable):
            del os.environ[name]


def _unset_sbatch_overrides(parameters: dict[str, Any]) -> None:
    """Unset the SBATCH_* variables that would override the script. The others stay as defaults."""
    given = parameters | parameters["additional_parameters"]
    for option in *(name for name, value in given.items() if value is not None), *_RESERVED_OPTIONS:
        for name in _SBATCH_VARIABLES.get(option, [option.upper()]):
            os.environ.pop(f"SBATCH_{name}", None)
    os.environ.pop("SUBMITIT_PREEMPT_SIGNAL", None)


def _submitit_parameters(submission: Submission, slurm: SlurmConfig) -> dict[str, Any]:
    code = shlex.quote(str(submission.code))
    after = shlex.join([*PYTHON, "-m", "vitscale.cluster.after_attempt", str(submission.path)])
    parameters = {
        "job_name": slurm.name or submission.run.path.name,
        "nodes": slurm.nodes,
        "ntasks_per_node": slurm.ranks_per_node,
        "gpus_per_node": slurm.gpus_per_node or None,
        "cpus_per_task": slurm.cpus_per_gpu,
        "mem": f"{slurm.node_memory_gb}G",
        "time": slurm.minutes,
        "signal_delay_s": slurm.warning,
        "partition": slurm.partition,
        "account": slurm.account,
        "constraint": slurm.constraint,
        "stderr_to_stdout": True,
        "srun_args": [
            "--kill-on-bad-exit=1",  # Otherwise the job outlives a dead rank.
            f"--cpus-per-task={slurm.cpus_per_gpu}",  # Some versions of srun don't inherit it.
            "--export=ALL",  # srun may otherwise inherit NONE, and lose the frozen code's path.
        ],
        "setup": [
            *slurm.setup,
            f'export PYTHONPATH={code}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            shlex.join(["rm", "-f", str(submission.report_file)]),
            "set +e  # the teardown must run after a crash too",
        ],
        "teardown": [f"{after} $?"],
    }
    # An option replaces the default of the same name.
    extra = {name.replace("-", "_"): value for name, value in slurm.extra_options.items()}
    if extra.keys() & {"mem_per_cpu", "mem_per_gpu"}:
        del parameters["mem"]
    if slurm.gpus_in_options and "gpus" not in extra:
        del parameters["gpus_per_node"]
    # Rank i takes GPU i. By default Slurm deals the ranks to the sockets in turn, which would put
    # half of them far from their GPUs.
    defaults = {"requeue": True, "distribution": "block:block"}
    defaults["signal"] = f"USR2@{slurm.warning}"  # submitit's choice depends on the environment.
    return parameters | {"additional_parameters": defaults | extra}
