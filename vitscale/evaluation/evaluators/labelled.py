"""What the evaluators of labels share: each compares the head's outputs with the set's labels."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import Config
from vitscale.data.sample import Batch
from vitscale.data.sets.dataset import Dataset
from vitscale.evaluation import page
from vitscale.evaluation.evaluators.base import Evaluation, SetEvaluator, WriteUp
from vitscale.evaluation.predicting import csv_rows, guess_cells, guess_titles, ranking
from vitscale.evaluation.report import Outcomes, details_of, report_parts
from vitscale.objectives import Scores

TOP = 5


class LabelEvaluator(SetEvaluator):
    """Compares outputs (batch, classes) with labels. Without such outputs, it gives the loss."""

    writes_up = True

    def __init__(self, set_name: str, dataset: Dataset, config: Config) -> None:
        super().__init__(set_name, dataset, config)
        self.classes = config.model.classes
        self._is_absent: Tensor | None = None  # These classes' logits don't count.
        if set_name in config.eval.own_classes and len(counts := dataset.class_counts()):
            self._is_absent = ~F.pad(torch.from_numpy(counts > 0), (0, self.classes - len(counts)))

    def start(self) -> None:
        self._has_outputs = False
        self.predictions: list[list[Tensor]] = []  # Each batch has top classes, values and losses.

    def add(self, batch: Batch, scores: Scores) -> None:
        outputs, rows = scores.outputs, slice(batch.counted)
        if not isinstance(outputs, Tensor) or outputs.shape != (len(batch.images), self.classes):
            return
        self._has_outputs = True
        # topk and sort rank NaN highest, which would let a broken model score.
        is_valid = self.is_decoded & ~outputs.isnan().any(dim=1)
        if self._is_absent is not None:
            self._is_absent = self._is_absent.to(outputs.device)
            outputs = outputs.masked_fill(self._is_absent, -math.inf)
        self.compare(outputs[rows], batch.labels[rows], is_valid[rows])
        if self.keeps_predictions:
            ranked = ranking(outputs, self.config.model, TOP)
            self.predictions.append([column[rows] for column in (*ranked, scores.losses)])

    def finish(self) -> Mapping[str, Any]:
        return dict(zip(self.names, self.scores(), strict=True)) if self._has_outputs else {}

    def write_up(self, about: WriteUp) -> Evaluation:
        samples, names = self.dataset, about.names
        local = [torch.cat(column).cpu().numpy() for column in zip(*self.predictions, strict=True)]
        top_classes, values, losses = map(np.concatenate, zip(*self.gather(local), strict=True))
        outcomes = Outcomes(top_classes, values, losses, about.bad)
        classes = [row for row in self.rows_by_class(names) if row["samples"]]
        details = details_of(samples, outcomes, names) if samples.task == "single_label" else {}
        if path := about.predictions:
            self.world.on_first(partial(_write, path, samples, names, outcomes))
        if path := about.report:
            parts = partial(report_parts, samples, names, outcomes, classes, details)
            self.world.on_first(
                lambda: page.write(path, about.model, samples, about.metrics, parts())
            )
        return Evaluation(about.metrics, classes, details)

    def compare(self, outputs: Tensor, labels: Tensor, is_valid: Tensor) -> None:
        """Take in the rows that count. A valid row was decoded, and has no NaN."""
        raise NotImplementedError

    def scores(self) -> tuple[Tensor, ...]:
        """Return a score for each of `names`."""
        raise NotImplementedError

    def f1_by_class(self) -> Tensor:
        """Fill `by_class` from the counts, and return the F1 of the classes that occur."""
        hits, guessed, true = (self.totals[name] for name in ("hits", "guessed", "true"))
        self.by_class = {
            "samples": true.long(),
            "precision": 100 * hits / guessed.clamp(min=1),
            "recall": 100 * hits / true.clamp(min=1),
            "f1": 200 * hits / (guessed + true).clamp(min=1),
        }
        return self.by_class["f1"][true > 0]


def _write(path: Path, samples: Dataset, names: list[str], outcomes: Outcomes) -> None:
    is_regression = samples.task == "regression"
    titles = guess_titles(names, outcomes.classes.shape[1], is_regression)
    with csv_rows(path, ["shard", "key", "label", *titles]) as write:
        for sample, values in enumerate(outcomes.values):
            guesses = guess_cells(names, outcomes.classes[sample], values, is_regression)
            known = samples.file_of(sample), samples.key(sample), samples.label_text(sample, names)
            write([*known, *(guesses if sample not in outcomes.bad else [])])
