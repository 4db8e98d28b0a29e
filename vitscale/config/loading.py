"""Recipes and flags, laid one over another into a Config."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from vitscale.config.model import SET_BY_NAME
from vitscale.config.run import Config
from vitscale.errors import UserError, did_you_mean

RECIPES = Path(__file__).parent / "recipes"
DS_CONFIGS = Path(__file__).parent / "ds_configs"

Layer = tuple[str, Mapping[str, Any]]  # where it was written, and values by dotted name


def load_config(
    recipes: Sequence[str] = (), flags: Mapping[str, Any] | None = None, demo: bool = True
) -> Config:
    """A later recipe wins over an earlier one, and `flags`, by dotted name, over all.

    With no training data anywhere, the demo recipe lies underneath, if `demo` allows it.
    """
    layers = [*map(_read_recipe, recipes), ("the command line", flags or {})]
    if demo and not any(values.get("data.train") for _, values in layers):
        layers.insert(0, _read_recipe("demo"))

    merged: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, values in layers:
        if "model.name" in values:  # or an earlier layer's sizes would outlast a later name
            for field in SET_BY_NAME:
                merged.pop(f"model.{field}", None)
        merged |= values
        origins |= dict.fromkeys(values, origin)

    known = dict(Config.settings())
    nested: dict[str, Any] = {}
    for name, value in merged.items():
        if name not in known:
            raise UserError(
                f"Unknown setting {name} in {origins[name]}.{did_you_mean(name, known)}"
            )
        section, _, field = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[field] = value
    return Config.parse(nested, origins)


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
    return dict(_dotted(config.model_dump(mode="json")))


def find_ds_config(name_or_path: str) -> Path:
    return _find_file(name_or_path, DS_CONFIGS, ".json", "DeepSpeed config")


def _find_file(name_or_path: str, shipped: Path, suffix: str, kind: str) -> Path:
    """The user's file, or else the shipped one of that name."""
    names = {
        str(path.relative_to(shipped).with_suffix("")): path for path in shipped.rglob(f"*{suffix}")
    }
    if Path(name_or_path).is_file():
        return Path(name_or_path)
    if name_or_path not in names:
        raise UserError(
            f"No {kind} {name_or_path}: it is neither a file nor one of {', '.join(sorted(names))}."
        )
    return names[name_or_path]


def without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """YAML and JSON parsers let the last of two equal keys win without a word."""
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"{key} is given twice")
    return dict(pairs)


class _RecipeLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        without_repeats([(key.value, value) for key, value in node.value])
        return super().construct_mapping(node, deep)


def _read_recipe(name_or_path: str) -> Layer:
    path = _find_file(name_or_path, RECIPES, ".yaml", "recipe")
    try:
        content = yaml.load(path.read_bytes(), _RecipeLoader) or {}
        if not isinstance(content, dict):
            raise ValueError("it must hold sections such as model: and train:")
        return f"the recipe {name_or_path}", without_repeats(list(_dotted(content)))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Can't read the recipe {name_or_path}: {error}") from error


def _dotted(content: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{field}", inner) for field, inner in value.items())
        elif value is not None or key not in Config.model_fields:  # a section may be empty
            yield str(key), value
