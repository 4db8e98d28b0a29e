"""Which checkpoint is the best. A score is compared only with those that were measured alike."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

from vitscale.store.metrics_file import is_loss, merit
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import Header

FEW_SHOT = "the few-shot probe"  # Its sets' name among the fingerprints.
_USUAL_METRICS = "top1", "map", "mean_error"


class Yardstick(NamedTuple):
    """What a metric is measured on, and how."""

    metric: str
    fingerprint: str | None  # Before format 3, only data.val has one.
    paths: str
    protocol: str

    @classmethod
    def of(cls, metric: str, settings: Mapping[str, Any], fingerprints: Mapping[str, str]) -> Self:
        name, _, scored = metric.partition("/")
        scored = scored or "val"
        pairs = *settings.get("eval.sets", ()), *settings.get("eval.set_labels", ())
        paths = [pair for pair in pairs if pair.startswith(f"{scored}=")]
        protocol: list[Any] = [scored in settings.get("eval.own_classes", ())]
        if name.startswith("fewshot_"):
            scored, paths = FEW_SHOT, [settings.get(f"fewshot.{n}") for n in ("train", "val")]
            protocol = [settings.get(f"fewshot.{n}") for n in ("draws", "ridge")]
        elif name in ("knn_top1", "linear_top1"):
            protocol = [settings.get(f"eval.{n}") for n in ("knn", "knn_bank")]
        elif is_loss(name):
            protocol += [settings.get(f"objective.{n}") for n in ("name", "loss")]
        return cls(metric, fingerprints.get(scored), str(paths), str(protocol))

    @classmethod
    def of_header(cls, header: Header, metric: str | None = None) -> Self:
        return cls.of(
            metric or header.score_name, header.settings, header.data | header.scored_sets
        )

    def is_like(self, other: "Yardstick") -> bool:
        if (self.metric, self.protocol) != (other.metric, other.protocol):
            return False
        if self.fingerprint and other.fingerprint:
            return self.fingerprint == other.fingerprint
        return self.paths == other.paths

    def scores_in(self, evaluation: Mapping[str, float | None]) -> list[float | None]:
        """Return the weights' score and their average's, as far as there are any."""
        names = (prefix + self.metric for prefix in ("val_", "ema_", ""))
        return [evaluation[name] for name in names if name in evaluation]

    def score_in(self, evaluation: Mapping[str, float | None]) -> float | None:
        """Return the better of those."""
        scores = (s for s in self.scores_in(evaluation) if s is not None and math.isfinite(s))
        return max(scores, key=self.merit, default=None)

    def merit(self, score: float) -> float:
        return merit(self.metric, score)

    def best_of(self, headers: Iterable[Header]) -> Header | None:
        """Return the header that scored best by this, with that score as its own."""
        scored = []
        for header in headers:
            is_its_own = header.score_name == self.metric
            score = header.score if is_its_own else self.score_in(header.evaluation)
            if score is not None and self.is_like(self.of_header(header, self.metric)):
                scored.append(header.model_copy(update={"score": score, "score_name": self.metric}))
        return max(scored, key=lambda header: self.merit(header.score or 0), default=None)


def best_of_run(headers: Mapping[int, Header]) -> Header | None:
    """Return the best by the latest metric that the run was judged by."""
    judged = [header for header in headers.values() if header.score_name]
    return Yardstick.of_header(judged[-1]).best_of(judged) if judged else None


def has_better_average(card: ModelCard) -> bool:
    """Whether, at a run's end, the average of its weights scored better than the weights."""
    if not card.training or card.training.scored_on == "test":
        return False
    scores, chosen = card.training.evaluation, card.training.settings.get("eval.best_by")
    for metric in [chosen.removeprefix("val_")] if chosen else _USUAL_METRICS:
        own, averaged = scores.get(f"val_{metric}"), scores.get(f"ema_{metric}")
        if own is not None and averaged is not None:
            return merit(metric, averaged) > merit(metric, own)
    return False
