"""Classification, with one class an image or several, and regression, on mixed labels."""

import math
from collections.abc import Callable
from typing import Any, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import Config
from vitscale.config.built_in import SupervisedSettings
from vitscale.config.run import Task
from vitscale.data.sample import Batch
from vitscale.errors import UserError
from vitscale.model import RandomKey
from vitscale.model.network import Network
from vitscale.objectives.base import Objective, Scores
from vitscale.objectives.spec import Spec

_REGRESSION_LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
}
# These are the mean losses of predicting 0 for standard normal targets.
_CHANCE_LOSSES = {"mse": 1.0, "l1": 0.8, "huber": 0.42}


class Supervised(Objective):
    Settings = SupervisedSettings

    mixes_labels = True
    class_weights: Tensor
    target_mean: Tensor
    target_std: Tensor

    @classmethod
    def spec(cls, config: Config) -> Spec:
        """Take the loss and the head's activation that data.task calls for."""
        task, loss = config.data.task, cls.settings_in(config.objective).loss
        settings: dict[str, Any] = {}
        if task == "regression":
            loss = loss if loss in _REGRESSION_LOSSES else "mse"
            settings = {"objective.smoothing": 0.0, "objective.class_weights": 0.0}
            settings["model.head_activation"] = "none"
        elif task and loss in _REGRESSION_LOSSES:
            raise UserError(f"objective.loss {loss} needs data.task regression.")
        elif task == "multi_label":
            loss = "bce" if loss == "bce" else "sigmoid"
            settings["model.head_activation"] = "sigmoid"

        def start_at_the_prior(model: Network) -> None:
            if loss == "sigmoid" and config.model.has_classifier:
                nn.init.constant_(model.classifier.bias, -math.log(config.model.classes))

        settings["objective.loss"] = loss
        return Spec(tasks=get_args(Task), settings=settings, initialise=start_at_the_prior)

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model, config)
        if self.settings.class_weights:
            self.register_buffer("class_weights", self._weights_of_classes(), False)
        if self.settings.loss in _REGRESSION_LOSSES:
            self.register_buffer("target_mean", torch.tensor(config.data.target_mean or 0.0), False)
            self.register_buffer("target_std", torch.tensor(config.data.target_std or 1.0), False)
        self.untrained_loss = self._loss_by_chance() if config.model.classes else None

    def _weights_of_classes(self) -> Tensor:
        freq, power = self.class_frequencies(), self.settings.class_weights
        if self.config.data.task == "multi_label":  # It weighs the positives against the negatives.
            return (1 / freq - 1).pow(power).where((freq > 0) & (freq < 1), 1)
        # Their mean over the data is 1, so that the loss keeps its size.
        return (freq.pow(-power) / freq[freq > 0].pow(1 - power).sum()).where(freq > 0, 1)

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        logits, loss = self.model(images, key).float(), self.settings.loss
        if loss in _REGRESSION_LOSSES:
            targets = (mixed_targets(batch, logits) - self.target_mean) / self.target_std
            losses = _REGRESSION_LOSSES[loss](logits, targets, reduction="none").mean(dim=1)
            return Scores(losses, logits.detach() * self.target_std + self.target_mean)
        targets = self._targets(batch, logits)
        weights = self.class_weights if self.settings.class_weights and self.training else None
        if loss == "cross_entropy":
            losses = F.cross_entropy(logits, targets, weights, reduction="none")
        else:
            by_class = F.binary_cross_entropy_with_logits(
                logits, targets, pos_weight=weights, reduction="none"
            )
            losses = by_class.sum(1) if loss == "sigmoid" else by_class.mean(1)
        return Scores(losses, logits.detach())

    def _loss_by_chance(self) -> float:
        """Return the loss of a model that knows only how common each class is."""
        config, loss = self.config, self.settings.loss
        if loss in _REGRESSION_LOSSES or loss == "cross_entropy":
            return _CHANCE_LOSSES.get(loss) or math.log(config.model.classes)
        is_multi_label, classes = config.data.task == "multi_label", config.model.classes
        even = torch.full((classes,), 1 / classes, device="cpu")
        marked = self.class_frequencies() if is_multi_label else even
        if loss == "bce" and (config.augment.mixup or config.augment.cutmix):
            marked = 1 - (1 - marked) ** 2
        entropies = torch.special.entr(marked) + torch.special.entr((1 - marked).clamp(min=0))
        return float(entropies.sum() if loss == "sigmoid" else entropies.mean())

    def _targets(self, batch: Batch, logits: Tensor) -> Tensor:
        """Return the mixed and smoothed target probabilities (batch, classes)."""
        targets = mixed_targets(batch, logits)
        if self.settings.loss == "bce":  # Both classes of a mix count as wholly present.
            targets = (targets > 0).float()
        smoothing = self.settings.smoothing if self.training else 0.0
        return targets.mul_(1 - smoothing).add_(smoothing / targets.shape[1])


def mixed_targets(batch: Batch, logits: Tensor) -> Tensor:
    """Return targets in the shape of `logits`, with each label's share of the mix."""
    are_rows = batch.labels.ndim == 2
    if are_rows:
        targets = batch.labels.clone()
    else:
        targets = torch.zeros_like(logits).scatter_(1, batch.labels[:, None], 1.0)
    if batch.partner_labels is None or batch.mix_weight is None:
        return targets
    weight = batch.mix_weight[:, None]
    if are_rows:
        return targets * weight + batch.partner_labels * (1 - weight)
    return targets.mul_(weight).scatter_add_(1, batch.partner_labels[:, None], 1 - weight)
