"""Fits a source's weights to a model with another input size, pooling or head."""

import logging
from collections.abc import Mapping, Sequence

import torch

from vitscale.config import ModelConfig
from vitscale.config.model import ARCHITECTURE
from vitscale.config.text import TEXT_ARCHITECTURE, TextConfig
from vitscale.errors import UserError
from vitscale.model.patterns import resize_table
from vitscale.model.positions import (
    join_axes,
    resize_axis,
    resize_offsets,
    resize_positions,
    sincos_positions,
)
from vitscale.model.text import TEXT_PREFIX
from vitscale.weights.sources import Source, Tensors, listed, shapes_of

log = logging.getLogger(__name__)

TABULAR_POSITIONS = ("sincos", "2d")  # A learned table can start from one of these.
_MOST_HEAD_LINES = 4


def architecture_differences(old: ModelConfig, new: ModelConfig) -> list[str]:
    """Return the architecture fields, which the weights fix, in which `new` differs from `old`."""

    def effective_value(config: ModelConfig, field: str) -> object:
        special = {"mlp_size": config.mlp_width, "layer_scale": bool(config.layer_scale)}
        return special.get(field, getattr(config, field))

    fields = [
        field
        for field in ARCHITECTURE
        if effective_value(old, field) != effective_value(new, field)
    ]
    becomes_a_table = old.positions in TABULAR_POSITIONS and new.positions == "learned"
    return [field for field in fields if not (field == "positions" and becomes_a_table)]


def check_architecture(source: Source, config: ModelConfig) -> None:
    """Raise if `config` contradicts the architecture that the weights were made with."""
    old = source.card.model
    if differences := architecture_differences(old, config):
        field = differences[0]
        raise UserError(
            f"model.{field} is {getattr(config, field)}, but the weights of {source.name} were "
            f"made with {getattr(old, field)}. Leave it unset: it comes with the weights."
        )


def check_text(source: Source, model: ModelConfig, text: TextConfig) -> None:
    """Raise unless the source's text tower is the one that these settings describe."""
    old = source.card.text
    assert old
    for field in (f for f in TEXT_ARCHITECTURE if getattr(text, f) != getattr(old, f)):
        raise UserError(
            f"text.{field} is {getattr(text, field)}, but the text tower of {source.name} was made "
            f"with {getattr(old, field)}. Leave it unset, or add --finetune.head new."
        )
    if model.embedding_size != (size := source.card.model.embedding_size):
        raise UserError(
            f"The image embedding would have {model.embedding_size} numbers, but the text tower of "
            f"{source.name} gives {size}. Leave model.projection and model.pool unset."
        )


def adapt(
    source: Source,
    config: ModelConfig,
    head_rows: Sequence[int] | None,
    keeps_final_norm: bool = True,
    replaced: tuple[str, ...] = ("head.",),
    text: TextConfig | None = None,
) -> Tensors:
    """Return the source's tensors that `config` can use, and log what is dropped, resized or new.

    `head_rows` are the classes of the old head to keep, in their new order. With None, the
    tensors whose names start with one of `replaced` are dropped. The source's text tower is kept
    if `text` describes it.
    """
    check_architecture(source, config)
    if text:
        check_text(source, config, text)
    old, tensors, expected = source.card.model, source.tensors(bool(text)), shapes_of(config)
    of_text = {name: tensors.pop(name) for name in list(tensors) if name.startswith(TEXT_PREFIX)}
    changes = [*source.notes, *["dropped  the text tower"] * bool(source.card.text and not text)]
    if not config.is_resnet:
        changes += _fit_positions(tensors, old, config)
        changes += _fit_pattern(tensors, old, config, expected)
    if not keeps_final_norm:
        for name in [name for name in tensors if name.startswith(("norm.", "fc_norm."))]:
            changes.append(f"dropped  {name} {tuple(tensors.pop(name).shape)}")
    elif old.fc_norm != config.fc_norm and old.final_norm and config.final_norm:
        before, after = ("fc_norm", "norm") if old.fc_norm else ("norm", "fc_norm")
        for part in ("weight",) if old.norm == "rms" else ("weight", "bias"):
            tensors[f"{after}.{part}"] = tensors.pop(f"{before}.{part}")
            changes.append(f"moved    {before}.{part} to {after}.{part}")

    same_width = old.features == config.features
    if head_rows and not (same_width or old.head):
        raise UserError(
            f"The head of {source.name} takes {old.pool} pooling, which has another width than "
            f"{config.pool}. Leave model.pool unset, or replace the head."
        )
    dropped = {}
    for name in list(tensors):
        is_head = name.startswith("head.")
        fits = name in expected and (
            same_width or not name.startswith(("pre_logits.", "projection."))
        )
        if not fits or (head_rows is None and name.startswith(replaced)):
            dropped[name] = tensors.pop(name).shape
        elif is_head and head_rows is not None and list(head_rows) != list(range(old.classes)):
            tensors[name] = tensors[name][list(head_rows)]
            changes.append(
                f"resized  {name}: {len(head_rows):,} of {old.classes:,} classes, by name"
            )
    changes += _lines("dropped", dropped)
    changes += _lines("new", {n: shape for n, shape in expected.items() if n not in tensors})

    tensors |= of_text
    log.info("Weights: %d tensors from %s%s", len(tensors), source.name, ":" if changes else ".")
    for change in changes:
        log.info("  %s", change)
    if source.assumptions:
        log.warning("%s", source.assumptions)
    return tensors


