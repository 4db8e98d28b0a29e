"""For timm.create_model("local-dir:FOLDER", pretrained=True)."""

from typing import Any

import torch

from vitscale.config import ModelConfig
from vitscale.config.names import sizes_of
from vitscale.errors import UserError
from vitscale.model import Network, new_network
from vitscale.weights.card import ModelCard
from vitscale.weights.exporting.converted import (
    Converted,
    timm_preprocessing,
    with_position_table,
)

# A config.json can't set LayerNorm's epsilon, so it comes with the architecture's name.
_ARCHITECTURES = {1e-6: "vit_base_patch16_224", 1e-5: "vit_base_patch16_clip_224"}
_HYBRIDS = {
    (3, 4, 9): "vit_base_r50_s16_224",
    (3, 4, 6, 3): "vit_large_r50_s32_224",
    (2, 2, 2, 2): "vit_small_r26_s32_224",
}


def convert(model: Network, card: ModelCard) -> Converted:
    config = card.model
    if config.resnet_stages:
        architecture, eps = _with_resnet(config), 1e-6
        first_conv = "stem.conv" if config.is_resnet else "patch_embed.backbone.stem.conv"
    else:
        eps = min(_ARCHITECTURES, key=lambda known: abs(known - config.norm_eps))
        architecture, first_conv = _ARCHITECTURES[eps], "patch_embed.proj"
    about = {
        "num_classes": config.classes,
        "first_conv": first_conv,
        "classifier": "head.fc" if config.is_resnet else "head",
        "fixed_input_size": not config.is_resnet,
    }
    content = {
        "architecture": architecture,
        "num_classes": config.classes,
        "num_features": config.features,
        "label_names": card.labels,  # given none, timm would take 1,000 for ImageNet's
        "model_args": {} if config.is_resnet else _arguments(config),
        "pretrained_cfg": timm_preprocessing(card) | about,
    }
    remarks = [] if eps == config.norm_eps else [_effect_of_eps(model, eps)]
    return Converted(with_position_table(model), {"config.json": content}, remarks)


def _with_resnet(config: ModelConfig) -> str:
    """The ResNet's shape comes with the architecture's name too."""
    import timm

    if config.is_resnet:
        shape = {
            "depth": 0,
            "resnet_stages": config.resnet_stages,
            "resnet_width": config.resnet_width,
        }
        name = next((n for n in timm.list_models("resnetv2_*_bit") if sizes_of(n) == shape), None)
    else:
        name = _HYBRIDS.get(config.resnet_stages) if config.resnet_width == 1 else None
    if name is None:
        raise UserError(f"timm has no architecture for {config.shape}, so it can't be exported.")
    return name


def _arguments(config: ModelConfig) -> dict[str, Any]:
    return {
        "img_size": config.input_size,
        "patch_size": config.embedded_patch[1],
        "embed_dim": config.width,
        "depth": config.depth,
        "num_heads": config.heads,
        "mlp_ratio": _mlp_ratio(config.mlp_width, config.width),
        "act_layer": "gelu_tanh" if config.gelu == "tanh" else "gelu",
        "qk_norm": config.qk_norm,
        "init_values": config.layer_scale,
        "class_token": config.has_class_token,
        "no_embed_class": config.has_class_token and not config.has_class_position,
        "global_pool": "token" if config.pool == "token" else "avg",
        "fc_norm": config.fc_norm,
        "pre_norm": False,
    }


def _mlp_ratio(hidden: int, width: int) -> float:
    """timm rounds the product down."""
    return hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width


@torch.no_grad()
def _effect_of_eps(model: Network, eps: float) -> str:
    config = model.config
    with torch.device("meta"):
        theirs = new_network(config.model_copy(update={"norm_eps": eps})).eval()
    theirs.load_state_dict(model.state_dict(), assign=True)
    images = torch.randn(2, 3, *config.input_size, generator=torch.Generator().manual_seed(0))
    return (
        f"timm can't be given LayerNorm's epsilon of {config.norm_eps:g}, so it uses {eps:g}. On "
        f"noise, that moves outputs by up to {(model(images) - theirs(images)).abs().max():.1g}."
    )
