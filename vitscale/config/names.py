"""Translate between model names, ours or timm's, and the sizes that they stand for."""

import re
from collections.abc import Sized
from typing import Any

from vitscale.errors import UserError

SIZES: dict[str, dict[str, Any]] = {
    "Ti": {"depth": 12, "width": 192, "heads": 3},
    "S": {"depth": 12, "width": 384, "heads": 6},
    "B": {"depth": 12, "width": 768, "heads": 12},
    "L": {"depth": 24, "width": 1024, "heads": 16},
    "H": {"depth": 32, "width": 1280, "heads": 16},
    "g": {"depth": 40, "width": 1408, "heads": 16, "mlp_size": 6144},
    "G": {"depth": 48, "width": 1664, "heads": 16, "mlp_size": 8192},
    "So400m": {"depth": 27, "width": 1152, "heads": 16, "mlp_size": 4304},
    "g-opt": {"depth": 40, "width": 1536, "heads": 16},
    "g-DINOv2": {"depth": 40, "width": 1536, "heads": 24, "mlp": "swiglu"},
    "S+": {"depth": 12, "width": 384, "heads": 6, "mlp": "swiglu", "mlp_size": 1536},
    "H+": {"depth": 32, "width": 1280, "heads": 20, "mlp": "swiglu", "mlp_size": 5120},
    "7B": {"depth": 40, "width": 4096, "heads": 32, "mlp": "swiglu", "mlp_size": 8192},
    "iGPT-S": {"depth": 24, "width": 512, "heads": 8},
    "iGPT-M": {"depth": 36, "width": 1024, "heads": 8},
    "iGPT-L": {"depth": 48, "width": 1536, "heads": 16},
}
# The settings in which each family differs from the plain ViT.
FAMILIES: dict[str, dict[str, Any]] = {
    "deit3": {"layer_scale": 1e-6, "class_position": False},
    "dinov2": {"layer_scale": 1e-5},
    "dinov3": {"layer_scale": 1e-5, "positions": "rope", "registers": 4, "norm_eps": 1e-5},
    "clip": {"pre_norm": True, "patch_bias": False, "norm_eps": 1e-5},
    "siglip": {"pool": "attention", "gelu": "tanh"},
}
RESNETS = {
    "R26": (2, 2, 2, 2),
    "R50": (3, 4, 6, 3),
    "R101": (3, 4, 23, 3),
    "R152": (3, 8, 36, 3),
    "R200": (3, 24, 36, 3),
}
SET_BY_NAME = (
    "patch_size",
    "depth",
    "width",
    "heads",
    "mlp",
    "mlp_size",
    "resnet_stages",
    "resnet_width",
)
_TIMM_SIZES = {
    "tiny": "Ti",
    "small": "S",
    "base": "B",
    "large": "L",
    "huge": "H",
    "giant": "g",
    "gigantic": "G",
    "so400m": "So400m",
    "giantopt": "g-opt",
    "small_plus": "S+",
    "huge_plus": "H+",
    "7b": "7B",
}
# For each ending of a timm name, this gives the family and any further settings.
_TIMM_ENDINGS: dict[str, tuple[str, dict[str, Any]]] = {
    "": ("", {}),
    "_dinov2": ("dinov2", {"image_size": 518}),
    "_reg4_dinov2": ("dinov2", {"image_size": 518, "registers": 4, "class_position": False}),
    "_dinov3": ("dinov3", {"image_size": 256, "qkv_bias": False}),
    "_dinov3_qkvb": ("dinov3", {"image_size": 256, "qkv_bias": "qv"}),
    "_clip": ("clip", {}),
    "_clip_quickgelu": ("clip", {"gelu": "quick"}),
    "_siglip": ("siglip", {}),
}
_TIMM_NAME = re.compile(
    rf"(vit|deit|deit3)_({'|'.join(_TIMM_SIZES)})_(?:patch|r(26|50)_s)([1-9]\d*)"
    rf"({'|'.join(_TIMM_ENDINGS)})(?:_(\d+))?(\.\w+)?"
)


