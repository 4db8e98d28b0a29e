"""Classification, on mixed and smoothed labels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import Config
from vitscale.data.device import Batch
from vitscale.model import DropKey, Network
from vitscale.objectives.base import Objective, Scores


class Supervised(Objective):
    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model)
        self.config = config.objective

    def score(self, images: Tensor, batch: Batch, key: DropKey) -> Scores:
        logits = self.model(images, key).float()
        targets = self._targets(batch, logits)
        if self.config.loss == "cross_entropy":
            losses = F.cross_entropy(logits, targets, reduction="none")
        else:
            by_class = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
            losses = by_class.sum(1) if self.config.loss == "sigmoid" else by_class.mean(1)
        return Scores(losses, logits.detach())

    def _targets(self, batch: Batch, logits: Tensor) -> Tensor:
        """(batch, classes) probabilities"""
        targets = torch.zeros_like(logits).scatter_(1, batch.labels[:, None], 1.0)
        if batch.partner_labels is not None and batch.own_share is not None:
            own = batch.own_share[:, None]
            targets.mul_(own).scatter_add_(1, batch.partner_labels[:, None], 1 - own)
        if self.config.loss == "bce":  # both images of a mix are wholly there
            targets = (targets > 0).float()
        smoothing = self.config.smoothing if self.training else 0.0
        return targets.mul_(1 - smoothing).add_(smoothing / targets.shape[1])
