"""k-NN and the linear probe, on features that `vitscale embed` has stored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from vitscale.data.pipeline.device import lone_device
from vitscale.errors import UserError
from vitscale.evaluation.embeddings import Embeddings, require_one_model
from vitscale.evaluation.inference import limit_undecodable
from vitscale.evaluation.logistic import fit_logistic
from vitscale.evaluation.neighbours import are_hits, nearest, votes

_QUERIES_AT_A_TIME, _ROWS_AT_A_TIME = 4096, 16_384  # Their cosines take 256 MiB.
MOST_NEIGHBOURS = 1000


def knn(
    train: Path, val: Path, counts: Sequence[int], max_undecodable: float | None = None
) -> dict[int, dict[str, float]]:
    """Return the k-NN scores for each number of neighbours in `counts`."""
    if not counts or not 0 < min(counts) <= max(counts) <= MOST_NEIGHBOURS:
        raise UserError(f"k must be from 1 to {MOST_NEIGHBOURS:,}.")
    bank, queries, classes = _open(train, val)
    lost = _count_undecodable(bank, queries, max_undecodable)
    hits: dict[int, list[Tensor]] = {k: [] for k in counts}
    for features, labels in queries.parts(_QUERIES_AT_A_TIME, lone_device()):
        cosines, found = nearest(features, _decoded(bank), max(counts))
        for k, parts in hits.items():
            parts.append(are_hits(votes(cosines[:, :k], found[:, :k], classes), labels))
    return {k: _scores(parts, queries, lost) for k, parts in hits.items()}


def linear_probe(
    train: Path, val: Path, penalty: float, iterations: int, max_undecodable: float | None = None
) -> dict[str, float]:
    if not 0 <= penalty < torch.inf:
        raise UserError("The penalty must be a number, and not below 0.")
    examples, scored, classes = _open(train, val)
    lost = _count_undecodable(examples, scored, max_undecodable)
    start = torch.zeros(classes, examples.width + 1, device=lone_device())
    probe = fit_logistic(lambda: _decoded(examples), start, penalty, iterations)
    parts = scored.parts(_QUERIES_AT_A_TIME, lone_device())
    return _scores([are_hits(probe(features), labels) for features, labels in parts], scored, lost)


def _open(*paths: Path) -> tuple[Embeddings, Embeddings, int]:
    """Open both files, with the second's classes numbered as the first's, and count the classes."""
    train, val = map(Embeddings.open, paths)
    require_one_model([train, val])
    if train.class_names != val.class_names:
        numbers = {name: number for number, name in enumerate(train.label_names)}
        names = val.label_names
        if unknown := [names[n] for n in val.labels.unique().tolist() if names[n] not in numbers]:
            raise UserError(
                f"{val.path} has the class {unknown[0]!r}, which {train.path} lacks. If one has "
                "only numbers, embed it with their names as --data.classes."
            )
        val = replace(val, labels=torch.tensor([numbers.get(n, 0) for n in names])[val.labels])
    return train, val, 1 + int(max(train.labels.max(), val.labels.max()))


def _count_undecodable(train: Embeddings, val: Embeddings, fraction: float | None) -> int:
    """Return how many of `val`'s rows have no features. Too many, in either file, are refused."""
    for file in train, val:
        parts = file.parts(_ROWS_AT_A_TIME, torch.device("cpu"))
        lost = sum(int((~features.sum(dim=1).isfinite()).sum()) for features, _ in parts)
        limit_undecodable(lost, len(file.labels), fraction, f"the embedded set {file.path}")
    return lost


def _decoded(embeddings: Embeddings) -> Iterator[tuple[Tensor, Tensor]]:
    return embeddings.decoded_parts(_ROWS_AT_A_TIME, lone_device())


def _scores(hits: list[Tensor], scored: Embeddings, lost: int) -> dict[str, float]:
    right, counts = scored.labels.bincount(torch.cat(hits).cpu().double()), scored.labels.bincount()
    return {
        "top1": 100 * right.sum().item() / len(scored.labels),
        "mean_class_top1": 100 * (right / counts)[counts > 0].mean().item(),
        "samples": len(scored.labels),
        **({"undecodable": lost} if lost else {}),
    }
