"""Linear layers whose matmuls are in FP8, with one dynamic scale for each tensor.

Inputs and weights are rounded to E4M3, and gradients to E5M2 (Micikevicius et al., arXiv
2209.05433). A CPU rounds alike and multiplies in fp32, which shows the precision but not the speed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitscale.model import operators
from vitscale.model.fused import matmul_type

_LEAST_PEAK = 1e-12


class Fp8Linear(nn.Linear):
    """A Linear that trains in FP8. It evaluates in bf16, so scores match the saved model's."""

    uses_kernels = False  # Otherwise the casts are left to torch.

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        return _Linear.apply(x.to(matmul_type(x)), self.weight, self.bias, self.uses_kernels)


def fp8_mlp(x: Tensor, mlp: Any) -> Tensor:
    """Return `mlp(x)` for an MLP without dropout. GELU's output and gradient exist only in FP8."""
    parameters = mlp.fc1.weight, mlp.fc1.bias, mlp.fc2.weight, mlp.fc2.bias
    return _Mlp.apply(x.to(matmul_type(x)), *parameters, mlp.gelu, mlp.fc1.uses_kernels)


class _Rounded(NamedTuple):
    """A matrix in FP8. The matmuls need the axis that they sum over to be the dense one."""

    by_rows: Tensor
    by_columns: Tensor  # It is transposed, and padded with zeros.
    unit: Tensor  # The inverse of its scale.
    column_sums: Tensor | None  # For a gradient, these are the gradient of the bias.


def _round(
    uses_kernels: bool, x: Tensor | None, gradient: Tensor | None = None, gelu: str | None = None
) -> _Rounded:
    """Round `through_gelu(gradient, x, gelu)` to FP8. It is computed for its peak, then cast."""
    dtype = torch.float8_e4m3fn if gradient is None else torch.float8_e5m2
    x, gradient = (None if tensor is None else tensor.flatten(0, -2) for tensor in (x, gradient))
    # Row by row first, so that the compiler can do it in the kernel that makes the rows.
    peak = operators.through_gelu(gradient, x, gelu).abs().amax(dim=1).amax()
    scale = torch.finfo(dtype).max / peak.clamp(min=_LEAST_PEAK)
    cast = operators.fused.to_fp8 if uses_kernels else operators.to_fp8
    by_rows, by_columns, *sums = cast(gradient, x, gelu, scale, dtype)
    return _Rounded(by_rows, by_columns, 1 / scale, sums[0] if sums else None)


def _matmul(
    a: Tensor, b: Tensor, units: tuple[Tensor, Tensor], dtype: torch.dtype, **options: Any
) -> Tensor:
    """Return `a @ b.T`, scaled back."""
    if a.is_cuda:
        return torch._scaled_mm(a, b.T, *units, out_dtype=dtype, **options)
    with torch.autocast("cpu", enabled=False):
        return ((a.float() * units[0]) @ (b.float() * units[1]).T).to(dtype)


def _forward(x: _Rounded, weight: _Rounded, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    units = x.unit, weight.unit
    if bias is not None and bias.is_cuda and dtype == torch.bfloat16:  # The kernel can add it.
        return _matmul(
            x.by_rows, weight.by_rows, units, dtype, bias=bias.to(dtype), use_fast_accum=True
        )
    output = _matmul(x.by_rows, weight.by_rows, units, dtype, use_fast_accum=True)
    return output if bias is None else output + bias.to(dtype)


def _saved(x: _Rounded, weight: _Rounded) -> tuple[Tensor, ...]:
    return x.by_columns, x.unit, weight.by_columns, weight.unit


def _backward(
    gradient: _Rounded, saved: tuple[Tensor, ...], has_bias: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the gradients of the input, the weight and the bias."""
    x, x_unit, weight, weight_unit = saved
    return (
        _matmul(gradient.by_rows, weight, (gradient.unit, weight_unit), dtype),
        _matmul(gradient.by_columns, x, (gradient.unit, x_unit), dtype),
        gradient.column_sums if has_bias else None,
    )


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, uses_kernels: bool
    ) -> Tensor:
        operands = _round(uses_kernels, x), _round(uses_kernels, weight)
        ctx.save_for_backward(*_saved(*operands))
        ctx.has_bias, ctx.uses_kernels = bias is not None, uses_kernels
        return _forward(*operands, bias, x.dtype).unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rounded = _round(ctx.uses_kernels, None, gradient)
        grad_x, *grad_layer = _backward(rounded, ctx.saved_tensors, ctx.has_bias, gradient.dtype)
        return grad_x.unflatten(0, gradient.shape[:-1]), *grad_layer, None


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight1: Tensor,
        bias1: Tensor | None,
        weight2: Tensor,
        bias2: Tensor | None,
        gelu: str,
        uses_kernels: bool,
    ) -> Tensor:
        first = _round(uses_kernels, x), _round(uses_kernels, weight1)
        hidden = _forward(*first, bias1, x.dtype)
        second = _round(uses_kernels, hidden, gelu=gelu), _round(uses_kernels, weight2)
        ctx.save_for_backward(hidden, *_saved(*first), *_saved(*second))
        ctx.has_bias, ctx.gelu, ctx.uses_kernels = bias1 is not None, gelu, uses_kernels
        return _forward(*second, bias2, x.dtype).unflatten(0, x.shape[:-1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *saved = ctx.saved_tensors
        rounded = _round(ctx.uses_kernels, None, gradient)
        grad_activated, *grad_fc2 = _backward(
            rounded, tuple(saved[4:]), ctx.has_bias, gradient.dtype
        )
        rounded = _round(ctx.uses_kernels, hidden, grad_activated, ctx.gelu)
        grad_x, *grad_fc1 = _backward(rounded, tuple(saved[:4]), ctx.has_bias, gradient.dtype)
        return grad_x.unflatten(0, gradient.shape[:-1]), *grad_fc1, *grad_fc2, None, None
