"""Finding the classes of a training set's masks, and matching any set's masks to classes."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from vitscale.config import Config, DataConfig, ModelConfig
from vitscale.data.labels.legend_tables import read_legend
from vitscale.data.labels.legends import BACKGROUND, CONVENTIONS, MAX_ID, USUALLY_IGNORED, Legend
from vitscale.data.labels.mask_files import (
    UNKNOWN_TURN,
    Reading,
    has_blended_edges,
    open_mask,
    values_of,
)
from vitscale.data.labels.masks import Mask
from vitscale.data.problems import Problem, refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sources.mask_scan import Count, MaskScan, Value, scan_masks
from vitscale.data.sources.mask_stores import MaskStore, PairedMasks
from vitscale.errors import UserError

log = logging.getLogger(__name__)

_MOST_PROBLEMS, _MOST_SHOWN = 1000, 8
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
    settled = {"num_classes": legend.classes}
    if "class_ids" in config.model.plugin_settings:  # A plug-in's head may not have these.
        settled |= {"class_ids": legend.ids, "class_colours": legend.colours}  # type: ignore[dict-item]
    log.info("%s", describe(legend))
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
    data, stored = train.spec.data, _store(train).legend
    stated = _stated(train, model)
    may_inherit = bool(earlier and earlier.ids and not (stated.ids or stated.colours))
    if earlier and may_inherit and keeps_earlier and not stated.names:
        stated = earlier
    count = stated.classes or model.num_classes or 0
    scan = _scan(train, all_masks=not (count or stored), all_images=thorough)
    if scan.problems and not scan.values:
        refuse(_faulty(train, scan))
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
    train, problems = _matched(train, scan, legend, stored, has_own_order=bool(stated.colours))
    if val is not None:
        turn = _field(train).drawn_on if data.masks_drawn_on == "auto" else None
        own, found = _store(val).legend, _scan(val, all_images=thorough)
        val, more = _matched(val, found, legend, own, bool(stated.colours), turn)
        problems += more
    return MatchedMasks(train, val, legend, problems + _used_twice(train, val))


def match_masks(samples: Dataset, legend: Legend, reads_table: bool = False) -> Dataset:
    """Read a set's masks with these classes, or raise if they don't fit.

    With `reads_table`, data.classes says what this set's own values stand for.
    """
    own, table = _store(samples).legend, _table(samples) if reads_table else None
    if table and (table.ids or table.colours):
        own = _numbered(table, samples.spec.data)
    if table and not legend.names and (own or table).classes == legend.classes:
        legend = legend._replace(names=(own or table).names)
    if convention := CONVENTIONS.get(samples.spec.data.mask_format):
        legend = legend._replace(ignored=(*legend.ignored, *convention.ignored))
    samples, problems = _matched(samples, _scan(samples), legend, own, bool(own and own.colours))
    refuse(problems)
    return samples


def legend_of(model: ModelConfig, names: list[str] | None, like: Dataset | None = None) -> Legend:
    """Return a model's classes, with what a set that is matched to them ignores."""
    legend = Legend.of_model(model, names)
    if len(legend.ids) not in (0, model.classes) or len(legend.colours) not in (0, model.classes):
        raise UserError(
            f"model.class_ids and model.class_colours need {model.classes} values each."
        )
    legend = legend._replace(ids=legend.ids or tuple(range(model.classes)))
    mask = like.spec.mask_field if like else None
    return legend._replace(ignored_colours=mask.legend.ignored_colours) if mask else legend


def describe(legend: Legend) -> str:
    ids = list(legend.ids)
    if ids == list(range(ids[0], ids[0] + len(ids))):
        shown = f"{ids[0]} to {ids[-1]}"
    else:
        shown = _listed(ids)
    return f"The masks have {legend.classes:,} classes, with the ids {shown}."


