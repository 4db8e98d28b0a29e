"""Exact top-1, top-5 and per-class accuracy over all ranks."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.data.batches import BadImage
from vitscale.data.device import Batch
from vitscale.engine.engine import Engine
from vitscale.model import DropKey
from vitscale.objectives import Scores

TOP = 5
_TOP1, _TOP5, _LOSS, _DECODED, _SAMPLES = _SUMS = range(5)


class Tally:
    """Sums for each class. An undecodable image counts as a miss, and has no loss."""

    def __init__(self, classes: int, device: torch.device) -> None:
        """With no classes, it counts the loss alone."""
        self.classes = classes
        self.bad: list[BadImage] = []  # this rank's
        self._sums = torch.zeros(classes or 1, len(_SUMS), dtype=torch.float64, device=device)

    def add(self, batch: Batch, scores: Scores) -> None:
        losses, logits = scores
        labels = batch.labels if self.classes else torch.zeros_like(batch.labels)
        per_sample = torch.ones(len(losses), len(_SUMS), device=losses.device)
        per_sample[:, _LOSS] = losses
        if self.classes:
            best = logits.topk(min(TOP, self.classes)).indices
            # topk ranks NaN highest, which would let a broken model score.
            hits = (best == labels[:, None]) & ~logits.isnan().any(dim=1, keepdim=True)
            per_sample[:, _TOP1], per_sample[:, _TOP5] = hits[:, 0], hits.any(dim=1)
        if batch.bad:
            per_sample[[image.row for image in batch.bad], :_SAMPLES] = 0
            self.bad += batch.bad
        counted = slice(batch.counted)
        self._sums.index_add_(0, labels[counted], per_sample[counted].double())

    def finish(self) -> dict[str, float]:
        """The metrics. All ranks call it together, once."""
        dist.all_reduce(self._sums)
        top1, top5, loss, decoded, samples = self._sums.sum(dim=0).tolist()
        accuracies = {"val_top1": 100 * top1 / samples, "val_top5": 100 * top5 / samples}
        metrics = {
            **(accuracies if self.classes else {}),
            "val_loss": loss / decoded if decoded else math.nan,
            "val_samples": int(samples),
        }
        if decoded < samples:
            metrics["val_undecodable"] = int(samples - decoded)
        return metrics

    @property
    def by_class(self) -> Tensor:
        """(classes, 2): top-1 hits, and samples"""
        return self._sums[:, [_TOP1, _SAMPLES]].long()


def evaluation_key(batch: Batch) -> DropKey:
    """An image has the same mask at every evaluation, in every layout and for every seed."""
    return DropKey(0, 0, batch.first)


def evaluate(engine: Engine, batches: Iterable[Batch], classes: int) -> Tally:
    tally = Tally(classes, engine.world.device)
    for batch in batches:
        tally.add(batch, engine(batch, evaluation_key(batch)))
    return tally
