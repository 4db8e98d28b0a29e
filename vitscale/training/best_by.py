"""Settling the metric that chooses a run's best checkpoint."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from vitscale.config import Config
from vitscale.config.built_in import BUILT_IN
from vitscale.config.plugins import objective_class
from vitscale.errors import UserError
from vitscale.evaluation.evaluators import BY_TASK, PROBES
from vitscale.evaluation.evaluators.base import Evaluator, SetEvaluator
from vitscale.objectives import Objective
from vitscale.objectives.spec import spec_of
from vitscale.weights.sources import listed

log = logging.getLogger(__name__)


class BestBy(NamedTuple):
    metric: str  # It is empty if nothing may choose among the checkpoints.
    may_be_missing: bool = False  # Only a plug-in's first scores show whether it has the metric.


def settle_best_by(config: Config, evaluators: Sequence[Evaluator], is_test_split: bool) -> BestBy:
    """Take the user's metric, or the objective's, or else the validation set's usual one."""
    of_sets = {each.set_name: each for each in evaluators if isinstance(each, SetEvaluator)}
    usual = objective_class(config).best_by
    is_declared = usual != Objective.best_by
    if not is_declared:
        names = of_sets["val"].names if "val" in of_sets else ()
        usual = (names or BY_TASK[config.data.task or "single_label"].names)[0]
    chosen = (config.eval.best_by or usual).removeprefix("val_")
    is_asked = bool(config.eval.best_by or config.eval.patience)
    if is_test_split and "/" not in chosen and not config.fewshot.val:
        if is_asked:
            raise UserError(
                "data.val has a test split but no validation split, and a score that chooses the "
                "weights is no test. Hold out a validation split or, to choose by the test split "
                "anyway, name its own folder or shards as --data.val."
            )
        log.info("data.val is a test split, so its scores choose no best checkpoint.")
        return BestBy("")

    is_plugin = config.objective.name not in BUILT_IN["objective.name"]
    is_probed = any(chosen.startswith(probe.metric_prefixes) for probe in PROBES)
    is_needed = is_asked or (is_declared and "val" in of_sets)
    best_by = BestBy(chosen, may_be_missing=is_needed and is_plugin and not is_probed)
    if is_asked:
        _refuse_if_unknown(best_by, config, evaluators, of_sets)
    return best_by


def _refuse_if_unknown(
    best_by: BestBy,
    config: Config,
    evaluators: Sequence[Evaluator],
    of_sets: dict[str, SetEvaluator],
) -> None:
    known = {name: each for each in evaluators for name in each.metric_names}
    for name in spec_of(config).metric_names:
        known |= {each.logged_name(name): each for each in of_sets.values()}
    if not known:
        raise UserError("eval.best_by and eval.patience need scores, so give a data.val.")
    name, _, set_name = best_by.metric.partition("/")
    evaluator = known.get(best_by.metric)
    if best_by.may_be_missing and not any(name in kind.names for kind in BY_TASK.values()):
        evaluator = evaluator or of_sets.get(set_name or "val")
    if evaluator is None:
        raise UserError(
            f"The run has no metric {best_by.metric}. Set eval.best_by to one of "
            f"{listed(known, 20)}."
        )
    if config.eval.patience and not evaluator.every:
        raise UserError("eval.patience needs evaluations before the end. Set eval.every.")
