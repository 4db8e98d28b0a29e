"""Describes transformers' ViT, DINOv2, DINOv3, CLIP and SigLIP by settings and tensor names."""

import re
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from vitscale.config import ModelConfig
from vitscale.config.names import usual_mlp_size
from vitscale.weights.card import NORMALISATIONS
from vitscale.weights.sources import Tensors

Settings = dict[str, Any]

GELUS = {"gelu": "exact", "gelu_pytorch_tanh": "tanh", "quick_gelu": "quick", "gelu_new": "tanh"}
_MEANS = {
    name: {f"image_{field}": list(values) for field, values in normalisation.items()}
    for name, normalisation in NORMALISATIONS.items()
}


def features_of(model: ModelConfig) -> set[str]:
    """Return the model's features that some families lack and no equivalent tensors can replace."""
    has = {
        "classifier": model.classes,
        "pre-logits layer": model.pre_logits,
        "projection": model.projection,
        "mean pooling": model.pool == "mean",
        "attention pooling": model.pool == "attention",
        "joined pooling": model.pool == "token_and_mean",
        "norm after the pooling": model.fc_norm and model.pool != "token",
        "way to leave out the final norm": not model.final_norm,
        "norm before the blocks": model.pre_norm,
        "class token": model.has_class_token,
        "registers": model.registers,
        "RoPE": model.positions == "rope",
        "SwiGLU": model.mlp == "swiglu",
        "QK-norm": model.qk_norm,
        "ResNet stages": model.resnet_stages,
        "grid that isn't square": len(set(model.input_size)) > 1,
    }
    return {feature for feature, is_there in has.items() if is_there}


class Family:
    """One of transformers' model types, and how its config and tensors map to vitscale's."""

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    # These are the config class's defaults, which a saved config may leave out.
    defaults: ClassVar[Settings] = {
        "image_size": 224, "patch_size": 16, "num_channels": 3, "hidden_act": "gelu",
        "num_hidden_layers": 12, "hidden_size": 768, "num_attention_heads": 12,
        "intermediate_size": 3072, "layer_norm_eps": 1e-6, "qkv_bias": True,
    }  # fmt: skip
    processor: ClassVar[Settings] = {}  # The defaults that differ from ViTImageProcessor's.

    # These map vitscale's names to transformers'. A {} stands for each of the names in `qkv`.
    outer_names: ClassVar[dict[str, str]]
    block_prefix: ClassVar[str]
    block_names: ClassVar[dict[str, str]]
    qkv: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    # transformers 5 has other names in memory, which reach files that save_pretrained didn't write.
    in_memory: ClassVar[dict[str, str]] = {}

    # These three sets hold features as `features_of` names them.
    supports: ClassVar[set[str]]
    requires: ClassVar[set[str]] = {"class token"}
    marks: ClassVar[set[str]] = set()  # A model from elsewhere needs one to be exported as this.
    forced_settings: ClassVar[Settings] = {}  # An export rewrites the tensors to match these.

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        """Return the `model.` settings beyond the sizes, which every family states the same way."""
        raise NotImplementedError

    def obstacles(self, config: Settings, tensors: Tensors) -> dict[str, object]:
        """Map each feature that vitscale doesn't support to whether this model has it."""
        return {}

    def unpack(self, tensors: Tensors, model: ModelConfig) -> Tensors:
        """Split or reshape the saved tensors into those that `names` refers to."""
        return tensors

    def unused(self, model: ModelConfig) -> str:
        """Return a pattern for the names of the tensors that a classifier doesn't need."""
        return r"decoder|embeddings\.(mask_token|position_ids)"

    def lacks(self, model: ModelConfig) -> set[str]:
        """Return what this family would need in order to hold the model."""
        has = features_of(model)
        return has - self.supports | {
            f"way to leave out the {feature}" for feature in self.requires - has
        }

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        """Undo `unpack`. Return the tensors to save, and this family's entries for config.json."""
        raise NotImplementedError

    def saved_name(self, key: str) -> str:
        """Return a tensor's name as save_pretrained writes it, without the base model's prefix."""
        key = re.sub(r"^(vit|dinov2|dinov2_with_registers|vision_model)\.", "", key)
        for in_memory, saved in self.in_memory.items():
            key = re.sub(in_memory, saved, key)
        return key

    def names(self, name: str, mlp: str = "gelu") -> list[str]:
        """Return transformers' names of the tensors that concatenate to vitscale's `name`."""
        name = re.sub(r"attn\.([qv])_bias$", r"attn.\1.bias", name)
        block = re.match(r"blocks\.(\d+)\.", name)
        table, inner = (
            (self.block_names, name[block.end() :]) if block else (self.outer_names, name)
        )
        module, _, part = inner.rpartition(".")
        if module in ("attn.q", "attn.v"):
            names = [table["attn.qkv"].format(module[-1]) + f".{part}"]
        elif module == "attn.qkv":
            names = [table[module].format(piece) + f".{part}" for piece in self.qkv]
        elif inner in table:
            names = [table[inner]]
        else:
            names = [
                f"{piece}.{part}" for piece in table.get(f"{module} {mlp}", table[module]).split()
            ]
        return [f"{self.block_prefix}.{block[1]}.{piece}" for piece in names] if block else names


