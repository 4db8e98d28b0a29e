"""Classification, with one class an image or several, and regression, on mixed labels."""

import logging
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import Config
from vitscale.config.built_in import SupervisedSettings
from vitscale.data.pipeline.device import Batch
from vitscale.errors import UserError
from vitscale.model import RandomKey
from vitscale.model.network import Network
from vitscale.objectives.base import Objective, Scores

log = logging.getLogger(__name__)

_OF_VALUES: dict[str, Callable[..., Tensor]] = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
}
_OF_A_STANDARD_NORMAL = {"mse": 1.0, "l1": 0.8, "huber": 0.42}  # when 0 is predicted


class Supervised(Objective):
    Settings = SupervisedSettings

    mixes_labels = True
    class_weights: Tensor
    target_mean: Tensor
    target_std: Tensor

    @classmethod
    def for_task(cls, config: Config) -> Config:
        task, settings = config.data.task, cls.settings_in(config.objective)
        if task == "regression":
            loss = settings.loss if settings.loss in _OF_VALUES else "mse"
            own, activation = {"loss": loss, "smoothing": 0.0, "class_weights": 0.0}, "none"
        elif settings.loss in _OF_VALUES:
            raise UserError(f"objective.loss {settings.loss} needs data.task regression.")
        elif task == "multi_label":
            own, activation = {"loss": "bce" if settings.loss == "bce" else "sigmoid"}, "sigmoid"
        else:
            return config
        if changed := [f"objective.{k} {v}" for k, v in own.items() if getattr(settings, k) != v]:
            log.info("For data.task %s, the run takes %s.", task, " and ".join(changed))
        config = config.model_copy(update={"objective": config.objective.model_copy(update=own)})
        return config.with_model(head_activation=activation)

    @classmethod
    def initialise(cls, model: Network, config: Config) -> None:
        if cls.settings_in(config.objective).loss == "sigmoid" and config.model.classes:
            # So that each class starts near its prior, 1 / classes.
            nn.init.constant_(model.classifier.bias, -math.log(config.model.classes))

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model, config)
        if self.settings.class_weights:
            self.register_buffer("class_weights", torch.ones(config.model.classes), False)
        if self.settings.loss in _OF_VALUES:
            self.register_buffer("target_mean", torch.tensor(config.data.target_mean or 0.0), False)
            self.register_buffer("target_std", torch.tensor(config.data.target_std or 1.0), False)

    def see_classes(self, frequencies: Callable[[], Tensor]) -> None:
        self.untrained_loss = self._loss_by_chance(frequencies)
        if power := self.settings.class_weights:
            seen = frequencies()
            if self.config.data.task == "multi_label":  # of the positives, against the negatives
                weights = (1 / seen - 1).pow(power).where((seen > 0) & (seen < 1), 1)
            else:  # 1 in the mean, so that the loss keeps its size
                weights = (seen.pow(-power) / seen[seen > 0].pow(1 - power).sum()).where(
                    seen > 0, 1
                )
            self.class_weights.copy_(weights)

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        logits, loss = self.model(images, key).float(), self.settings.loss
        if loss in _OF_VALUES:
            targets = (mixed_targets(batch, logits) - self.target_mean) / self.target_std
            losses = _OF_VALUES[loss](logits, targets, reduction="none").mean(dim=1)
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

    def _loss_by_chance(self, frequencies: Callable[[], Tensor]) -> float:
        config, loss = self.config, self.settings.loss
        if loss in _OF_VALUES or loss == "cross_entropy":
            return _OF_A_STANDARD_NORMAL.get(loss) or math.log(config.model.classes)
        is_multi_label, classes = config.data.task == "multi_label", config.model.classes
        marked = frequencies() if is_multi_label else torch.full((classes,), 1 / classes)
        if loss == "bce" and (config.augment.mixup or config.augment.cutmix):
            marked = 1 - (1 - marked) ** 2
        entropies = torch.special.entr(marked) + torch.special.entr((1 - marked).clamp(min=0))
        return float(entropies.sum() if loss == "sigmoid" else entropies.mean())

    def _targets(self, batch: Batch, logits: Tensor) -> Tensor:
        """(batch, classes) probabilities"""
        targets = mixed_targets(batch, logits)
        if self.settings.loss == "bce":  # both images of a mix are wholly there
            targets = (targets > 0).float()
        smoothing = self.settings.smoothing if self.training else 0.0
        return targets.mul_(1 - smoothing).add_(smoothing / targets.shape[1])


def mixed_targets(batch: Batch, logits: Tensor) -> Tensor:
    """Like `logits`: each label's part in the mix."""
    are_rows = batch.labels.ndim == 2
    if are_rows:
        targets = batch.labels.clone()
    else:
        targets = torch.zeros_like(logits).scatter_(1, batch.labels[:, None], 1.0)
    if batch.partner_labels is None or batch.mix_weight is None:
        return targets
    own = batch.mix_weight[:, None]
    if are_rows:
        return targets * own + batch.partner_labels * (1 - own)
    return targets.mul_(own).scatter_add_(1, batch.partner_labels[:, None], 1 - own)
