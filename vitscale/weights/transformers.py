"""transformers' ViT and ViTMAE models, both ways. transformers itself isn't needed."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from vitscale.config import ModelConfig
from vitscale.errors import UserError
from vitscale.model import Network
from vitscale.model.network import timm_preprocessing
from vitscale.model.positions import sincos_positions
from vitscale.weights.card import ModelCard
from vitscale.weights.formats import (
    Converted,
    WeightFormat,
    make_card,
    refuse,
    with_position_table,
)
from vitscale.weights.sources import (
    CONFIG,
    PREPROCESSOR,
    Source,
    Tensors,
    listed,
    read_json,
    read_tensors,
    shapes_of,
)
from vitscale.weights.timm import Timm, preprocessing_of

_ENDS = {
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "norm": "layernorm",
    "pre_logits.fc": "pooler.dense",
    "head": "classifier",
}
_IN_A_BLOCK = {
    "norm1": ["layernorm_before"],
    "attn.qkv": [f"attention.attention.{part}" for part in ("query", "key", "value")],
    "attn.proj": ["attention.output.dense"],
    "norm2": ["layernorm_after"],
    "mlp.fc1": ["intermediate.dense"],
    "mlp.fc2": ["output.dense"],
}
# transformers 5 has other names in memory, and they reach a file that save_pretrained didn't write.
_IN_MEMORY = {
    "layers.": "encoder.layer.",
    ".q_proj": ".attention.query",
    ".k_proj": ".attention.key",
    ".v_proj": ".attention.value",
    ".o_proj": ".output.dense",
    ".mlp.fc1": ".intermediate.dense",
    ".mlp.fc2": ".output.dense",
}
_USAGE = """\
from PIL import Image
from transformers import AutoImageProcessor, {auto}

