"""transformers' ViT, DINOv2, DINOv3, CLIP and SigLIP: each a set of settings and a name map."""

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
_MEANS = {n: {f"image_{k}": list(v) for k, v in each.items()} for n, each in NORMALISATIONS.items()}


def features_of(model: ModelConfig) -> set[str]:
    """What not every family has, and `restated` can't take away."""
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
    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    # Its config class's, since a saved config may leave out what has its default.
    defaults: ClassVar[Settings] = {
        **{"image_size": 224, "patch_size": 16, "num_channels": 3, "hidden_act": "gelu"},
        **{"num_hidden_layers": 12, "hidden_size": 768, "num_attention_heads": 12},
        **{"intermediate_size": 3072, "layer_norm_eps": 1e-6, "qkv_bias": True},
    }
    processor: ClassVar[Settings] = {}  # likewise, where they aren't ViTImageProcessor's

    # By our module or tensor. {} in a block's stands for q, k and v, as `qkv` spells them.
    ends: ClassVar[dict[str, str]]
    block: ClassVar[str]
    in_a_block: ClassVar[dict[str, str]]
    qkv: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    # transformers 5 has other names in memory, which reach files that save_pretrained didn't write.
    in_memory: ClassVar[dict[str, str]] = {}

    holds: ClassVar[set[str]]  # of `features_of`
    needs: ClassVar[set[str]] = {"class token"}
    signs: ClassVar[set[str]] = set()  # a model of another origin needs one, to be written as this
    restates: ClassVar[Settings] = {}

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        """Ours, beyond the sizes that all configs state alike."""
        raise NotImplementedError

    def obstacles(self, config: Settings, tensors: Tensors) -> dict[str, object]:
        """What we lack, if it is true."""
        return {}

    def unpack(self, tensors: Tensors, model: ModelConfig) -> Tensors:
        """From the saved tensors to those that the name map gives."""
        return tensors

    def unused(self, model: ModelConfig) -> str:
        """A pattern for the names of what a classifier doesn't need."""
        return r"decoder|embeddings\.(mask_token|position_ids)"

    def lacks(self, model: ModelConfig) -> set[str]:
        has = features_of(model)
        return has - self.holds | {f"way to leave out the {each}" for each in self.needs - has}

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        """The reverse of `unpack`, with the config's own part."""
        raise NotImplementedError

    def saved_name(self, key: str) -> str:
        key = re.sub(r"^(vit|dinov2|dinov2_with_registers|vision_model)\.", "", key)
        for in_memory, saved in self.in_memory.items():
            key = re.sub(in_memory, saved, key)
        return key

    def names(self, ours: str, mlp: str = "gelu") -> list[str]:
        """The tensors of theirs that, joined, are one of ours."""
        ours = re.sub(r"attn\.([qv])_bias$", r"attn.\1.bias", ours)
        block = re.match(r"blocks\.(\d+)\.", ours)
        table, inner = (self.in_a_block, ours[block.end() :]) if block else (self.ends, ours)
        module, _, part = inner.rpartition(".")
        if module in ("attn.q", "attn.v"):
            theirs = [table["attn.qkv"].format(module[-1]) + f".{part}"]
        elif module == "attn.qkv":
            theirs = [table[module].format(each) + f".{part}" for each in self.qkv]
        elif inner in table:
            theirs = [table[inner]]
        else:
            theirs = [
                f"{each}.{part}" for each in table.get(f"{module} {mlp}", table[module]).split()
            ]
        return [f"{self.block}.{block[1]}.{each}" for each in theirs] if block else theirs


def _under(prefix: str, tensors: Tensors) -> Tensors:
    beside = "classifier.", "visual_projection."
    return {n if n.startswith(beside) else f"{prefix}.{n}": t for n, t in tensors.items()}


_ATTENTION_IN_MEMORY = {
    r"\.q_proj": ".attention.query",
    r"\.k_proj": ".attention.key",
    r"\.v_proj": ".attention.value",
    r"\.o_proj": ".output.dense",
}


