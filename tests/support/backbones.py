"""Small random models of the open backbones, as transformers and timm build and save them."""

import timm
import torch
from timm.models._hub import save_for_hf

TIMM = {"img_size": 20, "patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
_SIZES = {"image_size": 20, "patch_size": 4, "hidden_size": 32}
_SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2}
_MLP = {"intermediate_size": 48}
_TEXT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 2, "intermediate_size": 8}
_GATED = {"use_gated_mlp": True, "hidden_act": "silu"}
_UNBIASED = dict.fromkeys(("query_bias", "value_bias", "proj_bias", "mlp_bias"), False)

# transformers' class, its settings, and its image processor.
BACKBONES = {
    "dinov2": ("Dinov2Model", {}, "Bit"),
    "dinov2 g": ("Dinov2Model", {"use_swiglu_ffn": True, "qkv_bias": False}, "Bit"),
    "dinov2 registers": ("Dinov2WithRegistersModel", {"num_register_tokens": 3}, "Bit"),
    "dinov3": ("DINOv3ViTModel", _MLP | {"num_register_tokens": 4}, "DINOv3ViT"),
    "dinov3 H+": (
        "DINOv3ViTModel",
        _MLP | _GATED | {"key_bias": True, "rope_theta": 9.0},
        "DINOv3ViT",
    ),
    "dinov3 unbiased": ("DINOv3ViTModel", _MLP | _GATED | _UNBIASED, "DINOv3ViT"),
    "clip": ("CLIPVisionModel", _MLP, "CLIP"),
    "clip projected": ("CLIPVisionModelWithProjection", _MLP | {"hidden_act": "gelu"}, "CLIP"),
    "clip whole": ("CLIPModel", _MLP, "CLIP"),
    "siglip": ("SiglipVisionModel", _MLP, "Siglip"),
    "siglip whole, uneven": ("SiglipModel", _MLP | {"image_size": 22}, "Siglip"),
}
_VIT = "ViTModel", _MLP, "ViT"
CLASSIFIERS = {
    "dinov2 classifier": ("Dinov2ForImageClassification", {}, "Bit"),
    "dinov2 registers classifier": ("Dinov2WithRegistersForImageClassification", {}, "Bit"),
    "clip classifier": ("CLIPForImageClassification", _MLP, "CLIP"),
    "siglip classifier": ("SiglipForImageClassification", _MLP, "Siglip"),
}


def disturbed(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save_backbone(folder, name, side=None, **options):
    """With a processor for images of `side`, or else of its own size."""
    import transformers

    kind, fields, processor = (BACKBONES | CLASSIFIERS | {"vit": _VIT})[name]
    kind, fields = getattr(transformers, kind), _SIZES | fields
    side = side or fields["image_size"]
    if "vision_config" in kind.config_class.sub_configs:
        fields = {"vision_config": fields, "text_config": _TEXT}
    labels = {"id2label": dict(enumerate("abcde"))} if name in CLASSIFIERS else {}
    model = disturbed(kind(kind.config_class(**fields, **labels)))
    model.save_pretrained(folder, **options)
    sizes = {"size": {"height": side, "width": side}}
    if processor in ("Bit", "CLIP"):
        sizes = {"size": {"shortest_edge": side}, "crop_size": sizes["size"]}
    getattr(transformers, f"{processor}ImageProcessor")(**sizes).save_pretrained(folder)
    return model


def pooler_output(model, pixels):
    return getattr(model, "vision_model", model)(pixel_values=pixels).pooler_output


def timm_model(architecture="vit_base_patch16_224", **arguments):
    return disturbed(timm.create_model(architecture, **{"num_classes": 5} | TIMM | arguments))


def save_timm(folder, architecture="vit_base_patch16_224", safe=True, **arguments):
    model = timm_model(architecture, **arguments)
    model.pretrained_cfg["input_size"] = (3, *model.patch_embed.img_size)
    about = {"label_names": list("abcde")} if model.num_classes == 5 else {}
    save_for_hf(model, folder, about, model_args=TIMM | arguments, safe_serialization=safe)
    return model
