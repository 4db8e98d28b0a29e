"""Finding the classes of a training set's masks, from what the user states and what they hold."""

import logging
import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from vitscale.config import Config, DataConfig, ModelConfig
from vitscale.data.labels.legends import BACKGROUND, CONVENTIONS, MAX_ID, USUALLY_IGNORED, Legend
from vitscale.data.labels.mask_files import (
    Reading,
    has_blended_edges,
    open_mask,
    values_of,
)
from vitscale.data.problems import Problem, refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.label_checks import paired_twice
from vitscale.data.sets.mask_matching import (
    faulty_masks,
    field_of,
    mask_problem,
    matched,
    numbered,
    pixels_by_class,
    reading_of,
    scan_of,
    store_of,
    table_of,
)
from vitscale.data.sources.mask_scan import MaskScan
from vitscale.errors import UserError

log = logging.getLogger(__name__)

_MOST_SHOWN = 8
_NAMED_AS = {"cityscapes": r"_gt(Fine|Coarse)_labelIds\.png$", "ade20k": r"ADE_[a-z]+_\d{8}\.png"}


class MatchedMasks(NamedTuple):
    train: Dataset
    val: Dataset | None
    legend: Legend
    problems: list[Problem]


def with_mask_classes(
    config: Config, train: Dataset, val: Dataset | None, earlier: Legend | None = None
) -> tuple[Config, Dataset, Dataset | None]:
    """Match the sets' masks, and fill in the model's classes. Raise on a bad mask.

    `earlier` has the classes of the segmentation model that the run starts from.
    """
    keeps = config.finetune.head == "keep"
    train, val, legend, problems = match_mask_sets(train, val, config.model, earlier, keeps)
    refuse(problems or too_few_classes(train))
    settled: dict[str, Any] = {"num_classes": legend.classes}
    if "class_ids" in config.model.plugin_settings:  # A plug-in's head may not have these.
        settled |= {"class_ids": legend.ids, "class_colours": legend.colours}
    log.info("%s", _describe(legend))
    return config.with_model(**settled), train, val


def match_mask_sets(
    train: Dataset,
    val: Dataset | None,
    model: ModelConfig,
    earlier: Legend | None = None,
    keeps_earlier: bool = False,
    thorough: bool = False,
) -> MatchedMasks:
    """Find the classes of `train`, and read both sets with them. `thorough` reads every sample."""
    data, stored = train.spec.data, store_of(train).legend
    stated = _stated(train, model)
    may_inherit = bool(earlier and earlier.ids and not (stated.ids or stated.colours))
    if earlier and may_inherit and keeps_earlier and not stated.names:
        stated = earlier
    count = stated.classes or model.num_classes or 0
    scan = scan_of(train, all_masks=not (count or stored), all_images=thorough)
    if scan.problems and not scan.values:
        refuse(faulty_masks(train, scan))
    if earlier and may_inherit and stated.names == earlier.names != ():
        known = {*earlier.ids, *data.ignore_index}
        are_known = (v.as_id in known or f"{v.shown:06x}" in earlier.colours for v in scan.values)
        stated = earlier if all(are_known) else stated
    legend = _found(train, scan, stated, count)
    if model.num_classes not in (None, legend.classes):
        raise UserError(
            f"model.num_classes is {model.num_classes}, but the masks come with {legend.classes} "
            "classes. Leave it unset."
        )
    own = _renamed(stored, stored, legend)
    train, problems = matched(train, scan, legend, own, has_own_order=bool(stated.colours))
    if val is not None:
        turn = field_of(train).drawn_on if data.masks_drawn_on == "auto" else None
        own = _renamed(store_of(val).legend, stored, legend)
        found = scan_of(val, all_images=thorough)
        val, more = matched(val, found, legend, own, bool(stated.colours), turn)
        problems += more
    return MatchedMasks(train, val, legend, problems + paired_twice(train, val))


def _renamed(own: Legend | None, stored: Legend | None, legend: Legend) -> Legend | None:
    """Rename a set's `own` classes as the user has renamed the training set's `stored` ones."""
    if not (own and stored):
        return own
    stated = dict(zip(legend.ids, legend.names, strict=False))
    new_names = {
        old: stated[value]
        for value, old in zip(stored.ids, stored.names, strict=False)
        if value in stated and old not in legend.names and stated[value] not in stored.names
    }
    return own._replace(names=tuple(new_names.get(name, name) for name in own.names))


def _describe(legend: Legend) -> str:
    ids = list(legend.ids)
    if ids == list(range(ids[0], ids[0] + len(ids))):
        shown = f"{ids[0]} to {ids[-1]}"
    else:
        shown = _listed(ids)
    return f"The masks have {legend.classes:,} classes, with the ids {shown}."


