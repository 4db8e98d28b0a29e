"""Mean average precision and F1, for images that may have several classes."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from vitscale.evaluation.evaluators.labelled import LabelEvaluator

_SCORES_SORTED_AT_A_TIME = 2**23


class MultiLabel(LabelEvaluator):
    """A class is guessed where its logit is positive. An undecodable image ranks last in all."""

    names = "map", "micro_f1", "macro_f1"
    undecodable_outcome = "counts as a miss"

    def start(self) -> None:
        super().start()
        self._kept: list[tuple[Tensor, Tensor]] = []  # The logits and labels wait on the host.

    def compare(self, outputs: Tensor, labels: Tensor, is_valid: Tensor) -> None:
        logits, true = outputs.float().where(is_valid[:, None], -math.inf), labels > 0
        self.sum_unmasked("hits", (logits > 0) & true)
        self.sum_unmasked("guessed", logits > 0)
        self.sum_unmasked("true", true)
        self._kept.append((logits.cpu(), true.cpu()))

    def scores(self) -> tuple[Tensor, ...]:
        f1, totals = self.f1_by_class(), self.totals
        precisions = torch.cat([average_precision(*part) for part in self._whole_columns()])
        self._kept.clear()
        self.by_class["average_precision"] = 100 * precisions
        micro = 200 * totals["hits"].sum() / (totals["guessed"].sum() + totals["true"].sum())
        return 100 * precisions[totals["true"] > 0].mean(), micro, f1.mean()

    def _whole_columns(self) -> Iterator[Tensor]:
        """Yield all ranks' logits and labels (2, samples, classes), a few classes at a time."""
        lengths, rank = self.gather(sum(len(logits) for logits, _ in self._kept)), dist.get_rank()
        padding = 0, 0, sum(lengths[:rank]), sum(lengths[rank + 1 :])
        width = max(1, _SCORES_SORTED_AT_A_TIME // sum(lengths))
        for first in range(0, self.classes, width):
            columns = slice(first, first + width)
            parts = [torch.stack([t[:, columns].float() for t in pair]) for pair in self._kept]
            whole = F.pad(torch.cat(parts, dim=1).to(self.world.device), padding)
            dist.all_reduce(whole)
            yield whole


def average_precision(scores: Tensor, true: Tensor) -> Tensor:
    """Return each class's AP, from (samples, classes). Ties are one threshold, as in sklearn."""
    falling, order = (-scores.T).contiguous().sort()
    true = true.T.gather(1, order).double()
    ends = torch.searchsorted(falling, falling, right=True)
    precision = true.cumsum(dim=1).gather(1, ends - 1) / ends
    return (precision * true).sum(dim=1) / true.sum(dim=1).clamp(min=1)
