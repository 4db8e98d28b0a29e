"""Describes transformers' EoMT models, on DINOv2 and on DINOv3. They are read, and not written."""

from typing import ClassVar

import torch

from vitscale.config import ModelConfig
from vitscale.config.built_in import EomtHeadSettings
from vitscale.model.heads.eomt import usual_query_blocks, usual_upscalings
from vitscale.weights.sources import Tensors
from vitscale.weights.transformers_families import DINOv2, DINOv3, Family, Settings

_DEFAULTS = {
    "image_size": 640, "patch_size": 16, "hidden_size": 1024, "num_hidden_layers": 24,
    "num_attention_heads": 16, "intermediate_size": 4096, "layer_norm_eps": 1e-6,
    "num_register_tokens": 4, "num_blocks": 4, "num_queries": 200, "num_upscale_blocks": 2,
}  # fmt: skip
_HEAD_NAMES = {
    "norm": "layernorm",
    "head.queries": "query.weight",
    "head.classifier": "class_predictor",
    **{f"head.mask_mlp.{2 * n}": f"mask_head.fc{n + 1}" for n in range(3)},
}
_UPSCALING_NAMES = {
    "expand.weight": "conv1.weight",
    "bias": "conv1.bias",
    "depthwise.weight": "conv2.weight",
    "norm.weight": "layernorm2d.weight",
    "norm.bias": "layernorm2d.bias",
}


class _WithEomtHead(Family):
    """A mixin that adds the head to a backbone's family."""

    block_prefix = "layers"

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        # Usual values stay unset, as in the recipe, so that fine-tuning knows the head as its own.
        blocks, upscalings = config["num_blocks"], config["num_upscale_blocks"]
        has_usual_blocks = blocks == usual_query_blocks(config["num_hidden_layers"])
        has_usual_upscalings = upscalings == usual_upscalings(config["patch_size"])
        head = {
            "queries": config["num_queries"],
            "query_blocks": None if has_usual_blocks else blocks,
            "upscalings": None if has_usual_upscalings else upscalings,
        }
        return {
            **super().settings(config, tensors),
            **dict(EomtHeadSettings.parse(head, section="model")),
            "head": "eomt",
            "num_classes": len(tensors.get("class_predictor.weight", [0])) - 1,
        }

    def obstacles(self, config: Settings, tensors: Tensors) -> dict[str, object]:
        masked = tensors.get("attn_mask_probs", torch.zeros(()))
        return super().obstacles(config, tensors) | {
            f"{config['hidden_act']} in EoMT's head": config["hidden_act"] != "gelu",
            "masked attention in inference (its attn_mask_probs aren't 0)": bool(masked.any()),
        }

    def unused(self, model: ModelConfig) -> str:
        registers = "" if model.registers else r"|embeddings\.register_tokens"
        return f"{super().unused(model)}|attn_mask_probs|criterion{registers}"

    def unpack(self, tensors: Tensors, model: ModelConfig) -> Tensors:
        for name in [name for name in tensors if name.endswith("conv1.weight")]:
            tensors[name] = tensors[name].permute(2, 3, 1, 0).flatten(0, 2)
        return tensors

    def names(self, name: str, mlp: str = "gelu") -> list[str]:
        if not name.startswith("head.upscalings."):
            return super().names(name, mlp)
        _, _, number, part = name.split(".", 3)
        return [f"upscale_block.block.{number}.{_UPSCALING_NAMES[part]}"]


class EomtOnDINOv2(_WithEomtHead, DINOv2):
    model_types: ClassVar = ("eomt",)  # type: ignore[assignment]
    defaults = DINOv2.defaults | _DEFAULTS
    processor = DINOv3.processor
    outer_names = (
        DINOv2.outer_names | _HEAD_NAMES | {"pos_embed": "embeddings.position_embeddings.weight"}
    )
    qkv = "q", "k", "v"
    block_names: ClassVar = DINOv2.block_names | {
        "attn.qkv": "attention.{}_proj",
        "attn.proj": "attention.out_proj",
    }
    in_memory: ClassVar = {r"\.down_proj": ".weights_out"}

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        return super().settings(config, tensors) | {"class_position": False}

    def unpack(self, tensors: Tensors, model: ModelConfig) -> Tensors:
        if (table := self.outer_names["pos_embed"]) in tensors:
            tensors[table] = tensors[table][None]
        return super().unpack(DINOv2.unpack(self, tensors, model.without_head()), model)


class EomtOnDINOv3(_WithEomtHead, DINOv3):
    model_types: ClassVar = ("eomt_dinov3",)
    defaults = DINOv3.defaults | _DEFAULTS
    outer_names = DINOv3.outer_names | _HEAD_NAMES

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        return super().settings(config | (config.get("rope_parameters") or {}), tensors)


EOMT_FAMILIES = EomtOnDINOv2(), EomtOnDINOv3()
