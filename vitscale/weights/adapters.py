"""Reads a LoRA adapter in peft's files, and applies it to a base model's tensors."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from vitscale.errors import UserError
from vitscale.model.lora import with_term
from vitscale.weights.formats import refuse_features
from vitscale.weights.sources import ADAPTER_CONFIG, Tensors, listed, read_json
from vitscale.weights.state_dicts import read_tensors

PREFIX = "base_model.model."
# The other ways to start an adapter, such as PiSSA, also change the base model.
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_OTHER_METHODS = "use_dora", "lora_bias", "layer_replication", "target_parameters", "use_qalora"


class Term(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float


@dataclass(frozen=True)
class Adapter:
    name: str
    config: dict[str, Any]
    terms: dict[str, Term]  # by the name of the weight that each is added to
    whole: Tensors  # These replace the base model's tensors, as a new head does.

    @classmethod
    def read(cls, name: str, file: Path) -> Self:
        config = read_json(file.with_name(ADAPTER_CONFIG)) or {}
        kind, start = config.get("peft_type", "LORA"), config.get("init_lora_weights", True)
        refuse_features(
            name,
            {
                f"peft's method {kind}, where only LoRA is read": kind != "LORA",
                f"a base model that {start} has changed": start not in _PLAIN_STARTS,
                **{option: config.get(option) for option in _OTHER_METHODS},
            },
        )
        whole = {
            re.sub(
                r"\.(base_layer|modules_to_save|default)(?=\.)", "", key.removeprefix(PREFIX)
            ): tensor
            for key, tensor in read_tensors(file).items()
            if ".original_module." not in key
        }
        terms = {}
        for layer in [key.removesuffix(".lora_A.weight") for key in whole if ".lora_A." in key]:
            down, up = (whole.pop(f"{layer}.lora_{factor}.weight") for factor in "AB")
            terms[f"{layer}.weight"] = Term(down, up, _scale(config, layer, len(down)))
        if not terms:
            raise UserError(f"{file} holds no LoRA matrices.")
        return cls(name, config, terms, whole)

    def renamed(self, rename: Callable[[str], str]) -> Self:
        terms = {rename(key): term for key, term in self.terms.items()}
        return replace(self, terms=terms, whole={rename(k): t for k, t in self.whole.items()})

    def added_to(self, tensors: Tensors, base: str) -> Tensors:
        """Return the tensors with the low-rank terms merged in."""
        misfits = [
            key
            for key, (down, up, _) in self.terms.items()
            if key not in tensors or tensors[key].shape != (len(up), *down.shape[1:])
        ]
        if misfits:
            raise UserError(f"{self.name} doesn't fit {base}, in {listed(misfits, 3)}.")
        return tensors | {key: with_term(tensors[key], *term) for key, term in self.terms.items()}


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    """Return peft's factor for a layer. A key of alpha_pattern is matched to its name's end."""
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.match(rf"(.*\.)?({pattern})$", layer))
    alpha = next(own, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
