"""A model in another library's terms."""

from typing import Any, NamedTuple

from vitscale.weights.card import ModelCard
from vitscale.weights.source import Tensors


class Converted(NamedTuple):
    tensors: Tensors
    configs: dict[str, dict[str, Any]]  # by file name
    remarks: list[str]  # on what had to change


def label_names(card: ModelCard) -> list[str]:
    """Given none, both libraries would make some up, and take 1,000 classes for ImageNet's."""
    return card.class_names or [str(number) for number in range(card.model.classes)]


def timm_preprocessing(card: ModelCard) -> dict[str, Any]:
    """A `pretrained_cfg`."""
    data = card.preprocessing
    return {
        "input_size": [3, *card.model.input_size],
        "fixed_input_size": True,
        "interpolation": data.interpolation,
        "crop_pct": data.center_crop,
        "crop_mode": "squash" if data.resize == "squash" else "center",
        "mean": data.mean,
        "std": data.std,
    }
