"""A finished model: its weights in safetensors, and in JSON all that is needed to use them."""

import os
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from vitscale.config import Config, ModelConfig
from vitscale.errors import UserError
from vitscale.files import staged, write_text
from vitscale.model import VisionTransformer

WEIGHTS = "model.safetensors"
CARD = "vitscale.json"

# A loaded model runs on any device, however it was trained.
_PLAIN_LAYOUT = {"attention": "auto", "recompute": "none", "recompute_blocks": None}


class Preprocessing(BaseModel):
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    interpolation: str
    center_crop: float


class ModelCard(BaseModel):
    format_version: Literal[1] = 1
    model: ModelConfig
    preprocessing: Preprocessing
    class_names: list[str] | None


def describe_model(config: Config, class_names: list[str] | None) -> ModelCard:
    return ModelCard(
        model=config.model.model_copy(update=_PLAIN_LAYOUT),
        preprocessing=Preprocessing.model_validate(config.data, from_attributes=True),
        class_names=class_names,
    )


def save_model(folder: Path, weights: dict[str, Tensor], card: ModelCard) -> None:
    folder.mkdir(exist_ok=True)
    with staged(folder / WEIGHTS) as draft:
        save_file(weights, draft, metadata={"format": "pt"})
    write_text(folder / CARD, card.model_dump_json(indent=2))


def load_model(source: str | os.PathLike[str]) -> VisionTransformer:
    """The model of a run folder, its `model` folder or its weights file, in evaluation mode."""
    path = Path(source)
    candidates = [path.parent] if path.name == WEIGHTS else [path / "model", path]
    folder = next((folder for folder in candidates if (folder / WEIGHTS).is_file()), None)
    if folder is None:
        raise UserError(f"No model at {path}. Give the folder of a finished run.")
    try:
        card = ModelCard.model_validate_json((folder / CARD).read_bytes())
        with torch.device("meta"):
            model = VisionTransformer(card.model)
        model.load_state_dict(load_file(folder / WEIGHTS), assign=True)
    except (OSError, ValidationError, SafetensorError, RuntimeError) as error:
        raise UserError(f"{folder} is damaged, or from a newer vitscale: {error}") from error
    return model.eval()