def _add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    unprefixed = "classifier.", "visual_projection."
    return {n if n.startswith(unprefixed) else f"{prefix}.{n}": t for n, t in tensors.items()}


_ATTENTION_IN_MEMORY = {
    r"\.q_proj": ".attention.query",
    r"\.k_proj": ".attention.key",
    r"\.v_proj": ".attention.value",
    r"\.o_proj": ".output.dense",
}


class ViT(Family):
    name, model_types = "vit", ("vit", "vit_mae")
    defaults = Family.defaults | {"layer_norm_eps": 1e-12, "pooler_act": "tanh"}
    outer_names: ClassVar = {
        "cls_token": "embeddings.cls_token",
        "pos_embed": "embeddings.position_embeddings",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "norm": "layernorm",
        "pre_logits.fc": "pooler.dense",
        "head": "classifier",
    }
    block_prefix, qkv = "encoder.layer", ("query", "key", "value")
    block_names: ClassVar = {
        "norm1": "layernorm_before",
        "attn.qkv": "attention.attention.{}",
        "attn.proj": "attention.output.dense",
        "norm2": "layernorm_after",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
    }
    in_memory: ClassVar = {
        r"^layers\.": "encoder.layer.",
        r"\.mlp\.fc1": ".intermediate.dense",
        r"\.mlp\.fc2": ".output.dense",
        **_ATTENTION_IN_MEMORY,
    }
    supports: ClassVar = {"class token", "classifier", "pre-logits layer", "grid that isn't square"}
    marks: ClassVar = {"class token"}
    forced_settings: ClassVar = {"layer_scale": None, "qkv_bias": True, "patch_bias": True}

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        return {"pre_logits": _has_pooler(config, tensors), "qkv_bias": config["qkv_bias"]}

    def obstacles(self, config: Settings, tensors: Tensors) -> dict[str, object]:
        has_pooler = _has_pooler(config, tensors)
        return {
            f"the pooler's {config['pooler_act']}": has_pooler and config["pooler_act"] != "tanh",
            "a pooler that its classifier doesn't use": has_pooler and "classifier.bias" in tensors,
        }

    def unused(self, model: ModelConfig) -> str:
        return super().unused(model) + ("" if model.pre_logits else "|pooler")

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        kind = "ViTForImageClassification" if model.classes else "ViTModel"
        config: Settings = {
            "model_type": "vit",
            "architectures": [kind],
            "intermediate_size": model.mlp_width,
        }
        if not (model.classes or model.pre_logits):  # ViTModel would initialise a random pooler.
            config["pooler_act"] = "linear"
            tensors["pooler.dense.weight"] = torch.eye(model.width)
            tensors["pooler.dense.bias"] = torch.zeros(model.width)
        return _add_prefix("vit", tensors) if model.classes else tensors, config


def _has_pooler(config: Settings, tensors: Tensors) -> bool:
    """Return whether the model has a real pooler, and not the identity that an export writes."""
    if (weight := tensors.get("pooler.dense.weight")) is None:
        return False
    is_identity = weight.float().equal(torch.eye(len(weight))) and config["pooler_act"] == "linear"
    return not is_identity or bool(tensors["pooler.dense.bias"].any())


