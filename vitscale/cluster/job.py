"""The entry point of each rank of a submitted job."""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from vitscale.cluster.submission import Report, Submission
from vitscale.config.plugins import complete, import_copies_from
from vitscale.errors import Failure, Fault, explaining_failures
from vitscale.runtime.console import exit_with, show_log
from vitscale.runtime.launcher import no_usable_gpu, placement
from vitscale.runtime.processes import listening, one_command
from vitscale.store.access import keep_compile_caches_private

_SECONDS_TO_REQUEUE = 30
ATTEMPT_MARKER = "vitscale: an attempt begins on node "


def run_job(submission_path: str) -> NoReturn:
    """Train, then exit. On a return, submitit would store a result that outlasts a requeue."""
    # submitit's handlers ignore TERM, and requeue on USR2 before anything is saved.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    submission = Submission(Path(submission_path))
    show_log()
    if node := os.environ.get("SLURMD_NODENAME"):  # `after_attempt` finds the node in the log.
        print(ATTEMPT_MARKER + node, flush=True)
    try:
        _exit_ahead_of_the_time_limit(submission.job.slurm.warning)
        with listening(), explaining_failures(), one_command(submission.job.submitted_ns):
            keep_compile_caches_private()
            _train(submission)
    except Failure as failure:
        if not isinstance(failure, Fault):  # Another attempt would end the same way.
            submission.record_report(Report(ending="failed", message=str(failure)))
        exit_with(failure)
    sys.exit(0)


def _train(submission: Submission) -> None:
    job = submission.job
    needs_gpus = job.slurm.gpus_per_node and not job.slurm.local
    if needs_gpus:  # DS_ACCELERATOR may be left over from a trial on the login node.
        os.environ.pop("DS_ACCELERATOR", None)

    # These imports take seconds, so they come after the signal handlers are in place.
    from vitscale.engine.world import device_type, leave_world
    from vitscale.training.loop import pretrain

    if needs_gpus and device_type() != "cuda":
        raise no_usable_gpu("To train on CPUs, set slurm.gpus_per_node to 0.")
    import_copies_from(submission.plugins)
    outcome = pretrain(complete(job.config))
    if placement().rank == 0:
        submission.record_report(Report(ending=outcome.ending))
    leave_world()


def _exit_ahead_of_the_time_limit(warning_seconds: int) -> None:
    """Start a thread that exits if saving takes too long after Slurm's warning signal.

    A job that exits can still be requeued, but one that reaches TIMEOUT can't.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)  # A handler wouldn't run while the main thread is stuck.
    seconds = max(warning_seconds - _SECONDS_TO_REQUEUE, warning_seconds / 2)

    def watch() -> None:
        while os.read(reader, 1)[0] != signal.SIGUSR2:
            pass
        time.sleep(seconds)
        message = f"error: not saved {seconds:g} s after the warning. Raise slurm.warning_seconds."
        print(message, file=sys.stderr, flush=True)
        os._exit(1)

    threading.Thread(target=watch, name="time limit", daemon=True).start()


if __name__ == "__main__":
    run_job(sys.argv[1])
