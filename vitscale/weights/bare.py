"""Reads a state dict that has no config: from timm, torchvision, OpenCLIP or authors' own code."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitscale.config import ModelConfig
from vitscale.config.model import image_sides
from vitscale.config.names import FAMILIES, SIZES, size_name
from vitscale.errors import NeedsModelSetting, UserError
from vitscale.weights.card import NORMALISATIONS, Origin
from vitscale.weights.formats import WeightFormat, make_card, refuse_features
from vitscale.weights.licences import hub_licence_fields
from vitscale.weights.sources import PROJECTION, Source, Tensors, listed, public_name
from vitscale.weights.state_dicts import dropped_note, read_state_dict

_KNOWN_NAMES = re.compile(
    r"(cls|reg)_token|pos_embed|projection\.weight|attn_pool\.latent|blocks\.\d+\.(ls[12]\.gamma|attn\.[qv]_bias)"
    r"|(patch_embed\.proj|norm(_pre)?|fc_norm|pre_logits\.fc|head"
    r"|attn_pool\.(q|kv|proj|norm|mlp\.fc[12])"
    r"|blocks\.\d+\.(norm[12]|attn\.(qkv|proj|[qk]_norm)|mlp\.fc[12]))\.(weight|bias)"
)
_RENAMED = {
    # DeiT III's, DINOv2's and DINOv3's, and timm's Eva.
    r"^blocks\.\d+\.(\d+)\.": r"blocks.\1.",
    r"gamma_(\d)$": r"ls\1.gamma",
    r"^(register|storage)_tokens$": "reg_token",
    r"mlp\.w12\.": "mlp.fc1.",
    r"mlp\.w1\.": "mlp.fc1_g.",
    r"mlp\.w2\.": "mlp.fc1_x.",
    r"mlp\.w3\.": "mlp.fc2.",
    # torchvision's and OpenCLIP's.
    r"^class_(token|embedding)$": "cls_token",
    r"^(conv_proj|conv1)\.": "patch_embed.proj.",
    r"^(encoder\.pos|positional)_embedding$": "pos_embed",
    r"^(encoder\.layers\.encoder_layer_|transformer\.resblocks\.)": "blocks.",
    r"^(encoder\.ln|ln_post)\.": "norm.",
    r"^ln_pre\.": "norm_pre.",
    r"\.ln_(\d)\.": r".norm\1.",
    r"\.(self_attention|attn)\.in_proj_": ".attn.qkv.",
    r"\.(self_attention|attn)\.out_proj\.": ".attn.proj.",
    r"(?<=\d)\.mlp\.(0|linear_1|c_fc)\.": ".mlp.fc1.",
    r"(?<=\d)\.mlp\.(3|linear_2|c_proj)\.": ".mlp.fc2.",
    r"^heads\.pre_logits\.": "pre_logits.fc.",
    r"^heads\.(head\.)?": "head.",
    # Users' own.
    r"^(fc|classifier)\.": "head.",
}
# These tensors serve pre-training or a head of several layers, or are recomputed on loading.
_NOT_NEEDED = re.compile(
    r"(mask_token|masked_embed|decoder\w*|head\.(\d+|mlp|last_layer\w*)|(dino|ibot|lm)_head"
    r"|proj(ectors?|ection_head)?|predictor|criterion|loss\w*|local_cls_norm|rope_embed)(?=\.|$)"
)
# Each pattern matches a tensor that only one family has. The first match decides.
_FAMILY_MARKERS = {
    r"storage_tokens|rope_embed\.periods": "dinov3",
    r"register_tokens": "dinov2",
    r"(ln|norm)_pre\.weight": "clip",
    r"attn_pool\.latent": "siglip",
    r"conv_proj\.weight": "torchvision",
    r"decoder_pred\.weight": "mae",
}
_IMAGENET: dict[str, Any] = {**NORMALISATIONS["imagenet"], "interpolation": "bicubic"}
_WHOLE_IMAGE = {"center_crop": 1.0, "resize": "squash"}
_PREPROCESSING: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("dino", "dinov2", "mae"), _IMAGENET),
    "dinov3": _IMAGENET | _WHOLE_IMAGE | {"interpolation": "bilinear"},
    "clip": {**NORMALISATIONS["clip"], "interpolation": "bicubic", "center_crop": 1.0},
    "siglip": {"interpolation": "bicubic", **_WHOLE_IMAGE},
    "torchvision": _IMAGENET | {"interpolation": "bilinear"},
}
_SATELLITE = {"mean": (0.430, 0.411, 0.296), "std": (0.213, 0.156, 0.143)}
_AUTHORS_FILE = re.compile(r"(dinov[23])_vit\w+_pretrain(_sat493m)?")
_LICENCES = {"dinov2": "apache-2.0", "dinov3": "dinov3-license"}
_SIDE_WITHOUT_POSITIONS = 256


class Bare(WeightFormat):
    """The fallback format, whose settings are inferred from the tensors."""

    def detect(self, file: Path) -> bool:
        """Accept any file, since this format is tried last."""
        return True

    def open(self, name: str, file: Path, hints: Mapping[str, Any]) -> Source:
        """Infer the settings from the shapes, then from `hints`, then from the family."""
        saved = read_state_dict(file, hints)
        if any("embeddings.patch_embedding" in key for key in saved.tensors):
            raise UserError(f"{name} is from transformers, and needs its config.json beside it.")
        inner = {re.sub(r"^head\.fc\.", "head.", key): t for key, t in saved.tensors.items()}
        if "ln_pre.weight" in inner and "proj" in inner:  # OpenCLIP's
            inner[PROJECTION] = inner.pop("proj").T
        tensors, notes = rename_tensors(inner)
        _require_a_vit(name, tensors)
        family = _family_of(saved.tensors, tensors, is_teacher="teacher" in saved.prefix)
        # A zero-shot head has a zero bias too, but its size is rarely a multiple of 128.
        if is_projection(tensors) and not len(tensors["head.weight"]) % 128:
            notes += take_projection(tensors)
        if "head.weight" not in tensors:
            notes += _take_sibling_head(tensors, saved.siblings)
        if "head.weight" in tensors and tensors.pop(PROJECTION, None) is not None:
            notes += dropped_note([PROJECTION])
        model = _settings_from_shapes(tensors)
        model |= _position_settings(
            name, tensors, model, saved.tensors.get("rope_embed.periods"), hints
        )
        model |= _guessed_settings(name, model, family, saved.tensors, hints)

        published = _AUTHORS_FILE.match(file.name)
        data = _PREPROCESSING.get(family or "", {})
        if published and published[2]:
            data = data | _SATELLITE
        licence = hub_licence_fields(published and _LICENCES[published[1]])
        origin = Origin(name=public_name(name), family=family, licence=licence)
        card = make_card(name, model, data, None, origin)
        card.is_normalisation_known = family is not None
        unknown_gelu = (
            f"{name} doesn't say which GELU it was trained with. Set model.gelu: quick for "
            "OpenAI's CLIP, MetaCLIP and the models named quickgelu, and exact for LAION's others."
        )
        return Source(
            name,
            card,
            tensors.copy,
            assumptions=_describe_assumptions(name, card.model),
            notes=saved.notes + notes,
            is_pool_guessed=True,
            unknown_gelu=unknown_gelu if family == "clip" and "gelu" not in hints else "",
            is_averaged=saved.is_averaged,
        )


def rename_tensors(saved: Tensors) -> tuple[Tensors, list[str]]:
    """Return the tensors that a classifier needs under vitscale's names, and lines for the log."""
    tensors, notes = {}, []
    for name, tensor in saved.items():
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    for name in list(tensors):
        if ".fc1_g." in name:
            halves = tensors.pop(name), tensors.pop(name.replace("fc1_g", "fc1_x"))
            tensors[name.replace("fc1_g", "fc1")] = torch.cat(halves)
        elif name.endswith("qkv.bias_mask"):  # DINOv3 multiplies the keys' bias by 0.
            del tensors[name]
            q, _, v = tensors.pop(name.removesuffix("_mask")).chunk(3)
            tensors[name.replace("qkv.bias_mask", "q_bias")] = q
            tensors[name.replace("qkv.bias_mask", "v_bias")] = v
    for name in {"cls_token", "pos_embed"} & tensors.keys():
        tensors[name] = tensors[name].reshape(1, -1, tensors[name].shape[-1])

    layers = {name.rpartition(".")[0] for name in tensors if name.startswith("head.")}
    layer = layers.pop() if len(layers) == 1 else ""
    if re.fullmatch(r"head\.\d+", layer):
        tensors = {name.replace(f"{layer}.", "head."): t for name, t in tensors.items()}
        notes.append(f"moved    {layer} to head, as if only dropout came before it")
    unneeded = {name: match[0] for name in tensors if (match := _NOT_NEEDED.match(name))}
    kept = {name: tensor for name, tensor in tensors.items() if name not in unneeded}
    return kept, notes + dropped_note(unneeded.values())


