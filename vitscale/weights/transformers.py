"""Reads and writes transformers' model folders, without importing transformers."""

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
from vitscale.model.text import TEXT_PREFIX
from vitscale.weights import transformers_imagegpt as imagegpt
from vitscale.weights import transformers_text as text_towers
from vitscale.weights.bare import Bare
from vitscale.weights.card import NORMALISATIONS, ModelCard
from vitscale.weights.equivalents import equivalent_state_dict
from vitscale.weights.formats import (
    Converted,
    WeightFormat,
    head_activation,
    make_card,
    problem_type,
    refuse_features,
)
from vitscale.weights.licences import read_origin
from vitscale.weights.sources import (
    CONFIG,
    PREPROCESSOR,
    PROCESSOR,
    Source,
    Tensors,
    listed,
    public_name,
    read_json,
    shapes_of,
    tokenizer_of,
)
from vitscale.weights.state_dicts import dropped_note, read_state_dict
from vitscale.weights.timm import Timm, preprocessing_of, timm_lacks
from vitscale.weights.transformers_eomt import EOMT_FAMILIES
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
        return "model_type" in config and "architecture" not in config  # With both, it is timm's.

    def open(self, name: str, file: Path, hints: Mapping[str, Any]) -> Source:
        config = read_json(file.with_name(CONFIG)) or {}
        read = _open_imagegpt if config["model_type"] == imagegpt.MODEL_TYPE else _open_folder
        return read(name, config, file, hints)

    def convert(self, model: Network, card: ModelCard) -> Converted:
        return _convert_imagegpt(model, card) if card.model.palette else _convert(model, card)

    def holds_text(self) -> bool:
        return True

    def holds_pattern(self, model: ModelConfig) -> bool:
        return bool(model.palette) and model.pattern_settings == ["model.causal"]

    def holds_pre_logits(self, model: ModelConfig) -> bool:
        """Only a ViTModel without a classifier has a pre-logits layer, which it calls pooler."""
        return not (model.classes or ViT().lacks(model))

    def usage(self, card: ModelCard) -> str:
        if card.model.palette:
            return imagegpt.usage(card.model)
        if card.text:
            return text_towers.usage(card.text)
        auto = "AutoModelForImageClassification" if card.model.classes else "AutoModel"
        if card.model.projection and not CLIP().lacks(card.model):
            auto = "CLIPVisionModelWithProjection"
        return _USAGE.format(auto=auto)


# Reading.

_READ = *FAMILIES, *EOMT_FAMILIES
_FILTERS = {2: "bilinear", 3: "bicubic"}  # The keys are Pillow's filter numbers.
_MAE_PROCESSOR = {
    f"image_{field}": list(value) for field, value in NORMALISATIONS["imagenet"].items()
}