def too_few_classes(train: Dataset) -> list[Problem]:
    if (used := np.count_nonzero(pixels_by_class(train)[:-1])) > 1:
        return []
    found = sorted({value.as_id for value in train.mask_scan.values}) if train.mask_scan else []
    message = (
        f"The training masks show {'one class' if used else 'no class'}, so nothing can be learned "
        f"from them. Their values are {_listed(found)}. Are they the right files, and is "
        "data.ignore_index right?"
    )
    return [Problem(message)]


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(str, values[:_MOST_SHOWN])) + " and more" * (len(values) > _MOST_SHOWN)


# What the user has said of the classes.


def _stated(train: Dataset, model: ModelConfig) -> Legend:
    """Join the model's settings, data.classes and data.mask_format. The earlier of these win."""
    data, flags, table = train.spec.data, Legend.of_model(model), table_of(train) or Legend()
    stored = store_of(train).legend
    if stored and stored.names[:1] == (BACKGROUND,) and table == Legend(names=table.names):
        is_missing = set(table.names) <= set(stored.names[1:]) and 0 not in data.ignore_index
        table = Legend(names=(BACKGROUND,) * bool(table.names and is_missing) + table.names)
    if table.ids or (table.classes > len(flags.ids) and numbered(table, data).ids == flags.ids):
        table = numbered(table, data)
    usual = CONVENTIONS.get(data.mask_format, Legend())
    if (flags.ids or table.ids) not in ((), usual.ids):
        usual = Legend(ignored=usual.ignored)
    layers = {"model.class_ids": flags.ids, "model.class_colours": flags.colours}
    layers |= {"data.classes": table.names, "data.mask_format": usual.ids}
    counts = {name: len(values) for name, values in layers.items() if values}
    for (first, a), (second, b) in combinations(counts.items(), 2):
        if a != b:
            raise UserError(f"{first} has {a:,} classes, but {second} has {b:,}. Make them agree.")
    if len(set(flags.ids)) < len(flags.ids):
        raise UserError("model.class_ids has an id twice. Give each class its own.")
    ids, names = flags.ids or table.ids or usual.ids, table.names or usual.names
    colours = flags.colours or table.colours or usual.colours
    return Legend(ids, names, colours, table.ignored + usual.ignored, table.ignored_colours)


# Finding the classes.


def _found(train: Dataset, scan: MaskScan, stated: Legend, count: int) -> Legend:
    """Complete what the user has stated from what the masks hold."""
    data, stored = train.spec.data, store_of(train).legend
    if stored:
        return _with_stored(stated, stored, count, data)
    reading = reading_of(train, scan, stated, has_own_order=bool(stated.colours))
    if stated.ids:
        legend = stated
    elif reading == "binary":
        legend = stated._replace(ids=(0, 255))
    elif reading == "colours":
        legend = numbered(stated, data) if stated.colours else _of_colours(train, scan, stated)
    elif count:
        if len(scan.values) > count + 1 and "unlisted" not in data.ignore_index:
            _refuse_blends(train, scan, "ids")
        legend = _counted(scan, stated, count, data)
    else:
        legend = Legend(_ids_found(train, scan))
    if legend.names and len(legend.names) != len(legend.ids):
        raise UserError(
            f"data.classes has {len(legend.names):,} names, but the masks have {len(legend.ids):,} "
            "classes. Give each name with its id or its colour."
        )
    return legend._replace(colours=legend.colours or _palette(scan, legend.ids))


def _with_stored(stated: Legend, stored: Legend, count: int, data: DataConfig) -> Legend:
    """Return the classes that came with the masks, or the user's choice or names for them."""
    kept = stored.without_ignored(data.ignore_index)._replace(ignored=())
    if not stated.ids and stated.names and set(stated.names) <= set(kept.names):
        chosen = kept.rows(list(map(kept.names.index, stated.names)))
        return chosen._replace(colours=stated.colours or chosen.colours)
    ids = stated.ids or kept.ids
    if count not in (0, len(ids)) and max(ids) < count and not kept.names:
        ids = tuple(range(count))
    if stated.classes not in (0, len(ids)):
        raise UserError(
            f"{stated.classes:,} classes are given, but the masks come with {len(ids):,}: "
            f"{_listed(kept.names or ids)}. List some or all of those."
        )
    same = kept if ids == kept.ids else Legend()
    return stated._replace(
        ids=ids, names=stated.names or same.names, colours=stated.colours or same.colours
    )


