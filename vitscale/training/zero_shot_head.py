"""A linear head that starts as the zero-shot classifier of an image-text model."""

import logging
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.data.io.images import Undecodable, decode
from vitscale.data.pipeline.transforms import EvalTransform
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import UserError
from vitscale.evaluation.prompts import DEFAULT_PROMPTS, class_embeddings, names_for_prompts
from vitscale.weights.card import ModelCard
from vitscale.weights.loading import build_pair
from vitscale.weights.sources import open_source

log = logging.getLogger(__name__)

_IMAGES = 16


def check_zero_shot_head(config: Config, origin: ModelCard | None, train: Dataset) -> None:
    """Raise unless the run's head can be made from the text tower of `origin`."""
    if not (origin and origin.text):
        raise UserError("finetune.head zero_shot needs an --init with a text tower, such as CLIP.")
    model, loss = config.model, getattr(config.objective, "loss", None)
    obstacles = {
        "an objective without a linear classifier": not model.has_classifier or model.pre_logits,
        "a loss other than cross_entropy": loss not in (None, "cross_entropy"),
        "another pooling or final norm": config.finetune.final_norm == "new"
        or any(getattr(model, f) != getattr(origin.model, f) for f in ("pool", "fc_norm")),
        "more outputs than the data has classes": len(train.class_names or ())
        not in (0, model.classes),
    }
    if found := [obstacle for obstacle, is_present in obstacles.items() if is_present]:
        raise UserError(f"finetune.head zero_shot doesn't go with {found[0]}. Set it to new.")
    names_for_prompts(train, model.classes, config, "val")


@torch.no_grad()
def zero_shot_head(config: Config, train: Dataset, device: torch.device) -> dict[str, Tensor]:
    """Return the head's tensors. It ranks the classes exactly as the zero-shot classifier does.

    A linear head can't normalise the image's embedding, so it divides by a typical one's length.
    """
    source = open_source(str(config.init), config.init_ema, config.model.model_dump())
    pair = config.model.without_head(projection=source.card.model.projection)
    model = build_pair(source, config.model_copy(update={"model": pair})).to(device)
    names = names_for_prompts(train, config.model.classes, config, "val")
    prompts = config.eval.prompts or DEFAULT_PROMPTS
    log.info("The head starts from prompts such as %r.", prompts[0].replace("{}", names[0]))
    weight = class_embeddings(model.text, names, prompts)
    weight = weight - weight.mean(dim=0)  # A softmax ignores what all classes share.

    transform, images = EvalTransform(pair.input_size, config.data), []
    for read in train.request(np.linspace(0, len(train) - 1, _IMAGES, dtype=int).tolist()):
        with suppress(Undecodable):
            images.append(transform(decode(read())))
    train.source.cancel_requests()
    if not images:
        raise UserError("No training image can be decoded. `vitscale check --decode` says why.")
    length = model(torch.stack(images).to(device), output="embedding").norm(dim=1).mean()
    weight = weight * model.text.scale_and_bias()[0] / length
    weight = weight @ model.projection.weight if model.projection else weight
    return {"head.weight": weight.cpu(), "head.bias": torch.zeros(len(weight))}
