"""Asks Slurm about a job. submitit would ask sacct, which knows nothing without accounting."""

import subprocess
import time

from vitscale.errors import Fault

_PAUSES = (0, 1, 2, 4, 8, 15)  # Seconds before each try. A busy controller often times out.


def job_state(job_id: str) -> str | None:
    """Return the job's state, such as PENDING or RUNNING, or None once it has left the queue."""
    for pause in _PAUSES:
        time.sleep(pause)
        state = _run_with_retries("squeue", "--noheader", "--format=%T", f"--jobs={job_id}")
        if state != "SIGNALING":  # SIGNALING hides the real state while a signal is on its way.
            break
    return state or None


def requeue(job_id: str) -> None:
    _run_with_retries("scontrol", "requeue", job_id)


def _run_with_retries(*command: str) -> str:
    for pause in _PAUSES:
        time.sleep(pause)
        try:
            answer = subprocess.run(command, capture_output=True, text=True)
        except OSError as error:
            raise Fault(f"Can't run {command[0]}: {error.strerror}. Put Slurm on PATH.") from error
        if answer.returncode == 0 or "Invalid job id" in answer.stderr:
            return answer.stdout.strip()
    raise Fault(f"`{' '.join(command)}` keeps failing: {answer.stderr.strip()}")
