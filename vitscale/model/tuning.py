"""Which fast paths a model's blocks take in a run. None of them changes its parameters."""

from typing import NamedTuple, Self

import torch
from torch import nn

from vitscale.errors import UserError
from vitscale.model.attention import Attention
from vitscale.model.block import Block, LayerScale
from vitscale.model.dropout import Dropout
from vitscale.model.fp8 import Fp8Linear
from vitscale.model.heads.base import Head
from vitscale.model.lora import LoraLinear
from vitscale.model.mlp import Mlp, QuickGELU, SwiGLU
from vitscale.model.network import is_plain

_FUSED_ATTENTION = "cudnn", "flash", "efficient"
# After a failed self-check, these fast paths are turned off in this order.
_FAST_PATHS = {"fused_kernels": "fused kernels", "compiled": "compilation", "fp8": "FP8 matmuls"}
_LAYERS = (
    *(Attention, Mlp, LayerScale, Dropout, QuickGELU, SwiGLU, Fp8Linear, LoraLinear),
    *(nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.GELU, nn.Identity),
)


class Tuning(NamedTuple):
    """The fast paths that are turned on."""

    compiled: bool = False
    fused_kernels: bool = False
    fp8: bool = False
    failed_attention: tuple[str, ...] = ()  # These attention kernels are not used.

    def plainer(self) -> Self:
        """Return this tuning with one fast path fewer, if it has any."""
        if name := next((name for name in _FAST_PATHS if getattr(self, name)), None):
            return self._replace(**{name: False})  # type: ignore[arg-type]
        return self._replace(failed_attention=_FUSED_ATTENTION[: len(self.failed_attention) + 1])

    def lacks_of(self, other: Self) -> str:
        """Name the fast paths that only `other` has."""
        lost = [
            text for n, text in _FAST_PATHS.items() if getattr(other, n) and not getattr(self, n)
        ]
        kernels = self.failed_attention[len(other.failed_attention) :]
        return " and ".join([*lost, *(f"{kernel} attention" for kernel in kernels)])


PLAIN = Tuning(failed_attention=_FUSED_ATTENTION)


def tune(root: nn.Module, tuning: Tuning) -> None:
    """Make every block and head in `root` take the fast paths of `tuning`."""
    tune_heads(root, tuning)
    for head in heads_in(root):
        head.failed_kernels = tuning.failed_attention
    for block in (inner for inner in root.modules() if isinstance(inner, Block)):
        block.compiled, block.fused = tuning.compiled, tuning.fused_kernels
        block.uses_torch_rng = block.has_foreign_layers()
        for layer in block.modules():
            if isinstance(layer, Attention):
                layer.failed_kernels = tuning.failed_attention
            elif type(layer) in (nn.Linear, Fp8Linear):
                layer.__class__ = Fp8Linear if tuning.fp8 else nn.Linear
                vars(layer)["uses_kernels"] = tuning.fused_kernels


def tune_heads(root: nn.Module, tuning: Tuning) -> None:
    for head in heads_in(root):
        head.compiled = tuning.compiled


def heads_in(root: nn.Module) -> list[Head]:
    return [inner for inner in root.modules() if isinstance(inner, Head)]


def refuse_unfit_for_fp8(root: nn.Module, device: torch.device) -> None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(
            f"A {torch.cuda.get_device_name(device)} has no FP8 matmuls. Set --train.fp8 false."
        )
    layers = (m for block in root.modules() if isinstance(block, Block) for m in block.modules())
    widths = (layer.in_features for layer in layers if isinstance(layer, nn.Linear))
    if odd := [width for width in widths if width % 16]:
        raise UserError(f"train.fp8 needs widths that 16 divides, not {odd[0]}.")


def is_as_built(module: nn.Module) -> bool:
    """Return whether `module` is a block whose layers nobody has hooked or replaced.

    Only such a block can be replayed, or run again on a few samples, without anyone noticing.
    """
    inner = (layer for layer in module.modules() if layer is not module)
    return type(module) is Block and all(
        type(layer) in _LAYERS and is_plain(layer, type(layer)) for layer in inner
    )
