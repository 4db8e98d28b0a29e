"""Matching a set's masks to known classes, and refusing those that would be misread."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vitscale.config import DataConfig, ModelConfig
from vitscale.data.labels.legend_tables import read_legend
from vitscale.data.labels.legends import BACKGROUND, CONVENTIONS, USUALLY_IGNORED, Legend
from vitscale.data.labels.mask_files import (
    UNKNOWN_TURN,
    Reading,
)
from vitscale.data.labels.masks import Mask
from vitscale.data.problems import Problem, refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sources.field_stores import FieldStore
from vitscale.data.sources.mask_scan import Count, MaskScan, Value, scan_masks
from vitscale.errors import UserError

_MOST_PROBLEMS = 1000


def match_masks(samples: Dataset, legend: Legend, reads_table: bool = False) -> Dataset:
    """Read a set's masks with these classes, or raise if they don't fit.

    With `reads_table`, data.classes says what this set's own values stand for.
    """
    own, table = store_of(samples).legend, table_of(samples) if reads_table else None
    if table and (table.ids or table.colours):
        own = numbered(table, samples.spec.data)
    if table and not legend.names and (own or table).classes == legend.classes:
        legend = legend._replace(names=(own or table).names)
    if convention := CONVENTIONS.get(samples.spec.data.mask_format):
        legend = legend._replace(ignored=(*legend.ignored, *convention.ignored))
    samples, problems = matched(samples, scan_of(samples), legend, own, bool(own and own.colours))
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
    mask = like.spec.field_of(Mask) if like else None
    return legend._replace(ignored_colours=mask.legend.ignored_colours) if mask else legend


def pixels_by_class(samples: Dataset) -> np.ndarray:
    """Count the scanned pixels of each class of a matched set. The last count is of the ignored."""
    assert samples.mask_scan
    field = field_of(samples)
    pixels = np.zeros(field.classes + 1, np.int64)
    for value, count in samples.mask_scan.values.items():
        if (number := field.number_of(_as_read(value, field.reading))) is not None:
            pixels[number] += count.pixels
    return pixels


def store_of(samples: Dataset) -> FieldStore:
    assert samples.store
    return samples.store


def field_of(samples: Dataset) -> Mask:
    mask = samples.spec.field_of(Mask)
    assert mask
    return mask


def scan_of(samples: Dataset, all_masks: bool = False, all_images: bool = False) -> MaskScan:
    store = store_of(samples)
    is_binary = samples.spec.data.mask_format == "binary" and not store.legend
    return scan_masks(store, is_binary, all_masks, all_images)


def table_of(samples: Dataset) -> Legend | None:
    name = samples.spec.data.classes
    return read_legend(samples.spec.locate(name)) if name else None


def numbered(table: Legend, data: DataConfig) -> Legend:
    """Number a table's rows if it has no ids, and drop the ignored ones."""
    ids = table.ids or tuple(range(table.classes))
    return table._replace(ids=ids).without_ignored(data.ignore_index)


def mask_problem(samples: Dataset, sample: int, message: str) -> Problem:
    return Problem(f"The mask {store_of(samples).name(sample)} {message}")


def faulty_masks(samples: Dataset, scan: MaskScan) -> list[Problem]:
    return [mask_problem(samples, *problem) for problem in scan.problems[:_MOST_PROBLEMS]]