def _counted(scan: MaskScan, stated: Legend, count: int, data: DataConfig) -> Legend:
    """Give ids to a known number of classes: from 0 up if that fits, or else those found."""
    everything = sorted({value.as_id for value in scan.values})
    found = [value for value in everything if value not in data.ignore_index]
    is_usual = data.ignore_index == DataConfig().ignore_index
    if (
        is_usual
        and len(everything) == count
        and (everything == [0, 255] or max(found, default=0) >= count)
    ):
        return stated._replace(ids=tuple(everything))
    if len(found) == count and found[0] >= 0 and found[-1] <= MAX_ID:
        return stated._replace(ids=tuple(found))
    skipped = [] if is_usual else [n for n in range(count) if n in data.ignore_index]
    if not (skipped and stated.names):
        unignored = (n for n in range(MAX_ID + 1) if is_usual or n not in data.ignore_index)
        return stated._replace(ids=tuple(n for n, _ in zip(unignored, range(count), strict=False)))
    if found == [n for n in range(count) if n not in skipped] or skipped == [count - 1]:
        return numbered(stated, data)  # The list has a name for each ignored id too.
    raise UserError(
        f"It is unclear whether data.classes has a line for the ignored id {skipped[0]}. Put each "
        "class's id before its name, as in `1 road`."
    )


def _ids_found(train: Dataset, scan: MaskScan) -> tuple[int, ...]:
    """Return the ids in the masks as the classes, unless they look like something else."""
    data, store = train.spec.data, store_of(train)
    firsts = {value.as_id: count.first_sample for value, count in reversed(scan.values.items())}
    everything = sorted(firsts)
    if data.mask_format == "auto":
        for name, pattern in _NAMED_AS.items():
            if re.search(pattern, store.name(0), re.IGNORECASE) and 0 not in data.ignore_index:
                raise UserError(
                    f"The mask {store.name(0)} looks like one of a public set, in which some ids "
                    f"are no classes. For its usual {CONVENTIONS[name].classes} classes, set "
                    f"--data.mask_format {name}. For a class of each id, set it to ids."
                )
        _refuse_blends(train, scan, "ids")
    ids = [value for value in everything if value not in data.ignore_index]
    if data.ignore_index == DataConfig().ignore_index and USUALLY_IGNORED in firsts:
        if everything == [0, 255] or {254, 256} <= firsts.keys():
            ids = everything
        elif len(everything) > 2 and everything[1] > 1 and _are_spread_to_255(everything):
            raise UserError(
                f"The masks have the values {_listed(everything)}, so 255 looks like a class, but "
                "it is ignored by default. If it is one, set --data.ignore_index none. If not, set "
                f"--model.class_ids {','.join(map(str, ids))}."
            )
    for value in ids:
        if not 0 <= value < MAX_ID + (len(ids) == 2):
            fix = f"If it marks unlabelled pixels, set --data.ignore_index {value}."
            message = f"has the value {value}, but classes have ids from 0 to {MAX_ID - 1:,}. {fix}"
            refuse([mask_problem(train, firsts[value], message)])
    return tuple(ids or [0])


def _are_spread_to_255(values: list[int]) -> bool:
    """Return whether these are ids that were scaled up to be seen, as 0, 128 and 255 are."""
    return bool(np.abs(values - np.linspace(0, 255, len(values))).max() <= 1)


def _refuse_blends(train: Dataset, scan: MaskScan, reading: Reading) -> None:
    (read,) = store_of(train).request([scan.busiest])
    is_blended = bool(scan.values) and has_blended_edges(values_of(open_mask(read()), reading))
    train.source.cancel_requests()
    message = (
        "has smoothed edges, and each of their values would become a class. For an object on a "
        "background, set --data.mask_format binary. Otherwise export the masks without smoothing, "
        "or list the classes as --data.classes and set --data.ignore_index unlisted."
    )
    refuse([mask_problem(train, scan.busiest, message)] if is_blended else [])


def _of_colours(train: Dataset, scan: MaskScan, stated: Legend) -> Legend:
    """Return the colours in the masks as the classes, if they are two or the user has said so."""
    colours = tuple(f"{colour:06x}" for colour in sorted({value.shown for value in scan.values}))
    is_object_on_black = len(colours) == 2 and colours[0] == "000000"
    if not is_object_on_black and (stated.names or train.spec.data.mask_format != "colours"):
        raise UserError(
            f"The masks, such as {store_of(train).name(scan.busiest)}, are in colour: "
            f"{_listed(colours)}. Give a table as --data.classes, with a line such as `road "
            f"#{colours[-1]}` for each class. For a nameless class of each colour, set "
            "--data.mask_format colours."
        )
    _refuse_blends(train, scan, "colours")
    return numbered(stated._replace(colours=colours), train.spec.data)


def _palette(scan: MaskScan, ids: Sequence[int]) -> tuple[str, ...]:
    """Return the classes' colours in the masks' palette, if that tells them apart."""
    known = {value.id: value for value in scan.values if None not in value}
    values = [known[number] for number in ids if number in known]
    is_telling = len({v.colour for v in values}) == len(ids) and not all(v.is_grey for v in values)
    return tuple(f"{value.shown:06x}" for value in values) if is_telling else ()
