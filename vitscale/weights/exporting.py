"""Writes a model as another library's folder, with a model card for the Hugging Face Hub."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import yaml

from vitscale import __version__
from vitscale.config import Config
from vitscale.config.plugins import find
from vitscale.errors import UserError
from vitscale.store.atomic import new_folder, staged_folder
from vitscale.weights.card import Change, ModelCard, Origin, Training, describe_model
from vitscale.weights.checkpoint import PRECISION
from vitscale.weights.formats import Converted, WeightFormat
from vitscale.weights.licences import files_of, licence_of
from vitscale.weights.sources import Source, public_name, shapes_of
from vitscale.weights.tensor_files import write_tensor_file

log = logging.getLogger(__name__)

_ADD_THE_LICENCE = (
    "Its licence's text didn't come with it. Add a copy before you share these weights."
)


def export(
    source: Source,
    config: Config,
    folder: Path,
    library: str,
    headless: bool = False,
    overwrite: bool = False,
) -> None:
    """Write `source` in the format of `library`, with the input size and preprocessing of `config`.

    `folder` appears only once it is complete.
    """
    source.require_finished()
    folder = new_folder(folder, overwrite, [source.name.partition("#")[0]])
    target = find("format", library)()
    if all(
        getattr(type(target), n) is vars(WeightFormat)[n] for n in ("convert", "convert_source")
    ):
        raise UserError(f"The format {library} can only be read.")
    card = _exported_card(source, config, target, headless)
    if card.model.head and not target.holds_any_head:
        raise UserError(
            f"{library} has no head like {card.model.head}. Add --headless for the backbone alone, "
            "or use the whole model through vitscale.load_model."
        )
    if card.preprocessing.resize == "pad" and not target.holds_any_head:
        raise UserError(
            f"{library}'s preprocessing can't pad as data.resize pad does. Choose what it does "
            "instead, as --data.resize crop or squash."
        )
    if card.model.pre_logits and not target.holds_pre_logits(card.model):
        raise UserError(
            f"{library}'s classifier has no pre-logits layer (model.pre_logits), but this one has. "
            "Fine-tune it, which gives it a linear head, or add --headless for its features."
        )
    if card.model.has_pattern and not target.holds_pattern(card.model):
        raise UserError(
            f"{library} can't express {' and '.join(card.model.pattern_settings)}, so it would "
            "compute other outputs from these weights. Use vitscale.load_model, or fine-tune the "
            "model with global attention first."
        )
    converted = target.convert_source(source, card)
    if source.card.text and not (card.text or headless):
        converted.remarks.append(f"{library} has no text tower, so this is the image tower alone.")
    for remark in converted.remarks:
        log.info("%s", remark)
    for origin in filter(_lacks_licence_text, card.origins):
        log.warning("%s: %s", origin.name, _ADD_THE_LICENCE)
    try:
        with staged_folder(folder, overwrite) as draft:
            if converted.tensors:
                write_tensor_file(draft / converted.tensor_file, converted.tensors)
            if converted.write_more:
                converted.write_more(draft)
            for name, content in converted.configs.items():
                (draft / name).write_text(json.dumps(content, indent=2) + "\n")
            if card.tokenizer:
                card.tokenizer.write(draft)
            for name, text in _licence_files(card).items():
                (draft / name).write_text(text, encoding="utf-8", newline="")
            _write_readme(
                draft / "README.md", folder.name, card, library, target.usage(card), converted
            )
    except OSError as error:
        raise UserError(f"Can't write {folder}: {error}") from error


def _exported_card(
    source: Source, config: Config, target: WeightFormat, headless: bool
) -> ModelCard:
    old = source.card
    if headless and old.model.head and config.data.resize == "pad":  # Only the detector padded.
        config = config.with_data(resize="crop")
    card = describe_model(config, None if headless else old.class_names, old)
    card = card.without_text() if headless or not target.holds_text() else card
    training = old.training
    now, before = ((c.preprocessing, c.model.grid, c.model.attention_in_words) for c in (card, old))
    if training and now != before:
        training = training.model_copy(update={"evaluation": {}})  # The scores don't apply.
    model = card.model.without_head(projection=None) if headless else card.model
    if headless and model.pool == "token_and_mean":  # No library has this pooling without a head.
        model = model.model_copy(update={"pool": "token", "pre_logits": False})
    if headless and not target.holds_pre_logits(model):
        model = model.model_copy(update={"pre_logits": False})
    return card.model_copy(update={"model": model, "training": training})


# The model card that the Hugging Face Hub shows.

_PUBLIC_SECTIONS = ("model", "text", "objective", "augment", "optim", "finetune")
# The remaining settings are private paths, or say nothing about what was learned.
_PUBLIC_SETTINGS = (
    "train.batch_size", "train.duration", "train.warmup", "train.seed", "data.run_length",
    "data.task", "data.balance", "data.white_level", "train.fp8", PRECISION,
    "data.mean", "data.std", "data.interpolation", "data.center_crop", "data.resize",
)  # fmt: skip
_SCORES = {
    "top1": "Top-1 {top1:.2f}% and top-5 {top5:.2f}%",
    "mean_recall": "A mean recall at 1, 5 and 10 of {mean_recall:.2f}% in retrieval",
    "map": "mAP {map:.2f}%",
    "mean_error": "A mean absolute error of {mean_error:.4g}",
}
_OUTPUTS = {
    "softmax": "A softmax over the outputs gives the classes' probabilities.",
    "sigmoid": "A sigmoid of each output gives that class's probability. Don't take a softmax.",
    "none": "The outputs are predicted values. Don't take a softmax.",
}


def _write_readme(
    path: Path, title: str, card: ModelCard, library: str, usage: str, converted: Converted
) -> None:
    model, data = card.model, card.preprocessing
    task = "image-classification" if model.classes else "image-feature-extraction"
    head = f"{model.classes:,} classes" if model.classes else "no head"
    head = "a head that predicts each pixel" if model.pixel_head else head
    if card.text:
        task, head = "zero-shot-image-classification", f"and a text tower of {card.text.shape}"
    kind = "ResNet" if model.is_resnet else "Vision Transformer"
    parameters = sum(shape.numel() for shape in shapes_of(model, card.text).values())
    metadata = {"library_name": library, "pipeline_tag": task, "tags": ["vit", "vitscale"]}
    metadata |= card.origin.licence if card.origin else {}
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, default_flow_style=None)}---",
        f"# {_escape(title)}",
        f"A {kind} of {parameters:,} parameters: {model.shape}, {model.pixels}, "
        f"{head}. Exported by vitscale {__version__}.",
        *map(_escape_markup, converted.remarks),
        f"## Use\n\n```python\n{usage}```" if usage else "## Use",
        f"Images are resized ({data.interpolation}, {data.resize}), cut to their central "
        f"{data.center_crop:.1%}, and normalised with mean {data.mean} and std {data.std}.",
    ]
    if model.classes:
        sections.append(_OUTPUTS[model.activation])
    sections += [
        "## Accuracy",
        _describe_accuracy(card),
        "## Recipe",
        _describe_recipe(card.training),
    ]
    if card.origins:
        sections += ["## Licence", *(_describe_licence(origin, card) for origin in card.origins)]
    path.write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _describe_licence(origin: Origin, card: ModelCard) -> str:
    how = (
        "derive from" if origin is card.origin else "were distilled from a model that derives from"
    )
    start, licence = f"These weights {how} {_escape(origin.name)}", licence_of(origin)
    files = [
        name for name, text in _licence_files(card).items() if text in files_of(origin).values()
    ]
    see = f" See {', '.join(files)}." if files else ""
    see += f" {_ADD_THE_LICENCE}" if _lacks_licence_text(origin) else ""
    if licence:
        return f"{start}, whose licence is {_escape(licence)}.{see}"
    return f"{start}.{see or ' Its files state no licence, so check it before you share them.'}"


def _licence_files(card: ModelCard) -> dict[str, str]:
    """Return the licence texts by file name. A teacher's files are named like teacher1-LICENSE."""
    files = files_of(card.origin)
    for number, origin in enumerate(card.taught_by, start=1):
        files |= {f"teacher{number}-{name}": text for name, text in files_of(origin).items()}
    return files


