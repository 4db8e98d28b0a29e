"""Reads and writes timm's ViTs, hybrids and BiT ResNets. Most tensor names are the same."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitscale.config import ModelConfig
from vitscale.config.names import FAMILIES, sizes_of, stride_of
from vitscale.errors import UserError
from vitscale.model import Network, new_network
from vitscale.model.network import timm_preprocessing
from vitscale.model.positions import sincos_positions
from vitscale.weights.bare import (
    fold_register_positions,
    is_projection,
    rename_tensors,
    take_projection,
)
from vitscale.weights.card import ModelCard
from vitscale.weights.equivalents import equivalent_state_dict
from vitscale.weights.formats import (
    Converted,
    WeightFormat,
    head_activation,
    make_card,
    problem_type,
    refuse_features,
)
from vitscale.weights.licences import licence_of, read_origin
from vitscale.weights.sources import CONFIG, PROJECTION, Source, Tensors, public_name, read_json
from vitscale.weights.state_dicts import read_state_dict

# These model arguments would make timm open a file or a URL.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir")
_POOLS = {"token": "token", "avg": "mean", "map": "attention"}
_GELUS = {
    "none": "exact",
    "GELU": "exact",
    "tanh": "tanh",
    "GELUTanh": "tanh",
    "QuickGELU": "quick",
}
_USAGE = """\
import timm
from PIL import Image

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # or "hf-hub:ORG/NAME"
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
outputs = model(transform(Image.open("photo.jpg").convert("RGB"))[None])
"""


class Timm(WeightFormat):
    def detect(self, file: Path) -> bool:
        return "architecture" in (read_json(file.with_name(CONFIG)) or {})

    def open(self, name: str, file: Path, hints: Mapping[str, Any]) -> Source:
        return _open_folder(name, read_json(file.with_name(CONFIG)) or {}, file, hints)

    def convert(self, model: Network, card: ModelCard) -> Converted:
        return _convert(model, card)

    def usage(self, card: ModelCard) -> str:
        return _USAGE


def _open_folder(name: str, config: dict[str, Any], file: Path, hints: Mapping[str, Any]) -> Source:
    """Open a timm model. Its settings are read off timm's own model, built on the meta device."""
    import timm

    architecture, pretrained_cfg = config["architecture"], config.get("pretrained_cfg", config)
    arguments = dict(config.get("model_args") or {})
    is_known = timm.is_model(architecture)
    refuse_features(
        name,
        {
            f"the architecture {architecture}, which this timm lacks": not is_known,
            "model_args that load files": any(a.startswith(_LOADING_ARGUMENTS) for a in arguments),
        },
    )
    saved = read_state_dict(file, hints)
    tensors, notes = rename_tensors(saved.tensors)
    names = config.get("label_names") or pretrained_cfg.get("labels")
    classes = config.get("num_classes", pretrained_cfg.get("num_classes", 1000))
    if has_projection := not names and is_projection(tensors):
        classes, notes = 0, notes + take_projection(tensors)
    family = next((known for known in FAMILIES if known in architecture.split("_")), None)

    if architecture.endswith("_bit") and not arguments:
        model = sizes_of(architecture) | {
            "num_classes": classes,
            "image_size": pretrained_cfg["input_size"][1:],
        }
    else:
        create = timm.models.model_entrypoint(architecture)  # create_model drops None arguments.
        is_vit = create.__module__.endswith(("transformer", "deit", "hybrid", "eva"))
        refuse_features(name, {f"the architecture {architecture}": not is_vit})
        if pretrained_cfg.get("input_size") and (
            pretrained_cfg.get("fixed_input_size") or family == "dinov3"
        ):
            arguments.setdefault("img_size", tuple(pretrained_cfg["input_size"][1:]))
        if config.get("global_pool") in _POOLS:
            arguments.setdefault("global_pool", config["global_pool"])
        is_published = family == "dinov3" and pretrained_cfg.get("tag") and not classes
        if is_published and arguments.get("global_pool", "avg") == "avg":
            arguments["global_pool"] = "token"
            notes.append("pooled   by the class token, as its authors do, and not by timm's mean")
        with torch.device("meta"):
            timm_model = create(**arguments | {"num_classes": classes})
        model = _describe_model(f"{name} ({architecture})", timm_model)
        if (
            model["registers"]
            and timm_model.pos_embed is not None
            and not timm_model.no_embed_class
        ):
            fold_register_positions(tensors, model["class_token"])

    if gelu := _authors_gelu(architecture, pretrained_cfg.get("tag"), model, has_projection):
        # A wrong QuickGELU costs accuracy. The tanh form differs by little, so timm's stays.
        model["gelu"] = hints.get("gelu", gelu if gelu == "quick" else "exact")
        notes.append(f"GELU     {model['gelu']}: it was trained with {gelu}, and timm has exact")
    model["projection"] = len(tensors.get(PROJECTION, ())) or None
    model["head_activation"] = head_activation(config)
    # For CLIP, apache-2.0 is only timm's default, and not the authors' licence.
    tag = (
        None
        if (family, pretrained_cfg.get("license")) == ("clip", "apache-2.0")
        else pretrained_cfg.get("license")
    )
    origin = read_origin(file.parent, public_name(name), family, tag)
    names = names or _imagenet_names(config, pretrained_cfg)
    card = make_card(name, model, preprocessing_of(name, pretrained_cfg), names, origin)
    source = Source(
        name, card, tensors.copy, notes=saved.notes + notes, is_averaged=saved.is_averaged
    )
    return _detect_sincos_positions(source, tensors)


