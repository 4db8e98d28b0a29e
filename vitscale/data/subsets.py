"""Seeded parts of a set: a share of it, or so many samples of each class."""

import logging

import numpy as np

from vitscale.config import DataConfig
from vitscale.data.order import Order, keyed_seed
from vitscale.data.samples import Samples
from vitscale.errors import UserError

log = logging.getLogger(__name__)


def training_subset(train: Samples, data: DataConfig) -> Samples:
    if data.subset:
        count = round(data.subset * len(train))
        chosen = np.sort(_shuffled(len(train), data.subset_seed, count))
    elif data.images_per_class:
        if train.label_problems:
            raise UserError(f"data.images_per_class needs labels. {train.label_problems[0]}")
        warn_of_small_classes(train, data.images_per_class)
        chosen = np.flatnonzero(places_in_class(train, data.subset_seed) < data.images_per_class)
    else:
        return train
    log.info("Training on a subset: %s of %s samples.", f"{len(chosen):,}", f"{len(train):,}")
    return train.subset(chosen)


def places_in_class(samples: Samples, seed: int) -> np.ndarray:
    """For each sample, how many of its class come before it in a shuffled order."""
    shuffled = _shuffled(len(samples), seed, len(samples))
    by_class = shuffled[np.argsort(samples.labels(shuffled), kind="stable")]
    labels, places = samples.labels(by_class), np.empty(len(samples), np.int32)
    places[by_class] = np.arange(len(samples)) - np.searchsorted(labels, labels)
    return places


def warn_of_small_classes(samples: Samples, wanted: int) -> None:
    counts = np.bincount(samples.labels(np.arange(len(samples))))
    if small := np.count_nonzero(counts[counts < wanted]):
        log.warning("%d classes have fewer than %d images, and give all they have.", small, wanted)


def _shuffled(samples: int, seed: int, count: int) -> np.ndarray:
    return Order(samples, 1, keyed_seed("subset", seed)).samples_at(0, np.arange(count))