def _take_sibling_head(tensors: Tensors, siblings: Mapping[str, Tensor]) -> list[str]:
    """Use a lone Linear beside the backbone as the head, as fine-tuning scripts often save it."""
    layers = {name.rpartition(".")[0] for name in siblings if not re.match("criterion|loss", name)}
    layer = layers.pop() if len(layers) == 1 else ""
    if not re.fullmatch(r"(head|fc|classifier|linear)(\.\d+)?", layer):
        return []
    weight = siblings.get(f"{layer}.weight")
    if weight is None or weight.shape[1:] != tensors["patch_embed.proj.weight"].shape[:1]:
        return []
    tensors |= {
        name.replace(layer, "head"): t for name, t in siblings.items() if name.startswith(layer)
    }
    return [f"kept     {layer} after all, as the head"]


def is_projection(tensors: Tensors) -> bool:
    """Return whether the head is CLIP's projection, which timm stores with a bias of zeros."""
    is_there = {"norm_pre.weight", "head.bias", "head.weight"} <= tensors.keys()
    return is_there and bool(tensors["head.weight"].any() and not tensors["head.bias"].any())


def take_projection(tensors: Tensors) -> list[str]:
    """Rename the head to the projection, in place. Return a line for the log."""
    tensors[PROJECTION] = tensors.pop("head.weight")
    del tensors["head.bias"]
    return ["moved    head to projection, since it is CLIP's and no classifier"]