def _authors_gelu(
    architecture: str, tag: str | None, model: dict[str, Any], has_projection: bool
) -> str | None:
    """Return the GELU that the authors trained with, if timm runs their weights with another.

    A model with a classifier was fine-tuned under timm's GELU, so it gets None.
    """
    import timm

    if model.get("gelu") != "exact" or model["num_classes"] or not tag:
        return None
    if "siglip" in architecture:
        return "tanh"
    quick = f"{architecture.replace('_clip_', '_clip_quickgelu_')}.{tag}"
    is_quick = (
        has_projection and "quickgelu" in quick and quick in timm.list_pretrained("*quickgelu*")
    )
    return "quick" if is_quick else None


def preprocessing_of(name: str, pretrained_cfg: dict[str, Any]) -> dict[str, Any]:
    """Return the `data.` settings of a `pretrained_cfg`, with timm's defaults filled in."""
    from timm.data import resolve_data_config

    data = resolve_data_config(pretrained_cfg=pretrained_cfg)
    refuse_features(
        name, {f"crop_mode {data['crop_mode']}": data["crop_mode"] not in ("center", "squash")}
    )
    return {
        **{field: data[field] for field in ("mean", "std", "interpolation")},
        "center_crop": data["crop_pct"],
        "resize": "squash" if data["crop_mode"] == "squash" else "crop",
    }


def _describe_model(name: str, model: Any) -> dict[str, Any]:
    """Return the `model.` settings of a timm model, or raise if vitscale can't represent it."""
    from timm.models.eva import Eva
    from timm.models.vision_transformer import VisionTransformer

    refuse_features(
        name, {f"the class {type(model).__name__}": type(model) not in (VisionTransformer, Eva)}
    )
    stem = model.patch_embed
    patches, block = _describe_stem(name, stem), _describe_block(name, model.blocks[0])
    has_token, has_fc_norm = model.cls_token is not None, _is_present(model.fc_norm)
    pool = model.attn_pool if model.global_pool == "map" else None
    pools_all = getattr(model, "pool_include_prefix", pool) and model.num_prefix_tokens
    gelu = _gelu_of(pool.mlp) if pool and block["mlp"] == "swiglu" else block["gelu"]
    refuse_features(
        name,
        {
            f"{model.global_pool or 'no'} pooling": model.global_pool not in _POOLS,
            "the class token or registers in its pooling": pools_all
            and model.global_pool != "token",
            "attention pooling with other heads or another activation than its blocks": pool
            and (pool.num_heads != block["heads"] or not gelu or gelu != _gelu_of(pool.mlp)),
            "patches that are not square": len(set(stem.patch_size)) > 1,
        },
    )
    return {
        "image_size": tuple(stem.img_size),
        "drop_remainder": any(side % patches["patch_size"] for side in stem.img_size),
        **patches,
        **block,
        **_describe_positions(name, model),
        "gelu": gelu,
        "depth": len(model.blocks),
        "width": model.embed_dim,
        "num_classes": model.num_classes,
        "pool": _POOLS[model.global_pool],
        "class_token": has_token,
        "registers": model.num_prefix_tokens - has_token,
        "class_position": not (has_token and model.no_embed_class),
        "patch_bias": stem.proj.bias is not None,
        "pre_norm": _is_present(model.norm_pre),
        "final_norm": has_fc_norm or _is_present(model.norm),
        "fc_norm": has_fc_norm,
    }


