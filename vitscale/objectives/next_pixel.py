"""iGPT's objective (Chen et al., ICML 2020): predict each pixel's colour from those before it."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from vitscale.config import Config
from vitscale.data.sample import Batch
from vitscale.model import Network, RandomKey
from vitscale.objectives.base import Objective, Scores
from vitscale.objectives.spec import Spec, refuse_obstacles

_COMPLETED = 8


class NextPixel(Objective):
    """The loss is the cross-entropy in nats, averaged over all of an image's pixels."""

    needs_labels = False

    @classmethod
    def spec(cls, config: Config) -> Spec:
        model, use = config.model, "as --recipe igpt/s sets it"
        obstacles = {
            f"patches. It needs a model.palette, {use}": not model.palette,
            f"attention that sees the answer. It needs model.causal, {use}": not model.causal,
            f"an input that holds the answer. It needs model.start_token, {use}": (
                not model.start_token
            ),
            "model.pre_logits, which it would not train": model.pre_logits,
            "model.fc_norm, which it would not train": model.fc_norm,
            "attention pooling, which it would not train. Set model.pool to mean": (
                model.pool == "attention"
            ),
            "model.freeze all, which leaves nothing to train": model.freeze == "all",
        }
        refuse_obstacles(config.objective.name, obstacles)
        return Spec(settings={"model.pixel_head": True})

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model, config)
        self.untrained_loss = math.log(config.model.palette or 1)

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        colours = self.model(images, key, output="colours")  # (batch, pixels)
        logits = self.model(images, key, output="pixels").float()
        losses = F.cross_entropy(logits.flatten(0, 1), colours.flatten(), reduction="none")
        completions = partial(self._completions, images[:_COMPLETED].clone(), key)
        return Scores(losses.view_as(colours).mean(dim=1), completions=completions)

    def _completions(self, images: Tensor, key: RandomKey) -> Tensor:
        """Draw the upper half, its completion and the original, side by side."""
        halves = images.clone()
        halves[:, :, images.shape[2] // 2 :] = 0
        return torch.cat([halves, self.model(images, key, output="completed"), images], dim=3)
