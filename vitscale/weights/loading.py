"""A plain model from any source."""

import os
from typing import Any

import torch

from vitscale.config import Config, ModelConfig
from vitscale.config.names import SET_BY_NAME
from vitscale.errors import UserError
from vitscale.model import Network, new_network, plain_config
from vitscale.weights.adapting import adapt
from vitscale.weights.card import describe_model
from vitscale.weights.sources import Source, open_source


def load_model(
    source: str | os.PathLike[str], *, ema: bool = False, **model_fields: Any
) -> Network:
    """The model of a run, checkpoint, folder, weights file or Hugging Face id, in eval mode.

    The fields are those of the `--model.` flags. Another `image_size` resizes the positions, and
    another `num_classes` gives a new head. `model.card` has the preprocessing and the class names.
    """
    opened = open_source(os.fspath(source), ema, model_fields)
    replaced: tuple[str, ...] = SET_BY_NAME if "name" in model_fields else ()
    if model_fields.get("num_classes", opened.card.model.classes) != opened.card.model.classes:
        replaced += ("head_activation",)
    kept = {field: value for field, value in opened.model_fields.items() if field not in replaced}
    config, data = plain_config(kept | model_fields), opened.card.preprocessing
    opened.tell_normalisation(data.mean, data.std)
    return build_model(opened, config)


def source_of(model: Network) -> Source:
    """A model in memory, with the weights that it has now."""
    if not isinstance(model, Network):
        raise UserError(
            f"A {type(model).__name__} is no vitscale model. Unwrap it first, as peft's "
            "merge_and_unload() does."
        )
    with torch.device("meta"):
        usual = {name: type(layer) for name, layer in new_network(model.config).named_modules()}
    if odd := [name for name, layer in model.named_modules() if type(layer) is not usual.get(name)]:
        raise UserError(
            f"The model's {odd[0] or 'class'} is replaced, so its settings don't describe it."
        )
    config = Config(model=model.config, data=model.preprocessing)
    card = describe_model(
        config, model.card and model.card.class_names, model.card and model.card.origin
    )
    tensors = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    return Source("the model", card, tensors.copy)


def build_model(source: Source, config: ModelConfig) -> Network:
    old = source.card.model
    keeps_head = (config.classes, config.pre_logits) == (old.classes, old.pre_logits)
    tensors = adapt(source, config, range(old.classes) if keeps_head else None)
    with torch.device("meta"):
        model = new_network(config)
    if new := model.state_dict().keys() - tensors.keys():  # none of them is in a block
        shallow = {"depth": min(config.depth, 1), "resnet_stages": (1,) * len(config.resnet_stages)}
        fresh = new_network(config.model_copy(update=shallow)).state_dict()
        tensors |= {name: fresh[name] for name in new}
    model.load_state_dict(tensors, assign=True)
    names = source.card.class_names if keeps_head else None
    model.card = source.card.model_copy(update={"model": config, "class_names": names})
    return model.eval()
