"""Opening one set through the source that reads it, and opening the sets that a run names."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from vitscale.config import Config, DataConfig
from vitscale.config.built_in import BUILT_IN
from vitscale.config.plugins import find
from vitscale.config.run import by_name
from vitscale.credentials import redact_address
from vitscale.data.problems import log_remarks, refuse
from vitscale.data.sample import Field
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.field_classes import match_field
from vitscale.data.sets.label_checks import unshuffled_runs
from vitscale.data.sets.matching import match_to_model
from vitscale.data.sets.mixture import mix, sources_of
from vitscale.data.sets.subsets import listed_subset
from vitscale.data.sources.base import TO_DETECT, TO_SEGMENT, DataSource
from vitscale.data.sources.demo import demo_folders
from vitscale.data.sources.discovery import find_shards
from vitscale.data.sources.finding_boxes import box_formats
from vitscale.data.sources.finding_masks import local_folder
from vitscale.data.sources.folders import holds_loose_images
from vitscale.data.sources.shards import Shards
from vitscale.data.sources.spec import SetSpec
from vitscale.errors import UserError

log = logging.getLogger(__name__)

Fields = Mapping[str, Field] | None


def open_dataset(spec: SetSpec, strict: bool = True) -> Dataset:
    """Open a set. Unless `strict`, what is damaged is left out and only listed in `problems`."""
    if spec.weights:
        parts = [replace(spec, paths=(path,), weights=()) for path in spec.paths]
        opened = [open_dataset(part, strict=False) for part in parts]
        if any(part.is_subset for part in opened):
            raise UserError(
                "data.train_list can't choose among shards that data.weights mixes. Pack the "
                "listed images, as `vitscale pack --list` does."
            )
        dataset = mix(opened, spec)
    else:
        dataset = Dataset.of(_open_source(spec), spec)
        if spec.image_list and isinstance(dataset.source, Shards):  # A folder reads it itself.
            dataset = listed_subset(dataset, spec.image_list)
    if strict:
        refuse(dataset.problems)
    return dataset


def _open_source(spec: SetSpec) -> DataSource:
    if spec.table and (folder := local_folder(spec.table)):
        advice = TO_DETECT if box_formats(folder) else TO_SEGMENT
        raise UserError(f"There is no file at {spec.table}, but a folder. {advice}")
    name = _folders_or_shards(spec) if spec.source == "auto" else spec.source
    kind = find("data.source", name)
    return kind(spec) if name in BUILT_IN["data.source"] else kind(spec.paths, spec.data, spec.role)


def _folders_or_shards(spec: SetSpec) -> str:
    """Return the name of the source that reads all of a set's paths."""
    if not (folders := list(filter(holds_loose_images, spec.paths))):
        return "shards"
    if others := [path for path in spec.paths if path not in folders]:
        find_shards(others, spec.role, spec.retry_policy)  # It raises if a path is wrong.
        raise UserError(
            f"{folders[0]} holds loose images, but {redact_address(others[0])} holds shards, and "
            "one set can't have both. Make shards of the images with `vitscale pack`."
        )
    return "folders"


def packed_stores(samples: Dataset) -> list[str]:
    """Return the stores, such as masks, that a set opened for its labels has packed instead."""
    shards = [each for each in sources_of(samples) if isinstance(each, Shards)]
    stores = dict.fromkeys(store for each in shards for store in each.packed)
    if shards and not stores and all(each.has_only_captions for each in shards):
        stores = {"captions": None}
    return [] if samples.store or samples.spec.table else list(stores)


def open_sets(
    data: DataConfig, strict: bool, fields: Fields = None, is_zero_shot: bool = False
) -> tuple[Dataset, Dataset | None]:
    """Open data.train, and data.val if there is one. If `is_zero_shot`, that has labels."""
    train = open_dataset(SetSpec.of(data, "train", fields=fields), strict)
    if is_zero_shot:
        data, fields = _for_labels(data), None
    val = open_dataset(SetSpec.of(data, "val", fields=fields), strict) if data.val else None
    return train, val


def _for_labels(data: DataConfig) -> DataConfig:
    """Leave out the settings that say where a run's captions are, for a set that has labels."""
    of_captions = "labels", "label_field", "label_column", "key_column"
    return data.model_copy(update=dict.fromkeys(of_captions))


def open_data(
    data: DataConfig, fields: Fields = None, is_zero_shot: bool = False
) -> tuple[Dataset, Dataset | None]:
    """Open a run's two sets, or the demo's. Raise what would stop training, and log the rest."""
    if not data.train and data.source not in ("auto", "shards"):
        raise UserError(f"data.source is {data.source}, so give it data.train to read.")
    if not data.train:
        log.info("No --data.train was given, so this is the demo: a small set of drawn shapes.")
        train_folder, val_folder = map(str, demo_folders(SetSpec.of(data, fields=fields).store))
        data = data.model_copy(update={"train": (train_folder,), "val": (val_folder,)})
    train, val = open_sets(data, True, fields, is_zero_shot)
    refuse(unshuffled_runs(train, data.run_length))
    log_remarks(data_notes(train, val), train.problems + (val.problems if val else []))
    return train, val


def open_evaluation_data(data: DataConfig, fields: Fields = None) -> Dataset:
    """Open data.val for a command that doesn't train."""
    spec = SetSpec.of(data, "val", fields=fields)
    val = open_dataset(spec if data.train else spec.with_own_table(spec.table or spec.annotations))
    log_remarks(val.notes, val.problems)
    return val


def open_named_sets(
    config: Config,
    class_names: list[str] | None,
    fields: Fields = None,
    like: Dataset | None = None,
) -> dict[str, Dataset]:
    """Open the sets of eval.sets, and match them to the model's classes if it has any.

    data.labels doesn't label them, since they may use the same keys as the training set. Their
    masks may have the ignored values of those in the set `like`.
    """
    tables, sets = by_name(config.eval.set_labels), {}
    for name, paths in by_name(config.eval.sets).items():
        table = tables[name][-1] if name in tables else None
        spec = SetSpec.of(config.data, "val", paths, fields)
        if config.is_zero_shot(name):  # Each such set has classes of its own.
            data = _for_labels(config.data) if config.data.train else config.data
            spec = replace(SetSpec.of(data, "val", paths), classes=None)
        spec = spec.with_own_table(table)
        spec = replace(spec, image_list=None, table_setting=f"eval.set_labels {name}=FILE")
        try:
            samples = open_dataset(spec)
            log_remarks([f"{name}: {note}" for note in samples.notes], samples.problems)
            if samples.has_field_classes:
                samples = match_field(samples, config.model, class_names, like)
            elif classes := config.model.classes:
                task = config.data.task or "single_label"
                samples, _ = match_to_model(samples, class_names, classes, task)
        except UserError as error:
            raise type(error)(f"The set {name} of eval.sets can't be scored. {error}") from error
        sets[name] = samples
    return sets


def data_notes(train: Dataset, val: Dataset | None) -> list[str]:
    if val is None:
        return list(train.notes)
    return [f"Training: {n}" for n in train.notes] + [f"Validation: {n}" for n in val.notes]
