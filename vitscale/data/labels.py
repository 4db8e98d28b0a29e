"""One class list for training and validation, with every label checked against it."""

from vitscale.config import Config
from vitscale.data.samples import Samples
from vitscale.data.scan import NO_LABEL
from vitscale.errors import UserError

MAX_CLASSES = 1_000_000


def with_classes(config: Config, train: Samples, val: Samples | None) -> Config:
    """`config` with the number of classes filled in."""
    classes = settle_classes(train, val, config.model.num_classes)
    model = config.model.model_copy(update={"num_classes": classes})
    return config.model_copy(update={"model": model})


def settle_classes(train: Samples, val: Samples | None, num_classes: int | None) -> int:
    """Check all labels, number `val`'s as `train`'s, and return the number of classes."""
    if num_classes and train.class_names and num_classes < len(train.class_names):
        raise UserError(
            f"Labels are out of range: the training data has {len(train.class_names)} classes, "
            f"but model.num_classes is {num_classes}. Raise it, or leave it unset."
        )
    if num_classes:
        classes, source = num_classes, "model.num_classes"
    elif train.class_names:
        classes, source = len(train.class_names), "the training data's class list"
    else:
        _check_labels(train, MAX_CLASSES, "the limit")
        classes, source = int(train.rows["label"].max()) + 1, "the training data's highest label"

    for samples in (train, val):
        if samples is None:
            continue
        if samples.class_names and train.class_names:
            _check_labels(samples, len(samples.class_names), "its folder's class list")
            _match_names(samples, train.class_names)
        else:
            _check_labels(samples, classes, source)
    return classes


def _check_labels(samples: Samples, classes: int, source: str) -> None:
    labels = samples.rows["label"]
    if labels.min() == NO_LABEL:
        raise UserError(
            f"{samples.describe(int(labels.argmin()))} has no label. "
            "Each image needs a .cls member of the same name that holds its class's number."
        )
    if labels.max() >= classes:
        raise UserError(
            f"The label {labels.max()} of {samples.describe(int(labels.argmax()))} is out of "
            f"range: {source} gives {classes:,} classes. Mend the label, or set model.num_classes."
        )


def _match_names(samples: Samples, class_names: list[str]) -> None:
    if unknown := sorted(set(samples.class_names or ()) - set(class_names)):
        raise UserError(
            f"The validation data has {len(unknown)} classes that the training data lacks, "
            f"such as {unknown[0]!r}. Are they from the same data set?"
        )
    samples.renumber_classes(class_names)
