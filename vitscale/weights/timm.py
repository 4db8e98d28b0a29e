"""timm's ViTs, hybrids and BiT ResNets, both ways. Their tensors already have our names."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vitscale.config import ModelConfig
from vitscale.config.names import SIZES, size_name, sizes_of, stride_of
from vitscale.errors import UserError
from vitscale.model import Network, new_network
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
from vitscale.weights.sources import CONFIG, Source, Tensors, listed, read_json, read_tensors

# They would have timm itself open a file or a URL.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint", "cache_dir")
_OUR_NAMES = re.compile(
    r"cls_token|pos_embed|(patch_embed\.proj|norm|fc_norm|pre_logits\.fc|head"
    r"|blocks\.\d+\.(norm[12]|attn\.(qkv|proj|[qk]_norm)|mlp\.fc[12]))\.(weight|bias)"
    r"|blocks\.\d+\.ls[12]\.gamma"
)
_USAGE = """\
import timm
from PIL import Image

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # or "hf-hub:ORG/NAME"
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
outputs = model(transform(Image.open("photo.jpg").convert("RGB"))[None])
"""


class Timm(WeightFormat):
    def detect(self, file: Path) -> bool:
        """It is asked last. A bare state dict is taken to have timm's names."""
        return True

    def open(self, name: str, file: Path, hints: Mapping[str, Any]) -> Source:
        config = read_json(file.with_name(CONFIG)) or {}
        if "architecture" in config:
            return open_described(name, config, file)
        return open_bare(name, read_tensors(file), hints)

    def convert(self, model: Network, card: ModelCard) -> Converted:
        return convert(model, card)

    def usage(self, card: ModelCard) -> str:
        return _USAGE


def open_described(name: str, config: dict[str, Any], file: Path) -> Source:
    """From its config.json, by building timm's model without storage and looking at it."""
    import timm

    architecture, about = config["architecture"], config.get("pretrained_cfg", config)
    arguments = dict(config.get("model_args") or {})
    refuse(
        name,
        {
            f"the architecture {architecture}, which this timm lacks": not timm.is_model(
                architecture
            ),
            "model_args that load files": any(a.startswith(_LOADING_ARGUMENTS) for a in arguments),
        },
    )
    if about.get("input_size") and about.get("fixed_input_size"):
        arguments.setdefault("img_size", tuple(about["input_size"][1:]))
    arguments["num_classes"] = config.get("num_classes", about.get("num_classes", 1000))
    family = timm.models.model_entrypoint(architecture).__module__
    if architecture.endswith("_bit") and arguments.keys() == {"num_classes"}:
        model = sizes_of(architecture) | arguments | {"image_size": about["input_size"][1:]}
    else:
        is_vit = family.endswith(("transformer", "deit", "hybrid"))
        refuse(name, {f"the architecture {architecture}": not is_vit})
        with torch.device("meta"):
            theirs = timm.create_model(architecture, **arguments)
        model = _describe(f"{name} ({architecture})", theirs)

    tensors = {n.removeprefix("timm_model."): t for n, t in read_tensors(file).items()}
    names = config.get("label_names") or about.get("labels") or _imagenet_names(config, about)
    source = Source(
        name, make_card(name, model, preprocessing_of(name, about), names), tensors.copy
    )
    return _with_fixed_positions(source, tensors)


def preprocessing_of(name: str, about: dict[str, Any]) -> dict[str, Any]:
    """From a `pretrained_cfg`, with timm's defaults."""
    from timm.data import resolve_data_config

    data = resolve_data_config(pretrained_cfg=about)
    refuse(name, {f"crop_mode {data['crop_mode']}": data["crop_mode"] not in ("center", "squash")})
    return {
        **{field: data[field] for field in ("mean", "std", "interpolation")},
        "center_crop": data["crop_pct"],
        "resize": "squash" if data["crop_mode"] == "squash" else "crop",
    }


