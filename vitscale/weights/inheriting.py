"""Builds a config that takes its architecture and preprocessing from pretrained weights."""

import logging
from collections.abc import Sequence
from typing import Any

from vitscale.config import Config, ModelConfig
from vitscale.config.loading import Layer, Preset, last_values, merge_layers, plugins_of
from vitscale.config.model import ARCHITECTURE, HEAD_OPTIONS, PATTERN, POOLING
from vitscale.config.names import sizes_of
from vitscale.config.plugins import find, import_plugins
from vitscale.config.run import WINDOW_SETTINGS
from vitscale.config.text import TEXT_ARCHITECTURE
from vitscale.data.labels.lists import look_combined
from vitscale.errors import UserError
from vitscale.weights.adapting import (
    TABULAR_POSITIONS,
    architecture_differences,
    check_architecture,
    check_text,
)
from vitscale.weights.card import NORMALISATIONS, ModelCard
from vitscale.weights.sources import Source

log = logging.getLogger(__name__)

_INPUT_FIELDS = ("image_size", "drop_remainder", "antialias_positions")
_HEAD_FIELDS = (*POOLING, "head", "num_classes", "pre_logits", "projection", "pixel_head")
# A model is used as its run has scored it.
_SCORED_WITH = ("data.white_level", "data.ignore_index", "data.mask_format", *WINDOW_SETTINGS)


def inherit(
    layers: Sequence[Layer], source: Source, with_head: bool, demo: bool, trains: bool = False
) -> Config:
    """Merge `layers` (the recipes, then the flags) with the settings that come with `source`.

    The source's input size, pooling, attention pattern and preprocessing are defaults, which any
    layer may change. Its architecture wins over a recipe's, so that one recipe serves any model. If
    `with_head`, its pooling and head win too. A flag that contradicts what wins is an error.

    An unknown normalisation or GELU is refused, unless the command `trains`: training makes the
    weights fit whichever is used.
    """
    *recipes, flags = layers
    card, origin = source.card, Preset(f"the weights of {source.name}")
    recipe_fields = last_values(recipes, "model")
    model = source.model_fields
    defaults = {f"model.{field}": model[field] for field in (*_INPUT_FIELDS, *POOLING, *PATTERN)}
    defaults |= {f"data.{field}": value for field, value in card.preprocessing}
    if trains and card.model.head and card.preprocessing.resize == "pad":
        del defaults["data.resize"]  # A detector pads, and one that starts from it will again.
    named_normalisation = NORMALISATIONS.get(
        str(last_values(layers, "finetune").get("normalisation"))
    )
    if named_normalisation and not card.is_normalisation_known:
        defaults |= {f"data.{field}": value for field, value in named_normalisation.items()}
    head_fields: tuple[str, ...] = (*_HEAD_FIELDS, *card.model.plugin_settings) if with_head else ()
    # Other masks may have other values for the same classes.
    defaults |= {f"model.{field}": model[field] for field in head_fields if field in HEAD_OPTIONS}
    head_fields = tuple(field for field in head_fields if field not in HEAD_OPTIONS)
    if source.is_pool_guessed and "model.pool" in flags[1]:
        head_fields = tuple(field for field in head_fields if field not in ("pool", "class_token"))
    fixed = {f"model.{field}": model[field] for field in ("name", *ARCHITECTURE, *head_fields)}
    if with_head and card.model.head:  # The head says which objective scores it.
        import_plugins(plugins_of(layers))
        fixed["objective.name"] = name = find("model.head", card.model.head).objective
        if source.objective.get("name") == name:
            defaults |= {f"objective.{field}": v for field, v in source.objective.items()}
    elif with_head and card.text:
        fixed["objective.name"] = "contrastive"
    elif with_head and card.model.pixel_head:
        fixed["objective.name"] = "next_pixel"
    elif with_head:  # The model is used as a classifier, whichever objective trained it.
        fixed["objective.name"] = Config().objective.name
    if with_head:
        fixed["model.lora_rank"] = None  # A source gives its terms merged in.
        defaults |= {"model.head_activation": model["head_activation"]}
        if card.training:
            settings = card.training.settings
            defaults |= {name: settings[name] for name in _SCORED_WITH if name in settings}
        activation = last_values(layers, "model").get("head_activation") or card.model.activation
        if activation == "sigmoid" and fixed["objective.name"] == Config().objective.name:
            defaults["objective.loss"] = "sigmoid"
        if source.objective.get("name") == Config().objective.name and "loss" in source.objective:
            defaults |= {"objective.loss": source.objective["loss"]}
            defaults |= {"data.task": _task_of(card)}
    elif (name := last_values(layers, "objective").get("name")) == source.objective.get("name", ""):
        import_plugins(plugins_of(layers))
        inherited = source.objective.keys() & find("objective.name", name).Settings.inherited
        defaults |= {f"objective.{field}": source.objective[field] for field in inherited}
    keeps_text = False
    if with_head or _asks_for_text(layers):
        keeps_text = bool(card.text) and last_values(layers, "finetune").get("head") != "new"
        (fixed if keeps_text else defaults)["model.projection"] = model["projection"]
    if card.text and keeps_text:
        fixed |= {f"text.{field}": getattr(card.text, field) for field in TEXT_ARCHITECTURE}
        fixed |= {f"model.{field}": model[field] for field in POOLING if not with_head}
    elif with_head:
        fixed["text.depth"] = 0
    if (
        not with_head
        and model["positions"] in TABULAR_POSITIONS
        and recipe_fields.get("positions") == "learned"
    ):
        del fixed["model.positions"]

    config = merge_layers([(origin, defaults), *recipes, (origin, fixed), flags], demo)
    check_architecture(source, config.model)
    if keeps_text:
        check_text(source, config.model, config.text)
    merged, stored = (each.model_dump(mode="json") for each in (config.model, card.model))
    for field in head_fields:
        if merged[field] != stored[field]:
            raise UserError(f"model.{field} comes with the head of {source.name}. Leave it unset.")
    if overruled := _overruled_settings(recipe_fields, card.model):
        log.info("The recipe's %s give way to those of %s.", ", ".join(overruled), source.name)
    is_stated = named_normalisation or {"mean", "std"} <= last_values(layers, "data").keys()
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


def _asks_for_text(layers: Sequence[Layer]) -> bool:
    is_contrastive = last_values(layers, "objective").get("name") == "contrastive"
    return is_contrastive or "depth" in last_values(layers, "text")


def _overruled_settings(recipe_fields: dict[str, Any], model: ModelConfig) -> list[str]:
    """Return the architecture settings that the recipes ask for and the weights overrule."""
    asked = {
        field: recipe_fields[field] for field in ("name", *ARCHITECTURE) if field in recipe_fields
    }
    if "name" in asked:
        defaults = {"mlp": "gelu", "mlp_size": None, "resnet_stages": ()}
        sizes = sizes_of(asked.pop("name"))
        asked = defaults | sizes | asked
    return [f"model.{f}" for f in architecture_differences(model, model.model_copy(update=asked))]


def _task_of(card: ModelCard) -> str | None:
    """Return the model's data.task. A card with none has each combination of labels as a class."""
    task = card.training.settings.get("data.task") if card.training else None
    return task or ("single_label" if look_combined(card.class_names) else None)