_LAYER_SCALES = {f"ls{n}.gamma": f"layer_scale{n}.lambda1" for n in "12"}
_NORMS = {"norm1": "norm1", "norm2": "norm2"}


class DINOv2(Family):
    name, model_types = "dinov2", ("dinov2", "dinov2_with_registers")
    defaults = Family.defaults | {
        "patch_size": 14,
        "mlp_ratio": 4,
        "use_swiglu_ffn": False,
        "layerscale_value": 1.0,
    }
    processor: ClassVar = {
        "image_processor_type": "BitImageProcessor",
        "resample": 3,
        **_MEANS["imagenet"],
        "size": 256,
        "do_center_crop": True,
        "crop_size": 224,
    }
    outer_names = ViT.outer_names | {"reg_token": "embeddings.register_tokens"}
    block_prefix, qkv = ViT.block_prefix, ViT.qkv
    block_names: ClassVar = {
        **ViT.block_names | _NORMS | _LAYER_SCALES,
        "mlp.fc1": "mlp.fc1",
        "mlp.fc1 swiglu": "mlp.weights_in",
        "mlp.fc2": "mlp.fc2",
        "mlp.fc2 swiglu": "mlp.weights_out",
    }
    in_memory = _ATTENTION_IN_MEMORY | {r"\.down_proj": ".weights_out"}
    marks: ClassVar = {"registers", "SwiGLU", "joined pooling"}
    supports = marks | {"class token", "classifier", "mean pooling"}
    forced_settings: ClassVar = {"layer_scale": 1.0, "qkv_bias": True, "patch_bias": True}

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        mlp = "swiglu" if config["use_swiglu_ffn"] else "gelu"
        has_registers = config["model_type"] != "dinov2"
        # The classifier reads the class token and the mean. An export zeroes an unused half.
        head = tensors.get("classifier.weight")
        used = () if head is None else tuple(bool(half.any()) for half in head.chunk(2, dim=1))
        pools = {(True, True): "token_and_mean", (False, True): "mean"}
        return {
            "mlp": mlp,
            "mlp_size": usual_mlp_size(config["hidden_size"], mlp, config["mlp_ratio"]),
            "qkv_bias": config["qkv_bias"],
            "layer_scale": config["layerscale_value"] or 1.0,
            "registers": config.get("num_register_tokens", 4) if has_registers else 0,
            "antialias_positions": has_registers,
            "pool": pools.get(used, "token"),  # type: ignore[arg-type]
            "class_token": True,
        }

    def unpack(self, tensors: Tensors, model: ModelConfig) -> Tensors:
        for gate in [name for name in tensors if ".gate_proj." in name]:
            halves = tensors.pop(gate), tensors.pop(gate.replace("gate_proj", "up_proj"))
            tensors[gate.replace("gate_proj", "weights_in")] = torch.cat(halves)
        if model.classes and model.pool != "token_and_mean":
            half = 1 if model.pool == "mean" else 0
            tensors["classifier.weight"] = tensors["classifier.weight"].chunk(2, dim=1)[half]
        return tensors

    def lacks(self, model: ModelConfig) -> set[str]:
        lacking = super().lacks(model)
        if not _mlp_ratio(model):
            lacking.add("MLP of that size")
        if model.pool in ("mean", "token_and_mean") and not model.classes:
            lacking.add("such pooling without a head")
        return lacking

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        kind = "dinov2_with_registers" if model.registers else "dinov2"
        ending = "ForImageClassification" if model.classes else "Model"
        config = {
            "model_type": kind,
            "architectures": [kind.title().replace("_", "") + ending],
            "mlp_ratio": _mlp_ratio(model),
            "use_swiglu_ffn": model.mlp == "swiglu",
            "num_register_tokens": model.registers,
        }
        tensors["embeddings.mask_token"] = torch.zeros(1, model.width)
        if model.classes and model.pool != "token_and_mean":
            zeros = (0, model.width) if model.pool == "token" else (model.width, 0)
            tensors["classifier.weight"] = F.pad(tensors["classifier.weight"], zeros)
        return _add_prefix(kind, tensors) if model.classes else tensors, config


