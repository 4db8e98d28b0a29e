"""Rewrites a model's tensors for a library that lacks one of its settings. Outputs don't change."""

from typing import Any

import torch
import torch.nn.functional as F

from vitscale.config import ModelConfig
from vitscale.errors import UserError
from vitscale.model import Network, VisionTransformer
from vitscale.weights.sources import Tensors, shapes_of


def equivalent_state_dict(model: Network, **fields: Any) -> tuple[Tensors, list[str]]:
    """Return a state dict that computes the same under `fields`, and remarks on what changed.

    `fields` may add biases, and add or remove the patch bias, the class position and LayerScale.
    Any positions that are added to the patches become one learned table.
    """
    old, tensors = model.config, model.state_dict()
    if not isinstance(model, VisionTransformer):
        return tensors, []
    if old.positions == "relative":
        raise UserError(
            "Neither library's ViT has these relative positions. Use vitscale.load_model."
        )
    if old.palette or old.norm == "rms":
        what = "a model.palette" if old.palette else "model.norm rms"
        raise UserError(f"Neither library's ViT has {what}. Use vitscale.load_model.")
    has_table = old.positions != "rope"
    new = old.model_copy(update={"positions": "learned"} | fields if has_table else fields)
    remarks = _rewrite_positions(tensors, model, new) if has_table else []
    if old.fc_norm and not new.fc_norm:
        tensors = {name.replace("fc_norm.", "norm."): t for name, t in tensors.items()}
    if old.layer_scale and not new.layer_scale:
        _fold_layer_scale(tensors)
        remarks.append("LayerScale is multiplied into the weights, which changes no output.")
    if new.qkv_bias is True:
        for name in [name for name in tensors if name.endswith(".q_bias")]:
            q, v = tensors.pop(name), tensors.pop(name.replace("q_bias", "v_bias"))
            tensors[name.replace("q_bias", "qkv.bias")] = torch.cat([q, torch.zeros_like(q), v])
    for name, shape in shapes_of(new).items():
        if name not in tensors:
            tensors[name] = torch.ones(shape) if name.endswith(".gamma") else torch.zeros(shape)
    return tensors, remarks


def _rewrite_positions(tensors: Tensors, model: VisionTransformer, new: ModelConfig) -> list[str]:
    """Store the positions in `tensors` as the learned table that `new` needs. Return remarks."""
    old, remarks = model.config, []
    table = model.positions_on(old.grid)
    table = torch.zeros(1, old.patches, old.width) if table is None else table.detach()
    if old.patch_bias and not new.patch_bias:
        table = table + tensors.pop("patch_embed.proj.bias")
        remarks.append("The patches' bias is added to their positions, which changes no output.")
    if old.has_class_position and new.has_class_position:
        table = torch.cat([tensors["pos_embed"][:, :1], table], dim=1)
    elif old.has_class_position:
        tensors["cls_token"] = tensors["cls_token"] + tensors["pos_embed"][:, :1]
        remarks.append("The class token's position is added to it, which changes no output.")
    elif new.has_class_position:
        table = F.pad(table, (0, 0, 1, 0))
        remarks.append("The class token is given a position of zeros, which changes no output.")
    for axis in "pos_x", "pos_y":
        tensors.pop(axis, None)
    tensors["pos_embed"] = table.contiguous()
    return remarks


def _fold_layer_scale(tensors: Tensors) -> None:
    for scale in [name for name in tensors if name.endswith(".gamma")]:
        linear = scale.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
        gamma = tensors.pop(scale)
        tensors[f"{linear}.weight"] = gamma[:, None] * tensors[f"{linear}.weight"]
        if f"{linear}.bias" in tensors:
            tensors[f"{linear}.bias"] = gamma * tensors[f"{linear}.bias"]
