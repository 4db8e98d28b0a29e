"""From flags to a config, for the commands that may start from weights."""

from typing import TYPE_CHECKING, Any

from vitscale.cli.parser import Parser
from vitscale.config import Config, DataConfig, ModelConfig
from vitscale.config.loading import Layer, last_values, merge_layers, read_layers
from vitscale.errors import UserError
from vitscale.training.corrections import as_begun

if TYPE_CHECKING:
    from vitscale.training.plan import Plan
    from vitscale.weights.card import ModelCard
    from vitscale.weights.source import Source

_MODEL_FLAGS = ("image_size", "heads", "gelu", "norm_eps")
_DATA_FLAGS = ("mean", "std", "interpolation", "center_crop", "resize")
_OF_ANY_DATA = ("workers", "timeout", "retries", "disk_cache", "disk_cache_gb", "augment_on")


def run_config(flags: dict[str, Any], demo: bool = True, needs_init: bool = False) -> Config:
    """The Config for the flags of `add_run_settings`."""
    if needs_init and not _start(_layers(flags)).init:
        raise UserError("Give the weights to start from, as --init SOURCE.")
    return run_config_and_source(flags, demo)[0]


def run_config_and_source(
    flags: dict[str, Any], demo: bool = True, may_resume: bool = True
) -> tuple[Config, "Source | None"]:
    layers = _layers_as_begun(flags) if may_resume else _layers(flags)
    start = _start(layers)
    if not start.init:
        return merge_layers(layers, demo), None

    from vitscale.training.origin import open_origin
    from vitscale.weights.inheriting import inherit

    output = start.output if may_resume else None
    source = open_origin(start.init, start.init_ema, output, _hints(layers))
    return inherit(layers, source, with_head=False, demo=demo), source


def config_after(flags: dict[str, Any], earlier: "Plan") -> tuple[Config, "ModelCard"]:
    """For a run that starts from the weights which `earlier` has yet to train, and their card.

    It takes that run's seed and DeepSpeed JSON, and its data unless it names its own.
    """
    from vitscale.weights.card import describe_model
    from vitscale.weights.inheriting import inherit
    from vitscale.weights.source import Source

    before, layers = earlier.config, _layers_as_begun(flags | {"init": earlier.config.output})
    if _start(layers).init_ema and not before.optim.ema:
        raise UserError("init_ema needs an optim.ema in the run before it.")
    of_its_data = DataConfig.model_fields.keys() - {*_DATA_FLAGS, "decode_side"}
    fields = _OF_ANY_DATA if last_values(layers, "data").get("train") else of_its_data
    taken = {f"data.{field}": getattr(before.data, field) for field in fields}
    taken |= {"ds_config": before.ds_config, "train.seed": before.train.seed}
    card = describe_model(before, earlier.class_names)
    source = Source(str(before.output), card, dict, objective=before.objective.model_dump())
    return inherit([("the run before it", taken), *layers], source, False, demo=True), card


def output_of(flags: dict[str, Any]) -> str | None:
    return _start(_layers(flags)).output


def add_source_flags(parser: Parser) -> None:
    parser.add_argument("init", metavar="SOURCE", help=Config.model_fields["init"].description)
    parser.add_argument("--ema", dest="init_ema", action="store_true", help="Its averaged weights.")
    parser.add_settings(ModelConfig, "model.", only=_MODEL_FLAGS)
    parser.add_settings(DataConfig, "data.", only=_DATA_FLAGS)


def source_config(flags: dict[str, Any]) -> tuple[Config, "Source"]:
    """For using a source as it is, with its head."""
    layers = _layers(flags)
    start = _start(layers)
    if not start.init:
        raise UserError("Give the model, as --init SOURCE.")

    from vitscale.weights.inheriting import inherit
    from vitscale.weights.sources import open_source

    source = open_source(start.init, start.init_ema, _hints(layers))
    return inherit(layers, source, with_head=True, demo=False), source


def _layers(flags: dict[str, Any], formerly: bool = False) -> list[Layer]:
    settings = {name: value for name, value in flags.items() if name != "recipe"}
    return read_layers(flags.get("recipe", ()), settings, formerly)


def _layers_as_begun(flags: dict[str, Any]) -> list[Layer]:
    *recipes, own = layers = _layers(flags)
    kept = as_begun(layers, _layers(flags, formerly=True))
    return [*recipes, ("the run's checkpoint", kept), own]


def _hints(layers: list[Layer]) -> dict[str, Any]:
    """For a bare weights file. A recipe may be for another model, unless it names the file."""
    return last_values(
        [*(layer for layer in layers[:-1] if layer[1].get("init")), layers[-1]], "model"
    )


def _start(layers: list[Layer]) -> Config:
    """Only what finds the weights. The rest may not be valid without them."""
    given = last_values(layers, "")
    return Config.parse(
        {name: given[name] for name in ("init", "init_ema", "output") if name in given}
    )
