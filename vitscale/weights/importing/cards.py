"""The card of an imported model."""

from collections.abc import Mapping, Sequence
from typing import Any

from vitscale.config import DataConfig, ModelConfig
from vitscale.config.names import name_for
from vitscale.errors import UserError
from vitscale.weights.card import ModelCard, Preprocessing


def refuse(name: str, features: Mapping[str, object]) -> None:
    """Raise if the model has any of these."""
    if found := [feature for feature, is_there in features.items() if is_there]:
        raise UserError(f"{name} can't be represented in vitscale. It has {'; '.join(found)}.")


def make_card(
    name: str, model: dict[str, Any], data: dict[str, Any], class_names: Sequence[str] | None
) -> ModelCard:
    if model["depth"] and model["mlp_size"] == 4 * model["width"]:
        model = model | {"mlp_size": None}
    try:
        fields = {"name": name_for(model), "recompute": "none", **model}
        config = ModelConfig.parse(fields, section="model")
        preprocessing = DataConfig.parse(data, section="data")
    except UserError as error:
        raise UserError(f"{name} can't be represented in vitscale. {error}") from error
    names = [str(label) for label in class_names or ()][: config.classes + 1]
    are_numbers = all(label in (f"{n}", f"LABEL_{n}") for n, label in enumerate(names))
    return ModelCard(
        model=config,
        preprocessing=Preprocessing.model_validate(preprocessing, from_attributes=True),
        class_names=None if are_numbers or len(names) != config.classes else names,
    )
