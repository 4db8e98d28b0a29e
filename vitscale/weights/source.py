"""Weights from anywhere, under our names, with their card."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vitscale.config import ModelConfig
from vitscale.errors import UserError
from vitscale.model import new_network
from vitscale.weights.card import ModelCard

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Source:
    name: str
    card: ModelCard
    read: Callable[[], Tensors]  # late, since a run needs the card long before the weights
    assumptions: str = ""  # what the files don't say
    # A self-supervised objective's settings, and its own tensors, such as a decoder's.
    objective: Mapping[str, Any] = field(default_factory=dict)
    read_objective: Callable[[], Tensors] = dict

    def require_head(self) -> None:
        if not self.card.model.classes:
            raise UserError(f"{self.name} has no head, so it can't classify. Fine-tune it first.")

    def tensors(self) -> Tensors:
        """In fp32. They are exactly those of the card's model."""
        tensors, expected = self.read(), shapes_of(self.card.model)
        misshapen = [n for n in expected if n in tensors and tensors[n].shape != expected[n]]
        for names, fault in (
            (tensors.keys() - expected.keys(), "has unexpected tensors"),
            (expected.keys() - tensors.keys(), "lacks tensors"),
            (misshapen, "has tensors of the wrong shape"),
            ([n for n, t in tensors.items() if not t.is_floating_point()], "has quantised tensors"),
        ):
            if names:
                raise UserError(f"{self.name} {fault}, so it can't be loaded: {listed(names)}.")
        return {name: tensors[name].float().contiguous() for name in expected}


def shapes_of(config: ModelConfig) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: p.shape for name, p in new_network(config).named_parameters()}


def model_part(tensors: Tensors) -> Tensors:
    """The ViT's own state dict, from an objective's."""
    return {k.removeprefix("model."): v for k, v in tensors.items() if k.startswith("model.")}


def listed(names: Iterable[str], most: int = 6) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - most:,} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + more
