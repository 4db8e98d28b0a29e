"""mIoU and pixel accuracy of the masks that `predict` writes, at each image's original size."""

import heapq
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.data.io.images import decode
from vitscale.data.labels.masks import Mask
from vitscale.data.labels.overlays import overlay, palette, resize_mask
from vitscale.data.sample import Batch
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import UserError
from vitscale.evaluation import page
from vitscale.evaluation.evaluators.base import Evaluation, Runner, SetEvaluator, WriteUp
from vitscale.evaluation.predicting import csv_rows
from vitscale.evaluation.windows import SlidingWindows
from vitscale.objectives import Scores

_WORST_SHOWN, _THUMBNAIL = 24, 320
_LEAST_PROBABILITY = 1e-30  # It keeps the loss finite.


class _Mistake(NamedTuple):
    """One of the worst images, with small copies of its two masks."""

    wrong: float  # This is the percentage of its labelled pixels that are wrong.
    sample: int
    labelled: np.ndarray
    predicted: np.ndarray


class Segmentation(SetEvaluator):
    """Sums each class's pixels over the whole set, and then divides. Scores are percentages."""

    names = "miou", "pixel_accuracy", "mean_class_accuracy"
    writes_up = True

    def __init__(self, set_name: str, dataset: Dataset, config: Config) -> None:
        super().__init__(set_name, dataset, config)
        self.inputs = {dataset: None}
        self.classes = config.model.classes
        self._field = next(n for n, kind in dataset.spec.fields.items() if isinstance(kind, Mask))

    def start(self) -> None:
        self._windows = SlidingWindows(self.config, self.world.device)
        self._by_image: dict[int, tuple[float, float]] = {}  # pixel accuracy and mIoU
        self._worst: list[_Mistake] = []

    def score(self, runner: Runner, batch: Batch) -> Scores:
        """Segment one image. Return its summed loss, and its counts (3, classes) as the outputs."""
        device, masks = self.world.device, batch.fields.get(self._field)
        loss = torch.zeros(1, dtype=torch.float64, device=device)
        counts = torch.zeros(3, self.classes + 1, dtype=torch.int64, device=device)
        passes = 0 if masks is None else self._windows.forward_passes(batch.views, masks.shape[1:])
        with runner.in_step(passes, self.config.model.input_size):
            if masks is not None:
                mask, predicted = masks[0], torch.empty_like(masks[0])
                for strip in self._windows.strips(runner.outputs, batch.views, mask.shape):
                    predicted[strip.area] = classes = strip.classes
                    self._compare(strip.probabilities, classes, mask[strip.area], loss, counts)
                if self.keeps_predictions:
                    self._keep(batch.samples[0], counts[:, :-1].cpu(), mask, predicted)
        return Scores(loss, counts[:, :-1])

    def _compare(
        self, probabilities: Tensor, classes: Tensor, mask: Tensor, loss: Tensor, counts: Tensor
    ) -> None:
        """Add to the loss, and to each class's hits, predicted pixels and labelled pixels."""
        labels, nothing = mask.long(), self.classes
        is_labelled = labels < nothing
        of_label = probabilities.gather(0, labels.clamp(max=nothing - 1)[None])[0]
        loss -= of_label.clamp(min=_LEAST_PROBABILITY).log().where(is_labelled, 0).double().sum()
        # NaN ranks highest, which would let a broken model score.
        classes = classes.where(is_labelled & ~of_label.isnan(), nothing)
        for row, values in enumerate((labels.where(classes == labels, nothing), classes, labels)):
            counts[row] += values.flatten().bincount(minlength=nothing + 1)

    def add(self, batch: Batch, scores: Scores) -> None:
        self.sum("pixels", scores.outputs[None])  # In float64, counts are exact up to 9e15.

    def finish(self) -> Mapping[str, Any]:
        hits, predicted, labelled = self.totals["pixels"]
        if not labelled.any():
            raise UserError(
                f"The masks of {self.dataset.file_of(0)} have no labelled pixel, so there is "
                "nothing to score. Check data.ignore_index."
            )
        union = predicted + labelled - hits
        self.by_class = {
            "pixels": labelled.long(),
            "iou": 100 * hits / union,
            "precision": 100 * hits / predicted.clamp(min=1),
            "recall": 100 * hits / labelled.clamp(min=1),
        }
        return {
            "miou": self.by_class["iou"][union > 0].mean(),
            "pixel_accuracy": 100 * hits.sum() / labelled.sum(),
            "mean_class_accuracy": self.by_class["recall"][labelled > 0].mean(),
            "loss": self.totals["val_loss"] / labelled.sum(),
        }

    # What `vitscale evaluate` shows besides the metrics.

    def _keep(self, sample: int, counts: Tensor, mask: Tensor, predicted: Tensor) -> None:
        hits, guessed, labelled = counts.double()
        if not labelled.any():
            return
        accuracy = 100 * float(hits.sum() / labelled.sum())
        self._by_image[sample] = (
            accuracy,
            100 * float((hits / (guessed + labelled - hits)).nanmean()),
        )
        scale = _THUMBNAIL / max(mask.shape)
        size = max(1, round(scale * mask.shape[1])), max(1, round(scale * mask.shape[0]))
        small = (resize_mask(each.cpu().numpy(), size) for each in (mask, predicted))
        self._worst = _worst_of([*self._worst, _Mistake(100 - accuracy, sample, *small)])

    def write_up(self, about: WriteUp) -> Evaluation:
        classes = [row for row in self.rows_by_class(about.names) if not np.isnan(row["iou"])]
        by_image = {n: row for rank in self.gather(self._by_image) for n, row in rank.items()}
        worst = _worst_of([each for rank in self.gather(self._worst) for each in rank])
        if path := about.predictions:
            self.world.on_first(lambda: self._write_rows(path, by_image))
        if about.report:
            self.world.on_first(lambda: self._write_report(about, classes, worst))
        return Evaluation(about.metrics, classes)

    def _write_rows(self, path: Path, by_image: dict[int, tuple[float, float]]) -> None:
        with csv_rows(path, ["shard", "key", "pixel_accuracy", "miou"]) as write:
            for sample in range(len(self.dataset)):
                scores = (f"{score:.4f}" for score in by_image.get(sample, ()))
                write([self.dataset.file_of(sample), self.dataset.key(sample), *scores])

    def _write_report(
        self, about: WriteUp, classes: list[dict[str, Any]], worst: list[_Mistake]
    ) -> None:
        colours = palette(self.classes, self.config.model.plugin_settings.get("class_colours", ()))

        def figures(mistake: _Mistake) -> str:
            picture = decode(self.dataset.read(mistake.sample)).resize(mistake.labelled.shape[::-1])
            return page.row_of_pictures(
                f"{self.dataset.key(mistake.sample)}: {mistake.wrong:.1f}% wrong",
                {
                    "Image": picture,
                    "Labelled": overlay(picture, mistake.labelled, colours),
                    "Predicted": overlay(picture, mistake.predicted, colours),
                },
            )

        parts = [
            "<h2>Classes</h2><p>In percent, with the lowest IoU first.</p>",
            page.long_table(sorted(classes, key=lambda row: row["iou"]), "classes"),
            "<h2>The worst images</h2><p>Those with the most wrong pixels come first. Ignored "
            "pixels have no colour.</p>",
            page.legend(about.names, colours),
            *map(figures, worst),
        ]
        assert about.report
        page.write(about.report, about.model, self.dataset, about.metrics, parts)


def _worst_of(mistakes: list[_Mistake]) -> list[_Mistake]:
    return heapq.nsmallest(_WORST_SHOWN, mistakes, key=lambda each: (-each.wrong, each.sample))