def _describe_block(name: str, block: Any) -> dict[str, Any]:
    from timm.layers import Attention, AttentionRope, GluMlp, Mlp, SwiGLU
    from timm.models.eva import EvaAttention, EvaBlock
    from timm.models.vision_transformer import Block

    refuse_features(
        name, {f"blocks of the kind {type(block).__name__}": type(block) not in (Block, EvaBlock)}
    )
    attn, mlp = block.attn, block.mlp
    known = Attention, AttentionRope, EvaAttention, Mlp, GluMlp, SwiGLU
    refuse_features(
        name, {f"a {type(part).__name__}": type(part) not in known for part in (attn, mlp)}
    )
    is_gated = type(mlp) is not Mlp
    is_known = type(mlp.act) is nn.SiLU if is_gated else _gelu_of(mlp)
    refuse_features(
        name,
        {
            f"the activation {type(mlp.act).__name__}": not is_known,
            "a gate in the second half of its MLP": getattr(mlp, "gate_last", False),
            f"the norm {type(block.norm1).__name__}": not isinstance(block.norm1, nn.LayerNorm),
            "separate layers for q, k and v": attn.qkv is None,
        },
    )
    scale = getattr(block, "ls1", block)
    has_scale = hasattr(scale, "gamma") or getattr(scale, "gamma_1", None) is not None
    return {
        "heads": attn.num_heads,
        "mlp": "swiglu" if is_gated else "gelu",
        "mlp_size": mlp.fc2.in_features,
        "gelu": _gelu_of(mlp) or "exact",
        "norm_eps": block.norm1.eps,
        "qkv_bias": attn.qkv.bias is not None if getattr(attn, "q_bias", None) is None else "qv",
        "proj_bias": attn.proj.bias is not None,
        "qk_norm": _is_present(attn.q_norm),
        "layer_scale": getattr(scale, "init_values", 1e-4) if has_scale else None,
    }


def _describe_positions(name: str, model: Any) -> dict[str, Any]:
    if (rope := getattr(model, "rope", None)) is None:
        return {"positions": "none" if model.pos_embed is None else "learned"}
    as_in_dinov3 = {
        "rotate_half": True,
        "grid_indexing": "ij",
        "grid_offset": 0,
        "normalize_coords": "separate",
        "min_period": None,
    }
    is_known = type(rope).__name__ == "RotaryEmbeddingDinoV3" and all(
        getattr(rope, field) == value for field, value in as_in_dinov3.items()
    )
    refuse_features(
        name,
        {
            "another RoPE than DINOv3's": not is_known,
            "learned positions beside its RoPE": model.pos_embed is not None,
        },
    )
    return {"positions": "rope", "rope_base": rope.temperature}


def _gelu_of(mlp: Any) -> str | None:
    return _GELUS.get(getattr(mlp.act, "approximate", type(mlp.act).__name__))


def _is_present(layer: nn.Module) -> bool:
    return not isinstance(layer, nn.Identity)


def _describe_stem(name: str, stem: Any) -> dict[str, Any]:
    from timm.layers import HybridEmbed, PatchEmbed
    from timm.models.resnetv2 import ResNetV2

    body = stem.backbone if type(stem) is HybridEmbed else stem
    refuse_features(
        name, {f"the stem {type(body).__name__}": type(body) not in (PatchEmbed, ResNetV2)}
    )
    channels = next(stem.parameters()).shape[1]
    refuse_features(name, {f"{channels} input channels": channels != 3})
    stages = [len(stage.blocks) for stage in getattr(body, "stages", ())]
    return {"patch_size": stride_of(stages) * stem.patch_size[0], "resnet_stages": stages}


