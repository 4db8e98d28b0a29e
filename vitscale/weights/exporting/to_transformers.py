"""For AutoModelForImageClassification and AutoImageProcessor."""

from typing import Any

import torch
from PIL import Image

from vitscale.config import ModelConfig
from vitscale.model import Network
from vitscale.weights.card import ModelCard
from vitscale.weights.exporting import to_timm
from vitscale.weights.exporting.converted import (
    Converted,
    timm_preprocessing,
    with_position_table,
)
from vitscale.weights.source import Tensors
from vitscale.weights.transformers_names import their_names


def beyond_their_vit(config: ModelConfig) -> str:
    """What the model has that only transformers' wrapper of timm can hold."""
    has = {
        "mean pooling": config.pool == "mean",
        "QK-norm": config.qk_norm,
        "ResNet stages": config.resnet_stages,
    }
    return " or ".join(feature for feature, is_used in has.items() if is_used)


def convert(model: Network, card: ModelCard) -> Converted:
    config = card.model
    if features := beyond_their_vit(config):
        tensors, configs, remarks = to_timm.convert(model, card)
        remark = f"transformers' ViT has no {features}, so this is a timm model in its wrapper."
        return Converted(tensors, configs, [remark, *remarks])

    ours, remarks = _plain(model)
    if not (config.classes or config.pre_logits):
        remarks.append(
            "It has no pooler, so ViTModel's pooler_output is random. Pass "
            "add_pooling_layer=False, and take last_hidden_state[:, 0]."
        )
    tensors = {}
    for name, tensor in ours.items():
        prefix = "vit." if config.classes and not name.startswith("head.") else ""
        parts = zip(their_names(name), tensor.chunk(len(their_names(name))), strict=True)
        tensors |= {prefix + theirs: part.clone() for theirs, part in parts}
    names = card.labels
    content = {
        "model_type": "vit",
        "architectures": ["ViTForImageClassification" if config.classes else "ViTModel"],
        "image_size": config.image_size,
        "patch_size": config.patch_size,
        "num_hidden_layers": config.depth,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "intermediate_size": config.mlp_width,
        "hidden_act": "gelu_pytorch_tanh" if config.gelu == "tanh" else "gelu",
        "layer_norm_eps": config.norm_eps,
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
        # ViTImageProcessor resizes and rounds its crop otherwise, so Auto is sent to timm's.
        "image_processor_type": "TimmWrapperImageProcessor",
        "pretrained_cfg": timm_preprocessing(card),
    }
    configs = {"config.json": content, "preprocessor_config.json": _nearest_processor(card)}
    return Converted(tensors, configs, remarks)


def _plain(model: Network) -> tuple[Tensors, list[str]]:
    """The same function, from the tensors that the paper's ViT has."""
    tensors = {
        name.replace("fc_norm.", "norm."): t for name, t in with_position_table(model).items()
    }
    remarks = []
    if not model.config.has_class_position:
        tensors["pos_embed"] = torch.nn.functional.pad(tensors["pos_embed"], (0, 0, 1, 0))
        remarks.append("The class token is given a position of zeros, which changes no output.")
    for scale in [name for name in tensors if name.endswith(".gamma")]:
        linear = scale.replace("ls1.gamma", "attn.proj").replace("ls2.gamma", "mlp.fc2")
        gamma = tensors.pop(scale)
        tensors[f"{linear}.weight"] = gamma[:, None] * tensors[f"{linear}.weight"]
        tensors[f"{linear}.bias"] = gamma * tensors[f"{linear}.bias"]
    if model.config.layer_scale:
        remarks.append("LayerScale is multiplied into the weights, which changes no output.")
    return tensors, remarks


def _nearest_processor(card: ModelCard) -> dict[str, Any]:
    """For those without timm. For a square, it is right to within rounding and a pixel's shift."""
    data, (height, width) = card.preprocessing, card.model.input_size
    size = {"height": int(height / data.center_crop), "width": int(width / data.center_crop)}
    keeps_aspect = data.resize == "crop" and height == width
    return {
        "image_processor_type": "ViTImageProcessor",
        "size": {"shortest_edge": size["height"]} if keeps_aspect else size,
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "resample": Image.Resampling[data.interpolation.upper()].value,
        "do_convert_rgb": True,
        "image_mean": data.mean,
        "image_std": data.std,
    }
