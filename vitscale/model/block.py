"""A pre-norm Transformer block, with recomputation and compilation."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
import torch._functorch.config
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from vitscale.config import ModelConfig
from vitscale.config.model import Recompute, Size
from vitscale.model.attention import Attention
from vitscale.model.drop_path import Kept, select, select_sum, spread, weigh
from vitscale.model.network import Unit

T = TypeVar("T")

_LEAST_SCALE = 1e-12  # stands in for a LayerScale of 0, which `_ScaleGradient` would divide by


class LayerScale(nn.Module):
    """It follows a Linear, whose output it need not keep: see `_ScaleGradient`."""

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
        return self.run(x, attn_kept=attn_kept, mlp_kept=mlp_kept, queries=queries, grid=grid)

    def run(self, x: Tensor, **options: Any) -> Tensor:
        """What CUDA graphs record, and then stand in for."""
        # Evaluation stays eager: its last batch has a new size, and it is a small part of a run.
        run = _compiled_run() if self.compiled and self.training else Block._run
        return run(self, x, **options)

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
            attended = self._attention_branch(select(x, attn_kept), queries, grid)
            attended = _scaled(self.drop(attended), self.attn.proj, self.ls1)
            attended = weigh(attended, attn_kept, x.dtype)
            between = select_sum(x[:, :queries], attended, attn_kept, mlp_kept)
            return attended, self.drop(self._recomputed_at(("mlp",), self._mlp_branch, between))

        attended, update = self._recomputed_at(("full",), branches, x)
        update = weigh(_scaled(update, self.mlp.fc2, self.ls2), mlp_kept, x.dtype)
        # Compiled, this is the block's only pass over the whole residual stream.
        return x[:, :queries] + spread(attended, attn_kept) + spread(update, mlp_kept)

    def _attention_branch(self, x: Tensor, queries: int | None, grid: Size | None) -> Tensor:
        def project(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return self.attn.project(self.norm1(x), queries)

        q, k, v = self._recomputed_at(("cheap", "mlp"), project, x, keep_products=True)
        return _linear_before(self.ls1, self.attn.proj, self.attn(q, k, v, grid))

    def _mlp_branch(self, x: Tensor) -> Tensor:
        def expand(x: Tensor) -> Tensor:
            return self.mlp.fc1(self.norm2(x))

        def contract(hidden: Tensor) -> Tensor:
            return _linear_before(self.ls2, self.mlp.fc2, self.mlp.drop(self.mlp.act(hidden)))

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


def _linear_before(scale: LayerScale | None, linear: nn.Linear, x: Tensor) -> Tensor:
    if scale is None or type(linear) is not nn.Linear or not torch.is_grad_enabled():
        return linear(x)
    return F.linear(x, *_ScaleGradient.apply(linear.weight, linear.bias, scale.gamma))


def _scaled(output: Tensor, linear: nn.Linear, scale: LayerScale | None) -> Tensor:
    """LayerScale, on the output of `_linear_before`."""
    if scale is None:
        return output
    return output * (_nonzero(scale.gamma.detach()) if type(linear) is nn.Linear else scale.gamma)


def _nonzero(gamma: Tensor) -> Tensor:
    return torch.where(gamma.abs() < _LEAST_SCALE, _LEAST_SCALE, gamma)


class _ScaleGradient(torch.autograd.Function):
    """Passes a Linear's parameters on, and derives LayerScale's gradient from theirs.

    Scaling an output channel is the same as scaling its row of weights and its bias. So the
    gradient needs neither the output kept, nor a scaled copy of the weights in each micro-batch.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(weight, bias, gamma)
        return weight.view_as(weight), bias.view_as(bias)

    @staticmethod
    def backward(ctx: Any, of_weight: Tensor, of_bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight, bias, gamma = ctx.saved_tensors
        rows = (of_weight.float() * weight).sum(dim=1) + of_bias.float() * bias
        return of_weight, of_bias, (rows / _nonzero(gamma)).to(gamma.dtype)


@cache
def _compiled_run() -> Callable[..., Tensor]:
    """One compiled function for all blocks. It lies inside `forward`, clear of ZeRO-3's hooks."""
    # It warns of in-place operations in any region with a policy. Ours have none.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
    # Or on a GPU, recomputed dropout would draw from a generator of its own, which no seed resets.
    torch._functorch.config.graphsafe_rng_functionalization = False
    # Each resolution has up to four graphs, and the compiler would fail at the ninth.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # Or a GPU's kernels would be chosen by thresholds on the size, which drop path's counts cross.
    options: Any = {"triton.mix_order_reduction_non_strict_mode": True}
    return torch.compile(Block._run, fullgraph=True, dynamic=False, options=options)
