"""What the loop knows of an objective."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from vitscale.data.device import Batch
from vitscale.model import DropKey, Network


class Scores(NamedTuple):
    losses: Tensor  # (batch,)
    outputs: Tensor  # detached: logits (batch, classes), or what is predicted of masked patches


class Objective(nn.Module):
    def __init__(self, model: Network) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Batch, key: DropKey | None = None) -> Scores | Tensor:
        """With no key, the features alone: ZeRO-3 gathers weights only for a call of the whole."""
        images = batch.images
        if not torch.is_autocast_enabled(images.device.type):
            images = images.to(next(self.parameters()).dtype)  # bf16, under that DeepSpeed section
        return self.score(images, batch, key) if key else self.model(images, output="features")

    def score(self, images: Tensor, batch: Batch, key: DropKey) -> Scores:
        raise NotImplementedError

    def illustrate(self, batch: Batch, key: DropKey, scores: Scores) -> Tensor | None:
        """Normalised pictures (batch, 3, height, width) of what the model made of the batch."""
        return None
