"""Classification, on mixed and smoothed labels."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import Config
from vitscale.config.section import Rate, Section
from vitscale.data.device import Batch
from vitscale.model import RandomKey
from vitscale.model.network import Network
from vitscale.objectives.base import Objective, Scores


class Supervised(Objective):
    class Settings(Section):
        loss: Literal["cross_entropy", "sigmoid", "bce"] = "cross_entropy"
        """Softmax; a sigmoid loss summed over the classes; or DeiT III's mean on binary targets."""
        smoothing: Rate = 0.0
        """Label smoothing."""

    mixes_labels = True

    @classmethod
    def initialise(cls, model: Network, config: Config) -> None:
        if cls.settings_in(config.objective).loss == "sigmoid" and config.model.classes:
            # So that each class starts near its prior, 1 / classes.
            nn.init.constant_(model.classifier.bias, -math.log(config.model.classes))

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        logits = self.model(images, key).float()
        targets = self._targets(batch, logits)
        if self.settings.loss == "cross_entropy":
            losses = F.cross_entropy(logits, targets, reduction="none")
        else:
            by_class = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            losses = by_class.sum(1) if self.settings.loss == "sigmoid" else by_class.mean(1)
        return Scores(losses, logits.detach())

    def _targets(self, batch: Batch, logits: Tensor) -> Tensor:
        """(batch, classes) probabilities"""
        targets = mixed_targets(batch, logits)
        if self.settings.loss == "bce":  # both images of a mix are wholly there
            targets = (targets > 0).float()
        smoothing = self.settings.smoothing if self.training else 0.0
        return targets.mul_(1 - smoothing).add_(smoothing / targets.shape[1])


def mixed_targets(batch: Batch, logits: Tensor) -> Tensor:
    """Like `logits`: each label's part in the mix."""
    targets = torch.zeros_like(logits).scatter_(1, batch.labels[:, None], 1.0)
    if batch.partner_labels is not None and batch.mix_weight is not None:
        own = batch.mix_weight[:, None]
        targets.mul_(own).scatter_add_(1, batch.partner_labels[:, None], 1 - own)
    return targets