def pixels_by_class(samples: Dataset) -> np.ndarray:
    """Count the scanned pixels of each class of a matched set. The last count is of the ignored."""
    assert samples.mask_scan
    field = _field(samples)
    pixels = np.zeros(field.classes + 1, np.int64)
    for value, count in samples.mask_scan.values.items():
        if (number := field.number_of(_as_read(value, field.reading))) is not None:
            pixels[number] += count.pixels
    return pixels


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


def _store(samples: Dataset) -> MaskStore:
    assert samples.masks
    return samples.masks


def _field(samples: Dataset) -> Mask:
    assert samples.spec.mask_field
    return samples.spec.mask_field


def _scan(samples: Dataset, all_masks: bool = False, all_images: bool = False) -> MaskScan:
    store = _store(samples)
    is_binary = samples.spec.data.mask_format == "binary" and not store.legend
    return scan_masks(store, is_binary, all_masks, all_images)


def _about(samples: Dataset, sample: int, message: str) -> Problem:
    return Problem(f"The mask {_store(samples).name(sample)} {message}")


def _faulty(samples: Dataset, scan: MaskScan) -> list[Problem]:
    return [_about(samples, *problem) for problem in scan.problems[:_MOST_PROBLEMS]]


def _listed(values: Sequence[object]) -> str:
    return ", ".join(map(str, values[:_MOST_SHOWN])) + " and more" * (len(values) > _MOST_SHOWN)


# What the user has said of the classes.


def _table(samples: Dataset) -> Legend | None:
    name = samples.spec.data.classes
    return read_legend(samples.spec.locate(name)) if name else None


def _numbered(table: Legend, data: DataConfig) -> Legend:
    """Number a table's rows if it has no ids, and drop the ignored ones."""
    ids = table.ids or tuple(range(table.classes))
    return table._replace(ids=ids).without_ignored(data.ignore_index)


def _stated(train: Dataset, model: ModelConfig) -> Legend:
    """Join the model's settings, data.classes and data.mask_format. The earlier of these win."""
    data, flags, table = train.spec.data, Legend.of_model(model), _table(train) or Legend()
    stored = _store(train).legend
    if stored and stored.names[:1] == (BACKGROUND,) and table == Legend(names=table.names):
        is_missing = set(table.names) <= set(stored.names[1:]) and 0 not in data.ignore_index
        table = Legend(names=(BACKGROUND,) * bool(table.names and is_missing) + table.names)
    if table.ids or (table.classes > len(flags.ids) and _numbered(table, data).ids == flags.ids):
        table = _numbered(table, data)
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
    ids, names, colours = (a or b or c for a, b, c in zip(flags[:3], table, usual, strict=False))
    return Legend(ids, names, colours, table.ignored + usual.ignored, table.ignored_colours)


# Finding the classes.


def _found(train: Dataset, scan: MaskScan, stated: Legend, count: int) -> Legend:
    """Complete what the user has stated from what the masks hold."""
    data, stored = train.spec.data, _store(train).legend
    if stored:
        return _with_stored(stated, stored, count, data)
    reading = _reading(train, scan, stated, has_own_order=bool(stated.colours))
    if stated.ids:
        legend = stated
    elif reading == "binary":
        legend = stated._replace(ids=(0, 255))
    elif reading == "colours":
        legend = _numbered(stated, data) if stated.colours else _of_colours(train, scan, stated)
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
        rows = list(map(kept.names.index, stated.names))
        ids, names, colours = (tuple(part[row] for row in rows if part) for part in kept[:3])
        return Legend(ids, names, stated.colours or colours)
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
        return _numbered(stated, data)  # The list has a name for each ignored id too.
    raise UserError(
        f"It is unclear whether data.classes has a line for the ignored id {skipped[0]}. Put each "
        "class's id before its name, as in `1 road`."
    )


def _ids_found(train: Dataset, scan: MaskScan) -> tuple[int, ...]:
    """Return the ids in the masks as the classes, unless they look like something else."""
    data, store = train.spec.data, _store(train)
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
            refuse([_about(train, firsts[value], message)])
    return tuple(ids or [0])