model = {auto}.from_pretrained("FOLDER")  # or "ORG/NAME"
processor = AutoImageProcessor.from_pretrained("FOLDER")  # it needs timm
outputs = model(**processor(Image.open("photo.jpg").convert("RGB"), return_tensors="pt"))
"""


class Transformers(WeightFormat):
    def detect(self, file: Path) -> bool:
        config = read_json(file.with_name(CONFIG)) or {}
        return "model_type" in config and "architecture" not in config  # that wraps a timm model

    def open(self, name: str, file: Path, hints: Mapping[str, Any]) -> Source:
        return open_folder(name, read_json(file.with_name(CONFIG)) or {}, file)

    def convert(self, model: Network, card: ModelCard) -> Converted:
        return convert(model, card)

    def holds_pre_logits(self, model: ModelConfig) -> bool:
        """ViTModel calls it the pooler. The classifier has none."""
        return not (model.classes or beyond_their_vit(model))

    def usage(self, card: ModelCard) -> str:
        auto = "AutoModelForImageClassification" if card.model.classes else "AutoModel"
        return _USAGE.format(auto=auto)


def saved_name(key: str) -> str:
    """As `their_names` gives it."""
    key = key.removeprefix("vit.")
    for in_memory, saved in _IN_MEMORY.items():
        key = key.replace(in_memory, saved)
    return key


def their_names(ours: str) -> list[str]:
    """Without the leading `vit.`. Our qkv is three of theirs."""
    if ours in _ENDS:
        return [_ENDS[ours]]
    module, _, part = ours.rpartition(".")
    if module in _ENDS:
        return [f"{_ENDS[module]}.{part}"]
    _, number, inner = module.split(".", 2)
    return [f"encoder.layer.{number}.{theirs}.{part}" for theirs in _IN_A_BLOCK[inner]]


# Reading.

# ViTConfig's, since a saved config may leave out what has its default.
_DEFAULTS: dict[str, Any] = {
    "image_size": 224,
    "patch_size": 16,
    "num_hidden_layers": 12,
    "hidden_size": 768,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "num_channels": 3,
    "qkv_bias": True,
    "pooler_act": "tanh",
}
_GELUS = {"gelu": "exact", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh"}
_FILTERS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers


def open_folder(name: str, config: dict[str, Any], file: Path) -> Source:
    kind = config["model_type"]
    refuse(name, {f"the model type {kind}": kind not in ("vit", "vit_mae")})
    config, stored = _DEFAULTS | config, read_tensors(file)
    decoder = {k: t for k, t in stored.items() if kind == "vit_mae" and k.startswith("decoder.")}
    tensors = {saved_name(key): tensor for key, tensor in stored.items() if key not in decoder}
    patch_sides = set(torch.tensor(config["patch_size"]).view(-1).tolist())
    has_pooler = "pooler.dense.weight" in tensors
    refuse(
        name,
        {
            f"the activation {config['hidden_act']}": config["hidden_act"] not in _GELUS,
            f"the pooler's {config['pooler_act']}": has_pooler and config["pooler_act"] != "tanh",
            "a pooler that its classifier doesn't use": has_pooler and "classifier.bias" in tensors,
            "no qkv bias": not config["qkv_bias"],
            "patches that are not square": len(patch_sides) > 1,
            f"{config['num_channels']} input channels": config["num_channels"] != 3,
            "code of its own (auto_map)": config.get("auto_map"),
        },
    )
    model = {
        "image_size": config["image_size"],
        "patch_size": patch_sides.pop(),
        "depth": config["num_hidden_layers"],
        "width": config["hidden_size"],
        "heads": config["num_attention_heads"],
        "mlp_size": config["intermediate_size"],
        "num_classes": len(tensors.get("classifier.weight", ())),
        "pre_logits": has_pooler,
        "gelu": _GELUS[config["hidden_act"]],
        "norm_eps": config["layer_norm_eps"],
    }
    labels = config.get("id2label") or {}
    processor, assumptions = read_json(file.with_name(PREPROCESSOR)), ""
    if "pretrained_cfg" in config:  # as `vitscale export` writes it
        data = preprocessing_of(name, config["pretrained_cfg"])
    else:
        data = _preprocessing(name, processor or {})
        if processor is None:
            assumptions = (
                f"{name} has no {PREPROCESSOR}, so ViTImageProcessor's defaults are taken."
            )
    card = make_card(name, model, data, [labels[number] for number in sorted(labels, key=int)])
    read = partial(_under_our_names, name, tensors, card.model)
    if not decoder:
        return Source(name, card, read, assumptions)
    objective = decoder_settings(config)
    decoder = decoder_tensors(name, decoder, card.model, objective["decoder_depth"])
    return Source(name, card, read, assumptions, objective, decoder.copy)


def _under_our_names(name: str, tensors: Tensors, model: ModelConfig) -> Tensors:
    parts = {ours: their_names(ours) for ours in shapes_of(model)}
    expected = {theirs for several in parts.values() for theirs in several}
    refuse(
        name,
        {f"unexpected tensors: {listed(tensors.keys() - expected)}": tensors.keys() - expected},
    )
    if missing := expected - tensors.keys():
        raise UserError(f"{name} lacks tensors, so it can't be loaded: {listed(missing)}.")
    return {ours: torch.cat([tensors[t] for t in theirs]) for ours, theirs in parts.items()}


def _preprocessing(name: str, processor: dict[str, Any]) -> dict[str, Any]:
    size, resample = processor.get("size", 224), processor.get("resample", 2)
    refuse(name, {f"Pillow's resampling filter {resample}": resample not in _FILTERS})
    keeps_aspect = isinstance(size, dict) and size.get("shortest_edge")
    crop = processor.get("crop_size") if processor.get("do_center_crop") else None
    # Their pixels are scaled first, and by default to ours: from 0 to 1.
    scale = (
        255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    )

    def in_our_units(field: str, without: float) -> list[float]:
        value = processor.get(field, 0.5) if processor.get("do_normalize", True) else without
        return [round(v / scale, 12) for v in (value if isinstance(value, list) else [value] * 3)]

    return {
        "mean": in_our_units("image_mean", without=0),
        "std": in_our_units("image_std", without=1),
        "interpolation": _FILTERS[resample],
        "center_crop": _height(crop) / _height(size) if crop else 1.0,
        "resize": "crop" if keeps_aspect else "squash",
    }


def _height(size: Any) -> int:
    return size.get("shortest_edge") or size["height"] if isinstance(size, dict) else size


# The decoder of transformers' ViTMAEForPreTraining, for going on with its pre-training.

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


# For AutoModelForImageClassification and AutoImageProcessor.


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
        tensors, configs, remarks = Timm().convert(model, card)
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
        "pretrained_cfg": timm_preprocessing(card.model.input_size, card.preprocessing),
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
