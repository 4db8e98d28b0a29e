"""All that can be checked and settled before the ranks meet or the model is built."""

import logging
from dataclasses import dataclass

from vitscale.config import Config
from vitscale.config.fit import Fit
from vitscale.config.layout import Layout
from vitscale.data.classes import with_classes
from vitscale.data.datasets import open_data, too_few
from vitscale.data.problems import refuse
from vitscale.data.samples import Samples
from vitscale.data.subsets import training_subset
from vitscale.engine.ds_config import resolve_layout
from vitscale.errors import UserError
from vitscale.evaluation.fewshot import Probe
from vitscale.training.origin import open_origin, with_head
from vitscale.training.schedule import Schedule
from vitscale.weights.card import ModelCard

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    config: Config  # with the number of classes filled in
    train: Samples
    val: Samples | None
    class_names: list[str] | None
    probe: Probe | None
    schedule: Schedule
    layout: Layout
    fit: Fit | None = None  # once the devices are known

    @property
    def fitted_config(self) -> Config:
        """With the recomputation that was chosen in place of `auto`."""
        return self.fit.applied_to(self.config) if self.fit else self.config

    @property
    def fingerprints(self) -> dict[str, str]:
        splits = {"train": self.train, "val": self.val}
        return {split: samples.fingerprint for split, samples in splits.items() if samples}


def make_plan(config: Config, ranks: int, on_gpu: bool, origin: ModelCard | None = None) -> Plan:
    """`origin` stands for the weights of `init`, if they don't exist yet."""
    train, val = open_data(config.data)
    config = with_classes(config, train, val)
    class_names = train.class_names if config.objective.needs_labels else None
    probe = Probe.open(config, (train, val)) if config.fewshot.every else None
    train = training_subset(train, config.data)
    if config.init and config.objective.needs_labels:
        hints = config.model.model_dump()
        origin = origin or open_origin(config.init, config.init_ema, config.output, hints).card
        config, class_names = with_head(config, origin, class_names)
    _warn_of_slips(config)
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
    return Plan(config, train, val, class_names, probe, schedule, layout)


def _warn_of_slips(config: Config) -> None:
    if not config.init and (config.finetune.head != "auto" or config.model.freeze is not None):
        log.warning("These settings are for fine-tuning, but there is no --init to start from.")
    if config.optim.timescale and config.optim.schedule != "rsqrt":
        log.warning("optim.timescale is for the rsqrt schedule, and this run ignores it.")
    if config.optim.final_lr and config.optim.schedule == "rsqrt" and not config.train.cooldown:
        log.warning("Without a train.cooldown, rsqrt doesn't end at optim.final_lr.")
    if not config.fewshot.every and (config.fewshot.train or config.fewshot.val):
        log.warning("The few-shot probe has shards, but never runs. Set fewshot.every.")
    if config.objective.needs_labels and config.objective.mask_ratio:
        log.warning("A supervised run ignores objective.mask_ratio. See model.patch_dropout.")
    is_zero = (
        config.objective.needs_labels
        and config.model.initialisation == "xavier"
        and config.finetune.head != "keep"
    )
    if config.optim.name == "lamb" and config.optim.weight_decay and is_zero:
        log.warning(
            "LAMB moves a tensor by a share of its own norm, so a new head, which starts at zero, "
            "takes thousands of steps to grow. --model.initialisation normal avoids that."
        )
