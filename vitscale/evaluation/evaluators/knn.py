"""The k-NN and linear-probe accuracies of a run's frozen features, over all ranks."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import Config
from vitscale.config.plugins import objective_class
from vitscale.data.pipeline.views import single_view
from vitscale.data.problems import log_remarks, refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.matching import match_sets
from vitscale.data.sets.opening import open_dataset
from vitscale.data.sets.vetting import vet
from vitscale.data.sources.spec import SetSpec
from vitscale.errors import UserError, first_line
from vitscale.evaluation.evaluators.base import Evaluator, Runner
from vitscale.evaluation.evaluators.features import Features, extract
from vitscale.evaluation.logistic import fit_logistic
from vitscale.evaluation.neighbours import are_hits, nearest, votes
from vitscale.weights.best import BANK

log = logging.getLogger(__name__)

KNN, LINEAR = "knn_top1", "linear_top1"
_USUAL_K = 20
_ELSEWHERE = "Labelled images can also be given apart, as --eval.knn_train and --data.val."
_QUERIES_AT_A_TIME = 1024  # over all ranks
_ROWS_AT_A_TIME = 16_384


class Neighbours(Evaluator):
    """k-NN and the linear probe, which share one pass over a bank of training images and val."""

    metric_prefixes = KNN, LINEAR

    def __init__(self, config: Config, k: int, train: Dataset, val: Dataset, classes: int) -> None:
        # Every run has the same bank, whatever its seed, so that runs can be compared.
        count = min(len(train), config.eval.knn_bank)
        taken = np.sort(np.random.default_rng(0).choice(len(train), count, replace=False))
        self.bank, self.val = train.subset(taken).without_fields(), val.without_fields()
        self._own_set = train if config.eval.knn_train else None
        self.k, self.classes = min(k, count), classes
        self.every, self.block = config.eval.every, config.eval.block
        self.inputs = dict.fromkeys((self.bank, self.val), single_view)
        asked = {KNN: k, LINEAR: config.eval.linear_probe}
        self._names = [name for name, is_asked in asked.items() if is_asked]

    @classmethod
    def open(cls, config: Config, train: Dataset | None, val: Dataset | None) -> Self | None:
        """Open it if asked to, or if the objective is judged by k-NN and there are labels."""
        k, has_probe, has_bank = config.eval.knn, config.eval.linear_probe, config.eval.knn_train
        if k is None:
            k = _USUAL_K if has_bank or objective_class(config).best_by == KNN else 0
        if not (k or has_probe):
            return None
        try:
            if val is None:
                raise UserError("There is no data.val.")
            train = _open_bank(config) if has_bank else train
            assert train
            train.require_one_class("It")
            bank, scored, classes, problems = match_sets(train, val, train.outputs or None)
            refuse(problems)
        except UserError as error:
            if has_bank:
                raise UserError(f"eval.knn_train and data.val need labels. {error}") from error
            if config.eval.knn or has_probe:
                asked = "eval.knn" if config.eval.knn else "eval.linear_probe"
                raise UserError(f"{asked} needs labelled shards. {error} {_ELSEWHERE}") from error
            if train and val and all(each.label(0) >= 0 for each in (train, val)):
                raise UserError(
                    "The k-NN accuracy, which chooses the best checkpoint, can't be measured. "
                    f"{error} To train without it, set --eval.knn 0."
                ) from error
            log.info("There will be no k-NN accuracy. %s %s", first_line(error), _ELSEWHERE)
            return None
        assert scored
        return cls(config, k, bank, scored, classes)

    @property
    def metric_names(self) -> list[str]:
        return self._names

    @property
    def fingerprints(self) -> dict[str, str]:
        return {BANK: self._own_set.fingerprint} if self._own_set else {}

    def check_images(self, seen: Collection[str]) -> None:
        if self._own_set:
            refuse(vet(self._own_set, {"knn": self.val}, seen))

    def run(self, runner: Runner) -> dict[str, float]:
        bank, val = (extract(runner, each, self.block) for each in (self.bank, self.val))
        scores = {}
        for name in self._names:
            hits = (self._by_votes if name == KNN else self._by_probe)(bank, val)
            dist.all_reduce(hits)
            scores[f"val_{name}"] = 100 * hits.item() / len(self.val)
        return scores

    def _by_votes(self, bank: Features, val: Features) -> Tensor:
        ranks, hits = dist.get_world_size(), val.labels.new_zeros(())
        size, longest = -(-_QUERIES_AT_A_TIME // ranks), val.labels.new_tensor(len(val.labels))
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        for start in range(0, int(longest), size):
            queries, labels = val.values[start : start + size], val.labels[start : start + size]
            all_queries = queries.new_empty(ranks * size, queries.shape[1])
            dist.all_gather_into_tensor(all_queries, F.pad(queries, (0, 0, 0, size - len(queries))))
            found = nearest(all_queries, bank.in_parts(_ROWS_AT_A_TIME), self.k)
            cosines, classes = (_back_to_their_ranks(each, ranks)[: len(queries)] for each in found)
            cosines, best = cosines.topk(self.k)
            hits += are_hits(votes(cosines, classes.gather(1, best), self.classes), labels).sum()
        return hits

    def _by_probe(self, bank: Features, val: Features) -> Tensor:
        start = bank.values.new_zeros(self.classes, bank.values.shape[1] + 1)
        probe = fit_logistic(lambda: bank.in_parts(_ROWS_AT_A_TIME), start, is_sharded=True)
        return torch.cat(
            [are_hits(probe(x), labels) for x, labels in val.in_parts(_ROWS_AT_A_TIME)]
        ).sum()


def _open_bank(config: Config) -> Dataset:
    """Open eval.knn_train. data.labels doesn't label it, since it may use the run's own keys."""
    spec = SetSpec.of(config.data, "train", config.eval.knn_train)
    spec = replace(spec, weights=(), image_list=None, table_setting="eval.knn_labels")
    bank = open_dataset(spec.with_own_table(config.eval.knn_labels))
    log_remarks([f"eval.knn_train: {note}" for note in bank.notes], bank.problems)
    return bank


def _back_to_their_ranks(found: Tensor, ranks: int) -> Tensor:
    """Exchange this bank's results (ranks x queries, k) for this rank's (queries, ranks x k)."""
    dist.all_to_all_single(received := torch.empty_like(found), found.contiguous())
    return received.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1)
