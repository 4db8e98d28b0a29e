"""Predicted boxes: as rows, as COCO's results, and drawn over their images."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from vitscale.config import Config, ModelConfig
from vitscale.config.plugins import find
from vitscale.data.io.images import decode
from vitscale.data.labels.box_tables import BoxTable
from vitscale.data.labels.legends import Legend
from vitscale.data.labels.overlays import draw_boxes, palette
from vitscale.data.problems import Problem, refuse
from vitscale.data.sets.box_classes import seeing_whole_images
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sources.box_frames import headers_of
from vitscale.data.sources.box_stores import CocoBoxes
from vitscale.errors import UserError
from vitscale.evaluation.found_boxes import Found, coco_results, image_ids_from
from vitscale.evaluation.image_files import Destinations, NameOf, file_in, refuse_equal_names
from vitscale.model.heads.detection import DetectionHead
from vitscale.store.atomic import staged_folder

MIN_SCORE = 0.3  # Unless the user gives another, rows and pictures have the boxes from this score.


@dataclass(frozen=True)
class PredictedBox:
    label: str
    score: float
    box: tuple[float, ...]  # It is x0, y0, x1, y1, in the upright image's pixels.
    category_id: int


def gives_boxes(model: ModelConfig) -> bool:
    return bool(model.head) and issubclass(find("model.head", str(model.head)), DetectionHead)


def for_detecting(config: Config) -> Config:
    """Return the settings with which a detector's images are opened: whole, and without labels."""
    if config.data.labels and ".json" not in config.data.labels.lower():
        raise UserError("Here, data.labels can only be a COCO file, which gives the results' ids.")
    return seeing_whole_images(config).with_data(labels=None, classes=None, label_field=None)


def as_rows(found: Found, names: Sequence[str], model: ModelConfig) -> list[PredictedBox]:
    ids = _ids(model)
    return [
        PredictedBox(names[n], float(f"{score:.6g}"), tuple(round(v, 2) for v in corners), ids[n])
        for corners, score, n in zip(*(each.tolist() for each in found), strict=True)
    ]


def _ids(model: ModelConfig) -> Sequence[int]:
    return Legend.of_model(model).ids or range(model.classes)


@contextmanager
def saving(
    sets: Sequence[Dataset],
    name_of: NameOf,
    config: Config,
    names: Sequence[str],
    destinations: Destinations | None,
    min_score: float | None,
) -> Iterator[Callable[[Dataset, int, Found], None]]:
    """Yield a function that saves a sample's boxes. The outputs appear once whole.

    Without a `min_score`, the results have all the boxes, which average precision needs.
    """
    results, overlays, overwrite = destinations or Destinations(None, None)
    colours = palette(len(names))

    def save(samples: Dataset, sample: int, found: Found) -> None:
        if results:
            write(image_ids[samples][sample], found.above(min_score or 0))
        if overlays:
            corners, scores, classes = found.above(MIN_SCORE if min_score is None else min_score)
            captions = [f"{names[n]} {p:.2f}" for n, p in zip(classes, scores, strict=True)]
            picture = draw_boxes(decode(samples.read(sample)), corners, colours[classes], captions)
            picture.save(file_in(folder, name_of(samples, sample), sample, "jpg"))

    try:
        with ExitStack() as stack:
            if results:
                image_ids, category_ids = _result_ids(sets, name_of, config, names)
                write = stack.enter_context(coco_results(results, category_ids))
            if overlays:
                refuse_equal_names(sets, name_of, "jpg")
                folder = stack.enter_context(staged_folder(overlays, overwrite))
            yield save
    except OSError as error:
        raise UserError(f"Can't write the pictures to {overlays}: {error}") from error


def _result_ids(
    sets: Sequence[Dataset], name_of: NameOf, config: Config, names: Sequence[str]
) -> tuple[dict[Dataset, list[Any]], Sequence[int]]:
    """Return each set's image ids, and the classes' ids. Those of data.labels win."""
    category_ids, image_ids = _ids(config.model), dict[Dataset, list[Any]]()
    if not config.data.labels:
        ids = iter(image_ids_from([name_of(each, n) for each in sets for n in range(len(each))]))
        image_ids = {each: [next(ids) for _ in range(len(each))] for each in sets}
    else:
        for samples in sets:
            coco = CocoBoxes(samples.source, samples.spec.locate(config.data.labels))
            refuse(coco.problems)
            table = coco.read()
            _refuse_other_sizes(samples, table)
            image_ids[samples] = list(map(table.image_id, range(len(samples))))
        by_name = dict(zip(table.legend.names, table.legend.ids, strict=True))
        if by_name.keys().isdisjoint(names):
            raise UserError(
                f"{config.data.labels} has none of the model's classes: {names[0]!r}..."
            )
        category_ids = [by_name.get(name, -1) for name in names]
    if len({each for ids in image_ids.values() for each in ids}) < sum(map(len, sets)):
        raise UserError("Two images would have one id in the results. Predict each set by itself.")
    return image_ids, category_ids


def _refuse_other_sizes(samples: Dataset, table: BoxTable) -> None:
    """Refuse images that were resized, since their boxes would miss those of the COCO file."""
    actual, stated = np.sort(headers_of(samples.source)[:, :2]), np.sort(table.sizes)
    differs = (actual != stated).any(axis=1) & actual.all(axis=1) & stated.all(axis=1)
    if differs.any() and samples.spec.data.wrong_sizes != "ignore":
        sample = int(differs.argmax())
        message = (
            "has another size than data.labels states. Predict the original images or, if only "
            "the stated size is wrong, set --data.wrong_sizes ignore."
        )
        refuse([Problem(message, samples.file_of(sample), samples.key(sample))])
