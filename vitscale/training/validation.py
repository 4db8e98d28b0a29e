"""Evaluation in the course of a run. A request to stop doesn't wait for it."""

from collections.abc import Iterator

from vitscale.data.device import Batch
from vitscale.data.loader import Loader
from vitscale.evaluation.accuracy import evaluate
from vitscale.training.setup import Run


def validate(run: Run, step: int) -> dict[str, float]:
    """If it is due, evaluate and record. Returns the metrics, or none."""
    is_due = run.plan.schedule.is_due(run.plan.config.eval.every, step)
    if run.val_loader is None or not is_due or run.consensus.stopping:
        return {}
    run.meter.report(only_skipped=True)  # so that the lines stay in the order of their steps
    classes = run.plan.config.model.classes
    with run.meter.paused():
        tally = evaluate(run.engine, _until_stopped(run, run.val_loader), classes)
        metrics = tally.finish()
        if "ema" in run.engine.state.kinds and not run.consensus.stopping:
            with run.engine.state.using_ema():
                averaged = evaluate(
                    run.engine, _until_stopped(run, run.val_loader), classes
                ).finish()
            metrics |= {f"ema_{name}": averaged[f"val_{name}"] for name in ("top1", "top5", "loss")}
    if run.consensus.stopping:  # it may have been cut short; the resumed run makes up for it
        return {}
    run.bad_images.report_validation(step, tally.bad)
    run.records.write(step, metrics)
    return metrics


def _until_stopped(run: Run, loader: Loader) -> Iterator[Batch]:
    for batch in loader:
        run.consensus.propose()
        yield batch
        run.consensus.agree()
        run.watchdog.progress()
        if run.consensus.stopping:
            return
