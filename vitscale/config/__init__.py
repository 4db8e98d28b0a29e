"""Typed, frozen settings, and how recipes and flags become them. Imports no torch."""

from vitscale.config.loading import dotted_settings, load_config, to_yaml
from vitscale.config.model import ModelConfig
from vitscale.config.run import (
    AugmentConfig,
    Config,
    DataConfig,
    ObjectiveConfig,
    OptimConfig,
)

__all__ = [
    "AugmentConfig",
    "Config",
    "DataConfig",
    "ModelConfig",
    "ObjectiveConfig",
    "OptimConfig",
    "dotted_settings",
    "load_config",
    "to_yaml",
]