def _open_folder(
    name: str, full_config: dict[str, Any], file: Path, hints: Mapping[str, Any]
) -> Source:
    """Open a transformers model. `full_config` is its config.json, with any text tower's part."""
    kind = full_config["model_type"]
    family = next((known for known in _READ if kind in known.model_types), None)
    naflex = ", for images of any size (NaFlex)" if kind.startswith("siglip2") else ""
    refuse_features(name, {f"the model type {kind}{naflex}": not family})
    assert family
    refuse_features(name, {"code of its own (auto_map)": full_config.get("auto_map")})
    config = (
        family.defaults
        | full_config.get("vision_config", full_config)
        | (full_config.get("vision_config_dict") or {})
    )
    saved = read_state_dict(file, hints)
    if {"ln_pre.weight", "patch_embed.proj.weight"} & saved.tensors.keys():
        return Bare().open(name, file, hints)  # The config.json describes another file.
    decoder = {
        k: t for k, t in saved.tensors.items() if kind == "vit_mae" and k.startswith("decoder.")
    }
    tower = text_towers.read(full_config, saved.tensors)
    others = decoder.keys() | tower.saved_names
    tensors = {family.saved_name(k): t for k, t in saved.tensors.items() if k not in others}
    if adapter := hints.get("adapter"):  # A new head makes it the family's classifier.
        adapter = adapter.renamed(family.saved_name)
        has_head = "classifier.weight" in adapter.whole
        tensors = {k: t for k, t in tensors.items() if not (has_head and k.startswith("pooler."))}
        tensors |= adapter.whole
        full_config = full_config | ({"id2label": {}, "problem_type": None} if has_head else {})
    model = _model_settings(name, family, config, tensors) | {
        "head_activation": head_activation(full_config)
    }

    processor = read_json(file.with_name(PREPROCESSOR))
    processor = (read_json(file.with_name(PROCESSOR)) or {}).get("image_processor", processor)
    is_our_export = "pretrained_cfg" in full_config  # `vitscale export` writes this entry.
    if is_our_export:
        data, size = preprocessing_of(name, full_config["pretrained_cfg"]), None
    else:
        usual = _MAE_PROCESSOR if kind == "vit_mae" else {}
        data, size = _preprocessing(name, _with_defaults(processor or usual, family))
    # Given interpolate_pos_encoding, every family runs at the size that its processor states.
    given = processor or {}
    has_size = given.keys() & {"size", "crop_size"} or (given and family.name.startswith("dino"))
    size = size if has_size and given.get("do_resize", True) else None
    if size and size != _sides(config["image_size"]):
        model.setdefault("antialias_positions", False)
    labels = full_config.get("id2label") or {}
    origin = read_origin(file.parent, public_name(name), family.name)
    card = make_card(name, model, data, [labels[n] for n in sorted(labels, key=int)], origin)
    if tower.config:
        card.text, card.tokenizer = tower.config, tokenizer_of(name, file.parent)
    # Models of the type vit have no single usual normalisation.
    card.is_normalisation_known = bool(processor) or is_our_export or kind != "vit"

    matches = {key: re.match(rf"({family.unused(card.model)})(?=\.|$)", key) for key in tensors}
    used = {key: tensor for key, tensor in tensors.items() if not matches[key]}
    objective = _decoder_settings(config) if decoder else {}
    decoder = decoder and _decoder_tensors(name, decoder, card.model, objective["decoder_depth"])

    def read() -> Tensors:
        own = adapter.added_to(used, name) if adapter else used
        return _rename_tensors(name, family, own, card.model) | tower.tensors()

    return Source(
        name,
        card,
        read,
        objective=objective,
        read_objective=decoder.copy,
        notes=[*saved.notes, *dropped_note(m[0] for m in matches.values() if m), *tower.notes],
        image_size=size,
        is_averaged=saved.is_averaged,
    )


def _open_imagegpt(
    name: str, config: dict[str, Any], file: Path, hints: Mapping[str, Any]
) -> Source:
    refuse_features(name, {"code of its own (auto_map)": config.get("auto_map")})
    processor = {"size": 256} | (read_json(file.with_name(PREPROCESSOR)) or {})
    data, size = _preprocessing(name, processor)
    if "preprocessing" in config:  # `vitscale export` writes this entry.
        data = preprocessing_of(name, config["preprocessing"])
    is_usual = {*data["mean"], *data["std"]} == {0.5}
    refuse_features(name, {"a palette that doesn't run from -1 to 1": not is_usual})
    tensors = imagegpt.without_prefix(read_state_dict(file, hints).tensors)
    palette, labels = processor.get("clusters"), config.get("id2label") or {}
    model = imagegpt.model_settings(name, config, tensors, palette, size)
    model["head_activation"] = head_activation(config)
    origin = read_origin(file.parent, public_name(name), imagegpt.MODEL_TYPE)
    card = make_card(name, model, data, [labels[n] for n in sorted(labels, key=int)], origin)
    return Source(name, card, partial(imagegpt.our_tensors, name, tensors, palette, card.model))


