"""The model card: all that is needed to use a model's weights. It is stored with them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, InstanceOf, model_validator

from vitscale.config import Config, ModelConfig
from vitscale.config.run import ShortSide
from vitscale.config.text import TextConfig
from vitscale.data.io.tokenizer import Tokenizer
from vitscale.errors import UserError
from vitscale.store import upgrade
from vitscale.store.json_files import EDITED_ON_PURPOSE, StoredFile

# A loaded model runs on any device, and all of it can be trained, however it was trained before.
_PLAIN_LAYOUT = {"attention": "auto", "recompute": "none", "recompute_blocks": None, "freeze": None}
_PLAIN_LAYOUT |= {
    name: field.default for name, field in ModelConfig.model_fields.items() if "lora" in name
}


NORMALISATIONS = {
    "inception": {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)},
    "imagenet": {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)},
    "clip": {
        "mean": (0.48145466, 0.4578275, 0.40821073),
        "std": (0.26862954, 0.26130258, 0.27577711),
    },
}

ScoredOn = Literal["validation", "test", "training"]  # what a run's data.val held
Spread = Annotated[FiniteFloat, Field(gt=0)]


class Preprocessing(BaseModel):
    mean: tuple[FiniteFloat, FiniteFloat, FiniteFloat]
    std: tuple[Spread, Spread, Spread]
    interpolation: Literal["bilinear", "bicubic"]
    center_crop: Annotated[float, Field(gt=0, le=1)]
    resize: Literal["crop", "squash", "pad"] = "crop"
    short_side: ShortSide | None = None


class Change(BaseModel):
    """A change of a setting or of the data in the course of a run."""

    step: int  # the last with the old value
    name: str
    before: Any
    after: Any


class Training(BaseModel):
    """How the weights came about."""

    settings: dict[str, Any]  # those of its last step, by dotted name
    step: int
    is_ema: bool
    evaluation: dict[str, float | None]  # the run's validation metrics at that step, if any
    scored_on: ScoredOn = "validation"
    precision: str | None = None
    changes: list[Change] = []
    skipped_steps: int = 0


class Origin(BaseModel):
    """The published weights that a model derives from. Every later run passes the record on."""

    name: str
    family: str | None = None
    licence: dict[str, str] = {}  # the Hub's license, license_name and license_link
    licence_files: dict[str, str] = {}  # their text, by name


class Lora(BaseModel):
    """A LoRA run's adapter, and the weights that it adapts."""

    rank: int
    alpha: float
    unfrozen: tuple[str, ...]
    new_layers: list[str] = []  # These are unfrozen because the base lacks them.
    base: str | None = None  # a Hugging Face id, or the last part of a path
    base_library: str | None = None
    base_model: ModelConfig | None = None
    checksum: str | None = None  # of the terms, in a model folder
    mark: dict[str, list[float]] = {}  # the first merged values of a matrix, in an export


class ModelCard(StoredFile):
    """A model's architecture, preprocessing, class names and history."""

    editable = ("class_names",)
    fix = f"Restore it, or run its training's command again. {EDITED_ON_PURPOSE}"

    format_version: int = 3
    model: ModelConfig
    text: TextConfig | None = None
    preprocessing: Preprocessing
    class_names: list[str] | None
    training: Training | None = None
    lora: Lora | None = None
    origin: Origin | None = None
    taught_by: list[Origin] = []  # The teachers' origins, whose licences may cover the model.
    is_normalisation_known: bool = True  # if not, the preprocessing's mean and std are a guess
    weights_checksum: str | None = None  # in a model folder
    tokenizer: InstanceOf[Tokenizer] | None = Field(None, exclude=True)  # It has files of its own.

    @classmethod
    def upgrade(cls, content: dict[str, Any], path: Any) -> None:
        upgrade.card(content)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names, classes = self.class_names, self.model.classes
        if names and len(names) != classes:
            raise ValueError(f"class_names has {len(names):,} names for {classes:,} classes.")
        if self.model.plugin_settings and not self.model.head:
            raise ValueError(f"model.{min(self.model.plugin_settings)} is no setting.")
        return self

    def normalised_by(self, mean: Sequence[float], std: Sequence[float]) -> Self:
        """Return a copy that states this normalisation as a fact."""
        stated = Preprocessing.model_validate(dict(self.preprocessing) | {"mean": mean, "std": std})
        return self.model_copy(update={"preprocessing": stated, "is_normalisation_known": True})

    def without_text(self) -> Self:
        return self.model_copy(update={"text": None, "tokenizer": None})

    def with_tokenizer_in(self, folder: Path) -> Self:
        """Return a copy with the tokenizer that is stored in a checkpoint or a model folder."""
        return self.model_copy(update={"tokenizer": self.text and Tokenizer.stored_in(folder)})

    @property
    def family(self) -> str | None:
        return self.origin.family if self.origin else None

    @property
    def origins(self) -> list[Origin]:
        return [self.origin, *self.taught_by] if self.origin else list(self.taught_by)

    @property
    def labels(self) -> list[str]:
        """The classes' names, or else their numbers."""
        return self.class_names or list(map(str, range(self.model.classes)))


def describe_model(
    config: Config, class_names: list[str] | None, earlier: ModelCard | None = None
) -> ModelCard:
    """Return the card of `config`'s model. It keeps the `earlier` origins and tokenizer."""
    return ModelCard(
        model=config.model.model_copy(update=_PLAIN_LAYOUT),
        text=config.text_tower,
        tokenizer=earlier.tokenizer if earlier and config.text_tower else None,
        preprocessing=Preprocessing.model_validate(config.data, from_attributes=True),
        class_names=class_names and _padded(class_names, config.model.classes),
        origin=earlier.origin if earlier else None,
        taught_by=earlier.taught_by if earlier else [],
    )


def _padded(names: list[str], classes: int) -> list[str]:
    """Add names for the spare rows of a head that is larger than the class list."""
    return [*names, *(f"unused {number}" for number in range(len(names), classes))]


def tokenizer_for(config: Config, card: ModelCard | None) -> Tokenizer:
    """Return the tokenizer that came with a trained tower, or else that of text.tokenizer."""
    named, own = config.text.tokenizer, card.tokenizer if card else None
    if not own:
        if not named:
            raise UserError(
                "The text tower has no tokenizer. Give a Hugging Face id or a folder, as in "
                "--text.tokenizer openai/clip-vit-base-patch32."
            )
        return Tokenizer(named)
    assert card
    is_new = named and "text.tokenizer" in config.origins.by_user
    if (
        is_new
        and card.text
        and named != card.text.tokenizer
        and not own.is_like(Tokenizer(str(named)))
    ):
        raise UserError(
            f"The text tower was trained with another tokenizer than {named}. Leave text.tokenizer "
            "unset, or start a new run with a new tower, as --finetune.head new gives."
        )
    return own
