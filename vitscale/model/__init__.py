"""The Vision Transformer, its hybrids and a ResNet baseline. They know nothing of parallelism."""

from typing import Any

from torch import nn

from vitscale.config import ModelConfig
from vitscale.config.plugins import find
from vitscale.config.section import Section
from vitscale.config.text import TextConfig
from vitscale.errors import UserError, did_you_mean
from vitscale.model.block import Block
from vitscale.model.network import Network
from vitscale.model.text import TextTower
from vitscale.model.vit import VisionTransformer
from vitscale.rng import RandomKey

__all__ = ["Block", "Network", "RandomKey", "VisionTransformer", "create_model", "new_network"]


def create_model(name: str, **model_fields: Any) -> Network:
    """Return a newly initialised model, such as "B/16" or "vit_base_patch16_224".

    The fields are those of the `--model.` flags.
    """
    return new_network(plain_config({"name": name, "recompute": "none", **model_fields}))


def plain_config(fields: dict[str, Any]) -> ModelConfig:
    """Return the settings of a model that is used outside a run."""
    config = ModelConfig.parse(fields)
    head = find("model.head", config.head).Settings if config.head else Section
    if unknown := config.plugin_settings.keys() - head.model_fields.keys():
        known = [*ModelConfig.model_fields, *head.model_fields]
        raise UserError(f"Unknown setting {min(unknown)}.{did_you_mean(min(unknown), known)}")
    config = config.model_copy(update=dict(head.parse(config.plugin_settings, section="model")))
    if config.projection and config.classes:
        raise UserError("A model with a classifier can't have a projection. Set num_classes to 0.")
    if config.lora_rank:
        raise UserError("lora_rank is a setting of a run. In a loop of your own, use peft.")
    if config.recompute == "auto":
        raise UserError("recompute: auto needs a run's batch. Choose none, cheap, mlp or full.")
    return config


def new_network(config: ModelConfig, text: TextConfig | None = None) -> Network:
    if config.is_resnet:
        from vitscale.model.resnet import ResNet  # timm takes seconds to import

        return ResNet(config)
    model = VisionTransformer(config)
    if text:
        model.text = TextTower(text, config)
        if model.projection:
            model.projection.requires_grad_(config.freeze != "all")
            nn.init.normal_(model.projection.weight, std=config.features**-0.5)
    return model
