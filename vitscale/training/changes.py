"""Whether a run is still the experiment that its checkpoint belongs to."""

import logging
from typing import Any

from vitscale.config import Config, dotted_settings
from vitscale.config.free import is_free
from vitscale.errors import UserError
from vitscale.training.plan import Plan
from vitscale.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def changed_settings(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    """By dotted name, the value then and now. A setting that was added since had its default."""
    then = dotted_settings(Config()) | checkpoint.header.settings
    now = dotted_settings(config)
    return {name: (then[name], value) for name, value in now.items() if value != then[name]}


def check_changes(checkpoint: Checkpoint, plan: Plan) -> None:
    header = checkpoint.header
    changes = [
        f"  {name}: {then} -> {now}"
        for name, (then, now) in changed_settings(checkpoint, plan.config).items()
        if not is_free(name)
    ]
    changes += [
        f"  data.{split}: {header.data[split]} -> {fingerprint}"
        for split, fingerprint in plan.fingerprints.items()
        if header.data.get(split, fingerprint) != fingerprint
    ]
    if changes:
        listing = "\n".join([f"The run differs from its checkpoint {checkpoint.path}:", *changes])
        if not plan.config.checkpoint.allow_changes:
            raise UserError(
                f"{listing}\nIf that is meant, add --checkpoint.allow_changes true. "
                "For a new experiment, change --output."
            )
        log.warning("%s", listing)
    if header.step > plan.schedule.total:
        raise UserError(
            f"The checkpoint {checkpoint.path} is past the run's {plan.schedule.total:,} steps. "
            "Raise train.duration."
        )
