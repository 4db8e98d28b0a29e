"""The Vision Transformer (Dosovitskiy et al., arXiv 2010.11929), under timm's parameter names."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.model.attention import NORM_EPS
from vitscale.model.block import Block
from vitscale.model.draws import DropKey, fresh_key, upload
from vitscale.model.drop_path import Kept, choose_kept
from vitscale.model.patches import PatchEmbedding, choose_visible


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
        x = self._embed(images, drop_key)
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

    def _embed(self, images: Tensor, key: DropKey | None) -> Tensor:
        config, size = self.config, self.config.image_size
        if images.shape[1:] != (3, size, size):
            raise ValueError(f"Expected (batch, 3, {size}, {size}), got {tuple(images.shape)}.")
        positions, visible = self.pos_embed[0, -config.patches :], None
        if self.training and config.patch_dropout:
            sizes = len(images), config.patches, config.visible_patches
            visible = upload(choose_visible(key or fresh_key(), *sizes), images.device)
            positions = F.embedding(visible, positions)
        x = self.patch_embed(images, visible) + positions
        if self.cls_token is not None:
            class_token = self.cls_token + self.pos_embed[:, :1]
            x = torch.cat([class_token.expand(len(x), -1, -1), x], dim=1)
        return self.pos_drop(x)

    def _choose_kept(self, x: Tensor, key: DropKey | None) -> list[Kept | None]:
        """One entry for each residual branch."""
        rates = [self.config.drop_path_rate(i // 2) for i in range(2 * len(self.blocks))]
        if not (self.training and any(rates)):
            return [None] * len(rates)
        return choose_kept(rates, len(x), key or fresh_key(), x.device, self.compiled)

    @torch.no_grad()
    def _initialise(self) -> None:
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d):
                for kernel in module.weight.flatten(1).chunk(3 if name.endswith("qkv") else 1):
                    nn.init.xavier_uniform_(kernel)
                nn.init.zeros_(module.get_parameter("bias"))
        nn.init.normal_(self.pos_embed, std=0.02)
        nn.init.zeros_(self.head.weight)
