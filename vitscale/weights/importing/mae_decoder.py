"""The decoder of transformers' ViTMAEForPreTraining, for going on with its pre-training."""

import re
from typing import Any

import torch

from vitscale.config import ModelConfig
from vitscale.model.positions import sincos_positions
from vitscale.weights.importing.cards import refuse
from vitscale.weights.source import Tensors
from vitscale.weights.transformers_names import saved_name, their_names

_BLOCK_PARTS = ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")


def decoder_settings(config: dict[str, Any]) -> dict[str, Any]:
    """With ViTMAEConfig's defaults."""
    return {
        "name": "mae",
        "mask_ratio": config.get("mask_ratio", 0.75),
        "normalise_pixels": config.get("norm_pix_loss", False),
        "decoder_depth": config.get("decoder_num_hidden_layers", 8),
        "decoder_width": config.get("decoder_hidden_size", 512),
        "decoder_heads": config.get("decoder_num_attention_heads", 16),
    }


def decoder_tensors(name: str, theirs: Tensors, model: ModelConfig, depth: int) -> Tensors:
    left = {saved_name(re.sub(r"^decoder\.(decoder_)?", "", key)): t for key, t in theirs.items()}
    stored = left.pop("pos_embed")[:, 1:].float()
    fixed = sincos_positions(model.grid, stored.shape[-1], endpoint=False)
    refuse(name, {"other decoder positions than MAE's": not stored.allclose(fixed, atol=1e-2)})
    for block in range(depth):
        for ours in (f"blocks.{block}.{m}.{p}" for m in _BLOCK_PARTS for p in ("weight", "bias")):
            left[ours] = torch.cat([left.pop(part) for part in their_names(ours)])
    return {f"decoder.{key}": tensor.float() for key, tensor in left.items()}
