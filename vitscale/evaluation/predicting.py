"""Predictions for image files, folders and shards."""

import csv
import json
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves

from vitscale.config import Config, DataConfig, ModelConfig
from vitscale.config.plugins import find
from vitscale.data.io.images import Picture, Undecodable, read_image_file
from vitscale.data.pipeline.views import single_view
from vitscale.data.problems import log_remarks, refuse
from vitscale.data.sample import Batch, Geometry
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.opening import open_dataset
from vitscale.data.sets.vetting import unfit_images
from vitscale.data.sources.base import DataSource
from vitscale.data.sources.discovery import is_parquet_name, is_shard_name
from vitscale.data.sources.folders import ImageFolders, holds_loose_images
from vitscale.data.sources.spec import SetSpec
from vitscale.errors import UserError
from vitscale.evaluation import predicted_boxes as boxes
from vitscale.evaluation import predicted_masks as masks
from vitscale.evaluation.found_boxes import found_in
from vitscale.evaluation.image_files import Destinations
from vitscale.evaluation.inference import device_of, in_order
from vitscale.evaluation.predicted_boxes import PredictedBox
from vitscale.evaluation.prompts import ZeroShotClassifier, as_words
from vitscale.model.heads.base import Head
from vitscale.store.atomic import staged
from vitscale.weights.loading import build_model, build_pair
from vitscale.weights.sources import Source

if TYPE_CHECKING:
    from vitscale.engine.world import World


@dataclass(frozen=True)
class Guess:
    index: int
    label: str
    probability: float | None
    value: float | None = None  # A head with no activation gives this, and no probability.


@dataclass(frozen=True)
class Prediction:
    path: str
    top: list[Guess]
    error: str | None = None  # It says why the image can't be decoded.
    shard: str | None = None  # It is set if the image is in a shard.
    label: str | None = None  # It is the true label, if the data has labels.
    # A head may give this in place of `top`. In segmentation it is the classes' shares.
    result: Any = None
    mask: np.ndarray | None = None  # In segmentation, these are the class ids (height, width).
    boxes: list[PredictedBox] | None = None  # A detector gives these, the highest score first.


def predict(
    config: Config,
    source: Source,
    inputs: Sequence[str | Image.Image],
    top: int,
    world: "World | None" = None,
    destinations: Destinations | None = None,
    min_score: float | None = None,
) -> Generator[Prediction, None, None]:
    """Yield each image's prediction, computed in fp32. With a `world`, rank 0 gets them all."""
    if not (source.card.text and source.card.class_names):
        source.require_head()
    segments, detects = masks.gives_masks(config.model), boxes.gives_boxes(config.model)
    if min_score is not None and not (detects and 0 <= min_score <= 1):
        raise UserError("min_score needs a detector, and a value from 0 to 1.")
    least, given = boxes.MIN_SCORE if min_score is None else min_score, config
    config = boxes.for_detecting(config) if detects else config
    sets = list(_open(inputs, config.data))
    refuse([p for samples in sets for p in unfit_images(samples, may_be_undecodable=True)])
    model, names = _classifier(config, source, device_of(world)), source.card.labels

    @torch.no_grad()
    def compute(batch: Batch) -> list[list[Any]]:
        """Return each row's guesses or result, and whether its output is finite."""
        outputs = model(batch.images)
        tensors = (each for each in tree_leaves(outputs) if isinstance(each, Tensor))
        are_finite = torch.stack([t.reshape(len(t), -1).isfinite().all(dim=1) for t in tensors])
        results: list[Any]
        if gives_logits(config.model):
            classes, values = (each.tolist() for each in ranking(outputs, config.model, top))
            results = [list(map(guess, *row)) for row in zip(classes, values, strict=True)]
        elif detects:
            results = found_in(outputs, batch.geometries, config.model.classes)
        else:
            geometries = cast(Sequence[Geometry], batch.geometries)  # Evaluation knows them all.
            results = cast(Head, model.head).predict(outputs, geometries)
        return [results, are_finite.all(dim=0).tolist()]

    def guess(index: int, value: float) -> Guess:
        if config.model.activation == "none":
            return Guess(index, names[index], probability=None, value=value)
        return Guess(index, names[index], probability=value)

    saving: Any = (
        boxes.saving(sets, _file_name, given, names, destinations, min_score)
        if detects
        else masks.saving(sets, _file_name, config.model, destinations)
    )
    with saving as save:
        for samples in sets:
            is_labelled = not detects and has_labels(samples)
            run, views_of = (
                (masks.segmenter(model, config), None) if segments else (compute, single_view)
            )
            for numbers, columns, bad in in_order(run, samples, config, world, views_of):
                for sample, result, is_finite in zip(numbers, *columns, strict=True):
                    path, shard = _path_and_shard(samples, sample)
                    label = samples.label_text(sample) if is_labelled else None
                    known = Prediction(path, [], bad.get(sample), shard, label)
                    if sample in bad:
                        yield known
                    elif not is_finite:
                        raise UserError(
                            f"The output of {source.name} for {path or 'an image'} is not finite. "
                            "Check data.mean and data.std, or use an earlier checkpoint."
                        )
                    elif segments:
                        save(samples, sample, result)
                        fractions = masks.class_fractions(result, names, top)
                        yield replace(
                            known, result=fractions, mask=masks.class_ids(result, config.model)
                        )
                    elif detects:
                        save(samples, sample, result)
                        rows = boxes.as_rows(result.above(least), names, config.model)
                        yield replace(known, boxes=rows)
                    elif gives_logits(config.model):
                        yield replace(known, top=result)
                    else:
                        yield replace(known, result=result)


