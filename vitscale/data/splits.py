"""A run's training and validation sets: opening them, their one class list, and subsets."""

import logging

import numpy as np

from vitscale.config import Config, DataConfig
from vitscale.config.plugins import objective_class
from vitscale.data.dataset import Dataset, open_dataset
from vitscale.data.demo import demo_folders
from vitscale.data.labels import Labels
from vitscale.data.order import Order, keyed_seed
from vitscale.data.problems import Problem, first_few, refuse
from vitscale.errors import UserError

log = logging.getLogger(__name__)

_UNDECODABLE_FRACTION, _UNDECODABLE_COUNT = 0.01, 10
_LABELS_COMPARED = 100_000
_FEW_CLASSES = 100


def open_data(data: DataConfig) -> tuple[Dataset, Dataset | None]:
    """Raises if a shard is unfit. What doesn't stop training is logged."""
    if not data.train and data.source != "shards":
        raise UserError(f"data.source is {data.source}, so give it data.train to read.")
    if not data.train:
        log.info("No --data.train was given, so this is the demo: a small set of drawn shapes.")
        train_folder, val_folder = map(str, demo_folders())
        data = data.model_copy(update={"train": (train_folder,), "val": (val_folder,)})
    train, val = open_sets(data, strict=True)
    _log(
        data_notes(train, val), train.problems + (val.problems if val else []) + doubts(train, val)
    )
    return train, val


def open_evaluation_data(data: DataConfig) -> Dataset:
    if not data.train:  # then a table must label this set, since it can be for no other
        data = data.model_copy(update={"val_labels": data.val_labels or data.labels})
    val = open_dataset(data.val, data, "val")
    _log(val.notes, val.problems)
    return val


def open_sets(data: DataConfig, strict: bool) -> tuple[Dataset, Dataset | None]:
    train = open_dataset(data.train, data, "train", strict)
    return train, open_dataset(data.val, data, "val", strict) if data.val else None


def data_notes(train: Dataset, val: Dataset | None) -> list[str]:
    if val is None:
        return train.notes
    return [f"Training: {n}" for n in train.notes] + [f"Validation: {n}" for n in val.notes]


def doubts(train: Dataset, val: Dataset | None) -> list[Problem]:
    """What is allowed, but seldom meant."""
    found = train.source.doubts(val.source) if val else []
    if train.data.run_length > 1 and _is_sorted_by_class(train):
        message = (
            "The training shards are sorted by class, so with data.run_length a batch holds few "
            "classes. `vitscale pack` shuffles them."
        )
        found.append(Problem(message, stops_training=False))
    return found


def too_few(samples: int, batch_size: int) -> list[Problem]:
    message = (
        f"The training data has {samples:,} samples, fewer than train.batch_size {batch_size:,}. "
        "Lower the batch size."
    )
    return [Problem(message)] if samples < batch_size else []


def undecodable_allowed(train: Dataset) -> int:
    """In one epoch."""
    if (fraction := train.data.max_undecodable) is None:
        return max(int(_UNDECODABLE_FRACTION * len(train)), _UNDECODABLE_COUNT)
    return int(fraction * len(train) + 1e-9)  # 0.29 * 100 is just under 29


