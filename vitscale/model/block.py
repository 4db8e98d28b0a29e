"""A pre-norm Transformer block, with recomputation and compilation."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from vitscale.config import ModelConfig
from vitscale.config.model import Recompute, Size
from vitscale.model.attention import Attention
from vitscale.model.drop_path import Kept, select, select_sum, spread, weigh
from vitscale.model.dropout import Dropout, Noise, draw_noise, dropped
from vitscale.model.fp8 import Fp8Linear, fp8_mlp
from vitscale.model.fused import WIDEST_NORM, add_and_norm, gelu_after_bias
from vitscale.model.mlp import Mlp
from vitscale.model.network import Unit, count_hooks, is_plain, new_norm
from vitscale.rng import lent_key

T = TypeVar("T")

_DETERMINISTIC_LAYERS = nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.GELU, nn.Identity
_LEAST_SCALE = 1e-12  # It replaces a LayerScale of 0, which `_ScaleGradient` would divide by.


class LayerScale(nn.Module):
    """A learned scale for each channel. `_ScaleGradient` saves a block from keeping its input."""

    def __init__(self, width: int, value: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), value))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma


class Block(Unit):
    """Computes `x += ls1(attn(norm1(x)))` and then `x += ls2(mlp(norm2(x)))`.

    `recompute` says what the backward pass computes again, to save memory. "cheap" is the norms and
    the activation, "mlp" is norm1 and the whole MLP branch, and "full" is both branches.
    """

    fused = False  # Whether the backward pass uses the operators in fused.py.
    # Whether recomputation must restore torch's generator. A run works it out once, since its
    # layers are fixed. With None, each call looks at the layers.
    uses_torch_rng: bool | None = None

    def __init__(
        self, config: ModelConfig, recompute: Recompute, drop_path: float = 0.0, number: int = 0
    ) -> None:
        super().__init__()
        width, scale = config.width, config.layer_scale
        self.recompute = recompute
        self.drop_path = drop_path  # The model chooses the samples, for all its blocks at once.
        self.needs_grid = config.positions == "relative" or config.has_pattern
        self.norm1 = new_norm(config)
        self.attn = Attention(config, number)
        self.ls1 = LayerScale(width, scale) if scale else None
        self.norm2 = new_norm(config)
        self.mlp = Mlp(config)
        self.ls2 = LayerScale(width, scale) if scale else None
        self.drop = Dropout(config.dropout)
        # Dropout comes after attention, inside the MLP, and after it.
        self.dropped_widths = width, config.mlp_width, width

    def forward(
        self,
        x: Tensor,
        *,
        attn_kept: Kept | None = None,  # the samples that drop path keeps in each branch
        mlp_kept: Kept | None = None,
        queries: int | None = None,
        grid: Size | None = None,  # the patches' rows and columns, if they aren't the model's
        rope: Tensor | None = None,  # (tokens, head width), or one such for each sample
        attn_mask: Tensor | None = None,  # (batch, n, patches), as `Attention.attend` takes it
        token_noise: Tensor | None = None,  # dropout's draws, from `draw_noise`
        channel_noise: Tensor | None = None,
    ) -> Tensor:
        """Transform tokens (batch, tokens, width). With `queries`, return only the first ones."""
        if token_noise is None and self.drops:
            token_noise, (channel_noise,) = draw_noise(
                lent_key(len(x)), x, [sum(self.dropped_widths)]
            )
        kept = {"attn_kept": attn_kept, "mlp_kept": mlp_kept}
        noise = {"token_noise": token_noise, "channel_noise": channel_noise}
        attention = {"queries": queries, "grid": grid, "rope": rope, "attn_mask": attn_mask}
        return self.run(x, **kept, **attention, **noise)

    @property
    def drops(self) -> bool:
        """Return whether dropout is active."""
        return self.training and bool(getattr(self.drop, "p", 0))

    def has_foreign_layers(self) -> bool:
        """Return whether a user has added a layer that may draw from torch's generator."""
        kinds = {type(layer) for layer in self.modules()}.difference(_DETERMINISTIC_LAYERS)
        return any(kind.__module__.partition(".")[0] != "vitscale" for kind in kinds)

    def run(self, x: Tensor, **options: Any) -> Tensor:
        """Compute the block. CUDA graphs record this method, and then replace it."""
        return self.tuned(Block._run)(self, x, **options)

    # Each recomputed region ends in a Linear. Recomputation stops once that Linear's input is
    # back, so its multiplication is not repeated.

    def _run(
        self,
        x: Tensor,
        attn_kept: Kept | None,
        mlp_kept: Kept | None,
        queries: int | None,
        grid: Size | None,
        rope: Tensor | None,
        attn_mask: Tensor | None,
        token_noise: Tensor | None,
        channel_noise: Tensor | None,
    ) -> Tensor:
        noises: list[Noise | None] = [None] * 3
        if token_noise is not None and channel_noise is not None:
            pairs = zip((attn_kept, mlp_kept, mlp_kept), channel_noise.split(self.dropped_widths))  # noqa: B905
            noises = [
                Noise(token_noise[k.rows] if k else token_noise, channels) for k, channels in pairs
            ]
        after_attention, in_mlp, after_mlp = noises
        folded_ls1 = _foldable(self.ls1, self.attn, Attention, "proj")
        folded_ls2 = _foldable(self.ls2, self.mlp, Mlp, "fc2")
        if attn_kept is None and mlp_kept is None and queries is None and self._may_fuse_norms(x):
            return self._run_with_fused_norms(
                x, grid, rope, attn_mask, folded_ls1, folded_ls2, noises
            )

        # Each branch runs only on the samples that drop path keeps. `select` gathers their rows,
        # `weigh` rescales them, and `spread` scatters them back. Without drop path, all do nothing.
        def branches(x: Tensor) -> tuple[Tensor, Tensor]:
            kept_rope = rope if rope is None or rope.ndim == 2 else select(rope, attn_kept)
            kept_mask = None if attn_mask is None else select(attn_mask, attn_kept)
            attended = self._attention_branch(
                select(x, attn_kept), queries, grid, kept_rope, kept_mask, folded_ls1
            )
            attended = _scaled(dropped(self.drop, attended, after_attention), self.ls1, folded_ls1)
            attended = weigh(attended, attn_kept, x.dtype)
            # This is x + attention, for the rows that the MLP keeps.
            between = select_sum(x[:, :queries], attended, attn_kept, mlp_kept)
            update = self._recomputed_at(
                ("mlp",), lambda x: self._mlp_branch(x, folded_ls2, in_mlp), between
            )
            return attended, dropped(self.drop, update, after_mlp)

        attended, update = self._recomputed_at(("full",), branches, x)
        update = weigh(_scaled(update, self.ls2, folded_ls2), mlp_kept, x.dtype)
        # Compiled, this is the block's only pass over the whole residual stream.
        return x[:, :queries] + spread(attended, attn_kept) + spread(update, mlp_kept)

    def _run_with_fused_norms(
        self,
        x: Tensor,
        grid: Size | None,
        rope: Tensor | None,
        attn_mask: Tensor | None,
        folded_ls1: LayerScale | None,
        folded_ls2: LayerScale | None,
        noises: list[Noise | None],
    ) -> Tensor:
        """Compute what `_run` does, for a block that skips and recomputes nothing.

        `add_and_norm(x, update, norm, shift)` returns `x + update + shift` and `norm(x + update)`.
        `shift` is the output bias of the branch that follows. It joins the residual stream early,
        so that the norm's backward kernel gives its gradient too. That is possible only without
        LayerScale and dropout.
        """

        def movable_bias(last: nn.Linear, scale: LayerScale | None) -> Tensor | None:
            is_last = scale is None and not self.drop.p and is_plain(self.drop, Dropout)
            return last.bias if is_last and is_plain(last, nn.Linear) else None

        after_attention, in_mlp, after_mlp = noises
        shift = movable_bias(self.attn.proj, self.ls1)
        x, normed = add_and_norm(x, None, self.norm1, shift)
        attended = self.attn.attend(*self._project(normed, None, rope), grid, rope, attn_mask)
        attended = _linear_before(folded_ls1, self.attn.proj, attended, with_bias=shift is None)
        attended = _scaled(dropped(self.drop, attended, after_attention), self.ls1, folded_ls1)

        shift = movable_bias(self.mlp.fc2, self.ls2)
        x, normed = add_and_norm(x, attended, self.norm2, shift)
        if self._may_fuse_fp8_mlp():
            update = fp8_mlp(normed, self.mlp)
        else:
            hidden = self._activate(self._expand(normed), in_mlp)
            update = _linear_before(folded_ls2, self.mlp.fc2, hidden, with_bias=shift is None)
        return x + _scaled(dropped(self.drop, update, after_mlp), self.ls2, folded_ls2)

    def _attention_branch(
        self,
        x: Tensor,
        queries: int | None,
        grid: Size | None,
        rope: Tensor | None,
        attn_mask: Tensor | None,
        folded: LayerScale | None,
    ) -> Tensor:
        if not is_plain(self.attn, Attention):
            options: dict[str, Any] = {"grid": grid} if self.needs_grid else {}
            options |= {} if rope is None else {"rope": rope}
            options |= {} if attn_mask is None else {"attn_mask": attn_mask}
            return self.attn(self.norm1(x), **options)[:, :queries]

        def project(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            return self._project(self.norm1(x), queries, rope)

        q, k, v = self._recomputed_at(("cheap", "mlp"), project, x, save_matmuls=True)
        attended = self.attn.attend(q, k, v, grid, rope, attn_mask)
        return _linear_before(folded, self.attn.proj, attended)

    def _mlp_branch(self, x: Tensor, folded: LayerScale | None, noise: Noise | None) -> Tensor:
        if not is_plain(self.mlp, Mlp):
            takes_noise = noise is not None and type(self.mlp).forward is Mlp.forward
            return self.mlp(self.norm2(x), **{"noise": noise} if takes_noise else {})

        if self._may_fuse_fp8_mlp():  # This keeps no more in memory than `cheap` would.
            return fp8_mlp(self.norm2(x), self.mlp)

        def expand(x: Tensor) -> Tensor:
            return self._expand(self.norm2(x))

        def contract(hidden: Tensor) -> Tensor:
            return _linear_before(folded, self.mlp.fc2, self._activate(hidden, noise))

        hidden = self._recomputed_at(("cheap",), expand, x, save_matmuls=True)
        return self._recomputed_at(("cheap",), contract, hidden)

    def _project(
        self, normed: Tensor, queries: int | None, rope: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.attn.project(normed, queries, self._fuses(), rotates=rope is not None)

    def _expand(self, normed: Tensor) -> Tensor:
        fc1 = self.mlp.fc1
        if self._fused_gelu():  # The fused GELU's backward pass gives the bias's gradient.
            return F.linear(normed, fc1.weight, fc1.bias.detach())
        return fc1(normed)

    def _activate(self, hidden: Tensor, noise: Noise | None) -> Tensor:
        mlp, gelu = self.mlp, self._fused_gelu()
        hidden = gelu_after_bias(hidden, mlp.fc1.bias, gelu) if gelu else mlp.act(hidden)
        return dropped(mlp.drop, hidden, noise)

    # A shortcut is taken only if nobody has hooked or replaced the layers that it bypasses.

    def _fuses(self) -> bool:
        return self.fused and torch.is_grad_enabled()

    def _may_fuse_norms(self, x: Tensor) -> bool:
        kinds = (self.attn, Attention), (self.mlp, Mlp)
        kinds_of_norms = (self.norm1, nn.LayerNorm), (self.norm2, nn.LayerNorm)
        is_plain_block = all(is_plain(*pair) for pair in (*kinds, *kinds_of_norms))
        fits = self.recompute == "none" and x.shape[2] <= WIDEST_NORM
        return self._fuses() and is_plain_block and fits

    def _fused_gelu(self) -> str | None:
        has_bias = is_plain(self.mlp.fc1, nn.Linear) and self.mlp.fc1.bias is not None
        return self.mlp.gelu if self._fuses() and has_bias else None

    def _may_fuse_fp8_mlp(self) -> bool:
        mlp = self.mlp
        is_fp8 = self.training and is_plain(mlp.fc1, Fp8Linear) and is_plain(mlp.fc2, Fp8Linear)
        return is_fp8 and bool(mlp.gelu) and is_plain(mlp.drop, Dropout) and not mlp.drop.p

    def _recomputed_at(
        self,
        levels: tuple[str, ...],
        region: Callable[..., T],
        x: Tensor,
        save_matmuls: bool = False,
    ) -> T:
        """Return `region(x)`, recomputed in the backward pass if the level is among `levels`."""
        if self.recompute not in levels or not torch.is_grad_enabled():
            return region(x)
        # The compiler would recompute a region's output too, unless it is told to keep matmuls.
        needs_policy = save_matmuls and torch.compiler.is_compiling()
        policy: Any = {"context_fn": matmuls_saved} if needs_policy else {}
        # The generator's state is saved only for a user's layer, such as LoRA's dropout.
        uses_torch_rng = False if torch.compiler.is_compiling() else self.uses_torch_rng
        if uses_torch_rng is None:
            uses_torch_rng = self.has_foreign_layers()
        return checkpoint(
            region, x, use_reentrant=False, preserve_rng_state=uses_torch_rng, **policy
        )


def may_skip_tokens(last: nn.Module, norm: nn.Module) -> bool:
    """Return False if a user's hook or replaced last block would see that tokens are missing."""
    is_hooked = any(count_hooks(m) > getattr(m, "engine_hooks", 0) for m in (*last.modules(), norm))
    return is_plain(last, Block) and not is_hooked


def matmuls_saved() -> tuple[Any, Any]:
    """Return the policy under which a compiled region recomputes everything but its matmuls."""
    aten = torch.ops.aten
    return create_selective_checkpoint_contexts(
        [aten.addmm.default, aten.mm.default, aten.bmm.default, aten._scaled_mm.default]
    )


def _foldable(
    scale: LayerScale | None, branch: nn.Module, kind: type[nn.Module], last: str
) -> LayerScale | None:
    """Return `scale` if its gradient can be derived from that of the branch's last Linear.

    Such a LayerScale is called *folded*. With None, autograd computes the gradient as usual.
    """
    if scale is None or not (is_plain(scale, LayerScale) and is_plain(branch, kind)):
        return None
    return scale if is_plain(getattr(branch, last), nn.Linear) else None


def _linear_before(
    folded: LayerScale | None, linear: nn.Linear, x: Tensor, with_bias: bool = True
) -> Tensor:
    """Apply a branch's last Linear, and have it give the `folded` LayerScale's gradient."""
    if not with_bias:
        return F.linear(x, linear.weight)
    if folded is None or not (torch.is_grad_enabled() and folded.gamma.requires_grad):
        return linear(x)
    parameters = [parameter for parameter in (linear.weight, linear.bias) if parameter is not None]
    return F.linear(x, *_ScaleGradient.apply(folded.gamma, *parameters))


def _scaled(output: Tensor, scale: LayerScale | None, folded: LayerScale | None) -> Tensor:
    """Apply LayerScale to the output of `_linear_before`."""
    if folded is not None:
        return output * _nonzero(folded.gamma.detach())
    return output if scale is None else scale(output)


def _nonzero(gamma: Tensor) -> Tensor:
    return torch.where(gamma.abs() < _LEAST_SCALE, _LEAST_SCALE, gamma)


class _ScaleGradient(torch.autograd.Function):
    """Pass a Linear's parameters through, and derive LayerScale's gradient from theirs.

    Scaling an output channel is the same as scaling its row of weights and its bias. So the
    gradient needs neither the output kept, nor a scaled copy of the weights in each micro-batch.
    """

    @staticmethod
    def forward(ctx: Any, gamma: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(gamma, *parameters)
        return tuple(parameter.view_as(parameter) for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, grad_weight: Tensor, *grad_bias: Tensor) -> tuple[Tensor, ...]:
        gamma, weight, *bias = ctx.saved_tensors
        rows = (grad_weight.float() * weight).sum(dim=1)
        if bias:
            rows = rows + grad_bias[0].float() * bias[0]
        return (rows / _nonzero(gamma)).to(gamma.dtype), grad_weight, *grad_bias
