"""A model from whatever the user points at."""

import os
from pathlib import Path

import torch
from torch import Tensor

from vitscale.errors import UserError
from vitscale.model import VisionTransformer
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import HEADER, Checkpoint, list_checkpoints
from vitscale.weights.checkpoint_tensors import read_checked
from vitscale.weights.model_folder import WEIGHTS, read_model


def load_model(source: str | os.PathLike[str]) -> VisionTransformer:
    """The model of a run folder, a checkpoint, a model folder or its weights file, in eval mode.

    A run folder gives its final model or, until it has one, its newest checkpoint's.
    """
    card, weights = _read(Path(source))
    with torch.device("meta"):
        model = VisionTransformer(card.model)
    try:
        model.load_state_dict(weights, assign=True)
    except RuntimeError as error:
        raise UserError(f"The weights at {source} don't fit their model: {error}") from error
    return model.eval()


def model_part(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The ViT's own state dict, from an objective's."""
    return {k.removeprefix("model."): v for k, v in tensors.items() if k.startswith("model.")}


def _read(path: Path) -> tuple[ModelCard, dict[str, Tensor]]:
    for folder in [path.parent] if path.name == WEIGHTS else [path / "model", path]:
        if (folder / WEIGHTS).is_file():
            return read_model(folder)
    found = [path] if (path / HEADER).is_file() else list_checkpoints(path / "checkpoints")
    if not found:
        raise UserError(f"No model at {path}. Give a run folder, a checkpoint or a model folder.")
    checkpoint = Checkpoint.open(found[-1])
    # Copied out of their files, which a live run may prune.
    weights = {n: read_checked(checkpoint, "weights", n).clone() for n in checkpoint.header.shapes}
    return checkpoint.header.card, model_part(weights)
