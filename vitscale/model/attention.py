"""Multi-head self-attention on torch's fused kernels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.config.model import Size
from vitscale.model.fused import project_qkv
from vitscale.model.lora import LoraLinear
from vitscale.model.network import is_plain
from vitscale.model.patterns import KeyCache, Pair, Pattern, offset_bias
from vitscale.model.positions import offset_grid, offset_rows, resize_offsets, rotate
from vitscale.model.sdpa import fused_attention, split_heads

_QUERIES_AT_A_TIME = 128  # This bounds the memory that `_record_largest_logit` takes.


class Attention(nn.Module):
    """Self-attention.

    `project` and `attend` are separate steps, so that a block can recompute what comes before the
    kernel, and fold LayerScale into `proj`.
    """

    failed_kernels: tuple[str, ...] = ()  # A run's self-check found that these give wrong results.

    def __init__(self, config: ModelConfig, block: int = 0) -> None:
        super().__init__()
        self.heads, self.width = config.heads, config.width
        self.kernel = config.attention
        # If this is set, each call records its largest logit here.
        self.largest_logit: Tensor | None = None
        self.cache: KeyCache | None = None  # If set, each call's tokens follow the last call's.
        head_width = config.width // config.heads
        norm = nn.LayerNorm if config.qk_norm else nn.Identity
        self.qkv = nn.Linear(config.width, 3 * config.width, bias=config.qkv_bias is True)
        self.q_bias = self.v_bias = None
        if config.qkv_bias == "qv":
            self.q_bias, self.v_bias = (nn.Parameter(torch.zeros(config.width)) for _ in "qv")
        self.q_norm = norm(head_width, eps=config.norm_eps)
        self.k_norm = norm(head_width, eps=config.norm_eps)
        self.proj = nn.Linear(config.width, config.width, bias=config.proj_bias)
        self.grid = config.grid
        self.rel_pos = None
        if config.positions == "relative":
            offsets = math.prod(offset_grid(config.grid))
            self.rel_pos = nn.Parameter(torch.zeros(offsets + 1, head_width))
        self.pattern = Pattern.of(config, block)
        self.rel_pos_h = self.rel_pos_w = None
        if config.decomposed_positions:
            self.rel_pos_h, self.rel_pos_w = (
                nn.Parameter(torch.zeros(2 * side - 1, head_width))
                for side in self.pattern.reach(config.grid)
            )
        self.folds = self.pattern.kind != "global" or config.decomposed_positions

    def forward(
        self,
        x: Tensor,
        grid: Size | None = None,
        rope: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        """Attend over tokens (batch, tokens, width), and return the same shape."""
        return self.proj(self.attend(*self.project(x, None), grid, rope, attn_mask))

    def project(
        self, x: Tensor, queries: int | None, fused: bool = False, rotates: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Map (batch, tokens, width) to q, k and v. Only the first `queries` tokens get a q."""
        qv_bias = None
        if self.q_bias is not None and self.v_bias is not None:
            qv_bias = torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias])
        is_adapted = is_plain(self.qkv, LoraLinear)
        if not (is_plain(self.qkv, nn.Linear) or (is_adapted and queries)):
            qkv = self.qkv(x)
            q, k, v = (qkv if qv_bias is None else qkv + qv_bias.to(qkv.dtype)).chunk(3, dim=-1)
            return q[:, :queries] if queries else q, k, v

        width, weight, bias = (
            self.width,
            self.qkv.weight,
            self.qkv.bias if qv_bias is None else qv_bias,
        )
        if queries:
            q_bias, kv_bias = (None, None) if bias is None else (bias[:width], bias[width:])
            q = self._part_of_qkv(x[:, :queries], slice(width), q_bias)
            k, v = self._part_of_qkv(x, slice(width, None), kv_bias).chunk(2, dim=-1)
        elif fused:
            is_key_bias_idle = not rotates and is_plain(self.k_norm, nn.Identity)
            is_key_bias_idle &= not self.pattern.pads  # The padding has a share in its gradient.
            q, k, v = project_qkv(x, weight, bias, is_key_bias_idle)
        else:
            q, k, v = (self.qkv(x) if qv_bias is None else F.linear(x, weight, qv_bias)).chunk(
                3, dim=-1
            )
        return q, k, v

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        grid: Size | None = None,
        rope: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> Tensor:
        """Return the heads' outputs side by side, ready for `proj`.

        `attn_mask` (batch, n, patches) is True for the patches that each of the first n tokens may
        attend to. All other pairs of tokens are always allowed.
        """
        if rope is not None:  # A view of v would keep the unrotated q and k in memory.
            v = v.contiguous()
        # Flash needs four dimensions, the last one dense, and no mask.
        q, k, v = self._split_heads(q, k, v, rope)
        if self.cache is not None:
            return self._fused(q, *self.cache.extend(k, v))
        if self.folds:
            return self._attend_in_pattern(q, k, v, grid or self.grid, attn_mask)
        bias = self._bias(q, k, grid or self.grid)
        if attn_mask is not None:
            return self._attend_with_mask(q, k, v, bias, attn_mask)
        return self._fused(q, k, v, bias, is_causal=self.pattern.causal)

    def weights(self, x: Tensor, grid: Size, rope: Tensor | None = None) -> Tensor:
        """Return the attention weights (batch, heads, queries, keys) of normalised tokens.

        A window's padding is left out, so each row sums to 1 over the real tokens.
        """
        q, k, _ = self._split_heads(*self.project(x, None), rope)
        logits, bias = q @ k.mT * q.shape[-1] ** -0.5, self._bias(q, k, grid)
        front = x.shape[1] - grid[0] * grid[1]
        if tables := self._tables():
            bias = offset_bias(q[:, :, front:], tables, grid, self.pattern.reach(grid))
            bias = F.pad(bias, (front, 0, front, 0))
        allowed = F.pad(self.pattern.allowed(grid, x.device), (front, 0, front, 0), value=True)
        return (logits if bias is None else logits + bias).where(allowed, -torch.inf).softmax(-1)

    def _part_of_qkv(self, x: Tensor, rows: slice, bias: Tensor | None) -> Tensor:
        if isinstance(self.qkv, LoraLinear):
            return self.qkv.some_outputs(x, rows, bias)
        return F.linear(x, self.qkv.weight[rows], bias)

    def _fused(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,  # booleans, or a bias
        scale: float | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if self.largest_logit is not None:
            _record_largest_logit(self.largest_logit, q, k, mask, scale, is_causal)
        kernel = "auto" if self.kernel == "flash" and mask is not None else self.kernel
        return fused_attention(q, k, v, mask, kernel, self.failed_kernels, scale, is_causal)

    def _attend_in_pattern(
        self, q: Tensor, k: Tensor, v: Tensor, grid: Size, attn_mask: Tensor | None
    ) -> Tensor:
        """Give the tokens in front a call of their own, since they see all keys."""
        front, outputs = k.shape[2] - grid[0] * grid[1], []
        if q.shape[2] <= front:  # Only the class token's output is asked for.
            # The tables have no part in it, but ZeRO and CUDA graphs need a gradient for each.
            zeros = (0 * table[0, 0].to(q.dtype) for table in self._tables() or ())
            return sum(zeros, self._fused(q, k, v))
        if front:
            first, q = q.split([front, q.shape[2] - front], dim=2)
            mask = None
            if attn_mask is not None:
                mask = F.pad(attn_mask, (front, 0, 0, front - attn_mask.shape[1]), value=True)
            outputs.append(self._fused(first, k, v, None if mask is None else mask[:, None]))
        padding = self._padding(k) if self.pattern.pads else None
        outputs.append(self.pattern.attend(q, k, v, grid, self._fused, self._tables(), padding))
        return torch.cat(outputs, dim=1) if front else outputs[0]

    def _tables(self) -> Pair | None:
        rows, columns = self.rel_pos_h, self.rel_pos_w
        return None if rows is None or columns is None else (rows, columns)

    def _padding(self, like: Tensor) -> Pair:
        """Return the key and the value of a token of zeros, which are their biases."""
        k = v = like.new_zeros(self.width)
        if self.qkv.bias is not None:
            _, k, v = self.qkv.bias.to(like.dtype).chunk(3)
        elif self.v_bias is not None:
            v = self.v_bias
        return self.k_norm(k.view(1, self.heads, 1, -1)), v.view(1, self.heads, 1, -1)

    def _attend_with_mask(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, attn_mask: Tensor
    ) -> Tensor:
        """Give the masked rows a call of their own, so that the rest can stay on flash."""
        _, rows, patches = attn_mask.shape
        sizes = [rows, q.shape[2] - rows]
        masked, free = q.split(sizes, dim=2)
        mask = F.pad(attn_mask, (k.shape[2] - patches, 0), value=True)[:, None]
        if bias is not None:
            of_masked, bias = bias.split(sizes, dim=2)
            mask = of_masked.where(mask, -torch.inf)
        attended = self._fused(masked, k, v, mask)
        return torch.cat([attended, self._fused(free, k, v, bias)], dim=1) if sizes[1] else attended

    def _split_heads(
        self, q: Tensor, k: Tensor, v: Tensor, rope: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (split_heads(part, self.heads) for part in (q, k, v))
        q, k = self.q_norm(q), self.k_norm(k)
        return (q, k, v) if rope is None else (rotate(q, rope), rotate(k, rope), v)

    def _bias(self, q: Tensor, k: Tensor, grid: Size) -> Tensor | None:
        """Return the relative position bias: each query times its offset's embedding."""
        if self.rel_pos is None:
            return None
        table = resize_offsets(self.rel_pos, self.grid, grid) * q.shape[-1] ** -0.5
        rows = offset_rows(grid, k.shape[2] - grid[0] * grid[1], q.device)[: q.shape[2]]
        return torch.einsum("bhqd,qkd->bhqk", q, F.embedding(rows, table))


def _record_largest_logit(
    largest: Tensor, q: Tensor, k: Tensor, bias: Tensor | None, scale: float | None, is_causal: bool
) -> None:
    if is_causal:
        bias = q.new_ones(1, 1, q.shape[2], k.shape[2], dtype=torch.bool).tril()
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0, -torch.inf)
    for start in range(0, q.shape[2], _QUERIES_AT_A_TIME):
        rows = slice(start, start + _QUERIES_AT_A_TIME)
        logits = q[:, :, rows] @ k.mT * (scale or q.shape[-1] ** -0.5)
        logits = logits if bias is None else logits + bias[:, :, rows]
        largest.copy_(largest.maximum(logits.max()))
