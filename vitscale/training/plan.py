"""All that can be checked and settled before the ranks meet or the model is built."""

import logging
from dataclasses import dataclass

from vitscale.config import Config
from vitscale.config.fit import Fit
from vitscale.config.layout import Layout
from vitscale.data.demo import demo_folders
from vitscale.data.labels import with_classes
from vitscale.data.samples import Samples
from vitscale.engine.ds_config import resolve_layout
from vitscale.errors import UserError
from vitscale.training.schedule import Schedule

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    config: Config  # with the number of classes filled in
    train: Samples
    val: Samples | None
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


def make_plan(config: Config, ranks: int, on_gpu: bool) -> Plan:
    train, val = _open_data(config)
    config = with_classes(config, train, val)
    if len(train) < config.train.batch_size:
        raise UserError(
            f"The training data has {len(train):,} samples, fewer than train.batch_size "
            f"{config.train.batch_size:,}. Lower the batch size."
        )
    schedule = Schedule.of(config, len(train) // config.train.batch_size)
    if schedule.warmup > schedule.total:
        log.warning(
            "The warm-up of %d steps outlasts the run of %d.", schedule.warmup, schedule.total
        )
    layout = resolve_layout(config, ranks, on_gpu, schedule.warmup, schedule.total)
    return Plan(config, train, val, schedule, layout)


def _open_data(config: Config) -> tuple[Samples, Samples | None]:
    if config.is_demo:
        log.info("No --data.train was given, so this is the demo: a small set of drawn shapes.")
        train_folder, val_folder = demo_folders()
        return Samples([str(train_folder)]), Samples([str(val_folder)])
    train = Samples(config.data.train)
    val = Samples(config.data.val) if config.data.val else None
    if val and (shared := set(train.shards) & set(val.shards)):
        log.warning(
            "%d shards, such as %s, are both trained and validated on.", len(shared), min(shared)
        )
    return train, val
