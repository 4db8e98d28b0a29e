"""What `vitscale check` finds out about a data set."""

import random
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from vitscale.config import Config
from vitscale.data.io.arrays import in_parts
from vitscale.data.io.images import Undecodable, decode, open_image, size_and_orientation
from vitscale.data.labels.boxes import Boxes
from vitscale.data.labels.captions import Captions
from vitscale.data.labels.legends import Legend
from vitscale.data.labels.mask_files import BadMask
from vitscale.data.labels.masks import Mask
from vitscale.data.labels.overlays import draw_boxes, overlay, palette
from vitscale.data.problems import Problem, any_fatal
from vitscale.data.sets.box_classes import BoxReport, describe_boxes, match_box_sets
from vitscale.data.sets.captioned import CaptionReport, captions_of, describe_captions
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.label_checks import odd_classes, too_few, unshuffled_runs
from vitscale.data.sets.mask_classes import match_mask_sets, too_few_classes
from vitscale.data.sets.mask_matching import pixels_by_class
from vitscale.data.sets.matching import match_sets
from vitscale.data.sets.opening import data_notes
from vitscale.data.sets.subsets import training_subset
from vitscale.data.sets.vetting import too_many_undecodable, vet
from vitscale.data.sources.box_stores import BoxStore
from vitscale.errors import UserError
from vitscale.runtime.parallel import map_with_progress
from vitscale.store.atomic import staged

_AT_A_TIME = 256


class Spread(NamedTuple):
    min: int
    median: int
    max: int


@dataclass(frozen=True)
class Pictures:
    tried: int
    kinds: dict[str, int]  # These are counts by format and mode, such as "JPEG RGB".
    width: Spread | None
    height: Spread | None
    undecodable: dict[int, str]  # This gives the reason for each sample that failed.


def survey_pictures(samples: Dataset, limit: int | None) -> Pictures:
    """Decode all the images, or `limit` evenly spaced ones, and summarise them."""
    count = min(len(samples), limit or len(samples))
    chosen = np.arange(count) * len(samples) // max(1, count)
    jobs = [chosen[start : start + _AT_A_TIME] for start in range(0, count, _AT_A_TIME)]
    parts = map_with_progress(partial(_survey, samples), jobs, "Decoding images")
    sizes = np.concatenate([np.zeros((0, 2), np.int32), *(sizes for _, sizes, _ in parts)])
    return Pictures(
        tried=count,
        kinds=dict(sum((kinds for kinds, _, _ in parts), Counter[str]()).most_common()),
        width=_spread(sizes[:, 0]),
        height=_spread(sizes[:, 1]),
        undecodable={sample: why for *_, failures in parts for sample, why in failures.items()},
    )


def _survey(samples: Dataset, part: np.ndarray) -> tuple[Counter[str], np.ndarray, dict[int, str]]:
    kinds, sizes, failures = Counter[str](), [], {}
    for sample, pending in zip(part, samples.request(part.tolist()), strict=True):
        try:
            encoded = pending()
            sizes.append(decode(encoded).size)
            header = open_image(encoded)
            kinds[f"{header.format or 'decoded'} {header.mode}"] += 1
        except Undecodable as reason:
            failures[int(sample)] = str(reason)
    failures = samples.lacking_fields(part.tolist()) | failures
    return kinds, np.array(sizes, np.int32).reshape(-1, 2), failures


def _spread(values: np.ndarray) -> Spread | None:
    return Spread(*map(int, np.percentile(values, [0, 50, 100]))) if len(values) else None


# The report: all that a run would find in its data before the first step, and more.

IMAGES_TRIED = 1000
_CAPTIONS_READ = 100_000


@dataclass(frozen=True)
class MaskReport:
    scanned: int
    classes: list[dict[str, Any]]  # Each has its name, its id and its fraction of all pixels.
    ignored: float


@dataclass(frozen=True)
class SetReport:
    samples: int = 0
    shards: int = 0
    image_bytes: int = 0
    labels_from: str | None = None
    class_counts: dict[str, int] = field(
        default_factory=dict
    )  # It has only the classes that occur.
    masks: MaskReport | None = None
    boxes: BoxReport | None = None  # With boxes, `class_counts` counts them.
    captions: CaptionReport | None = None
    fields: dict[str, int] = field(default_factory=dict)
    pictures: Pictures | None = None


@dataclass(frozen=True)
class Report:
    train: SetReport = field(default_factory=SetReport)
    val: SetReport | None = None
    classes: int = 0
    task: str | None = None
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    with_masks: Dataset | None = None  # This is the training set, once its masks have classes.
    with_boxes: Dataset | None = None

    @property
    def training_would_start(self) -> bool:
        return not any_fatal(self.problems)


