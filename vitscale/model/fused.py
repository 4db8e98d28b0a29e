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
MLP_TILE = 128  # `gelu_mlp` needs widths that this divides.


def matmul_type(x: Tensor) -> torch.dtype:
    """Return the type in which a matmul would take `x`, under autocast or not."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def has_tuned_matmuls(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether the Triton kernels for attention and the MLP may run. They are for Hopper.

    A CPU runs their plain definitions, which is how the code around them is tested.
    """
    if device.type != "cuda":
        return True
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] == 9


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


def gelu_mlp(x: Tensor, fc1: nn.Linear, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    """Apply `fc1`, GELU, and the Linear with this weight and bias."""
    dtype = matmul_type(x)
    return _GeluMlp.apply(x.to(dtype), fc1.weight.to(dtype), fc1.bias, weight.to(dtype), bias, kind)


class _GeluMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight1: Tensor,
        bias1: Tensor,
        weight2: Tensor,
        bias2: Tensor | None,
        kind: str,
    ) -> Tensor:
        activated, slope = fused.linear_gelu(_rows(x), weight1, bias1, kind)
        ctx.save_for_backward(x, weight1, weight2, activated, slope)
        ctx.has_bias2 = bias2 is not None
        return F.linear(activated.unflatten(0, x.shape[:-1]), weight2, bias2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight1, weight2, activated, slope = ctx.saved_tensors
        gradient = _rows(gradient)
        grad_weight2 = gradient.T @ activated
        grad_bias2 = gradient.sum(dim=0, dtype=torch.float32) if ctx.has_bias2 else None
        grad_hidden, grad_bias1 = fused.hidden_gradient(gradient, weight2, slope)
        grad_x, grad_weight1 = (grad_hidden @ weight1).view_as(x), grad_hidden.T @ _rows(x)
        return grad_x, grad_weight1, grad_bias1, grad_weight2, grad_bias2, None


def attend_after_bias(qkv: Tensor, bias: Tensor | None, heads: int) -> Tensor:
    """Return attention over a Linear's output. That Linear must have added `bias.detach()`."""
    return _Attention.apply(qkv, bias, heads)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, bias: Tensor | None, heads: int) -> Tensor:
        output, log_sums = fused.attention(qkv, heads)
        ctx.save_for_backward(qkv, output, log_sums)
        ctx.has_bias = bias is not None
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        grad_qkv, (q, v) = fused.attention_backward(gradient, *ctx.saved_tensors)
        # Softmax ignores a bias that is added to all keys.
        return grad_qkv, torch.cat([q, torch.zeros_like(q), v]) if ctx.has_bias else None, None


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
