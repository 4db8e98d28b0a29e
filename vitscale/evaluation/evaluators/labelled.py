"""What the evaluators of labels share: each compares the head's outputs with the set's labels."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import Config
from vitscale.data.sample import Batch
from vitscale.data.sets.dataset import Dataset
from vitscale.evaluation.evaluators.base import SetEvaluator
from vitscale.evaluation.predicting import ranking
from vitscale.objectives import Scores

TOP = 5


class LabelEvaluator(SetEvaluator):
    """Compares outputs (batch, classes) with labels. Without such outputs, it gives the loss."""

    keeps_predictions = False

    def __init__(self, set_name: str, dataset: Dataset, config: Config) -> None:
        super().__init__(set_name, dataset, config)
        self.classes = config.model.classes
        self.by_class: dict[str, Tensor] = {}  # `finish` fills in a column for each score.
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
