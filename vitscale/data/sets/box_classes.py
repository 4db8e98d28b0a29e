"""Finding the classes of a training set's boxes, and matching other sets' boxes to them."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from vitscale.config import Config, ModelConfig
from vitscale.data.labels.box_tables import CROWD, DIFFICULT, USUAL, BoxTable, areas_of
from vitscale.data.labels.boxes import Boxes
from vitscale.data.labels.legends import BACKGROUND, Legend
from vitscale.data.problems import Problem, refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.label_checks import paired_twice
from vitscale.data.sources.box_stores import BoxStore
from vitscale.data.sources.finding_boxes import stated_classes
from vitscale.errors import UserError

log = logging.getLogger(__name__)

_MOST_SHOWN = 8
_PAST_THE_EDGE = 0.01  # Rounded fractions may reach this many pixels past it.


def with_box_classes(
    config: Config, train: Dataset, val: Dataset | None, earlier: Legend | None = None
) -> tuple[Config, Dataset, Dataset | None]:
    """Match the sets' boxes, and fill in the model's classes. Raise if they don't fit.

    `earlier` has the classes of the model that the run starts from.
    """
    kept = earlier if config.finetune.head == "keep" else None
    train, val, legend = match_box_sets(train, val, config.model, kept)
    if "class_ids" not in config.model.plugin_settings:
        raise UserError(
            "Boxes need a subclass of vitscale.DetectionHead as model.head. If it has Settings, "
            "they must extend DetectionHead.Settings, which keep the categories' ids."
        )
    names = ", ".join(legend.names[:_MOST_SHOWN]) + "..." * (legend.classes > _MOST_SHOWN)
    log.info("The boxes have %s classes: %s", f"{legend.classes:,}", names)
    config = config.with_model(num_classes=legend.classes, class_ids=legend.ids)
    if "data.resize" not in config.origins.by_user:  # A backbone's squashing is only its habit.
        config = config.with_data(resize="pad")
    return seeing_whole_images(config), train, val


def seeing_whole_images(config: Config) -> Config:
    """Have evaluation fit each image into the input, since a crop would hide objects."""
    resize = "squash" if config.data.resize == "squash" else "pad"
    needed = {"center_crop": 1.0, "resize": resize, "short_side": None}
    for name, value in needed.items():
        if getattr(config.data, name) != value and f"data.{name}" in config.origins.by_user:
            raise UserError(
                f"A detector sees whole images at model.image_size, so data.{name} can't be "
                f"{getattr(config.data, name)}. Leave it unset."
            )
    return config.with_data(**needed)


def match_box_sets(
    train: Dataset, val: Dataset | None, model: ModelConfig, kept: Legend | None = None
) -> tuple[Dataset, Dataset | None, Legend]:
    """Find the classes of `train`, unless a model's are `kept`, and number both sets by them."""
    legend = _completed(kept) if kept and kept.names else _classes_of(train)
    if model.num_classes not in (None, legend.classes):
        raise UserError(
            f"model.num_classes is {model.num_classes}, but the boxes come with {legend.classes} "
            "classes. Leave it unset."
        )
    owner = "the model" if kept else "data.classes"
    train = _numbered(train, legend, owner)
    val = None if val is None else _numbered(val, legend, "the training data")
    if ids := tuple(model.plugin_settings.get("class_ids", ())):
        is_reordered = ids != legend.ids and set(ids) == set(legend.ids)
        if len(set(ids)) != legend.classes or len(ids) != legend.classes or is_reordered:
            raise UserError(
                f"model.class_ids must give each of the {legend.classes:,} classes its own id. To "
                "choose or reorder classes, list their names as data.classes."
            )
        legend = legend._replace(ids=ids)
    refuse(paired_twice(train, val))
    return train, val, legend


def match_boxes(samples: Dataset, legend: Legend, reads_table: bool = False) -> Dataset:
    """Number a set's boxes as a model's classes, or raise if they don't fit."""
    own = table_of(samples).legend
    if not legend.names:  # A model that was made in Python may have only ids.
        names = dict(zip(own.ids, own.names, strict=False))
        if own.names and not own.ids:
            stated = stated_classes(samples.spec) if reads_table else Legend()
            if stated.classes != legend.classes:
                raise UserError(
                    f"The model's {legend.classes:,} classes have no names. List them in its "
                    "order, as --data.classes."
                )
            names = dict(zip(legend.ids, stated.names, strict=True))
        legend = legend._replace(names=tuple(names.get(n, str(n)) for n in legend.ids))
    return _numbered(samples, legend, "the model")


def table_of(samples: Dataset) -> BoxTable:
    """Return the boxes of a set's samples, in their order."""
    assert isinstance(samples.store, BoxStore)
    table = samples.store.table
    return table.take(samples.source_indices) if samples.is_subset else table


def _completed(legend: Legend) -> Legend:
    """Give classes without ids their numbers, and those without names their ids."""
    ids = legend.ids or tuple(range(legend.classes))
    return Legend(ids, legend.names or tuple(map(str, ids)))