def open_bare(name: str, tensors: Tensors, hints: Mapping[str, Any]) -> Source:
    """From the shapes alone. What they don't tell is from `hints`, or else is timm's usual."""
    if any("embeddings.patch_embeddings" in key for key in tensors):
        raise UserError(f"{name} is from transformers, and needs its config.json beside it.")
    # DeiT III's and early timm's names for LayerScale.
    tensors = {re.sub(r"gamma_(\d)$", r"ls\1.gamma", key): t for key, t in tensors.items()}
    unknown = [key for key in tensors if not _OUR_NAMES.fullmatch(key)]
    refuse(name, {f"unexpected tensors: {listed(unknown)}": unknown})
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    depth = len({key.split(".")[1] for key in tensors if key.startswith("blocks.")})
    size = size_name(depth, width)
    if not (heads := hints.get("heads") or (size and SIZES[size]["heads"])):
        raise UserError(f"{name} doesn't say how many attention heads it has. Set model.heads.")

    has_token, has_fc_norm = "cls_token" in tensors, "fc_norm.weight" in tensors
    rows = tensors["pos_embed"].shape[1]
    side = math.isqrt(rows)
    refuse(name, {"positions that form no square, and no config.json": rows - side**2 > has_token})
    guessed = {"heads": heads, "gelu": "exact", "norm_eps": 1e-6}
    model = {
        **{field: hints.get(field, usual) for field, usual in guessed.items()},
        "image_size": side * patch,
        "patch_size": patch,
        "depth": depth,
        "width": width,
        "mlp_size": len(tensors["blocks.0.mlp.fc1.weight"]),
        "num_classes": len(tensors.get("head.weight", ())),
        "pre_logits": "pre_logits.fc.weight" in tensors,
        "pool": "token" if has_token and not has_fc_norm else "mean",
        "class_token": has_token,
        "class_position": not has_token or rows > side**2,
        "fc_norm": has_fc_norm,
        "qk_norm": "blocks.0.attn.q_norm.weight" in tensors,
        "layer_scale": 1e-4 if "blocks.0.ls1.gamma" in tensors else None,
    }
    assumptions = (
        f"{name} has no config.json, so it is taken to have {heads} heads, {model['gelu']} GELU, "
        f"norm_eps {model['norm_eps']} and {model['pool']} pooling, and says nothing of its "
        "normalisation. Set the model and data settings that differ."
    )
    return Source(name, make_card(name, model, {}, None), tensors.copy, assumptions)


def _describe(name: str, model: Any) -> dict[str, Any]:
    from timm.layers import Attention, Mlp
    from timm.models.vision_transformer import Block, VisionTransformer

    refuse(name, {f"the class {type(model).__name__}": type(model) is not VisionTransformer})
    stem, block = model.patch_embed, model.blocks[0]
    patches = _describe_stem(name, stem)
    refuse(name, {f"blocks of the kind {type(block).__name__}": type(block) is not Block})
    parts = {type(block.attn): Attention, type(block.mlp): Mlp}
    refuse(name, {f"a {kind.__name__}": kind is not usual for kind, usual in parts.items()})
    gelu = _GELUS.get(getattr(block.mlp.act, "approximate", type(block.mlp.act).__name__))
    has_fc_norm = not isinstance(model.fc_norm, nn.Identity)
    refuse(
        name,
        {
            f"the activation {type(block.mlp.act).__name__}": gelu is None,
            f"the norm {type(block.norm1).__name__}": not isinstance(block.norm1, nn.LayerNorm),
            f"{model.global_pool or 'no'} pooling": model.global_pool not in ("token", "avg"),
            "the class token in its mean": model.pool_include_prefix and model.has_class_token,
            "register tokens": model.num_reg_tokens,
            "a norm before its blocks (pre_norm)": not isinstance(model.norm_pre, nn.Identity),
            "no final norm": isinstance(model.norm, nn.Identity) and not has_fc_norm,
            "no positions": model.pos_embed is None,
            "no qkv bias": block.attn.qkv.bias is None,
            "patches that are not square": len(set(stem.patch_size)) > 1,
        },
    )
    return {
        "image_size": tuple(stem.img_size),
        **patches,
        "depth": len(model.blocks),
        "width": model.embed_dim,
        "heads": block.attn.num_heads,
        "mlp_size": block.mlp.fc1.out_features,
        "num_classes": model.num_classes,
        "pool": "token" if model.global_pool == "token" else "mean",
        "class_token": model.has_class_token,
        "class_position": not (model.has_class_token and model.no_embed_class),
        "fc_norm": has_fc_norm,
        "gelu": gelu,
        "norm_eps": block.norm1.eps,
        "qk_norm": not isinstance(block.attn.q_norm, nn.Identity),
        "layer_scale": getattr(block.ls1, "init_values", 1e-4)
        if hasattr(block.ls1, "gamma")
        else None,
    }


def _describe_stem(name: str, stem: Any) -> dict[str, Any]:
    from timm.layers import HybridEmbed, PatchEmbed
    from timm.models.resnetv2 import ResNetV2

    body = stem.backbone if type(stem) is HybridEmbed else stem
    refuse(name, {f"the stem {type(body).__name__}": type(body) not in (PatchEmbed, ResNetV2)})
    channels = next(stem.parameters()).shape[1]
    refuse(name, {f"{channels} input channels": channels != 3})
    stages = [len(stage.blocks) for stage in getattr(body, "stages", ())]
    return {"patch_size": stride_of(stages) * stem.patch_size[0], "resnet_stages": stages}


_GELUS = {"none": "exact", "GELU": "exact", "tanh": "tanh", "GELUTanh": "tanh"}


def _imagenet_names(config: dict[str, Any], about: dict[str, Any]) -> list[str] | None:
    """timm guesses them from the number of classes alone, so its tag must speak of ImageNet."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = re.search(r"in\d+k", about.get("tag") or "") and infer_imagenet_subset(config)
    return ImageNetInfo(subset).label_names() if subset else None


def _with_fixed_positions(source: Source, tensors: Tensors) -> Source:
    """timm stores sincos positions as it stores learned ones."""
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


# For timm.create_model("local-dir:FOLDER", pretrained=True).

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
        "pretrained_cfg": timm_preprocessing(card.model.input_size, card.preprocessing) | about,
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
