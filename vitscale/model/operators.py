"""Steps that the compiler would split into several passes over memory, each as one operator.

The functions here define them in plain torch. On a GPU, `fused.NAME` runs the Triton kernel of the
same name in `kernels`. All take matrices with a row for each token.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Operator = Callable[..., list[Tensor]]


def _has_kernel(plain: Operator) -> Operator:
    def kernel(*inputs: Any) -> list[Tensor]:
        return getattr(import_module("vitscale.model.kernels"), plain.__name__)(*inputs)

    return _register(plain, kernel)


def _register(plain: Operator, on_gpu: Operator | None = None) -> Operator:
    # torch.library.custom_op would do the same, at several times the cost for each call.
    name = f"vitscale::{plain.__name__}"
    torch.library.define(name, torch.library.infer_schema(plain, mutates_args=()))
    torch.library.impl(name, "cpu", plain)
    torch.library.impl(name, "cuda", on_gpu or plain)
    torch.library.register_fake(name, plain)
    return plain


fused = torch.ops.vitscale


@_has_kernel
def norm_backward(
    grad_output: Tensor,
    normalised: Tensor,
    rstd: Tensor,
    weight: Tensor,
    grad_sum: Tensor,
    low: bool,
) -> list[Tensor]:
    """Run LayerNorm's backward pass, and add `grad_sum`, which reaches its input another way.

    The first result is the input's gradient. The second stacks the gradients of the weight and the
    bias, and the sum of `grad_sum` over the rows. If `low`, the third is the first again in the
    type of `grad_output`.
    """
    gradient, normalised = grad_output.float(), normalised.float()
    scaled = gradient * weight
    along = (scaled * normalised).mean(dim=1, keepdim=True)
    grad_input = grad_sum + rstd * (scaled - scaled.mean(dim=1, keepdim=True) - normalised * along)
    sums = torch.stack([gradient * normalised, gradient, grad_sum.float()]).sum(dim=1)
    grad_input = grad_input.contiguous()
    results = [grad_input.to(grad_sum.dtype), sums]
    return [*results, grad_input.to(grad_output.dtype)] if low else results


@_has_kernel
def gelu_backward(gradient: Tensor, hidden: Tensor, kind: str) -> list[Tensor]:
    """Return the gradient of GELU's input, and its sum over the rows."""
    result = through_gelu(gradient, hidden, kind).contiguous()
    return [result.to(gradient.dtype), result.sum(dim=0)]


@_has_kernel
def to_fp8(
    gradient: Tensor | None, x: Tensor | None, gelu: str | None, scale: Tensor, dtype: torch.dtype
) -> list[Tensor]:
    """Scale `through_gelu` and round it to FP8, in the two layouts that the matmuls need.

    The second is transposed, with zeros that pad its rows to a multiple of 16. For a gradient, the
    unscaled sum over the rows comes third.
    """
    value, largest = through_gelu(gradient, x, gelu), torch.finfo(dtype).max
    scaled = (value * scale).clamp(-largest, largest)
    rows = scaled.shape[0]  # len() would fix a size that drop path leaves free.
    padded = torch.arange((rows + 15) // 16 * 16, device=scaled.device)
    layouts = scaled, scaled.T[:, padded.clamp(max=rows - 1)] * (padded < rows)
    rounded = [layout.to(dtype, memory_format=torch.contiguous_format) for layout in layouts]
    return rounded if gradient is None else [*rounded, value.sum(dim=0)]


@_register
def split_linear_backward(gradients: list[Tensor], x: Tensor, weight: Tensor) -> list[Tensor]:
    """Return the gradients of a Linear's input and weight, from those of its output's parts.

    A matmul for each part saves the copy that would join them.
    """
    grad_x, grad_weight = x.new_empty(x.shape), weight.new_empty(weight.shape)
    parts = zip(gradients, weight.chunk(len(gradients)), grad_weight.chunk(len(gradients)))  # noqa: B905
    for number, (gradient, part, grad_part) in enumerate(parts):
        grad_x.addmm_(gradient, part, beta=min(number, 1))
        torch.mm(gradient.T, x, out=grad_part)
    return [grad_x, grad_weight]


def through_gelu(gradient: Tensor | None, x: Tensor | None, kind: str | None) -> Tensor:
    """Return in fp32 GELU of `x`, or `gradient` taken back through it. No `kind` means no GELU."""
    if kind is None or x is None:
        value = x if gradient is None else gradient
        assert value is not None
        return value.float()
    x = x.float()
    if kind == "quick":
        gate = torch.sigmoid(1.702 * x)
        return x * gate if gradient is None else gradient * gate * (1 + 1.702 * x * (1 - gate))
    approximate = "tanh" if kind == "tanh" else "none"
    if gradient is None:
        return F.gelu(x, approximate=approximate)
    return torch.ops.aten.gelu_backward(gradient.float(), x, approximate=approximate)
