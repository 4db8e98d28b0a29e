"""Reads and writes the tensors and settings of transformers' ImageGPT."""

import re
from typing import Any

import torch

from vitscale.config import ModelConfig
from vitscale.config.model import Size
from vitscale.errors import UserError
from vitscale.weights.formats import refuse_features
from vitscale.weights.sources import Tensors, listed, shapes_of
from vitscale.weights.transformers_families import GELUS, Settings

MODEL_TYPE = "imagegpt"
PROCESSOR_TYPE = "ImageGPTImageProcessor"

_DEFAULTS: Settings = {
    "vocab_size": 513, "n_positions": 1024, "n_embd": 512, "n_layer": 24, "n_head": 8,
    "n_inner": None, "activation_function": "quick_gelu", "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
}  # fmt: skip
_NAMES = {
    "patch_embed": "wte", "pos_embed": "wpe.weight", "blocks": "h", "norm1": "ln_1",
    "norm2": "ln_2", "norm": "ln_f", "qkv": "c_attn", "proj": "c_proj", "fc1": "c_fc",
    "fc2": "c_proj", "pixel_head": "lm_head", "head": "score",
}  # fmt: skip
_MASKS = re.compile(r"h\.\d+\.attn\.(masked_)?bias")  # Older files hold the causal mask too.

_USAGE = """\
import torch
from PIL import Image
from transformers import ImageGPTImageProcessor, {kind}

model = {kind}.from_pretrained("FOLDER")  # or "ORG/NAME"
processor = ImageGPTImageProcessor.from_pretrained("FOLDER")
ids = processor(Image.open("photo.jpg").convert("RGB"), return_tensors="pt").input_ids
{shift}outputs = model(ids)
"""
_SHIFT = "ids = torch.cat([torch.tensor([[{start}]]), ids[:, :-1]], dim=1)  # the start token\n"


def _their_name(name: str) -> str:
    return ".".join(_NAMES.get(part, part) for part in name.split("."))


def _is_transposed(name: str, tensor: torch.Tensor) -> bool:
    """Return whether it is a matrix of GPT-2's Conv1D, which holds (inputs, outputs)."""
    return name.startswith("blocks.") and tensor.ndim == 2


def without_prefix(saved: Tensors) -> Tensors:
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in saved.items()}
    return {name: tensor for name, tensor in tensors.items() if not _MASKS.fullmatch(name)}


def model_settings(
    name: str, given: Settings, tensors: Tensors, palette: Any, size: Size
) -> Settings:
    """Return the `model.` settings, from config.json and the processor's palette and size."""
    config = _DEFAULTS | given
    if not palette:
        raise UserError(
            f"{name} has no palette. Put the preprocessor_config.json with its `clusters` beside "
            "the weights."
        )
    activation, colours = config["activation_function"], config["vocab_size"] - 1
    refuse_features(
        name,
        {
            f"the activation {activation}": activation not in GELUS,
            "cross-attention": config.get("add_cross_attention"),
            "attention logits with another scale": not config["scale_attn_weights"]
            or config.get("scale_attn_by_inverse_layer_idx"),
            f"{len(palette)} clusters for {colours} colours": len(palette) != colours,
            f"{config['n_positions']:,} positions, but a processor for {size[0]}x{size[1]} px": (
                size[0] * size[1] != config["n_positions"]
            ),
        },
    )

    def has_biases(ending: str) -> bool:  # iGPT has none, so transformers' are usually 0.
        return any(t.any() for n, t in tensors.items() if re.search(rf"{ending}\.bias$", n))

    classes = len(tensors.get("score.weight", ()))
    return {
        "image_size": size,
        "patch_size": 1,
        "depth": config["n_layer"],
        "width": config["n_embd"],
        "heads": config["n_head"],
        "mlp_size": config["n_inner"],
        "gelu": GELUS[activation],
        "norm": "rms",
        "norm_eps": config["layer_norm_epsilon"],
        "qkv_bias": has_biases("c_attn"),
        "proj_bias": has_biases("(c_proj|c_fc)"),
        "pool": "mean",
        "causal": True,
        "palette": colours,
        # transformers' classifier is given the processor's numbers as they are.
        "start_token": config.get("start_token", not classes),
        "pixel_head": "lm_head.weight" in tensors,
        "num_classes": classes,
    }


