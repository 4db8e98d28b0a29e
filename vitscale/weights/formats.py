"""The plug-in interface for other libraries' weight formats, and the helpers that they share."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vitscale.config import DataConfig, ModelConfig
from vitscale.config.names import name_for, usual_mlp_size
from vitscale.config.plugins import Plugin
from vitscale.errors import UserError
from vitscale.model import Network
from vitscale.weights.card import ModelCard, Origin, Preprocessing
from vitscale.weights.loading import build_model
from vitscale.weights.sources import Source, Tensors, public_name

_ACTIVATIONS = {"multi_label_classification": "sigmoid", "regression": "none"}


class Converted(NamedTuple):
    """A model's files in another library's format."""

    tensors: Tensors  # The content of `tensor_file`, which isn't written if there are none.
    configs: dict[str, dict[str, Any]]  # The JSON files, by name.
    remarks: list[str]  # Sentences on what had to change.
    tensor_file: str = "model.safetensors"
    write_more: Callable[[Path], object] | None = None  # It adds other files to the folder.


class WeightFormat(Plugin):
    """A library's weight format. Define `detect` and `open` to read it, and `convert` to write."""

    seam = "format"
    holds_any_head = False  # If true, `convert` also takes a model with a plug-in's head.

    def detect(self, file: Path) -> bool:
        """Return whether this weights file, with the files beside it, is in this format."""
        return False

    def open(self, name: str, file: Path, hints: Mapping[str, Any]) -> Source:
        """Open the weights. `hints` are the user's model settings, for what the files don't say."""
        raise NotImplementedError

    def convert(self, model: Network, card: ModelCard) -> Converted:
        """Return the files that hold the model in this format."""
        raise NotImplementedError

    def convert_source(self, source: Source, card: ModelCard) -> Converted:
        """Do the same from the source, for a format that needs more than the model."""
        return self.convert(build_model(source, card.model, card.text), card)

    def holds_pre_logits(self, model: ModelConfig) -> bool:
        """Return whether this format can hold the model's pre-logits layer."""
        return False

    def holds_text(self) -> bool:
        """Return whether `convert` takes a model with a text tower. If not, that is left out."""
        return False

    def holds_pattern(self, model: ModelConfig) -> bool:
        """Return whether this format can express the model's attention, if that isn't global."""
        return False

    def usage(self, card: ModelCard) -> str:
        """Return Python code that loads an exported FOLDER, for its README."""
        return ""


def refuse_features(name: str, features: Mapping[str, object]) -> None:
    """Raise if the model has an unsupported feature. Each description maps to whether it has."""
    if found := [feature for feature, is_there in features.items() if is_there]:
        raise UserError(f"{name} can't be represented in vitscale. It has {'; '.join(found)}.")


def make_card(
    name: str,
    model: dict[str, Any],
    data: dict[str, Any] | None = None,
    class_names: Sequence[str] | None = None,
    origin: Origin | None = None,
) -> ModelCard:
    """Build a card from `model.` and `data.` settings. It needs depth, width and patch_size."""
    mlp = model.get("mlp", "gelu")
    if model["depth"] and model.get("mlp_size") == usual_mlp_size(model["width"], mlp):
        model = model | {"mlp_size": None}
    try:
        fields = {"name": name_for(model), "recompute": "none", **model}
        if model["depth"]:  # Otherwise the MLP would be that of the nearest named size.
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
        origin=origin or Origin(name=public_name(name)),
    )


def problem_type(model: ModelConfig) -> dict[str, str]:
    """Return the config.json entry by which transformers marks a head that isn't a softmax."""
    kinds = {activation: kind for kind, activation in _ACTIVATIONS.items()}
    is_usual = model.activation == "softmax" or not model.classes
    return {} if is_usual else {"problem_type": kinds[model.activation]}


def head_activation(config: Mapping[str, Any]) -> str | None:
    """Return the head's activation as a config.json states it, or None for a softmax."""
    return _ACTIVATIONS.get(config.get("problem_type") or "")
