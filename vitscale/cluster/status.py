"""How far a run has got, from its folder and from Slurm."""

from dataclasses import dataclass
from pathlib import Path

from vitscale.cluster.submission import Submission
from vitscale.errors import UserError
from vitscale.run_folder import Extent, RunFolder, newest_first
from vitscale.training.lock import live_owner
from vitscale.weights.checkpoint import newest_step, read_best, read_milestones


@dataclass(frozen=True)
class Status:
    state: str  # Slurm's while it has the job, or WAITING, RUNNING, FINISHED, FAILED or STOPPED
    message: str | None
    job_id: str | None
    step: int
    total_steps: int | None
    images_per_s: float | None
    seconds_left: float | None
    checkpoint_step: int | None
    best_step: int | None
    best_top1: float | None
    best_metric: str | None  # the objective's choice, which is top1 for a classifier
    best_score: float | None
    milestones: list[int]


def read_status(path: Path) -> Status:
    run = RunFolder(path)
    submission = Submission.latest(run)
    if not (submission or run.lock.is_dir()):
        raise UserError(f"{path} is not a run folder. Give the --output of a run.")
    extent = Extent.model_validate_json(run.extent.read_bytes()) if run.extent.exists() else None
    latest = next((line for _, line in newest_first(run.metrics) if "loss" in line), {})
    saved = newest_step(run.checkpoints)
    best = read_best(run.checkpoints)

    step, speed = max(latest.get("step", 0), saved or 0), latest.get("images_per_s")
    finished = extent is not None and step == extent.total_steps and run.model.exists()
    state, message = _state(run, submission, finished)
    return Status(
        state=state,
        message=message,
        job_id=submission.job_id if submission else None,
        step=step,
        total_steps=extent.total_steps if extent else None,
        images_per_s=speed,
        seconds_left=extent.steps_left_like(step) * extent.batch_size / speed
        if extent and speed
        else None,
        checkpoint_step=saved,
        best_step=best.step if best else None,
        best_top1=best.score if best and best.score_name == "top1" else None,
        best_metric=best.score_name if best else None,
        best_score=best.score if best else None,
        milestones=read_milestones(run.checkpoints),
    )


def _state(run: RunFolder, submission: Submission | None, finished: bool) -> tuple[str, str | None]:
    if submission and (state := submission.state_in_queue()):
        return state, None
    if owner := live_owner(run.lock):
        return "RUNNING", owner
    if finished:
        return "FINISHED", None
    report = submission.report if submission else None
    if report and report.ending == "failed":
        return "FAILED", report.message
    if submission and not (submission.job_id or report) and (earlier := submission.job.after):
        return "WAITING", f"for {earlier} to finish"
    return "STOPPED", None
