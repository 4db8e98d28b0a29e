"""Evaluation in the course of a run. A request to stop doesn't wait for it."""

from collections.abc import Iterator

import torch

from vitscale.data.device import Batch
from vitscale.data.loader import Loader
from vitscale.evaluation.accuracy import Tally, evaluate
from vitscale.evaluation.fewshot import as_metrics, extract
from vitscale.training.setup import Run


def validate(run: Run, step: int) -> dict[str, float]:
    """Evaluate and probe, whichever is due, and record. Returns the metrics, or none."""
    config, schedule = run.plan.config, run.plan.schedule
    evaluates = run.val_loader is not None and schedule.is_due(config.eval.every, step)
    probes = run.plan.probe is not None and schedule.is_due(config.fewshot.every, step)
    if not (evaluates or probes) or run.consensus.stopping:
        return {}
    run.meter.report(only_skipped=True)  # so that the lines stay in the order of their steps
    run.engine.train(False)
    with run.meter.paused(), torch.no_grad():
        tally = _evaluate(run) if evaluates else None
        metrics = tally.finish() | _of_average(run) if tally else {}
        if probes and not run.consensus.stopping:
            metrics |= _few_shot(run)
    run.engine.train(True)
    if run.consensus.stopping:  # it may have been cut short; the resumed run makes up for it
        return {}
    run.bad_images.report_validation(step, tally.bad if tally else ())
    run.records.write(step, metrics)
    return metrics


def _evaluate(run: Run) -> Tally:
    assert run.val_loader
    return evaluate(run.engine, _until_stopped(run, run.val_loader), run.plan.config.model.classes)


def _of_average(run: Run) -> dict[str, float]:
    if "ema" not in run.engine.state.kinds or run.consensus.stopping:
        return {}
    with run.engine.state.using_ema():
        metrics = _evaluate(run).finish()
    names = (name for name in ("top1", "top5", "loss") if f"val_{name}" in metrics)
    return {f"ema_{name}": metrics[f"val_{name}"] for name in names}


def _few_shot(run: Run) -> dict[str, float]:
    assert run.plan.probe
    features = []
    for loader in run.probe_loaders:
        features.append(extract(run.engine, _until_stopped(run, loader)))
        if run.consensus.stopping:
            return {}
    return as_metrics(run.plan.probe.accuracies(*features))


def _until_stopped(run: Run, loader: Loader) -> Iterator[Batch]:
    for batch in loader:
        run.consensus.propose()
        yield batch
        run.consensus.agree()
        run.watchdog.progress()
        if run.consensus.stopping:
            return
