"""Builds a plain torch model from any source of weights."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from vitscale.config import Config, ModelConfig
from vitscale.config.names import SET_BY_NAME
from vitscale.config.text import TextConfig
from vitscale.errors import UserError
from vitscale.model import Network, new_network, plain_config
from vitscale.model.heads.base import new_head
from vitscale.weights.adapting import adapt
from vitscale.weights.card import describe_model, tokenizer_for
from vitscale.weights.sources import Source, open_source


def load_model(
    source: str | os.PathLike[str],
    *,
    ema: bool = False,
    text: bool = True,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    **model_fields: Any,
) -> Network:
    """Load the model of a run, checkpoint, folder, weights file or Hugging Face id, in eval mode.

    `model_fields` are the `--model.` settings. Another `image_size` resizes the positions, and
    another `num_classes` gives a new head. `model.card` has the preprocessing and the class names.
    Give `mean` and `std` if the files don't state their normalisation. An image-text model has its
    text tower as `model.text`, unless `text` is false or the image embedding is changed.
    """
    opened = open_source(os.fspath(source), ema, model_fields)
    if opened.unknown_gelu:
        raise UserError(opened.unknown_gelu)
    if (mean is None) != (std is None):
        raise UserError("Give both mean and std, or neither.")
    if mean is not None and std is not None:
        opened = replace(opened, card=opened.card.normalised_by(mean, std))
    stored = opened.model_fields
    replaced = set(SET_BY_NAME if "name" in model_fields else ())
    if model_fields.get("num_classes", opened.card.model.classes) != opened.card.model.classes:
        replaced |= {"head_activation", "projection", "pixel_head"}
    if model_fields.get("head", stored["head"]) != stored["head"]:
        replaced |= opened.card.model.plugin_settings.keys()
    if model_fields.get("pool", stored["pool"]) != stored["pool"]:
        replaced.add("projection")
    kept = {field: value for field, value in stored.items() if field not in replaced}
    config, old = plain_config(kept | model_fields), opened.card.model
    is_same_space = config.has_head_of(old) and all(
        getattr(config, field) == getattr(old, field) for field in ("projection", "pool")
    )
    return build_model(opened, config, opened.card.text if text and is_same_space else None)


def source_of(model: Network) -> Source:
    """Return a model in memory as a source, with its current weights."""
    if not isinstance(model, Network):
        raise UserError(
            f"A {type(model).__name__} is no vitscale model. Unwrap it first, as peft's "
            "merge_and_unload() does."
        )
    text = model.text.config if model.text else None
    with torch.device("meta"):
        types = {n: type(layer) for n, layer in new_network(model.config, text).named_modules()}
    replaced = [name for name, layer in model.named_modules() if type(layer) is not types.get(name)]
    if replaced:
        raise UserError(
            f"The model's {replaced[0] or 'class'} is replaced, so its settings don't describe it."
        )
    config = Config(model=model.config, text=text or TextConfig(), data=model.preprocessing)
    card = describe_model(config, model.card and model.card.class_names, model.card)
    card.is_normalisation_known = not model.card or model.card.is_normalisation_known
    card.tokenizer = model.text.tokenizer if model.text else None
    tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    return Source("the model", card, tensors.copy)


def build_model(source: Source, config: ModelConfig, text: TextConfig | None = None) -> Network:
    """Build the model of `config` in eval mode, with the source's weights wherever they fit."""
    old = source.card.model
    if config.projection not in (None, old.projection):
        raise UserError(
            f"model.projection comes with the weights of {source.name}. Leave it unset."
        )
    keeps_head = config.has_head_of(old) and config.pre_logits == old.pre_logits
    tensors = adapt(source, config, range(old.classes) if keeps_head else None, text=text)
    with torch.device("meta"):
        model = new_network(config, text)
    if new := model.state_dict().keys() - tensors.keys():
        fresh = _new_tensors(config)
        tensors |= {name: fresh[name] for name in new}
    model.load_state_dict(tensors, assign=True)
    names = source.card.class_names if keeps_head else None
    model.card = source.card.model_copy(update={"model": config, "class_names": names})
    if text:
        model.text.tokenizer = source.card.tokenizer
    else:
        model.card = model.card.without_text()
    return model.eval()


def _new_tensors(config: ModelConfig) -> dict[str, torch.Tensor]:
    """Initialise all that lies outside the blocks. A model of one block is enough for that."""
    shallow = {"depth": min(config.depth, 1), "resnet_stages": (1,) * len(config.resnet_stages)}
    if not config.head:
        return new_network(config.model_copy(update=shallow)).state_dict()
    # A head's shapes may depend on the number of blocks that it reads.
    backbone = new_network(config.without_head(**shallow))
    return backbone.state_dict() | new_head(config).state_dict(prefix="head.")


def build_pair(source: Source, config: Config) -> Network:
    """Build an image-text model whole, with a tokenizer that fits its text tower."""
    source.require_text()
    tokenizer = tokenizer_for(config, source.card)
    assert source.card.text
    tokenizer.check_fit(source.card.text)
    model = build_model(source, config.model, source.card.text)
    model.text.tokenizer = tokenizer
    return model
