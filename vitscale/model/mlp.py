"""The MLP of a block, with a GELU or gated."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.model.dropout import Dropout, Noise, dropped
from vitscale.model.network import is_plain


class QuickGELU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(1.702 * x)


class SwiGLU(nn.Module):
    """The gated activation. One matmul gives both halves, the gate first, as in DINOv2."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, dim=-1)
        return F.silu(gate) * value


class Mlp(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        is_gated, hidden = config.mlp == "swiglu", config.mlp_width
        outputs = 2 * hidden if is_gated else hidden
        self.fc1 = nn.Linear(config.width, outputs, bias=config.proj_bias)
        self.act = SwiGLU() if is_gated else _gelu(config.gelu)
        self.drop = Dropout(config.dropout)
        self.fc2 = nn.Linear(hidden, config.width, bias=config.proj_bias)

    def forward(self, x: Tensor, noise: Noise | None = None) -> Tensor:
        return self.fc2(dropped(self.drop, self.act(self.fc1(x)), noise))

    @property
    def gelu(self) -> str | None:
        """Return the kind of GELU, or None if no fused kernel may replace the activation."""
        if is_plain(self.act, nn.GELU):
            return "tanh" if self.act.approximate == "tanh" else "exact"
        return "quick" if is_plain(self.act, QuickGELU) else None


def _gelu(kind: str) -> nn.Module:
    return QuickGELU() if kind == "quick" else nn.GELU("tanh" if kind == "tanh" else "none")