class ViT(Family):
    name, model_types = "vit", ("vit", "vit_mae")
    defaults = Family.defaults | {"layer_norm_eps": 1e-12, "pooler_act": "tanh"}
    ends: ClassVar = {
        "cls_token": "embeddings.cls_token",
        "pos_embed": "embeddings.position_embeddings",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "norm": "layernorm",
        "pre_logits.fc": "pooler.dense",
        "head": "classifier",
    }
    block, qkv = "encoder.layer", ("query", "key", "value")
    in_a_block: ClassVar = {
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
    holds: ClassVar = {"class token", "classifier", "pre-logits layer", "grid that isn't square"}
    signs: ClassVar = {"class token"}
    restates: ClassVar = {"layer_scale": None, "qkv_bias": True, "patch_bias": True}

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        return {"pre_logits": _has_pooler(config, tensors), "qkv_bias": config["qkv_bias"]}

    def obstacles(self, config: Settings, tensors: Tensors) -> dict[str, object]:
        has_pooler = _has_pooler(config, tensors)
        return {
            f"the pooler's {config['pooler_act']}": has_pooler and config["pooler_act"] != "tanh",
            "a pooler that its classifier doesn't use": has_pooler and "classifier.bias" in tensors,
        }

    def unused(self, model: ModelConfig) -> str:
        return super().unused(model) + "|pooler" * (not model.pre_logits)

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        kind = "ViTForImageClassification" if model.classes else "ViTModel"
        config: Settings = {
            "model_type": "vit",
            "architectures": [kind],
            "intermediate_size": model.mlp_width,
        }
        if not (model.classes or model.pre_logits):  # Or ViTModel would draw a random pooler.
            config["pooler_act"] = "linear"
            tensors["pooler.dense.weight"] = torch.eye(model.width)
            tensors["pooler.dense.bias"] = torch.zeros(model.width)
        return _under("vit", tensors) if model.classes else tensors, config


def _has_pooler(config: Settings, tensors: Tensors) -> bool:
    """Not one that only hands the class token on, as an export without a pre-logits layer has."""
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
        **{"image_processor_type": "BitImageProcessor", "resample": 3, **_MEANS["imagenet"]},
        **{"size": 256, "do_center_crop": True, "crop_size": 224},
    }
    ends = ViT.ends | {"reg_token": "embeddings.register_tokens"}
    block, qkv = ViT.block, ViT.qkv
    in_a_block: ClassVar = {
        **ViT.in_a_block | _NORMS | _LAYER_SCALES,
        **{"mlp.fc1": "mlp.fc1", "mlp.fc1 swiglu": "mlp.weights_in"},
        **{"mlp.fc2": "mlp.fc2", "mlp.fc2 swiglu": "mlp.weights_out"},
    }
    in_memory = _ATTENTION_IN_MEMORY | {r"\.down_proj": ".weights_out"}
    signs: ClassVar = {"registers", "SwiGLU", "joined pooling"}
    holds = signs | {"class token", "classifier", "mean pooling"}
    restates: ClassVar = {"layer_scale": 1.0, "qkv_bias": True, "patch_bias": True}

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        mlp = "swiglu" if config["use_swiglu_ffn"] else "gelu"
        has_registers = config["model_type"] != "dinov2"
        # Its classifier reads the class token and the mean. One that we wrote may need only one.
        head = tensors.get("classifier.weight")
        used = () if head is None else tuple(bool(half.any()) for half in head.chunk(2, dim=1))
        pools = {(True, True): "token_and_mean", (False, True): "mean"}
        return {
            "mlp": mlp,
            "mlp_size": usual_mlp_size(config["hidden_size"], mlp, config["mlp_ratio"]),
            "qkv_bias": config["qkv_bias"],
            "layer_scale": config["layerscale_value"] or 1.0,
            "registers": config.get("num_register_tokens", 4) * has_registers,
            "antialias_positions": has_registers,
            "pool": pools.get(used, "token"),  # type: ignore[arg-type]
            "class_token": True,
        }

    def unpack(self, tensors: Tensors, model: ModelConfig) -> Tensors:
        for gate in [name for name in tensors if ".gate_proj." in name]:
            halves = tensors.pop(gate), tensors.pop(gate.replace("gate_proj", "up_proj"))
            tensors[gate.replace("gate_proj", "weights_in")] = torch.cat(halves)
        if model.classes and model.pool != "token_and_mean":
            tensors["classifier.weight"] = tensors["classifier.weight"].chunk(2, 1)[
                model.pool == "mean"
            ]
        return tensors

    def lacks(self, model: ModelConfig) -> set[str]:
        lacking = super().lacks(model) | ({"MLP of that size"} if not _ratio(model) else set())
        is_pooled_by_the_head = model.pool in ("mean", "token_and_mean") and not model.classes
        return lacking | ({"such pooling without a head"} if is_pooled_by_the_head else set())

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        kind = "dinov2_with_registers" if model.registers else "dinov2"
        ending = "ForImageClassification" if model.classes else "Model"
        config = {
            "model_type": kind,
            "architectures": [kind.title().replace("_", "") + ending],
            "mlp_ratio": _ratio(model),
            "use_swiglu_ffn": model.mlp == "swiglu",
            "num_register_tokens": model.registers,
        }
        tensors["embeddings.mask_token"] = torch.zeros(1, model.width)
        if model.classes and model.pool != "token_and_mean":
            zeros = (0, model.width) if model.pool == "token" else (model.width, 0)
            tensors["classifier.weight"] = F.pad(tensors["classifier.weight"], zeros)
        return _under(kind, tensors) if model.classes else tensors, config


def _ratio(model: ModelConfig) -> int | None:
    """DINOv2's config takes only a whole one."""
    sizes = {usual_mlp_size(model.width, model.mlp, ratio): ratio for ratio in range(1, 17)}
    return sizes.get(model.mlp_width)


