"""A file for each objective: its settings, views, loss, metrics, state and hooks."""

from collections.abc import Callable

from torch import nn

from vitscale.config import Config
from vitscale.config.plugins import objective_class
from vitscale.errors import UserError
from vitscale.model import Network, new_network
from vitscale.objectives.base import Objective, Scores
from vitscale.optim.base import create_optimizer

__all__ = ["Objective", "Scores", "create_objective"]


def create_objective(
    config: Config, total_steps: int = 1000, load: Callable[[Network], object] | None = None
) -> Objective:
    """With a new model. `load` comes first, so that the objective copies or wraps its weights."""
    kind, model = objective_class(config), new_network(config.model)
    starts_at_zero = config.model.is_resnet or config.model.initialisation == "xavier"
    if config.model.classes and starts_at_zero and create_optimizer(config.optim).steps_by_norm:
        nn.init.normal_(model.classifier.weight, std=0.02)
    kind.initialise(model, config)
    if load:
        load(model)
    objective = kind.__new__(kind)
    vars(objective)["total_steps"] = total_steps  # its __init__ may lay out a schedule
    objective.__init__(model, config)
    if hidden := [name for name, _ in objective.named_children() if hasattr(Objective, name)]:
        raise UserError(f"{kind.__name__}.{hidden[0]} is a name of Objective's. Rename the module.")
    for module in *objective.frozen(), *objective.averaged():
        module.requires_grad_(False)
    objective.start_averages()
    return objective.train()