def _mlp_ratio(model: ModelConfig) -> int | None:
    """Return the whole-number MLP ratio that DINOv2's config needs, or None if none fits."""
    sizes = {usual_mlp_size(model.width, model.mlp, ratio): ratio for ratio in range(1, 17)}
    return sizes.get(model.mlp_width)


class DINOv3(Family):
    name, model_types = "dinov3", ("dinov3_vit",)
    defaults = Family.defaults | {
        "hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536,
        "layer_norm_eps": 1e-5, "layerscale_value": 1.0, "rope_theta": 100.0,
        "use_gated_mlp": False, "num_register_tokens": 0, "key_bias": False,
        "query_bias": True, "value_bias": True, "proj_bias": True, "mlp_bias": True,
    }  # fmt: skip
    processor = _MEANS["imagenet"]
    outer_names = DINOv2.outer_names | {
        "patch_embed.proj": "embeddings.patch_embeddings",
        "norm": "norm",
    }
    block_prefix = "layer"
    block_names: ClassVar = {
        **_NORMS | _LAYER_SCALES,
        "attn.qkv": "attention.{}_proj",
        "attn.proj": "attention.o_proj",
        "mlp.fc1": "mlp.up_proj",
        "mlp.fc1 swiglu": "mlp.gate_proj mlp.up_proj",
        "mlp.fc2": "mlp.down_proj",
    }
    in_memory: ClassVar = {r"^model\.layer\.": "layer."}
    marks: ClassVar = {"RoPE"}
    requires = marks | {"class token"}
    supports = marks | {"class token", "registers", "SwiGLU", "grid that isn't square"}
    forced_settings: ClassVar = {"layer_scale": 1.0, "patch_bias": True}
    _BIASES: ClassVar = {(True, True, True): True, (True, False, True): "qv", (False,) * 3: False}

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        return {
            "positions": "rope",
            "rope_base": config["rope_theta"],
            "registers": config["num_register_tokens"],
            "mlp": "swiglu" if config["use_gated_mlp"] else "gelu",
            "qkv_bias": self._BIASES[self._biases(config)],
            "proj_bias": config["proj_bias"],
            "layer_scale": config["layerscale_value"] or 1.0,
        }

    def obstacles(self, config: Settings, tensors: Tensors) -> dict[str, object]:
        return {
            f"a gate with {config['hidden_act']}": config["use_gated_mlp"]
            and config["hidden_act"] not in ("silu", "swish"),
            "biases for other than q, k and v, or q and v": self._biases(config)
            not in self._BIASES,
            "a proj_bias that isn't its mlp_bias": config["proj_bias"] != config["mlp_bias"],
        }

    def unused(self, model: ModelConfig) -> str:
        return super().unused(model) + ("" if model.registers else r"|embeddings\.register_tokens")

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        biases = next(flags for flags, setting in self._BIASES.items() if setting == model.qkv_bias)
        config = {
            "model_type": "dinov3_vit",
            "architectures": ["DINOv3ViTModel"],
            "intermediate_size": model.mlp_width,
            "rope_theta": float(model.rope_base),
            "num_register_tokens": model.registers,
            **({"use_gated_mlp": True, "hidden_act": "silu"} if model.mlp == "swiglu" else {}),
            **dict(zip(("query_bias", "key_bias", "value_bias"), biases, strict=True)),
            **dict.fromkeys(("proj_bias", "mlp_bias"), model.proj_bias),
        }
        tensors["embeddings.mask_token"] = torch.zeros(1, 1, model.width)
        tensors.setdefault("embeddings.register_tokens", torch.zeros(1, 0, model.width))
        return tensors, config

    @staticmethod
    def _biases(config: Settings) -> Any:
        return tuple(config[f"{part}_bias"] for part in ("query", "key", "value"))


