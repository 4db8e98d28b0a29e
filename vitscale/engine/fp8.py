"""FP8 matmuls in the blocks, through torchao. Weights, sums and evaluation keep their types."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.errors import UserError, missing_extra
from vitscale.model import Block


def use_fp8(root: nn.Module, device: torch.device) -> None:
    """A CPU rounds to FP8 and multiplies in fp32, which shows the precision but not the speed."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
        from torchao.float8.float8_linear import Float8Linear
    except ImportError:
        raise missing_extra("train.fp8", "fp8", "torchao") from None
    on_gpu = device.type == "cuda"
    if on_gpu and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(
            f"A {torch.cuda.get_device_name(device)} has no FP8 matmuls. Set --train.fp8 false."
        )
    # The weights' gradient sums over the rows, and the kernels need a multiple of 16 of them.
    config = Float8LinearConfig(pad_inner_dim=True, emulate=not on_gpu)
    for block in (inner for inner in root.modules() if isinstance(inner, Block)):
        widths = [layer.in_features for layer in block.modules() if isinstance(layer, nn.Linear)]
        if odd := [width for width in widths if width % 16]:
            raise UserError(f"train.fp8 needs widths that 16 divides, not {odd[0]}.")
        convert_to_float8_training(block, config=config)
        for layer in (inner for inner in block.modules() if isinstance(inner, nn.Linear)):
            layer.__class__ = _only_in_training(Float8Linear)


@cache
def _only_in_training(float8_linear: Any) -> type[nn.Linear]:
    """So that a run's scores are those of the model that it saves."""

    class Float8InTraining(float8_linear):
        def forward(self, x: Tensor) -> Tensor:
            return super().forward(x) if self.training else F.linear(x, self.weight, self.bias)

    return Float8InTraining
