"""The weighted vote of the nearest neighbours, as DINO measures it."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

_TEMPERATURE = 0.07


def nearest(
    queries: Tensor, bank: Iterable[tuple[Tensor, Tensor]], k: int
) -> tuple[Tensor, Tensor]:
    """Return the cosines and labels (queries, k) of the nearest in `bank`, nearest first."""
    queries = F.normalize(queries, dim=1)
    cosines = queries.new_full((len(queries), k), -torch.inf)
    labels = torch.zeros_like(cosines, dtype=torch.long)
    for features, part_labels in bank:
        found, indices = (queries @ F.normalize(features, dim=1).T).topk(min(k, len(features)))
        cosines, best = torch.cat([cosines, found], dim=1).topk(k)
        labels = torch.cat([labels, part_labels[indices]], dim=1).gather(1, best)
    return cosines, labels


def votes(cosines: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Turn the neighbours' cosines and labels (queries, k) into votes (queries, classes)."""
    weights = (cosines / _TEMPERATURE).exp()
    return weights.new_zeros(len(weights), classes).scatter_add_(1, labels, weights)


def are_hits(scores: Tensor, labels: Tensor) -> Tensor:
    return (scores.argmax(dim=1) == labels) & scores.isfinite().all(dim=1)
