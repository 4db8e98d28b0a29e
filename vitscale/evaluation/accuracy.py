"""Exact top-1 and top-5 accuracy over all ranks."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

from vitscale.data.device import Batch
from vitscale.engine.engine import Engine


@torch.no_grad()
def evaluate(engine: Engine, batches: Iterable[Batch]) -> dict[str, float]:
    engine.train(False)
    sums = torch.zeros(4, dtype=torch.float64, device=engine.world.device)
    for batch in batches:
        losses, logits = engine(batch)
        best = logits.topk(min(5, logits.shape[1])).indices
        # topk ranks NaN highest, which would let a broken model score.
        hits = (best == batch.labels[:, None]) & ~logits.isnan().any(dim=1, keepdim=True)
        per_sample = torch.stack([hits[:, 0], hits.any(dim=1), losses, torch.ones_like(losses)])
        sums += per_sample[:, : batch.counted].sum(dim=1, dtype=torch.float64)
    engine.train(True)

    dist.all_reduce(sums)
    top1, top5, loss, samples = sums.tolist()
    return {
        "val_top1": 100 * top1 / samples,
        "val_top5": 100 * top5 / samples,
        "val_loss": loss / samples,
        "val_samples": int(samples),
    }
