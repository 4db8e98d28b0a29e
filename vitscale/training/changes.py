"""Whether a run is still the experiment that its checkpoint belongs to."""

import logging
from typing import Any

from vitscale.config import Config, dotted_settings
from vitscale.errors import UserError
from vitscale.training.plan import Plan
from vitscale.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# Settings, and whole sections, that don't change what is learned. The data's fingerprints stand
# for its paths and labels, and the model's sizes for its name.
_FREE = {
    *("output", "ds_config", "eval", "fewshot", "log", "checkpoint"),
    *("data.train", "data.val", "data.workers", "data.timeout", "data.retries"),
    *("data.labels", "data.val_labels", "data.label_column", "data.label_field", "data.classes"),
    *("data.key_column", "data.image_field", "data.max_undecodable"),
    *("model.name", "model.attention", "model.recompute", "model.recompute_blocks"),
    *("train.micro_batch_size", "train.compile", "train.deterministic"),
    *("train.stop_at", "train.max_skipped", "train.stall_timeout"),
}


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
        if not _FREE & {name, name.partition(".")[0]}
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