class CLIP(Family):
    name: ClassVar[str] = "clip"
    model_types: ClassVar[tuple[str, ...]] = ("clip", "clip_vision_model")
    defaults = Family.defaults | {
        "patch_size": 32,
        "hidden_act": "quick_gelu",
        "layer_norm_eps": 1e-5,
    }
    processor = DINOv2.processor | _MEANS["clip"] | {"size": 224}
    outer_names: ClassVar = {
        "cls_token": "embeddings.class_embedding",
        "pos_embed": "embeddings.position_embedding.weight",
        "patch_embed.proj": "embeddings.patch_embedding",
        "norm_pre": "pre_layrnorm",
        "norm": "post_layernorm",
        "head": "classifier",
        "projection": "visual_projection",
    }
    block_prefix = "encoder.layers"
    block_names: ClassVar = {
        "norm1": "layer_norm1",
        "norm2": "layer_norm2",
        "mlp.fc1": "mlp.fc1",
        "mlp.fc2": "mlp.fc2",
        "attn.qkv": "self_attn.{}_proj",
        "attn.proj": "self_attn.out_proj",
    }
    marks: ClassVar = {"norm before the blocks"}
    requires = marks | {"class token"}
    supports = requires | {"projection"}
    forced_settings = ViT.forced_settings | {"patch_bias": False}

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        classifier = {"pool": "mean", "class_token": True, "final_norm": False}
        common = {"pre_norm": True, "patch_bias": False}
        projection = {"projection": len(tensors.get("visual_projection.weight", ())) or None}
        return common | (classifier if "classifier.weight" in tensors else projection)

    def unpack(self, tensors: Tensors, model: ModelConfig) -> Tensors:
        for name in {self.outer_names["cls_token"], self.outer_names["pos_embed"]} & tensors.keys():
            tensors[name] = tensors[name].reshape(1, -1, model.width)
        return tensors

    def unused(self, model: ModelConfig) -> str:
        others = r"|text_model|text_projection|logit_(scale|bias)"
        others += "" if model.projection else "|visual_projection"
        return super().unused(model) + others + ("" if model.final_norm else "|post_layernorm")

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        tensors[self.outer_names["pos_embed"]] = tensors[self.outer_names["pos_embed"]][0]
        if model.has_class_token:
            tensors[self.outer_names["cls_token"]] = tensors[
                self.outer_names["cls_token"]
            ].flatten()
        kind = {"clip": "CLIP", "siglip": "Siglip"}[self.name] + "VisionModel"
        config: Settings = {
            "model_type": self.model_types[1],
            "architectures": [f"{kind}WithProjection" if model.projection else kind],
            "intermediate_size": model.mlp_width,
            **({"projection_dim": model.projection} if model.projection else {}),
        }
        return _add_prefix("vision_model", tensors), config


class SigLIP(CLIP):
    name, model_types = "siglip", ("siglip", "siglip_vision_model")
    defaults = Family.defaults | {"hidden_act": "gelu_pytorch_tanh"}
    processor: ClassVar = {"resample": 3}
    outer_names = CLIP.outer_names | {
        "attn_pool.latent": "head.probe",
        "attn_pool.q": "head.q",
        "attn_pool.kv": "head.kv",
        "attn_pool.proj": "head.attention.out_proj",
        "attn_pool.norm": "head.layernorm",
        "attn_pool.mlp.fc1": "head.mlp.fc1",
        "attn_pool.mlp.fc2": "head.mlp.fc2",
    }
    marks = supports = requires = {"attention pooling"}
    forced_settings = ViT.forced_settings

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        has_pool = config.get("vision_use_head", True) and "classifier.weight" not in tensors
        return {"pool": "attention" if has_pool else "mean"}

    def unpack(self, tensors: Tensors, model: ModelConfig) -> Tensors:
        for part in "weight", "bias":
            if (joined := tensors.pop(f"head.attention.in_proj_{part}", None)) is not None:
                tensors[f"head.q.{part}"], tensors[f"head.kv.{part}"] = joined.tensor_split(
                    [model.width]
                )
        return super().unpack(tensors, model)

    def unused(self, model: ModelConfig) -> str:
        return super().unused(model) + ("" if model.pool == "attention" else "|head")

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        for part in "weight", "bias":
            joined = torch.cat([tensors.pop(f"head.{layer}.{part}") for layer in ("q", "kv")])
            tensors[f"head.attention.in_proj_{part}"] = joined
        return super().pack(tensors, model)


FAMILIES = ViT(), DINOv2(), DINOv3(), CLIP(), SigLIP()
