"""Exact top-1 and top-5 accuracy over all ranks."""

import math
from collections.abc import Iterable

import torch
import torch.distributed as dist

from vitscale.data.batches import BadImage
from vitscale.data.device import Batch
from vitscale.engine.engine import Engine


@torch.no_grad()
def evaluate(engine: Engine, batches: Iterable[Batch]) -> tuple[dict[str, float], list[BadImage]]:
    """The metrics, and this rank's undecodable images. Those count as misses, and have no loss."""
    engine.train(False)
    sums = torch.zeros(5, dtype=torch.float64, device=engine.world.device)
    bad: list[BadImage] = []
    for batch in batches:
        losses, logits = engine(batch)
        best = logits.topk(min(5, logits.shape[1])).indices
        # topk ranks NaN highest, which would let a broken model score.
        hits = (best == batch.labels[:, None]) & ~logits.isnan().any(dim=1, keepdim=True)
        ones = torch.ones_like(losses)
        per_sample = torch.stack([hits[:, 0], hits.any(dim=1), losses, ones, ones])
        if batch.bad:
            per_sample[:-1, [image.row for image in batch.bad]] = 0
            bad += batch.bad
        sums += per_sample[:, : batch.counted].sum(dim=1, dtype=torch.float64)
    engine.train(True)

    dist.all_reduce(sums)
    top1, top5, loss, decoded, samples = sums.tolist()
    metrics = {
        "val_top1": 100 * top1 / samples,
        "val_top5": 100 * top5 / samples,
        "val_loss": loss / decoded if decoded else math.nan,
        "val_samples": int(samples),
    }
    if decoded < samples:
        metrics["val_undecodable"] = int(samples - decoded)
    return metrics, bad