def fold_register_positions(tensors: Tensors, has_class_token: bool) -> None:
    """Add the registers' positions, which timm may store, into the registers themselves."""
    table, start = tensors["pos_embed"].float(), int(has_class_token)
    end = start + tensors["reg_token"].shape[1]
    tensors["reg_token"] = tensors["reg_token"] + table[:, start:end]
    tensors["pos_embed"] = torch.cat([table[:, :start], table[:, end:]], dim=1)


def _require_a_vit(name: str, tensors: Tensors) -> None:
    if not {"patch_embed.proj.weight", "blocks.0.attn.qkv.weight"} <= tensors.keys():
        raise UserError(f"{name} holds no ViT that vitscale knows. It has {listed(tensors, 3)}.")
    unknown = [key for key in tensors if not _KNOWN_NAMES.fullmatch(key)]
    if PROJECTION in tensors and "norm_pre.weight" not in tensors:
        unknown.append(PROJECTION)
    kernel = tensors["patch_embed.proj.weight"].shape
    refuse_features(
        name,
        {
            "a distillation token": "dist_token" in tensors,
            "a norm before its blocks and attention pooling, as the Perception Encoder, whose RoPE "
            "no tensor shows": {"norm_pre.weight", "attn_pool.latent"} <= tensors.keys(),
            f"unexpected tensors: {listed(unknown)}": unknown,
            f"a patch embedding of shape {tuple(kernel)}, which is not for square patches of "
            "3 channels": kernel[1:] != (3, kernel[-1], kernel[-1]),
        },
    )
    if missing := {f"blocks.0.mlp.fc{n}.weight" for n in "12"} - tensors.keys():
        raise UserError(f"{name} lacks tensors, so it can't be loaded: {listed(missing)}.")


def _family_of(saved: Tensors, tensors: Tensors, is_teacher: bool) -> str | None:
    for marker, family in _FAMILY_MARKERS.items():
        if any(re.fullmatch(marker, name) for name in saved):
            return family
    if "blocks.0.ls1.gamma" in tensors:
        if "pos_embed" not in tensors:
            return "dinov3"
        if "mask_token" in saved or tensors["pos_embed"].shape[1] in (37**2, 37**2 + 1):
            return "dinov2"
    return "dino" if is_teacher else None


def _settings_from_shapes(tensors: Tensors) -> dict[str, Any]:
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    hidden = tensors["blocks.0.mlp.fc2.weight"].shape[1]
    has_qv_bias = "blocks.0.attn.q_bias" in tensors
    if "head.weight" in tensors:
        tensors.setdefault("head.bias", torch.zeros(len(tensors["head.weight"])))
    return {
        "patch_size": patch,
        "depth": len({key.split(".")[1] for key in tensors if key.startswith("blocks.")}),
        "width": width,
        "mlp": "swiglu" if len(tensors["blocks.0.mlp.fc1.weight"]) == 2 * hidden else "gelu",
        "mlp_size": hidden,
        "num_classes": len(tensors.get("head.weight", ())),
        "pre_logits": "pre_logits.fc.weight" in tensors,
        "projection": len(tensors.get(PROJECTION, ())) or None,
        "class_token": "cls_token" in tensors,
        "registers": tensors["reg_token"].shape[1] if "reg_token" in tensors else 0,
        "pre_norm": "norm_pre.weight" in tensors,
        "fc_norm": "fc_norm.weight" in tensors,
        "patch_bias": "patch_embed.proj.bias" in tensors,
        "qkv_bias": "qv" if has_qv_bias else "blocks.0.attn.qkv.bias" in tensors,
        "proj_bias": "blocks.0.attn.proj.bias" in tensors,
        "qk_norm": "blocks.0.attn.q_norm.weight" in tensors,
        "layer_scale": 1e-4 if "blocks.0.ls1.gamma" in tensors else None,
    }


