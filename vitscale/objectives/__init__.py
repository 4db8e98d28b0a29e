"""Each objective is a module from a batch to a loss. It is what DeepSpeed wraps."""

import math

from torch import nn

from vitscale.config import Config
from vitscale.model import VisionTransformer
from vitscale.objectives.base import Objective, Scores
from vitscale.objectives.supervised import Supervised

__all__ = ["Objective", "Scores", "create_objective"]

_OBJECTIVES = {"supervised": Supervised}


def create_objective(config: Config) -> Objective:
    """With a newly initialised model."""
    model = VisionTransformer(config.model)
    if config.objective.loss == "sigmoid":  # so that each class starts near its prior, 1 / classes
        nn.init.constant_(model.head.bias, -math.log(config.model.classes))
    return _OBJECTIVES[config.objective.name](model, config.objective)
