"""Finds a run's best checkpoint. Only scores that were measured in the same way are compared."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from vitscale.config.run import WINDOW_SETTINGS
from vitscale.store.metrics_file import is_loss, merit
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import Header

FEW_SHOT = "the few-shot probe"  # The key of the probe's data among the fingerprints.
BANK = "eval.knn_train"  # It is the key of that set's.
_USUAL_METRICS = "top1", "map", "mean_error", "mean_recall"


class Yardstick(NamedTuple):
    """A metric, together with the data and the settings that it is measured with."""

    metric: str
    fingerprint: str | None  # Before format 3, only data.val has one.
    paths: str
    protocol: str

    @classmethod
    def of(cls, metric: str, settings: Mapping[str, Any], fingerprints: Mapping[str, str]) -> Self:
        """Return the yardstick of a metric, such as top1 or top1/SET, under a run's settings."""
        name, _, set_name = metric.partition("/")
        set_name = set_name or "val"
        pairs = *settings.get("eval.sets", ()), *settings.get("eval.set_labels", ())
        paths = [pair for pair in pairs if pair.startswith(f"{set_name}=")]
        protocol: list[Any] = [set_name in settings.get("eval.own_classes", ())]
        if name.startswith("fewshot_"):
            set_name, paths = FEW_SHOT, [settings.get(f"fewshot.{n}") for n in ("train", "val")]
            protocol = [settings.get(f"fewshot.{n}") for n in ("draws", "ridge")]
            protocol.append(settings.get("eval.block"))
        elif name in ("knn_top1", "linear_top1"):
            protocol = [settings.get(f"eval.{n}") for n in ("knn", "knn_bank", "block")]
            protocol.append(fingerprints.get(BANK))
        elif is_loss(name):
            protocol += [settings.get(f"objective.{n}") for n in ("name", "loss")]
        if settings.get("text.depth") and set_name not in settings.get("eval.retrieval", ()):
            protocol += [settings.get(f"eval.{n}") for n in ("prompts", "class_names")]
        if settings.get("model.head"):
            protocol += [settings.get(setting) for setting in WINDOW_SETTINGS]
        return cls(metric, fingerprints.get(set_name), str(paths), str(protocol))

    @classmethod
    def of_header(cls, header: Header, metric: str | None = None) -> Self:
        return cls.of(
            metric or header.score_name, header.settings, header.data | header.scored_sets
        )

    def is_like(self, other: "Yardstick") -> bool:
        """Return whether scores by the two yardsticks can be compared."""
        if (self.metric, self.protocol) != (other.metric, other.protocol):
            return False
        if self.fingerprint and other.fingerprint:
            return self.fingerprint == other.fingerprint
        return self.paths == other.paths

    def scores_in(self, evaluation: Mapping[str, float | None]) -> list[float | None]:
        """Return the scores of the weights and of their average, where `evaluation` has them."""
        names = (prefix + self.metric for prefix in ("val_", "ema_", ""))
        return [evaluation[name] for name in names if name in evaluation]

    def score_in(self, evaluation: Mapping[str, float | None]) -> float | None:
        """Return the better finite score of the weights and their average, or None."""
        scores = (s for s in self.scores_in(evaluation) if s is not None and math.isfinite(s))
        return max(scores, key=self.merit, default=None)

    def merit(self, score: float) -> float:
        """Return the score in a form in which higher is always better."""
        return merit(self.metric, score)

    def best_of(self, headers: Iterable[Header]) -> Header | None:
        """Return a copy of the best header by this yardstick, with its `score` set to match."""
        scored = []
        for header in headers:
            same_metric = header.score_name == self.metric
            score = header.score if same_metric else self.score_in(header.evaluation)
            if score is not None and self.is_like(self.of_header(header, self.metric)):
                scored.append(header.model_copy(update={"score": score, "score_name": self.metric}))
        return max(scored, key=lambda header: self.merit(header.score or 0), default=None)


def best_of_run(headers: Mapping[int, Header]) -> Header | None:
    """Return the best checkpoint's header, by the metric that the run used most recently."""
    judged = [header for header in headers.values() if header.score_name]
    return Yardstick.of_header(judged[-1]).best_of(judged) if judged else None


def has_better_average(card: ModelCard) -> bool:
    """Return whether the averaged weights scored better than the plain ones at the run's end."""
    if not card.training or card.training.scored_on == "test":
        return False
    scores, chosen = card.training.evaluation, card.training.settings.get("eval.best_by")
    for metric in [chosen.removeprefix("val_")] if chosen else _USUAL_METRICS:
        plain, averaged = scores.get(f"val_{metric}"), scores.get(f"ema_{metric}")
        if plain is not None and averaged is not None:
            return merit(metric, averaged) > merit(metric, plain)
    return False
