"""The objectives, a file each: what one needs of a run, its loss and its state."""

from collections.abc import Callable

from torch import Tensor, nn

from vitscale.config import Config
from vitscale.config.plugins import objective_class
from vitscale.errors import UserError
from vitscale.model import Network, new_network
from vitscale.model.lora import add_lora
from vitscale.objectives.base import Objective, Scores
from vitscale.objectives.markers import averaged_modules
from vitscale.objectives.spec import spec_of
from vitscale.optim.base import create_optimizer

__all__ = ["Objective", "Scores", "create_objective"]


def create_objective(
    config: Config,
    total_steps: int = Objective.total_steps,
    load: Callable[[Network], object] | None = None,
    class_frequencies: Callable[[], Tensor] | None = None,
) -> Objective:
    """Build the run's objective around a new model.

    `load` puts weights into the model first, so that the objective copies or wraps those.
    """
    spec, model = spec_of(config), new_network(config.model, config.text_tower)
    starts_at_zero = config.model.is_resnet or config.model.initialisation == "xavier"
    if (
        config.model.has_classifier
        and starts_at_zero
        and create_optimizer(config.optim).steps_by_norm
    ):
        nn.init.normal_(model.classifier.weight, std=0.02)
    if config.model.pixel_head and create_optimizer(config.optim).steps_by_norm:
        nn.init.normal_(model.pixel_head.weight, std=0.02)
    spec.initialise(model)
    if load:
        load(model)
    if config.model.lora_rank:
        add_lora(model)

    cls = objective_class(config)
    objective = cls.__new__(cls)
    vars(objective).update(total_steps=total_steps, _class_frequencies=class_frequencies)
    objective.__init__(model, config)
    if hidden := [name for name, _ in objective.named_children() if hasattr(Objective, name)]:
        raise UserError(f"{cls.__name__}.{hidden[0]} is a name of Objective's. Rename the module.")
    for average, mark in averaged_modules(objective).items():
        average.load_state_dict(mark.source.state_dict())  # `__init__` may have changed the source.
    return objective.train()