def matched(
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
    reading = reading_of(samples, scan, legend, has_own_order)
    if reading == "binary" and classes != 2:
        raise UserError(f"data.mask_format binary gives 2 classes, but there are {classes:,}.")
    if reading == "colours":
        legend = _with_ignored_colours(legend, scan, data)
    turn, problems = _turn(samples, scan, usual_turn)
    field = replace(field_of(samples), classes=classes, reading=reading, drawn_on=turn)
    is_255_a_class = own and USUALLY_IGNORED in own.ids  # It may be one that the model lacks.
    ignored = [value for value in data.ignore_index if value != 255 or not is_255_a_class]
    field = replace(field, legend=legend.ignoring(ignored))
    problems += faulty_masks(samples, scan) + _misread(samples, scan, field)
    for value, count in scan.values.items():
        if field.number_of(read := _as_read(value, reading)) is None:
            others = f" {count.masks - 1:,} more masks have it." * (count.masks > 1)
            problems.append(mask_problem(samples, count.first_sample, field.outside(read) + others))
            if len(problems) >= _MOST_PROBLEMS:
                break
    return samples.with_field(field, mask_scan=scan), problems


def reading_of(samples: Dataset, scan: MaskScan, legend: Legend, has_own_order: bool) -> Reading:
    """Decide whether ids or colours tell the classes. `has_own_order`: the user gave colours."""
    stated, values = samples.spec.data.mask_format, scan.values
    if store_of(samples).legend:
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
    raise UserError(str(mask_problem(samples, values[clash].first_sample, message)))


def _palette_clash(
    values: dict[Value, Count], ids: Sequence[int], colours: list[int]
) -> Value | None:
    """Find a sign that palettes were reordered, as tools that shrink PNG files do."""
    by_id, has_plain_ids = defaultdict(set), any(value.colour is None for value in values)
    of_class = dict(zip(ids, colours, strict=False))
    in_palettes = [value for value in values if None not in value]
    # Such tools also turn a grey mask into a palette file, whose greys are then the ids.
    greys = {value.shown & 255 for value in in_palettes} - {0, USUALLY_IGNORED}
    may_be_ids = has_plain_ids or (bool(greys) and greys <= set(ids))
    are_grey_ids = may_be_ids and all(value.is_grey for value in in_palettes)
    for value in in_palettes:
        by_id[value.id].add(value.colour)
        is_anothers = (
            value.colour in colours and of_class.get(value.as_id, value.colour) != value.colour
        )
        is_packed_grey = are_grey_ids and value.shown & 255 != value.id
        if len(by_id[value.id]) > 1 or is_anothers or is_packed_grey:
            return value
    return None


def _as_read(value: Value, reading: Reading) -> int:
    return value.shown if reading == "colours" else value.as_id


def _in_own_values(samples: Dataset, legend: Legend, own: Legend) -> Legend:
    """Return the classes with the ids and colours that this set has for them."""
    if legend.names and own.names:
        is_shared = set(own.names) & set(legend.names) - {BACKGROUND}
        rows = _rows_of(legend.names, own.names, own.ids == legend.ids and not is_shared)
        if rows and not is_shared:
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
        keeps_colours = ids == legend.ids and not colours
        legend = legend._replace(ids=ids, colours=legend.colours if keeps_colours else colours)
    elif own.colours and own.ids == legend.ids:
        legend = legend._replace(colours=own.colours)
    return legend._replace(
        ignored=(*legend.ignored, *own.ignored),
        ignored_colours=(*legend.ignored_colours, *own.ignored_colours),
    )


def _rows_of(wanted: Sequence[str], own: Sequence[str], may_be_renamed: bool) -> list[int | None]:
    """Look up classes by their names or colours. Return nothing if they are only renamed."""
    if may_be_renamed and not any(a != b and a in own for a, b in zip(wanted, own, strict=True)):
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
    shown = sorted(scan.kinds.keys() & {"stored", "upright"}) or [usual or "auto"]
    choices = (
        store_of(samples).drawn_on,
        samples.spec.data.masks_drawn_on,
        shown[0] if len(shown) == 1 else "auto",
    )
    turn = next((choice for choice in choices if choice != "auto"), "auto")
    if turn == "auto" and "either" in scan.kinds:
        return turn, [mask_problem(samples, scan.kinds["either"].first_sample, UNKNOWN_TURN)]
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
        return [mask_problem(samples, lossy.first_sample, message)]
    if store_of(samples).legend or not drops_255:
        return []
    if stated == "cityscapes" and 255 in ids and ids <= {*range(19), 255}:
        message = (
            "has Cityscapes' training ids, 0 to 18, but data.mask_format cityscapes is for the "
            "files *_labelIds.png. Give those, or set data.mask_format to ids."
        )
        return [mask_problem(samples, scan.busiest, message)]
    binary = scan.kinds.get("only 0 and 255")
    may_be_two = stated == "auto" and (field.classes == 2 or len(ids) == 2)
    if binary and may_be_two and "255 and another id" not in scan.kinds:
        message = (
            "has only 0 and 255, and since 255 is ignored, its object would vanish. For two "
            "classes, set --data.mask_format binary. If 255 does mark unlabelled pixels, set it "
            "to ids."
        )
        return [mask_problem(samples, binary.first_sample, message)]
    return []
