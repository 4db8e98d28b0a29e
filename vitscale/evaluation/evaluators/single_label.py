"""Top-1, top-5 and the scores by class, for images that have one class each."""

import torch
from torch import Tensor

from vitscale.evaluation.evaluators.labelled import TOP, LabelEvaluator


class SingleLabel(LabelEvaluator):
    names = "top1", "top5", "mean_class_top1", "macro_f1"
    undecodable_outcome = "counts as a miss"

    def compare(self, outputs: Tensor, labels: Tensor, is_valid: Tensor) -> None:
        best = outputs.topk(min(TOP, self.classes)).indices
        hits = (best == labels[:, None]) & is_valid[:, None]
        self.sum_unmasked("top5", hits.any(dim=1))
        self._count_by_class("hits", labels, hits[:, 0])
        self._count_by_class("guessed", best[:, 0], is_valid)
        self._count_by_class("true", labels, torch.ones_like(is_valid))

    def _count_by_class(self, name: str, classes: Tensor, is_counted: Tensor) -> None:
        zeros = classes.new_zeros(1, self.classes, dtype=torch.float64)
        self.sum_unmasked(name, zeros.index_add_(1, classes, is_counted[None].double()))

    def scores(self) -> tuple[Tensor, ...]:
        f1, totals = self.f1_by_class(), self.totals
        self.by_class["top1"] = recall = self.by_class["recall"]
        top1, top5 = (100 * totals[name].sum() / totals["samples"] for name in ("hits", "top5"))
        return top1, top5, recall[totals["true"] > 0].mean(), f1.mean()
