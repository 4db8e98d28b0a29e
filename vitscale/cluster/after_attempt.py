"""Run by the batch script once the ranks are gone, however they went: requeue the job, or not."""

import os
import sys
from pathlib import Path

from vitscale.cluster.queue import enqueue
from vitscale.cluster.slurm import job_state, requeue
from vitscale.cluster.submission import Report, Submission
from vitscale.console import exit_with
from vitscale.errors import Failure, UserError
from vitscale.weights.checkpoint import newest_step


def after_attempt(submission: Submission, job_id: str, status: int) -> int:
    """Returns the batch script's exit status."""
    report = submission.report
    if report and report.ending == "finished":
        _queue_followers(submission)
    if report and report.ending != "interrupted":
        return status if report.ending == "failed" else 0
    # It was cancelled, or Slurm is requeueing it already. To requeue a cancelled job revives it.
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
    if not (submission.bad_node_file.exists() and _move_off_bad_node(submission, job_id)):
        print(f"Requeueing job {job_id}.", flush=True)
        requeue(job_id)
    return status


def _queue_followers(submission: Submission) -> None:
    """Slurm's dependencies won't do: a stopped job exits with 0, and a moved one has a new id."""
    for follower in submission.followers:
        if follower.job_id:  # this job was pre-empted just as it ended, and has run again
            continue
        try:
            job_id = enqueue(follower, follower.job.slurm)
            print(f"Submitted job {job_id} for {follower.run.path}.", flush=True)
        except UserError as refusal:
            follower.record_refusal(refusal)
            print(f"{follower.run.path} can't start. {refusal}", flush=True)


def _move_off_bad_node(submission: Submission, job_id: str) -> bool:
    """It takes a new job: a requeued one would likely get the node that it has just freed."""
    node, job = submission.bad_node_file.read_text(), submission.job
    slurm = job.slurm.avoiding(node, after_job=job_id)
    try:
        successor = enqueue(submission, slurm)
    except UserError as refusal:  # the cluster may be too small without that node
        print(f"A GPU failed on {node}, but the job can't do without it. {refusal}", flush=True)
        return False
    submission.record_job(job.model_copy(update={"slurm": slurm}))
    print(f"A GPU failed on {node}. Job {successor} goes on without that node.", flush=True)
    return True


if __name__ == "__main__":
    submission_path, ranks_status = sys.argv[1:]
    try:
        submission = Submission(Path(submission_path))
        sys.exit(after_attempt(submission, os.environ["SLURM_JOB_ID"], int(ranks_status)))
    except Failure as failure:
        exit_with(failure)