class DINOv3(Family):
    name, model_types = "dinov3", ("dinov3_vit",)
    defaults = Family.defaults | {
        **{"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536},
        **{"layer_norm_eps": 1e-5, "layerscale_value": 1.0, "rope_theta": 100.0},
        **{"use_gated_mlp": False, "num_register_tokens": 0, "key_bias": False},
        **dict.fromkeys(("query_bias", "value_bias", "proj_bias", "mlp_bias"), True),
    }
    processor = _MEANS["imagenet"]
    ends = DINOv2.ends | {"patch_embed.proj": "embeddings.patch_embeddings", "norm": "norm"}
    block = "layer"
    in_a_block: ClassVar = {
        **_NORMS | _LAYER_SCALES,
        **{"attn.qkv": "attention.{}_proj", "attn.proj": "attention.o_proj"},
        **{"mlp.fc1": "mlp.up_proj", "mlp.fc1 swiglu": "mlp.gate_proj mlp.up_proj"},
        "mlp.fc2": "mlp.down_proj",
    }
    in_memory: ClassVar = {r"^model\.layer\.": "layer."}
    signs: ClassVar = {"RoPE"}
    needs = signs | {"class token"}
    holds = signs | {"class token", "registers", "SwiGLU", "grid that isn't square"}
    restates: ClassVar = {"layer_scale": 1.0, "patch_bias": True}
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
        return super().unused(model) + r"|embeddings\.register_tokens" * (not model.registers)

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        biases = next(theirs for theirs, ours in self._BIASES.items() if ours == model.qkv_bias)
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
    ends: ClassVar = {
        "cls_token": "embeddings.class_embedding",
        "pos_embed": "embeddings.position_embedding.weight",
        "patch_embed.proj": "embeddings.patch_embedding",
        "norm_pre": "pre_layrnorm",
        "norm": "post_layernorm",
        "head": "classifier",
        "projection": "visual_projection",
    }
    block = "encoder.layers"
    in_a_block: ClassVar = {
        **{
            "norm1": "layer_norm1",
            "norm2": "layer_norm2",
            "mlp.fc1": "mlp.fc1",
            "mlp.fc2": "mlp.fc2",
        },
        **{"attn.qkv": "self_attn.{}_proj", "attn.proj": "self_attn.out_proj"},
    }
    signs: ClassVar = {"norm before the blocks"}
    needs = signs | {"class token"}
    holds = needs | {"projection"}
    restates = ViT.restates | {"patch_bias": False}

    def settings(self, config: Settings, tensors: Tensors) -> Settings:
        of_classifier = {"pool": "mean", "class_token": True, "final_norm": False}
        own = {"pre_norm": True, "patch_bias": False}
        projection = {"projection": len(tensors.get("visual_projection.weight", ())) or None}
        return own | (of_classifier if "classifier.weight" in tensors else projection)

    def unpack(self, tensors: Tensors, model: ModelConfig) -> Tensors:
        for name in {self.ends["cls_token"], self.ends["pos_embed"]} & tensors.keys():
            tensors[name] = tensors[name].reshape(1, -1, model.width)
        return tensors

    def unused(self, model: ModelConfig) -> str:
        others = r"|text_model|text_projection|logit_(scale|bias)"
        others += "" if model.projection else "|visual_projection"
        return super().unused(model) + others + "|post_layernorm" * (not model.final_norm)

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        tensors[self.ends["pos_embed"]] = tensors[self.ends["pos_embed"]][0]
        if model.has_class_token:
            tensors[self.ends["cls_token"]] = tensors[self.ends["cls_token"]].flatten()
        kind = {"clip": "CLIP", "siglip": "Siglip"}[self.name] + "VisionModel"
        config: Settings = {
            "model_type": self.model_types[1],
            "architectures": [f"{kind}WithProjection" if model.projection else kind],
            "intermediate_size": model.mlp_width,
            **({"projection_dim": model.projection} if model.projection else {}),
        }
        return _under("vision_model", tensors), config


class SigLIP(CLIP):
    name, model_types = "siglip", ("siglip", "siglip_vision_model")
    defaults = Family.defaults | {"hidden_act": "gelu_pytorch_tanh"}
    processor: ClassVar = {"resample": 3}
    ends = CLIP.ends | {
        "attn_pool.latent": "head.probe",
        **{"attn_pool.q": "head.q", "attn_pool.kv": "head.kv"},
        **{"attn_pool.proj": "head.attention.out_proj", "attn_pool.norm": "head.layernorm"},
        **{"attn_pool.mlp.fc1": "head.mlp.fc1", "attn_pool.mlp.fc2": "head.mlp.fc2"},
    }
    signs = holds = needs = {"attention pooling"}
    restates = ViT.restates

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
        return super().unused(model) + "|head" * (model.pool != "attention")

    def pack(self, tensors: Tensors, model: ModelConfig) -> tuple[Tensors, Settings]:
        for part in "weight", "bias":
            joined = torch.cat([tensors.pop(f"head.{each}.{part}") for each in ("q", "kv")])
            tensors[f"head.attention.in_proj_{part}"] = joined
        return super().pack(tensors, model)


FAMILIES = ViT(), DINOv2(), DINOv3(), CLIP(), SigLIP()
