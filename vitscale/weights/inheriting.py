"""A config in which the architecture and the preprocessing come with the weights."""

import logging
from collections.abc import Sequence
from typing import Any

from vitscale.config import Config, ModelConfig
from vitscale.config.loading import Layer, Preset, last_values, merge_layers, plugins_of
from vitscale.config.model import ARCHITECTURE, POOLING
from vitscale.config.names import sizes_of
from vitscale.config.plugins import find, import_plugins
from vitscale.data.labels.lists import look_combined
from vitscale.errors import UserError
from vitscale.weights.adapting import (
    TABULAR_POSITIONS,
    architecture_differences,
    check_architecture,
)
from vitscale.weights.card import NORMALISATIONS, ModelCard
from vitscale.weights.sources import Source

log = logging.getLogger(__name__)

_INPUT = ("image_size", "drop_remainder", "antialias_positions")
_HEAD = (*POOLING, "num_classes", "pre_logits", "projection")


def inherit(
    layers: Sequence[Layer], source: Source, with_head: bool, demo: bool, trains: bool = False
) -> Config:
    """The source's input size, pooling and preprocessing are underneath all of `layers`.

    Its architecture wins over a recipe's, so that one recipe serves any model, and `with_head` so
    do its pooling and its head. A flag, which is the last layer, must agree with it. Unless it
    `trains`, which makes the weights fit the settings, nothing that bears on them may be a guess.
    """
    card, origin, (*recipes, flags) = source.card, Preset(f"the weights of {source.name}"), layers
    of_recipes = last_values(recipes, "model")
    model = source.model_fields
    defaults = {f"model.{field}": model[field] for field in (*_INPUT, *POOLING)}
    defaults |= {f"data.{field}": value for field, value in card.preprocessing}
    stated = NORMALISATIONS.get(str(last_values(layers, "finetune").get("normalisation")))
    if stated and not card.is_normalisation_known:
        defaults |= {f"data.{field}": value for field, value in stated.items()}
    head: tuple[str, ...] = _HEAD if with_head else ()
    if source.is_pool_guessed and "model.pool" in flags[1]:
        head = tuple(field for field in head if field not in ("pool", "class_token"))
    fixed = {f"model.{field}": model[field] for field in ("name", *ARCHITECTURE, *head)}
    if with_head:  # it is used as a classifier, whatever trained it
        fixed |= {"objective.name": Config().objective.name}
        defaults |= {"model.head_activation": model["head_activation"]}
        if card.training:
            defaults |= {"data.white_level": card.training.settings.get("data.white_level")}
        activation = last_values(layers, "model").get("head_activation") or card.model.activation
        defaults |= {"objective.loss": "sigmoid"} if activation == "sigmoid" else {}
        if source.objective.get("name") == Config().objective.name and "loss" in source.objective:
            defaults |= {"objective.loss": source.objective["loss"]}
            defaults |= {"data.task": _task_of(card)}
    elif (name := last_values(layers, "objective").get("name")) == source.objective.get("name", ""):
        import_plugins(plugins_of(layers))
        inherited = source.objective.keys() & find("objective.name", name).Settings.inherited
        defaults |= {f"objective.{field}": source.objective[field] for field in inherited}
    if (
        not with_head
        and model["positions"] in TABULAR_POSITIONS
        and of_recipes.get("positions") == "learned"
    ):
        del fixed["model.positions"]

    config = merge_layers([(origin, defaults), *recipes, (origin, fixed), flags], demo)
    check_architecture(source, config.model)
    for field in head:
        if getattr(config.model, field) != getattr(card.model, field):
            raise UserError(f"model.{field} comes with the head of {source.name}. Leave it unset.")
    if overruled := _overruled(of_recipes, card.model):
        log.info("The recipe's %s give way to those of %s.", ", ".join(overruled), source.name)
    is_stated = stated or {"mean", "std"} <= last_values(layers, "data").keys()
    if not (card.is_normalisation_known or is_stated):
        unknown = f"{source.name} doesn't say how its images were normalised"
        if not trains:
            raise UserError(
                f"{unknown}. Give the --data.mean and --data.std that it was trained with. The "
                "usual ones are 0.5,0.5,0.5 for both, as in Google's ViTs, and ImageNet's: "
                "--data.mean 0.485,0.456,0.406 --data.std 0.229,0.224,0.225"
            )
        log.info("%s. The run trains it for data.mean %s.", unknown, config.data.mean)
    if source.unknown_gelu and not trains:
        raise UserError(source.unknown_gelu)
    return config


def _overruled(of_recipes: dict[str, Any], model: ModelConfig) -> list[str]:
    asked = {field: of_recipes[field] for field in ("name", *ARCHITECTURE) if field in of_recipes}
    if "name" in asked:
        asked = (
            {"mlp": "gelu", "mlp_size": None, "resnet_stages": ()}
            | sizes_of(asked.pop("name"))
            | asked
        )
    return [f"model.{f}" for f in architecture_differences(model, model.model_copy(update=asked))]


def _task_of(card: ModelCard) -> str | None:
    """Before there was a data.task, each combination of names was a class."""
    task = card.training.settings.get("data.task") if card.training else None
    return task or ("single_label" if look_combined(card.class_names) else None)
