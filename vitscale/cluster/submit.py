"""On the login node: check everything, freeze the code, and queue the job."""

import logging
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from vitscale.cluster.queue import PYTHON, enqueue, sbatch_script
from vitscale.cluster.submission import Submission
from vitscale.config import Config
from vitscale.config.slurm import SlurmConfig
from vitscale.errors import UserError
from vitscale.training.folder import RunFolder
from vitscale.training.lock import refuse_if_held
from vitscale.training.plan import make_plan
from vitscale.training.resuming import check_resumable

log = logging.getLogger(__name__)


def submit(config: Config, slurm: SlurmConfig) -> None:
    planned = RunFolder(Path(config.output or "runs/NEW").expanduser().absolute())
    _check(config, slurm, planned)
    if slurm.dry_run:
        print(sbatch_script(Submission(planned.slurm / "NEW"), slurm))
        return

    submission = Submission.create(RunFolder.create(config.output), config, slurm)
    if slurm.local:
        _run_here(submission, slurm)
    try:
        job_id = enqueue(submission, slurm)
    except UserError:
        shutil.rmtree(submission.path)
        raise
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
    if earlier and (state := earlier.state_in_queue()):
        raise UserError(f"Job {earlier.job_id} is already {state} for {run.path}. Cancel it first.")
    refuse_if_held(run.lock)
    check_resumable(run, plan)


def _run_here(submission: Submission, slurm: SlurmConfig) -> NoReturn:
    """Under torchrun, since submitit's local executor would let the ranks outlive a dead one."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node"]
    job = ["--no-python", *PYTHON, "-m", "vitscale.cluster.job", str(submission.path)]
    path = os.pathsep.join(filter(None, [str(submission.code), os.environ.get("PYTHONPATH")]))
    command = [*PYTHON, *torchrun, str(slurm.ranks_per_node), *job]
    os.execve(sys.executable, command, os.environ | {"PYTHONPATH": path})
