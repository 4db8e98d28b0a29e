"""A source's weights in a model with another input size, pooling or head."""

import logging
from collections.abc import Sequence

import torch

from vitscale.config import ModelConfig
from vitscale.config.model import ARCHITECTURE
from vitscale.errors import UserError
from vitscale.model.positions import resize_positions
from vitscale.weights.source import Source, Tensors, shapes_of

log = logging.getLogger(__name__)


def architecture_differences(old: ModelConfig, new: ModelConfig) -> list[str]:
    """The fields that the weights fix, in which `new` differs."""

    def effect(config: ModelConfig, field: str) -> object:
        special = {"mlp_size": config.mlp_width, "layer_scale": bool(config.layer_scale)}
        return special.get(field, getattr(config, field))

    return [field for field in ARCHITECTURE if effect(old, field) != effect(new, field)]


def check_architecture(source: Source, config: ModelConfig) -> None:
    old = source.card.model
    for field in architecture_differences(old, config):
        raise UserError(
            f"model.{field} is {getattr(config, field)}, but the weights of {source.name} were "
            f"made with {getattr(old, field)}. Leave it unset: it comes with the weights."
        )


def adapt(source: Source, config: ModelConfig, head_rows: Sequence[int] | None) -> Tensors:
    """The tensors that carry over. All that is dropped, resized or new is logged.

    `head_rows` are the classes of the old head to keep, in their new order.
    """
    check_architecture(source, config)
    old, tensors, expected = source.card.model, source.tensors(), shapes_of(config)
    changes = []
    if config.positions == "learned":
        changes += _fit_positions(tensors, old, config)
    if old.fc_norm != config.fc_norm:
        before, after = ("fc_norm", "norm") if old.fc_norm else ("norm", "fc_norm")
        for part in "weight", "bias":
            tensors[f"{after}.{part}"] = tensors.pop(f"{before}.{part}")
            changes.append(f"moved    {before}.{part} to {after}.{part}")

    for name in list(tensors):
        is_head = name.startswith("head.")
        if name not in expected or (is_head and head_rows is None):
            changes.append(f"dropped  {name} {tuple(tensors.pop(name).shape)}")
        elif is_head and head_rows is not None and list(head_rows) != list(range(old.classes)):
            tensors[name] = tensors[name][list(head_rows)]
            changes.append(
                f"resized  {name}: {len(head_rows):,} of {old.classes:,} classes, by name"
            )
    changes += [f"new      {n} {tuple(shape)}" for n, shape in expected.items() if n not in tensors]

    log.info("Weights: %d tensors from %s%s", len(tensors), source.name, ":" if changes else ".")
    for change in changes:
        log.info("  %s", change)
    if source.assumptions:
        log.warning("%s", source.assumptions)
    return tensors


def _fit_positions(tensors: Tensors, old: ModelConfig, new: ModelConfig) -> list[str]:
    table = tensors["pos_embed"]
    of_class = table[:, :1] if old.has_class_position else torch.zeros_like(table[:, :1])
    of_patches = resize_positions(table[:, -old.patches :], old.grid, new.grid)
    tensors["pos_embed"] = torch.cat([of_class] * new.has_class_position + [of_patches], dim=1)
    if (old.grid, old.has_class_position) == (new.grid, new.has_class_position):
        return []
    before, after = (
        f"{c.grid[0]}x{c.grid[1]}{' and the class token' * c.has_class_position}"
        for c in (old, new)
    )
    return [f"resized  pos_embed: from {before} to {after}"]
