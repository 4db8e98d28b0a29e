"""A config in which the architecture and the preprocessing come with the weights."""

import logging
from collections.abc import Sequence
from typing import Any

from vitscale.config import Config, ModelConfig
from vitscale.config.loading import Layer, last_values, merge_layers
from vitscale.config.model import ARCHITECTURE
from vitscale.weights.adapting import architecture_differences, check_architecture
from vitscale.weights.source import Source

log = logging.getLogger(__name__)


def inherit(layers: Sequence[Layer], source: Source, with_head: bool, demo: bool) -> Config:
    """The source's input size, pooling and preprocessing lie under all of `layers`.

    Its architecture wins over a recipe's, so that one recipe serves any model. A flag, which is
    the last layer, must agree with it.
    """
    card, origin = source.card, f"the weights of {source.name}"
    model = card.model.model_dump() | {"class_token": card.model.has_class_token or None}
    head = ("num_classes", "pre_logits") if with_head else ()
    defaults = {f"model.{f}": model[f] for f in ("image_size", "pool", "class_token", "fc_norm")}
    defaults |= {f"data.{field}": value for field, value in card.preprocessing}
    fixed = {f"model.{field}": model[field] for field in ("name", *ARCHITECTURE, *head)}

    *recipes, flags = layers
    config = merge_layers([(origin, defaults), *recipes, (origin, fixed), flags], demo)
    check_architecture(source, config.model)
    if overruled := _overruled(last_values(recipes, "model"), card.model):
        log.warning("The recipe's %s give way to those of %s.", ", ".join(overruled), source.name)
    return config


def _overruled(of_recipes: dict[str, Any], model: ModelConfig) -> list[str]:
    asked = {field: of_recipes[field] for field in ("name", *ARCHITECTURE) if field in of_recipes}
    if "name" in asked:
        asked = {"mlp_size": None} | ModelConfig.sizes_of(asked.pop("name")) | asked
    return [f"model.{f}" for f in architecture_differences(model, model.model_copy(update=asked))]
