"""Running a run's evaluators when they are due. A request to stop doesn't wait for them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import torch

from vitscale.data.sample import Batch
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import UserError
from vitscale.evaluation.evaluators.base import Evaluator, Runner, SetEvaluator
from vitscale.training.setup import Run
from vitscale.weights.sources import listed

_COUNTS = "samples", "undecodable"  # They are logged beside the scores, but aren't scores.


class _Stopping(Exception):
    """All ranks raise it after the same batch, once they have agreed to stop."""


def validate(run: Run, step: int) -> dict[str, float]:
    """Run the evaluators that are due after this step, and record and return their metrics."""
    due = [each for each in run.spec.evaluators if run.spec.schedule.is_due(each.every, step)]
    if not due or run.consensus.stopping:
        return {}
    run.meter.report(only_skipped=True)  # This keeps the lines in the order of their steps.
    run.records.progress.activity = "evaluating"
    of_sets = [each for each in due if isinstance(each, SetEvaluator)]
    run.engine.train(False)
    try:
        with run.meter.paused(), torch.no_grad():
            metrics = _evaluate(run, of_sets) | _evaluate_average(run, of_sets)
            metrics |= _evaluate(run, [each for each in due if each not in of_sets])
    except _Stopping:
        metrics = {}  # The resumed run makes up for this evaluation.
    run.engine.train(True)
    if metrics:
        for evaluator in of_sets:
            run.bad_images.report_validation(step, evaluator)
        run.records.write(step, metrics)
    run.records.progress.activity = ""
    return metrics


def require_best_by(run: Run) -> None:
    """Score one batch, to learn before the first step whether a plug-in gives the chosen metric."""
    metric, _, set_name = run.spec.best_by.partition("/")
    runner = _runner(run, lambda samples: islice(run.val_loaders[samples], 1))
    run.engine.train(False)
    with torch.no_grad():
        logged = run.spec.set_evaluators[set_name or "val"].run(runner)
    run.engine.train(True)
    known = set(map(_metric_in, logged)) - set(_COUNTS)
    if metric not in known:
        raise UserError(
            f"The run has no metric {metric}. Set eval.best_by to one of {listed(known, 20)}."
        )


def _runner(run: Run, batches: Callable[[Dataset], Iterator[Batch]]) -> Runner:
    return Runner(
        run.engine, batches, run.world, run.engine.layout.stage == 3, run.objective.model.text
    )


def _evaluate(run: Run, evaluators: Sequence[Evaluator]) -> dict[str, float]:
    runner = _runner(run, partial(_until_stopped, run))
    return {name: value for each in evaluators for name, value in each.run(runner).items()}


def _evaluate_average(run: Run, evaluators: Sequence[SetEvaluator]) -> dict[str, float]:
    """Score the moving average of the weights, if the run keeps one."""
    if not evaluators or "ema" not in run.engine.state.kinds:
        return {}
    with run.engine.state.using_ema():
        try:
            metrics = _evaluate(run, evaluators)
        except _Stopping:
            metrics = {}
    if run.consensus.stopping:  # The trained weights are back in place by now.
        raise _Stopping
    scores = (name for name in metrics if _metric_in(name) not in _COUNTS)
    return {name.replace("val_", "ema_", 1): metrics[name] for name in scores}


def _metric_in(logged_name: str) -> str:
    """Return top1 for val_top1/NAME."""
    return logged_name.removeprefix("val_").partition("/")[0]


def _until_stopped(run: Run, samples: Dataset) -> Iterator[Batch]:
    for batch in run.val_loaders[samples]:
        run.consensus.propose()
        yield batch
        run.consensus.agree()
        run.watchdog.progress()
        if run.consensus.stopping:
            raise _Stopping
