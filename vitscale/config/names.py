"""What a model's name stands for."""

import re
from collections.abc import Sized
from typing import Any

from vitscale.errors import UserError

SIZES = {
    "Ti": {"depth": 12, "width": 192, "heads": 3},
    "S": {"depth": 12, "width": 384, "heads": 6},
    "B": {"depth": 12, "width": 768, "heads": 12},
    "L": {"depth": 24, "width": 1024, "heads": 16},
    "H": {"depth": 32, "width": 1280, "heads": 16},
    "g": {"depth": 40, "width": 1408, "heads": 16, "mlp_size": 6144},
    "G": {"depth": 48, "width": 1664, "heads": 16, "mlp_size": 8192},
}
RESNETS = {
    "R26": (2, 2, 2, 2),
    "R50": (3, 4, 6, 3),
    "R101": (3, 4, 23, 3),
    "R152": (3, 8, 36, 3),
    "R200": (3, 24, 36, 3),
}
SET_BY_NAME = ("patch_size", "depth", "width", "heads", "mlp_size", "resnet_stages", "resnet_width")
_TIMM_SIZES = {
    **{"tiny": "Ti", "small": "S", "base": "B", "large": "L", "huge": "H"},
    **{"giant": "g", "gigantic": "G"},
}
_TIMM_NAME = re.compile(
    rf"(vit|deit|deit3)_({'|'.join(_TIMM_SIZES)})_(?:patch|r(26|50)_s)(\d+)_(\d+)(\.\w+)?"
)


def fields_of_timm_name(name: object) -> dict[str, Any]:
    """Our name for one such as vit_large_patch16_224, and what else it sets. Others give none."""
    if not (match := _TIMM_NAME.fullmatch(str(name))):
        return {}
    family, size, resnet, patch, side, tag = match.groups()
    if tag:
        raise UserError(f"{name} names pre-trained weights. Give them as --init timm/{name}.")
    ours = f"R{resnet}+" * bool(resnet) + f"{_TIMM_SIZES[size]}/{patch}"
    of_family = {"layer_scale": 1e-6, "class_position": False} if family == "deit3" else {}
    return {"name": ours, "image_size": int(side), **of_family}


def with_timm_name_expanded(fields: dict[str, Any]) -> dict[str, Any]:
    implied = fields_of_timm_name(fields.get("name"))
    return implied | fields | {"name": implied["name"]} if implied else fields


def sizes_of(name: object) -> dict[str, Any]:
    """For a ViT such as B/16, a hybrid such as R50+B/16, or a BiT ResNet such as R50x1."""
    resnet = re.fullmatch(r"(R\d+)x([1-9])", re.sub(r"^resnetv2_(.*)_bit$", r"R\1", str(name)))
    if resnet and resnet[1] in RESNETS:
        return {"depth": 0, "resnet_stages": RESNETS[resnet[1]], "resnet_width": int(resnet[2])}
    vit = re.fullmatch(r"(?:(R\d+)\+)?(?:ViT-)?(\w+)/(\d+)", str(name))
    if not vit or vit[2] not in SIZES or vit[1] not in (None, *RESNETS):
        raise UserError(
            f"Unknown name {name!r}. Give a size ({', '.join(SIZES)}) and a patch, as in B/16; "
            "a hybrid, as in R50+B/16; a ResNet, as in R50x1; or timm's name for one of these."
        )
    sizes: dict[str, Any] = {**SIZES[vit[2]], "patch_size": int(vit[3])}
    if vit[1]:  # for a finer grid, the paper moves the last stage's units into the third
        stages = RESNETS[vit[1]]
        sizes["resnet_stages"] = stages if int(vit[3]) >= 32 else (*stages[:2], sum(stages[2:]))
    return sizes


def name_for(sizes: dict[str, Any]) -> str:
    """The nearest, for a model that came without one."""
    units = sum(sizes.get("resnet_stages", ()))
    resnet = next((name for name, stages in RESNETS.items() if sum(stages) == units), "R50")
    if not sizes["depth"]:
        return f"{resnet}x{min(9, max(1, round(sizes['resnet_width'])))}"
    size = size_name(sizes["depth"], sizes["width"]) or "B"
    return (f"{resnet}+" if units else "") + f"{size}/{sizes['patch_size']}"


def stride_of(resnet_stages: Sized) -> int:
    """The root takes a quarter of each side, and each stage but the first a half."""
    return 2 ** (1 + len(resnet_stages)) if resnet_stages else 1


def size_name(depth: int, width: int) -> str | None:
    return next((n for n, s in SIZES.items() if (s["depth"], s["width"]) == (depth, width)), None)
