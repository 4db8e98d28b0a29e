"""All that can be checked and settled before the ranks meet or the model is built."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property

from vitscale.config import Config, DataConfig, dotted_settings
from vitscale.config.built_in import BUILT_IN
from vitscale.config.intent import with_fitting_warmup, without_idle_settings
from vitscale.config.layout import Fit, Layout
from vitscale.config.plugins import chosen, needs_labels, objective_class
from vitscale.data.pipeline.views import views_of
from vitscale.data.problems import refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.opening import open_dataset
from vitscale.data.sets.sampling import quotas_of
from vitscale.data.sets.splits import (
    match_to_model,
    open_data,
    open_named_sets,
    task_of,
    too_few,
    with_classes,
)
from vitscale.data.sets.subsets import training_subset
from vitscale.data.sets.vetting import vet
from vitscale.engine.ds_config import resolve_layout
from vitscale.errors import UserError
from vitscale.evaluation.fewshot import Probe
from vitscale.evaluation.metrics import OURS, TALLIES, of_set
from vitscale.evaluation.neighbours import PROBED, Neighbours
from vitscale.objectives.base import Head, Objective
from vitscale.optim.base import create_optimizer
from vitscale.training.initial_weights import open_initial_weights, with_head
from vitscale.training.plugin_code import code_fingerprints
from vitscale.training.schedule import Schedule
from vitscale.weights.best import FEW_SHOT, Yardstick
from vitscale.weights.card import ModelCard, ScoredOn, describe_model
from vitscale.weights.checkpoint import PRECISION, Header, run_checkpoints, starting_checkpoint
from vitscale.weights.sources import listed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunSpec:
    config: Config  # with the number of classes filled in
    train: Dataset
    val: Dataset | None
    class_names: list[str] | None
    probe: Probe | None
    schedule: Schedule
    layout: Layout
    fit: Fit | None = None  # once the devices are known
    neighbours: Neighbours | None = None
    scores_classes: bool = True  # the validation labels are the head's classes
    earlier: ModelCard | None = None  # of the weights that it starts from
    named: dict[str, Dataset] = field(default_factory=dict)  # those of eval.sets
    best_by: str = Objective.best_by  # empty if nothing may choose among the checkpoints
    may_lack_best_by: bool = False  # only the objective's first scores will tell

    @property
    def fitted_config(self) -> Config:
        """With the recomputation that was chosen in place of `auto`."""
        return self.fit.applied_to(self.config) if self.fit else self.config

    @property
    def fingerprints(self) -> dict[str, str]:
        return {split: samples.fingerprint for split, samples in self.sets.items()}

    @cached_property
    def inputs(self) -> dict[str, str]:
        """What bears on the result besides the settings and the data."""
        of_objective = objective_class(self.config).fingerprints(self.config)
        return {**of_objective, **code_fingerprints(self.config), PRECISION: self.layout.precision}

    @property
    def scored_sets(self) -> dict[str, str]:
        """The fingerprints of the sets that only score the run."""
        fingerprints = {name: samples.fingerprint for name, samples in self.named.items()}
        if self.probe:
            fingerprints[FEW_SHOT] = self.probe.fingerprint
        return fingerprints

    @property
    def yardstick(self) -> Yardstick:
        fingerprints = self.fingerprints | self.scored_sets
        return Yardstick.of(self.best_by, dotted_settings(self.config), fingerprints)

    @property
    def scored_on(self) -> ScoredOn:
        if "val" in self.config.eval.seen:
            return "training"
        return "test" if self.val and self.val.source.is_test_split else "validation"

    @property
    def card(self) -> ModelCard:
        card = describe_model(self.config, self.class_names, self.earlier)
        teachers = objective_class(self.config).taught_by(self.config)
        new = [origin for origin in teachers if origin not in card.origins]
        return card.model_copy(update={"taught_by": [*card.taught_by, *new]})

    def vet_data(self) -> None:
        """Refuse images or a teacher that would make the result wrong. One rank does it."""
        refuse(vet(self.train, self.scored, self.config.eval.seen))
        if self.probe and (self.config.fewshot.train or self.config.fewshot.val):
            self.probe.vet(self.config.eval.seen)
        _ = self.inputs

    @cached_property
    def files(self) -> dict[str, list[tuple[str, int, str]]]:
        as_matched = needs_labels(self.config)
        return {split: samples.files(as_matched) for split, samples in self.sets.items()}

    @property
    def sets(self) -> dict[str, Dataset]:
        return {"train": self.train} | ({"val": self.val} if self.val else {})

    @property
    def scored(self) -> dict[str, Dataset]:
        return ({"val": self.val} if self.val else {}) | self.named


def make_spec(
    config: Config,
    ranks: int,
    on_gpu: bool,
    origin: ModelCard | None = None,
    sets: tuple[Dataset, Dataset | None] | None = None,
) -> RunSpec:
    """`origin` stands for the weights of `init`, if they don't exist yet. `sets` may be open."""
    checkpoint = starting_checkpoint(config.output, config.checkpoint.branch_from)
    begun = checkpoint.header.all_settings if checkpoint else {}
    config = without_idle_settings(config, begun)
    train, val = sets or open_data(config.data)
    if head := objective_class(config).fixed_head(config):
        config = _with_own_head(config, head, train)
    config = with_classes(config, train, val, has_begun=bool(run_checkpoints(config.output)))
    class_names = train.class_names if needs_labels(config) else None
    probe = Probe.open(config, (train, val)) if config.fewshot.every else None
    neighbours, scores_classes = Neighbours.open(config, train, val), needs_labels(config)
    class_names = class_names or (head.names if head else None)
    if head and val and not scores_classes and (matched := _matched_to(head, val.data)):
        val, scores_classes = matched, True
    train = training_subset(train, config.data)
    quotas_of(train, config.data)
    if config.init and not origin:
        hints = config.model.model_dump()
        source = open_initial_weights(config.init, config.init_ema, config.output, hints)
        source.require_finished("--init")
        origin = source.card
    if origin and config.init and config.model.classes:
        config, class_names = with_head(config, origin, class_names)
    if checkpoint and not class_names:
        class_names = _names_as_begun(checkpoint.header, config, train)
    has_classes = needs_labels(config) or head
    named = open_named_sets(
        config if has_classes else config.with_model(num_classes=0), class_names
    )
    create_optimizer(config.optim).check(config)
    views_of(config)
    is_mixed = config.augment.mixup or config.augment.cutmix
    if is_mixed and needs_labels(config) and not objective_class(config).mixes_labels:
        raise UserError(
            f"The objective {config.objective.name} would get mixed images with one label each. "
            "Set augment.mixup and augment.cutmix to 0, or have it declare mixes_labels."
        )
    for sink in chosen(config, "log.sinks").values():
        sink.check(config)
    refuse(too_few(len(train), config.train.batch_size))
    steps_per_epoch = len(train) // config.train.batch_size
    config = with_fitting_warmup(config, steps_per_epoch, begun)
    schedule = Schedule.of(config, steps_per_epoch)
    if schedule.cooldown and schedule.cooldown_start < schedule.warmup:
        raise UserError(
            f"The warm-up of {schedule.warmup:,} steps and the cool-down of {schedule.cooldown:,} "
            f"don't both fit in the run's {schedule.total:,}. Shorten train.cooldown."
        )
    layout = resolve_layout(config, ranks, on_gpu, schedule.warmup, schedule.total)
    spec = RunSpec(
        *(config, train, val, class_names, probe, schedule, layout),
        neighbours=neighbours,
        scores_classes=scores_classes,
        earlier=checkpoint.header.card if checkpoint else origin,
        named=named,
    )
    return _with_best_by(spec)


