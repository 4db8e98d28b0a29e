"""Decides whether to requeue a job. The batch script runs this once the ranks have exited."""

import os
import re
import sys
from pathlib import Path

from vitscale.cluster.job import ATTEMPT_MARKER
from vitscale.cluster.queue import enqueue
from vitscale.cluster.slurm import job_state, requeue
from vitscale.cluster.submission import Report, Submission
from vitscale.errors import Failure, UserError, explaining_failures
from vitscale.runtime.console import exit_with
from vitscale.weights.checkpoint import newest_step

# Illegal memory accesses, failed assertions and lack of memory are left out: code causes them.
_HARDWARE_FAULT = re.compile(
    "uncorrectable (ECC|NVLink) error|fallen off the bus|GPU is lost|or a hardware error"
    "|No CUDA (device|GPUs)|no CUDA-capable device|CUDA-capable device.* busy or unavailable"
    "|CUDA driver initialization failed|system not yet initialized"
    "|CUDA (driver )?(error: )?unknown error",
    re.IGNORECASE,
)


def after_attempt(submission: Submission, job_id: str, status: int) -> int:
    """Requeue the job if it was interrupted or crashed. Return the batch script's exit status."""
    report = submission.report
    if report and report.ending == "finished":
        _queue_followers(submission)
    if report and report.ending != "interrupted":
        return status if report.ending == "failed" else 0
    # The job was cancelled, or Slurm is requeueing it already. A requeue would undo a cancel.
    if job_state(job_id) != "RUNNING":
        return status

    if report is None:
        crashes = submission.count_crash(newest_step(submission.run.checkpoints) or 0)
        print(f"The ranks crashed or stalled, with status {status}.", flush=True)
        if crashes >= submission.job.slurm.max_crashes:
            message = (
                f"{crashes} attempts in a row crashed with no new checkpoint. "
                f"Fix what the logs in {submission.path} show, then submit again."
            )
            submission.record_report(Report(ending="failed", message=message))
            raise Failure(message)
    node = find_bad_node(submission, job_id) if report is None else None
    if not (node and _resubmit_without(node, submission, job_id)):
        print(f"Requeueing job {job_id}.", flush=True)
        requeue(job_id)
    return status


def _queue_followers(submission: Submission) -> None:
    """Queue the runs that start from this run's final weights.

    Slurm's dependencies can't do this: a stopped job also exits with 0, and a job that moves off a
    bad node gets a new id.
    """
    for follower in submission.followers:
        if follower.job_id:  # This job was pre-empted just as it ended, and has run again.
            continue
        try:
            job_id = enqueue(follower, follower.job.slurm)
            print(f"Submitted job {job_id} for {follower.run.path}.", flush=True)
        except UserError as refusal:
            follower.record_refusal(refusal)
            print(f"{follower.run.path} can't start. {refusal}", flush=True)


def find_bad_node(submission: Submission, job_id: str) -> str | None:
    """Return the node whose log shows a hardware fault in the latest attempt, or None.

    The logs are the only evidence, since NCCL's watchdog aborts a rank before Python can react.
    """
    for log in sorted(submission.path.glob(f"{job_id}_*_log.out"), key=os.path.getmtime):
        _, found, attempt = log.read_text(errors="replace").rpartition(ATTEMPT_MARKER)
        if found and _HARDWARE_FAULT.search(attempt):
            return attempt.partition("\n")[0]
    return None


def _resubmit_without(node: str, submission: Submission, job_id: str) -> bool:
    """Submit a new job that avoids `node`, which a requeue would reuse. Return True on success."""
    job = submission.job
    slurm = job.slurm.avoiding(node, after_job=job_id)
    try:
        successor = enqueue(submission, slurm)
    except UserError as refusal:  # The cluster may be too small without that node.
        print(f"A GPU failed on {node}, but the job can't do without it. {refusal}", flush=True)
        return False
    submission.record_job(job.model_copy(update={"slurm": slurm}))
    print(f"A GPU failed on {node}. Job {successor} goes on without that node.", flush=True)
    return True


if __name__ == "__main__":
    submission_path, ranks_status = sys.argv[1:]
    try:
        with explaining_failures():
            submission = Submission(Path(submission_path))
            sys.exit(after_attempt(submission, os.environ["SLURM_JOB_ID"], int(ranks_status)))
    except Failure as failure:
        exit_with(failure)
