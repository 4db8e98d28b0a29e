"""The evaluators, a file each, and the list of them that a run's settings ask for."""

from collections.abc import Mapping

from vitscale.config import Config
from vitscale.config.run import Task
from vitscale.data.labels.boxes import Boxes
from vitscale.data.labels.captions import Captions
from vitscale.data.labels.masks import Mask
from vitscale.data.sample import Field
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import UserError
from vitscale.evaluation.evaluators.base import Evaluator, SetEvaluator
from vitscale.evaluation.evaluators.detection import Detection
from vitscale.evaluation.evaluators.fewshot import FewShot
from vitscale.evaluation.evaluators.knn import KNN, LINEAR, Neighbours
from vitscale.evaluation.evaluators.multi_label import MultiLabel
from vitscale.evaluation.evaluators.regression import Regression
from vitscale.evaluation.evaluators.retrieval import Retrieval
from vitscale.evaluation.evaluators.segmentation import Segmentation
from vitscale.evaluation.evaluators.single_label import SingleLabel
from vitscale.evaluation.evaluators.zero_shot import ZeroShot
from vitscale.objectives.spec import spec_of

BY_TASK: dict[Task, type[SetEvaluator]] = {
    "single_label": SingleLabel,
    "multi_label": MultiLabel,
    "regression": Regression,
}
BY_FIELD: dict[type[Field], type[SetEvaluator]] = {
    Mask: Segmentation,
    Boxes: Detection,
    Captions: Retrieval,
}
PROBES = Neighbours, FewShot  # These judge the model's frozen features.
BUILT_IN_METRICS = (
    *(name for kind in (*BY_TASK.values(), *BY_FIELD.values()) for name in kind.names),
    KNN,
    LINEAR,
)


def open_set_evaluators(config: Config, sets: Mapping[str, Dataset]) -> list[SetEvaluator]:
    """Return an evaluator for each validation set: the objective's, its field's or its task's.

    A set whose labels aren't matched to the head is scored by the loss alone.
    """
    spec = spec_of(config)
    of_fields = (BY_FIELD.get(base) for kind in spec.fields.values() for base in type(kind).__mro__)
    custom = spec.evaluator or next(filter(None, of_fields), None)
    if custom and not (isinstance(custom, type) and issubclass(custom, SetEvaluator)):
        raise UserError("Spec.evaluator must be a subclass of vitscale.SetEvaluator.")
    evaluators = []
    for name, samples in sets.items():
        is_matched = samples.outputs == config.model.classes > 0
        kind = custom or (BY_TASK[samples.task] if is_matched else SetEvaluator)
        kind = ZeroShot if config.is_zero_shot(name) else kind
        evaluators.append(kind(name, samples, config))
    return evaluators


def open_probes(config: Config, train: Dataset, val: Dataset | None) -> list[Evaluator]:
    """Return the probes that the settings ask for."""
    return [probe for kind in PROBES if (probe := kind.open(config, train, val))]