def with_classes(
    config: Config, source: Source, classes: Sequence[str] | None
) -> tuple[Config, Source]:
    """Make an image-text model a classifier of these classes, or else of those of data.classes."""
    if classes or config.eval.prompts:
        source.require_text()
    names = list(classes or ())
    if source.card.text and not names:
        names = SetSpec.of(config.data).read_classes() or []
    if not names:
        return config, source
    if len(set(names)) < len(names) or not all(map(str.strip, names)):
        raise UserError("Give each class once, and none that is empty.")
    is_sigmoid = config.text.loss == "sigmoid"
    activation = config.model.head_activation or ("sigmoid" if is_sigmoid else "softmax")
    if len(names) < 2 and activation == "softmax":
        raise UserError("A softmax over one class is always 1. Give at least two.")
    config = config.with_model(num_classes=len(names), head_activation=activation)
    card = source.card.model_copy(update={"class_names": names})
    return config.with_data(classes=None), replace(source, card=card)


def _classifier(config: Config, source: Source, device: torch.device) -> Any:
    if not source.card.text:
        return build_model(source, config.model).to(device)
    pair = build_pair(source, config.with_model(num_classes=0)).to(device)
    return ZeroShotClassifier(pair, list(map(as_words, source.card.labels)), config.eval.prompts)


def gives_logits(model: ModelConfig) -> bool:
    return not model.head or find("model.head", model.head).gives_logits()


def ranking(outputs: Tensor, model: ModelConfig, top: int) -> tuple[Tensor, Tensor]:
    """Return the likeliest classes and their probabilities, or all of a regression's values."""
    if model.activation == "none":
        return torch.arange(model.classes).expand_as(outputs), outputs
    probabilities = outputs.sigmoid() if model.activation == "sigmoid" else outputs.softmax(dim=1)
    best = probabilities.topk(min(top, model.classes))
    return best.indices, best.values


def has_labels(samples: Dataset) -> bool:
    """Return whether the set has usable labels. Raise if those that the user named are faulty."""
    problems = samples.label_problems + samples.problems
    if samples.spec.table or samples.spec.label_field:
        refuse(samples.label_problems)
    return not any(problem.stops_training for problem in problems)


def _open(inputs: Sequence[str | Image.Image], data: DataConfig) -> Iterator[Dataset]:
    def is_one_image(given: str | Image.Image) -> bool:
        if not isinstance(given, str):
            return True
        names_a_set = is_shard_name(given) or is_parquet_name(given) or given.endswith(".json")
        return os.path.isfile(given) and not names_a_set  # noqa: PTH113

    for are_images, group in groupby(inputs, is_one_image):
        if are_images:
            spec = replace(SetSpec.of(data, "val", ["the files"]), table=None, label_field=None)
            yield Dataset.of(_Images(list(group), spec), spec)
        else:
            yield from (open_whole([str(path)], data) for path in group)


