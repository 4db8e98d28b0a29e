"""Subsets of a set: a fraction of it, some samples from each class, or those in a list."""

import logging
from dataclasses import replace

import numpy as np

from vitscale.config import DataConfig
from vitscale.data.io.arrays import in_parts
from vitscale.data.labels.join import NoRow, join_list
from vitscale.data.problems import Problem
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.order import Order
from vitscale.errors import UserError
from vitscale.rng import keyed_seed

log = logging.getLogger(__name__)


def training_subset(train: Dataset, data: DataConfig) -> Dataset:
    if data.subset:
        count = round(data.subset * len(train))
        chosen = np.sort(_shuffled(len(train), data.subset_seed, count))
    elif data.images_per_class:
        if fatal := [problem for problem in train.label_problems if problem.stops_training]:
            raise UserError(f"data.images_per_class needs labels. {fatal[0]}")
        train.require_one_class("data.images_per_class")
        counts = train.class_counts()
        if small := np.count_nonzero(counts[counts < data.images_per_class]):
            log.info(
                "%d classes are smaller than data.images_per_class, and are taken whole.", small
            )
        chosen = np.flatnonzero(places_in_class(train, data.subset_seed) < data.images_per_class)
    else:
        return train
    log.info("Training on a subset: %s of %s samples.", f"{len(chosen):,}", f"{len(train):,}")
    return train.subset(chosen)


def listed_subset(samples: Dataset, image_list: str) -> Dataset:
    """Return the samples of shards that a list names."""
    if samples.has_field_classes:
        raise UserError(
            f"A list can't choose among shards of {samples.spec.store}. Give it to `vitscale pack` "
            "as --list, with the folder of images."
        )
    spec, names = samples.spec, [samples.source.name_of(n) for n in range(len(samples))]
    listing = join_list(spec.locate(image_list), spec.columns.key, names, samples.file_of(0))
    problems = [Problem(listing.lack)] if listing.lack else []
    problems += [
        Problem(str(row), samples.file_of(sample), samples.key(sample))
        for sample, row in enumerate(listing.rows)
        if not isinstance(row, str | NoRow)
    ]
    listed = samples.subset(np.flatnonzero(listing.is_listed))
    return replace(listed, problems=listed.problems + problems, notes=[*listed.notes, listing.note])


def places_in_class(samples: Dataset, seed: int) -> np.ndarray:
    """Return for each sample how many of its class come before it in a shuffled order."""
    shuffled = _shuffled(len(samples), seed, len(samples))
    by_class = shuffled[np.argsort(samples.classes_of(shuffled), kind="stable")]
    labels, ranks = samples.classes_of(by_class), np.empty(len(samples), np.int32)
    ranks[by_class] = np.arange(len(samples)) - np.searchsorted(labels, labels)
    return ranks


def _shuffled(samples: int, seed: int, count: int) -> np.ndarray:
    order, chosen = Order(samples, 1, keyed_seed("subset", seed)), np.arange(count)
    for part in in_parts(chosen):
        part[:] = order.samples_at(0, part)
    return chosen
