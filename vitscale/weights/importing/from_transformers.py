"""transformers' ViT and ViTMAE models. transformers itself isn't needed."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from vitscale.config import ModelConfig
from vitscale.errors import UserError
from vitscale.weights.importing.cards import make_card, refuse
from vitscale.weights.importing.files import PREPROCESSOR, read_json, read_tensors
from vitscale.weights.importing.from_timm import preprocessing_of
from vitscale.weights.importing.mae_decoder import decoder_settings, decoder_tensors
from vitscale.weights.source import Source, Tensors, listed, shapes_of
from vitscale.weights.transformers_names import saved_name, their_names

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
