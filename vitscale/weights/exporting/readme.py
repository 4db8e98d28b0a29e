"""The model card that the Hugging Face Hub shows."""

import re
from pathlib import Path
from typing import Any

import yaml

from vitscale import __version__
from vitscale.planning.parameters import count_parameters
from vitscale.weights.card import ModelCard, Training
from vitscale.weights.exporting.converted import Converted
from vitscale.weights.importing.hub import match_id

_SECTIONS = ("model", "objective", "augment", "optim", "finetune")
# The others are paths, which are not for publishing, or say nothing of what was learned.
_SETTINGS = (
    *("train.batch_size", "train.duration", "train.warmup", "train.seed", "data.run_length"),
    *("data.mean", "data.std", "data.interpolation", "data.center_crop", "data.resize"),
)
_USE = {
    "timm": """\
import timm
from PIL import Image

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()  # or "hf-hub:ORG/NAME"
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
outputs = model(transform(Image.open("photo.jpg").convert("RGB"))[None])
""",
    "transformers": """\
from PIL import Image
from transformers import AutoImageProcessor, {auto}

model = {auto}.from_pretrained("FOLDER")  # or "ORG/NAME"
processor = AutoImageProcessor.from_pretrained("FOLDER")  # it needs timm
outputs = model(**processor(Image.open("photo.jpg").convert("RGB"), return_tensors="pt"))
""",
}


def write_readme(
    path: Path, title: str, card: ModelCard, library: str, converted: Converted
) -> None:
    model, data = card.model, card.preprocessing
    task = "image-classification" if model.classes else "image-feature-extraction"
    auto = "AutoModelForImageClassification" if model.classes else "AutoModel"
    head = f"{model.classes:,} classes" if model.classes else "no head"
    kind = "ResNet" if model.is_resnet else "Vision Transformer"
    sections = [
        f"---\nlibrary_name: {library}\npipeline_tag: {task}\ntags: [vit, vitscale]\n---",
        f"# {_as_text(title)}",
        f"A {kind} of {count_parameters(model):,} parameters: {model.shape}, {model.pixels}, "
        f"{head}. Exported by vitscale {__version__}.",
        *converted.remarks,
        f"## Use\n\n```python\n{_USE[library].format(auto=auto)}```",
        f"Images are resized ({data.interpolation}, {data.resize}), cut to their central "
        f"{data.center_crop:.1%}, and normalised with mean {data.mean} and std {data.std}.",
        f"## Accuracy\n\n{_accuracy(card)}",
        f"## Recipe\n\n{_recipe(card.training)}",
    ]
    path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _accuracy(card: ModelCard) -> str:
    training = card.training
    if not training or training.evaluation.get("val_top1") is None or not card.model.classes:
        return "None was measured for these weights with these settings."
    metrics, prefix = training.evaluation, "ema" if training.is_ema else "val"
    top1, top5 = metrics[f"{prefix}_top1"], metrics[f"{prefix}_top5"]
    return (
        f"Top-1 {top1:.2f}% and top-5 {top5:.2f}%, measured on the run's "
        f"{metrics['val_samples']:,.0f} validation images after step {training.step:,}."
    )


def _recipe(training: Training | None) -> str:
    if training is None:
        return "Not known: the weights came without one."
    recipe: dict[str, dict[str, Any]] = {}
    for name, value in training.settings.items():
        section, _, field = name.partition(".")
        if section in _SECTIONS or name in _SETTINGS:
            recipe.setdefault(section, {})[field] = value
    init = training.settings.get("init")
    start = f"from {_as_text(_without_folders(init))}" if init else "from scratch"
    weights = "The averaged weights" if training.is_ema else "The weights"
    text = yaml.safe_dump(recipe, sort_keys=False)
    return f"{weights} after {training.step:,} steps {start}.\n\n```yaml\n{text}```"


def _without_folders(source: str) -> str:
    return source if match_id(source) else Path(source).name


def _as_text(text: str) -> str:
    """So that a name is never read as Markdown or HTML."""
    return re.sub(r"[^\w ./-]", lambda character: f"&#{ord(character[0])};", text)
