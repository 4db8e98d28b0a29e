"""From recipes and flags to a config, for runs that may resume or start from weights."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from vitscale.config import Config
from vitscale.config.loading import (
    Layer,
    Preset,
    last_values,
    merge_layers,
    names_the_demo,
    plugins_of,
    read_layers,
)
from vitscale.config.plugins import declared_settings, find, import_plugins
from vitscale.errors import UserError
from vitscale.runtime.launcher import in_a_batch_job
from vitscale.weights.card import ModelCard, Preprocessing
from vitscale.weights.checkpoint import Checkpoint, starting_checkpoint

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from vitscale.training.spec import RunSpec
    from vitscale.weights.sources import Source

_OF_ONE_RUN = ("decode_side", "target_mean", "target_std")
_OF_ANY_DATA = ("workers", "timeout", "retries", "disk_cache", "disk_cache_gb", "augment_on")


def run_config(
    flags: dict[str, Any], demo: bool = True, needs_init: bool = False, is_queued: bool = False
) -> Config:
    """Return the Config for the flags of `add_run_settings`."""
    if needs_init and not _start(_layers(flags)).init:
        raise UserError("Give the weights to start from, as --init SOURCE.")
    config, source = run_config_and_source(flags, demo)
    if demo:
        refuse_unmeant_demo(flags, config, source, is_queued)
    return config


def refuse_unmeant_demo(
    flags: dict[str, Any], config: Config, source: "Source | None", is_queued: bool = False
) -> None:
    """Stop a job, or real weights, from falling back to the demo for want of a data.train."""
    if config.data.train or names_the_demo(_layers(flags)):
        return
    training = source.card.training if source else None
    has_real_weights = source and (not training or training.settings.get("data.train"))
    if is_queued or has_real_weights or (flags.get("recipe") and in_a_batch_job()):
        raise UserError(
            "There is no data.train, so this would run on the demo's drawn shapes. Give "
            "--data.train or, if those are meant, --recipe demo before any other recipe."
        )


def run_config_and_source(
    flags: dict[str, Any], demo: bool = True, may_resume: bool = True
) -> tuple[Config, "Source | None"]:
    layers = _layers_as_begun(flags) if may_resume else _layers(flags)
    start = _start(layers)
    if not start.init:
        return merge_layers(layers, demo), None

    from vitscale.training.initial_weights import open_initial_weights
    from vitscale.weights.inheriting import inherit

    import_plugins(plugins_of(layers))  # one may read the weights
    output = start.output if may_resume else None
    source = open_initial_weights(start.init, start.init_ema, output, _hints(layers))
    return inherit(layers, source, with_head=False, demo=demo, trains=may_resume), source


def config_after(flags: dict[str, Any], earlier: "RunSpec") -> tuple[Config, ModelCard]:
    """For a run that starts from the weights which `earlier` has yet to train, and their card.

    It takes that run's seed and DeepSpeed JSON, and its data unless it names its own.
    """
    from vitscale.weights.inheriting import inherit
    from vitscale.weights.sources import Source

    before, layers = earlier.config, _layers_as_begun(flags | {"init": earlier.config.output})
    if _start(layers).init_ema and not before.optim.ema:
        raise UserError("init_ema needs an optim.ema in the run before it.")
    of_its_data = dict(before.data).keys() - {*Preprocessing.model_fields, *_OF_ONE_RUN}
    fields = _OF_ANY_DATA if last_values(layers, "data").get("train") else of_its_data
    taken = {f"data.{field}": getattr(before.data, field) for field in fields}
    taken |= {"ds_config": before.ds_config, "train.seed": before.train.seed}
    taken["plugins"] = before.plugins
    card = earlier.card
    source = Source(str(before.output), card, dict, objective=before.objective.model_dump())
    return inherit(
        [(Preset("the run before it"), taken), *layers], source, False, True, trains=True
    ), card


def output_of(flags: dict[str, Any]) -> str | None:
    return _start(_layers(flags)).output


def source_config(flags: dict[str, Any], source: "Source | None" = None) -> tuple[Config, "Source"]:
    """Return the config for using a source as it is. Unless it is given, `init` names it."""
    layers = _layers(flags)
    start = _start(layers)
    if not (source or start.init):
        raise UserError("Give the model, as --init SOURCE.")

    from vitscale.weights.inheriting import inherit
    from vitscale.weights.sources import open_source

    import_plugins(plugins_of(layers))
    source = source or open_source(str(start.init), start.init_ema, _hints(layers))
    return inherit(layers, source, with_head=True, demo=False), source


def _layers(flags: dict[str, Any], formerly: bool = False) -> list[Layer]:
    settings = {name: value for name, value in flags.items() if name != "recipe"}
    return read_layers(flags.get("recipe", ()), settings, formerly)


def _layers_as_begun(flags: dict[str, Any]) -> list[Layer]:
    *recipes, own = layers = _layers(flags)
    kept = as_begun(layers, _layers(flags, formerly=True)) | _task_as_begun(layers)
    return [*recipes, (Preset("the run's checkpoint"), kept), own]


def _hints(layers: list[Layer]) -> dict[str, Any]:
    """For a bare weights file. A recipe may be for another model, unless it names the file.

    Of any other, the size is taken, in case it is the file's, and the heads with their width.
    """
    *recipes, flags = layers
    sure = last_values([*(layer for layer in recipes if layer[1].get("init")), flags], "model")
    unseen = ("image_size", *(() if "heads" in sure else ("heads", "width")))
    return {f: value for f, value in last_values(recipes, "model").items() if f in unseen} | sure


def _start(layers: list[Layer]) -> Config:
    """Only what finds the weights. The rest may not be valid without them."""
    given = last_values(layers, "")
    return Config.parse(
        {name: given[name] for name in ("init", "init_ema", "output") if name in given}
    )


# A run that began before its recipe was corrected goes on with the values that it began with.


def as_begun(layers: Sequence[Layer], former: Sequence[Layer]) -> dict[str, Any]:
    """The settings to which the `former` recipes gave the checkpoint's value, and today's don't."""
    names = sorted({name for _, values in (*layers, *former) for name in values if "." in name})
    corrected = [name for name in names if _written(layers, name) != _written(former, name)]
    checkpoint = _checkpoint(layers) if corrected else None
    if checkpoint is None:
        return {}
    then = checkpoint.header.all_settings
    kept = {
        name: then[name]
        for name in corrected
        if name in then and _value(former, name) == then[name] != _value(layers, name)
    }
    if kept and (then["optim.ema"] or list(kept) != ["optim.ema_warmup"]):
        listed = ", ".join(f"{name} {value}" for name, value in kept.items())
        log.info("A recipe or default has changed since this run began. The run keeps %s.", listed)
    return kept


