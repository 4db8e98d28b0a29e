"""All that can be checked and settled before the ranks meet or the model is built."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property

from vitscale.config import Config, DataConfig
from vitscale.config.layout import Fit, Layout
from vitscale.config.plugins import chosen, needs_labels, objective_class
from vitscale.data.dataset import Dataset
from vitscale.data.doubts import overlaps
from vitscale.data.opening import open_dataset
from vitscale.data.problems import log_remarks, refuse
from vitscale.data.sampling import quotas_of
from vitscale.data.splits import (
    match_to_model,
    open_data,
    open_named_sets,
    task_of,
    too_few,
    training_subset,
    with_classes,
)
from vitscale.data.views import views_of
from vitscale.engine.ds_config import resolve_layout
from vitscale.errors import UserError
from vitscale.evaluation.fewshot import Probe
from vitscale.evaluation.metrics import OURS, TALLIES, of_set
from vitscale.evaluation.neighbours import PROBED, Neighbours
from vitscale.objectives.base import Head, Objective
from vitscale.objectives.supervised import Supervised
from vitscale.optim.base import create_optimizer
from vitscale.training.initial_weights import open_initial_weights, with_head
from vitscale.training.schedule import Schedule
from vitscale.weights.card import ModelCard, Origin
from vitscale.weights.checkpoint import run_checkpoints
from vitscale.weights.sources import listed

log = logging.getLogger(__name__)

_OF_OUR_TRANSFORM = (
    *("crop_scale", "crop_ratio", "crop_by", "crop_padding", "flip"),
    *("vertical_flip", "quarter_turns", "rotation"),
    *("rand_augment", "three_augment", "color_jitter", "erase"),
    *("saturation_jitter", "hue_jitter", "grey", "blur", "solarise"),
)
_OF_SHARDS = ("labels", "val_labels", "label_column", "key_column", "disk_cache")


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
    origin: Origin | None = None  # of the weights that it starts from
    named: dict[str, Dataset] = field(default_factory=dict)  # those of eval.sets
    best_by: str = Objective.best_by

    @property
    def fitted_config(self) -> Config:
        """With the recomputation that was chosen in place of `auto`."""
        return self.fit.applied_to(self.config) if self.fit else self.config

    @property
    def fingerprints(self) -> dict[str, str]:
        return {split: samples.fingerprint for split, samples in self.sets.items()}

    @cached_property
    def inputs(self) -> dict[str, str]:
        """The fingerprints of what the objective reads."""
        return dict(objective_class(self.config).fingerprints(self.config))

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
        origin = open_initial_weights(config.init, config.init_ema, config.output, hints).card
    if origin and config.init and config.model.classes:
        config, class_names = with_head(config, origin, class_names)
    has_classes = needs_labels(config) or head
    named = open_named_sets(
        config if has_classes else config.with_model(num_classes=0), class_names
    )
    log_remarks([], [problem for each in named.values() for problem in overlaps(train, each)])
    warn_about_settings(config)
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
    schedule = Schedule.of(config, len(train) // config.train.batch_size)
    if schedule.warmup > schedule.total:
        log.warning(
            "The warm-up of %d steps outlasts the run of %d.", schedule.warmup, schedule.total
        )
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
        origin=origin.origin if origin else None,
        named=named,
    )
    return replace(spec, best_by=_best_by(spec))


def _best_by(spec: RunSpec) -> str:
    """The user's metric, or the objective's, or the task's usual one."""
    config, objective = spec.config, objective_class(spec.config)
    of_task = TALLIES[spec.val.task if spec.val and spec.scores_classes else task_of(config)].names
    usual = of_task[0] if objective.best_by == Objective.best_by else objective.best_by
    chosen = (config.eval.best_by or usual).removeprefix("val_")
    if not (config.eval.best_by or config.eval.patience):
        return chosen

    def logged(name: str, samples: Dataset) -> dict[str, float]:
        has_classes = spec.scores_classes if name == "val" else samples.outputs
        return of_set(name, dict.fromkeys([*(of_task if has_classes else ()), "loss"], 0.0))

    known = [metric for name, samples in spec.scored.items() for metric in logged(name, samples)]
    known += spec.neighbours.names if spec.neighbours else []
    known += [f"fewshot_{shots}" for shots in config.fewshot.shots if spec.probe]
    if not known:
        raise UserError("eval.best_by and eval.patience need scores, so give a data.val.")
    # An objective's own metrics show only at the first evaluation.
    may_be_own = objective is not Supervised and chosen.partition("/")[0] not in (*OURS, *PROBED)
    if chosen not in known and not may_be_own:
        raise UserError(
            f"The run has no metric {chosen}. Set eval.best_by to one of {listed(known, 20)}."
        )
    if config.eval.patience and not (config.eval.every or chosen.startswith("fewshot_")):
        raise UserError("eval.patience needs evaluations before the end. Set eval.every.")
    return chosen


def _with_own_head(config: Config, head: Head, train: Dataset) -> Config:
    if needs_labels(config):
        try:
            match_to_model(train, head.names, head.classes)
        except UserError as error:
            name = config.objective.name
            raise UserError(
                f"The labels must be of the classes that {name} fixes. {error}"
            ) from error
    activation = config.model.head_activation or head.activation
    return config.with_model(num_classes=head.classes, head_activation=activation)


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


def warn_about_settings(config: Config) -> None:
    if not config.init and (config.finetune.head != "auto" or config.model.freeze is not None):
        log.warning("These settings are for fine-tuning, but there is no --init to start from.")
    if config.optim.timescale and config.optim.schedule != "rsqrt":
        log.warning("optim.timescale is for the rsqrt schedule, and this run ignores it.")
    if config.optim.final_lr and config.optim.schedule == "rsqrt" and not config.train.cooldown:
        log.warning("Without a train.cooldown, rsqrt doesn't end at optim.final_lr.")
    if not config.fewshot.every and (config.fewshot.train or config.fewshot.val):
        log.warning("The few-shot probe has shards, but never runs. Set fewshot.every.")
    if config.optim.final_lr and config.optim.schedule == "constant" and not config.train.cooldown:
        log.warning("Without a train.cooldown, a constant schedule ignores optim.final_lr.")
    if config.model.rope_rescale > 1 and config.model.positions != "rope":
        log.warning("The model has no RoPE, so the run ignores model.rope_rescale.")
    if config.init_ema and not config.init:
        log.warning("Without an --init, the run ignores init_ema.")
    if config.augment.transform:
        _warn_if_set(config, "augment.transform", "augment", _OF_OUR_TRANSFORM)
    if config.data.source not in ("shards", "folders"):
        _warn_if_set(config, f"data.source {config.data.source}", "data", _OF_SHARDS)


def _warn_if_set(config: Config, cause: str, section: str, fields: tuple[str, ...]) -> None:
    own, usual = getattr(config, section), getattr(Config(), section)
    if ignored := [f"{section}.{f}" for f in fields if getattr(own, f) != getattr(usual, f)]:
        log.warning("With %s, the run ignores %s.", cause, ", ".join(ignored))
