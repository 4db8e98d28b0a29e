"""The Vision Transformer. It knows nothing of parallelism."""

from typing import Any

from vitscale.config import ModelConfig
from vitscale.errors import UserError
from vitscale.model.block import Block
from vitscale.model.draws import DropKey
from vitscale.model.vit import VisionTransformer

__all__ = ["Block", "DropKey", "VisionTransformer", "create_model"]


def create_model(name: str, **model_fields: Any) -> VisionTransformer:
    """A newly initialised ViT, such as "B/16". The fields are those of the `--model.` flags."""
    config = ModelConfig.parse({"name": name, "recompute": "none", **model_fields})
    if config.recompute == "auto":
        raise UserError("recompute: auto needs a run's batch. Choose none, cheap, mlp or full.")
    return VisionTransformer(config)
