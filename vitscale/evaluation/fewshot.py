"""Few-shot accuracy: a linear probe on frozen features, fitted to a few images of each class."""

import json
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import Config, DataConfig
from vitscale.config.run import FewshotConfig
from vitscale.data.pipeline.device import Batch
from vitscale.data.problems import refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.opening import open_dataset
from vitscale.data.sets.splits import open_data, settle_classes
from vitscale.data.sets.subsets import places_in_class
from vitscale.data.sets.vetting import undecodable_allowed, vet
from vitscale.data.sources.base import Role
from vitscale.engine.world import World, join_world
from vitscale.errors import UserError
from vitscale.evaluation.accuracy import evaluation_loader
from vitscale.evaluation.embeddings import encoder_of
from vitscale.evaluation.inference import inference
from vitscale.objectives import Objective
from vitscale.store.atomic import staged
from vitscale.weights.sources import Source
from vitscale.weights.tensor_files import write_tensor_file

log = logging.getLogger(__name__)

_ROWS_AT_A_TIME = 4096
_OF_ANY_SET = "timeout", "retries", "max_undecodable", "white_level", "check_manifest"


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
    examples: Dataset  # all that any draw takes
    places: np.ndarray  # (draws, examples): each one's place in its class
    val: Dataset
    classes: int

    @classmethod
    def open(cls, config: Config, sets: tuple[Dataset, Dataset | None] | None = None) -> Self:
        """`sets` are those of `config.data`, if they are open already."""
        fewshot = config.fewshot
        train, val = _open_sets(config, sets)
        train.require_one_class("The few-shot probe")
        given = None if fewshot.train else config.model.num_classes
        classes, problems = settle_classes(train, val, given or None)
        try:
            refuse(problems)
        except UserError as error:
            raise UserError(f"The few-shot probe needs labelled shards. {error}") from error

        fewshot = _with_possible_shots(fewshot, train)
        # The same draws in every run, whatever its seed, so that runs can be compared.
        places = np.stack([places_in_class(train, draw) for draw in range(fewshot.draws)])
        taken = np.flatnonzero(places.min(axis=0) < max(fewshot.shots))
        return cls(fewshot, train.subset(taken), places[:, taken], val, classes)

    @property
    def fingerprint(self) -> str:
        """It follows the sets, but not how many shots are drawn from them."""
        return f"{len(self.examples.source):,} samples, and {self.val.fingerprint}"

    def vet(self, seen: Collection[str]) -> None:
        name = "fewshot" if self.config.val else "val"
        refuse(vet(self.examples, {name: self.val}, seen))

    def accuracies(self, examples: Features, val: Features) -> dict[int, list[float]]:
        """By shots, each draw's top-1 in percent. All ranks call it together."""
        decoded = _total(val.labels.new_tensor([len(examples.labels), len(val.labels)])).tolist()
        for samples, count in zip((self.examples, self.val), decoded, strict=True):
            allowed = undecodable_allowed(len(samples), samples.data.max_undecodable)
            if (lost := len(samples) - count) > allowed:
                raise UserError(
                    f"{lost:,} of the probe's {len(samples):,} images at {samples.file_of(0)} "
                    f"can't be decoded, and data.max_undecodable allows {allowed:,}. Convert or "
                    "remove them, or raise --data.max_undecodable."
                )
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


def _with_possible_shots(config: FewshotConfig, train: Dataset) -> FewshotConfig:
    """A 25-shot score needs 25 images of every class. Default shots that lack them are dropped."""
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
    """A table labels the shards of `data` alone: other shards may use the same keys."""
    fewshot, data = config.fewshot, config.data
    if fewshot.train:
        # They are shards or folders, whatever data.source is.
        own = DataConfig(**{field: getattr(data, field) for field in _OF_ANY_SET})
        train, val = _with_own_labels(fewshot.train, own, "train", data), None
    elif fewshot.val and not data.train:
        raise UserError("Give the probe's examples too, as fewshot.train or data.train.")
    else:
        own = data.model_copy(update={"labels": None, "val_labels": None})
        train, val = opened or open_data(data)
    if fewshot.val:
        return train, _with_own_labels(fewshot.val, own, "val", data)
    if not (val or data.val):
        raise UserError("The few-shot probe is scored on data.val or fewshot.val. Give one.")
    return train, val or open_dataset(data.val, data, "val")


