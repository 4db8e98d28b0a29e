"""Exact metrics over all ranks, in a run or of any model."""

import csv
import logging
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.config import Config
from vitscale.config.layout import precision_of
from vitscale.data.batches import BadImage, BatchShard, EvalBatches
from vitscale.data.dataset import Dataset
from vitscale.data.device import Batch
from vitscale.data.loader import Loader
from vitscale.data.problems import first_few
from vitscale.data.splits import match_to_model, open_evaluation_data
from vitscale.engine.engine import Engine
from vitscale.engine.world import World, join_world
from vitscale.errors import UserError
from vitscale.evaluation.predicting import probabilities_of
from vitscale.files import refuse_to_overwrite, staged, starts_with
from vitscale.model import RandomKey
from vitscale.objectives import Scores
from vitscale.objectives.supervised import Supervised
from vitscale.weights.loading import build_model
from vitscale.weights.sources import Source, Tensors, listed

log = logging.getLogger(__name__)

TOP = 5
_TOP1, _TOP5, _LOSS, _DECODED, _SAMPLES = _SUMS = range(5)


class Tally:
    """Sums for each class. An undecodable image counts as a miss, and has no loss."""

    def __init__(self, classes: int, device: torch.device) -> None:
        """With no classes, it counts the loss alone."""
        self.classes = classes
        self.bad: list[BadImage] = []  # this rank's
        self._sums = torch.zeros(classes or 1, len(_SUMS), dtype=torch.float64, device=device)
        self._has_logits = False
        self._own: dict[str, Tensor] = {}  # the sums of the objective's metrics

    def add(self, batch: Batch, scores: Scores) -> None:
        losses, logits = scores.losses, scores.outputs
        labels = batch.labels if self.classes else torch.zeros_like(batch.labels)
        per_sample = torch.ones(len(losses), len(_SUMS), device=losses.device)
        per_sample[:, _LOSS] = losses
        if logits is not None and logits.shape == (len(losses), self.classes):
            self._has_logits = True
            best = logits.topk(min(TOP, self.classes)).indices
            # topk ranks NaN highest, which would let a broken model score.
            hits = (best == labels[:, None]) & ~logits.isnan().any(dim=1, keepdim=True)
            per_sample[:, _TOP1], per_sample[:, _TOP5] = hits[:, 0], hits.any(dim=1)
        if batch.bad:
            per_sample[[image.row for image in batch.bad], :_SAMPLES] = 0
            self.bad += batch.bad
        counted = slice(batch.counted)
        self._sums.index_add_(0, labels[counted], per_sample[counted].double())
        for name, values in scores.metrics.items():
            decoded = values.detach().double().where(per_sample[:, _DECODED] > 0, 0)
            self._own[name] = decoded[counted].sum() + self._own.get(name, 0)

    def finish(self) -> dict[str, float]:
        """The metrics. All ranks call it together, once."""
        for sums in self._sums, *self._own.values():
            dist.all_reduce(sums)
        top1, top5, loss, decoded, samples = self._sums.sum(dim=0).tolist()
        accuracies = {"val_top1": 100 * top1 / samples, "val_top5": 100 * top5 / samples}
        metrics = {
            **(accuracies if self._has_logits else {}),
            "val_loss": loss / decoded if decoded else math.nan,
            **{f"val_{name}": (total / decoded).item() for name, total in self._own.items()},
            "val_samples": int(samples),
        }
        if decoded < samples:
            metrics["val_undecodable"] = int(samples - decoded)
        return metrics

    @property
    def by_class(self) -> Tensor:
        """(classes, 2): top-1 hits, and samples"""
        return self._sums[:, [_TOP1, _SAMPLES]].long()


def evaluation_key(batch: Batch) -> RandomKey:
    """An image has the same mask at every evaluation, in every layout and for every seed."""
    return RandomKey(0, 0, batch.first)


def evaluate(engine: Engine, batches: Iterable[Batch], classes: int) -> Tally:
    tally = Tally(classes, engine.world.device)
    for batch in batches:
        tally.add(batch, engine(batch, evaluation_key(batch)))
    return tally


# The loader and the precision of forward passes that train nothing.

_MICRO_BATCH_SIZE = 64


def evaluation_loader(
    samples: Dataset,
    config: Config,
    world: World,
    batch_shard: BatchShard | None = None,
    all_views: bool = False,
) -> Loader:
    """Over this rank's slice of `samples`."""
    size = config.train.micro_batch_size or _MICRO_BATCH_SIZE
    batches = EvalBatches(
        samples, config, batch_shard or BatchShard(world.rank, world.ranks, size, 1), all_views
    )
    return Loader(batches, range(len(batches)), config.data, world.device)


@contextmanager
def inference(config: Config, world: World) -> Iterator[str]:
    """In the precision of the DeepSpeed JSON, which it names."""
    in_bf16 = precision_of(config.ds_config, on_gpu=world.device.type == "cuda") != "fp32"
    with torch.no_grad(), torch.autocast(world.device.type, torch.bfloat16, enabled=in_bf16):
        yield "bf16" if in_bf16 else "fp32"


# Evaluating any source's model on a set of shards, on all ranks, with no training engine.

Ranking = tuple[np.ndarray, np.ndarray]  # (samples, TOP) each: classes, and their probabilities


