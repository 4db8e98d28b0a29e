"""Turn recipes and flags into a config, for runs that may resume or start from weights."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vitscale.config import Config
from vitscale.config.loading import (
    Layer,
    Preset,
    Shipped,
    last_values,
    merge_layers,
    names_the_demo,
    plugins_of,
    read_layers,
)
from vitscale.config.plugins import import_plugins
from vitscale.errors import UserError
from vitscale.runtime.launcher import in_a_batch_job
from vitscale.weights.card import ModelCard, Preprocessing
from vitscale.weights.checkpoint import Header, starting_checkpoint

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from vitscale.training.spec import RunSpec
    from vitscale.weights.sources import Source

# In a chain, the next run never takes the first of these data settings, and always the second.
_NEVER_PASSED_ON = ("decode_side", "target_mean", "target_std")
_ALWAYS_PASSED_ON = ("workers", "timeout", "retries", "disk_cache", "disk_cache_gb", "augment_on")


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
    """Return the config, and the weights that `init` names, if it names any."""
    layers = _layers(flags)
    start, source = _start(layers), None
    if start.init:
        from vitscale.training.initial_weights import open_initial_weights

        import_plugins(plugins_of(layers))  # A plug-in may be what reads the weights.
        output = start.output if may_resume else None
        source = open_initial_weights(start.init, start.init_ema, output, _hints(layers))

    def merge(layers: list[Layer]) -> Config:
        if source is None:
            return merge_layers(layers, demo)

        from vitscale.weights.inheriting import inherit

        return inherit(layers, source, with_head=False, demo=demo, trains=may_resume)

    return (_merge_for_resume(layers, merge) if may_resume else merge(layers)), source


def config_after(flags: dict[str, Any], earlier: "RunSpec") -> tuple[Config, ModelCard]:
    """Return the config of the run that follows `earlier` in a chain, and the card of its `init`.

    The run takes the earlier one's seed and DeepSpeed JSON, and its data unless it names its own.
    """
    from vitscale.weights.inheriting import inherit
    from vitscale.weights.sources import Source

    before, layers = earlier.config, _layers(flags | {"init": earlier.config.output})
    if _start(layers).init_ema and not before.optim.ema:
        raise UserError("init_ema needs an optim.ema in the run before it.")
    data_fields = dict(before.data).keys() - {*Preprocessing.model_fields, *_NEVER_PASSED_ON}
    fields = _ALWAYS_PASSED_ON if last_values(layers, "data").get("train") else data_fields
    taken = {f"data.{field}": getattr(before.data, field) for field in fields}
    taken |= {"ds_config": before.ds_config, "train.seed": before.train.seed}
    taken["plugins"] = before.plugins
    card = earlier.card
    source = Source(str(before.output), card, dict, objective=before.objective.model_dump())

    def merge(layers: list[Layer]) -> Config:
        layers = [(Preset("the run before it"), taken), *layers]
        return inherit(layers, source, with_head=False, demo=True, trains=True)

    return _merge_for_resume(layers, merge), card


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


def _layers(flags: dict[str, Any]) -> list[Layer]:
    settings = {name: value for name, value in flags.items() if name != "recipe"}
    return read_layers(flags.get("recipe", ()), settings)


def _hints(layers: list[Layer]) -> dict[str, Any]:
    """Return the model settings that help to read a bare weights file.

    Flags, and recipes that name the file, are trusted. Any other recipe may be meant for another
    model, so it gives only what the file can't show: the image size, and heads with their width.
    """
    *recipes, flags = layers
    trusted = last_values([*(layer for layer in recipes if layer[1].get("init")), flags], "model")
    unseen = ["image_size"] if "heads" in trusted else ["image_size", "heads", "width"]
    return {f: value for f, value in last_values(recipes, "model").items() if f in unseen} | trusted


def _start(layers: list[Layer]) -> Config:
    """Parse only the settings that locate the weights. The rest may be invalid without them."""
    given = last_values(layers, "")
    return Config.parse(
        {name: given[name] for name in ("init", "init_ema", "output") if name in given}
    )


def _merge_for_resume(layers: list[Layer], merge: Callable[[list[Layer]], Config]) -> Config:
    """Merge the layers so that the run's checkpoint wins over shipped recipes and defaults.

    What the user gives, or gave, is left alone, and so is everything after a switch to other
    shipped recipes. `check_changes` then compares those values with the checkpoint's.
    """
    config = merge(layers)
    checkpoint = starting_checkpoint(config.output, config.checkpoint.branch_from)
    if checkpoint is None:
        return config
    then, now = checkpoint.header.presets, config.origins.presets
    kept = {}
    if then.recipes in (None, now.recipes):
        kept = {name: old for name, old in then.values.items() if now.values.get(name, old) != old}
    if kept:
        listed = ", ".join(f"{name} {value}" for name, value in kept.items())
        log.info("A recipe or default has changed since this run began. The run keeps %s.", listed)
    if config.data.task is None and _has_combined_classes(checkpoint.header):
        kept["data.task"] = "single_label"
    *recipes, flags = layers
    return merge([*recipes, (Shipped("the run's checkpoint"), kept), flags]) if kept else config


def _has_combined_classes(header: Header) -> bool:
    """Return whether the run took each combination of names, such as ash|elm, for one class."""
    from vitscale.data.labels.lists import look_combined

    is_single_label = header.settings.get("data.task") in (None, "single_label")
    return is_single_label and look_combined(header.card.class_names)
