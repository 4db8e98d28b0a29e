"""Measure what explains a loss spike in a large ViT: attention logits, and norms by block."""

import logging
import re
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from vitscale.data.sample import Batch
from vitscale.engine.engine import Engine
from vitscale.model.attention import Attention
from vitscale.model.text import TEXT_PREFIX

log = logging.getLogger(__name__)

_IMAGES = 16


class DiagnosticImages:
    """This rank's part of the global batch's first images, which are the same in every layout."""

    def __init__(self) -> None:
        self._images: list[Tensor] = []
        self._count = 0

    def add(self, batch: Batch, first_position: int) -> None:
        count = max(0, min(len(batch.images), _IMAGES - first_position))
        if count or not self._images:  # In stage 3, a rank that has none must still take part.
            self._images.append(batch.images[: max(1, count)].clone())
        self._count += count

    @property
    def batch(self) -> Batch:
        images = torch.cat(self._images)
        return Batch([images], images.new_zeros(len(images), dtype=torch.long), self._count)


def diagnose(engine: Engine, sample: DiagnosticImages, grad_norm: Tensor) -> dict[str, float]:
    """Return the diagnostics of an update that the engine has measured. All ranks call it."""
    logits = _largest_logits(engine, sample.batch)
    metrics = {"attention_logit": max(logits.values())} if logits else {}
    metrics |= {f"attention_logit/{block}": value for block, value in logits.items()}

    gradients, updates = defaultdict[str, float](float), defaultdict[str, float](float)
    for name, (gradient, update) in engine.optimizer.measured_squares().items():
        gradients[_block_of(name)] += gradient
        updates[_block_of(name)] += update
    # The optimiser may have seen clipped gradients, so rescale them to the norm before clipping.
    if grad_norm.isfinite() and (total := sum(gradients.values())):
        scale = grad_norm.item() / total**0.5
        metrics |= {f"grad_norm/{block}": scale * s**0.5 for block, s in gradients.items()}
        metrics["update_norm"] = sum(updates.values()) ** 0.5
        metrics |= {f"update_norm/{block}": s**0.5 for block, s in updates.items()}
    return metrics


def log_largest(step: int, metrics: dict[str, float]) -> None:
    """Log the block with the largest value of each diagnostic."""
    parts = []
    for kind in "attention_logit", "grad_norm", "update_norm":
        values = {n.partition("/")[2]: v for n, v in metrics.items() if n.startswith(f"{kind}/")}
        if block := max(values, key=values.__getitem__, default=None):
            parts.append(f"{kind} {values[block]:.4g} in {block}")
    if parts:
        log.info("At step %d the largest are: %s.", step, ", ".join(parts))


@torch.no_grad()
def _largest_logits(engine: Engine, sample: Batch) -> dict[str, float]:
    """Return the largest attention logit of each block of the image tower.

    This takes a pass of its own: a fused kernel never forms the logits, and a compiled block can't
    report them.
    """
    modules = engine.module.get_submodule(engine.module.result).named_modules()
    of_images = ((name, layer) for name, layer in modules if not name.startswith(TEXT_PREFIX))
    layers = {_block_of(name): layer for name, layer in of_images if isinstance(layer, Attention)}
    if not layers:
        return {}
    largest = torch.full((len(layers),), -torch.inf, device=engine.world.device)
    for layer, slot in zip(layers.values(), largest, strict=True):
        layer.largest_logit = slot if sample.counted else None
    engine.train(False)
    engine(sample)
    engine.train(True)
    for layer in layers.values():
        layer.largest_logit = None
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return dict(zip(layers, largest.tolist(), strict=True))


def _block_of(name: str) -> str:
    """Return a name's block, such as blocks.3, patch_embed or decoder.blocks.0."""
    name = name.removeprefix("model.")
    numbered = re.match(r".*?\.\d+(?=\.)", name)
    return numbered[0] if numbered else name.partition(".")[0]
