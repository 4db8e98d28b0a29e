"""Evaluating a model on a set, over all ranks: in a run, or from any source."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vitscale.config import Config, DataConfig
from vitscale.data.pipeline.batches import BatchShard, EvalBatches
from vitscale.data.pipeline.device import Batch
from vitscale.data.pipeline.loader import Loader
from vitscale.data.problems import log_remarks, refuse
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.splits import match_to_model, open_evaluation_data, open_named_sets
from vitscale.data.sets.vetting import too_many_undecodable, unfit_images
from vitscale.engine.world import World, join_world
from vitscale.errors import UserError
from vitscale.evaluation.inference import MICRO_BATCH_SIZE, inference
from vitscale.evaluation.metrics import TOP, Tally, of_set, tally_for
from vitscale.evaluation.predicting import csv_rows, guess_cells, guess_titles, ranking
from vitscale.evaluation.report import Outcomes, details_of, write_report
from vitscale.model import RandomKey
from vitscale.objectives.supervised import Supervised
from vitscale.weights.loading import build_model
from vitscale.weights.sources import Source, Tensors, listed

log = logging.getLogger(__name__)


def evaluation_key(batch: Batch) -> RandomKey:
    """An image has the same mask at every evaluation, in every layout and for every seed."""
    return RandomKey(0, 0, batch.first)


def evaluation_loader(
    samples: Dataset,
    config: Config,
    world: World,
    batch_shard: BatchShard | None = None,
    all_views: bool = False,
) -> Loader:
    """Over this rank's slice of `samples`."""
    size = config.train.micro_batch_size or MICRO_BATCH_SIZE
    batches = EvalBatches(
        samples, config, batch_shard or BatchShard(world.rank, world.ranks, size, 1), all_views
    )
    return Loader(batches, range(len(batches)), config.data, world.device)


# Evaluating any source's model, with no training engine.


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    classes: list[dict[str, Any]]  # those that have a sample: the name, the count and the scores
    details: dict[str, Any]  # for one class an image: the calibration and the confusions

    def as_dict(self) -> dict[str, Any]:
        return {**self.metrics, "classes": self.classes, **self.details}


def score(
    config: Config, source: Source, predictions: Path | None, report: Path | None = None
) -> Evaluation:
    """All ranks call it together, and get the same result."""
    source.require_head()
    config = config.with_data(target_mean=(), target_std=())  # the source's head has them
    if config.model.activation == "none":
        config = config.with_data(task="regression")
    elif config.data.task == "regression":
        raise UserError(f"{source.name} gives logits. For values, set model.head_activation none.")
    samples = _open_samples(config.data, source.card.class_names)
    if samples.task == "regression" and config.model.activation != "none":
        raise UserError(f"The labels are values, but {source.name} is a classifier.")
    if samples.task == "multi_label" and config.model.activation != "sigmoid":
        raise UserError(
            f"The images have several classes each, but the head of {source.name} is a softmax. To "
            "take each logit by itself, set model.head_activation to sigmoid."
        )
    if samples.task != "single_label":
        config = Supervised.for_task(config.with_data(task=samples.task))
    elif config.model.classes == 1:
        config, source = _with_two_classes(config, source, samples)
    card = source.card
    names = match_to_model(samples, card.class_names, card.model.classes, samples.task)
    is_named = card.class_names or samples.class_names
    sets = {"val": samples} | open_named_sets(config, names if is_named else None)
    world = join_world()
    world.on_first(lambda: refuse([p for each in sets.values() for p in unfit_images(each)]))

    metrics, results = dict[str, float](), {}
    with ExitStack() as stack:
        loaders = [stack.enter_context(evaluation_loader(s, config, world)) for s in sets.values()]
        objective = Supervised(build_model(source, config.model), config).to(world.device).eval()
        precision = stack.enter_context(inference(config, world.device))
        log.info("Evaluating %s images in %s.", f"{sum(map(len, sets.values())):,}", precision)
        for (name, own), loader in zip(sets.items(), loaders, strict=True):
            tally = tally_for(name, own, config, world.device)
            results[name] = tally, _run(objective, loader, tally, own, world)
            metrics |= of_set(name, tally.finish())

    tally, outcomes = results["val"]
    columns = {title: column.tolist() for title, column in tally.by_class.items()}
    rows = ({"name": n} | {t: c[i] for t, c in columns.items()} for i, n in enumerate(names))
    classes = [row for row in rows if row["samples"]]
    details = details_of(samples, outcomes, names) if samples.task == "single_label" else {}
    if predictions:
        world.on_first(lambda: _write(predictions, samples, names, outcomes))
    if report:
        tables = metrics, classes, details
        world.on_first(lambda: write_report(report, source.name, samples, names, outcomes, *tables))
    return Evaluation(metrics, classes, details)


def _open_samples(data: DataConfig, names: list[str] | None) -> Dataset:
    """A table may have many columns of values, so those that the model predicts come first."""
    if data.task == "regression" and names and not (data.label_column or names[0].isdecimal()):
        with suppress(UserError):
            return open_evaluation_data(data.model_copy(update={"label_column": ",".join(names)}))
    return open_evaluation_data(data)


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


def _run(
    objective: Supervised, loader: Loader, tally: Tally, samples: Dataset, world: World
) -> Outcomes:
    parts = []
    for batch in loader:
        tally.add(batch, scores := objective(batch, evaluation_key(batch)))
        assert scores.outputs is not None
        ranked = ranking(tally.masked(scores.outputs), objective.config.model, TOP)
        parts.append([each[: batch.counted] for each in (*ranked, scores.losses)])
    own = [torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)]
    classes, values, losses = map(np.concatenate, zip(*world.on_all(lambda: own), strict=True))
    bad = {i.sample: i.reason for ranks in world.on_all(lambda: tally.bad) for i in ranks}
    world.on_first(lambda: refuse(too_many_undecodable(samples, bad)))
    log_remarks([], [samples.undecodable(sample, why) for sample, why in bad.items()])
    return Outcomes(classes, values, losses, bad)


def _write(path: Path, samples: Dataset, names: list[str], outcomes: Outcomes) -> None:
    is_regression = samples.task == "regression"
    titles = guess_titles(names, outcomes.classes.shape[1], is_regression)
    with csv_rows(path, ["shard", "key", "label", *titles]) as write:
        for sample, (classes, values) in enumerate(
            zip(outcomes.classes, outcomes.values, strict=True)
        ):
            guesses = guess_cells(names, classes, values, is_regression)
            known = samples.file_of(sample), samples.key(sample), samples.label_text(sample, names)
            write([*known, *(guesses if sample not in outcomes.bad else [])])
