"""The interface of an evaluator, and the base for validation sets, which sums over all ranks."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.config import Config
from vitscale.config.duration import Interval
from vitscale.config.model import Size
from vitscale.data.pipeline.views import ViewsOf
from vitscale.data.sample import BadImage, Batch
from vitscale.data.sets.dataset import Dataset
from vitscale.engine.world import World
from vitscale.errors import UserError
from vitscale.evaluation.prompts import TEXTS_AT_A_TIME
from vitscale.model.text import unit_length
from vitscale.objectives import Scores
from vitscale.objectives.base import Ranks
from vitscale.objectives.spec import views_of
from vitscale.rng import RandomKey


@dataclass(frozen=True)
class Runner:
    """The model and the loaders, as a run or a command lends them to an evaluator."""

    objective: Callable[..., Any]  # In a run, this is the engine that wraps the objective.
    batches: Callable[[Dataset], Iterable[Batch]]  # It yields this rank's part of a set.
    world: World
    shares_weights: bool = False  # In ZeRO stage 3, all ranks must make each forward pass.
    text: Any = None  # This is the model's text tower. Call it through `objective`.

    def score(self, batch: Batch) -> Scores:
        # The seed and the step are fixed at 0, so that an image's random draws, such as MAE's
        # masks, are the same at every evaluation. A batch of nothing but padding has no samples.
        return self.objective(batch, RandomKey(0, 0, batch.samples[0] if batch.counted else 0))

    def features(self, batch: Batch, block: int | None = None) -> Tensor:
        return self.objective(batch, "features", block)

    def embed_texts(self, tokens: Tensor) -> Tensor:
        """Return unit-length embeddings. All ranks give the same tokens, and share the work."""
        world, each = self.world, -(-len(tokens) // self.world.ranks)
        own = tokens[torch.arange(world.rank * each, (world.rank + 1) * each) % len(tokens)]
        parts = own.to(world.device).split(TEXTS_AT_A_TIME)
        embeddings = [unit_length(self.objective(partial(self.text, part))) for part in parts]
        return Ranks(world.ranks).gather(torch.cat(embeddings))[: len(tokens)]

    def outputs(self, images: Tensor) -> Any:
        """Return the model's output for normalised images. Call it inside `in_step`."""
        labels = images.new_zeros(len(images), dtype=torch.long)
        return self.objective(Batch([images], labels, len(images)), "logits")

    @contextmanager
    def in_step(self, passes: int, size: Size) -> Iterator[None]:
        """Let this rank make its own number of forward passes. If need be, it then makes more."""
        most = max(self.world.on_all(lambda: passes)) if self.shares_weights else passes
        yield
        for _ in range(passes, most):
            self.outputs(torch.zeros(1, 3, *size, device=self.world.device))


@dataclass(frozen=True)
class Evaluation:
    """What `vitscale evaluate` gives."""

    metrics: dict[str, float]
    classes: list[dict[str, Any]] = field(default_factory=list)  # Each has a name and scores.
    details: dict[str, Any] = field(default_factory=dict)  # It has calibration and confusions.

    def as_dict(self) -> dict[str, Any]:
        return {**self.metrics, "classes": self.classes, **self.details}


class WriteUp(NamedTuple):
    """What an evaluator needs to write up its pass for `vitscale evaluate`."""

    metrics: dict[str, float]
    model: str
    names: list[str]  # These are the classes' names.
    bad: dict[int, str]  # It has the reason for each sample that can't be decoded.
    predictions: Path | None
    report: Path | None


