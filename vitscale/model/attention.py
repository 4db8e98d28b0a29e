"""Multi-head self-attention on torch's fused kernels."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vitscale.config import ModelConfig
from vitscale.config.layout import Precision
from vitscale.config.model import Size
from vitscale.errors import UserError
from vitscale.model.network import is_plain
from vitscale.model.positions import offset_grid, offset_rows, resize_offsets

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_QUERIES_AT_A_TIME = 128  # to bound the memory of logits


class Attention(nn.Module):
    """In parts, so that a block can recompute what comes before the kernel, and scale `proj`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.kernel = config.attention
        self.largest_logit: Tensor | None = None  # if set, a call raises it to the largest it sees
        head_width = config.width // config.heads
        norm = nn.LayerNorm if config.qk_norm else nn.Identity
        self.qkv = nn.Linear(config.width, 3 * config.width)
        self.q_norm = norm(head_width, eps=config.norm_eps)
        self.k_norm = norm(head_width, eps=config.norm_eps)
        self.proj = nn.Linear(config.width, config.width)
        self.grid, self.has_class_token = config.grid, config.has_class_token
        self.rel_pos = None
        if config.positions == "relative":
            offsets = math.prod(offset_grid(config.grid))
            self.rel_pos = nn.Parameter(torch.zeros(offsets + 1, head_width))

    def forward(self, x: Tensor, grid: Size | None = None) -> Tensor:
        """(batch, tokens, width) -> the same"""
        return self.proj(self.attend(*self.project(x, None), grid))

    def project(self, x: Tensor, queries: int | None) -> tuple[Tensor, Tensor, Tensor]:
        """(batch, tokens, width) -> q, k and v, each (batch, tokens or `queries`, width)"""
        if queries and is_plain(self.qkv, nn.Linear):
            width, weight, bias = x.shape[-1], self.qkv.weight, self.qkv.bias
            q = F.linear(x[:, :queries], weight[:width], bias[:width])
            k, v = F.linear(x, weight[width:], bias[width:]).chunk(2, dim=-1)
            return q, k, v
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return q[:, :queries] if queries else q, k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, grid: Size | None = None) -> Tensor:
        """The heads' outputs side by side, ready for `proj`."""
        # Flash needs four dimensions, the last one dense, and no mask.
        q, k, v = self._split_heads(q, k, v)
        bias = self._bias(q, grid or self.grid)
        if self.largest_logit is not None:
            _raise_to_largest(self.largest_logit, q, k, bias)
        with _only(self.kernel):
            mixed = F.scaled_dot_product_attention(q, k, v, bias)
        return mixed.transpose(1, 2).flatten(2)

    def weights(self, x: Tensor, grid: Size) -> Tensor:
        """Normed tokens -> the attention that `forward` gives them (batch, heads, queries, keys)"""
        q, k, _ = self._split_heads(*self.project(x, None))
        logits, bias = q @ k.mT * q.shape[-1] ** -0.5, self._bias(q, grid)
        return (logits if bias is None else logits + bias).softmax(dim=-1)

    def _split_heads(self, *parts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return self.q_norm(q), self.k_norm(k), v

    def _bias(self, q: Tensor, grid: Size) -> Tensor | None:
        """Each query also attends to an embedding of its offset from the key."""
        if self.rel_pos is None:
            return None
        table = resize_offsets(self.rel_pos, self.grid, grid) * q.shape[-1] ** -0.5
        rows = offset_rows(grid, self.has_class_token, q.device)[: q.shape[2]]
        return torch.einsum("bhqd,qkd->bhqk", q, F.embedding(rows, table))


def _raise_to_largest(largest: Tensor, q: Tensor, k: Tensor, bias: Tensor | None) -> None:
    for start in range(0, q.shape[2], _QUERIES_AT_A_TIME):
        rows = slice(start, start + _QUERIES_AT_A_TIME)
        logits = q[:, :, rows] @ k.mT * q.shape[-1] ** -0.5
        logits = logits if bias is None else logits + bias[:, :, rows]
        largest.copy_(largest.maximum(logits.max()))


def kernel_in_use(config: ModelConfig, device: torch.device, precision: Precision) -> str:
    """The name of the kernel that torch picks for training this model."""
    dtype = torch.float32 if precision == "fp32" else torch.bfloat16

    def trained(last: int) -> Tensor:
        shape = 2, config.heads, config.tokens, last
        return torch.empty(shape, device=device, dtype=dtype, requires_grad=True)

    q, is_relative = trained(config.width // config.heads), config.positions == "relative"
    bias = trained(config.tokens) if is_relative else None
    try:
        with _only(config.attention):
            choice = SDPBackend(torch._fused_sdp_choice(q, q, q, bias))
    except RuntimeError as error:
        what = "relative positions' bias" if is_relative else f"heads of width {q.shape[-1]}"
        raise UserError(
            f"The {config.attention} attention kernel can't run {what} in {dtype} on "
            f"{device.type}. Use --model.attention auto."
        ) from error
    return next((name for name, backend in _BACKENDS.items() if backend == choice), choice.name)


def _only(kernel: str) -> AbstractContextManager[object]:
    return nullcontext() if kernel == "auto" else sdpa_kernel(_BACKENDS[kernel])
