"""Few-shot accuracy: a linear probe on frozen features, fitted to a few images of each class."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.config import Config, DataConfig
from vitscale.config.run import FewshotConfig
from vitscale.data.pipeline.views import single_view
from vitscale.data.problems import refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.matching import match_sets
from vitscale.data.sets.opening import open_data, open_dataset
from vitscale.data.sets.subsets import places_in_class
from vitscale.data.sets.vetting import vet
from vitscale.data.sources.spec import Role, SetSpec
from vitscale.errors import UserError
from vitscale.evaluation.evaluators.base import Evaluator, Runner
from vitscale.evaluation.evaluators.features import Features, extract
from vitscale.evaluation.inference import limit_undecodable
from vitscale.evaluation.ridge import fit_ridge
from vitscale.weights.best import FEW_SHOT

log = logging.getLogger(__name__)

_ROWS_AT_A_TIME = 4096
# Only these data settings apply to the sets of fewshot.train and fewshot.val.
_SHARED_SETTINGS = "timeout", "retries", "max_undecodable", "white_level", "check_manifest"


class FewShot(Evaluator):
    metric_prefixes = ("fewshot_",)

    @classmethod
    def open(cls, config: Config, train: Dataset, val: Dataset | None) -> Self | None:
        return cls(config, (train, val)) if config.fewshot.every else None

    def __init__(self, config: Config, sets: tuple[Dataset, Dataset | None] | None = None) -> None:
        """Draw the examples. `sets` are the sets of `config.data`, if they are open already."""
        train, scored = (each.without_fields() for each in _open_sets(config, sets))
        train.require_one_class("The few-shot probe")
        given = None if config.fewshot.train else config.model.num_classes
        train, val, self.classes, problems = match_sets(train, scored, given or None)
        try:
            refuse(problems)
        except UserError as error:
            raise UserError(f"The few-shot probe needs labelled shards. {error}") from error
        assert val
        self.config = _with_possible_shots(config.fewshot, train)
        self.every, self.block = self.config.every, config.eval.block
        # Every run has the same draws, whatever its seed, so that runs can be compared.
        order = np.stack([places_in_class(train, draw) for draw in range(self.config.draws)])
        taken = np.flatnonzero(order.min(axis=0) < max(self.config.shots))
        self.examples, self.val = train.subset(taken), val
        self.class_order = order[:, taken]  # (draws, examples)
        self.inputs = dict.fromkeys((self.examples, self.val), single_view)

    @property
    def metric_names(self) -> list[str]:
        return [f"fewshot_{shots}" for shots in self.config.shots]

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of the probe's sets, which doesn't depend on the number of shots."""
        return {FEW_SHOT: f"{len(self.examples.source):,} samples, and {self.val.fingerprint}"}

    def check_images(self, seen: Collection[str]) -> None:
        if self.config.train or self.config.val:
            self.check_all_images(seen)

    def check_all_images(self, seen: Collection[str]) -> None:
        """Check the sets even if they are data.train and data.val, which a run checks itself."""
        refuse(vet(self.examples, {"fewshot" if self.config.val else "val": self.val}, seen))

    def run(self, runner: Runner) -> dict[str, float]:
        examples, val = (extract(runner, each, self.block) for each in (self.examples, self.val))
        return as_metrics(self.accuracies(examples, val))

    def accuracies(self, examples: Features, val: Features) -> dict[int, list[float]]:
        """Return each draw's top-1 in percent, by shots. All ranks call it together."""
        decoded = _total(val.labels.new_tensor([len(examples.labels), len(val.labels)])).tolist()
        for samples, count in zip((self.examples, self.val), decoded, strict=True):
            total, where = len(samples), f"the probe's set at {samples.file_of(0)}"
            limit_undecodable(total - count, total, samples.spec.max_undecodable, where)
        if lost := len(self.examples) + len(self.val) - sum(decoded):
            log.warning(
                "%d of the probe's images can't be decoded. An example is left out, and a scored "
                "image counts as a miss. `vitscale check --decode` names them.",
                lost,
            )
        order = torch.from_numpy(self.class_order).to(examples.samples.device)[:, examples.samples]
        return {
            shots: [self._accuracy(examples, draw < shots, val) for draw in order]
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


def _with_possible_shots(config: FewshotConfig, train: Dataset) -> FewshotConfig:
    """Drop the default shots that the rarest class has too few images for. Refuse a user's."""
    counts = train.class_counts()
    rarest = int(np.where(counts > 0, counts, np.inf).argmin())
    possible = tuple(shots for shots in config.shots if shots <= counts[rarest])
    if possible == config.shots:
        return config
    cause = f"The class {train.classes.name(rarest)!r} has only {counts[rarest]:,.0f} images"
    if config.shots != FewshotConfig().shots:
        raise UserError(
            f"{cause}, so there can be no {max(config.shots)}-shot score. Set --fewshot.shots "
            f"{','.join(map(str, possible or [int(counts[rarest])]))}."
        )
    log.info("%s, so the probe stops at %d shots.", cause, max(possible))
    return config.model_copy(update={"shots": possible})


def _open_sets(
    config: Config, opened: tuple[Dataset, Dataset | None] | None
) -> tuple[Dataset, Dataset]:
    """Open the examples and the scored set. Each is the probe's own, or else the run's."""
    fewshot, data = config.fewshot, config.data
    if fewshot.train:
        # They are shards or folders, whatever data.source is.
        settings = DataConfig(**{name: getattr(data, name) for name in _SHARED_SETTINGS})
        train, val = _open_own(config, "train", settings), None
    elif fewshot.val and not data.train:
        raise UserError("Give the probe's examples too, as fewshot.train or data.train.")
    else:
        settings, (train, val) = data, opened or open_data(data)
    if fewshot.val:
        return train, _open_own(config, "val", settings)
    if not (val or data.val):
        raise UserError("The few-shot probe is scored on data.val or fewshot.val. Give one.")
    return train, val or open_dataset(SetSpec.of(data, "val"))


def _open_own(config: Config, role: Role, settings: DataConfig) -> Dataset:
    """Open fewshot.train or fewshot.val. No table labels them: they may use the run's keys."""
    spec = SetSpec.of(settings, role, getattr(config.fewshot, role))
    samples = open_dataset(replace(spec, table=None))
    if config.data.labels and samples.label(0) < 0:
        raise UserError(f"No table serves fewshot.{role}. `vitscale pack` it with its labels.")
    return samples


def as_metrics(accuracies: dict[int, list[float]]) -> dict[str, float]:
    return {f"fewshot_{shots}": float(np.mean(draws)) for shots, draws in accuracies.items()}


def _total(local: Tensor) -> Tensor:
    dist.all_reduce(local)
    return local
