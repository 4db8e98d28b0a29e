"""What an objective needs of a run: its views and fields, its classes, and how it is judged."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from vitscale.config import Config
from vitscale.config.built_in import BUILT_IN
from vitscale.config.plugins import find, objective_class
from vitscale.config.section import Section
from vitscale.data.pipeline.fields import check_augmentation
from vitscale.data.pipeline.views import View
from vitscale.data.sample import Field
from vitscale.errors import UserError
from vitscale.model import Network
from vitscale.weights.card import Origin

log = logging.getLogger(__name__)


class FixedClasses(NamedTuple):
    """Classes that come from the objective and not from the data, as a teacher's do."""

    num_classes: int
    names: list[str] | None = None
    activation: str | None = None  # It takes the values of model.head_activation.
    advice: str = ""  # It tells a user whose labels are of other classes what to do.


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What `Objective.spec` returns. Every part is optional."""

    views: Sequence[View] = ()
    """The crops of each sample, which arrive as `batch.views`. Unset: the run's usual crop."""
    fields: Mapping[str, Field] = field(default_factory=dict)
    """What each sample has besides its image and label. They arrive as `batch.fields`."""
    needs_labels: bool | None = None
    """Whether every sample must have a label. Unset: the class's attribute of that name."""
    tasks: Collection[str] = ("single_label",)
    """The values of data.task that the loss can take."""
    classes: FixedClasses | None = None
    """The model's classes, if they aren't the data's. Any labels are matched to them."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Settings that the run must take, by dotted name, such as model.num_classes."""

    evaluator: Any = None
    """The subclass of SetEvaluator that scores each validation set. Unset: that of data.task."""
    metric_names: Sequence[str] = ()
    """The metrics that `score` gives, so that a mistyped eval.best_by is refused at once."""
    collapse: Callable[[Mapping[str, float]], str | None] = lambda metrics: None
    """A function that describes a collapse in a step's metrics. A lasting one ends the run."""

    initialise: Callable[[Network], object] = lambda model: None
    """A function that alters a new model's weights, before --init or a checkpoint is loaded."""
    needs_prepare: Callable[[int], bool] = lambda micro_batch_size: True
    """A function that says whether `prepare` must run at a given micro-batch size."""
    repeats_forward: bool = False
    """Whether `prepare` runs the model if there are several micro-steps. The planner counts it."""
    batch_bytes: int = 0
    """The memory that the loss takes for the global batch, whatever the micro-batch."""
    fingerprints: Callable[[], Mapping[str, str]] = dict
    """A function that fingerprints the files that the objective reads. A resume checks them."""
    taught_by: Sequence[Origin] = ()
    """The origins of the objective's teachers, for the trained model's card."""
    note: str = ""
    """What a user should know to read the run's scores. It is logged at the start."""

    @property
    def data_has_classes(self) -> bool:
        """Whether the model's classes are those of the labels, or of a field such as a mask."""
        return bool(self.needs_labels) or any(kind.has_classes for kind in self.fields.values())


def spec_of(config: Config) -> Spec:
    """Return the objective's spec, with its defaults filled in. Raise if it can't run."""
    objective, name = objective_class(config), config.objective.name
    spec = objective.spec(config)
    if not isinstance(spec, Spec):
        raise UserError(f"{objective.__name__}.spec must return a vitscale.Spec.")
    needs_labels = objective.needs_labels if spec.needs_labels is None else spec.needs_labels
    spec = replace(spec, views=spec.views or [View.of(config)], needs_labels=needs_labels)

    if config.model.head and name in BUILT_IN["objective.name"]:
        _check_head(config)
    check_augmentation(spec.fields, spec.views[0].augment)
    if config.augment.mixup or config.augment.cutmix:
        turn_off = "Set augment.mixup and augment.cutmix to 0"
        if len(spec.views) > 1:
            raise UserError(
                f"The objective {name} has several views, which can't be mixed. {turn_off}."
            )
        if needs_labels and not objective.mixes_labels:
            raise UserError(
                f"The objective {name} would get mixed images with one label each. {turn_off}, or "
                "have it declare mixes_labels."
            )
    return spec


def _check_head(config: Config) -> None:
    """Refuse a built-in objective that doesn't know the outputs of the model's head."""
    head = config.model.head
    if (wanted := find("model.head", str(head)).objective) != config.objective.name:
        raise UserError(f"The head {head} is trained with --objective.name {wanted}.")


def refuse_obstacles(objective: str, obstacles: Mapping[str, object]) -> None:
    """Raise for the first of the described conflicts whose value is true."""
    for obstacle, is_present in obstacles.items():
        if is_present:
            raise UserError(f"The objective {objective} doesn't go with {obstacle}.")


def views_of(config: Config) -> Sequence[View]:
    return spec_of(config).views


def fitted_to_objective(config: Config) -> Config:
    """Return the config with the model's classes and the other settings that the objective fixes.

    If the objective needs labels, call it once data.task is known.
    """
    name, task = config.objective.name, config.data.task or "single_label"
    spec = spec_of(config.with_data(task=task))
    if spec.needs_labels and task not in spec.tasks:
        needed = " or ".join(spec.tasks).replace("single_label", "one class for each image")
        raise UserError(f"The objective {name} needs {needed}, but data.task is {task}.")
    if spec.classes:
        activation = config.model.head_activation or spec.classes.activation
        config = config.with_model(num_classes=spec.classes.num_classes, head_activation=activation)
    elif not spec.data_has_classes:
        config = config.with_model(num_classes=0)
    changed = []
    for setting, value in spec.settings.items():
        section_name, _, key = setting.partition(".")
        section = getattr(config, section_name, None)
        if not isinstance(section, Section) or not hasattr(section, key):
            raise UserError(f"The objective {name} sets {setting}, but there is no such setting.")
        if getattr(section, key) != value:
            config = config.model_copy(
                update={section_name: section.model_copy(update={key: value})}
            )
            changed.append(f"{setting} {value}")
    if changed:
        cause = f"the objective {name}" if task == "single_label" else f"data.task {task}"
        log.info("For %s, the run takes %s.", cause, " and ".join(changed))
    return config
