"""LoRA (Hu et al., arXiv 2106.09685): frozen matrices, each with a low-rank term that is trained.

Only a run has these layers. Everything that reads a run's weights gets the terms merged in.
"""

from collections.abc import Sequence
from fnmatch import fnmatchcase

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.errors import UserError
from vitscale.model.network import Network, Unit

TERMS = ".lora_A", ".lora_B"  # These end the names of a low-rank term's two factors.
_HEADS = "head", "pixel_head", "text.logit_scale", "text.logit_bias"


class LoraLinear(nn.Linear):
    """A Linear whose matrix is `weight + scale * lora_B @ lora_A`. It starts as `base`."""

    def __init__(self, base: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__(base.in_features, base.out_features, bias=False, device="meta")
        self.weight, self.bias, self.scale = base.weight, base.bias, alpha / rank
        bound = self.in_features**-0.5  # peft draws A in the same way.
        self.lora_A = nn.Parameter(
            base.weight.new_empty(rank, self.in_features).uniform_(-bound, bound)
        )
        self.lora_B = nn.Parameter(base.weight.new_zeros(self.out_features, rank))

    def forward(self, x: Tensor) -> Tensor:
        return self.some_outputs(x, slice(None), self.bias)

    def some_outputs(self, x: Tensor, rows: slice, bias: Tensor | None) -> Tensor:
        """Compute only these rows of the matrix, and add `bias` in place of the layer's own."""
        low = F.linear(x, self.lora_A) * self.scale
        return F.linear(x, self.weight[rows], bias) + F.linear(low, self.lora_B[rows])


def add_lora(model: Network) -> None:
    """Freeze all but the head and model.lora_unfrozen, and adapt the blocks that would train."""
    config = model.config
    assert config.lora_rank
    names = [name for name, _ in model.named_parameters()]
    for entry in (e for e in config.lora_unfrozen if not any(_matches(n, [e]) for n in names)):
        raise UserError(f"model.lora_unfrozen has {entry}, but the model has nothing of that name.")
    blocks = (
        (name, block)
        for name, block in model.named_modules()
        if isinstance(block, Unit) and not trains_whole(name, config.lora_unfrozen)
    )
    layers = [
        (path, layer)
        for name, block in blocks
        for path, layer in block.named_modules(prefix=name)
        if isinstance(layer, nn.Linear) and layer.weight.requires_grad
    ]
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= trains_whole(name, config.lora_unfrozen)
    if not (layers := [(path, layer) for path, layer in layers if not layer.weight.requires_grad]):
        raise UserError(
            "model.lora_rank has no block to adapt. Leave it out, or model.freeze and "
            "model.lora_unfrozen."
        )
    for path, layer in layers:
        model.set_submodule(path, LoraLinear(layer, config.lora_rank, config.lora_alpha))


def trains_whole(name: str, unfrozen: Sequence[str]) -> bool:
    """Return whether LoRA leaves this parameter or module to be trained as usual."""
    return _matches(name, [*_HEADS, *unfrozen])


def _matches(name: str, entries: Sequence[str]) -> bool:
    return any(fnmatchcase(f"{name}.", f"{entry}.*") for entry in entries)


@torch.no_grad()
def merged(tensors: dict[str, Tensor], scale: float) -> dict[str, Tensor]:
    """Return a plain model's state dict, with each low-rank term added to its matrix."""
    plain = {name: tensor for name, tensor in tensors.items() if not name.endswith(TERMS)}
    for layer in (name.removesuffix(TERMS[0]) for name in tensors if name.endswith(TERMS[0])):
        down, up = (tensors[layer + ending] for ending in TERMS)
        plain[f"{layer}.weight"] = with_term(plain[f"{layer}.weight"], down, up, scale)
    return plain


def with_term(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    """Return `weight + scale * up @ down` in fp32. A convolution's filters count as rows."""
    factors = up.flatten(1).float(), down.flatten(1).float()
    return torch.addmm(weight.flatten(1).float(), *factors, alpha=scale).view(weight.shape)
