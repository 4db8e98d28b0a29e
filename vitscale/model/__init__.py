"""The Vision Transformer. It knows nothing of parallelism."""

from typing import Any

from vitscale.config import ModelConfig
from vitscale.model.block import Block
from vitscale.model.drop_path import DropKey
from vitscale.model.vit import VisionTransformer

__all__ = ["Block", "DropKey", "VisionTransformer", "create_model"]


def create_model(name: str, **model_fields: Any) -> VisionTransformer:
    """A newly initialised ViT, such as "B/16". The fields are those of the `--model.` flags."""
    return VisionTransformer(ModelConfig.parse({"name": name, **model_fields}))