def _model_settings(
    name: str, family: Family, config: dict[str, Any], tensors: Tensors
) -> dict[str, Any]:
    patch_sides = set(torch.tensor(config["patch_size"]).view(-1).tolist())
    is_gated = config.get("use_gated_mlp") or config.get("use_swiglu_ffn")
    refuse_features(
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


def _rename_tensors(name: str, family: Family, saved: Tensors, model: ModelConfig) -> Tensors:
    """Return the tensors under vitscale's names, joining those that transformers keeps apart."""
    tensors = family.unpack(saved.copy(), model)
    parts = {key: family.names(key, model.mlp) for key in shapes_of(model)}
    expected = {part for names in parts.values() for part in names}
    unexpected = tensors.keys() - expected
    refuse_features(name, {f"unexpected tensors: {listed(unexpected)}": unexpected})
    if missing := expected - tensors.keys():
        raise UserError(f"{name} lacks tensors, so it can't be loaded: {listed(missing)}.")
    return {key: torch.cat([tensors[part] for part in names]) for key, names in parts.items()}


def _with_defaults(processor: dict[str, Any], family: Family) -> dict[str, Any]:
    """Fill in the defaults of the processor's class, which may belong to another family."""
    kind = processor.get("image_processor_type") or processor.get("feature_extractor_type")
    if kind is None:
        return family.processor | processor
    owners = {"Bit": CLIP, "CLIP": CLIP, "DINOv3": DINOv3, "Eomt": DINOv3, "Siglip": SigLIP}
    owner = next((owners[prefix] for prefix in owners if kind.startswith(prefix)), ViT)
    return owner.processor | processor | {"image_processor_type": kind}


def _preprocessing(name: str, processor: dict[str, Any]) -> tuple[dict[str, Any], Size]:
    """Return a processor's `data.` settings, and the size of the images that it puts out."""
    size, resample = processor.get("size", 224), processor.get("resample", 2)
    refuse_features(name, {f"Pillow's resampling filter {resample}": resample not in _FILTERS})
    kind = processor.get("image_processor_type", "")
    keeps_aspect = (
        size.get("shortest_edge") if isinstance(size, dict) else kind.startswith(("Bit", "CLIP"))
    )
    crop = processor.get("crop_size") if processor.get("do_center_crop") else None
    # The processor rescales pixels before it normalises them, by default to [0, 1].
    scale = (
        255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    )

    def rescaled(field: str, if_disabled: float) -> list[float]:
        value = processor.get(field, 0.5) if processor.get("do_normalize", True) else if_disabled
        return [round(v / scale, 12) for v in (value if isinstance(value, list) else [value] * 3)]

    data = {
        "mean": rescaled("image_mean", if_disabled=0),
        "std": rescaled("image_std", if_disabled=1),
        "interpolation": _FILTERS[resample],
        "center_crop": _sides(crop)[0] / _sides(size)[0] if crop else 1.0,
        "resize": "crop" if keeps_aspect else "squash",
    }
    return data, _sides(crop or size)


def _sides(size: Any) -> Size:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return (size, size) if isinstance(size, int) else (size[0], size[1])


# Reading the decoder of ViTMAEForPreTraining, so that its pre-training can continue.

_BLOCK_PARTS = ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")


def _decoder_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the MAE objective's settings, with ViTMAEConfig's defaults filled in."""
    return {
        "name": "mae",
        "mask_ratio": config.get("mask_ratio", 0.75),
        "normalise_pixels": config.get("norm_pix_loss", False),
        "decoder_depth": config.get("decoder_num_hidden_layers", 8),
        "decoder_width": config.get("decoder_hidden_size", 512),
        "decoder_heads": config.get("decoder_num_attention_heads", 16),
    }


def _decoder_tensors(name: str, saved: Tensors, model: ModelConfig, depth: int) -> Tensors:
    vit = ViT()
    tensors = {vit.saved_name(re.sub(r"^decoder\.(decoder_)?", "", k)): t for k, t in saved.items()}
    stored = tensors.pop("pos_embed")[:, 1:].float()
    fixed = sincos_positions(model.grid, stored.shape[-1], endpoint=False)
    refuse_features(
        name, {"other decoder positions than MAE's": not stored.allclose(fixed, atol=1e-2)}
    )
    for block in range(depth):
        for joined in (f"blocks.{block}.{m}.{p}" for m in _BLOCK_PARTS for p in ("weight", "bias")):
            tensors[joined] = torch.cat([tensors.pop(part) for part in vit.names(joined)])
    return {f"decoder.{key}": tensor.float() for key, tensor in tensors.items()}


# Writing, for AutoModelForImageClassification and AutoImageProcessor.


def _convert(model: Network, card: ModelCard) -> Converted:
    config = card.model
    # Prefer the family that the model came from, and then those whose marks it has.
    candidates = [family for family in FAMILIES if family.name == card.family]
    candidates += [family for family in FAMILIES if family.marks & features_of(config)]
    family: Family | None = next(
        (candidate for candidate in candidates if not candidate.lacks(config)), None
    )
    if card.text:
        family = text_towers.family_of(config, card.text)
    if family is None:
        nearest = min(candidates or FAMILIES, key=lambda candidate: len(candidate.lacks(config)))
        features = " or ".join(sorted(nearest.lacks(config)))
        lack = f"transformers' {type(nearest).__name__} has no {features}"
        if lacking := timm_lacks(config):
            raise UserError(f"{lack}, and timm has no {lacking}. Use vitscale.load_model.")
        wrapped = Timm().convert(model, card)
        wrapped.remarks.insert(0, f"{lack}, so this is a timm model in its wrapper.")
        return wrapped

    has_biases = {} if config.positions == "rope" else {"proj_bias": True}
    state, remarks = equivalent_state_dict(
        model, class_position=True, fc_norm=False, **has_biases, **family.forced_settings
    )
    tensors, of_text = {}, {n: state.pop(n) for n in list(state) if n.startswith(TEXT_PREFIX)}
    for name, tensor in state.items():
        part_names = family.names(name, config.mlp)
        for part_name, part in zip(part_names, tensor.chunk(len(part_names)), strict=True):
            tensors[part_name] = part.clone()
    tensors, family_config = family.pack(tensors, config)
    names = card.labels
    content = {
        "image_size": config.image_size,
        "patch_size": config.patch_size,
        "num_hidden_layers": config.depth,
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "hidden_act": next(act for act, gelu in GELUS.items() if gelu == config.gelu),
        "layer_norm_eps": config.norm_eps,
        **family_config,
    }
    if card.text:
        tensors |= text_towers.their_tensors(of_text, family)
        content = text_towers.whole_config(content, card.text, config, family)
    content |= {
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
        **problem_type(config),
        # ViTImageProcessor resizes and rounds differently, so AutoImageProcessor gets timm's.
        "image_processor_type": "TimmWrapperImageProcessor",
        "pretrained_cfg": timm_preprocessing(card.model.input_size, card.preprocessing),
    }
    configs = {"config.json": content, "preprocessor_config.json": nearest_processor(card)}
    return Converted(tensors, configs, remarks)


def _convert_imagegpt(model: Network, card: ModelCard) -> Converted:
    imagegpt.refuse_what_it_lacks(card.model)
    state = model.state_dict()
    tensors, content = imagegpt.their_files(state, card.model)
    # Under the name pretrained_cfg, AutoImageProcessor would take the folder for timm's.
    content["preprocessing"] = timm_preprocessing(card.model.input_size, card.preprocessing)
    own = {"image_processor_type": imagegpt.PROCESSOR_TYPE, "clusters": state["palette"].tolist()}
    remark = (
        "transformers' processor resizes with other rounding, so a pixel of a resized image may "
        "get a neighbouring colour."
    )
    configs = {CONFIG: content, PREPROCESSOR: nearest_processor(card) | own}
    return Converted(tensors, configs, [remark])


def nearest_processor(card: ModelCard) -> dict[str, Any]:
    """Return the closest ViTImageProcessor config, for users who don't have timm.

    For a square input it is right to within rounding and a shift of one pixel.
    """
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