def _are_spread_to_255(values: list[int]) -> bool:
    """Return whether these are ids that were scaled up to be seen, as 0, 128 and 255 are."""
    return bool(np.abs(values - np.linspace(0, 255, len(values))).max() <= 1)


def _refuse_blends(train: Dataset, scan: MaskScan, reading: Reading) -> None:
    (read,) = _store(train).request([scan.busiest])
    is_blended = bool(scan.values) and has_blended_edges(values_of(open_mask(read()), reading))
    train.source.cancel_requests()
    message = (
        "has smoothed edges, and each of their values would become a class. For an object on a "
        "background, set --data.mask_format binary. Otherwise export the masks without smoothing, "
        "or list the classes as --data.classes and set --data.ignore_index unlisted."
    )
    refuse([_about(train, scan.busiest, message)] if is_blended else [])


def _of_colours(train: Dataset, scan: MaskScan, stated: Legend) -> Legend:
    """Return the colours in the masks as the classes, if they are two or the user has said so."""
    colours = tuple(f"{colour:06x}" for colour in sorted({value.shown for value in scan.values}))
    is_object_on_black = len(colours) == 2 and colours[0] == "000000"
    if not is_object_on_black and (stated.names or train.spec.data.mask_format != "colours"):
        raise UserError(
            f"The masks, such as {_store(train).name(scan.busiest)}, are in colour: "
            f"{_listed(colours)}. Give a table as --data.classes, with a line such as `road "
            f"#{colours[-1]}` for each class. For a nameless class of each colour, set "
            "--data.mask_format colours."
        )
    _refuse_blends(train, scan, "colours")
    return _numbered(stated._replace(colours=colours), train.spec.data)


def _palette(scan: MaskScan, ids: Sequence[int]) -> tuple[str, ...]:
    """Return the classes' colours in the masks' palette, if that tells them apart."""
    known = {value.id: value for value in scan.values if None not in value}
    values = [known[number] for number in ids if number in known]
    is_telling = len({v.colour for v in values}) == len(ids) and not all(v.is_grey for v in values)
    return tuple(f"{value.shown:06x}" for value in values) if is_telling else ()


# Matching a set to the classes.


def _reading(samples: Dataset, scan: MaskScan, legend: Legend, has_own_order: bool) -> Reading:
    """Decide whether ids or colours tell the classes. `has_own_order`: the user gave colours."""
    stated, values = samples.spec.data.mask_format, scan.values
    if _store(samples).legend:
        return "ids"
    if stated != "auto":
        return stated if stated == "binary" or stated == "colours" else "ids"
    colours = [int(colour, 16) if colour else -1 for colour in legend.colours]
    if any(value.id is None and not value.is_grey for value in values):
        return "colours"
    unignored = [value for value in values if value.id not in samples.spec.data.ignore_index]
    are_listed = all(value.shown in colours for value in unignored)
    has_palette = any(None not in value for value in values)
    if are_listed and colours and not has_palette:  # The classes' colours are greys.
        is_rgb = any(value.id is None for value in values)
        ids = legend.ids or range(len(colours))
        is_white_a_class = 0xFFFFFF in colours and {v.as_id for v in values} == {0, 255}
        are_ids = all(value.as_id in ids for value in unignored) and not is_white_a_class
        return "colours" if is_rgb or not are_ids else "ids"
    if not (clash := _palette_clash(values, legend.ids or range(len(colours)), colours)):
        return "ids"
    if has_own_order and are_listed:
        return "colours"
    message = (
        f"gives the id {clash.id} the colour {clash.shown:06x}, unlike other masks or the classes. "
        "Set --data.mask_format to ids or to colours, whichever tells the class."
    )
    raise UserError(str(_about(samples, values[clash].first_sample, message)))


