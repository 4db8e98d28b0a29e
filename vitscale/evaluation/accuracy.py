"""Exact top-1, top-5 and per-class accuracy over all ranks."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.data.batches import BadImage
from vitscale.data.device import Batch
from vitscale.engine.engine import Engine
from vitscale.objectives import Scores

TOP = 5


class Tally:
    """Sums for each class. An undecodable image counts as a miss, and has no loss."""

    def __init__(self, classes: int, device: torch.device) -> None:
        self.bad: list[BadImage] = []  # this rank's
        self._sums = torch.zeros(classes, 5, dtype=torch.float64, device=device)

    def add(self, batch: Batch, scores: Scores) -> None:
        losses, logits = scores
        best = logits.topk(min(TOP, logits.shape[1])).indices
        # topk ranks NaN highest, which would let a broken model score.
        hits = (best == batch.labels[:, None]) & ~logits.isnan().any(dim=1, keepdim=True)
        ones = torch.ones_like(losses)
        per_sample = torch.stack([hits[:, 0], hits.any(dim=1), losses, ones, ones], dim=1)
        if batch.bad:
            per_sample[[image.row for image in batch.bad], :-1] = 0
            self.bad += batch.bad
        counted = slice(batch.counted)
        self._sums.index_add_(0, batch.labels[counted], per_sample[counted].double())

    def finish(self) -> dict[str, float]:
        """The metrics. All ranks call it together, once."""
        dist.all_reduce(self._sums)
        top1, top5, loss, decoded, samples = self._sums.sum(dim=0).tolist()
        metrics = {
            "val_top1": 100 * top1 / samples,
            "val_top5": 100 * top5 / samples,
            "val_loss": loss / decoded if decoded else math.nan,
            "val_samples": int(samples),
        }
        if decoded < samples:
            metrics["val_undecodable"] = int(samples - decoded)
        return metrics

    @property
    def by_class(self) -> Tensor:
        """(classes, 2): top-1 hits, and samples"""
        return self._sums[:, [0, -1]].long()


@torch.no_grad()
def evaluate(engine: Engine, batches: Iterable[Batch], classes: int) -> Tally:
    tally = Tally(classes, engine.world.device)
    engine.train(False)
    for batch in batches:
        tally.add(batch, engine(batch))
    engine.train(True)
    return tally