def _lines(change: str, shapes: Mapping[str, torch.Size]) -> list[str]:
    """Return a line of the log for each tensor, but only one for all those of a large head."""
    of_head = [name for name in shapes if name.startswith("head.")]
    joined = of_head if len(of_head) > _MOST_HEAD_LINES else []
    lines = [f"{name} {tuple(shape)}" for name, shape in shapes.items() if name not in joined]
    if joined:
        lines.append(f"the head's {len(joined):,} tensors")
    return [f"{change:9}{line}" for line in lines]


def adapt_objective(
    source: Source,
    expected: Mapping[str, torch.Size],
    without: tuple[str, ...],
    optional: tuple[str, ...],
) -> Tensors:
    """Return the source's objective tensors, such as a decoder's: all of them or none.

    Stored names that start with a prefix in `without` are ignored. Those that start with one in
    `optional` may be missing or of another shape.
    """
    stored = source.read_objective() if expected else {}
    tensors = {name: tensor for name, tensor in stored.items() if not name.startswith(without)}
    fitting = {name: t for name, t in tensors.items() if t.shape == expected.get(name)}
    if fitting and all(n in fitting or n.startswith(optional) for n in (*tensors, *expected)):
        log.info("  kept     the objective's %s", listed(fitting, 3))
        if new := expected.keys() - fitting.keys():
            log.info("  new      the objective's %s", listed(new, 3))
        return fitting
    if source.objective and (tensors or not (expected or source.card.model.classes)):
        log.info("  dropped  all that only %s uses", source.objective["name"])
    if expected:
        log.info("  new      the objective's %s", listed(expected, 3))
    return {}


def _fit_positions(tensors: Tensors, old: ModelConfig, new: ModelConfig) -> list[str]:
    """Resize the position tensors in place to the new grid. Return lines for the log."""
    before = {
        name: tensor
        for name, tensor in tensors.items()
        if "pos" in name and ".rel_pos_" not in name and not name.startswith("head.")
    }
    if new.positions == "learned":
        tensors["pos_embed"] = _learned_table(tensors, old, new)
    elif new.positions == "2d":
        for name, length in zip(("pos_y", "pos_x"), new.grid, strict=True):
            tensors[name] = resize_axis(tensors[name], length)
    elif new.positions == "relative":
        tensors |= {name: resize_offsets(t, old.grid, new.grid) for name, t in before.items()}

    if old.positions != new.positions:
        return [f"new      pos_embed, which starts as the {old.positions} positions"]
    if _grid_in_words(old) == _grid_in_words(new):
        return []
    names = ["the sincos positions"] if new.positions == "sincos" else before
    method = ""
    if old.grid != new.grid and new.positions != "sincos":
        is_antialiased = new.antialias_positions or new.positions != "learned"
        method = f", bicubic {'with' if is_antialiased else 'without'} antialiasing"
    return [
        f"resized  {n}: from {_grid_in_words(old)} to {_grid_in_words(new)}{method}" for n in names
    ]


def _fit_pattern(
    tensors: Tensors, old: ModelConfig, new: ModelConfig, expected: Mapping[str, torch.Size]
) -> list[str]:
    """Add or resize the decomposed positions in place. Return lines for the log."""
    tables = {name: shape for name, shape in expected.items() if ".rel_pos_" in name}
    changes = []
    if tables and not old.decomposed_positions:
        tensors |= {name: torch.zeros(shape) for name, shape in tables.items()}
        changes.append("new      rel_pos_h and rel_pos_w in each block, which start at 0")
    if resized := [name for name, shape in tables.items() if tensors[name].shape != shape]:
        tensors |= {n: resize_table(tensors[n], (tables[n][0] + 1) // 2) for n in resized}
        changes.append(f"resized  {listed(resized, 2)}, linearly")
    if old.attention_in_words != new.attention_in_words:
        changes.append(
            f"changed  attention from {old.attention_in_words} to {new.attention_in_words}"
        )
    return changes


def _grid_in_words(config: ModelConfig) -> str:
    rows, columns = config.grid
    return f"{rows}x{columns}" + (" and the class token" if config.has_class_position else "")


def _learned_table(tensors: Tensors, old: ModelConfig, new: ModelConfig) -> torch.Tensor:
    """Return the old positions as a learned table for the new grid: (1, positions, width)."""
    if old.positions == "sincos":
        table = sincos_positions(old.grid, old.width)
    elif old.positions == "2d":
        table = join_axes(tensors["pos_y"], tensors["pos_x"])
    else:
        table = tensors["pos_embed"]
    class_row = table[:, :1] if old.has_class_position else torch.zeros_like(table[:, :1])
    patch_rows = resize_positions(
        table[:, -old.patches :], old.grid, new.grid, new.antialias_positions
    )
    return torch.cat([class_row, patch_rows], dim=1) if new.has_class_position else patch_rows