def _palette_clash(
    values: dict[Value, Count], ids: Sequence[int], colours: list[int]
) -> Value | None:
    """Find a sign that palettes were reordered, as tools that shrink PNG files do."""
    by_id, has_plain_ids = defaultdict(set), any(value.colour is None for value in values)
    of_class = dict(zip(ids, colours, strict=False))
    in_palettes = [value for value in values if None not in value]
    are_grey = all(value.is_grey for value in in_palettes)
    for value in in_palettes:
        by_id[value.id].add(value.colour)
        is_anothers = (
            value.colour in colours and of_class.get(value.as_id, value.colour) != value.colour
        )
        is_packed_grey = has_plain_ids and are_grey and value.shown & 255 != value.id
        if len(by_id[value.id]) > 1 or is_anothers or is_packed_grey:
            return value
    return None


def _as_read(value: Value, reading: Reading) -> int:
    return value.shown if reading == "colours" else value.as_id


def _matched(
    samples: Dataset,
    scan: MaskScan,
    legend: Legend,
    own: Legend | None,
    has_own_order: bool,
    usual_turn: str | None = None,
) -> tuple[Dataset, list[Problem]]:
    """Give the set the field that reads it. `own` says what its values stand for, if known."""
    data, classes = samples.spec.data, legend.classes
    legend = _in_own_values(samples, legend, own) if own else legend
    reading = _reading(samples, scan, legend, has_own_order)
    if reading == "binary" and classes != 2:
        raise UserError(f"data.mask_format binary gives 2 classes, but there are {classes:,}.")
    if reading == "colours":
        legend = _with_ignored_colours(legend, scan, data)
    turn, problems = _turn(samples, scan, usual_turn)
    field = replace(_field(samples), classes=classes, reading=reading, drawn_on=turn)
    is_255_a_class = own and USUALLY_IGNORED in own.ids  # It may be one that the model lacks.
    ignored = [value for value in data.ignore_index if value != 255 or not is_255_a_class]
    field = replace(field, legend=legend.ignoring(ignored))
    problems += _faulty(samples, scan) + _misread(samples, scan, field)
    for value, count in scan.values.items():
        if field.number_of(read := _as_read(value, reading)) is None:
            others = f" {count.masks - 1:,} more masks have it." * (count.masks > 1)
            problems.append(_about(samples, count.first_sample, field.outside(read) + others))
            if len(problems) >= _MOST_PROBLEMS:
                break
    return samples.with_mask_field(field, scan), problems


def _in_own_values(samples: Dataset, legend: Legend, own: Legend) -> Legend:
    """Return the classes with the ids and colours that this set has for them."""
    if legend.names and own.names:
        rows = _rows_of(legend.names, own.names, own.ids == legend.ids)
        if rows and not set(own.names) & set(legend.names) - {BACKGROUND}:
            raise UserError(
                f"The masks of {samples.file_of(0)} have classes such as {own.names[-1]!r}, but "
                f"the model's are such as {legend.names[-1]!r}. Give both the same names."
            )
    elif own.ids == (0, 255) and legend.classes == 2:
        rows = [0, 1]
    else:
        is_shared = set(own.colours) & set(legend.colours)
        rows = _rows_of(legend.colours, own.colours, own.ids == legend.ids) if is_shared else []
    if rows:
        ids = tuple(-1 if row is None else own.ids[row] for row in rows)
        colours = tuple("" if row is None else own.colours[row] for row in rows if own.colours)
        legend = legend._replace(ids=ids, colours=colours)
    elif own.colours and own.ids == legend.ids:
        legend = legend._replace(colours=own.colours)
    return legend._replace(
        ignored=(*legend.ignored, *own.ignored),
        ignored_colours=(*legend.ignored_colours, *own.ignored_colours),
    )


def _rows_of(wanted: Sequence[str], own: Sequence[str], has_same_ids: bool) -> list[int | None]:
    """Look up classes by their names or colours. Return nothing if they are only renamed."""
    if has_same_ids and not any(a != b and a in own for a, b in zip(wanted, own, strict=True)):
        return []
    return [own.index(each) if each in own else None for each in wanted]