def _task_as_begun(layers: Sequence[Layer]) -> dict[str, Any]:
    """Before there was a data.task, each combination of names was a class."""
    if not (checkpoint := _checkpoint(layers)) or last_values(layers, "data").get("task"):
        return {}

    from vitscale.data.labels.lists import look_combined

    header = checkpoint.header
    had_one_class = header.settings.get("data.task") in (None, "single_label")
    is_kept = had_one_class and look_combined(header.card.class_names)
    return {"data.task": "single_label"} if is_kept else {}


def _written(layers: Sequence[Layer], name: str) -> list[Any]:
    return [values[name] for _, values in layers if name in values][-1:]


def _value(layers: Sequence[Layer], name: str) -> Any:
    """As a checkpoint would store it."""
    section, _, field = name.partition(".")
    given = dict(zip([field], _written(layers, name), strict=False))
    schema = getattr(Config(), section)
    if declared := declared_settings().get(name):
        schema = find(declared.seam, declared.owners[0]).Settings
    return schema.parse(given, section=section).model_dump(mode="json")[field]


def _checkpoint(layers: Sequence[Layer]) -> Checkpoint | None:
    """The one that the run would start from."""
    output = last_values(layers, "").get("output")
    origin = last_values(layers, "checkpoint").get("branch_from")
    return starting_checkpoint(output and str(output), origin and str(origin))