def _imagenet_names(config: dict[str, Any], pretrained_cfg: dict[str, Any]) -> list[str] | None:
    """Return ImageNet's class names if the tag names ImageNet. timm goes by the count alone."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = re.search(r"in\d+k", pretrained_cfg.get("tag") or "") and infer_imagenet_subset(config)
    return ImageNetInfo(subset).label_names() if subset else None


def _detect_sincos_positions(source: Source, tensors: Tensors) -> Source:
    """Switch the source to sincos positions if its table equals them. timm stores both alike."""
    model, table = source.card.model, tensors.get("pos_embed")
    if (
        table is None
        or model.width % 4
        or not table.equal(sincos_positions(model.grid, model.width))
    ):
        return source
    model = model.model_copy(update={"positions": "sincos", "class_position": True})
    card = source.card.model_copy(update={"model": model})
    return replace(
        source, card=card, read={n: t for n, t in tensors.items() if t is not table}.copy
    )


# Writing, for timm.create_model("local-dir:FOLDER", pretrained=True).

# A config.json can't set LayerNorm's epsilon or a gated MLP, so they come with the architecture.
_PLAIN = {1e-6: "vit_base_patch16_224", 1e-5: "vit_base_patch16_clip_224"}
_DINOV2 = _PLAIN | {1e-6: "vit_base_patch14_dinov2"}
_GATED = {1e-6: "vit_giant_patch14_dinov2"}
_ROTARY = {1e-6: "vit_base_patch16_rope_224", 1e-5: "vit_base_patch16_dinov3"}
_HYBRIDS = {
    (3, 4, 9): "vit_base_r50_s16_224",
    (3, 4, 6, 3): "vit_large_r50_s32_224",
    (2, 2, 2, 2): "vit_small_r26_s32_224",
}


def _convert(model: Network, card: ModelCard) -> Converted:
    config = card.model
    if lacking := timm_lacks(config):
        raise UserError(
            f"timm has no {lacking}, so it can't hold this model. Use vitscale.load_model."
        )
    architecture_by_eps = _architectures_for(card)
    first_conv = "patch_embed.proj"
    if config.resnet_stages:
        first_conv = "stem.conv" if config.is_resnet else "patch_embed.backbone.stem.conv"
    eps = min(architecture_by_eps, key=lambda known: abs(known - config.norm_eps))
    pretrained_cfg = {
        "num_classes": config.projection or config.classes,
        "first_conv": first_conv,
        "classifier": "head.fc" if config.is_resnet else "head",
        "fixed_input_size": not config.is_resnet,
    }
    if licence := licence_of(card.origin):
        pretrained_cfg["license"] = licence
    tensors, remarks, arguments = _as_eva(model) if config.positions == "rope" else _as_vit(model)
    if config.projection:  # timm stores the projection as a head.
        tensors |= {
            "head.weight": tensors.pop(PROJECTION),
            "head.bias": torch.zeros(config.projection),
        }
    content = {
        "architecture": architecture_by_eps[eps],
        "num_classes": pretrained_cfg["num_classes"],
        "num_features": config.features,
        "label_names": card.labels,  # Without names, timm takes 1,000 classes for ImageNet's.
        **problem_type(config),
        "model_args": {} if config.is_resnet else _shared_arguments(config) | arguments,
        "pretrained_cfg": timm_preprocessing(card.model.input_size, card.preprocessing)
        | pretrained_cfg,
    }
    if eps != config.norm_eps:
        remarks.append(_effect_of_eps(model, eps))
    return Converted(tensors, {"config.json": content}, remarks)


def _architectures_for(card: ModelCard) -> dict[float, str]:
    """Return the timm architectures that can hold the model, by their LayerNorm epsilon."""
    if card.model.resnet_stages:
        return {1e-6: _resnet_architecture(card.model)}
    if card.model.positions == "rope":
        return _ROTARY
    if card.model.mlp == "swiglu":
        return _GATED
    return _DINOV2 if card.family == "dinov2" else _PLAIN


def timm_lacks(config: ModelConfig) -> str:
    """Name the model's features that timm doesn't have, or return "" if it has them all."""
    swiglu, rope = config.mlp == "swiglu", config.positions == "rope"
    attention_pool = config.pool == "attention"
    has_gelu = attention_pool or not swiglu
    has = {
        "pooling that joins the class token to the mean": config.pool == "token_and_mean",
        "attention pooling after SwiGLU, unless with RoPE": swiglu and attention_pool and not rope,
        f"{config.gelu} GELU with RoPE": rope and has_gelu and config.gelu != "exact",
        "attention pooling with RoPE that leaves out the class token and registers": (
            rope and attention_pool and config.prefix_tokens
        ),
        "patch bias with RoPE and pre_norm": rope and config.pre_norm and config.patch_bias,
        "hybrid with RoPE, SwiGLU or pre_norm": (
            config.resnet_stages and (rope or swiglu or config.pre_norm)
        ),
    }
    return " or ".join(feature for feature, is_used in has.items() if is_used)


def _resnet_architecture(config: ModelConfig) -> str:
    """Return the timm architecture that has this ResNet, whose shape no argument can set."""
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


def _shared_arguments(config: ModelConfig) -> dict[str, Any]:
    return {
        "img_size": config.input_size,
        "patch_size": config.embedded_patch[1],
        "embed_dim": config.width,
        "depth": config.depth,
        "num_heads": config.heads,
        "qkv_bias": bool(config.qkv_bias),
        "qk_norm": config.qk_norm,
        "class_token": config.has_class_token,
        "global_pool": next(timm_pool for timm_pool, pool in _POOLS.items() if pool == config.pool),
    }


def _as_vit(model: Network) -> tuple[Tensors, list[str], dict[str, Any]]:
    """Return the tensors, remarks and constructor arguments for timm's VisionTransformer."""
    config, is_gated = model.config, model.config.mlp == "swiglu"
    has_class_row = config.has_class_position and not config.registers
    tensors, remarks = equivalent_state_dict(
        model,
        class_position=has_class_row,
        patch_bias=not config.pre_norm,
        qkv_bias=bool(config.qkv_bias),
    )
    activation = {"exact": "gelu", "tanh": "gelu_tanh", "quick": "quick_gelu"}[config.gelu]
    arguments = {
        "mlp_ratio": _mlp_ratio((2 if is_gated else 1) * config.mlp_width, config.width),
        "init_values": config.layer_scale or 0,  # None would mean the architecture's default.
        "act_layer": "silu" if is_gated else activation,
        "reg_tokens": config.registers,
        "no_embed_class": bool(config.prefix_tokens) and not has_class_row,
        "proj_bias": config.proj_bias,
        "pre_norm": config.pre_norm,
        "final_norm": config.final_norm,
        "fc_norm": config.fc_norm,
    }
    return tensors, remarks, arguments


