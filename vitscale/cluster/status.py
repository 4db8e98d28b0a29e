"""Reads how far a run has got, from its folder and from Slurm."""

from dataclasses import dataclass
from pathlib import Path

from vitscale.cluster.submission import Submission
from vitscale.errors import UserError
from vitscale.store.metrics_file import read_metrics
from vitscale.store.run_folder import Divergence, RunFolder, RunInfo
from vitscale.training.lock import live_owner
from vitscale.weights.best import best_of_run
from vitscale.weights.checkpoint import read_headers


@dataclass(frozen=True)
class Status:
    state: (
        str  # Slurm's state if it has the job, else WAITING, RUNNING, FINISHED, FAILED or STOPPED.
    )
    message: str | None
    job_id: str | None
    step: int
    total_steps: int | None
    images_per_s: float | None
    seconds_left: float | None
    checkpoint_step: int | None
    best_step: int | None
    best_top1: float | None
    best_metric: str | None  # The run's eval.best_by, which is top1 for a classifier.
    best_score: float | None
    best_is_ema: bool
    milestones: list[int]


def read_status(path: Path) -> Status:
    run = RunFolder(path)
    submission = Submission.latest(run)
    if not (submission or run.lock.is_dir() or run.holds_a_run):
        raise UserError(f"{path} is not a run folder. Give the --output of a run.")
    info = RunInfo.read_if_sound(run.info)
    latest = next((line for line in read_metrics(run.metrics) if "loss" in line), {})
    headers = read_headers(run.checkpoints)
    saved = max(headers, default=None)
    best = best_of_run(headers)

    step, speed = max(latest.get("step", 0), saved or 0), latest.get("images_per_s")
    finished = run.model.exists() and (info is None or step >= info.total_steps)
    state, message = _state(run, submission, finished)
    seconds_left = info.steps_left_like(step) * info.batch_size / speed if info and speed else None
    return Status(
        state=state,
        message=message,
        job_id=submission.job_id if submission else None,
        step=step,
        total_steps=info.total_steps if info else None,
        images_per_s=speed,
        seconds_left=seconds_left,
        checkpoint_step=saved,
        best_step=best.step if best else None,
        best_top1=best.score if best and best.score_name == "top1" else None,
        best_metric=best.score_name if best else None,
        best_score=best.score if best else None,
        best_is_ema=bool(best and best.score_is_ema),
        milestones=[step for step, header in headers.items() if header.is_milestone],
    )


def _state(run: RunFolder, submission: Submission | None, finished: bool) -> tuple[str, str | None]:
    """Return the run's state, and a message that explains it if there is one."""
    if submission and (state := submission.state_in_queue()):
        return state, None
    if owner := live_owner(run.lock):
        return "RUNNING", owner
    if run.divergence.exists():
        divergence = Divergence.read_if_sound(run.divergence)
        return "FAILED", divergence.message if divergence else "The run has diverged."
    if finished:
        return "FINISHED", None
    report = submission.report if submission else None
    if report and report.ending == "failed":
        return "FAILED", report.message
    if submission and not (submission.job_id or report) and (earlier := submission.job.after):
        return "WAITING", f"for {earlier} to finish"
    return "STOPPED", None
