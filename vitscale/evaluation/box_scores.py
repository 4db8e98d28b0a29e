"""COCO's average precision of detections, and which of them are hits and false alarms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vitscale.data.labels.box_tables import CROWD, DIFFICULT, USUAL, BoxTable, areas_of
from vitscale.errors import missing_extra
from vitscale.evaluation.found_boxes import Found

SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}  # These are areas.
MOST_SCORED = 100  # Of each image and class, this many detections count.
HIT, FALSE_ALARM, IGNORED = range(3)
_LEAST_IOU = 0.5  # A hit has this much.
_AT_50, _AT_75 = 0, 5  # COCO's thresholds go from 0.5 to 0.95.


def require_scorer() -> Any:
    try:
        import faster_coco_eval
    except ImportError as error:
        raise missing_extra("Scoring boxes", "detect", "faster-coco-eval") from error
    return faster_coco_eval


def scored_areas(rows: np.ndarray) -> np.ndarray:
    """Return the areas that sort objects by size: the file's own, or else the boxes'.

    A difficult object gets -1. That is outside every range, so it is ignored as VOC ignores it.
    """
    areas = np.where(np.isnan(rows["area"]), areas_of(rows["corners"]), rows["area"])
    return np.where(rows["kind"] == DIFFICULT, -1, areas)


def most_of_a_class(truth: BoxTable) -> int:
    """Return the most objects of one class that must be found in one image."""
    pairs = truth.owners * truth.legend.classes + truth.rows["category"]
    _, counts = np.unique(pairs[truth.rows["kind"] == USUAL], return_counts=True)
    return int(counts.max(initial=0))


def average_precisions(
    truth: BoxTable, found: Mapping[int, Found]
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Score the images that `found` has. Return the means, and the columns by class, in percent.

    A class or a size that has no object gets NaN.
    """
    library, classes = require_scorer(), truth.legend.classes
    # Equal scores are ranked by their images' ids, as in pycocotools, however the set is shuffled.
    samples = sorted(found, key=lambda n: (len(truth.image_ids[n]), truth.image_ids[n], n))

    def as_coco(entries: list[dict[str, Any]]) -> Any:
        for number, entry in enumerate(entries, 1):  # An id of 0 would mean "not matched".
            entry["id"] = number
        ids = {"images": range(len(samples)), "categories": range(classes)}
        content = {name: [{"id": n} for n in numbers] for name, numbers in ids.items()}
        return library.COCO(content | {"annotations": entries})

    objects, detections = list[dict[str, Any]](), list[dict[str, Any]]()
    for image, sample in enumerate(samples):
        rows, (corners, scores, numbers) = truth.rows_of(sample), found[sample]
        objects += _entries(
            image, rows["corners"], rows["category"], scored_areas(rows), rows["kind"] == CROWD
        )
        entries = _entries(image, corners, numbers, areas_of(corners), np.zeros(len(scores)))
        detections += (e | {"score": s} for e, s in zip(entries, scores.tolist(), strict=True))
    precision = np.full((10, 1, classes, 1 + len(SIZES)), -1.0)
    if objects:
        scorer = library.COCOeval_faster(as_coco(objects), as_coco(detections), "bbox")
        scorer.params.maxDets = [MOST_SCORED]
        scorer.evaluate()
        scorer.accumulate()
        precision = scorer.eval["precision"][..., -1]  # (thresholds, recalls, classes, sizes)
    ap = 100 * np.where(precision < 0, np.nan, precision).mean(axis=1)
    by_class = {"ap": ap[..., 0].mean(axis=0), "ap50": ap[_AT_50, :, 0], "ap75": ap[_AT_75, :, 0]}
    by_size = {f"ap_{size}": ap[..., n].mean(axis=0) for n, size in enumerate(SIZES, 1)}
    columns = by_class | by_size
    means = {n: np.nan if np.isnan(c).all() else float(np.nanmean(c)) for n, c in columns.items()}
    return means, by_class


def _entries(image: int, corners: np.ndarray, *columns: np.ndarray) -> list[dict[str, Any]]:
    boxes = np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)
    return [
        {"image_id": image, "bbox": box, "category_id": number, "area": area, "iscrowd": int(crowd)}
        for box, number, area, crowd in zip(*(c.tolist() for c in (boxes, *columns)), strict=True)
    ]


class Matches(NamedTuple):
    """How one image's detections fare at an IoU of 0.5."""

    outcomes: np.ndarray  # Each detection is a HIT, a FALSE_ALARM, or IGNORED.
    found_with: np.ndarray  # Each object has its hit's score, 0 if none, or infinity if ignored.


def match(rows: np.ndarray, found: Found) -> Matches:
    """Give each detection, from the highest score down, the free object that it overlaps most."""
    boxes, kinds = rows["corners"], rows["kind"]
    lows = np.maximum(found.corners[:, None, :2], boxes[:, :2])
    highs = np.minimum(found.corners[:, None, 2:], boxes[:, 2:])
    shared, own = (highs - lows).clip(min=0).prod(axis=-1), areas_of(found.corners)[:, None]
    overlaps = shared / np.where(kinds == CROWD, own, own + areas_of(boxes) - shared)
    fits = (overlaps >= _LEAST_IOU) & (found.classes[:, None] == rows["category"])
    outcomes, is_free = np.full(len(own), FALSE_ALARM), np.ones(len(rows), bool)
    found_with = np.where(kinds == USUAL, 0, np.inf)
    for number in np.flatnonzero(fits.any(axis=1)):
        usual = fits[number] & is_free & (kinds == USUAL)
        if (candidates := usual if usual.any() else fits[number] & is_free).any():
            best = (overlaps[number] * candidates).argmax()
            is_free[best], outcomes[number] = kinds[best] == CROWD, HIT if usual.any() else IGNORED
            found_with[best] = max(found_with[best], found.scores[number])
    return Matches(outcomes, found_with)


def best_threshold(scores: np.ndarray, outcomes: np.ndarray, objects: int) -> float | None:
    """Return the least score to keep for the highest F1, or None if nothing is a hit."""
    if not (outcomes == HIT).any():
        return None
    order = np.argsort(-scores, kind="stable")
    hits, kept = (np.cumsum(each[order]) for each in (outcomes == HIT, outcomes != IGNORED))
    ends_a_tie = np.append(np.diff(scores[order]) < 0, True)
    return float(scores[order][(hits / (kept + objects) * ends_a_tie).argmax()])
