"""Build a Config from layers of settings: the defaults, then each recipe, then the flags."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from vitscale.config.names import SET_BY_NAME, fields_of_timm_name, sizes_of
from vitscale.config.plugins import complete, declared_settings, import_plugins
from vitscale.config.run import Config
from vitscale.config.section import Origins, Presets
from vitscale.config.timm_flags import timm_advice
from vitscale.errors import UserError, did_you_mean
from vitscale.store import upgrade
from vitscale.store.json_files import MAX_NESTING
from vitscale.store.upgrade import to_sections

RECIPES = Path(__file__).parent / "recipes"
DS_CONFIGS = Path(__file__).parent / "ds_configs"
_LONGEST_CHAIN = 16
MAX_SETTINGS_BYTES = 4 * 2**20
_LONGEST_NUMBER = 100
_SECTIONS = {name.partition(".")[0] for name, _ in Config.settings() if "." in name}

Layer = tuple[str, Mapping[str, Any]]  # where it was written, and values by dotted name


class Preset(str):
    """The origin of a layer that the user didn't write, such as the settings of some weights."""


class Shipped(Preset):
    """The origin of a layer that vitscale supplies, and that a later release may change."""

    recipe: str | None = None  # The recipe's name, unless another shipped recipe extends it.


class Recipe(NamedTuple):
    about: dict[str, Any]
    layers: list[Layer]  # The layers of the recipes that it extends come first.


def read_recipe(name_or_path: str, extended_by: int = 0) -> Recipe:
    """Read a recipe, and those that it extends. `extended_by` counts the recipes above it."""
    path = _find_file(name_or_path, RECIPES, ".yaml", "recipe")
    try:
        if path.stat().st_size > MAX_SETTINGS_BYTES:
            raise ValueError(f"it is over the limit of {MAX_SETTINGS_BYTES >> 20} MiB")
        with path.open("rb") as file:  # Given the text, errors would quote it, passwords and all.
            content = yaml.load(file, _RecipeLoader) or {}
        if not isinstance(content, dict):
            raise ValueError("it must hold sections such as model: and train:")
        about, base = dict(content.pop("about", None) or {}), content.pop("extends", None)
        values = upgrade.recipe(without_repeats(list(dotted(content))))
        if "plugins" in values:
            listed = Config.parse({"plugins": values["plugins"]}).plugins
            values["plugins"] = [_beside(path, entry) for entry in listed]
        if extended_by > _LONGEST_CHAIN:
            raise ValueError("it extends itself, through others or directly")
    except (OSError, ValueError, TypeError, LookupError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"Can't read the recipe {name_or_path}: {error}") from error

    below = Recipe({}, [])
    if base is not None:
        below = read_recipe(_beside(path, str(base)), extended_by + 1)
    origin, layers = f"the recipe {name_or_path}", below.layers
    if path.resolve().is_relative_to(RECIPES.resolve()):
        origin = Shipped(origin)
        origin.recipe = str(path.resolve().relative_to(RECIPES.resolve()).with_suffix(""))
        layers = [(Shipped(base_origin), base_values) for base_origin, base_values in layers]
    return Recipe(below.about | about, [*layers, (origin, values)])


def _beside(recipe: Path, name: str) -> str:
    return str(recipe.parent / name) if (recipe.parent / name).is_file() else name


def shipped_recipes() -> list[str]:
    return list(_shipped(RECIPES, ".yaml"))


def find_ds_config(name_or_path: str) -> Path:
    return _find_file(name_or_path, DS_CONFIGS, ".json", "DeepSpeed config")


def without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Return the pairs as a dict, and refuse a repeated key, which parsers would let pass."""
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"{key} is given twice")
    return dict(pairs)


def dotted(content: dict[Any, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the settings of nested sections, each with its dotted name."""
    for key, value in content.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{field}", inner) for field, inner in value.items())
        elif value is not None or key not in _SECTIONS:  # A section may be empty.
            yield str(key), value


def _shipped(folder: Path, suffix: str) -> dict[str, Path]:
    paths = {
        str(path.relative_to(folder).with_suffix("")): path for path in folder.rglob(f"*{suffix}")
    }
    return dict(sorted(paths.items()))


