"""Telling what the user points at: a run, a checkpoint, a folder, a file or a Hugging Face id."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from vitscale.config.recipe_files import to_sections
from vitscale.errors import UserError
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import HEADER, Checkpoint, checkpoint_path, list_checkpoints
from vitscale.weights.checkpoint_tensors import read_checked
from vitscale.weights.importing import hub, import_weights
from vitscale.weights.model_folder import CARD, WEIGHTS, read_card, read_weights
from vitscale.weights.source import Source, Tensors


def open_source(name: str, ema: bool, hints: Mapping[str, Any]) -> Source:
    """`hints` are the user's model settings, for what a bare weights file doesn't say."""
    path = Path(name).expanduser()
    if not name or not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a long name)
        path = hub.download(name)
    if own := _open_own(path, ema):
        return own
    if ema:
        raise UserError(f"{name} has no averaged weights: only a run or a checkpoint can.")
    return import_weights(name, path, hints)


def checkpoint_source(checkpoint: Checkpoint, ema: bool = False) -> Source:
    kind = "ema" if ema else "weights"
    if ema and kind not in checkpoint.kinds:
        raise UserError(f"{checkpoint.path} has no averaged weights: its run had no optim.ema.")

    def read(of_model: bool) -> Tensors:
        names = (name for name in checkpoint.header.shapes if name.startswith("model.") == of_model)
        # Copied out of their files, which a live run may prune.
        return {n.removeprefix("model."): read_checked(checkpoint, kind, n).clone() for n in names}

    card = checkpoint.header.card_of(kind)
    return _own_source(checkpoint.path, card, partial(read, True), partial(read, False))


def _own_source(
    path: Path, card: ModelCard, read: Callable[[], Tensors], read_objective: Callable[[], Tensors]
) -> Source:
    objective = to_sections(card.training.settings).get("objective", {}) if card.training else {}
    return Source(str(path), card, read, objective=objective, read_objective=read_objective)


def _open_own(path: Path, ema: bool) -> Source | None:
    """A run folder gives its final model or, until it has one, its newest checkpoint's."""
    finals = [path / "model_ema"] if ema else [path / "model", path]
    for folder in [path.parent] if path.name == WEIGHTS and not ema else finals:
        if (folder / WEIGHTS).is_file() and (folder / CARD).is_file():
            card = read_card(folder)
            of_objective = partial(_objective_beside, folder, card)
            return _own_source(folder, card, partial(read_weights, folder), of_objective)
    found = [path] if (path / HEADER).is_file() else list_checkpoints(path / "checkpoints")
    return checkpoint_source(Checkpoint.open(found[-1]), ema) if found else None


def _objective_beside(folder: Path, card: ModelCard) -> Tensors:
    """A run's final model has no decoder, but its last checkpoint does."""
    if card.training is None:
        return {}
    path = checkpoint_path(folder.parent / "checkpoints", card.training.step)
    if not (path / HEADER).is_file():
        return {}
    return checkpoint_source(Checkpoint.open(path), card.training.is_ema).read_objective()
