"""Compare the gradients of a head's compiled functions with those of eager torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Rounding tips ReLUs and signs, so this finds only what is grossly wrong, as a fraction.
_TOLERANCE = 0.5
# A gradient can be pure rounding error. So its size is taken to be at least this fraction of the
# largest weight's.
_LEAST_SIZE = 0.05


def gradient_fault(
    eager: Callable[..., Any], compiled: Callable[..., Any], inputs: Any, weights: dict[str, Tensor]
) -> str | None:
    """Return what is wrong with the gradients of `compiled(*inputs)`, if anything.

    `weights` are the leaves that the head computes with. It makes no collective.
    """
    expected = _gradients(eager, inputs, weights)
    if not expected:
        return None
    found = _gradients(compiled, inputs, weights)
    norms = [torch.stack([e.norm(), (found.get(n, 0) - e).norm()]) for n, e in expected.items()]
    figures = dict(zip(expected, torch.stack(norms).tolist(), strict=True))
    largest = max((figures[name][0] for name in figures.keys() & weights), default=0)
    for name, (size, off) in figures.items():
        scale = max(size, _LEAST_SIZE * largest * (name in weights))
        if scale < torch.inf and not off <= _TOLERANCE * scale:
            return f"is off by {off / (scale or 1):.0%} in its gradient of {name}"
    return None


def _gradients(
    function: Callable[..., Any], inputs: Any, weights: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return the gradients of the weights and the inputs, along a fixed random direction."""
    inputs = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), inputs)
    leaves = weights | {f"input {n}": x for n, x in enumerate(_differentiable(inputs))}
    if not (outputs := _differentiable(function(*inputs))):
        return {}
    device = outputs[0].device
    generator = torch.Generator(device).manual_seed(0)
    directions = [
        torch.randn(y.shape, generator=generator, device=device, dtype=y.dtype) for y in outputs
    ]
    with torch.autocast(device.type, enabled=False):
        found = torch.autograd.grad(outputs, list(leaves.values()), directions, allow_unused=True)
    torch.clear_autocast_cache()  # It holds casts of the weights, whose graph is now used up.
    return {name: g.float() for name, g in zip(leaves, found, strict=True) if g is not None}


def _differentiable(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.requires_grad]