def _with_ignored_colours(legend: Legend, scan: MaskScan, data: DataConfig) -> Legend:
    """Add the colours of ignored ids: those of classes, and those that a palette gives them."""
    ignored = legend.ignoring(data.ignore_index).ignored
    of_classes = (c for n, c in zip(legend.ids, legend.colours, strict=False) if n in ignored)
    of_palettes = {f"{v.shown:06x}" for v in scan.values if v.id in ignored} - set(legend.colours)
    return legend._replace(ignored_colours=(*legend.ignored_colours, *of_classes, *of_palettes))


def _turn(samples: Dataset, scan: MaskScan, usual: str | None) -> tuple[str, list[Problem]]:
    """Settle data.masks_drawn_on by the masks whose sizes show it, or else take the `usual`."""
    shown = [kind for kind in ("stored", "upright") if kind in scan.kinds] or [usual or "auto"]
    choices = _store(samples).drawn_on, samples.spec.data.masks_drawn_on, *shown[: len(shown) == 1]
    turn = next((choice for choice in choices if choice != "auto"), "auto")
    if turn == "auto" and "either" in scan.kinds:
        return turn, [_about(samples, scan.kinds["either"].first_sample, UNKNOWN_TURN)]
    return turn, []


def _misread(samples: Dataset, scan: MaskScan, field: Mask) -> list[Problem]:
    """Find masks whose values are all allowed, but were meant in another way."""
    stated, ids = samples.spec.data.mask_format, {value.as_id for value in scan.values}
    drops_255 = field.reading == "ids" and field.number_of(255) == field.classes
    if (lossy := scan.kinds.get("lossy")) and (drops_255 or ids == {0}):
        message = (
            "is a JPEG, which is read as a white object on black, but these masks aren't such. "
            "Compression changes ids, so export them again as PNG."
        )
        return [_about(samples, lossy.first_sample, message)]
    if _store(samples).legend or not drops_255:
        return []
    if stated == "cityscapes" and 255 in ids and ids <= {*range(19), 255}:
        message = (
            "has Cityscapes' training ids, 0 to 18, but data.mask_format cityscapes is for the "
            "files *_labelIds.png. Give those, or set data.mask_format to ids."
        )
        return [_about(samples, scan.busiest, message)]
    binary = scan.kinds.get("only 0 and 255")
    with_255 = sum(count.masks for value, count in scan.values.items() if value.as_id == 255)
    may_be_two = stated == "auto" and (field.classes == 2 or len(ids) == 2)
    if binary and binary.masks == with_255 and may_be_two:
        message = (
            "has only 0 and 255, and since 255 is ignored, its object would vanish. For two "
            "classes, set --data.mask_format binary. If 255 does mark unlabelled pixels, set it "
            "to ids."
        )
        return [_about(samples, binary.first_sample, message)]
    return []


def _used_twice(train: Dataset, val: Dataset | None) -> list[Problem]:
    """Find masks that are paired with different images in two sets, as when both count from 0."""
    stores = [*_store(train).parts, *(_store(val).parts if val is not None else ())]
    paired = [store for store in stores if isinstance(store, PairedMasks)]
    for first, second in combinations(paired, 2):
        (shared,) = np.isin(second.chosen, first.chosen[first.chosen >= 0]).nonzero()
        if first.place != second.place or not len(shared):
            continue
        is_same_kind = type(first.source) is type(second.source)
        if len(shared) > (first.source.shared_with(second.source) if is_same_kind else 0):
            fix = "Give the validation data masks of its own, as --data.val_labels."
            fix = fix if second.source.role == "val" else "Pack each set with its masks first."
            sets = f"{first.source.file_of(0)} and of {second.source.file_of(0)}"
            return [Problem(f"The mask {second.name(shared[0])} fits an image of {sets}. {fix}")]
    return []
