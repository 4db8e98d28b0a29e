"""A run's training and validation sets: opening them, their one class list, and subsets."""

import logging
import re

import numpy as np

from vitscale.config import Config, DataConfig
from vitscale.config.plugins import objective_class
from vitscale.config.run import Task, by_name
from vitscale.data.labels.classes import Labels
from vitscale.data.labels.tables import titles_a_label
from vitscale.data.problems import Problem, log_remarks, refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.label_checks import odd_classes, table_conflicts, unshuffled_runs
from vitscale.data.sets.opening import open_dataset
from vitscale.data.sources.demo import demo_folders
from vitscale.errors import UserError

log = logging.getLogger(__name__)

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
    refuse(unshuffled_runs(train))
    log_remarks(data_notes(train, val), train.problems + (val.problems if val else []))
    return train, val


def open_evaluation_data(data: DataConfig) -> Dataset:
    if not data.train:  # then a table must label this set, since it can be for no other
        data = data.model_copy(update={"val_labels": data.val_labels or data.labels})
    val = open_dataset(data.val, data, "val")
    log_remarks(val.notes, val.problems)
    return val


def open_named_sets(config: Config, class_names: list[str] | None) -> dict[str, Dataset]:
    """Matched to the model's classes. data.labels isn't theirs: they may use the same keys."""
    tables, sets = by_name(config.eval.set_labels), {}
    for name, paths in by_name(config.eval.sets).items():
        table = tables.get(name, [None])[-1]
        own = {"val": paths, "labels": None, "val_labels": table, "val_list": None}
        try:
            sets[name] = samples = open_dataset(paths, config.with_data(**own).data, "val")
            log_remarks([f"{name}: {note}" for note in samples.notes], samples.problems)
            if config.model.classes:
                match_to_model(samples, class_names, config.model.classes, task_of(config))
        except UserError as error:
            reason = re.sub(r"\bdata\.(val_)?labels\b", f"eval.set_labels {name}=FILE", str(error))
            raise type(error)(f"The set {name} of eval.sets can't be scored. {reason}") from error
    return sets


def open_sets(data: DataConfig, strict: bool) -> tuple[Dataset, Dataset | None]:
    train = open_dataset(data.train, data, "train", strict)
    return train, open_dataset(data.val, data, "val", strict) if data.val else None


def data_notes(train: Dataset, val: Dataset | None) -> list[str]:
    if val is None:
        return train.notes
    return [f"Training: {n}" for n in train.notes] + [f"Validation: {n}" for n in val.notes]


def too_few(samples: int, batch_size: int) -> list[Problem]:
    message = (
        f"The training data has {samples:,} samples, fewer than train.batch_size {batch_size:,}. "
        "Lower the batch size."
    )
    return [Problem(message)] if samples < batch_size else []


# One class list for training and validation, with every label checked against it.

_GIVE_A_LIST = "Give the classes' names, one on each line, as data.classes."


def with_classes(
    config: Config, train: Dataset, val: Dataset | None, has_begun: bool = False
) -> Config:
    """`config` with the number of classes filled in. Raises unless every sample has a class."""
    if (own := objective_class(config).classes(config)) is not None:
        return config.with_model(num_classes=own)
    classes, problems = settle_classes(train, val, config.model.num_classes)
    refuse(problems)
    refuse(problems := problems + odd_classes(train, may_be_one=classes > 1 or has_begun))
    log_remarks([], problems)
    config = config.with_model(num_classes=classes)
    if train.task == "regression":
        values, data = train.values(slice(None)).astype(np.float64), config.data
        mean = data.target_mean or tuple(values.mean(axis=0).astype(np.float32).tolist())
        std = data.target_std or tuple(
            s or 1.0 for s in values.std(axis=0).astype(np.float32).tolist()
        )
        if {len(mean), len(std)} != {classes}:
            raise UserError(f"data.target_mean and data.target_std need {classes} numbers each.")
        config = config.with_data(target_mean=mean, target_std=std)
    elif config.data.target_mean or config.data.target_std:
        raise UserError("data.target_mean and data.target_std are for data.task regression.")
    if train.task != "single_label":
        config = config.with_data(task=train.task)
    return objective_class(config).for_task(config)


def task_of(config: Config) -> Task:
    """Once `with_classes` has settled it."""
    return config.data.task or "single_label"


def settle_classes(
    train: Dataset, val: Dataset | None, num_classes: int | None
) -> tuple[int, list[Problem]]:
    """Number `val`'s classes as `train`'s. Returns how many there are, and what is wrong."""
    names, problems = train.class_names, table_conflicts(train, val) + train.label_problems
    if train.task == "regression":
        train.outputs = outputs = train.values(slice(0)).shape[1]
        problems += _outputs_differ(train, None, num_classes or outputs, "model.num_classes")
        if val:
            val.read_as(train.task)
            problems += val.label_problems or _outputs_differ(
                val, names, outputs, "the training data"
            )
        return outputs, problems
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
    train.outputs = classes
    if val is None:
        return classes, problems

    if mismatch := _read_for(val, train.task, names, classes, "the training data"):
        return classes, problems + mismatch
    val.classes.read_like(train.classes)
    if not any(problem.stops_training for problem in problems + val.label_problems):
        problems += _match(val, names, classes, "the training data")
        problems += _out_of_range(val.classes, classes, source)
    return classes, problems + val.label_problems


