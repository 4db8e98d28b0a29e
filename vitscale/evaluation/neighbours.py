"""k-NN accuracy on frozen features, as DINO measures it, with the bank sharded over the ranks."""

import logging
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import Config
from vitscale.config.plugins import needs_labels, objective_class
from vitscale.data.dataset import Dataset
from vitscale.data.problems import refuse
from vitscale.data.splits import settle_classes
from vitscale.errors import UserError
from vitscale.evaluation.fewshot import Features

log = logging.getLogger(__name__)

KNN = "knn_top1"
_USUAL_K, _TEMPERATURE = 20, 0.07
_QUERIES_AT_A_TIME = 1024  # over all ranks


@dataclass(frozen=True)
class Neighbours:
    k: int
    bank: Dataset
    val: Dataset
    classes: int

    @classmethod
    def open(cls, config: Config, train: Dataset, val: Dataset | None) -> Self | None:
        """Unless it is asked for, only if the objective is judged by it and there are labels."""
        k = config.eval.knn
        if k == 0 or (k is None and objective_class(config).best_by != KNN):
            return None
        try:
            if val is None:
                raise UserError("There is no data.val.")
            given = config.model.num_classes if needs_labels(config) else None
            classes, problems = settle_classes(train, val, given)
            refuse(problems)
        except UserError as error:
            if k:
                raise UserError(f"eval.knn needs labelled shards. {error}") from error
            is_labelled = val and all(s.label(0) >= 0 for s in (train, val))
            reason = str(error).partition("\n")[0]
            (log.warning if is_labelled else log.info)("There will be no k-NN accuracy. %s", reason)
            return None
        # The same in every run, whatever its seed, so that runs can be compared.
        count = min(len(train), config.eval.knn_bank)
        taken = np.sort(np.random.default_rng(0).choice(len(train), count, replace=False))
        return cls(min(k or _USUAL_K, count), train.subset(taken), val, classes)

    def accuracy(self, bank: Features, val: Features) -> float:
        """In percent. All ranks call it together, each with its own features."""
        keys, queries = (F.normalize(each.values, dim=1) for each in (bank, val))
        ranks = dist.get_world_size()
        size, most = -(-_QUERIES_AT_A_TIME // ranks), val.labels.new_tensor(len(queries))
        dist.all_reduce(most, dist.ReduceOp.MAX)
        hits = val.labels.new_zeros(())
        for start in range(0, int(most), size):
            own, labels = queries[start : start + size], val.labels[start : start + size]
            everyones = own.new_empty(ranks * size, own.shape[1])
            dist.all_gather_into_tensor(everyones, F.pad(own, (0, 0, 0, size - len(own))))
            cosines, places = (everyones @ keys.T).topk(min(self.k, len(keys)))
            padding = 0, self.k - cosines.shape[1]
            found = F.pad(cosines, padding, value=-torch.inf), F.pad(bank.labels[places], padding)
            cosines, classes = (_back_to_their_ranks(each, ranks)[: len(own)] for each in found)
            cosines, places = cosines.topk(self.k)
            votes = own.new_zeros(len(own), self.classes)
            votes.scatter_add_(1, classes.gather(1, places), (cosines / _TEMPERATURE).exp())
            hits += ((votes.argmax(dim=1) == labels) & votes.isfinite().all(dim=1)).sum()
        dist.all_reduce(hits)
        return 100 * hits.item() / len(self.val)


def _back_to_their_ranks(found: Tensor, ranks: int) -> Tensor:
    """(ranks x queries, k) from this rank's bank -> (queries, ranks x k) for its own queries"""
    dist.all_to_all_single(received := torch.empty_like(found), found.contiguous())
    return received.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1)