def open_whole(paths: Sequence[str], data: DataConfig) -> Dataset:
    """Open shards, or folders with all the images in them, whatever their splits."""
    spec = SetSpec.of(data, "val", paths).with_own_table(data.labels)
    if all(map(holds_loose_images, paths)):
        return Dataset.of(ImageFolders(spec, whole=True), spec)
    samples = open_dataset(spec)
    log_remarks(samples.notes, samples.problems)
    return samples


def _path_and_shard(samples: Dataset, sample: int) -> tuple[str, str | None]:
    if isinstance(source := samples.source, ImageFolders):
        return str(source.path_of(sample)), None
    return samples.key(sample), None if isinstance(source, _Images) else samples.file_of(sample)


def _file_name(samples: Dataset, sample: int) -> str:
    """Return an image's path within its folder or shard. A lone file has just its name."""
    key = samples.key(sample)
    return Path(key).name if isinstance(samples.source, _Images) else key


class _Images(DataSource):
    """A source of image files that are named one by one, or of PIL images."""

    def __init__(self, images: list[str | Image.Image], spec: SetSpec) -> None:
        super().__init__(spec.paths, spec.data, spec.role)
        self._images = images

    def __len__(self) -> int:
        return len(self._images)

    def read(self, sample: int) -> Picture:
        image = self._images[sample]
        try:
            return read_image_file(Path(image)) if isinstance(image, str) else image
        except OSError as error:
            raise Undecodable(str(error)) from error

    def key(self, sample: int) -> str:
        image = self._images[sample]
        return image if isinstance(image, str) else getattr(image, "filename", "")


# Predictions as CSV.


@contextmanager
def prediction_rows(
    path: Path, config: Config, source: Source, top: int
) -> Iterator[Callable[[Prediction], None]]:
    names, is_regression = source.card.labels, config.model.activation == "none"
    titles = guess_titles(names, min(top, len(names)), is_regression)
    titles = ["path", "shard", "label", *(titles if gives_logits(config.model) else ["result"])]

    def row(item: Prediction) -> list[str]:
        classes = [guess.index for guess in item.top]
        values = [guess.probability or guess.value or 0 for guess in item.top]
        guesses = guess_cells(names, classes, values, is_regression)
        if item.result is not None:
            guesses = [json.dumps(item.result)]
        elif item.boxes is not None:
            guesses = [json.dumps(list(map(asdict, item.boxes)))]
        return [item.path, item.shard or "", item.label or "", *guesses]

    with csv_rows(path, titles) as write:
        yield lambda prediction: write(row(prediction))


def guess_titles(names: Sequence[str], top: int, is_regression: bool) -> list[str]:
    if is_regression:
        return [f"predicted_{name}" for name in names]
    return [f"{title}_{rank}" for rank in range(1, top + 1) for title in ("class", "probability")]


def guess_cells(
    names: Sequence[str], classes: Iterable[int], values: Iterable[float], is_regression: bool
) -> list[str]:
    if is_regression:
        return [f"{value:.7g}" for value in values]
    return [cell for n, p in zip(classes, values, strict=True) for cell in (names[n], f"{p:.6g}")]


@contextmanager
def csv_rows(path: Path, titles: list[str]) -> Iterator[Callable[[Sequence[str]], None]]:
    """Yield a function that writes a row, padded to the titles. The file appears once whole."""
    try:
        with (
            staged(path) as draft,
            draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(titles)
            yield lambda row: writer.writerow(
                [*map(_as_text, row), *[""] * (len(titles) - len(row))]
            )
    except OSError as error:
        raise UserError(f"Can't write {path}: {error.strerror}.") from error


def _as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    is_number = re.fullmatch(r"-[\d.]+(e[-+]\d+)?", cell)
    is_formula = re.match(r"[\t\r]|\s*[-=+@]", cell) and not is_number
    return f"'{cell}" if is_formula else cell
