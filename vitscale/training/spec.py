"""All that can be checked and settled before the ranks meet or the model is built."""

import logging
from dataclasses import dataclass
from functools import cached_property

from vitscale.config import Config, DataConfig
from vitscale.config.layout import Fit, Layout
from vitscale.config.plugins import chosen, needs_labels, objective_class
from vitscale.data.dataset import Dataset, open_dataset
from vitscale.data.problems import refuse
from vitscale.data.splits import match_to_model, open_data, too_few, training_subset, with_classes
from vitscale.data.views import views_of
from vitscale.engine.ds_config import resolve_layout
from vitscale.errors import UserError
from vitscale.evaluation.fewshot import Probe
from vitscale.evaluation.neighbours import Neighbours
from vitscale.objectives.base import Head
from vitscale.optim.base import create_optimizer
from vitscale.training.initial_weights import open_initial_weights, with_head
from vitscale.training.schedule import Schedule
from vitscale.weights.card import ModelCard, Origin

log = logging.getLogger(__name__)

_OF_OUR_TRANSFORM = (
    *("crop_scale", "crop_ratio", "crop_by", "crop_padding", "flip"),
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


def make_spec(config: Config, ranks: int, on_gpu: bool, origin: ModelCard | None = None) -> RunSpec:
    """`origin` stands for the weights of `init`, if they don't exist yet."""
    train, val = open_data(config.data)
    if head := objective_class(config).head(config):
        config = _with_own_head(config, head, train)
    config = with_classes(config, train, val)
    class_names = train.class_names if needs_labels(config) else None
    probe = Probe.open(config, (train, val)) if config.fewshot.every else None
    neighbours, scores_classes = Neighbours.open(config, train, val), needs_labels(config)
    class_names = class_names or (head.names if head else None)
    if head and val and not scores_classes and (matched := _matched_to(head, val.data)):
        val, scores_classes = matched, True
    train = training_subset(train, config.data)
    if config.init and not origin:
        hints = config.model.model_dump()
        origin = open_initial_weights(config.init, config.init_ema, config.output, hints).card
    if origin and config.init and config.model.classes:
        config, class_names = with_head(config, origin, class_names)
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
    return RunSpec(
        *(config, train, val, class_names, probe, schedule, layout),
        neighbours=neighbours,
        scores_classes=scores_classes,
        origin=origin.origin if origin else None,
    )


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
        match_to_model(val, head.names, head.classes)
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
    if config.data.source != "shards":
        _warn_if_set(config, f"data.source {config.data.source}", "data", _OF_SHARDS)


def _warn_if_set(config: Config, cause: str, section: str, fields: tuple[str, ...]) -> None:
    own, usual = getattr(config, section), getattr(Config(), section)
    if ignored := [f"{section}.{f}" for f in fields if getattr(own, f) != getattr(usual, f)]:
        log.warning("With %s, the run ignores %s.", cause, ", ".join(ignored))
