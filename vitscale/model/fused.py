"""A block's layers with backward passes that move less memory. The compiler makes the forward ones.

Autograd would read a gradient once to pass it on, and again to sum it for a bias. Here one
operator does both, so a layer may take over the bias of the Linear next to it.

Results are returned as copies, which the compiler removes. torch 2.11 loses the gradient of a
result that an earlier line has returned too, as `to` does when the type is already right.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.model.operators import fused, through_gelu

WIDEST_NORM = 8192  # The kernel holds a whole row in registers.


def matmul_type(x: Tensor) -> torch.dtype:
    """Return the type in which a matmul would take `x`, under autocast or not."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def add_and_norm(
    x: Tensor, update: Tensor | None, norm: nn.LayerNorm, shift: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return `x + update + shift`, and `norm(x + update)` in the type that a matmul takes."""
    return _AddAndNorm.apply(x, update, norm.weight, norm.bias, shift, norm.eps, matmul_type(x))


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        shift: Tensor | None,
        eps: float,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        total = x if update is None else x + update
        variance, mean = torch.var_mean(total.float(), dim=-1, correction=0, keepdim=True)
        rstd = (variance + eps).rsqrt()
        normalised = (total - mean) * rstd
        # It is rounded like the gradient that it will be multiplied with.
        ctx.save_for_backward(normalised.to(dtype), rstd, weight)
        ctx.has_update, ctx.has_shift = update is not None, shift is not None
        ctx.is_update_low = update is not None and update.dtype != x.dtype
        total = total.clone() if shift is None else total + shift
        return total, (normalised * weight + bias).to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad_sum: Tensor, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        normalised, rstd, weight = ctx.saved_tensors
        grad_x, sums, *rounded = fused.norm_backward(
            *map(_rows, (grad_output, normalised, rstd)), weight, _rows(grad_sum), ctx.is_update_low
        )
        grad_update = (
            (rounded[0] if rounded else grad_x).view_as(grad_sum) if ctx.has_update else None
        )
        grad_shift = sums[2] if ctx.has_shift else None
        return grad_x.view_as(grad_sum), grad_update, sums[0], sums[1], grad_shift, None, None


def gelu_after_bias(hidden: Tensor, bias: Tensor, kind: str) -> Tensor:
    """Return GELU of a Linear's output. That Linear must have added `bias.detach()`."""
    return _Gelu.apply(hidden, bias, kind)


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, bias: Tensor, kind: str) -> Tensor:
        ctx.save_for_backward(hidden)
        ctx.kind = kind
        return through_gelu(None, hidden, kind).to(hidden.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        (hidden,) = ctx.saved_tensors
        grad_hidden, grad_bias = fused.gelu_backward(_rows(gradient), _rows(hidden), ctx.kind)
        return grad_hidden.view_as(hidden), grad_bias, None


def project_qkv(
    x: Tensor, weight: Tensor, bias: Tensor | None, is_key_bias_idle: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply the qkv Linear, and return q, k and v.

    Softmax ignores a bias that is added to all keys. Unless they are normed or rotated first, its
    gradient is exactly zero, and need not be summed.
    """
    dtype = matmul_type(x)
    return _Qkv.apply(x.to(dtype), weight.to(dtype), bias, is_key_bias_idle)


class _Qkv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, is_key_bias_idle: bool
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, weight)
        ctx.has_bias, ctx.is_key_bias_idle = bias is not None, is_key_bias_idle
        return F.linear(x, weight, bias).chunk(3, dim=-1)

    @staticmethod
    def backward(
        ctx: Any, grad_q: Tensor, grad_k: Tensor, grad_v: Tensor
    ) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        parts, grad_bias = [_rows(grad_q), _rows(grad_k), _rows(grad_v)], None
        grad_x, grad_weight = fused.split_linear_backward(parts, _rows(x), weight)
        if ctx.has_bias:
            q, k, v = (part.sum(dim=0, dtype=torch.float32) for part in parts)
            grad_bias = torch.cat([q, torch.zeros_like(q) if ctx.is_key_bias_idle else k, v])
        return grad_x.view_as(x), grad_weight, grad_bias, None


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)
