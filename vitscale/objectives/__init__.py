"""Each objective is a module from a batch to a loss. It is what DeepSpeed wraps."""

import math

from torch import nn

from vitscale.config import Config
from vitscale.model import new_network
from vitscale.objectives.base import Objective, Scores
from vitscale.objectives.mae import MaskedAutoencoder
from vitscale.objectives.masked_patch import MaskedPatch
from vitscale.objectives.supervised import Supervised

__all__ = ["Objective", "Scores", "create_objective"]

_OBJECTIVES = {"supervised": Supervised, "masked_patch": MaskedPatch, "mae": MaskedAutoencoder}


def create_objective(config: Config) -> Objective:
    """With a newly initialised model."""
    model = new_network(config.model)
    if config.objective.loss == "sigmoid" and config.model.classes:
        # So that each class starts near its prior, 1 / classes.
        nn.init.constant_(model.classifier.bias, -math.log(config.model.classes))
    return _OBJECTIVES[config.objective.name](model, config)
