"""The frozen features of a set, which the probes are fitted to and scored on."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vitscale.data.sets.dataset import Dataset
from vitscale.evaluation.evaluators.base import Runner


class Features(NamedTuple):
    """One rank's features, of the images that could be decoded."""

    samples: Tensor  # (n,): the indices in the set
    labels: Tensor  # (n,)
    values: Tensor  # (n, features)

    def in_parts(self, rows: int) -> Iterator[tuple[Tensor, Tensor]]:
        return zip(self.values.split(rows), self.labels.split(rows), strict=True)


def extract(runner: Runner, dataset: Dataset, block: int | None) -> Features:
    parts = []
    for batch in runner.batches(dataset):
        values, rows = runner.features(batch, block).float(), batch.decoded_rows
        samples = batch.labels.new_tensor([batch.samples[row] for row in rows])
        parts.append((samples, batch.labels[rows], values[rows]))
    return Features(*map(torch.cat, zip(*parts, strict=True)))
