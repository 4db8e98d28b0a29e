"""Run by the batch script once the ranks are gone, however they went: requeue the job, or not."""

import os
import sys
from pathlib import Path

from vitscale.cluster.slurm import job_state, requeue
from vitscale.cluster.submission import Report, Submission
from vitscale.console import exit_with
from vitscale.errors import Failure
from vitscale.weights.checkpoint import list_checkpoints, step_of


def after_attempt(submission: Submission, job_id: str, status: int) -> int:
    """Returns the batch script's exit status."""
    report = submission.report
    if report and report.ending != "interrupted":
        return status if report.ending == "failed" else 0
    # It was cancelled, or Slurm is requeueing it already. To requeue a cancelled job revives it.
    if job_state(job_id) != "RUNNING":
        return status

    if report is None:
        steps = map(step_of, list_checkpoints(submission.run.checkpoints))
        crashes = submission.count_crash(max(steps, default=0))
        print(f"The ranks crashed or stalled, with status {status}.", flush=True)
        if crashes >= submission.job.slurm.max_crashes:
            message = (
                f"{crashes} attempts in a row crashed with no new checkpoint. "
                f"Mend what the logs in {submission.path} show, then submit again."
            )
            submission.record_report(Report(ending="failed", message=message))
            raise Failure(message)
    print(f"Requeueing job {job_id}.", flush=True)
    requeue(job_id)
    return status


if __name__ == "__main__":
    submission_path, ranks_status = sys.argv[1:]
    try:
        submission = Submission(Path(submission_path))
        sys.exit(after_attempt(submission, os.environ["SLURM_JOB_ID"], int(ranks_status)))
    except Failure as failure:
        exit_with(failure)