class Evaluator:
    """One way to score a model. Training and `vitscale evaluate` both go through a list of them."""

    every: Interval | None  # A run calls it this often, and at its end.
    # It needs a loader for each of these sets: of centre crops or, for None, of whole images.
    inputs: Mapping[Dataset, ViewsOf | None]

    @property
    def metric_names(self) -> list[str]:
        """The names that eval.best_by may be set to."""
        raise NotImplementedError

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprints of the evaluator's own sets. Scores on other sets don't compare."""
        return {}

    def check_images(self, seen: Collection[str]) -> None:
        """Raise if the evaluator's own sets have too many undecodable or trained-on images.

        `seen` is eval.seen, which names the sets that may overlap with the training set.
        """

    def run(self, runner: Runner) -> dict[str, float]:
        """Return the metrics under their logged names. All ranks call it together."""
        raise NotImplementedError


class SetEvaluator(Evaluator):
    """Scores one validation set in one pass. By itself it gives the loss and `Scores.metrics`.

    A subclass lists its metrics in `names`, and defines `add` and `finish`.
    """

    names: tuple[str, ...] = ()  # The first is the default of eval.best_by.
    undecodable_outcome = "is left out"
    writes_up = False  # If true, it defines `write_up`.
    keeps_predictions = False  # It is set if `write_up` will be called.
    world: World  # It is set for each pass.
    is_decoded: Tensor  # It marks the current batch's rows that count and could be decoded.

    def __init__(self, set_name: str, dataset: Dataset, config: Config) -> None:
        self.set_name = set_name  # data.val is called "val".
        self.dataset = dataset
        self.config = config
        self.every = config.eval.every
        self.inputs = {dataset: views_of}
        self.totals: dict[str, Tensor] = {}
        self.bad: list[BadImage] = []  # This rank couldn't decode these in the last pass.
        self.by_class: dict[str, Tensor] = {}  # `finish` may fill in a column for each score.

    def start(self) -> None:
        """Reset a subclass's own state before a pass."""

    def score(self, runner: Runner, batch: Batch) -> Scores:
        """Run the model on a batch. By default that is the objective's `score`."""
        return runner.score(batch)

    def add(self, batch: Batch, scores: Scores) -> None:
        """Take in one of this rank's batches, usually by calling `sum`."""

    def finish(self) -> Mapping[str, Any]:
        """Return the metrics. By now `totals` and `mean` cover all ranks."""
        return {}

    def write_up(self, about: WriteUp) -> Evaluation:
        """Add the scores by class, and write the files that are asked for. All ranks call it."""
        return Evaluation(about.metrics)

    def rows_by_class(self, names: list[str]) -> list[dict[str, Any]]:
        columns = {title: column.tolist() for title, column in self.by_class.items()}
        return [{"name": n} | {t: c[i] for t, c in columns.items()} for i, n in enumerate(names)]

    def sum(self, name: str, values: Tensor) -> None:
        """Sum `values` over the batch into `totals[name]`, skipping padding and bad images."""
        values = values.detach().double()
        is_decoded = self.is_decoded.view(-1, *[1] * (values.ndim - 1))
        self.sum_unmasked(name, values.where(is_decoded, 0))

    def sum_unmasked(self, name: str, values: Tensor) -> None:
        """Sum all rows of `values` into `totals[name]`."""
        self.totals[name] = values.sum(dim=0, dtype=torch.float64) + self.totals.get(name, 0)

    def mean(self, name: str) -> Tensor:
        return self.totals[name] / self.totals["decoded"]

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, in the order of their samples. All ranks must call it."""
        return self.world.on_all(lambda: value)

    @property
    def metric_names(self) -> list[str]:
        return [self.logged_name(name) for name in (*self.names, "loss")]

    def logged_name(self, metric: str) -> str:
        """Return top1 for data.val, and top1/NAME for a set of eval.sets."""
        return metric if self.set_name == "val" else f"{metric}/{self.set_name}"

    def run(self, runner: Runner) -> dict[str, float]:
        self.world, self.totals, self.bad = runner.world, {}, []
        self.start()
        of_objective: Mapping[str, Tensor] = {}
        for batch in runner.batches(self.dataset):
            scores = self.score(runner, batch)
            self.bad += batch.bad
            self.is_decoded = torch.zeros_like(scores.losses, dtype=torch.bool)
            self.is_decoded[batch.decoded_rows] = True
            self.sum_unmasked("decoded", self.is_decoded)
            self.sum_unmasked("samples", torch.ones_like(self.is_decoded[: batch.counted]))
            of_objective = {"loss": scores.losses, **scores.metrics}
            for name, values in of_objective.items():
                self.sum(f"val_{name}", values)
            self.add(batch, scores)
        shapes = [(name, total.shape) for name, total in self.totals.items()]
        if any(other != shapes for other in self.gather(shapes)):  # all_reduce would hang.
            raise UserError(f"{type(self).__name__}.add must make the same sums for every batch.")
        for total in self.totals.values():
            dist.all_reduce(total)

        means = {name: self.mean(f"val_{name}") for name in of_objective}
        metrics = {name: float(value) for name, value in {**means, **self.finish()}.items()}
        metrics["samples"] = samples = int(self.totals["samples"])
        if undecodable := samples - int(self.totals["decoded"]):
            metrics["undecodable"] = undecodable
        return {f"val_{self.logged_name(name)}": value for name, value in metrics.items()}