@dataclass(frozen=True)
class ClassScore:
    name: str
    samples: int
    top1: float


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    classes: list[ClassScore]  # those that have a sample


def score(config: Config, source: Source, predictions: Path | None) -> Evaluation:
    """All ranks call it together, and get the same result."""
    source.require_head()
    if config.model.activation == "none":
        raise UserError(
            f"{source.name} is a regression: its outputs are values, and only classes can be "
            "scored. Use vitscale predict. If they are logits, set model.head_activation."
        )
    samples = open_evaluation_data(config.data)
    if config.model.classes == 1:
        config, source = _with_two_classes(config, source, samples)
    card = source.card
    names = match_to_model(samples, card.class_names, card.model.classes)
    world = join_world()
    if predictions:
        inputs = config.data.labels, config.data.val_labels, config.data.classes, *config.data.val
        is_ours = starts_with(b"shard,key,label,class_1,probability_1")
        world.on_first(lambda: refuse_to_overwrite(predictions, is_ours, inputs))
    tally, ranking = _run(config, source, samples, world)
    metrics = tally.finish()

    bad = {i.sample: i.reason for ranks in world.on_all(lambda: tally.bad) for i in ranks}
    for line in first_few([samples.undecodable(sample, why) for sample, why in bad.items()]):
        log.warning("%s", line)
    if predictions:
        rankings = world.on_all(lambda: ranking)
        best, probabilities = (np.concatenate(parts) for parts in zip(*rankings, strict=True))
        world.on_first(lambda: _write(predictions, samples, names, (best, probabilities), bad))

    counts = zip(names, tally.by_class.tolist(), strict=True)
    classes = [ClassScore(name, n, 100 * hits / n) for name, (hits, n) in counts if n]
    mean = sum(each.top1 for each in classes) / len(classes)
    return Evaluation(metrics | {"val_mean_class_top1": mean}, classes)


def _with_two_classes(config: Config, source: Source, samples: Dataset) -> tuple[Config, Source]:
    """A sigmoid of one logit is a softmax over 0 and that logit, with the same loss."""
    (name,), names = source.card.class_names or [""], samples.class_names
    if names and name in names and len(names) <= 2:
        names = [next((other for other in names if other != name), f"not {name}"), name]
    elif names and (len(names) > 2 or not (samples.data.classes or all(map(str.isdecimal, names)))):
        raise UserError(
            f"{source.name} has one output{f', for {name!r}' if name else ''}, and the data has "
            f"the classes {listed(names)}. It needs two: list them as data.classes, with the one "
            "that a high output stands for last."
        )
    elif not samples.data.classes:
        names = None

    def read() -> Tensors:
        tensors = source.tensors()
        head = {n: t for n, t in tensors.items() if n.startswith("head.")}
        return tensors | {n: torch.cat([torch.zeros_like(t), t]) for n, t in head.items()}

    two = {"num_classes": 2, "head_activation": "softmax"}
    card = source.card.model_copy(
        update={"model": source.card.model.model_copy(update=two), "class_names": names}
    )
    objective = config.objective.model_copy(update={"loss": "cross_entropy"})
    config = config.with_model(**two).model_copy(update={"objective": objective})
    return config, replace(source, card=card, read=read)


def _run(config: Config, source: Source, samples: Dataset, world: World) -> tuple[Tally, Ranking]:
    tally, ranked = Tally(config.model.classes, world.device), []
    with evaluation_loader(samples, config, world) as loader:
        objective = Supervised(build_model(source, config.model), config).to(world.device).eval()
        with inference(config, world) as precision:
            log.info("Evaluating %s images in %s.", f"{len(samples):,}", precision)
            for batch in loader:
                tally.add(batch, scores := objective(batch, evaluation_key(batch)))
                assert scores.outputs is not None
                of_batch = probabilities_of(scores.outputs[: batch.counted], config.model)
                ranked.append(of_batch.topk(min(TOP, config.model.classes)))
    probabilities, best = (torch.cat(parts).cpu().numpy() for parts in zip(*ranked, strict=True))
    return tally, (best, probabilities)


def _write(
    path: Path, samples: Dataset, names: list[str], ranking: Ranking, bad: dict[int, str]
) -> None:
    places = range(1, ranking[0].shape[1] + 1)
    titles = [f"{title}_{place}" for place in places for title in ("class", "probability")]
    try:
        with (
            staged(path) as draft,
            draft.open("w", encoding="utf-8", errors="replace", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(["shard", "key", "label", *titles])
            for sample, (classes, probabilities) in enumerate(zip(*ranking, strict=True)):
                pairs = zip(classes, probabilities, strict=True) if sample not in bad else []
                cells = [cell for number, p in pairs for cell in (names[number], f"{p:.6g}")]
                row = [
                    samples.file_of(sample),
                    samples.key(sample),
                    names[samples.label(sample)],
                    *cells,
                ]
                writer.writerow(list(map(_as_text, row)) + [""] * (len(titles) - len(cells)))
    except OSError as error:
        raise UserError(f"Can't write the predictions to {path}: {error.strerror}.") from error


def _as_text(cell: str) -> str:
    """A spreadsheet would run it as a formula, unless it starts with an apostrophe."""
    is_formula = re.match(r"[\t\r]|\s*[-=+@]", cell) and not re.fullmatch(r"-\d+", cell)
    return f"'{cell}" if is_formula else cell