def _names_as_begun(header: Header, config: Config, train: Dataset) -> list[str] | None:
    """The same data keeps the checkpoint's class names, though its own list may be gone."""
    has_names = header.card.class_names and header.card.model.classes == config.model.classes
    return (
        header.card.class_names if has_names and header.data["train"] == train.fingerprint else None
    )


def _with_best_by(spec: RunSpec) -> RunSpec:
    """Settle the metric: the user's, or the objective's, or the task's usual one."""
    config, objective = spec.config, objective_class(spec.config)
    of_task = TALLIES[spec.val.task if spec.val and spec.scores_classes else task_of(config)].names
    usual = of_task[0] if objective.best_by == Objective.best_by else objective.best_by
    chosen = (config.eval.best_by or usual).removeprefix("val_")
    is_asked = bool(config.eval.best_by or config.eval.patience)
    is_built_in = config.objective.name in BUILT_IN["objective.name"]
    if spec.scored_on == "test" and "/" not in chosen and not config.fewshot.val:
        if is_asked:
            raise UserError(
                "data.val has a test split but no validation split, and a score that chooses the "
                "weights is no test. Hold out a validation split or, to choose by the test split "
                "anyway, name its own folder or shards as --data.val."
            )
        log.info("data.val is a test split, so its scores choose no best checkpoint.")
        return replace(spec, best_by="")
    is_probed = chosen in PROBED or chosen.startswith("fewshot_")
    is_declared = objective.best_by != Objective.best_by and bool(spec.val)
    may_lack = (is_asked or is_declared) and not (is_built_in or is_probed)
    spec = replace(spec, best_by=chosen, may_lack_best_by=may_lack)
    if not is_asked:
        return spec

    of_objective = "loss", *objective.metric_names

    def logged(name: str, samples: Dataset) -> dict[str, float]:
        has_classes = spec.scores_classes if name == "val" else samples.outputs
        return of_set(name, dict.fromkeys([*(of_task if has_classes else ()), *of_objective], 0.0))

    known = [metric for name, samples in spec.scored.items() for metric in logged(name, samples)]
    known += spec.neighbours.names if spec.neighbours else []
    known += [f"fewshot_{shots}" for shots in spec.probe.config.shots] if spec.probe else []
    if not known:
        raise UserError("eval.best_by and eval.patience need scores, so give a data.val.")
    name, _, scored = chosen.partition("/")
    may_be_own = may_lack and name not in OURS and (scored or "val") in spec.scored
    if chosen not in known and not may_be_own:
        raise UserError(
            f"The run has no metric {chosen}. Set eval.best_by to one of {listed(known, 20)}."
        )
    if config.eval.patience and not (config.eval.every or chosen.startswith("fewshot_")):
        raise UserError("eval.patience needs evaluations before the end. Set eval.every.")
    return spec