def _position_settings(
    name: str,
    tensors: Tensors,
    model: dict[str, Any],
    periods: Tensor | None,
    hints: Mapping[str, Any],
) -> dict[str, Any]:
    """Infer the kind of positions and the input size. `periods` are RoPE's, if they are stored."""
    patch, has_token, registers = model["patch_size"], model["class_token"], model["registers"]
    if "pos_embed" not in tensors:
        is_dinov3 = registers == 4 and model["layer_scale"] and not model["fc_norm"]
        if periods is None and not is_dinov3 and hints.get("positions") != "rope":
            raise NeedsModelSetting(
                f"{name} has no pos_embed. If it has DINOv3's RoPE, set model.positions to rope. "
                "vitscale has no other, such as those of timm's _rope_ models."
            )
        side = _SIDE_WITHOUT_POSITIONS // patch * patch
        return {
            "positions": "rope",
            "image_size": side,
            **_rope_settings(name, periods, model["width"], hints),
        }

    # The user's size is taken if its patch count fits the table. Otherwise the grid must be square.
    rows = tensors["pos_embed"].shape[1]
    extras = (has_token, 0, has_token + registers)  # The possible counts of rows for no patch.
    asked = image_sides(hints["image_size"]) if "image_size" in hints else None
    sizes = filter(None, (asked, (math.isqrt(rows) * patch,) * 2))
    for height, width in sizes:
        if (extra := rows - (height // patch) * (width // patch)) in extras:
            if extra > has_token:
                fold_register_positions(tensors, has_token)
            is_uneven = bool(height % patch or width % patch)
            fields = {"image_size": (height, width), "drop_remainder": is_uneven}
            return fields | {"class_position": bool(extra) or not has_token}
    raise UserError(
        f"{name} has {rows:,} positions for patches of {patch} px, which form no square. Set "
        "model.image_size to the HEIGHTxWIDTH that it was trained at. To use it at another size, "
        "export it first."
    )


def _rope_settings(
    name: str, periods: Tensor | None, width: int, hints: Mapping[str, Any]
) -> dict[str, Any]:
    """Recover RoPE's base and the head count from the stored periods, which may be in bf16."""
    if periods is None:
        return {"rope_base": hints.get("rope_base", 100)}
    periods, exponents = periods.float(), torch.arange(len(periods)) / len(periods)
    fitted = float(periods[-1] ** (1 / exponents[-1]))
    bases = (b for b in (100, fitted) if periods.allclose(b**exponents, rtol=0.01))
    base = next(bases, None)
    refuse_features(name, {"RoPE periods that are not powers of one base": not base})
    return {"rope_base": base, "heads": width // (4 * len(periods))}


def _guessed_settings(
    name: str, model: dict[str, Any], family: str | None, saved: Tensors, hints: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the settings that no shape shows, from `hints` or from the family's defaults."""
    size = size_name(model["depth"], model["width"], model["mlp"])
    given = hints.get("heads") if hints.get("width", model["width"]) == model["width"] else None
    if not (heads := model.get("heads") or given or (size and SIZES[size]["heads"])):
        raise NeedsModelSetting(
            f"{name} doesn't say how many attention heads it has. Set model.heads."
        )
    # timm's DINOv3 classifies from the mean, and the authors' code has no head.
    is_mean = (
        model["fc_norm"]
        or not model["class_token"]
        or (family == "dinov3" and model["num_classes"])
    )
    pool = "mean" if is_mean else "token"
    is_plain_dinov2 = family == "dinov2" and not model["registers"] and "mask_token" in saved
    usual = {"gelu": "exact", "norm_eps": FAMILIES.get(family or "", {}).get("norm_eps", 1e-6)}
    return {
        **{field: hints.get(field, value) for field, value in usual.items()},
        "heads": heads,
        "pool": "attention" if "attn_pool.latent" in saved else pool,
        "antialias_positions": not is_plain_dinov2,
    }


def _describe_assumptions(name: str, model: ModelConfig) -> str:
    parts = [f"{model.heads} heads"]
    if model.mlp == "gelu":
        parts.append(f"{model.gelu} GELU")
    parts += [f"norm_eps {model.norm_eps:g}", f"{model.pool} pooling"]
    if model.positions == "rope":
        parts.append(f"DINOv3's RoPE with base {model.rope_base:g}")
    else:
        parts.append("a grid of {}x{}".format(*model.grid))
    if model.classes:
        parts.append(f"a {model.activation} head")
    return (
        f"{name} has no config.json, so it is taken to have {', '.join(parts)}. Set "
        f"the model settings that differ."
    )
