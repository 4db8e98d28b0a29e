"""Opens a peft adapter as its merged model, and writes a LoRA run's adapter for peft."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vitscale.config.model import ModelConfig
from vitscale.errors import UserError, missing_extra
from vitscale.model import Network
from vitscale.model.lora import TERMS, trains_whole
from vitscale.weights.adapters import PREFIX, Adapter
from vitscale.weights.adapting import adapt
from vitscale.weights.card import ModelCard
from vitscale.weights.formats import Converted, WeightFormat
from vitscale.weights.loading import build_model
from vitscale.weights.sources import (
    ADAPTER_CARD,
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    CONFIG,
    PREPROCESSOR,
    Source,
    Tensors,
    open_source,
    tokenizer_of,
)
from vitscale.weights.transformers import Transformers, nearest_processor
from vitscale.weights.transformers_families import FAMILIES, Family

_MARKED = 16  # So many merged weights show whether the adapter has been given the right base.
_USAGE = """\
from peft import PeftModel
{load}
model = PeftModel.from_pretrained(base, "FOLDER")  # It brings the trained head.
# FOLDER/vitscale_adapter.json has the class names and the preprocessing.
"""


class Peft(WeightFormat):
    holds_any_head = True

    def detect(self, file: Path) -> bool:
        return file.name in ADAPTER_FILES and file.with_name(ADAPTER_CONFIG).is_file()

    def open(self, name: str, file: Path, hints: Mapping[str, Any]) -> Source:
        """Open the base model with the adapter merged in. ADAPTER#BASE names the base."""
        adapter = Adapter.read(name, file)
        base_name = hints.get("init_key") or _base_named_in(adapter, file.parent)
        if (depth := hints.get("adapters", 0)) > 8:
            raise UserError(f"{name} names a base model that leads back to itself.")
        hints = {**hints, "init_key": None, "init_ema": False, "adapters": depth + 1}
        card = ModelCard.read(path) if (path := file.with_name(ADAPTER_CARD)).is_file() else None
        if card and card.text:
            card.tokenizer = tokenizer_of(name.partition("#")[0], file.parent)
        if any(key.startswith(("blocks.", "text.blocks.")) for key in adapter.terms):
            source = _on_our_names(open_source(base_name, False, hints), adapter, card)
        else:  # Only the reader of transformers' folders knows what such names mean.
            source = open_source(base_name, False, {**hints, "adapter": adapter})
            if source.library != "transformers":
                raise UserError(
                    f"{name} adapts {min(adapter.terms)}, which {base_name} doesn't have. Give the "
                    "model that it was trained on, as ADAPTER#BASE."
                )
        if card:
            source = _described_by(card, source)
        note = f"merged   {len(adapter.terms):,} low-rank terms into {base_name}"
        return replace(source, name=name, notes=[*source.notes, note])

    def convert_source(self, source: Source, card: ModelCard) -> Converted:
        if not source.card.lora:
            raise UserError(
                f"{source.name} has no adapter. Only a run with --model.lora_rank can be exported "
                "for peft."
            )
        lora, model = source.card.lora, build_model(source, card.model, card.text)
        state = model.state_dict()
        terms = {n: t for n, t in source.read_terms().items() if _weight_of(n) in state}
        whole = {name: t for name, t in state.items() if trains_whole(name, lora.unfrozen)}
        marked = _weight_of(min(terms))
        mark = {marked: state[marked].flatten()[:_MARKED].tolist()}
        card.lora = lora.model_copy(update={"checksum": None, "mark": mark})
        remarks = [f"It adapts {lora.base or 'random weights'}, which it doesn't include."]
        if family := _transformers_family(card):
            terms, whole = _for_transformers(terms, model, card, family)
        elif lora.base_library == "transformers":
            remarks.append(
                "transformers has no class for this model, so the adapter has vitscale's names."
            )
        heads = {name.partition(".")[0] for name in whole} & {"head", "classifier"}
        config = {
            "peft_type": "LORA",
            "base_model_name_or_path": lora.base,
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "target_modules": sorted({name.rpartition(".")[0] for name in terms}),
            "modules_to_save": sorted(heads) or None,
            "inference_mode": True,
        }
        tensors = {f"{name}.weight": tensor.clone() for name, tensor in terms.items()} | whole
        configs = {ADAPTER_CONFIG: config}
        if family:
            configs[PREPROCESSOR] = nearest_processor(card)
        # The run's settings, and the tokenizer's name, may have the user's paths.
        text = card.text and card.text.model_copy(update={"tokenizer": None})
        public = card.model_copy(update={"training": None, "text": text})
        return Converted(
            {PREFIX + name: tensor for name, tensor in tensors.items()},
            configs,
            remarks,
            tensor_file=ADAPTER_FILES[0],
            write_more=lambda folder: public.write(folder / ADAPTER_CARD),
        )

    def holds_pre_logits(self, model: ModelConfig) -> bool:
        return True

    def holds_text(self) -> bool:
        return True

    def holds_pattern(self, model: ModelConfig) -> bool:
        return True

    def usage(self, card: ModelCard) -> str:
        assert card.lora
        base, classes = card.lora.base, card.model.classes
        if _transformers_family(card):
            auto = _auto_class(card)
            labels = f", num_labels={classes}, ignore_mismatched_sizes=True" if classes else ""
            load = f"from transformers import {auto}\n\n"
            load += f"base = {auto}.from_pretrained({base!r}{labels})"
        else:
            old = card.lora.base_model.model_dump(mode="json") if card.lora.base_model else {}
            now = card.model.model_dump(mode="json")
            changed = "".join(
                f", {f}={v!r}" for f, v in now.items() if old.get(f, v) != v or f not in old
            )
            load = f"import vitscale\n\nbase = vitscale.load_model({base!r}{changed})"
        return _USAGE.format(load=load)


