"""The Vision Transformer (Dosovitskiy et al., arXiv 2010.11929), under timm's parameter names."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.model.attention import NORM_EPS
from vitscale.model.block import Block
from vitscale.model.drop_path import DropKey, Kept, choose_kept


class PatchEmbedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.proj = nn.Conv2d(3, config.width, config.patch_size, stride=config.patch_size)

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 3, height, width) -> (batch, patches, width)"""
        return self.proj(images).flatten(2).transpose(1, 2).contiguous()


class VisionTransformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.compiled = False
        width = config.width
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width)) if config.pool == "token" else None
        self.pos_embed = nn.Parameter(torch.zeros(1, config.tokens, width))
        self.patch_embed = PatchEmbedding(config)
        self.pos_drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            Block(config, config.recompute_level(i)) for i in range(config.depth)
        )
        self.norm = nn.LayerNorm(width, eps=NORM_EPS)
        self.pre_logits: nn.Module = nn.Identity()
        if config.pre_logits:
            self.pre_logits = nn.Sequential(OrderedDict(fc=nn.Linear(width, width), act=nn.Tanh()))
        self.head = nn.Linear(width, config.classes)
        self._initialise()

    def forward(self, images: Tensor, drop_key: DropKey | None = None) -> Tensor:
        """Normalised images (batch, 3, size, size) -> logits (batch, classes)"""
        if self.cls_token is None:
            pooled = self.forward_features(images, drop_key).mean(dim=1)
        else:
            pooled = self.forward_features(images, drop_key, class_token_only=True)[:, 0]
        return self.head(self.pre_logits(pooled))

    def forward_features(
        self, images: Tensor, drop_key: DropKey | None = None, class_token_only: bool = False
    ) -> Tensor:
        """Normalised images -> tokens after the final norm (batch, tokens or 1, width)"""
        x = self._embed(images)
        kept = self._choose_kept(x, drop_key)
        for i, block in enumerate(self.blocks):
            x = block(
                x,
                attn_kept=kept[2 * i],
                mlp_kept=kept[2 * i + 1],
                class_token_only=class_token_only and i == len(self.blocks) - 1,
            )
        return self.norm(x)

    def compile_blocks(self) -> None:
        """Train through torch.compile, block by block. Equal blocks share one graph."""
        for module in self.modules():
            if isinstance(module, VisionTransformer | Block):
                module.compiled = True

    def _embed(self, images: Tensor) -> Tensor:
        size = self.config.image_size
        if images.shape[1:] != (3, size, size):
            raise ValueError(f"Expected (batch, 3, {size}, {size}), got {tuple(images.shape)}.")
        x = self.patch_embed(images)
        if self.cls_token is not None:
            x = torch.cat([self.cls_token.expand(len(x), -1, -1), x], dim=1)
        return self.pos_drop(x + self.pos_embed)

    def _choose_kept(self, x: Tensor, key: DropKey | None) -> list[Kept | None]:
        """One entry for each residual branch."""
        branches = range(2 * len(self.blocks))
        rates = [self.config.drop_path_rate(i // 2) if self.training else 0.0 for i in branches]
        # A branch that keeps nothing still runs, since under ZeRO every rank must produce every
        # gradient. The compiler would build another graph for a single row.
        return choose_kept(rates, len(x), key, x.device, at_least=2 if self.compiled else 1)

    @torch.no_grad()
    def _initialise(self) -> None:
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                for kernel in module.weight.flatten(1).chunk(3 if name.endswith("qkv") else 1):
                    nn.init.xavier_uniform_(kernel)
                nn.init.zeros_(module.get_parameter("bias"))
        nn.init.normal_(self.pos_embed, std=0.02)
        nn.init.zeros_(self.head.weight)
