"""Giving two sets, or a set and a model, one class list, and checking every label against it."""

import logging
import re
from typing import NamedTuple

import numpy as np

from vitscale.config import Config
from vitscale.config.run import Task
from vitscale.data.labels.classes import ClassNumbers
from vitscale.data.labels.kinds import SeveralClasses
from vitscale.data.labels.tables import titles_a_label
from vitscale.data.problems import Problem, any_fatal, log_remarks, refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.label_checks import odd_classes, table_conflicts
from vitscale.errors import UserError

log = logging.getLogger(__name__)

_FEW_CLASSES = 100
_GIVE_A_LIST = "Give the classes' names, one on each line, as data.classes."


class MatchedSets(NamedTuple):
    train: Dataset
    val: Dataset | None
    classes: int
    problems: list[Problem]


def with_classes(
    config: Config, train: Dataset, val: Dataset | None, has_begun: bool = False
) -> tuple[Config, Dataset, Dataset | None]:
    """Match the sets, and fill in the number of classes and the task. Raise on a bad label."""
    train, val, classes, problems = match_sets(train, val, config.model.num_classes)
    refuse(problems)
    problems += odd_classes(train, may_be_one=classes > 1 or has_begun)
    refuse(problems)
    log_remarks([], problems)
    config = config.with_model(num_classes=classes)
    if train.task == "regression":
        config = _with_target_scale(config, train)
    elif config.data.target_mean or config.data.target_std:
        raise UserError("data.target_mean and data.target_std are for data.task regression.")
    if train.task != "single_label":
        config = config.with_data(task=train.task)
    return config, train, val


def _with_target_scale(config: Config, train: Dataset) -> Config:
    if config.model.head:  # Only a linear head can take the scale into its weights.
        raise UserError("data.task regression needs the linear head. Leave model.head unset.")
    values, data = train.values(slice(None)).astype(np.float64), config.data
    mean = data.target_mean or tuple(values.mean(axis=0).astype(np.float32).tolist())
    deviations = values.std(axis=0).astype(np.float32).tolist()
    std = data.target_std or tuple(deviation or 1.0 for deviation in deviations)
    if {len(mean), len(std)} != {train.outputs}:
        raise UserError(f"data.target_mean and data.target_std need {train.outputs} numbers each.")
    return config.with_data(target_mean=mean, target_std=std)


def match_sets(train: Dataset, val: Dataset | None, num_classes: int | None = None) -> MatchedSets:
    """Count the classes of `train`, and number those of `val` in the same way."""
    names, problems = train.class_names, table_conflicts(train, val) + train.label_problems
    if train.task == "regression":
        outputs = train.values(slice(0)).shape[1]
        problems += _outputs_differ(train, None, num_classes or outputs, "model.num_classes")
        if val:
            val = _read_as(val, "regression", names, outputs)
            problems += val.label_problems or _outputs_differ(
                val, names, outputs, "the training data"
            )
        return MatchedSets(train.with_labels(outputs=outputs), val, outputs, problems)

    if num_classes:
        classes, counted_by = num_classes, "model.num_classes"
    elif names:
        classes, counted_by = len(names), "the training data's class list"
    else:
        classes = int(train.classes.numbers.max()) + 1
        counted_by = "the training data's highest label"
    if names and classes < len(names):
        message = (
            f"Labels are out of range: the training data has {len(names):,} classes, but "
            f"model.num_classes is {classes:,}. Raise it, or leave it unset."
        )
        problems.append(Problem(message))
    else:
        problems += _out_of_range(train.classes, classes, counted_by)
    if not (num_classes or names or problems):
        problems += _mostly_empty(train.classes, classes)
    train = train.with_labels(outputs=classes)
    if val is None:
        return MatchedSets(train, None, classes, problems)

    if mismatch := _tasks_differ(val, train.task, "the training data"):
        return MatchedSets(train, val, classes, problems + mismatch)
    val = _read_as(val, train.task, names, classes)
    val = val.with_labels(classes=val.classes.read_like(train.classes))
    if not any_fatal(problems + val.label_problems):
        val, unclear = _renumbered(val, names, classes, "the training data")
        problems += unclear + _out_of_range(val.classes, classes, counted_by)
    return MatchedSets(train, val, classes, problems + val.label_problems)


