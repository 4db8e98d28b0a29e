"""transformers' folders, both ways. transformers itself isn't needed."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from vitscale.config import ModelConfig
from vitscale.config.model import Size
from vitscale.errors import UserError
from vitscale.model import Network
from vitscale.model.network import timm_preprocessing
from vitscale.model.positions import sincos_positions
from vitscale.weights.bare import Bare
from vitscale.weights.card import NORMALISATIONS, ModelCard
from vitscale.weights.equivalents import restated
from vitscale.weights.formats import (
    Converted,
    WeightFormat,
    head_activation,
    make_card,
    problem_type,
    refuse,
)
from vitscale.weights.licences import origin_in
from vitscale.weights.sources import (
    CONFIG,
    PREPROCESSOR,
    PROCESSOR,
    Source,
    Tensors,
    listed,
    read_json,
    shapes_of,
    without_folders,
)
from vitscale.weights.state_dicts import dropping, read_state_dict
from vitscale.weights.timm import Timm, preprocessing_of, timm_lacks
from vitscale.weights.transformers_families import (
    CLIP,
    FAMILIES,
    GELUS,
    DINOv3,
    Family,
    SigLIP,
    ViT,
    features_of,
)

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
        return open_folder(name, read_json(file.with_name(CONFIG)) or {}, file, hints)

    def convert(self, model: Network, card: ModelCard) -> Converted:
        return convert(model, card)

    def holds_pre_logits(self, model: ModelConfig) -> bool:
        """ViTModel calls it the pooler. The classifier has none."""
        return not (model.classes or ViT().lacks(model))

    def usage(self, card: ModelCard) -> str:
        auto = "AutoModelForImageClassification" if card.model.classes else "AutoModel"
        if card.model.projection and not CLIP().lacks(card.model):
            auto = "CLIPVisionModelWithProjection"
        return _USAGE.format(auto=auto)


# Reading.

_FILTERS = {2: "bilinear", 3: "bicubic"}  # by Pillow's numbers
_OF_MAE = {f"image_{field}": list(value) for field, value in NORMALISATIONS["imagenet"].items()}


def open_folder(name: str, whole: dict[str, Any], file: Path, hints: Mapping[str, Any]) -> Source:
    kind = whole["model_type"]
    family = next((each for each in FAMILIES if kind in each.model_types), None)
    is_naflex = kind.startswith("siglip2")
    refuse(
        name,
        {f"the model type {kind}" + ", for images of any size (NaFlex)" * is_naflex: not family},
    )
    assert family
    refuse(name, {"code of its own (auto_map)": whole.get("auto_map")})
    config = (
        family.defaults
        | whole.get("vision_config", whole)
        | (whole.get("vision_config_dict") or {})
    )
    saved = read_state_dict(file, hints)
    if {"ln_pre.weight", "patch_embed.proj.weight"} & saved.tensors.keys():
        return Bare().open(name, file, hints)  # the config beside it is another file's
    decoder = {
        k: t for k, t in saved.tensors.items() if kind == "vit_mae" and k.startswith("decoder.")
    }
    tensors = {family.saved_name(k): t for k, t in saved.tensors.items() if k not in decoder}
    model = _settings(name, family, config, tensors) | {"head_activation": head_activation(whole)}

    processor = read_json(file.with_name(PREPROCESSOR))
    processor = (read_json(file.with_name(PROCESSOR)) or {}).get("image_processor", processor)
    is_ours = "pretrained_cfg" in whole  # as `vitscale export` writes it
    if is_ours:
        data, size = preprocessing_of(name, whole["pretrained_cfg"]), None
    else:
        usual = _OF_MAE if kind == "vit_mae" else {}
        data, size = _preprocessing(name, _with_defaults(processor or usual, family))
    # Given interpolate_pos_encoding, every family runs at the size that its processor states.
    given = processor or {}
    has_size = given.keys() & {"size", "crop_size"} or (given and family.name.startswith("dino"))
    size = size if has_size and given.get("do_resize", True) else None
    if size and size != _sides(config["image_size"]):
        model.setdefault("antialias_positions", False)
    labels = whole.get("id2label") or {}
    origin = origin_in(file.parent, without_folders(name), family.name)
    card = make_card(name, model, data, [labels[n] for n in sorted(labels, key=int)], origin)
    # Models of the type vit have been trained with several.
    card.is_normalisation_known = bool(processor) or is_ours or kind != "vit"

    matches = {key: re.match(rf"({family.unused(card.model)})(?=\.|$)", key) for key in tensors}
    used = {key: tensor for key, tensor in tensors.items() if not matches[key]}
    objective = decoder_settings(config) if decoder else {}
    decoder = decoder and decoder_tensors(name, decoder, card.model, objective["decoder_depth"])
    return Source(
        *(name, card, partial(_under_our_names, name, family, used, card.model)),
        objective=objective,
        read_objective=decoder.copy,
        notes=saved.notes + dropping(match[0] for match in matches.values() if match),
        image_size=size,
        is_averaged=saved.is_averaged,
    )


def _settings(
    name: str, family: Family, config: dict[str, Any], tensors: Tensors
) -> dict[str, Any]:
    patch_sides = set(torch.tensor(config["patch_size"]).view(-1).tolist())
    is_gated = config.get("use_gated_mlp") or config.get("use_swiglu_ffn")
    refuse(
        name,
        {
            f"the activation {config['hidden_act']}": config["hidden_act"] not in GELUS
            and not is_gated,
            "patches that are not square": len(patch_sides) > 1,
            f"{config['num_channels']} input channels": config["num_channels"] != 3,
            **family.obstacles(config, tensors),
        },
    )
    patch = patch_sides.pop()
    return {
        "image_size": config["image_size"],
        "patch_size": patch,
        "drop_remainder": bool((torch.tensor(config["image_size"]) % patch).any()),
        "depth": config["num_hidden_layers"],
        "width": config["hidden_size"],
        "heads": config["num_attention_heads"],
        "mlp_size": config["intermediate_size"],
        "num_classes": len(tensors.get("classifier.weight", ())),
        "gelu": GELUS.get(config["hidden_act"], "exact"),
        "norm_eps": config["layer_norm_eps"],
        **family.settings(config, tensors),
    }


def _under_our_names(name: str, family: Family, saved: Tensors, model: ModelConfig) -> Tensors:
    tensors = family.unpack(saved.copy(), model)
    parts = {ours: family.names(ours, model.mlp) for ours in shapes_of(model)}
    expected = {theirs for several in parts.values() for theirs in several}
    refuse(
        name,
        {f"unexpected tensors: {listed(tensors.keys() - expected)}": tensors.keys() - expected},
    )
    if missing := expected - tensors.keys():
        raise UserError(f"{name} lacks tensors, so it can't be loaded: {listed(missing)}.")
    return {ours: torch.cat([tensors[t] for t in theirs]) for ours, theirs in parts.items()}


def _with_defaults(processor: dict[str, Any], family: Family) -> dict[str, Any]:
    """Those of the processor's class, which need not be the model's."""
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type")
    if kind is None:
        return family.processor | processor
    owners = {"Bit": CLIP, "CLIP": CLIP, "DINOv3": DINOv3, "Siglip": SigLIP}
    owner = next((each for start, each in owners.items() if kind.startswith(start)), ViT)
    return owner.processor | processor | {"image_processor_type": kind}


def _preprocessing(name: str, processor: dict[str, Any]) -> tuple[dict[str, Any], Size]:
    """The `data.` settings, and the size of what the processor gives."""
    size, resample = processor.get("size", 224), processor.get("resample", 2)
    refuse(name, {f"Pillow's resampling filter {resample}": resample not in _FILTERS})
    kind = processor.get("image_processor_type", "")
    keeps_aspect = (
        size.get("shortest_edge") if isinstance(size, dict) else kind.startswith(("Bit", "CLIP"))
    )
    crop = processor.get("crop_size") if processor.get("do_center_crop") else None
    # Their pixels are scaled first, and by default to ours: from 0 to 1.
    scale = (
        255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    )

    def in_our_units(field: str, without: float) -> list[float]:
        value = processor.get(field, 0.5) if processor.get("do_normalize", True) else without
        return [round(v / scale, 12) for v in (value if isinstance(value, list) else [value] * 3)]

    data = {
        "mean": in_our_units("image_mean", without=0),
        "std": in_our_units("image_std", without=1),
        "interpolation": _FILTERS[resample],
        "center_crop": _sides(crop)[0] / _sides(size)[0] if crop else 1.0,
        "resize": "crop" if keeps_aspect else "squash",
    }
    return data, _sides(crop or size)


def _sides(size: Any) -> Size:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return (size, size) if isinstance(size, int) else (size[0], size[1])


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
    vit = ViT()
    left = {vit.saved_name(re.sub(r"^decoder\.(decoder_)?", "", k)): t for k, t in theirs.items()}
    stored = left.pop("pos_embed")[:, 1:].float()
    fixed = sincos_positions(model.grid, stored.shape[-1], endpoint=False)
    refuse(name, {"other decoder positions than MAE's": not stored.allclose(fixed, atol=1e-2)})
    for block in range(depth):
        for ours in (f"blocks.{block}.{m}.{p}" for m in _BLOCK_PARTS for p in ("weight", "bias")):
            left[ours] = torch.cat([left.pop(part) for part in vit.names(ours)])
    return {f"decoder.{key}": tensor.float() for key, tensor in left.items()}


# For AutoModelForImageClassification and AutoImageProcessor.


def convert(model: Network, card: ModelCard) -> Converted:
    config = card.model
    # The family that it came from, or else the first that has what sets it apart.
    fitting = [each for each in FAMILIES if each.name == card.family]
    fitting += [each for each in FAMILIES if each.signs & features_of(config)]
    family = next((each for each in fitting if not each.lacks(config)), None)
    if family is None:
        nearest = min(fitting or FAMILIES, key=lambda each: len(each.lacks(config)))
        features = " or ".join(sorted(nearest.lacks(config)))
        lack = f"transformers' {type(nearest).__name__} has no {features}"
        if lacking := timm_lacks(config):
            raise UserError(f"{lack}, and timm has no {lacking}. Use vitscale.load_model.")
        tensors, configs, remarks = Timm().convert(model, card)
        return Converted(
            tensors, configs, [f"{lack}, so this is a timm model in its wrapper.", *remarks]
        )

    has_biases = {} if config.positions == "rope" else {"proj_bias": True}
    ours, remarks = restated(
        model, class_position=True, fc_norm=False, **has_biases, **family.restates
    )
    tensors = {}
    for name, tensor in ours.items():
        theirs = family.names(name, config.mlp)
        tensors |= {
            n: part.clone() for n, part in zip(theirs, tensor.chunk(len(theirs)), strict=True)
        }
    tensors, own = family.pack(tensors, config)
    names = card.labels
    content = {
        "image_size": config.image_size,
        "patch_size": config.patch_size,
        "num_hidden_layers": config.depth,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "hidden_act": next(theirs for theirs, gelu in GELUS.items() if gelu == config.gelu),
        "layer_norm_eps": config.norm_eps,
        **own,
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
        **problem_type(config),
        # ViTImageProcessor resizes and rounds its crop otherwise, so Auto is sent to timm's.
        "image_processor_type": "TimmWrapperImageProcessor",
        "pretrained_cfg": timm_preprocessing(card.model.input_size, card.preprocessing),
    }
    configs = {"config.json": content, "preprocessor_config.json": _nearest_processor(card)}
    return Converted(tensors, configs, remarks)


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
