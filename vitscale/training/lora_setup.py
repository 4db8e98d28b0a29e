"""Setting up a LoRA run: what it trains whole, what it adapts, and where its frozen weights go."""

import logging
import re

import torch

from vitscale.config import Config
from vitscale.engine.untrained import unchanging_parameters
from vitscale.errors import UserError, storage_failure
from vitscale.model import new_network
from vitscale.model.lora import add_lora, trains_whole
from vitscale.objectives import Objective
from vitscale.optim.base import create_optimizer
from vitscale.store.run_folder import RunFolder
from vitscale.training.text_setup import keeps_text
from vitscale.weights.card import Lora, ModelCard
from vitscale.weights.checkpoint import Checkpoint, Stored
from vitscale.weights.sources import Source, public_name, shapes_of
from vitscale.weights.tensor_files import write_frozen

log = logging.getLogger(__name__)


def settle_lora(config: Config, origin: ModelCard | None, begun: ModelCard | None) -> Config:
    """Add the model's new layers to model.lora_unfrozen, since frozen they would stay random."""
    if not config.model.lora_rank:
        return config
    if config.train.fp8:
        raise UserError("LoRA's layers have no FP8 form. Leave train.fp8 or model.lora_rank out.")
    if create_optimizer(config.optim).steps_by_norm:
        raise UserError(
            f"{config.optim.name} steps in proportion to a tensor's norm, so LoRA's terms would "
            "never grow from zero. Use --optim.name adamw."
        )
    if begun:
        new = list(begun.lora.new_layers if begun.lora else ())
    else:
        new = _new_layers(config, origin) if origin else []
    config = config.with_model(lora_unfrozen=tuple(sorted({*config.model.lora_unfrozen, *new})))
    with torch.device("meta"):  # It raises now, and not after a wait in the queue.
        add_lora(new_network(config.model, config.text_tower))
    return config


def _new_layers(config: Config, origin: ModelCard) -> list[str]:
    old, shapes = shapes_of(origin.model), shapes_of(config.model)
    names = {name for name in shapes if name not in old and not trains_whole(name, ())}
    norms = {name for name in shapes if name.startswith(("norm.", "fc_norm."))}
    if config.finetune.final_norm == "new":
        names |= norms
    elif origin.model.final_norm:  # It may only have moved.
        names -= norms
    if origin.model.features != config.model.features:
        names |= {name for name in shapes if name.startswith(("pre_logits.", "projection."))}
    if config.text_tower and not keeps_text(config, origin):
        names.add("text")
    in_blocks = {re.sub(r"\d+", "*", n, count=1) for n in names if n.startswith("blocks.")}
    return sorted(in_blocks | {name.partition(".")[0] for name in names} - {"blocks"})


def describe_lora(config: Config, source: Source | None, begun: ModelCard | None) -> Lora | None:
    """Return what the run's card says of its adapter, and of the weights that it adapts."""
    model = config.model
    if not model.lora_rank:
        return None
    own = {"rank": model.lora_rank, "alpha": model.lora_alpha, "unfrozen": model.lora_unfrozen}
    if begun and begun.lora:
        return begun.lora.model_copy(update=own)
    lora = Lora.model_validate(own)
    if source:
        lora.base, lora.base_library = public_name(source.name), source.library
        lora.base_model, lora.new_layers = source.card.model, _new_layers(config, source.card)
    return lora


def store_frozen(
    folder: RunFolder, objective: Objective, checkpoint: Checkpoint | None
) -> dict[str, Stored]:
    """Write a LoRA run's frozen weights, unless its checkpoints have them. Return where they are.

    It comes before the engine rounds them, so that no rank has to keep them in fp32.
    """
    if not objective.config.model.lora_rank:
        return {}
    frozen = {name: p.detach() for name, p in unchanging_parameters(objective).items()}
    trained = sum(p.numel() for p in objective.parameters() if p.requires_grad)
    counts = trained, sum(tensor.numel() for tensor in frozen.values())
    log.info(
        "LoRA trains %s parameters, and leaves %s frozen. Its terms learn at %g times the rate.",
        *map("{:,}".format, counts),
        objective.config.optim.lora_lr_scale,
    )
    if checkpoint and checkpoint.path.parent == folder.checkpoints:
        if checkpoint.shared.keys() != {f"weights/{name}" for name in frozen}:
            raise UserError(
                "A LoRA run can't change what is frozen. Undo the change, or give this run's "
                "model as the --init of a new one."
            )
        return checkpoint.shared
    try:
        return write_frozen(folder.checkpoints, frozen)
    except OSError as error:
        raise storage_failure(f"Can't save the frozen weights in {folder.path}", error) from error
