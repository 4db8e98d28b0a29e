"""On the login node: check everything, freeze the code, and queue the job."""

import logging
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Any, NoReturn

from submitit import SlurmExecutor
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import _make_sbatch_string

from vitscale.cluster.job import run_job
from vitscale.cluster.slurm import job_state
from vitscale.cluster.submission import Submission
from vitscale.config import Config
from vitscale.config.slurm import SlurmConfig
from vitscale.errors import UserError
from vitscale.training.folder import RunFolder
from vitscale.training.lock import refuse_if_held
from vitscale.training.plan import make_plan
from vitscale.training.resuming import check_resumable

log = logging.getLogger(__name__)

# -P keeps the working folder, which may be the checkout, off the import path.
_PYTHON = [sys.executable, "-P"]


def submit(config: Config, slurm: SlurmConfig) -> None:
    planned = RunFolder(Path(config.output or "runs/NEW").expanduser().absolute())
    _check(config, slurm, planned)
    if slurm.dry_run:
        print(_script(Submission(planned.slurm / "NEW"), slurm))
        return

    submission = Submission.create(RunFolder.create(config.output), config, slurm)
    if slurm.local:
        _run_here(submission, slurm)
    executor = SlurmExecutor(submission.path, python=shlex.join(_PYTHON))
    executor.update_parameters(**_parameters(submission, slurm))
    try:
        job_id = executor.submit(run_job, str(submission.path)).job_id
    except (FailedJobError, FailedSubmissionError) as error:
        shutil.rmtree(submission.path)
        raise UserError(f"Slurm refused the job: {error}\nMend the --slurm flags.") from error
    submission.record_job_id(job_id)
    log.info("Submitted job %s. Its log is %s", job_id, submission.path / f"{job_id}_0_log.out")
    log.info("Follow it with: vitscale status %s", shlex.quote(str(submission.run.path)))


def _check(config: Config, slurm: SlurmConfig, run: RunFolder) -> None:
    if not (slurm.local or slurm.dry_run or shutil.which("sbatch")):
        raise UserError("There is no sbatch here. Submit from a login node, or use --slurm.local.")
    if not str(run.path).isprintable() or set(str(run.path)) & set("%\\"):
        raise UserError(
            f"Slurm can't log to {str(run.path)!r}. Give --output no %, backslash or line break."
        )
    plan = make_plan(config, slurm.nodes * slurm.ranks_per_node, on_gpu=slurm.gpus_per_node > 0)
    earlier = Submission.latest_queued(run)
    if earlier and (state := job_state(earlier.job_id)):
        raise UserError(f"Job {earlier.job_id} is already {state} for {run.path}. Cancel it first.")
    refuse_if_held(run.lock)
    check_resumable(run, plan)


def _parameters(submission: Submission, slurm: SlurmConfig) -> dict[str, Any]:
    code = shlex.quote(str(submission.code))
    after = shlex.join([*_PYTHON, "-m", "vitscale.cluster.after_attempt", str(submission.path)])
    parameters = {
        "job_name": slurm.name or submission.run.path.name,
        "nodes": slurm.nodes,
        "ntasks_per_node": slurm.ranks_per_node,
        "gpus_per_node": slurm.gpus_per_node or None,
        "cpus_per_task": slurm.cpus_per_gpu,
        "mem": f"{slurm.node_memory_gb}G",
        "time": slurm.minutes,
        "signal_delay_s": slurm.warning_seconds,
        "partition": slurm.partition,
        "account": slurm.account,
        "constraint": slurm.constraint,
        "stderr_to_stdout": True,
        # Without the first a job outlives a dead rank. Some srun versions don't inherit the second.
        "srun_args": ["--kill-on-bad-exit=1", f"--cpus-per-task={slurm.cpus_per_gpu}"],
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
    if extra.keys() & {"gres", "gpus"}:
        del parameters["gpus_per_node"]
    return parameters | {"additional_parameters": {"requeue": True, **extra}}


def _script(submission: Submission, slurm: SlurmConfig) -> str:
    """submitit shows a script only by submitting it."""
    command = shlex.join([*_PYTHON, "-u", "-m", "submitit.core._submit", str(submission.path)])
    return _make_sbatch_string(command, submission.path, **_parameters(submission, slurm))


def _run_here(submission: Submission, slurm: SlurmConfig) -> NoReturn:
    """Under torchrun, since submitit's local executor would let the ranks outlive a dead one."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node"]
    job = ["--no-python", *_PYTHON, "-m", "vitscale.cluster.job", str(submission.path)]
    path = os.pathsep.join(filter(None, [str(submission.code), os.environ.get("PYTHONPATH")]))
    command = [*_PYTHON, *torchrun, str(slurm.ranks_per_node), *job]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": path})
