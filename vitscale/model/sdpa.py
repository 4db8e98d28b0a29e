"""The call of torch's fused attention, and the choice among its kernels."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitscale.config import ModelConfig
from vitscale.config.layout import Precision
from vitscale.errors import UserError
from vitscale.model.patterns import Pattern, widened

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def split_heads(x: Tensor, heads: int) -> Tensor:
    """Reshape (batch, tokens, width) to (batch, heads, tokens, head width)."""
    return x.view(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    kernel: str,
    failed: tuple[str, ...] = (),
    scale: float | None = None,
    is_causal: bool = False,
) -> Tensor:
    """Attend with split heads, and return them joined (batch, queries, width)."""
    with _allowing(kernel, (*failed, *_unsafe_for(q, k, bias))):
        output = F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal, scale=scale)
    return output.transpose(1, 2).flatten(2)


def _unsafe_for(q: Tensor, k: Tensor, bias: Tensor | None) -> tuple[str, ...]:
    """Return the kernels that are reported to give NaN gradients for these shapes.

    cuDNN's does on Hopper once a row's logits are all very negative, which can be days into a run:
    with one query (NVIDIA/cudnn-frontend#1072), and with a mask when the keys end half-way through
    a tile (pytorch/pytorch#196678). It is kept from each of these conditions alone.
    """
    is_reported = q.shape[2] == 1 or bias is not None or k.shape[2] % 128 == 64
    return ("cudnn",) if q.is_cuda and is_reported else ()


def kernel_in_use(
    config: ModelConfig, device: torch.device, precision: Precision, failed: tuple[str, ...] = ()
) -> str:
    """Return the name of the kernel that torch picks for training this model."""
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16

    def empty_input(columns: int) -> Tensor:
        shape = 2, config.heads, config.tokens, columns
        return torch.empty(shape, device=device, dtype=dtype, requires_grad=True)

    head_width = config.width // config.heads
    if config.decomposed_positions:
        reaches = (Pattern.of(config, block).reach(config.grid) for block in range(config.depth))
        head_width = max(widened(head_width, reach) for reach in reaches)
    q, is_relative = empty_input(head_width), config.positions == "relative"
    bias = empty_input(config.tokens) if is_relative else None
    try:
        with _allowing(config.attention, (*failed, *_unsafe_for(q, q, bias))):
            choice = SDPBackend(torch._fused_sdp_choice(q, q, q, bias))
    except RuntimeError as error:
        what = "relative positions' bias" if is_relative else f"heads of width {q.shape[-1]}"
        raise UserError(
            f"The {config.attention} attention kernel can't run {what} in {dtype} on "
            f"{device.type}. Use --model.attention auto."
        ) from error
    return next((name for name, backend in _BACKENDS.items() if backend == choice), choice.name)


def _allowing(kernel: str, excluded: tuple[str, ...]) -> AbstractContextManager[object]:
    """Allow only `kernel`. If it is auto or excluded, torch chooses among the others."""
    if kernel != "auto" and kernel not in excluded:
        return sdpa_kernel(_BACKENDS[kernel])
    others = [backend for name, backend in _BACKENDS.items() if name not in excluded]
    return sdpa_kernel(others) if excluded else nullcontext()
