"""Asking Slurm about a job. submitit asks sacct, which knows nothing without accounting."""

import shutil
import subprocess

from vitscale.errors import Fault


def job_state(job_id: str) -> str | None:
    """Such as PENDING or RUNNING; None once the job has left the queue."""
    if not shutil.which("squeue"):
        return None
    answer = _ask("squeue", "--noheader", "--format=%T", f"--jobs={job_id}")
    if answer.returncode and "Invalid job id" not in answer.stderr:
        raise Fault(f"squeue failed: {answer.stderr.strip()}")
    return answer.stdout.strip() or None


def requeue(job_id: str) -> None:
    answer = _ask("scontrol", "requeue", job_id)
    if answer.returncode:
        raise Fault(f"Can't requeue job {job_id}: {answer.stderr.strip()}. Submit it again.")


def _ask(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True)