def _as_eva(model: Network) -> tuple[Tensors, list[str], dict[str, Any]]:
    """Return the tensors, remarks and constructor arguments for timm's Eva, which has RoPE."""
    config = model.config
    scale = config.layer_scale or 1.0  # No argument turns Eva's LayerScale off.
    tensors, remarks = equivalent_state_dict(
        model, patch_bias=not config.pre_norm, proj_bias=True, layer_scale=scale
    )
    arguments = {
        "init_values": scale,
        "mlp_ratio": _mlp_ratio(config.mlp_width, config.width),
        "swiglu_mlp": config.mlp == "swiglu",
        "attn_type": "rope" if config.qkv_bias is True else "eva",
        "num_reg_tokens": config.registers,
        "rope_type": "dinov3",
        "rope_grid_indexing": "ij",
        "rope_rotate_half": True,
        "rope_temperature": config.rope_base,
        "dynamic_img_size": True,
        "use_pre_transformer_norm": config.pre_norm,
        "use_post_transformer_norm": config.final_norm and not config.fc_norm,
        "use_fc_norm": config.fc_norm,
    }
    renamed = {re.sub(r"ls(\d)\.gamma", r"gamma_\1", name): t for name, t in tensors.items()}
    return renamed, remarks, arguments


def _mlp_ratio(hidden: int, width: int) -> float:
    """Return a ratio for which `int(width * ratio)`, as timm computes it, equals `hidden`."""
    return hidden / width if int(width * (hidden / width)) == hidden else (hidden + 0.5) / width


@torch.no_grad()
def _effect_of_eps(model: Network, eps: float) -> str:
    """Return a remark on how far the outputs move when LayerNorm's epsilon becomes `eps`."""
    config = model.config
    with torch.device("meta"):
        changed = new_network(config.model_copy(update={"norm_eps": eps})).eval()
    changed.load_state_dict(model.state_dict(), assign=True)
    images = torch.randn(2, 3, *config.input_size, generator=torch.Generator().manual_seed(0))
    return (
        f"timm can't be given LayerNorm's epsilon of {config.norm_eps:g}, so it uses {eps:g}. On "
        f"noise, that moves outputs by up to {(model(images) - changed(images)).abs().max():.1g}."
    )
