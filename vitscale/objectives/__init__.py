"""Each objective is a module from a batch to a loss. It is what DeepSpeed wraps."""

from vitscale.config import Config
from vitscale.model import VisionTransformer
from vitscale.objectives.base import Objective, Scores
from vitscale.objectives.supervised import Supervised

__all__ = ["Objective", "Scores", "create_objective"]

_OBJECTIVES = {"supervised": Supervised}


def create_objective(config: Config) -> Objective:
    return _OBJECTIVES[config.objective.name](VisionTransformer(config.model), config.objective)
