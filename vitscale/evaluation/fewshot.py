"""Few-shot accuracy: a linear probe on frozen features, fitted to a few images of each class."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.config import Config, DataConfig
from vitscale.config.run import FewshotConfig
from vitscale.data.classes import settle_classes
from vitscale.data.datasets import open_data
from vitscale.data.device import Batch
from vitscale.data.problems import refuse
from vitscale.data.samples import Samples
from vitscale.data.subsets import places_in_class, warn_of_small_classes
from vitscale.errors import UserError
from vitscale.evaluation.ridge import fit_ridge

log = logging.getLogger(__name__)

_ROWS_AT_A_TIME = 4096


class Features(NamedTuple):
    """One rank's, for the images that could be decoded."""

    samples: Tensor  # (n,) their numbers
    labels: Tensor  # (n,)
    values: Tensor  # (n, features)


def extract(encode: Callable[[Batch], Tensor], batches: Iterable[Batch]) -> Features:
    parts = []
    for batch in batches:
        values, bad = encode(batch).float(), {image.row for image in batch.bad}
        rows = values.new_tensor(
            [r for r in range(batch.counted) if r not in bad], dtype=torch.long
        )
        parts.append((batch.first + rows, batch.labels[rows], values[rows]))
    return Features(*map(torch.cat, zip(*parts, strict=True)))


@dataclass(frozen=True)
class Probe:
    config: FewshotConfig
    examples: Samples  # all that any draw takes
    places: np.ndarray  # (draws, examples): each one's place in its class
    val: Samples
    classes: int

    @classmethod
    def open(cls, config: Config, sets: tuple[Samples, Samples | None] | None = None) -> Self:
        """`sets` are those of `config.data`, if they are open already."""
        fewshot = config.fewshot
        train, val = _open_sets(config, sets)
        given = None if fewshot.train else config.model.num_classes
        classes, problems = settle_classes(train, val, given or None)
        try:
            refuse(problems)
        except UserError as error:
            raise UserError(f"The few-shot probe needs labelled shards. {error}") from error

        warn_of_small_classes(train, max(fewshot.shots))
        # The same draws in every run, whatever its seed, so that runs can be compared.
        places = np.stack([places_in_class(train, draw) for draw in range(fewshot.draws)])
        taken = np.flatnonzero(places.min(axis=0) < max(fewshot.shots))
        return cls(fewshot, train.subset(taken), places[:, taken], val, classes)

    def accuracies(self, examples: Features, val: Features) -> dict[int, list[float]]:
        """By shots, each draw's top-1 in percent. All ranks call it together."""
        decoded = _total(val.labels.new_tensor([len(examples.labels), len(val.labels)])).tolist()
        if lost := len(self.examples) + len(self.val) - sum(decoded):
            log.warning(
                "%d of the probe's images can't be decoded. An example is left out, and a scored "
                "image counts as a miss. `vitscale check --decode` names them.",
                lost,
            )
        places = torch.from_numpy(self.places).to(examples.samples.device)[:, examples.samples]
        return {
            shots: [self._accuracy(examples, draw < shots, val) for draw in places]
            for shots in self.config.shots
        }

    def _accuracy(self, examples: Features, taken: Tensor, val: Features) -> float:
        x, labels = examples.values[taken], examples.labels[taken]
        ridge = fit_ridge(x, labels, self.classes, self.config.ridge, _total)
        scores, guesses = zip(
            *(ridge(part).max(dim=1) for part in val.values.split(_ROWS_AT_A_TIME)), strict=True
        )
        hits = (torch.cat(guesses) == val.labels) & torch.cat(scores).isfinite()
        return 100 * _total(hits.sum()).item() / len(self.val)


def _open_sets(
    config: Config, opened: tuple[Samples, Samples | None] | None
) -> tuple[Samples, Samples]:
    """A table labels the shards of `data` alone: other shards may use the same keys."""
    fewshot, data = config.fewshot, config.data
    if fewshot.train:
        own = DataConfig(timeout=data.timeout, retries=data.retries)
        train, val = Samples(fewshot.train, own), None
    elif fewshot.val and not data.train:
        raise UserError("Give the probe's examples too, as fewshot.train or data.train.")
    else:
        own = data.model_copy(update={"labels": None, "val_labels": None})
        train, val = opened or open_data(data)
    if fewshot.val:
        return train, Samples(fewshot.val, own, "val")
    if not (val or data.val):
        raise UserError("The few-shot probe is scored on data.val or fewshot.val. Give one.")
    return train, val or Samples(data.val, data, "val")


def as_metrics(accuracies: dict[int, list[float]]) -> dict[str, float]:
    return {f"fewshot_{shots}": float(np.mean(draws)) for shots, draws in accuracies.items()}


def _total(own: Tensor) -> Tensor:
    dist.all_reduce(own)
    return own
