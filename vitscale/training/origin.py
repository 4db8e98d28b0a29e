"""Fine-tuning: the model that a run starts from, and what becomes of its head."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitscale.config import Config
from vitscale.errors import UserError
from vitscale.model import VisionTransformer
from vitscale.training.folder import RunFolder
from vitscale.weights.adapting import adapt
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import Checkpoint, DamagedCheckpoint, list_checkpoints
from vitscale.weights.source import Source
from vitscale.weights.sources import checkpoint_source, open_source

log = logging.getLogger(__name__)


def open_origin(init: str, ema: bool, output: str | None, hints: Mapping[str, Any]) -> Source:
    """Once the run has a checkpoint, that stands in for `init`, which may be gone by then."""
    saved = list_checkpoints(RunFolder(Path(output).expanduser()).checkpoints) if output else []
    for path in reversed(saved):
        with suppress(DamagedCheckpoint):
            checkpoint = Checkpoint.open(path)
            if checkpoint.header.settings.get("init") == init:
                return checkpoint_source(checkpoint)
    return open_source(init, ema, hints)


def with_head(
    config: Config, origin: ModelCard, class_names: list[str] | None
) -> tuple[Config, list[str] | None]:
    """A head that is kept brings its pre-logits layer, and its names if the data has none."""
    if _kept_rows(config, origin, class_names) is None:
        return config, class_names
    pre_logits = origin.model.pre_logits or config.model.pre_logits
    model = config.model.model_copy(update={"pre_logits": pre_logits})
    return config.model_copy(update={"model": model}), class_names or origin.class_names


def load_origin(model: VisionTransformer, config: Config, class_names: list[str] | None) -> None:
    """What the source lacks keeps its fresh value: for a head, zero."""
    assert config.init
    source = open_source(config.init, config.init_ema, config.model.model_dump())
    rows = _kept_rows(config, source.card, class_names)
    model.load_state_dict(adapt(source, config.model, rows), strict=False)


def _kept_rows(config: Config, origin: ModelCard, names: list[str] | None) -> list[int] | None:
    """The old head's row for each of the run's classes. None: the head is replaced."""
    old, new, choice = origin.model, config.model, config.finetune.head
    numbers = {name: number for number, name in enumerate(origin.class_names or ())}
    by_name = None
    if names and len(names) == new.classes and numbers.keys() >= set(names):
        by_name = [numbers[name] for name in names]
    in_order = list(range(new.classes)) if old.classes == new.classes else None
    if names == origin.class_names:  # which may hold a name twice
        by_name = in_order

    if choice == "keep":
        if not (by_name or in_order):
            raise UserError(
                f"finetune.head is keep, but the head of {config.init} has {old.classes:,} classes "
                f"and the run has {new.classes:,} others. Use --finetune.head new."
            )
        return by_name or in_order
    same_features = (old.pool, old.fc_norm) == (new.pool, new.fc_norm)
    if choice == "new" or old.pre_logits or new.pre_logits or not (same_features and in_order):
        return None
    return by_name if names and numbers else in_order
