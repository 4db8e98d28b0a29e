"""A plain model from any source."""

import os
from typing import Any

import torch

from vitscale.config import ModelConfig
from vitscale.config.names import SET_BY_NAME
from vitscale.model import Network, new_network, plain_config
from vitscale.weights.adapting import adapt
from vitscale.weights.source import Source
from vitscale.weights.sources import open_source


def load_model(
    source: str | os.PathLike[str], *, ema: bool = False, **model_fields: Any
) -> Network:
    """The model of a run, checkpoint, folder, weights file or Hugging Face id, in eval mode.

    The fields are those of the `--model.` flags. Another `image_size` resizes the positions, and
    another `num_classes` gives a new head. `model.card` has the preprocessing and the class names.
    """
    opened = open_source(os.fspath(source), ema, model_fields)
    own = opened.card.model
    kept = own.model_dump(exclude=set(SET_BY_NAME) if "name" in model_fields else None)
    config = plain_config(kept | {"class_token": own.has_class_token or None} | model_fields)
    return build_model(opened, config)


def build_model(source: Source, config: ModelConfig) -> Network:
    old = source.card.model
    keeps_head = (config.classes, config.pre_logits) == (old.classes, old.pre_logits)
    tensors = adapt(source, config, range(old.classes) if keeps_head else None)
    with torch.device("meta"):
        model = new_network(config)
    if new := model.state_dict().keys() - tensors.keys():  # none of them lies in a block
        shallow = {"depth": min(config.depth, 1), "resnet_stages": (1,) * len(config.resnet_stages)}
        fresh = new_network(config.model_copy(update=shallow)).state_dict()
        tensors |= {name: fresh[name] for name in new}
    model.load_state_dict(tensors, assign=True)
    names = source.card.class_names if keeps_head else None
    model.card = source.card.model_copy(update={"model": config, "class_names": names})
    return model.eval()
