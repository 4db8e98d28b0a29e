"""Evaluating any source's model on a set of shards, on all ranks, with no training engine."""

import csv
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from vitscale.config import Config
from vitscale.data.classes import match_to_model
from vitscale.data.datasets import open_evaluation_data
from vitscale.data.problems import first_few
from vitscale.data.samples import Samples
from vitscale.engine.world import World, join_world
from vitscale.errors import UserError
from vitscale.evaluation.accuracy import TOP, Tally, evaluation_key
from vitscale.evaluation.standalone import evaluation_loader, inference
from vitscale.files import staged
from vitscale.objectives.supervised import Supervised
from vitscale.weights.loading import build_model
from vitscale.weights.source import Source

log = logging.getLogger(__name__)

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
    card = source.card
    source.require_head()
    samples = open_evaluation_data(config.data)
    names = match_to_model(samples, card.class_names, card.model.classes)
    world = join_world()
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


def _run(config: Config, source: Source, samples: Samples, world: World) -> tuple[Tally, Ranking]:
    tally, ranked = Tally(config.model.classes, world.device), []
    with evaluation_loader(samples, config, world) as loader:
        objective = Supervised(build_model(source, config.model), config).to(world.device).eval()
        with inference(config, world) as precision:
            log.info("Evaluating %s images in %s.", f"{len(samples):,}", precision)
            for batch in loader:
                tally.add(batch, scores := objective(batch, evaluation_key(batch)))
                probabilities = scores.outputs[: batch.counted].softmax(dim=1)
                ranked.append(probabilities.topk(min(TOP, config.model.classes)))
    probabilities, best = (torch.cat(parts).cpu().numpy() for parts in zip(*ranked, strict=True))
    return tally, (best, probabilities)


def _write(
    path: Path, samples: Samples, names: list[str], ranking: Ranking, bad: dict[int, str]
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
                shard = samples.shards[samples.rows["shard"][sample]]
                row = [shard, samples.key(sample), names[samples.label(sample)], *cells]
                writer.writerow(row + [""] * (len(titles) - len(cells)))
    except OSError as error:
        raise UserError(f"Can't write the predictions to {path}: {error.strerror}.") from error
