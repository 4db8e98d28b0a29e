"""A folder that timm or transformers loads with its own ordinary call."""

import json
import logging
from pathlib import Path
from typing import Literal

from vitscale.config import Config, ModelConfig
from vitscale.errors import UserError
from vitscale.files import new_folder, staged
from vitscale.weights.card import ModelCard, describe_model
from vitscale.weights.exporting import to_timm, to_transformers
from vitscale.weights.exporting.readme import write_readme
from vitscale.weights.loading import build_model
from vitscale.weights.source import Source
from vitscale.weights.tensor_file import write_tensor_file

log = logging.getLogger(__name__)


def export(
    source: Source,
    config: Config,
    folder: Path,
    library: Literal["timm", "transformers"],
    headless: bool = False,
) -> None:
    """With the input size and preprocessing of `config`. `folder` appears once it is whole."""
    folder = new_folder(folder)
    card = _card(source, config, library, headless)
    if card.model.pre_logits and (card.model.classes or not _has_pooler(card.model, library)):
        raise UserError(
            f"{library}'s classifier has no pre-logits layer (model.pre_logits), but this one has. "
            "Fine-tune it, which gives it a linear head, or add --headless for its features."
        )
    model = build_model(source, card.model)
    converted = (to_timm if library == "timm" else to_transformers).convert(model, card)
    for remark in converted.remarks:
        log.info("%s", remark)
    try:
        with staged(folder) as draft:
            draft.mkdir(parents=True)
            write_tensor_file(draft / "model.safetensors", converted.tensors)
            for name, content in converted.configs.items():
                (draft / name).write_text(json.dumps(content, indent=2) + "\n")
            write_readme(draft / "README.md", folder.name, card, library, converted)
    except OSError as error:
        raise UserError(f"Can't write {folder}: {error}") from error


def _card(source: Source, config: Config, library: str, headless: bool) -> ModelCard:
    old, card = source.card, describe_model(config, None if headless else source.card.class_names)
    training = old.training
    if training and (card.preprocessing, card.model.grid) != (old.preprocessing, old.model.grid):
        training = training.model_copy(update={"evaluation": {}})  # it was measured otherwise
    bare = {
        "num_classes": 0,
        "pre_logits": card.model.pre_logits and _has_pooler(card.model, library),
    }
    model = card.model.model_copy(update=bare if headless else {})
    return card.model_copy(update={"model": model, "training": training})


def _has_pooler(model: ModelConfig, library: str) -> bool:
    """transformers' ViTModel has the pre-logits layer under that name."""
    return library == "transformers" and not to_transformers.beyond_their_vit(model)
