"""A finished model: its weights in safetensors, beside its card."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from vitscale.errors import UserError, storage_failure
from vitscale.files import staged, write_text
from vitscale.weights.card import ModelCard
from vitscale.weights.tensor_file import write_tensor_file

WEIGHTS = "model.safetensors"
CARD = "vitscale.json"


def save_model(folder: Path, weights: dict[str, Tensor], card: ModelCard) -> None:
    try:
        folder.mkdir(exist_ok=True)
        write_text(folder / CARD, card.model_dump_json(indent=2))
        with staged(folder / WEIGHTS) as draft:
            write_tensor_file(draft, weights)
    except OSError as error:
        raise storage_failure(f"Can't write the model to {folder}", error) from error


def read_card(folder: Path) -> ModelCard:
    with _reading(folder):
        return ModelCard.model_validate_json((folder / CARD).read_bytes())


def read_weights(folder: Path) -> dict[str, Tensor]:
    with _reading(folder):
        return load_file(folder / WEIGHTS)


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValidationError, SafetensorError) as error:
        raise UserError(f"{folder} is damaged, or from a newer vitscale: {error}") from error