def check(
    config: Config, train: Dataset, val: Dataset | None, decode_all: bool, labelled: bool
) -> Report:
    problems = train.problems + (val.problems if val is not None else [])
    classes, notes = 0, data_notes(train, val)
    if train.spec.store == "masks" and train.store and not any_fatal(problems):
        train, val, legend, found = match_mask_sets(train, val, config.model, thorough=decode_all)
        problems, classes = problems + (found or too_few_classes(train)), legend.classes
    elif labelled:
        train, val, classes, label_problems = match_sets(train, val, config.model.num_classes)
        problems += label_problems
        if not any_fatal(problems):
            problems += odd_classes(train, may_be_one=classes > 1)
    if len(train) and "batch_size" in config.train.model_fields_set:
        is_sound = not any_fatal(problems)
        subset = training_subset(train, config.data) if is_sound else train
        problems += too_few(len(subset), config.train.batch_size)
    problems += unshuffled_runs(train, config.data.run_length)

    limit = None if decode_all else IMAGES_TRIED
    train_report = _describe(train, labelled, limit)
    val_report = None if val is None else _describe(val, labelled, limit)
    too_many = []
    for samples, report in (train, train_report), (val, val_report):
        if samples and report and (pictures := report.pictures):
            problems += starmap(samples.undecodable, pictures.undecodable.items())
            too_many += too_many_undecodable(samples, pictures.undecodable, pictures.tried)
    if len(train):
        problems += too_many or vet(train, {"val": val} if val else {}, config.eval.seen)
    if 0 < len(train_report.class_counts) < classes:
        empty = classes - len(train_report.class_counts)
        notes.append(f"{empty:,} of the {classes:,} classes have no sample to train on.")
    task, with_masks = train.task if labelled else None, train if train.mask_scan else None
    whole = Report(train_report, val_report, classes, task, problems, notes, with_masks)
    return with_boxes(whole, config, train, val) if train.spec.store == "boxes" else whole


def with_boxes(report: Report, config: Config, train: Dataset, val: Dataset | None) -> Report:
    """Add what the sets' boxes show, unless a problem with them is known already."""
    if any_fatal(train.problems + (val.problems if val is not None else [])):
        return report
    try:
        train, val, legend = match_box_sets(train, val, config.model)
    except UserError as error:
        return replace(report, problems=[*report.problems, Problem(str(error))])

    def counted(about: SetReport, samples: Dataset) -> SetReport:
        boxes, class_counts = describe_boxes(samples)
        return replace(about, boxes=boxes, class_counts=class_counts, labels_from="boxes")

    of_train, notes = counted(report.train, train), report.notes
    if empty := legend.classes - len(of_train.class_counts):
        notes = [*notes, f"{empty:,} of the {legend.classes:,} classes have no box to train on."]
    return replace(
        report,
        train=of_train,
        val=counted(report.val, val) if report.val and val else None,
        classes=report.classes or legend.classes,
        notes=notes,
        with_boxes=train,
    )


def _describe(samples: Dataset, labelled: bool, limit: int | None) -> SetReport:
    counts = samples.class_counts().astype(int).tolist() if labelled else []
    about = {"labels_from": "data source"} | samples.source.survey()
    return SetReport(
        **about | ({} if labelled else {"labels_from": None}),  # type: ignore[arg-type]
        samples=len(samples),
        image_bytes=0 if samples.sizes is None else _total(samples.sizes),
        class_counts={samples.classes.name(n): count for n, count in enumerate(counts) if count},
        masks=_describe_masks(samples),
        captions=_describe_captions(samples, limit),
        pictures=survey_pictures(samples, limit) if len(samples) else None,
    )


def _total(sizes: np.ndarray) -> int:
    return sum(int(part.sum(dtype=np.int64)) for part in in_parts(sizes))


def _describe_captions(samples: Dataset, limit: int | None) -> CaptionReport | None:
    has_captions = samples.store and samples.spec.field_of(Captions)
    return describe_captions(samples, limit and _CAPTIONS_READ) if has_captions else None


def _describe_masks(samples: Dataset) -> MaskReport | None:
    if not (samples.mask_scan and (mask := samples.spec.field_of(Mask))):
        return None
    pixels, legend = pixels_by_class(samples), mask.legend
    *fractions, ignored = (pixels / max(1, pixels.sum())).tolist()
    rows = zip(legend.names or map(str, legend.ids), legend.ids, fractions, strict=True)
    classes = [{"name": name, "id": value, "fraction": part} for name, value, part in rows]
    return MaskReport(samples.mask_scan.scanned, classes, ignored)