# Reading.


def _base_named_in(adapter: Adapter, folder: Path) -> str:
    """Return the base model that the adapter names. An export names a local one without a path."""
    if not (name := adapter.config.get("base_model_name_or_path")):
        raise UserError(
            f"{adapter.name} is a peft adapter that doesn't name the model that it adapts, as for "
            f"timm's. Add it after a #, as in '{adapter.name}#timm/vit_base_patch16_224.mae'."
        )
    if (beside := folder.parent / name).exists() and not Path(name).exists():
        return str(beside)
    if not (Path(name).exists() or name.count("/") == 1):
        raise UserError(
            f"{adapter.name} adapts {name}, which isn't here. Add its place after a #, as in "
            f"'{adapter.name}#models/base'."
        )
    return name


def _on_our_names(base: Source, adapter: Adapter, card: ModelCard | None) -> Source:
    """Apply an adapter with timm's names, which are also vitscale's."""
    old, model = base.card, base.card.model
    if card is None:
        card = old.model_copy(update={"training": None, "lora": None})
        if (head := adapter.whole.get("head.weight")) is not None and not model.head:
            model = model.without_head(num_classes=len(head), projection=None, head_activation=None)
            card = card.without_text().model_copy(update={"model": model, "class_names": None})
    assert card
    is_new_head = any(name.startswith("head.") for name in adapter.whole)
    text = card.text if old.text and "text.pos_embed" not in adapter.whole else None

    def read() -> Tensors:
        rows = None if is_new_head else range(old.model.classes)
        tensors = adapt(base, card.model, rows, text=text) | adapter.whole
        return adapter.added_to(tensors, base.name)

    return replace(base, card=card, read=read, objective={}, read_objective=dict, notes=())


def _described_by(card: ModelCard, source: Source) -> Source:
    """Give the merged model the class names and preprocessing of the run that trained it."""
    assert card.lora
    mark, model = card.lora.mark, source.card.model

    def read() -> Tensors:
        tensors = source.read()
        for name, values in mark.items():
            if not tensors[name].flatten()[:_MARKED].allclose(torch.tensor(values), atol=1e-6):
                raise UserError(
                    f"{source.name} is not the model that the adapter was trained on. Give that "
                    "one, as ADAPTER#BASE."
                )
        return tensors

    update = {
        field: getattr(card.model, field) for field in ("head_activation", "antialias_positions")
    }
    described = {"model": model.model_copy(update=update), "lora": None}
    size, card = card.model.input_size, card.model_copy(update=described)
    return replace(source, card=card, read=read, image_size=size)


# Writing.


def _weight_of(factor: str) -> str:
    return f"{factor.rpartition('.')[0]}.weight"


def _transformers_family(card: ModelCard) -> Family | None:
    """Return the base model's class in transformers, if the adapter alone makes it the model."""
    lora, model = card.lora, card.model
    if not (lora and lora.base_model and lora.base_library == "transformers"):
        return None
    base, family = lora.base_model, next((f for f in FAMILIES if f.name == card.family), None)
    is_plain = not (model.head or model.has_pattern or card.text or lora.unfrozen)
    is_plain &= (card.family, model.mlp) != ("dinov2", "swiglu")  # Its gate may be a layer apart.
    # DINOv2's class can hold any of its poolings, and resizes its positions itself.
    same = ["antialias_positions"] if card.family == "dinov2" else ["pool", "input_size"]
    same += "fc_norm", "final_norm", "has_class_token", "positions"
    is_alike = all(getattr(model, field) == getattr(base, field) for field in same)
    return family if family and is_plain and is_alike and not family.lacks(model) else None


def _for_transformers(
    terms: Tensors, model: Network, card: ModelCard, family: Family
) -> tuple[Tensors, Tensors]:
    """Return the terms and the head under transformers' names. q, k and v share their A.

    peft needs the layers' names in memory. Those change between releases, so transformers is asked.
    """
    try:
        import transformers
    except ImportError as error:
        raise missing_extra("An adapter for transformers", "text", "transformers") from error
    whole = Transformers().convert(model, card)
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**whole.configs[CONFIG])
        theirs = getattr(transformers, _auto_class(card)).from_config(config)
    in_memory, renamed = {family.saved_name(name): name for name in theirs.state_dict()}, {}
    for name, factor in terms.items():
        parts = family.names(_weight_of(name), card.model.mlp)
        is_down = name.endswith(TERMS[0])
        pieces = [factor] * len(parts) if is_down else factor.chunk(len(parts))
        for part, piece in zip(parts, pieces, strict=True):
            renamed[in_memory[part].removesuffix(".weight") + TERMS[not is_down]] = piece
    return renamed, {n: t for n, t in whole.tensors.items() if n.startswith("classifier.")}


def _auto_class(card: ModelCard) -> str:
    return "AutoModelForImageClassification" if card.model.classes else "AutoModel"
