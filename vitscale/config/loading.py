"""Recipes and flags, laid one over another into a Config."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from vitscale.config.names import SET_BY_NAME
from vitscale.config.recipe_files import Layer, dotted, read_recipe, to_sections
from vitscale.config.run import Config
from vitscale.errors import UserError, did_you_mean


def load_config(
    recipes: Sequence[str] = (), flags: Mapping[str, Any] | None = None, demo: bool = True
) -> Config:
    """A later recipe wins over an earlier one, and `flags`, by dotted name, over all."""
    return merge_layers(read_layers(recipes, flags or {}), demo)


def read_layers(
    recipes: Sequence[str], flags: Mapping[str, Any], formerly: bool = False
) -> list[Layer]:
    of_recipes = [layer for recipe in recipes for layer in read_recipe(recipe, 0, formerly).layers]
    return [*of_recipes, ("the command line", flags)]


def last_values(layers: Sequence[Layer], section: str) -> dict[str, Any]:
    """One section's values as they are written, by their short names."""
    pairs = (
        (name.rpartition("."), value) for _, values in layers for name, value in values.items()
    )
    return {field: value for (its_section, _, field), value in pairs if its_section == section}


def merge_layers(layers: Sequence[Layer], demo: bool) -> Config:
    """With no training data anywhere, the demo recipe lies underneath, if `demo` allows it."""
    if demo and not (data := last_values(layers, "data")).get("train"):
        if data.get("val"):
            raise UserError("data.val is set but data.train is not. Give the training shards too.")
        layers = [*read_recipe("demo").layers, *layers]

    merged: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, values in layers:
        if "model.name" in values:  # or an earlier layer's sizes would outlast a later name
            for field in SET_BY_NAME:
                merged.pop(f"model.{field}", None)
        merged |= values
        origins |= dict.fromkeys(values, origin)

    known = dict(Config.settings())
    for name in merged:
        if name not in known:
            raise UserError(
                f"Unknown setting {name} in {origins[name]}.{did_you_mean(name, known)}"
            )
    return Config.parse(to_sections(merged), origins)


def to_yaml(config: Config) -> str:
    """The config as a recipe, without what concerns only one start of one run."""
    once: Any = {
        "output": True,
        "train": {"stop_at"},
        "log": {"profile"},
        "checkpoint": {"allow_changes", "branch_from"},
    }
    content = config.model_dump(mode="json", exclude=once)
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def dotted_settings(config: Config) -> dict[str, Any]:
    return dict(dotted(config.model_dump(mode="json")))