def fields_of_timm_name(name: object) -> dict[str, Any]:
    """Return the settings that a timm name such as vit_large_patch16_224 implies, if it is one."""
    if not (match := _TIMM_NAME.fullmatch(str(name))):
        return {}
    start, size, resnet, patch, ending, side, tag = match.groups()
    if tag:
        raise UserError(f"{name} names pre-trained weights. Give them as --init timm/{name}.")
    family, fields = _TIMM_ENDINGS[ending]
    size = "g-DINOv2" if (size, family) == ("giant", "dinov2") else _TIMM_SIZES[size]
    fields = FAMILIES.get(family or start, {}) | fields
    if side:
        fields["image_size"] = int(side)
        if family and int(side) % int(patch):
            fields["drop_remainder"] = True
    ours = f"R{resnet}+{size}/{patch}" if resnet else f"{size}/{patch}"
    return {"name": ours, **fields} if "image_size" in fields else {}


def with_timm_name_expanded(fields: dict[str, Any]) -> dict[str, Any]:
    implied = fields_of_timm_name(fields.get("name"))
    return implied | fields | {"name": implied["name"]} if implied else fields


def sizes_of(name: object) -> dict[str, Any]:
    """Return the sizes of a ViT (B/16), a hybrid (R50+B/16) or a BiT ResNet (R50x1)."""
    resnet = re.fullmatch(r"(R\d+)x([1-9])", re.sub(r"^resnetv2_(.*)_bit$", r"R\1", str(name)))
    if resnet and resnet[1] in RESNETS:
        return {"depth": 0, "resnet_stages": RESNETS[resnet[1]], "resnet_width": int(resnet[2])}
    vit = re.fullmatch(r"(?:(R\d+)\+)?(?:ViT-)?([\w+-]+)/(\d+)", str(name))
    if not vit or vit[2] not in SIZES or vit[1] not in (None, *RESNETS):
        raise UserError(
            f"Unknown name {name!r}. Give a size ({', '.join(SIZES)}) and a patch, as in B/16; "
            "a hybrid, as in R50+B/16; a ResNet, as in R50x1; or timm's name for one of these."
        )
    sizes: dict[str, Any] = {**SIZES[vit[2]], "patch_size": int(vit[3])}
    if vit[1]:  # For a finer grid, the paper moves the last stage's units into the third.
        stages = RESNETS[vit[1]]
        sizes["resnet_stages"] = stages if int(vit[3]) >= 32 else (*stages[:2], sum(stages[2:]))
    return sizes


def name_for(sizes: dict[str, Any]) -> str:
    """Return the nearest name for a model that came without one."""
    units = sum(sizes.get("resnet_stages", ()))
    resnet = next((name for name, stages in RESNETS.items() if sum(stages) == units), "R50")
    if not sizes["depth"]:
        return f"{resnet}x{min(9, max(1, round(sizes['resnet_width'])))}"
    size = size_name(
        sizes["depth"], sizes["width"], sizes.get("mlp", "gelu"), bool(sizes.get("palette"))
    )
    size = size or "B"
    return (f"{resnet}+" if units else "") + f"{size}/{sizes['patch_size']}"


def stride_of(resnet_stages: Sized) -> int:
    """Return a ResNet's stride: 4 for the root, times 2 for each stage after the first."""
    return 2 ** (1 + len(resnet_stages)) if resnet_stages else 1


def size_name(depth: int, width: int, mlp: str, has_palette: bool = False) -> str | None:
    """Return the name of this size. iGPT's are not for a ViT, whose heads would be narrower."""
    alike = [name for name, s in SIZES.items() if (s["depth"], s["width"]) == (depth, width)]
    alike = [name for name in alike if has_palette or not name.startswith("iGPT")]
    return min(alike, key=lambda name: SIZES[name].get("mlp", "gelu") != mlp, default=None)


def usual_mlp_size(width: int, mlp: str, ratio: float = 4) -> int:
    """Return the MLP's default hidden size. SwiGLU has three matrices, so it gets two thirds."""
    size = int(width * ratio)
    return (2 * size // 3 + 7) // 8 * 8 if mlp == "swiglu" else size
