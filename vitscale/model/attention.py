"""Multi-head self-attention on torch's fused kernels."""

from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitscale.config import ModelConfig
from vitscale.errors import UserError

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


class Attention(nn.Module):
    """In parts, so that a block can recompute what comes before the kernel, and scale `proj`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.kernel = config.attention
        head_width = config.width // config.heads
        norm = nn.LayerNorm if config.qk_norm else nn.Identity
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.q_norm = norm(head_width, eps=config.norm_eps)
        self.k_norm = norm(head_width, eps=config.norm_eps)
        self.proj = nn.Linear(config.width, config.width)

    def project(self, x: Tensor, class_token_only: bool) -> tuple[Tensor, Tensor, Tensor]:
        """(batch, tokens, width) -> queries, keys and values, each (batch, tokens or 1, width)"""
        if class_token_only:
            width, weight, bias = x.shape[-1], self.qkv.weight, self.qkv.bias
            q = F.linear(x[:, :1], weight[:width], bias[:width])
            k, v = F.linear(x, weight[width:], bias[width:]).chunk(2, dim=-1)
        else:
            q, k, v = self.qkv(x).chunk(3, dim=-1)
        return q, k, v

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The heads' outputs side by side, ready for `proj`."""
        # Flash needs four dimensions, the last one dense, and no mask.
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (q, k, v))
        with _only(self.kernel):
            mixed = F.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v)
        return mixed.transpose(1, 2).flatten(2)


def kernel_in_use(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> str:
    """The name of the kernel that torch picks for training this model."""
    shape = (2, config.heads, config.tokens, config.width // config.heads)
    q = torch.empty(shape, device=device, dtype=dtype, requires_grad=True)
    try:
        with _only(config.attention):
            choice = SDPBackend(torch._fused_sdp_choice(q, q, q))
    except RuntimeError as error:
        raise UserError(
            f"The {config.attention} attention kernel can't run heads of width {shape[-1]} in "
            f"{dtype} on {device.type}. Use --model.attention auto."
        ) from error
    return next((name for name, backend in _BACKENDS.items() if backend == choice), choice.name)


def _only(kernel: str) -> AbstractContextManager[object]:
    return nullcontext() if kernel == "auto" else sdpa_kernel(_BACKENDS[kernel])