def _lacks_licence_text(origin: Origin) -> bool:
    return origin.licence.get("license") == "other" and not files_of(origin)


def _describe_accuracy(card: ModelCard) -> str:
    training = card.training
    metrics = training.evaluation if training and (card.model.classes or card.text) else {}
    prefix = "ema" if training and training.is_ema else "val"
    scores = {n.removeprefix(f"{prefix}_"): v for n, v in metrics.items() if v is not None}
    stated = [text.format(**scores) for name, text in _SCORES.items() if name in scores]
    if not training or not stated:
        return "None was measured for these weights with these settings."
    images = f"{training.scored_on} images"
    if training.scored_on == "training":
        images = "images, which include some that it was trained on,"
    text = (
        f"{stated[0]}, measured on the run's {metrics['val_samples']:,.0f} {images} after step "
        f"{training.step:,}."
    )
    if undecodable := metrics.get("val_undecodable"):
        outcome = "are left out" if "mean_error" in scores else "count as misses"
        text += f" {undecodable:,.0f} of them can't be decoded, and {outcome}."
    return text


def _describe_recipe(training: Training | None) -> str:
    if training is None:
        return "Not known: the weights came without one."
    recipe: dict[str, dict[str, Any]] = {}
    for name, value in training.settings.items():
        section, _, field = name.partition(".")
        if section in _PUBLIC_SECTIONS or name in _PUBLIC_SETTINGS:
            recipe.setdefault(section, {})[field] = value
    if not recipe.get("text", {}).get("depth"):
        recipe.pop("text", None)
    elif tokenizer := recipe["text"]["tokenizer"]:
        recipe["text"]["tokenizer"] = public_name(tokenizer)
    if teacher := training.settings.get("objective.teacher"):
        recipe["objective"]["teacher"] = public_name(teacher)
    init = training.settings.get("init")
    start = f"from {_escape(public_name(init))}" if init else "from scratch"
    weights = "The averaged weights" if training.is_ema else "The weights"
    text = yaml.safe_dump(recipe, sort_keys=False)
    skipped = (
        f", of which {training.skipped_steps:,} were skipped" if training.skipped_steps else ""
    )
    precision = f" in {training.precision}" if training.precision else ""
    paragraphs = [
        f"{weights} after {training.step:,} steps {start}{precision}{skipped}.",
        f"```yaml\n{text}```",
        *map(_describe_change, training.changes),
    ]
    return "\n\n".join(paragraphs)


def _describe_change(change: Change) -> str:
    name = change.name
    is_public = name.partition(".")[0] in _PUBLIC_SECTIONS or name in _PUBLIC_SETTINGS
    before = _escape(str(change.before)) if is_public else "another"
    return f"Until step {change.step:,}, {_escape(name)} was {before}."


def _escape_markup(sentence: str) -> str:
    """Keep a name in one of our own sentences from being read as HTML or a link."""
    return re.sub(r"[<\[]", lambda character: f"&#{ord(character[0])};", sentence)


def _escape(text: str) -> str:
    """Escape a name so that it is never read as Markdown or HTML."""
    return re.sub(r"[^\w ./-]", lambda character: f"&#{ord(character[0])};", text)
