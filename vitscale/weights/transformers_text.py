"""The text towers of transformers' CLIPModel and SiglipModel, by settings and tensor names."""

from typing import Any, NamedTuple

import torch

from vitscale.config import ModelConfig
from vitscale.config.text import TextConfig
from vitscale.errors import UserError
from vitscale.model.text import TEXT_PREFIX
from vitscale.weights.sources import Tensors, listed, shapes_of
from vitscale.weights.transformers_families import CLIP, GELUS, Family, Settings, SigLIP

_SIZES = {
    "depth": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_size": "intermediate_size",
    "context": "max_position_embeddings",
    "vocabulary": "vocab_size",
    "norm_eps": "layer_norm_eps",
}
# These are the config classes' defaults, in the order of _SIZES, and then the activation.
_DEFAULTS = {
    "clip": (12, 512, 8, 2048, 77, 49408, 1e-5, "quick_gelu"),
    "siglip": (12, 768, 12, 3072, 64, 32000, 1e-6, "gelu_pytorch_tanh"),
}
_OUTER_NAMES = {
    "token_embed.weight": "text_model.embeddings.token_embedding.weight",
    "pos_embed": "text_model.embeddings.position_embedding.weight",
    "norm.weight": "text_model.final_layer_norm.weight",
    "norm.bias": "text_model.final_layer_norm.bias",
    "logit_scale": "logit_scale",
    "logit_bias": "logit_bias",
}
_PROJECTIONS = {"clip": "text_projection", "siglip": "text_model.head"}
_IMAGE_NORM = "vision_model.post_layernorm.weight"
_TAKES_HIGHEST_ID = 2  # With this eos_token_id, transformers' CLIP pools at a text's highest id.

_USAGE = """\
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

model = AutoModel.from_pretrained("FOLDER")  # or "ORG/NAME"
processor = AutoImageProcessor.from_pretrained("FOLDER")  # it needs timm
pixels = processor(Image.open("photo.jpg").convert("RGB"), return_tensors="pt").pixel_values
tokens = AutoTokenizer.from_pretrained("FOLDER")(
    ["a photo of a cat."], padding="max_length", max_length={context}, truncation=True,
    return_tensors="pt",
).input_ids
logits = model(input_ids=tokens, pixel_values=pixels).logits_per_image
"""


def usage(text: TextConfig) -> str:
    return _USAGE.format(context=text.context)


class Tower(NamedTuple):
    """What a file holds of a text tower. If vitscale can't represent that, `notes` say why."""

    config: TextConfig | None = None
    parts: dict[str, list[torch.Tensor]] = {}  # These concatenate to the tensor of that name.
    saved_names: set[str] = set()
    notes: list[str] = []

    def tensors(self) -> Tensors:
        joined = {n: torch.cat(parts) if parts[1:] else parts[0] for n, parts in self.parts.items()}
        for name in joined.keys() & {f"{TEXT_PREFIX}pos_embed", f"{TEXT_PREFIX}logit_scale"}:
            joined[name] = joined[name][None] if "pos" in name else joined[name].reshape(1)
        return joined


def read(full_config: Settings, saved: Tensors) -> Tower:
    """Find the text tower among the saved tensors. Without one, the image tower still loads."""
    kind = full_config["model_type"]
    if kind not in _DEFAULTS or "logit_scale" not in saved:
        return Tower()
    given = (full_config.get("text_config") or {}) | (full_config.get("text_config_dict") or {})
    config = dict(zip((*_SIZES.values(), "hidden_act"), _DEFAULTS[kind], strict=True)) | given
    fields = {ours: config[theirs] for ours, theirs in _SIZES.items()}
    fields |= {"causal": kind == "clip", "loss": "softmax" if kind == "clip" else "sigmoid"}
    if kind == "clip" and (end := config.get("eos_token_id", 49407)) != _TAKES_HIGHEST_ID:
        fields["end_token"] = end
    try:
        if config["hidden_act"] not in GELUS:
            raise UserError(f"it has the activation {config['hidden_act']}")
        text = TextConfig.parse(fields | {"gelu": GELUS[config["hidden_act"]]}, section="text")
        ours = (n for n in shapes_of(ModelConfig(depth=1), text) if n.startswith(TEXT_PREFIX))
        names = {name: _their_names(name, kind) for name in ours}
        wanted = {part for parts in names.values() for part in parts}
        if missing := wanted - saved.keys():
            raise UserError(f"it lacks {listed(missing, 2)}")
        of_images = saved.get("visual_projection.weight", saved.get(_IMAGE_NORM, ()))
        if len(saved[f"{_PROJECTIONS[kind]}.weight"]) != len(of_images):
            raise UserError("its embedding has another size than the image's")
    except UserError as error:
        return Tower(notes=[f"dropped  the text tower: {str(error).rstrip('.')}"])
    parts = {name: [saved[part] for part in theirs] for name, theirs in names.items()}
    return Tower(text, parts, wanted | {"text_model.embeddings.position_ids"})


def _their_names(name: str, kind: str) -> list[str]:
    name = name.removeprefix(TEXT_PREFIX)
    if name.startswith("blocks."):
        return [f"text_model.{part}" for part in CLIP().names(name)]
    return [_OUTER_NAMES.get(name) or name.replace("projection", _PROJECTIONS[kind])]


def family_of(model: ModelConfig, text: TextConfig) -> Family:
    """Return the family that holds both towers, or raise."""
    family = CLIP() if text.causal else SigLIP()
    lacking = family.lacks(model)
    if text.causal and not model.projection:
        lacking.add("way to leave out the projection")
    if text.causal != (text.loss == "softmax"):
        lacking.add(f"{text.loss} loss")
    if text.causal and text.end_id == _TAKES_HIGHEST_ID != text.vocabulary - 1:
        lacking.add(f"way to pool at the token {_TAKES_HIGHEST_ID}")
    if lacking:
        raise UserError(
            f"transformers' {type(family).__name__} has no {' or '.join(sorted(lacking))}, so it "
            "can't hold this pair. Use vitscale.load_model, or add --headless for the image tower."
        )
    return family


def their_tensors(tensors: Tensors, family: Family) -> Tensors:
    saved: Tensors = {}
    for name, tensor in tensors.items():
        names = _their_names(name, family.name)
        if name.endswith("pos_embed") or (name.endswith("logit_scale") and family.name == "clip"):
            tensor = tensor[0]
        parts = tensor.chunk(len(names)) if names[1:] else [tensor]
        saved |= {theirs: part.clone() for theirs, part in zip(names, parts, strict=True)}
    return saved


def whole_config(
    vision: Settings, text: TextConfig, model: ModelConfig, family: Family
) -> Settings:
    """Return the config.json of both towers, given that of the image tower."""
    of_text: dict[str, Any] = {theirs: getattr(text, ours) for ours, theirs in _SIZES.items()}
    of_text |= {
        "intermediate_size": text.mlp_width,
        "hidden_act": next(act for act, gelu in GELUS.items() if gelu == text.gelu),
        "projection_dim" if text.causal else "projection_size": model.embedding_size,
        "eos_token_id": text.end_id if text.causal else text.end_token,
        "bos_token_id": None,
        "pad_token_id": None,
    }
    return {
        "model_type": family.name,
        "architectures": ["CLIPModel" if text.causal else "SiglipModel"],
        "vision_config": {name: v for name, v in vision.items() if name != "architectures"},
        "text_config": of_text,
        **({"projection_dim": model.projection} if text.causal else {}),
    }