def _classes_of(train: Dataset) -> Legend:
    """Return the classes that data.classes lists, or else all of the set's own."""
    own, stated = table_of(train).legend, stated_classes(train.spec)
    if not stated.names:
        if not own.ids:
            _refuse_typos(train)
        return _completed(own)
    # Lists that were written for masks, or for older detectors, begin with the background.
    is_class = (name in own.names or name.strip("_").lower() != BACKGROUND for name in stated.names)
    stated = _completed(stated).rows([row for row, is_kept in enumerate(is_class) if is_kept])
    if not own.ids:
        return stated
    ids = dict(zip(own.names, own.ids, strict=True))
    unused = iter(range(max(own.ids) + 1, max(own.ids) + 1 + stated.classes))
    return stated._replace(ids=tuple(ids[n] if n in ids else next(unused) for n in stated.names))


def _refuse_typos(train: Dataset) -> None:
    """Refuse names that were typed for each object, as VOC's are, if two differ only in case."""
    table, spellings = table_of(train), dict[str, str]()
    counts = np.bincount(table.rows["category"], minlength=table.legend.classes)
    for number in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist():
        name = table.legend.names[number]
        if (usual := spellings.setdefault(name.casefold(), name)) != name:
            sample = int(table.owners[(table.rows["category"] == number).argmax()])
            message = (
                f"has an object of the class {name[:80]!r}, but others have {usual[:80]!r}. Fix "
                "the typo, or list all the classes as --data.classes."
            )
            refuse([Problem(message, train.file_of(sample), train.key(sample))])


def _numbered(samples: Dataset, legend: Legend, owner: str) -> Dataset:
    """Give each box its class's number in `legend`, and the field the capacity that it needs."""
    table, store, field = table_of(samples), samples.store, samples.spec.field_of(Boxes)
    assert store
    assert field
    assert not samples.is_subset  # The new store must have all of the source's samples.
    own, numbers = _completed(table.legend), _numbers(samples, legend, owner)
    is_unknown = np.array(numbers)[table.rows["category"]] < 0
    if is_unknown.any() and "unlisted" not in samples.spec.data.ignore_index:
        row = int(is_unknown.argmax())
        name, sample = own.names[table.rows["category"][row]], int(table.owners[row])
        fix = "" if owner == "the model" else ", list all the classes as --data.classes,"
        message = (
            f"has an object of the class {name[:80]!r}, which {owner} lacks. Fix its name{fix} "
            "or, to leave out such objects, set --data.ignore_index unlisted."
        )
        raise UserError(str(Problem(message, samples.file_of(sample), samples.key(sample))))

    # The table keeps this set's own ids, for results in COCO's format. -1 marks a class it lacks.
    own_ids = dict(zip(numbers, table.legend.ids, strict=False))
    ids = tuple(own_ids.get(n, -1) for n in range(legend.classes)) if own_ids else legend.ids
    table = table.renumbered(numbers, Legend(ids, legend.names))
    if not table.is_learned.any():
        raise UserError(
            f"The images of {samples.file_of(0)} have no object to learn or find: all are crowds, "
            "difficult, or of unlisted classes."
        )
    usual = table.owners[table.rows["kind"] == USUAL]
    field = replace(field, capacity=int(np.bincount(usual).max()), legend=legend)
    return samples.with_field(field, store=BoxStore(samples.source, table, store.parts))


def _numbers(samples: Dataset, legend: Legend, owner: str) -> list[int]:
    """Look up a set's categories by name or, if they have no names, by id. -1 means not found."""
    own = table_of(samples).legend
    if own.names:
        by_name = {name: number for number, name in enumerate(legend.names)}
        return [by_name.get(name, -1) for name in own.names]
    by_id = {each: number for number, each in enumerate(legend.ids)}
    if legend.names == tuple(map(str, legend.ids)) or legend.ids == tuple(range(legend.classes)):
        return [by_id.get(each, -1) for each in own.ids]
    if all(map(str.isdecimal, legend.names)):
        return [legend.names.index(str(n)) if str(n) in legend.names else -1 for n in own.ids]
    raise UserError(
        f"The boxes of {samples.file_of(0)} have only numbers for their classes, which could be "
        f"the ids that {owner} has, or places in its list. Give their names as --data.classes."
    )


@dataclass(frozen=True)
class BoxReport:
    """What `vitscale check` says of a set's boxes."""

    count: int
    most_in_an_image: int
    empty_images: int
    crowds: int
    difficult: int
    without_area: int
    past_the_edge: int
    class_ids: dict[str, int]


def describe_boxes(samples: Dataset) -> tuple[BoxReport, dict[str, int]]:
    """Return the report of a matched set, and the number of boxes of each class that has any."""
    table = table_of(samples)
    rows, inside, names = table.rows, table.inside, table.legend.names
    is_outside = abs(inside - rows["corners"]).max(axis=1) > _PAST_THE_EDGE
    report = BoxReport(
        count=len(rows),
        most_in_an_image=int(table.counts.max()),
        empty_images=int((table.counts == 0).sum()),
        crowds=int((rows["kind"] == CROWD).sum()),
        difficult=int((rows["kind"] == DIFFICULT).sum()),
        without_area=int((areas_of(inside) == 0).sum()),
        past_the_edge=int(is_outside.sum()),
        class_ids={n: each for n, each in zip(names, table.legend.ids, strict=True) if each >= 0},
    )
    counts = np.bincount(rows["category"], minlength=len(names)).tolist()
    return report, {name: count for name, count in zip(names, counts, strict=True) if count}
