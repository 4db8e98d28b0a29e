"""A run that began before its recipe was corrected goes on with the values that it began with."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitscale.config import Config
from vitscale.config.loading import Layer, last_values
from vitscale.training.folder import RunFolder
from vitscale.weights.checkpoint import Checkpoint, DamagedCheckpoint, list_checkpoints

log = logging.getLogger(__name__)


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
        if _value(former, name) == then[name] != _value(layers, name)
    }
    if kept:
        listed = ", ".join(f"{name} {value}" for name, value in kept.items())
        log.info("The recipe has been corrected since this run began. The run keeps %s.", listed)
    return kept


def _written(layers: Sequence[Layer], name: str) -> list[Any]:
    return [values[name] for _, values in layers if name in values][-1:]


def _value(layers: Sequence[Layer], name: str) -> Any:
    """As a checkpoint would store it."""
    section, _, field = name.partition(".")
    given = dict(zip([field], _written(layers, name), strict=False))
    parsed = getattr(Config(), section).parse(given, section=section)
    return parsed.model_dump(mode="json")[field]


def _checkpoint(layers: Sequence[Layer]) -> Checkpoint | None:
    """The one that the run would start from."""
    output = last_values(layers, "").get("output")
    origin = last_values(layers, "checkpoint").get("branch_from")
    own = list_checkpoints(RunFolder(Path(str(output)).expanduser()).checkpoints) if output else []
    for path in own[::-1] or [Path(str(origin)).expanduser()] * bool(origin):
        with suppress(DamagedCheckpoint, NotADirectoryError):
            return Checkpoint.open(path)
    return None
