"""Attention pooling (Zhai et al., arXiv 2106.04560), as in SigLIP and under timm's names."""

import torch
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.model.mlp import Mlp
from vitscale.model.sdpa import fused_attention, split_heads


class AttentionPool(nn.Module):
    """One learned query attends to all patches. Its MLP is never gated."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, self.heads, self.kernel = config.width, config.heads, config.attention
        self.latent = nn.Parameter(torch.randn(1, 1, width) * width**-0.5)
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width, eps=config.norm_eps)
        plain = {"mlp": "gelu", "mlp_size": config.mlp_width, "proj_bias": True, "dropout": 0.0}
        self.mlp = Mlp(config.model_copy(update=plain))

    def forward(self, x: Tensor) -> Tensor:
        """Pool (batch, patches, width) into (batch, width)."""
        attended = fused_attention(*self._project(x), None, self.kernel)
        pooled = self.proj(attended[:, 0]).to(x.dtype)
        return pooled + self.mlp(self.norm(pooled))

    def weights(self, x: Tensor) -> Tensor:
        """Return the attention that `forward` gives each patch (batch, heads, patches)."""
        q, k, _ = self._project(x)
        return (q @ k.mT * q.shape[-1] ** -0.5).softmax(dim=-1)[:, :, 0]

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        parts = self.q(self.latent).repeat(x.shape[0], 1, 1), *self.kv(x).chunk(2, dim=-1)
        q, k, v = (split_heads(part, self.heads) for part in parts)
        return q, k, v
