"""What each rank of a submitted job runs."""

import logging
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from vitscale.cluster.submission import Report, Submission
from vitscale.console import exit_with, show_log
from vitscale.errors import Failure, Fault
from vitscale.launcher import placement
from vitscale.training.signals import listening

log = logging.getLogger("vitscale")


def run_job(submission_path: str) -> NoReturn:
    """It ends by exiting: a result that submitit stored would outlast a requeue."""
    # submitit's handlers ignore TERM, and requeue on USR2 before anything is saved.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    submission = Submission(Path(submission_path))
    show_log()
    _keep_compile_caches_on_the_node()
    try:
        with listening():
            _train(submission)
    except Failure as failure:
        if not isinstance(failure, Fault):  # another attempt would end the same way
            submission.record_report(Report(ending="failed", message=str(failure)))
        exit_with(failure)
    sys.exit(0)


def _train(submission: Submission) -> None:
    # Imported late: it takes seconds, in which a signal must not be lost.
    from vitscale.engine.world import device_type, leave_world
    from vitscale.training.loop import pretrain

    job = submission.job
    if job.slurm.gpus_per_node and device_type() != "cuda":
        log.warning("The job asked for GPUs, but torch sees none. It runs on CPUs.")
    outcome = pretrain(job.config)
    if placement().rank == 0:
        submission.record_report(Report(ending=outcome.ending))
    leave_world()


def _keep_compile_caches_on_the_node() -> None:
    """Their defaults can lie in a shared home or TMPDIR, where many nodes would race to write."""
    root = Path(os.environ.get("SLURM_TMPDIR", "/tmp"), f"vitscale-{os.getuid()}")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(root / "inductor")
    os.environ["TRITON_CACHE_DIR"] = str(root / "triton")


if __name__ == "__main__":
    run_job(sys.argv[1])
