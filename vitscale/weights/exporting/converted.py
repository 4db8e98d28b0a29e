"""A model in another library's terms."""

from typing import Any, NamedTuple

import torch

from vitscale.errors import UserError
from vitscale.model import Network, VisionTransformer
from vitscale.weights.card import ModelCard
from vitscale.weights.source import Tensors


class Converted(NamedTuple):
    tensors: Tensors
    configs: dict[str, dict[str, Any]]  # by file name
    remarks: list[str]  # on what had to change


def with_position_table(model: Network) -> Tensors:
    """Both libraries have one table, whether it is learned, joined from two, fixed or empty."""
    config, tensors = model.config, model.state_dict()
    if not isinstance(model, VisionTransformer) or config.positions == "learned":
        return tensors
    if config.positions == "relative":
        raise UserError(
            "Neither library's ViT has these relative positions. Use vitscale.load_model."
        )
    table = model.positions_on(config.grid)
    table = torch.zeros(1, config.patches, config.width) if table is None else table.detach()
    return {name: t for name, t in tensors.items() if "pos" not in name} | {"pos_embed": table}


def timm_preprocessing(card: ModelCard) -> dict[str, Any]:
    """A `pretrained_cfg`."""
    data = card.preprocessing
    return {
        "input_size": [3, *card.model.input_size],
        "fixed_input_size": True,
        "interpolation": data.interpolation,
        "crop_pct": data.center_crop,
        "crop_mode": "squash" if data.resize == "squash" else "center",
        "mean": data.mean,
        "std": data.std,
    }
