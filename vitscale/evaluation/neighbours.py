"""k-NN as DINO measures it, and a run's scores of its frozen features, over all ranks."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import Config
from vitscale.config.plugins import needs_labels, objective_class
from vitscale.data.problems import refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.splits import settle_classes
from vitscale.errors import UserError, first_line
from vitscale.evaluation.fewshot import Features
from vitscale.evaluation.logistic import fit_logistic

log = logging.getLogger(__name__)

KNN, LINEAR = PROBED = "knn_top1", "linear_top1"
_USUAL_K, _TEMPERATURE = 20, 0.07
_QUERIES_AT_A_TIME = 1024  # over all ranks
_ROWS_AT_A_TIME = 16_384


def nearest(
    queries: Tensor, bank: Iterable[tuple[Tensor, Tensor]], k: int
) -> tuple[Tensor, Tensor]:
    """The cosines and labels (queries, k), nearest first, from features and labels in parts."""
    queries = F.normalize(queries, dim=1)
    cosines = queries.new_full((len(queries), k), -torch.inf)
    labels = torch.zeros_like(cosines, dtype=torch.long)
    for features, its_labels in bank:
        found, places = (queries @ F.normalize(features, dim=1).T).topk(min(k, len(features)))
        cosines, best = torch.cat([cosines, found], dim=1).topk(k)
        labels = torch.cat([labels, its_labels[places]], dim=1).gather(1, best)
    return cosines, labels


def votes(cosines: Tensor, labels: Tensor, classes: int) -> Tensor:
    """(queries, k) each -> (queries, classes)"""
    weights = (cosines / _TEMPERATURE).exp()
    return weights.new_zeros(len(weights), classes).scatter_add_(1, labels, weights)


def are_hits(scores: Tensor, labels: Tensor) -> Tensor:
    return (scores.argmax(dim=1) == labels) & scores.isfinite().all(dim=1)


@dataclass(frozen=True)
class Neighbours:
    k: int  # 0: there is only the linear probe
    has_probe: bool
    bank: Dataset
    val: Dataset
    classes: int

    @classmethod
    def open(cls, config: Config, train: Dataset, val: Dataset | None) -> Self | None:
        """Unless it is asked for, only if the objective is judged by it and there are labels."""
        k, has_probe = config.eval.knn, config.eval.linear_probe
        if k is None:
            k = _USUAL_K * (objective_class(config).best_by == KNN)
        if not (k or has_probe):
            return None
        try:
            if val is None:
                raise UserError("There is no data.val.")
            train.require_one_class("It")
            given = config.model.num_classes if needs_labels(config) else None
            classes, problems = settle_classes(train, val, given)
            refuse(problems)
        except UserError as error:
            if config.eval.knn or has_probe:
                asked = "eval.knn" if config.eval.knn else "eval.linear_probe"
                raise UserError(f"{asked} needs labelled shards. {error}") from error
            if val and all(each.label(0) >= 0 for each in (train, val)):
                raise UserError(
                    "The k-NN accuracy, which chooses the best checkpoint, can't be measured. "
                    f"{error} To train without it, set --eval.knn 0."
                ) from error
            log.info("There will be no k-NN accuracy. %s", first_line(error))
            return None
        # The same in every run, whatever its seed, so that runs can be compared.
        count = min(len(train), config.eval.knn_bank)
        taken = np.sort(np.random.default_rng(0).choice(len(train), count, replace=False))
        return cls(min(k, count), has_probe, train.subset(taken), val, classes)

    @property
    def names(self) -> list[str]:
        return [KNN] * bool(self.k) + [LINEAR] * self.has_probe

    def scores(self, bank: Features, val: Features) -> dict[str, float]:
        """In percent. All ranks call it together, each with its own features."""
        scores = {}
        for name in self.names:
            hits = (self._by_votes if name == KNN else self._by_probe)(bank, val)
            dist.all_reduce(hits)
            scores[f"val_{name}"] = 100 * hits.item() / len(self.val)
        return scores

    def _by_votes(self, bank: Features, val: Features) -> Tensor:
        ranks, hits = dist.get_world_size(), val.labels.new_zeros(())
        size, most = -(-_QUERIES_AT_A_TIME // ranks), val.labels.new_tensor(len(val.labels))
        dist.all_reduce(most, dist.ReduceOp.MAX)
        for start in range(0, int(most), size):
            own, labels = val.values[start : start + size], val.labels[start : start + size]
            everyones = own.new_empty(ranks * size, own.shape[1])
            dist.all_gather_into_tensor(everyones, F.pad(own, (0, 0, 0, size - len(own))))
            found = nearest(everyones, _in_parts(bank), self.k)
            cosines, classes = (_back_to_their_ranks(each, ranks)[: len(own)] for each in found)
            cosines, places = cosines.topk(self.k)
            hits += are_hits(votes(cosines, classes.gather(1, places), self.classes), labels).sum()
        return hits

    def _by_probe(self, bank: Features, val: Features) -> Tensor:
        start = bank.values.new_zeros(self.classes, bank.values.shape[1] + 1)
        probe = fit_logistic(lambda: _in_parts(bank), start, is_sharded=True)
        return torch.cat([are_hits(probe(x), labels) for x, labels in _in_parts(val)]).sum()


def _in_parts(features: Features) -> Iterable[tuple[Tensor, Tensor]]:
    return zip(*(t.split(_ROWS_AT_A_TIME) for t in (features.values, features.labels)), strict=True)


def _back_to_their_ranks(found: Tensor, ranks: int) -> Tensor:
    """(ranks x queries, k) from this rank's bank -> (queries, ranks x k) for its own queries"""
    dist.all_to_all_single(received := torch.empty_like(found), found.contiguous())
    return received.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1)
