"""What the loop knows of an objective."""

from typing import NamedTuple

from torch import Tensor, nn

from vitscale.model import VisionTransformer


class Scores(NamedTuple):
    losses: Tensor  # (batch,)
    logits: Tensor  # (batch, classes), detached


class Objective(nn.Module):
    """Called with a Batch and, in training, a DropKey. It returns Scores."""

    def __init__(self, model: VisionTransformer) -> None:
        super().__init__()
        self.model = model
