"""COCO's average precision of the boxes that `predict` gives, in each image's original pixels."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vitscale.config import Config
from vitscale.data.io.images import Undecodable, decode
from vitscale.data.labels.box_tables import USUAL
from vitscale.data.labels.overlays import draw_boxes
from vitscale.data.sample import Batch
from vitscale.data.sets.box_classes import table_of
from vitscale.data.sets.dataset import Dataset
from vitscale.evaluation import page
from vitscale.evaluation.box_scores import (
    FALSE_ALARM,
    HIT,
    MOST_SCORED,
    SIZES,
    Matches,
    average_precisions,
    best_threshold,
    match,
    most_of_a_class,
    require_scorer,
    scored_areas,
)
from vitscale.evaluation.evaluators.base import Evaluation, SetEvaluator, WriteUp
from vitscale.evaluation.found_boxes import NOTHING, Found, coco_results, found_in, image_ids_from
from vitscale.evaluation.predicted_boxes import MIN_SCORE
from vitscale.evaluation.predicting import csv_rows
from vitscale.objectives import Scores

log = logging.getLogger(__name__)

_WORST_SHOWN, _THUMBNAIL = 24, 480
_OUTCOMES = "hit", "false alarm", "ignored", "miss"  # The first three are numbered as in `match`.
_COLOURS = np.array([[0, 200, 80], [230, 0, 40], [160, 160, 160], [255, 190, 0]], np.uint8)


class Detection(SetEvaluator):
    """Gathers all detections, and scores them in the samples' order. Scores are percentages."""

    names: tuple[str, ...] = ("ap", "ap50", "ap75", *(f"ap_{size}" for size in SIZES))
    writes_up = True

    def __init__(self, set_name: str, dataset: Dataset, config: Config) -> None:
        super().__init__(set_name, dataset, config)
        require_scorer()  # A run must not learn only at its first evaluation that it is missing.
        self._truth = table_of(dataset)
        areas = scored_areas(self._truth.rows[self._truth.rows["kind"] == USUAL])
        absent = [
            f"ap_{n}" for n, (a, b) in SIZES.items() if not ((a <= areas) & (areas <= b)).any()
        ]
        self.names = tuple(name for name in self.names if name not in absent)
        if (most := most_of_a_class(self._truth)) > MOST_SCORED:
            log.info(
                "An image of %s has %d objects of one class, but COCO's AP counts only %d "
                "detections of a class in an image. So it can't reach 100%%.",
                *(dataset.file_of(0), most, MOST_SCORED),
            )

    def start(self) -> None:
        self._found: dict[int, Found] = {}

    def add(self, batch: Batch, scores: Scores) -> None:
        found = found_in(scores.outputs, batch.geometries, self.config.model.classes)
        self._found |= {image.sample: NOTHING for image in batch.bad}  # Their objects are missed.
        for row in batch.decoded_rows:
            sample, geometry = batch.samples[row], batch.geometries[row]
            assert geometry
            # If `pack` has reduced the image, its annotation still has the original's size.
            zoom = np.tile((self._truth.sizes[sample] / geometry.source_size)[::-1], 2)
            self._found[sample] = found[row]._replace(corners=found[row].corners * zoom)

    def finish(self) -> Mapping[str, Any]:
        self._found = {n: each for rank in self.gather(self._found) for n, each in rank.items()}
        means, columns = self.world.on_first(lambda: average_precisions(self._truth, self._found))
        self.by_class = {name: torch.from_numpy(column) for name, column in columns.items()}
        return {name: means[name] for name in self.names}

    # What `vitscale evaluate` shows besides the metrics.

    def write_up(self, about: WriteUp) -> Evaluation:
        return self.world.on_first(lambda: self._written_up(about))

    def _written_up(self, about: WriteUp) -> Evaluation:
        truth, samples = self._truth, sorted(self._found)
        matches = {n: match(truth.rows_of(n), self._found[n]) for n in samples}
        scores = np.concatenate([self._found[n].scores for n in samples])
        outcomes = np.concatenate([matches[n].outcomes for n in samples])
        objects = sum(int(np.isfinite(each.found_with).sum()) for each in matches.values())
        least = best_threshold(scores, outcomes, objects) or MIN_SCORE

        counts = np.zeros((3, truth.legend.classes), np.int64)
        by_image: dict[int, list[int]] = {}  # Each has its boxes, misses and false alarms.
        for sample, (outcomes, found_with) in matches.items():
            found, labels = self._found[sample], truth.rows_of(sample)["category"]
            alarms = found.classes[(outcomes == FALSE_ALARM) & (found.scores >= least)]
            kinds = labels[np.isfinite(found_with)], labels[found_with < least], alarms
            by_image[sample] = list(map(len, kinds))
            for row, numbers in zip(counts, kinds, strict=True):
                np.add.at(row, numbers, 1)
        boxes, misses, false_alarms = torch.from_numpy(counts)
        self.by_class = {"boxes": boxes, **self.by_class}
        self.by_class |= {"misses": misses, "false_alarms": false_alarms}
        classes = [row for row in self.rows_by_class(about.names) if row["boxes"]]

        if (path := about.predictions) and path.suffix.lower() == ".json":
            self._write_results(path)
        elif path:
            with csv_rows(path, ["shard", "key", "boxes", "misses", "false_alarms"]) as write:
                for sample in samples:
                    cells = map(str, by_image[sample])
                    write([self.dataset.file_of(sample), self.dataset.key(sample), *cells])
        details = {"min_score": least, "misses": int(misses.sum())}
        details["false_alarms"] = int(false_alarms.sum())
        if about.report:
            worst = sorted(samples, key=lambda n: -sum(by_image[n][1:]))[:_WORST_SHOWN]
            shown = (n for n in worst if any(by_image[n][1:]))
            parts = _summary(classes, details)
            for sample in shown:
                with suppress(Undecodable):
                    parts.append(self._pictures(sample, matches[sample], least, about.names))
            page.write(about.report, about.model, self.dataset, about.metrics, parts)
        return Evaluation(about.metrics, classes, details)

    def _write_results(self, path: Path) -> None:
        samples = range(len(self.dataset))
        ids: list[Any] = list(map(self._truth.image_id, samples))
        if None in ids or len(set(map(str, ids))) < len(ids):
            ids = image_ids_from(list(map(self.dataset.key, samples)))
        with coco_results(path, self._truth.legend.ids) as write:
            for sample in samples:
                write(ids[sample], self._found[sample])

    def _pictures(self, sample: int, matches: Matches, least: float, names: list[str]) -> str:
        """Draw an image's objects with the misses, and beside it its detections."""
        rows, found = self._truth.rows_of(sample), self._found[sample].above(least)
        size = self._truth.sizes[sample, ::-1]
        small = [max(1, round(_THUMBNAIL * side / size.max())) for side in size.tolist()]
        picture, zoom = decode(self.dataset.read(sample)).resize(small), np.tile(small / size, 2)
        is_missed, outcomes = matches.found_with < least, matches.outcomes[: len(found.scores)]
        of_objects = np.select([is_missed, matches.found_with == math.inf], [3, 2], HIT)
        labels = [names[number] for number in rows["category"]]
        guesses = [f"{names[n]} {p:.2f}" for n, p in zip(found.classes, found.scores, strict=True)]
        alarms = np.count_nonzero(outcomes == FALSE_ALARM)
        return page.row_of_pictures(
            f"{self.dataset.key(sample)}: misses {is_missed.sum()}, false alarms {alarms}",
            {
                "Labelled": draw_boxes(
                    picture, rows["corners"] * zoom, _COLOURS[of_objects], labels
                ),
                "Predicted": draw_boxes(picture, found.corners * zoom, _COLOURS[outcomes], guesses),
            },
        )


def _summary(classes: list[dict[str, Any]], details: dict[str, Any]) -> list[str]:
    return [
        "<h2>Classes</h2><p>In percent, with the lowest AP first.</p>",
        page.long_table(sorted(classes, key=lambda row: row["ap"]), "classes"),
        "<h2>Misses and false alarms</h2>",
        "<p>There are {misses:,} misses and {false_alarms:,} false alarms, at an IoU of 0.5 and "
        "scores from {min_score:.3g}. The images with the most come first.</p>".format(**details),
        page.legend(_OUTCOMES, _COLOURS),
    ]