# The contact sheet, which shows at a glance whether images and labels belong together.

_COLUMNS, _ROWS = 8, 6
_SIDE, _CAPTION, _GAP = 160, 34, 6
_KEY_HEIGHT, _MOST_KEYED = 20, 256  # Under the images is a key to the colours of classes.


def write_contact_sheet(samples: Dataset, path: Path, boxes: Dataset | None = None) -> None:
    """Draw a fixed choice of samples with their labels or masks, sorted by class.

    `boxes` are the same samples with their boxes, which are drawn too.
    """
    chosen = random.Random(0).sample(range(len(samples)), min(len(samples), _COLUMNS * _ROWS))
    chosen.sort(key=lambda sample: (samples.label(sample), sample))
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    rows = -(-len(chosen) // _COLUMNS)
    mask = samples.spec.field_of(Mask) if samples.mask_scan else None
    keys = _keys(mask.legend, palette(mask.classes, mask.legend.colours)) if mask else []
    if boxes and (kind := boxes.spec.field_of(Boxes)):
        keys += _keys(kind.legend, palette(kind.legend.classes), is_filled=False)
    bottom = _GAP + rows * height
    size = _GAP + _COLUMNS * width, bottom + -(-len(keys) // _COLUMNS) * _KEY_HEIGHT
    sheet = Image.new("RGB", size, "white")
    for index, sample in enumerate(chosen):
        row, column = divmod(index, _COLUMNS)
        sheet.paste(_cell(samples, sample, boxes), (_GAP + column * width, _GAP + row * height))
    for number, key in enumerate(keys):
        row, column = divmod(number, _COLUMNS)
        sheet.paste(key, (_GAP + column * width, bottom + row * _KEY_HEIGHT))
    try:
        with staged(path) as draft:
            sheet.save(draft, Image.registered_extensions()[path.suffix.lower()])
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"Can't write the contact sheet {path}: {error}") from error


def _cell(samples: Dataset, sample: int, boxes: Dataset | None) -> Image.Image:
    cell = Image.new("RGB", (_SIDE, _SIDE + _CAPTION), "white")
    pen = ImageDraw.Draw(cell)
    try:
        picture = decode(samples.read(sample))
        size = [max(1, _SIDE * side // max(picture.size)) for side in picture.size]
        small = _with_mask(picture.resize(size), samples, sample)
        if boxes and isinstance(boxes.store, BoxStore):
            found, colours = boxes.store.of(sample), palette(len(boxes.class_names or ()))
            small = draw_boxes(small, found.at_size(small.size[::-1]), colours[found.classes])
        cell.paste(ImageOps.pad(small, (_SIDE, _SIDE), color="lightgrey"))
    except Undecodable:
        pen.text((_GAP, _SIDE // 2), "can't be decoded", "red")
    except BadMask:
        pen.text((_GAP, _SIDE // 2), "its mask can't be used", "red")
    name = "" if samples.store else samples.label_text(sample) or "no label"
    if samples.store and samples.spec.field_of(Captions):
        (captions,) = captions_of(samples, [sample])
        name = captions[0] if captions else "no caption"
    pen.text((0, _SIDE + 2), name[:40], "black", ImageFont.load_default(14))
    key = samples.key(sample)[-28:].encode("ascii", "replace").decode()
    pen.text((0, _SIDE + 20), key, "grey", ImageFont.load_default(10))
    return cell


def _with_mask(picture: Image.Image, samples: Dataset, sample: int) -> Image.Image:
    if not (samples.store and samples.mask_scan and (mask := samples.spec.field_of(Mask))):
        return picture
    (read,) = samples.store.request([sample])
    upright = mask.upright(mask.decode(read()), *size_and_orientation(samples.read(sample)))
    return overlay(picture, np.asarray(upright), palette(mask.classes, mask.legend.colours))


def _keys(legend: Legend, colours: np.ndarray, is_filled: bool = True) -> list[Image.Image]:
    """Draw each class's colour beside its id and name."""
    keys = []
    for number, colour in enumerate(colours[:_MOST_KEYED].tolist()):
        keys.append(Image.new("RGB", (_SIDE, _KEY_HEIGHT), "white"))
        pen, name = ImageDraw.Draw(keys[-1]), legend.names[number] if legend.names else ""
        pen.rectangle((0, 2, 14, 16), tuple(colour) if is_filled else None, tuple(colour), 2)
        pen.text((20, 2), f"{legend.ids[number]} {name}"[:40], "black", ImageFont.load_default(12))
    return keys
