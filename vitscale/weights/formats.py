"""The seam for other libraries' weights, and what its formats share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vitscale.config import DataConfig, ModelConfig
from vitscale.config.names import name_for, usual_mlp_size
from vitscale.config.plugins import Plugin
from vitscale.errors import UserError
from vitscale.model import Network
from vitscale.weights.card import ModelCard, Origin, Preprocessing
from vitscale.weights.sources import Source, Tensors, without_folders

_ACTIVATIONS = {"multi_label_classification": "sigmoid", "regression": "none"}


class Converted(NamedTuple):
    """A model in another library's terms."""

    tensors: Tensors  # for model.safetensors
    configs: dict[str, dict[str, Any]]  # JSON files, by name
    remarks: list[str]  # on what had to change


class WeightFormat(Plugin):
    """To read it, define `detect` and `open`. To write it, define `convert`."""

    seam = "format"

    def detect(self, file: Path) -> bool:
        """Whether this weights file, with what is beside it, is in this format."""
        return False

    def open(self, name: str, file: Path, hints: Mapping[str, Any]) -> Source:
        """`hints` are the user's model settings, for what the files don't say."""
        raise NotImplementedError

    def convert(self, model: Network, card: ModelCard) -> Converted:
        raise NotImplementedError

    def holds_pre_logits(self, model: ModelConfig) -> bool:
        """Whether this model's pre-logits layer can be written."""
        return False

    def usage(self, card: ModelCard) -> str:
        """Python that loads an exported FOLDER, for its README."""
        return ""


def refuse(name: str, features: Mapping[str, object]) -> None:
    """Raise if the model has any of these."""
    if found := [feature for feature, is_there in features.items() if is_there]:
        raise UserError(f"{name} can't be represented in vitscale. It has {'; '.join(found)}.")


def make_card(
    name: str,
    model: dict[str, Any],
    data: dict[str, Any] | None = None,
    class_names: Sequence[str] | None = None,
    origin: Origin | None = None,
) -> ModelCard:
    """From `model.` settings, with at least depth, width and patch_size, and `data.` settings."""
    if model["depth"] and model.get("mlp_size") == usual_mlp_size(
        model["width"], model.get("mlp", "gelu")
    ):
        model = model | {"mlp_size": None}
    try:
        fields = {"name": name_for(model), "recompute": "none", **model}
        if model["depth"]:  # or the nearest name's would count
            fields = {"mlp": "gelu", "mlp_size": None} | fields
        config = ModelConfig.parse(fields, section="model")
        preprocessing = DataConfig.parse(data or {}, section="data")
    except UserError as error:
        raise UserError(f"{name} can't be represented in vitscale. {error}") from error
    names = [str(label) for label in class_names or ()][: config.classes + 1]
    are_numbers = all(label in (f"{n}", f"LABEL_{n}") for n, label in enumerate(names))
    return ModelCard(
        model=config,
        preprocessing=Preprocessing.model_validate(preprocessing, from_attributes=True),
        class_names=None if are_numbers or len(names) != config.classes else names,
        origin=origin or Origin(name=without_folders(name)),
    )


def problem_type(model: ModelConfig) -> dict[str, str]:
    """For a config.json: transformers' word for a head that isn't a softmax."""
    kinds = {activation: kind for kind, activation in _ACTIVATIONS.items()}
    is_usual = model.activation == "softmax" or not model.classes
    return {} if is_usual else {"problem_type": kinds[model.activation]}


def head_activation(config: Mapping[str, Any]) -> str | None:
    """From a config.json"""
    return _ACTIVATIONS.get(config.get("problem_type") or "")