def match_to_model(
    samples: Dataset, names: list[str] | None, classes: int, task: Task = "single_label"
) -> tuple[Dataset, list[str]]:
    """Number a set's classes as a model's, and return it with their names. Raise if they differ."""
    refuse(_tasks_differ(samples, task, "the model"))
    samples = _read_as(samples, task, names, classes)
    refuse(samples.label_problems)
    numbers = list(map(str, range(classes)))
    if task == "regression":
        refuse(_outputs_differ(samples, names, classes, "the model"))
        return samples, names or samples.class_names or numbers
    if names and samples.class_names and not set(names) & set(samples.class_names):
        if samples.spec.classes and len(samples.class_names) == classes:
            return samples, samples.class_names  # The user has given the order.
        raise UserError(
            f"The model's classes have names such as {names[0]!r}, and the data's such as "
            f"{samples.class_names[0]!r}. List the data's in the model's order, as data.classes."
        )
    samples, problems = _renumbered(samples, names, classes, "the model")
    problems += samples.label_problems
    refuse(problems)
    refuse(_out_of_range(samples.classes, classes, "the model"))
    log_remarks([], problems)
    names_in_data = samples.class_names if len(samples.class_names or ()) == classes else None
    return samples, names or names_in_data or numbers


def _tasks_differ(val: Dataset, task: Task, owner: str) -> list[Problem]:
    """Check the task. Single labels widen to multi-label or regression, but not the reverse."""
    if task != "single_label" or val.task == task:
        return []
    message = f"The validation data's task is {val.task}, but {owner} has one class an image."
    return [Problem(f"{message} If both should be {val.task}, set data.task.")]


def _read_as(samples: Dataset, task: Task, names: list[str] | None, outputs: int) -> Dataset:
    """Read the labels again for a head with this task, these class names and so many outputs."""
    labels = samples.labels
    if task == "multi_label":
        labels = SeveralClasses.read(labels.written, known_names=names)
    elif task == "regression":
        labels = labels.written.read_as(task)
    return samples.with_labels(labels, outputs=outputs)


def _outputs_differ(
    samples: Dataset, names: list[str] | None, outputs: int, owner: str
) -> list[Problem]:
    titles, width = samples.class_names or [], samples.values(slice(0)).shape[1]
    if width != outputs or len(titles) not in (0, width):
        found = len(titles) or width
        return [Problem(f"The labels have {found} values each, but {owner} has {outputs}.")]
    if names and names != titles and _are_descriptive(titles) and _are_descriptive(names):
        message = (
            f"The labels' columns are {', '.join(titles)}, but {owner} has {', '.join(names)}. "
            "Give the same, in that order, as data.label_column."
        )
        if not set(names) & set(titles):
            message += f" If only the titles differ, list {owner}'s in a file, as --data.classes."
        return [Problem(message)]
    return []


def _are_descriptive(titles: list[str]) -> bool:
    """Return False for titles such as label or label_0, which could name any quantity."""
    return not all(titles_a_label(title.rstrip("0123456789")) for title in titles)


def _renumbered(
    samples: Dataset, names: list[str] | None, classes: int, owner: str
) -> tuple[Dataset, list[Problem]]:
    """Number the set's classes as those of `owner`, or say why the match would be a guess."""
    found = samples.class_names
    if names and found:
        return samples.with_labels(classes=samples.classes.matched_to(names, owner)), []
    if names and all(map(str.isdecimal, names)) and list(map(int, names)) != [*range(len(names))]:
        message = (
            f"In {owner}, classes are named by numbers, so a validation label could be a class's "
            f"name or its place in the list. {_GIVE_A_LIST}"
        )
        return samples, [Problem(message)]
    if not found:
        return samples, []
    if all(map(str.isdecimal, found)):
        return samples.with_labels(classes=samples.classes.numbered_by_name()), []
    if len(found) != classes:
        message = (
            f"The validation data names {len(found):,} classes, but {owner} has only numbers, "
            f"for {classes:,}. {_GIVE_A_LIST}"
        )
        return samples, [Problem(message)]
    return samples, [] if samples.spec.classes else assumed_order(found, owner)


def assumed_order(names: list[str], owner: str) -> list[Problem]:
    """Return a problem if it is unsafe to give an unnamed head these classes in this order.

    torchvision sorts folders as text, but timm sorts them by their numbers and in lower case.
    """

    def as_in_timm(name: str) -> list[int | str]:
        parts = re.split(r"([0-9]+)", name.lower())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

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


def _mostly_empty(labels: ClassNumbers, classes: int) -> list[Problem]:
    """Find a stray high label, which would make a head of mostly unused classes."""
    used = len(np.unique(labels.numbers)) - 1
    if classes <= max(10 * used, _FEW_CLASSES):
        return []
    highest = int(labels.numbers.argmax())
    message = (
        f"has the label {labels.written[highest]}, which makes a head of {classes:,} classes, of "
        f"which only {used:,} have a sample. Fix the label, or else set --model.num_classes "
        f"{classes}."
    )
    return [labels.problem_at(highest, message)]


def _out_of_range(labels: ClassNumbers, classes: int, source: str) -> list[Problem]:
    return [
        labels.problem_at(
            index,
            f"has the label {labels.written[index]}, which is out of range: {source} gives "
            f"{classes:,} classes. Fix the label, or set model.num_classes.",
        )
        for index in np.flatnonzero(labels.numbers >= classes).tolist()
    ]
