"""Reading recipes: the user's files, and the shipped ones by name."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from vitscale.config.run import Config
from vitscale.errors import UserError, did_you_mean

RECIPES = Path(__file__).parent / "recipes"
DS_CONFIGS = Path(__file__).parent / "ds_configs"
_LONGEST_CHAIN = 16
_UNSET = "unset"
_SECTIONS = {name.partition(".")[0] for name, _ in Config.settings() if "." in name}

Layer = tuple[str, Mapping[str, Any]]  # where it was written, and values by dotted name


class Recipe(NamedTuple):
    about: dict[str, Any]
    layers: list[Layer]  # those that it extends, and then its own


def read_recipe(name_or_path: str, extended_by: int = 0, formerly: bool = False) -> Recipe:
    """With `formerly`, as it was before the corrections that it lists under that key."""
    path = _find_file(name_or_path, RECIPES, ".yaml", "recipe")
    try:
        with path.open("rb") as file:  # given the text, errors would quote it, passwords and all
            content = yaml.load(file, _RecipeLoader) or {}
        if not isinstance(content, dict):
            raise ValueError("it must hold sections such as model: and train:")
        about, base = dict(content.pop("about", None) or {}), content.pop("extends", None)
        former = dict(dotted(dict(content.pop("formerly", None) or {})))
        values = without_repeats(list(dotted(content)))
        if formerly:
            values = {name: v for name, v in (values | former).items() if v != _UNSET}
        own = f"the recipe {name_or_path}", values
        if extended_by > _LONGEST_CHAIN:
            raise ValueError("it extends itself, through others or directly")
    except (OSError, ValueError, TypeError, yaml.YAMLError) as error:
        raise UserError(f"Can't read the recipe {name_or_path}: {error}") from error
    if base is None:
        return Recipe(about, [own])
    beside = path.parent / str(base)
    below = read_recipe(str(beside if beside.is_file() else base), extended_by + 1, formerly)
    return Recipe(below.about | about, [*below.layers, own])


def shipped_recipes() -> list[str]:
    return list(_shipped(RECIPES, ".yaml"))


def find_ds_config(name_or_path: str) -> Path:
    return _find_file(name_or_path, DS_CONFIGS, ".json", "DeepSpeed config")


def without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """YAML and JSON parsers let the last of two equal keys win without a word."""
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"{key} is given twice")
    return dict(pairs)


def dotted(content: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{field}", inner) for field, inner in value.items())
        elif value is not None or key not in _SECTIONS:  # a section may be empty
            yield str(key), value


def to_sections(settings: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in settings.items():
        section, _, field = name.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[field] = value
    return nested


def _shipped(folder: Path, suffix: str) -> dict[str, Path]:
    paths = {
        str(path.relative_to(folder).with_suffix("")): path for path in folder.rglob(f"*{suffix}")
    }
    return dict(sorted(paths.items()))


def _find_file(name_or_path: str, shipped: Path, suffix: str, kind: str) -> Path:
    """The user's file, or else the shipped one of that name."""
    if Path(name_or_path).is_file():
        return Path(name_or_path)
    names = _shipped(shipped, suffix)
    if name_or_path not in names:
        raise UserError(
            f"No {kind} {name_or_path}: it is neither a file nor one of {', '.join(names)}."
            f"{did_you_mean(name_or_path, names)}"
        )
    return names[name_or_path]


class _RecipeLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        without_repeats([(key.value, value) for key, value in node.value])
        return super().construct_mapping(node, deep)
