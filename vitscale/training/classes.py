"""Settling a run's classes between its labels and its objective."""

import logging
import math

from vitscale.config import Config
from vitscale.config.plugins import complete, find
from vitscale.data.labels.boxes import Boxes
from vitscale.data.labels.legends import Legend
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.field_classes import with_field_classes
from vitscale.data.sets.matching import match_to_model, with_classes
from vitscale.errors import UserError, first_line
from vitscale.objectives.spec import FixedClasses, fitted_to_objective, spec_of
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import run_checkpoints
from vitscale.weights.sources import listed

log = logging.getLogger(__name__)


def settle_classes(
    config: Config, train: Dataset, val: Dataset | None, origin: ModelCard | None = None
) -> tuple[Config, Dataset, Dataset | None]:
    """Fill in the model's classes: from the labels or field that the objective needs, or from it.

    `origin` describes the weights that the run starts from.
    """
    needs = spec_of(config)
    if train.has_field_classes:
        earlier = Legend.of_model(origin.model, origin.class_names) if origin else None
        were_stated = bool(config.model.num_classes or config.data.classes)
        config, train, val = with_field_classes(config, train, val, earlier)
        if origin and train.mask_scan and not were_stated:
            _refuse_once_ignored(Legend.of_model(config.model).ids, origin)
        if boxes := train.spec.field_of(Boxes):
            settings = find("model.head", str(config.model.head)).Settings
            for name in getattr(settings, "limited_by", ()):
                config = _with_room_for(boxes.capacity, name, config, origin)
    elif needs.needs_labels:
        if fixed := needs.classes:
            train = _matched_to_fixed(train, fixed, config.objective.name)
            config = config.with_model(num_classes=fixed.num_classes)
        has_begun = bool(run_checkpoints(config.output))
        config, train, val = with_classes(config, train, val, has_begun)
    return fitted_to_objective(config), train, val


def _with_room_for(objects: int, name: str, config: Config, origin: ModelCard | None) -> Config:
    """Raise a head's limit `name` to fit this many objects, or refuse it if a user has set it."""
    model = config.model
    limit, is_stated = model.plugin_settings[name], f"model.{name}" in config.origins.by_user
    if is_stated and limit < objects:
        raise UserError(
            f"A training image has {objects:,} objects, but model.{name} lets the detector find "
            f"only {limit:,}. Raise it, or leave it unset."
        )
    if origin and origin.model.head == model.head and not is_stated:  # Its head may then be kept.
        limit = origin.model.plugin_settings[name]
    if limit < objects:
        limit = 100 * math.ceil(1.5 * objects / 100)
        log.info("An image has %d objects, so the run takes model.%s %d.", objects, name, limit)
    return complete(config.with_model(**{name: limit}))


def _refuse_once_ignored(ids: tuple[int, ...], origin: ModelCard) -> None:
    """Refuse masks whose only new classes are values that the model's own run ignored."""
    known = set(Legend.of_model(origin.model).ids)
    ignored = origin.training.settings.get("data.ignore_index", ()) if origin.training else ()
    if known < set(ids) <= {*known, *ignored}:
        values = " ".join(str(value) for value in ids if value not in known)
        raise UserError(
            f"The masks have the classes of --init, and also {values}, which its run ignored. Set "
            f"--data.ignore_index {values}, or to learn that too, --model.num_classes {len(ids)}."
        )


def _matched_to_fixed(train: Dataset, fixed: FixedClasses, objective: str) -> Dataset:
    """Number the labels as the classes that the objective fixes, or say how they differ."""
    try:
        return match_to_model(train, fixed.names, fixed.num_classes)[0]
    except UserError as error:
        message = f"The labels must be of the {fixed.num_classes:,} classes that {objective} fixes."
        names = train.class_names
        # A class list can mend only a set that has as many classes as the head, and no list yet.
        if names and (len(names) != fixed.num_classes or train.spec.classes):
            others = set(names) - set(fixed.names or ())
            message += f" They are of {len(names):,}, such as {listed(others, 3)}."
        else:
            message += f" {error}"
        raise UserError(f"{message} {fixed.advice}".strip()) from error


def matched_if_possible(val: Dataset, fixed: FixedClasses) -> Dataset:
    """Match the validation labels to the objective's classes, so that they give a top-1."""
    has_several = val.task == "multi_label" and fixed.activation == "sigmoid"
    try:
        task = val.task if has_several else "single_label"
        return match_to_model(val, fixed.names, fixed.num_classes, task)[0]
    except UserError as error:
        log.info("There will be no top-1. %s", first_line(error))
        return val
