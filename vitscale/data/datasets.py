"""A run's training and validation samples."""

import logging

import numpy as np

from vitscale.config import DataConfig
from vitscale.data.demo import demo_folders
from vitscale.data.problems import Problem, first_few
from vitscale.data.samples import Samples

log = logging.getLogger(__name__)

_UNDECODABLE_SHARE, _UNDECODABLE_COUNT = 0.01, 10
_NEIGHBOURS_COMPARED = 100_000


def open_data(data: DataConfig) -> tuple[Samples, Samples | None]:
    """Raises if a shard is unfit. What doesn't stop training is logged."""
    if not data.train:
        log.info("No --data.train was given, so this is the demo: a small set of drawn shapes.")
        train_folder, val_folder = map(str, demo_folders())
        data = data.model_copy(update={"train": (train_folder,), "val": (val_folder,)})
    train, val = open_sets(data, strict=True)
    _log(notes(train, val), train.problems + (val.problems if val else []) + doubts(train, val))
    return train, val


def open_evaluation_data(data: DataConfig) -> Samples:
    if not data.train:  # then a table must label this set, since it can be for no other
        data = data.model_copy(update={"val_labels": data.val_labels or data.labels})
    val = Samples(data.val, data, "val")
    _log(val.notes, val.problems)
    return val


def open_sets(data: DataConfig, strict: bool) -> tuple[Samples, Samples | None]:
    train = Samples(data.train, data, "train", strict)
    return train, Samples(data.val, data, "val", strict) if data.val else None


def notes(train: Samples, val: Samples | None) -> list[str]:
    if val is None:
        return train.notes
    return [f"Training: {n}" for n in train.notes] + [f"Validation: {n}" for n in val.notes]


def doubts(train: Samples, val: Samples | None) -> list[Problem]:
    """What is allowed, but seldom meant."""
    found = []
    if val and (shared := train.shards_shared_with(val)):
        found.append(
            f"{len(shared):,} shards, such as {shared[0]}, are both trained and validated on."
        )
    if train.data.run_length > 1 and _is_sorted_by_class(train):
        found.append(
            "The training shards are sorted by class, so with data.run_length a batch holds few "
            "classes. `vitscale pack` shuffles them."
        )
    return [Problem(message, stops_training=False) for message in found]


def too_few(samples: int, batch_size: int) -> list[Problem]:
    message = (
        f"The training data has {samples:,} samples, fewer than train.batch_size {batch_size:,}. "
        "Lower the batch size."
    )
    return [Problem(message)] if samples < batch_size else []


def undecodable_allowed(train: Samples) -> int:
    """In one epoch."""
    if (share := train.data.max_undecodable) is None:
        return max(int(_UNDECODABLE_SHARE * len(train)), _UNDECODABLE_COUNT)
    return int(share * len(train) + 1e-9)  # 0.29 * 100 is just under 29


def _is_sorted_by_class(samples: Samples) -> bool:
    labels, counts = samples.rows["label"][:_NEIGHBOURS_COMPARED], samples.index.summary.counts
    if len(counts) < 2:
        return False
    by_chance = np.square(np.array(counts) / len(samples)).sum()
    return bool((labels[1:] == labels[:-1]).mean() > (1 + by_chance) / 2)


def _log(remarks: list[str], warnings: list[Problem]) -> None:
    for remark in remarks:
        log.info("%s", remark)
    for warning in first_few(warnings):
        log.warning("%s", warning)