def match_to_model(
    val: Dataset, names: list[str] | None, classes: int, task: Task = "single_label"
) -> list[str]:
    """Number `val`'s classes as a model's, and return the names. Raises if they don't fit."""
    refuse(_read_for(val, task, names, classes, "the model"))
    refuse(val.label_problems)
    if task == "regression":
        refuse(_outputs_differ(val, names, classes, "the model"))
        return names or val.class_names or list(map(str, range(classes)))
    if names and val.class_names and not set(names) & set(val.class_names):
        if val.data.classes and len(val.class_names) == classes:  # the user has given the order
            return val.class_names
        raise UserError(
            f"The model's classes have names such as {names[0]!r}, and the data's such as "
            f"{val.class_names[0]!r}. List the data's in the model's order, as data.classes."
        )
    refuse(problems := _match(val, names, classes, "the model") + val.label_problems)
    refuse(_out_of_range(val.classes, classes, "the model"))
    log_remarks([], problems)
    own_names = val.class_names if len(val.class_names or ()) == classes else None
    return names or own_names or list(map(str, range(classes)))


def _read_for(
    val: Dataset, task: Task, names: list[str] | None, classes: int, owner: str
) -> list[Problem]:
    """One name is a list of one, and any number a value, but not the other way round."""
    if task == "single_label" != val.task:
        message = f"The validation data's task is {val.task}, but {owner} has one class an image."
        return [Problem(f"{message} If both should be {val.task}, set data.task.")]
    if task != "single_label":
        val.read_as(task, names)
    val.outputs = classes
    return []


def _outputs_differ(
    val: Dataset, names: list[str] | None, outputs: int, owner: str
) -> list[Problem]:
    val.outputs, own = outputs, val.class_names
    if (found := val.values(slice(0)).shape[1]) != outputs or len(own or ()) not in (0, found):
        return [
            Problem(
                f"The labels have {len(own or ()) or found} values each, but {owner} has {outputs}."
            )
        ]
    if names and own and names != own and _say_what_they_hold(own) and _say_what_they_hold(names):
        message = f"The labels' columns are {', '.join(own)}, but {owner} has {', '.join(names)}."
        fix = "Give the same, in that order, as data.label_column."
        if not set(names) & set(own):
            fix += f" If only the titles differ, list {owner}'s in a file, as --data.classes."
        return [Problem(f"{message} {fix}")]
    return []


def _say_what_they_hold(titles: list[str]) -> bool:
    """Titles such as label, or label_0 for a column of lists, could be of any quantity."""
    return not all(titles_a_label(title.rstrip("0123456789")) for title in titles)


def _match(samples: Dataset, names: list[str] | None, classes: int, owner: str) -> list[Problem]:
    val = samples.classes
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
    elif val.class_names and not samples.data.classes:
        return assumed_order(val.class_names, owner)
    return []


def assumed_order(names: list[str], owner: str) -> list[Problem]:
    """Judge taking `names` for the classes of a head that has none, in the data's order.

    torchvision sorts folders as text, and timm by their numbers and in lower case.
    """

    def as_in_timm(name: str) -> list[int | str]:
        parts = re.split(r"([0-9]+)", name.lower())
        return [int(part) if place % 2 else part for place, part in enumerate(parts)]

    pairs = zip(names, sorted(names, key=as_in_timm), strict=True)
    swapped = next(((ours, timms) for ours, timms in pairs if ours != timms), None)
    if not swapped or names != sorted(names):
        shown = ", ".join(map(repr, names[:3]))
        log.info("The classes of %s have no names, so they take the data's: %s...", owner, shown)
        return []
    message = (
        f"The classes of {owner} have no names, and their order is unknown: timm would put "
        f"{swapped[1]!r} where torchvision puts {swapped[0]!r}. List them in the head's order, one "
        "on each line, as --data.classes."
    )
    return [Problem(message)]


def _mostly_empty(labels: Labels, classes: int) -> list[Problem]:
    used = len(np.unique(labels.numbers)) - 1
    if classes <= max(10 * used, _FEW_CLASSES):
        return []
    highest = int(labels.numbers.argmax())
    message = (
        f"has the label {labels.written[highest]}, which makes a head of {classes:,} classes, of "
        f"which only {used:,} have a sample. Fix the label, or else set --model.num_classes "
        f"{classes}."
    )
    return [labels.blame(highest, message)]


def _out_of_range(labels: Labels, classes: int, source: str) -> list[Problem]:
    return [
        labels.blame(
            place,
            f"has the label {labels.written[place]}, which is out of range: {source} gives "
            f"{classes:,} classes. Fix the label, or set model.num_classes.",
        )
        for place in np.flatnonzero(labels.numbers >= classes).tolist()
    ]
