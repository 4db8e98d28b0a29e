"""For timm.create_model("local-dir:FOLDER", pretrained=True)."""

import torch

from vitscale.model import VisionTransformer
from vitscale.weights.card import ModelCard
from vitscale.weights.exporting.converted import Converted, label_names, timm_preprocessing

# A config.json can't set LayerNorm's epsilon, so it comes with the architecture's name.
_ARCHITECTURES = {1e-6: "vit_base_patch16_224", 1e-5: "vit_base_patch16_clip_224"}


def convert(model: VisionTransformer, card: ModelCard) -> Converted:
    config = card.model
    eps = min(_ARCHITECTURES, key=lambda eps: abs(eps - config.norm_eps))
    arguments = {
        "img_size": config.input_size,
        "patch_size": config.patch_size,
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
    about = {"num_classes": config.classes, "first_conv": "patch_embed.proj", "classifier": "head"}
    content = {
        "architecture": _ARCHITECTURES[eps],
        "num_classes": config.classes,
        "num_features": config.width,
        "label_names": label_names(card),
        "model_args": arguments,
        "pretrained_cfg": timm_preprocessing(card) | about,
    }
    remarks = [] if eps == config.norm_eps else [_effect_of_eps(model, eps)]
    tensors = model.state_dict() | {"pos_embed": model.pos_embed.detach()}
    return Converted(tensors, {"config.json": content}, remarks)


def _mlp_ratio(hidden: int, width: int) -> float:
    """timm rounds the product down."""
    return hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width


@torch.no_grad()
def _effect_of_eps(model: VisionTransformer, eps: float) -> str:
    config = model.config
    with torch.device("meta"):
        theirs = VisionTransformer(config.model_copy(update={"norm_eps": eps})).eval()
    theirs.load_state_dict(model.state_dict(), assign=True)
    images = torch.randn(2, 3, *config.input_size, generator=torch.Generator().manual_seed(0))
    return (
        f"timm can't be given LayerNorm's epsilon of {config.norm_eps:g}, so it uses {eps:g}. On "
        f"noise, that moves outputs by up to {(model(images) - theirs(images)).abs().max():.1g}."
    )