def _with_own_labels(
    paths: Sequence[str], own: DataConfig, role: Role, data: DataConfig
) -> Dataset:
    samples = open_dataset(paths, own, role)
    if data.labels and samples.label(0) < 0:
        raise UserError(f"No table serves fewshot.{role}. `vitscale pack` it with its labels.")
    return samples


def as_metrics(accuracies: dict[int, list[float]]) -> dict[str, float]:
    return {f"fewshot_{shots}": float(np.mean(draws)) for shots, draws in accuracies.items()}


def _total(own: Tensor) -> Tensor:
    dist.all_reduce(own)
    return own


# big_vision's linear probe: ridge regression from standardised features to targets of ±1.

_CONSTANT = 100.0  # a feature so large that its weight, the bias, is hardly penalised


class Ridge(NamedTuple):
    mean: Tensor
    std: Tensor
    weights: Tensor  # (features + 1, classes)

    def __call__(self, features: Tensor) -> Tensor:
        """(samples, features) -> scores (samples, classes)"""
        return _design(features, self.mean, self.std) @ self.weights


def fit_ridge(
    features: Tensor,
    labels: Tensor,
    classes: int,
    penalty: float,
    total: Callable[[Tensor], Tensor] = lambda own: own,
) -> Ridge:
    """`total` adds a tensor up over the ranks, each of which has some of the samples."""
    features = features.double()
    count = total(features.new_tensor(len(features)))
    mean = total(features.sum(dim=0)) / count
    std = (total((features - mean).square().sum(dim=0)) / count).sqrt() + 1e-5
    x = _design(features, mean, std)
    by_class = x.new_zeros(classes, x.shape[1]).index_add_(0, labels, x)
    gram = total(x.T @ x) + penalty * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    # Not `solve`, which raises on a diverged model's NaN.
    return Ridge(mean, std, torch.linalg.solve_ex(gram, total(2 * by_class - x.sum(dim=0)).T)[0])


def _design(features: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    return F.pad((features.double() - mean) / std, (0, 1), value=_CONSTANT)


# The few-shot probe of any source's model, outside a run.


def probe_source(
    config: Config, source: Source | None, saved: Path | None
) -> dict[int, list[float]]:
    """By shots, each draw's top-1. All ranks call it together, and get the same result."""
    probe, world = Probe.open(config), join_world()
    world.on_first(lambda: probe.vet(config.eval.seen))
    sets = {"train": probe.examples, "val": probe.val}
    with (
        evaluation_loader(probe.examples, config, world) as examples,
        evaluation_loader(probe.val, config, world) as val,
    ):
        encoder = Objective(encoder_of(config, source), config).to(world.device).eval()
        with inference(config, world.device) as precision:
            log.info("Encoding %s images in %s.", f"{sum(map(len, sets.values())):,}", precision)
            features = {"train": extract(encoder, examples), "val": extract(encoder, val)}
    if saved:
        _save(saved, sets, features, world)
    return probe.accuracies(features["train"], features["val"])


def _save(
    path: Path, sets: dict[str, Dataset], features: dict[str, Features], world: World
) -> None:
    ranks = world.on_all(lambda: {name: [t.cpu() for t in own] for name, own in features.items()})

    def write() -> None:
        tensors: dict[str, Tensor] = {}
        about = {"format_version": "1", "class_names": json.dumps(sets["train"].class_names)}
        for name, samples in sets.items():
            whole = Features(*map(torch.cat, zip(*(rank[name] for rank in ranks), strict=True)))
            tensors |= {f"{name}_features": whole.values, f"{name}_labels": whole.labels}
            about[f"{name}_keys"] = json.dumps([samples.key(n) for n in whole.samples.tolist()])
        try:
            with staged(path) as draft:
                write_tensor_file(draft, tensors, about)
        except OSError as error:
            raise UserError(f"Can't write the features to {path}: {error.strerror}.") from error

    world.on_first(write)
