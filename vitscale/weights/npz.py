"""Reads Google's .npz files, from vision_transformer and big_vision."""

import math
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vitscale.config.names import stride_of
from vitscale.errors import UserError
from vitscale.weights.formats import WeightFormat, make_card, refuse_features
from vitscale.weights.sources import Source, Tensors, listed

_MODULES_OUTSIDE_BLOCKS = {
    "embedding": "patch_embed.proj",
    "Transformer/encoder_norm": "norm",
    "pre_logits": "pre_logits.fc",
    "head": "head",
    "conv_root": "patch_embed.backbone.stem.conv",
    "gn_root": "patch_embed.backbone.stem.norm",
}
_PLAIN_TENSORS = {
    "cls": "cls_token",
    "pos_embedding": "pos_embed",
    "Transformer/posembed_input/pos_embedding": "pos_embed",
}
# The two code bases number a block's modules differently.
_BLOCK_MODULES = {
    r"LayerNorm_0": "norm1",
    r"LayerNorm_[12]": "norm2",
    r"MultiHeadDotProductAttention_\d/out": "attn.proj",
    r"MultiHeadDotProductAttention_\d/query": "attn.q",
    r"MultiHeadDotProductAttention_\d/key": "attn.k",
    r"MultiHeadDotProductAttention_\d/value": "attn.v",
    r"MlpBlock_\d/Dense_0": "mlp.fc1",
    r"MlpBlock_\d/Dense_1": "mlp.fc2",
}
_PARTS = {"kernel": "weight", "scale": "weight", "bias": "bias"}
_SIDE_WITHOUT_POSITIONS = 224


class Npz(WeightFormat):
    def detect(self, file: Path) -> bool:
        return file.suffix.lower() == ".npz"

    def open(self, name: str, file: Path, hints: Mapping[str, Any]) -> Source:
        return _open_npz(name, file)


def _open_npz(name: str, file: Path) -> Source:
    stored = {re.sub(r"^(opt/target|params)/", "", key): key for key in _keys(file)}
    unknown = [
        key for key in stored if not _vitscale_name(key) and not key.startswith(("opt/", "chrono/"))
    ]
    refuse_features(name, {f"unexpected tensors: {listed(unknown)}": unknown})
    keys = {new_name: key for short, key in stored.items() if (new_name := _vitscale_name(short))}

    def shape(new_name: str) -> tuple[int, ...]:
        return _array(file, keys[new_name]).shape

    patch, _, _, width = shape("patch_embed.proj.weight")
    units = Counter(key.split(".")[3] for key in keys if key.endswith(".conv1.weight"))
    stages = [units[stage] for stage in sorted(units)]
    refuse_features(
        name, {"a ResNet root with no stages": "conv_root/kernel" in stored and not stages}
    )
    patch *= stride_of(stages)
    has_token, is_learned = "cls_token" in keys, "pos_embed" in keys
    side = math.isqrt(shape("pos_embed")[1]) if is_learned else _SIDE_WITHOUT_POSITIONS // patch
    rows = shape("pos_embed")[1] if is_learned else 0
    model = {
        "image_size": side * patch,
        "patch_size": patch,
        "depth": len({key.split(".")[1] for key in keys if key.startswith("blocks.")}),
        "width": width,
        "resnet_stages": stages,
        "resnet_width": shape("patch_embed.backbone.stem.conv.weight")[-1] / 64 if stages else 1,
        "heads": shape("blocks.0.attn.q.weight")[1],
        "mlp_size": shape("blocks.0.mlp.fc1.bias")[0],
        "num_classes": shape("head.bias")[0] if "head.bias" in keys else 0,
        "pre_logits": "pre_logits.fc.bias" in keys,
        "pool": "token" if has_token else "mean",
        "positions": "learned" if is_learned else "sincos",
        "class_position": not (has_token and is_learned) or rows > side**2,
        "gelu": "tanh",
    }
    # vision_transformer evaluates on the whole image, scaled to [-1, 1].
    card = make_card(name, model, {"center_crop": 1.0, "resize": "squash"}, None)
    return Source(name, card, partial(_read, file, keys))


def _vitscale_name(key: str) -> str | None:
    """Return vitscale's name for a Flax parameter, or None if it has none."""
    module, _, part = key.rpartition("/")
    if key in _PLAIN_TENSORS or part not in _PARTS:
        return _PLAIN_TENSORS.get(key)
    if module in _MODULES_OUTSIDE_BLOCKS:
        return f"{_MODULES_OUTSIDE_BLOCKS[module]}.{_PARTS[part]}"
    if unit := re.fullmatch(r"block(\d)/unit(\d+)/(conv|gn)([123]|_proj)", module):
        kind = "conv" if unit[3] == "conv" else "norm"
        layer = f"downsample.{kind}" if unit[4] == "_proj" else kind + unit[4]
        prefix = f"stages.{int(unit[1]) - 1}.blocks.{int(unit[2]) - 1}"
        return f"patch_embed.backbone.{prefix}.{layer}.{_PARTS[part]}"
    for pattern, new_name in _BLOCK_MODULES.items():
        if match := re.fullmatch(rf"Transformer/encoderblock_(\d+)/{pattern}", module):
            return f"blocks.{match[1]}.{new_name}.{_PARTS[part]}"
    return None


def _read(file: Path, keys: dict[str, str]) -> Tensors:
    """Read the tensors in torch's layout.

    Flax's kernels are (inputs, outputs), and those of attention have an axis for the heads.
    """
    tensors = {}
    for name, key in keys.items():
        tensor = torch.from_numpy(_array(file, key))
        if name.startswith("patch_embed.") and key.endswith("kernel"):
            tensor = tensor.permute(3, 2, 0, 1)
        elif key.endswith("kernel"):
            tensor = (tensor.flatten(0, -2) if "attn.proj" in name else tensor.flatten(1)).T
        elif key.endswith(("bias", "scale")):
            tensor = tensor.flatten()
        tensors[name] = tensor
    for name in [name for name in tensors if ".attn.q." in name]:
        parts = [name.replace(".q.", f".{part}.") for part in "qkv"]
        if all(part in tensors for part in parts):
            tensors[name.replace(".q.", ".qkv.")] = torch.cat([tensors.pop(part) for part in parts])
    return tensors


def _keys(file: Path) -> list[str]:
    with _opened(file) as arrays:
        return list(arrays)


def _array(file: Path, key: str) -> np.ndarray:
    with _opened(file) as arrays:
        array = arrays[key]
    # numpy has no bfloat16, so big_vision's are stored as two raw bytes.
    is_bf16 = array.dtype == np.dtype("V2")
    return (array.view("<u2").astype("<u4") << 16).view("<f4") if is_bf16 else array


@contextmanager
def _opened(file: Path) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with np.load(file, allow_pickle=False) as arrays:
            yield arrays
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Can't read {file} as an .npz of plain arrays: {error}") from error
