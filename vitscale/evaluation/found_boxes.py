"""A detector's boxes in the original images, and writing them in COCO's format for results."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vitscale.data.labels.boxes import in_source
from vitscale.data.sample import Geometry
from vitscale.errors import UserError
from vitscale.model.heads.detection import Detections
from vitscale.store.atomic import staged


class Found(NamedTuple):
    """One image's detections, with the highest score first."""

    corners: np.ndarray  # They are (n, 4): x0, y0, x1, y1 in the upright image's pixels.
    scores: np.ndarray
    classes: np.ndarray

    def where(self, chosen: np.ndarray) -> "Found":
        return Found(self.corners[chosen], self.scores[chosen], self.classes[chosen])

    def above(self, min_score: float) -> "Found":
        return self.where(self.scores >= min_score)


NOTHING = Found(np.zeros((0, 4)), np.zeros(0), np.zeros(0, np.int64))


def found_in(outputs: Any, geometries: Sequence[Geometry | None], classes: int) -> list[Found]:
    """Map a batch's detections to their images. Empty slots and boxes in the padding are dropped.

    So is whatever isn't finite, so that a broken model scores nothing.
    """
    _check(outputs, len(geometries))
    corners, scores = (each.detach().cpu().double().numpy() for each in outputs[:2])
    found = []
    for geometry, *row in zip(geometries, corners, scores, outputs[2].cpu().numpy(), strict=True):
        assert geometry
        slots = Found(*row)
        slots = slots.where((slots.scores > 0) & np.isfinite(slots.corners).all(axis=1))
        if ((slots.scores > 1) | (slots.classes < 0) | (slots.classes >= classes)).any():
            raise UserError(
                f"Detections need scores from 0 to 1, and classes from 0 to {classes - 1}."
            )
        slots = slots.where(_has_area(slots.corners))
        slots = slots._replace(corners=in_source(slots.corners, geometry))
        slots = slots.where(_has_area(slots.corners))
        found.append(slots.where(np.argsort(-slots.scores, kind="stable")))
    return found


def _has_area(corners: np.ndarray) -> np.ndarray:
    return np.asarray((corners[:, 2:] > corners[:, :2]).all(axis=1))


def _check(outputs: Any, rows: int) -> None:
    if isinstance(outputs, Detections):
        boxes, scores, classes = outputs
        has_shapes = boxes.shape == (*scores.shape, 4) and classes.shape == scores.shape
        has_types = boxes.dtype == torch.float32 and classes.dtype == torch.int64
        if has_shapes and has_types and scores.ndim == 2 and len(scores) == rows:
            return
    raise UserError(
        "A detection head, and its objective's Scores.outputs in evaluation, must give "
        "vitscale.Detections: float32 boxes (batch, slots, 4), scores (batch, slots), and int64 "
        "classes (batch, slots)."
    )


def image_ids_from(names: Sequence[str]) -> list[int | str]:
    """Return ids for images that have none: their stems as numbers, as in COCO, or their names."""
    stems = [Path(name).stem for name in names]
    if all(stem.isascii() and stem.isdecimal() for stem in stems):
        numbers: list[int | str] = [int(stem) for stem in stems]
        if len(set(numbers)) == len(names):
            return numbers
    return list(names)


@contextmanager
def coco_results(path: Path, ids: Sequence[int]) -> Iterator[Callable[[Any, Found], None]]:
    """Yield a function that writes an image's detections. The file appears once whole.

    `ids` are the classes' category ids. A class with -1 is left out.
    """
    separator = "\n"

    def write(image_id: Any, found: Found) -> None:
        nonlocal separator
        for (x0, y0, x1, y1), score, number in zip(*(each.tolist() for each in found), strict=True):
            if ids[number] >= 0:
                box = [round(value, 3) for value in (x0, y0, x1 - x0, y1 - y0)]
                entry = {"image_id": image_id, "category_id": ids[number], "bbox": box}
                file.write(separator + json.dumps(entry | {"score": float(f"{score:.9g}")}))
                separator = ",\n"

    try:
        with staged(path) as draft, draft.open("w") as file:
            file.write("[")
            yield write
            file.write("\n]\n")
    except OSError as error:
        raise UserError(f"Can't write the results to {path}: {error.strerror}.") from error
