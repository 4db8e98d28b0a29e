"""A pre-norm Transformer block, with recomputation and compilation."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from vitscale.config import ModelConfig
from vitscale.config.model import Recompute, Size
from vitscale.model.attention import Attention
from vitscale.model.drop_path import Kept, add_back, select
from vitscale.model.network import Unit

T = TypeVar("T")


class LayerScale(nn.Module):
    def __init__(self, width: int, value: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), value))


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.fc1 = nn.Linear(config.width, config.mlp_width)
        self.act = nn.GELU(approximate="tanh" if config.gelu == "tanh" else "none")
        self.drop = nn.Dropout(config.dropout)
        self.fc2 = nn.Linear(config.mlp_width, config.width)


class Block(Unit):
    def __init__(self, config: ModelConfig, recompute: Recompute) -> None:
        super().__init__()
        width, scale = config.width, config.layer_scale
        self.recompute = recompute
        self.norm1 = nn.LayerNorm(width, eps=config.norm_eps)
        self.attn = Attention(config)
        self.ls1 = LayerScale(width, scale) if scale else None
        self.norm2 = nn.LayerNorm(width, eps=config.norm_eps)
        self.mlp = Mlp(config)
        self.ls2 = LayerScale(width, scale) if scale else None
        self.drop = nn.Dropout(config.dropout)

    def forward(
        self,
        x: Tensor,
        *,
        attn_kept: Kept | None = None,
        mlp_kept: Kept | None = None,
        queries: int | None = None,
        grid: Size | None = None,  # of the patches, if it isn't the model's own
    ) -> Tensor:
        """(batch, tokens, width) -> the same, or only the first `queries` tokens"""
        # Evaluation stays eager: its last batch has a new size, and it is a small part of a run.
        run = _compiled_run() if self.compiled and self.training else Block._run
        return run(self, x, attn_kept, mlp_kept, queries, grid)

    # Each recomputed region ends in a Linear. Recomputation stops once that Linear's input is
    # back, so its multiplication is not repeated.

    def _run(
        self,
        x: Tensor,
        attn_kept: Kept | None,
        mlp_kept: Kept | None,
        queries: int | None,
        grid: Size | None,
    ) -> Tensor:
        def branches(x: Tensor) -> tuple[Tensor, Tensor]:
            update = self.drop(self._attention_branch(select(x, attn_kept), queries, grid))
            x = add_back(x[:, :queries] if queries else x, update, attn_kept)
            update = self._recomputed_at(("mlp",), self._mlp_branch, select(x, mlp_kept))
            return x, self.drop(update)

        return add_back(*self._recomputed_at(("full",), branches, x), mlp_kept)

    def _attention_branch(self, x: Tensor, queries: int | None, grid: Size | None) -> Tensor:
        def project(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return self.attn.project(self.norm1(x), queries)

        q, k, v = self._recomputed_at(("cheap", "mlp"), project, x, keep_products=True)
        return _scaled_linear(self.attn(q, k, v, grid), self.attn.proj, self.ls1)

    def _mlp_branch(self, x: Tensor) -> Tensor:
        def expand(x: Tensor) -> Tensor:
            return self.mlp.fc1(self.norm2(x))

        def contract(hidden: Tensor) -> Tensor:
            return _scaled_linear(self.mlp.drop(self.mlp.act(hidden)), self.mlp.fc2, self.ls2)

        hidden = self._recomputed_at(("cheap",), expand, x, keep_products=True)
        return self._recomputed_at(("cheap",), contract, hidden)

    def _recomputed_at(
        self,
        levels: tuple[str, ...],
        region: Callable[..., T],
        x: Tensor,
        keep_products: bool = False,
    ) -> T:
        if self.recompute not in levels or not torch.is_grad_enabled():
            return region(x)
        # The compiler would recompute a region's output too, unless it is told to keep products.
        needs_policy = keep_products and torch.compiler.is_compiling()
        policy: Any = {"context_fn": _keep_products} if needs_policy else {}
        return checkpoint(
            region, x, use_reentrant=False, preserve_rng_state=self.drop.p > 0, **policy
        )


def _keep_products() -> tuple[Any, Any]:
    aten = torch.ops.aten
    return create_selective_checkpoint_contexts(
        [aten.addmm.default, aten.mm.default, aten.bmm.default]
    )


def _scaled_linear(x: Tensor, linear: nn.Linear, scale: LayerScale | None) -> Tensor:
    """LayerScale goes into the weights: on the output, its gradient would need that output kept."""
    if scale is None:
        return linear(x)
    return F.linear(x, scale.gamma[:, None] * linear.weight, scale.gamma * linear.bias)


@cache
def _compiled_run() -> Callable[..., Tensor]:
    """One compiled function for all blocks. It lies inside `forward`, clear of ZeRO-3's hooks."""
    # It warns of in-place operations in any region with a policy. Ours have none.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
    # Or a GPU's kernels would be chosen by thresholds on the size, which drop path's counts cross.
    options: Any = {"triton.mix_order_reduction_non_strict_mode": True}
    return torch.compile(Block._run, fullgraph=True, dynamic=False, options=options)