def _is_sorted_by_class(samples: Dataset) -> bool:
    _, counts = np.unique(
        samples.labels(slice(None, None, 1 + len(samples) // _LABELS_COMPARED)), return_counts=True
    )
    if len(counts) < 2:
        return False
    labels = samples.labels(slice(_LABELS_COMPARED))
    by_chance = np.square(counts / counts.sum()).sum()
    return bool((labels[1:] == labels[:-1]).mean() > (1 + by_chance) / 2)


def _log(remarks: list[str], warnings: list[Problem]) -> None:
    for remark in remarks:
        log.info("%s", remark)
    for warning in first_few(warnings):
        log.warning("%s", warning)


# One class list for training and validation, with every label checked against it.

_GIVE_A_LIST = "Give the classes' names, one on each line, as data.classes."


def with_classes(config: Config, train: Dataset, val: Dataset | None) -> Config:
    """`config` with the number of classes filled in. Raises unless every sample has a class."""
    if (own := objective_class(config).classes(config)) is not None:
        return config.with_model(num_classes=own)
    classes, problems = settle_classes(train, val, config.model.num_classes)
    refuse(problems)
    _log([], problems)
    return config.with_model(num_classes=classes)


def settle_classes(
    train: Dataset, val: Dataset | None, num_classes: int | None
) -> tuple[int, list[Problem]]:
    """Number `val`'s classes as `train`'s. Returns how many there are, and what is wrong."""
    names, problems = train.class_names, train.label_problems
    if num_classes:
        classes, source = num_classes, "model.num_classes"
    elif names:
        classes, source = len(names), "the training data's class list"
    else:
        classes, source = int(train.classes.numbers.max()) + 1, "the training data's highest label"

    if names and classes < len(names):
        problems.append(
            Problem(
                f"Labels are out of range: the training data has {len(names):,} classes, but "
                f"model.num_classes is {classes:,}. Raise it, or leave it unset."
            )
        )
    else:
        problems += _out_of_range(train.classes, classes, source)
    if not (num_classes or names or problems):
        problems += _mostly_empty(train.classes, classes)
    if val is None:
        return classes, problems
    val.classes.read_like(train.classes)
    conflicts = train.source.conflicts_with(val.source)
    if not any(problem.stops_training for problem in problems) and not val.label_problems:
        problems += _match(val.classes, names, classes, "the training data")
        problems += _out_of_range(val.classes, classes, source)
    return classes, conflicts + problems + val.label_problems


def match_to_model(val: Dataset, names: list[str] | None, classes: int) -> list[str]:
    """Number `val`'s classes as a model's, and return the names. Raises if they don't fit."""
    refuse(val.label_problems)
    if names and val.class_names and not set(names) & set(val.class_names):
        if val.data.classes and len(val.class_names) == classes:  # the user has given the order
            return val.class_names
        raise UserError(
            f"The model's classes have names such as {names[0]!r}, and the data's such as "
            f"{val.class_names[0]!r}. List the data's in the model's order, as data.classes."
        )
    refuse(_match(val.classes, names, classes, "the model") + val.label_problems)
    refuse(_out_of_range(val.classes, classes, "the model"))
    own_names = val.class_names if len(val.class_names or ()) == classes else None
    return names or own_names or list(map(str, range(classes)))


def _match(val: Labels, names: list[str] | None, classes: int, owner: str) -> list[Problem]:
    if names and val.class_names:
        val.renumber(names, owner)
    elif names and all(map(str.isdecimal, names)) and list(map(int, names)) != [*range(len(names))]:
        message = f"In {owner}, classes are named by numbers, so a validation label could be a "
        return [Problem(f"{message}class's name or its place in the list. {_GIVE_A_LIST}")]
    elif val.class_names and all(map(str.isdecimal, val.class_names)):
        val.number_by_name()
    elif val.class_names and len(val.class_names) != classes:
        return [
            Problem(
                f"The validation data names {len(val.class_names):,} classes, but {owner} "
                f"has only numbers, for {classes:,}. {_GIVE_A_LIST}"
            )
        ]
    return []


def _mostly_empty(labels: Labels, classes: int) -> list[Problem]:
    used = len(np.unique(labels.numbers)) - 1
    if classes <= max(10 * used, _FEW_CLASSES):
        return []
    highest = int(labels.numbers.argmax())
    message = (
        f"has the label {labels.written[highest]}, which makes a head of {classes:,} classes, of "
        f"which only {used:,} have a sample. Fix the label, or else set model.num_classes."
    )
    return [labels.blame(highest, message)._replace(stops_training=False)]


def _out_of_range(labels: Labels, classes: int, source: str) -> list[Problem]:
    return [
        labels.blame(
            place,
            f"has the label {labels.written[place]}, which is out of range: {source} gives "
            f"{classes:,} classes. Fix the label, or set model.num_classes.",
        )
        for place in np.flatnonzero(labels.numbers >= classes).tolist()
    ]


# Seeded parts of a set: a fraction of it, or so many samples of each class.


def training_subset(train: Dataset, data: DataConfig) -> Dataset:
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


def places_in_class(samples: Dataset, seed: int) -> np.ndarray:
    """For each sample, how many of its class come before it in a shuffled order."""
    shuffled = _shuffled(len(samples), seed, len(samples))
    by_class = shuffled[np.argsort(samples.labels(shuffled), kind="stable")]
    labels, places = samples.labels(by_class), np.empty(len(samples), np.int32)
    places[by_class] = np.arange(len(samples)) - np.searchsorted(labels, labels)
    return places


def warn_of_small_classes(samples: Dataset, wanted: int) -> None:
    counts = np.bincount(samples.labels(np.arange(len(samples))))
    if small := np.count_nonzero(counts[counts < wanted]):
        log.warning("%d classes have fewer than %d images, and give all they have.", small, wanted)


def _shuffled(samples: int, seed: int, count: int) -> np.ndarray:
    return Order(samples, 1, keyed_seed("subset", seed)).samples_at(0, np.arange(count))