def our_tensors(name: str, saved: Tensors, palette: Any, model: ModelConfig) -> Tensors:
    left = saved | {"palette": torch.tensor(palette, dtype=torch.float32)}
    if model.classes:
        left["score.bias"] = torch.zeros(model.classes)
    names = {ours: _their_name(ours) for ours in shapes_of(model)}
    if missing := set(names.values()) - left.keys():
        raise UserError(f"{name} lacks tensors, so it can't be loaded: {listed(missing)}.")
    tensors = {ours: left.pop(theirs) for ours, theirs in names.items()}
    unexpected = [n for n, tensor in left.items() if not n.endswith(".bias") or tensor.any()]
    refuse_features(name, {f"unexpected tensors: {listed(unexpected)}": unexpected})
    tensors["pos_embed"] = tensors["pos_embed"][None]
    tensors["patch_embed.weight"] = tensors["patch_embed.weight"][: model.pixel_vocabulary]
    return {n: t.T if _is_transposed(n, t) else t for n, t in tensors.items()}


def refuse_what_it_lacks(model: ModelConfig) -> None:
    needed = {
        "causal": True, "norm": "rms", "positions": "learned", "mlp": "gelu", "pool": "mean",
        "qk_norm": False, "layer_scale": None, "pre_norm": False, "final_norm": True,
        "fc_norm": False,
    }  # fmt: skip
    others = [field for field, value in needed.items() if getattr(model, field) != value]
    if others := others + ["qkv_bias"] * (model.qkv_bias == "qv"):
        raise UserError(
            f"transformers' ImageGPT can't express model.{others[0]} {getattr(model, others[0])}. "
            "Use vitscale.load_model."
        )
    if model.classes:
        raise UserError(
            "ImageGPT's classifier in transformers has no bias and takes no start token. Add "
            "--headless for the backbone alone, or use the whole model through vitscale.load_model."
        )


def their_files(state: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
    """Return the tensors to save and config.json. The palette goes into the processor instead."""
    whole = model.model_copy(update={"qkv_bias": True, "proj_bias": True, "start_token": True})
    tensors = {name: torch.zeros(shape) for name, shape in shapes_of(whole).items()}
    for name, tensor in state.items():
        tensors[name][: len(tensor)] = tensor
    del tensors["palette"]
    tensors["pos_embed"] = tensors["pos_embed"][0]
    saved = {}
    for name, tensor in tensors.items():
        prefix = "transformer." if model.pixel_head and name != "pixel_head.weight" else ""
        stored = tensor.T.contiguous() if _is_transposed(name, tensor) else tensor
        saved[prefix + _their_name(name)] = stored
    config = {
        "model_type": MODEL_TYPE,
        "architectures": [_class_of(model)],
        "vocab_size": whole.pixel_vocabulary,
        "n_positions": model.patches,
        "n_embd": model.width,
        "n_layer": model.depth,
        "n_head": model.heads,
        "n_inner": model.mlp_width,
        "activation_function": next(act for act, gelu in GELUS.items() if gelu == model.gelu),
        "layer_norm_epsilon": model.norm_eps,
        "tie_word_embeddings": False,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0),
        "start_token": model.start_token,
    }
    return saved, config


def usage(model: ModelConfig) -> str:
    shift = _SHIFT.format(start=model.palette) if model.start_token else ""
    return _USAGE.format(kind=_class_of(model), shift=shift)


def _class_of(model: ModelConfig) -> str:
    return "ImageGPTForCausalImageModeling" if model.pixel_head else "ImageGPTModel"