def _find_file(name_or_path: str, shipped: Path, suffix: str, kind: str) -> Path:
    """Return the user's file, or else the shipped one of that name."""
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
    """A YAML loader that limits depth and size, and refuses repeated keys.

    Each node is measured as if its aliases were written out, since a few can fill any memory.
    """

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._level = 0
        self._sizes: dict[yaml.Node, tuple[int, int]] = {}  # characters and levels

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, self._level = self.check_event(yaml.AliasEvent), self._level + 1
        node = super().compose_node(parent, index) if self._level <= MAX_NESTING + 1 else None
        self._level -= 1
        if node and not is_alias:
            self._sizes[node] = self._measure(node)
        if node not in self._sizes or self._level + self._sizes[node][1] > MAX_NESTING:
            raise ValueError(f"it is nested deeper than the limit of {MAX_NESTING} levels")
        if self._sizes[node][0] > MAX_SETTINGS_BYTES:
            raise ValueError(f"its aliases expand past the limit of {MAX_SETTINGS_BYTES >> 20} MiB")
        return node

    def _measure(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            if node.tag.endswith((":int", ":float")) and len(node.value) > _LONGEST_NUMBER:
                raise ValueError(f"a number is over the limit of {_LONGEST_NUMBER} characters")
            return 1 + len(node.value), 0
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        sizes = [self._sizes[child] for child in children]
        return 1 + sum(size for size, _ in sizes), 1 + max((n for _, n in sizes), default=0)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        without_repeats([(key.value, value) for key, value in node.value])
        return super().construct_mapping(node, deep)


def load_config(
    recipes: Sequence[str] = (), flags: Mapping[str, Any] | None = None, demo: bool = True
) -> Config:
    """Return the Config of recipes and flags. Later recipes win, and flags win over all."""
    return merge_layers(read_layers(recipes, flags or {}), demo)


def read_layers(recipes: Sequence[str], flags: Mapping[str, Any]) -> list[Layer]:
    """Return the recipes' layers in order, and then one for the flags."""
    layers = [layer for recipe in recipes for layer in read_recipe(recipe).layers]
    layers.append(("the command line", flags))
    return [(origin, _with_timm_name_expanded(values)) for origin, values in layers]


def _with_timm_name_expanded(values: Mapping[str, Any]) -> Mapping[str, Any]:
    implied = fields_of_timm_name(values.get("model.name"))
    explicit = {name: v for name, v in values.items() if name != "model.name" or not implied}
    return {f"model.{field}": value for field, value in implied.items()} | explicit


def plugins_of(layers: Sequence[Layer]) -> list[str]:
    """Return the plug-ins of all layers, since a recipe needs its own whatever else is given."""
    listed = (Config.parse({"plugins": values.get("plugins")}).plugins for _, values in layers)
    entries = (
        str(Path(entry).expanduser().resolve()) if entry.endswith(".py") else entry
        for entry in chain(*listed)
    )
    return list(dict.fromkeys(entries))


def last_values(layers: Sequence[Layer], section: str) -> dict[str, Any]:
    """Return one section's winning values, unvalidated, by their short names."""
    pairs = (
        (name.rpartition("."), value) for _, values in layers for name, value in values.items()
    )
    return {field: value for (prefix, _, field), value in pairs if prefix == section}


def names_the_demo(layers: Sequence[Layer]) -> bool:
    """Return whether the demo data is asked for, by its recipe or by a demo run's config.yaml."""
    ((_, demo),) = read_recipe("demo").layers
    return any(values == demo or values.get("data.train") == [] for _, values in layers)


def merge_layers(layers: Sequence[Layer], demo: bool) -> Config:
    """Merge and validate the layers. With `demo` and no data.train, the demo recipe is added."""
    if demo and not (data := last_values(layers, "data")).get("train"):
        if data.get("val"):
            raise UserError("data.val is set but data.train is not. Give the training shards too.")
        layers = [*read_recipe("demo").layers, *layers]

    merged: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for origin, values in layers:
        if "model.name" in values:  # An earlier layer's sizes must not outlast a later name.
            for field in SET_BY_NAME:
                merged.pop(f"model.{field}", None)
        merged |= values
        origins |= dict.fromkeys(values, origin)

    if merged.get("model.head") and isinstance(origins.get("model.image_size"), Shipped):
        merged["model.image_size"] = _in_whole_patches(merged)
    merged["plugins"] = plugins_of(layers)
    import_plugins(merged["plugins"])
    known = [*dict(Config.settings()), *declared_settings()]
    for name in merged:
        if name not in known:
            hint = timm_advice(name) or did_you_mean(name, known)
            raise UserError(f"Unknown setting {name} in {origins[name]}.{hint}")
    authors = Origins(
        layer={name: number for number, (_, values) in enumerate(layers) for name in values},
        by_user=frozenset(n for n, origin in origins.items() if not isinstance(origin, Preset)),
    )
    config = complete(Config.parse(to_sections(merged), origins).with_origins(authors), origins)
    return config.with_origins(replace(authors, presets=_presets(config, layers, origins)))


def _in_whole_patches(settings: Mapping[str, Any]) -> Any:
    """Round a shipped recipe's crop up to whole patches, so that it serves any backbone."""
    side, name = settings["model.image_size"], settings.get("model.name", Config().model.name)
    patch = str(settings.get("model.patch_size") or sizes_of(name).get("patch_size"))
    is_known = isinstance(side, int) and patch.isdecimal() and int(patch)
    return side + -side % int(patch) if is_known else side


def _presets(config: Config, layers: Sequence[Layer], origins: Mapping[str, str]) -> Presets:
    """Return what shipped recipes and defaults have decided in `config`."""
    given = {name for name, origin in origins.items() if not isinstance(origin, Shipped)}
    if "model.name" in given:
        given |= {f"model.{field}" for field in SET_BY_NAME}
    given.add("model.name")  # The sizes stand for the name.
    recipes = (origin.recipe for origin, _ in layers if isinstance(origin, Shipped))
    return Presets(
        recipes=list(dict.fromkeys(filter(None, recipes))),
        values={name: v for name, v in dotted_settings(config).items() if name not in given},
    )


def read_saved_config(path: Path) -> Config:
    """Read a run's config.yaml for inspection, without importing its plug-ins."""
    ((origin, values),) = read_recipe(str(path)).layers
    return Config.parse(to_sections(values), dict.fromkeys(values, origin))


def to_yaml(config: Config) -> str:
    """Return the config as a recipe, without what concerns only one start of one run."""
    once: Any = {
        "output": True,
        "train": {"stop_at"},
        "log": {"profile"},
        "checkpoint": {"allow_changes", "branch_from"},
    }
    content = config.model_dump(mode="json", exclude=once)
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def dotted_settings(config: Config) -> dict[str, Any]:
    """Return the settings as checkpoints store them: by dotted name, and without `plugins`."""
    return dict(dotted(config.model_dump(mode="json", exclude={"plugins"})))
