"""Handing a submission to Slurm, through submitit. It needs no torch: a broken node does it too."""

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


def enqueue(submission: Submission, slurm: SlurmConfig) -> str:
    """Returns the job's id."""
    _forget_enclosing_job()
    executor = SlurmExecutor(submission.path, python=shlex.join(PYTHON))
    executor.update_parameters(**_parameters(submission, slurm))
    try:
        job_id = executor.submit(run_job, str(submission.path)).job_id
    except (FailedJobError, FailedSubmissionError) as error:
        raise UserError(f"Slurm refused the job: {error}\nFix the --slurm flags.") from error
    submission.record_job_id(job_id)
    return job_id


def sbatch_script(submission: Submission, slurm: SlurmConfig) -> str:
    """submitit shows a script only by submitting it."""
    command = shlex.join([*PYTHON, "-u", "-m", "submitit.core._submit", str(submission.path)])
    return _make_sbatch_string(command, submission.path, **_parameters(submission, slurm))


def _forget_enclosing_job() -> None:
    """A job inherits the environment, and would take another job's ranks and limits for its own."""
    in_a_job = "SLURM_JOB_ID" in os.environ
    for name in list(os.environ):
        of_that_job = name.startswith("SLURM") and not name.startswith(("SLURM_CONF", "SLURM_JWT"))
        if name in _RANK_VARIABLES or (in_a_job and of_that_job):
            del os.environ[name]


def _parameters(submission: Submission, slurm: SlurmConfig) -> dict[str, Any]:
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
        # Without the first a job outlives a dead rank. Some srun versions don't inherit the second.
        "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={slurm.cpus_per_gpu}"],
        "setup": [
            *slurm.setup,
            f'export PYTHONPATH={code}"${{PYTHONPATH:+:$PYTHONPATH}}"',
            shlex.join(["rm", "-f", str(submission.report_file), str(submission.bad_node_file)]),
            "set +e  # the teardown must run after a crash too",
        ],
        "teardown": [f"{after} $?"],
    }
    # An option replaces the default of the same name.
    extra = {name.replace("-", "_"): value for name, value in slurm.extra_options.items()}
    if extra.keys() & {"mem_per_cpu", "mem_per_gpu"}:
        del parameters["mem"]
    if extra.keys() & {"gres", "gpus"}:
        del parameters["gpus_per_node"]
    # Rank i takes GPU i. By default Slurm deals the ranks to the sockets in turn, which would put
    # half of them far from their GPUs.
    defaults = {"requeue": True, "distribution": "block:block"}
    return parameters | {"additional_parameters": defaults | extra}
