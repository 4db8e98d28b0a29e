"""Data that is allowed, but seldom meant."""

from contextlib import suppress
from itertools import combinations

import numpy as np

from vitscale.credentials import redact
from vitscale.data.dataset import Dataset, DataSource
from vitscale.data.images import Picture, Undecodable, decode, open_image
from vitscale.data.mixture import sources_of
from vitscale.data.problems import Problem, log_remarks

_LABELS_COMPARED = 100_000
_IMAGES_LOOKED_AT = 16
_FAINTEST = 16  # of 255: the brightest that 12 bits in 16 can be


def doubts(train: Dataset, val: Dataset | None) -> list[Problem]:
    """What is allowed, but seldom meant."""
    found = overlaps(train, val) if val else []
    if train.data.run_length > 1 and _is_sorted_by_class(train):
        message = (
            "The training shards are sorted by class, so with data.run_length a batch holds few "
            "classes. `vitscale pack` shuffles them."
        )
        found.append(Problem(message, stops_training=False))
    return found


def overlaps(train: Dataset, val: Dataset) -> list[Problem]:
    return [problem for source in sources_of(train) for problem in _overlap(source, val.source)]


def _overlap(first: DataSource, second: DataSource) -> list[Problem]:
    return first.doubts(second) if type(first) is type(second) else []


def table_conflicts(train: Dataset, val: Dataset | None) -> list[Problem]:
    """Keys that start again in each set would give one of them the labels of other images."""
    sources, data = sources_of(train) + ([val.source] if val else []), train.data
    labelled = [(source, *source.table_rows) for source in sources if source.table_rows]
    if data.labels and not labelled and sources[1:] and data.source in ("shards", "folders"):
        return [Problem(f"The table {redact(data.labels)} names none of the images.")]
    for (first, table, rows), (second, other, its_rows) in combinations(labelled, 2):
        shared = int((rows & its_rows).sum()) if table == other else 0
        if shared and not _overlap(first, second):
            both = (
                "both a training and a validation image. Give the validation data a table of its "
                "own, as data.val_labels."
                if second.role == "val"
                else f"an image of both {first.file_of(0)} and {second.file_of(0)}. Pack each set "
                "with its own labels first."
            )
            return [Problem(f"{shared:,} rows of {table} name {both}")]
    return []


def _is_sorted_by_class(samples: Dataset) -> bool:
    _, counts = np.unique(
        samples.labels(slice(None, None, 1 + len(samples) // _LABELS_COMPARED)), return_counts=True
    )
    if len(counts) < 2:
        return False
    labels = samples.labels(slice(_LABELS_COMPARED))
    by_chance = np.square(counts / counts.sum()).sum()
    return bool((labels[1:] == labels[:-1]).mean() > (1 + by_chance) / 2)


def odd_classes(train: Dataset, may_be_one: bool) -> list[Problem]:
    """A single class, or about as many as there are images."""
    if train.task != "single_label" or len(train) < 2:
        return []
    (used,) = train.class_counts().nonzero()
    fix = "Is it the right folder, field or column?"
    if len(used) == 1:
        name = train.classes.name(used[0])
        message = f"All {len(train):,} training images have one class, {name!r}, so nothing can be"
        return [Problem(f"{message} learned from them alone. {fix}", stops_training=not may_be_one)]
    if len(used) > max(0.9 * len(train), 4):
        message = f"The {len(train):,} training images have {len(used):,} classes, about one each."
        regression = "For a regression, set data.task to regression."
        return [Problem(f"{message} {fix} {regression}", stops_training=False)]
    return []


def blank_images(samples: Dataset) -> list[Problem]:
    """If most of a few decode to black, or deep ones to white."""
    spread = np.linspace(0, len(samples) - 1, min(len(samples), _IMAGES_LOOKED_AT), dtype=int)
    peaks = []
    for pending in samples.request(spread.tolist()):
        with suppress(Undecodable):
            peaks.append(_peak_if_blank(pending()))
    samples.source.cancel_requests()
    blank = [peak for peak in peaks if peak is not None]
    if 2 * len(blank) <= len(peaks):
        return []
    level = 2 ** max(1, int(max(blank)).bit_length()) - 1
    message = (
        f"{len(blank)} of {len(peaks)} images at {samples.file_of(0)} decode to almost black or "
        f"white, with values up to {max(blank):,.6g}."
    )
    if max(blank):
        message += (
            " If they use fewer bits than their files have, or another range, "
            f"`vitscale pack --white_level {level}` rescales them."
        )
    return [Problem(message, stops_training=False)]


def warn_if_blank(samples: Dataset) -> None:
    log_remarks([], blank_images(samples))


def _peak_if_blank(image: Picture) -> float | None:
    pixels = np.asarray(decode(image, least_side=64))
    if (original := open_image(image)).mode[0] not in "IF":
        return float(pixels.max()) if pixels.max() < _FAINTEST else None
    is_blank = pixels.max() < _FAINTEST or (pixels == 255).mean() > 0.5
    return float(np.nan_to_num(np.asarray(original), posinf=0).max()) if is_blank else None
