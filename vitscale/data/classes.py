"""One class list for training and validation, with every label checked against it."""

import numpy as np

from vitscale.config import Config
from vitscale.credentials import redact
from vitscale.data.labelling.labels import Labels
from vitscale.data.problems import Problem, refuse
from vitscale.data.samples import Samples
from vitscale.errors import UserError

_GIVE_A_LIST = "Give the classes' names, one on each line, as data.classes."


def with_classes(config: Config, train: Samples, val: Samples | None) -> Config:
    """`config` with the number of classes filled in. Raises unless every sample has a class."""
    if not config.objective.needs_labels:
        return config.with_model(num_classes=0)
    classes, problems = settle_classes(train, val, config.model.num_classes)
    refuse(problems)
    return config.with_model(num_classes=classes)


def settle_classes(
    train: Samples, val: Samples | None, num_classes: int | None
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
    if val is None:
        return classes, problems
    val.classes.read_like(train.classes)
    if train.data.labels and not (train.table or val.table):
        problems.append(Problem(f"The table {redact(train.data.labels)} names none of the images."))
    if not problems and not val.label_problems:
        problems += _match(val.classes, names, classes, "the training data")
        problems += _out_of_range(val.classes, classes, source)
        problems += _rows_in_common(train, val)
    return classes, problems + val.label_problems


def match_to_model(val: Samples, names: list[str] | None, classes: int) -> list[str]:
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


def _out_of_range(labels: Labels, classes: int, source: str) -> list[Problem]:
    return [
        labels.blame(
            place,
            f"has the label {labels.written[place]}, which is out of range: {source} gives "
            f"{classes:,} classes. Mend the label, or set model.num_classes.",
        )
        for place in np.flatnonzero(labels.numbers >= classes).tolist()
    ]


def _rows_in_common(train: Samples, val: Samples) -> list[Problem]:
    """Keys that start again in each split would give validation the labels of other images."""
    if train.table is None or train.table != val.table or train.shards_shared_with(val):
        return []
    if not (shared := int((train.index.rows_used & val.index.rows_used).sum())):
        return []
    return [
        Problem(
            f"{shared:,} rows of {train.table} name both a training and a validation image. "
            "Give the validation data a table of its own, as data.val_labels."
        )
    ]