def _with_own_head(config: Config, head: Head, train: Dataset) -> Config:
    if needs_labels(config):
        try:
            match_to_model(train, head.names, head.classes)
        except UserError as error:
            raise UserError(_of_other_classes(config, head, train, error)) from error
    activation = config.model.head_activation or head.activation
    return config.with_model(num_classes=head.classes, head_activation=activation)


def _of_other_classes(config: Config, head: Head, train: Dataset, error: UserError) -> str:
    """A class list can mend only a set that has as many classes as the head, and no list yet."""
    name, own = config.objective.name, train.class_names
    message = f"The labels must be of the {head.classes:,} classes that {name} fixes."
    if own and (len(own) != head.classes or train.data.classes):
        message += (
            f" They are of {len(own):,}, such as {listed(set(own) - {*(head.names or ())}, 3)}."
        )
    else:
        message += f" {error}"
    if name == "distill":
        message += (
            " For other classes, set --objective.match features, or --objective.label_weight 0, "
            "or fine-tune the teacher on them first."
        )
    return message


def _matched_to(head: Head, data: DataConfig) -> Dataset | None:
    """The validation set once more, since a probe numbers its classes as the training set's."""
    val = open_dataset(data.val, data, "val")
    try:
        has_several = val.task == "multi_label" and head.activation == "sigmoid"
        match_to_model(val, head.names, head.classes, val.task if has_several else "single_label")
    except UserError as error:
        log.info("There will be no top-1. %s", str(error).partition("\n")[0])
        return None
    return val
