"""Checks for labels and orders that are rarely intended, and are refused by default."""

from itertools import combinations

import numpy as np

from vitscale.config.built_in import BUILT_IN
from vitscale.credentials import redact
from vitscale.data.problems import Problem
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.mixture import sources_of
from vitscale.data.sources.base import DataSource
from vitscale.data.sources.field_stores import PairedStore

_LABELS_COMPARED = 100_000


def too_few(samples: int, batch_size: int) -> list[Problem]:
    message = (
        f"The training data has {samples:,} samples, fewer than train.batch_size {batch_size:,}. "
        "Lower the batch size."
    )
    return [Problem(message)] if samples < batch_size else []


def unshuffled_runs(train: Dataset, run_length: int) -> list[Problem]:
    message = (
        "The training shards are sorted by class, so with data.run_length a batch would hold few "
        "classes. Shuffle them with `vitscale pack`, or set --data.run_length 1."
    )
    return [Problem(message)] if run_length > 1 and _is_sorted_by_class(train) else []


def files_in_common(train: Dataset, val: Dataset) -> int:
    """Count the validation samples that are in the very files of the training data."""
    return sum(_overlap(source, val.source) for source in sources_of(train))


def _overlap(first: DataSource, second: DataSource) -> int:
    return first.shared_with(second) if type(first) is type(second) else 0


def table_conflicts(train: Dataset, val: Dataset | None) -> list[Problem]:
    """Find table rows that match images in two sets, which would give one the wrong labels."""
    sources, spec = sources_of(train) + ([val.source] if val else []), train.spec
    labelled = [(source, *source.table_rows) for source in sources if source.table_rows]
    if spec.table and not labelled and sources[1:] and spec.source in BUILT_IN["data.source"]:
        return [Problem(f"The table {redact(spec.table)} names none of the images.")]
    for (first, table, rows), (second, other_table, other_rows) in combinations(labelled, 2):
        shared = int((rows & other_rows).sum()) if table == other_table else 0
        if shared and not _overlap(first, second):
            both = (
                "both a training and a validation image. Give the validation data a table of its "
                "own, as data.val_labels."
                if second.role == "val"
                else f"an image of both {first.file_of(0)} and {second.file_of(0)}. Pack each set "
                "with its own labels first."
            )
            return [Problem(f"{shared:,} rows of {table} name {both}")]
    return []


def _is_sorted_by_class(samples: Dataset) -> bool:
    stride = 1 + len(samples) // _LABELS_COMPARED
    _, counts = np.unique(samples.classes_of(slice(None, None, stride)), return_counts=True)
    if len(counts) < 2:
        return False
    labels = samples.classes_of(slice(_LABELS_COMPARED))
    by_chance = np.square(counts / counts.sum()).sum()
    return bool((labels[1:] == labels[:-1]).mean() > (1 + by_chance) / 2)


def odd_classes(train: Dataset, may_be_one: bool, is_packed: bool = False) -> list[Problem]:
    """Find a single class, or about as many as there are images. `pack` only warns of them."""
    if train.task != "single_label" or len(train) < 2:
        return []
    (used,) = train.class_counts().nonzero()
    fix = "Is it the right folder, field or column?"
    if len(used) == 1:
        name = train.classes.name(used[0])
        message = f"All {len(train):,} training images have one class, {name!r}, so nothing can be"
        return [Problem(f"{message} learned from them alone. {fix}", stops_training=not may_be_one)]
    is_stated = train.spec.task or train.spec.classes
    if len(used) > max(0.9 * len(train), 4) and not is_stated:
        message = (
            f"The {len(train):,} training images have {len(used):,} classes, about one each. {fix} "
            "If so, set --data.task single_label, or for values to predict, regression."
        )
        return [Problem(message, stops_training=not is_packed)]
    return []


def paired_twice(train: Dataset, val: Dataset | None) -> list[Problem]:
    """Find annotations that are paired with different images in two sets."""
    stores = [part for each in (train, val) if each and each.store for part in each.store.parts]
    paired = [store for store in stores if isinstance(store, PairedStore)]
    for first, second in combinations(paired, 2):
        (shared,) = np.isin(second.chosen, first.chosen[first.chosen >= 0]).nonzero()
        if first.place != second.place or not len(shared):
            continue
        is_same_kind = type(first.source) is type(second.source)
        if len(shared) > (first.source.shared_with(second.source) if is_same_kind else 0):
            noun, name = second.noun, second.name(shared[0])
            fix = f"Give the validation data {noun}s of its own, as --data.val_labels."
            fix = fix if second.source.role == "val" else f"Pack each set with its {noun}s first."
            sets = f"{first.source.file_of(0)} and of {second.source.file_of(0)}"
            return [Problem(f"The {noun} {name} fits an image of {sets}. {fix}")]
    return []
