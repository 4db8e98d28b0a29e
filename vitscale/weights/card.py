"""All that is needed to use a model's weights. It travels with them."""

from typing import Any, Literal

from pydantic import BaseModel

from vitscale.config import Config, ModelConfig

# A loaded model runs on any device, and all of it can be trained, however it was trained before.
_PLAIN_LAYOUT = {"attention": "auto", "recompute": "none", "recompute_blocks": None, "freeze": None}


class Preprocessing(BaseModel):
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    interpolation: str
    center_crop: float
    resize: str = "crop"


class Training(BaseModel):
    """How the weights came about."""

    settings: dict[str, Any]  # the run's config, by dotted name
    step: int
    is_ema: bool
    evaluation: dict[str, float | None]  # the run's validation metrics at that step, if any


class ModelCard(BaseModel):
    format_version: Literal[1] = 1
    model: ModelConfig
    preprocessing: Preprocessing
    class_names: list[str] | None
    training: Training | None = None

    @property
    def labels(self) -> list[str]:
        """The classes' names, or else their numbers."""
        return self.class_names or list(map(str, range(self.model.classes)))


def describe_model(config: Config, class_names: list[str] | None) -> ModelCard:
    return ModelCard(
        model=config.model.model_copy(update=_PLAIN_LAYOUT),
        preprocessing=Preprocessing.model_validate(config.data, from_attributes=True),
        class_names=class_names,
    )
