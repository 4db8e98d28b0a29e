"""The Vision Transformer (Dosovitskiy et al., arXiv 2010.11929), under timm's parameter names."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.config.model import Size
from vitscale.errors import UserError
from vitscale.model.block import Block
from vitscale.model.draws import DropKey, fresh_key, upload
from vitscale.model.drop_path import Kept, choose_kept
from vitscale.model.patches import PatchEmbedding, choose_visible
from vitscale.model.positions import resize_positions, sincos_positions


class VisionTransformer(nn.Module):
    pos_embed: Tensor  # (1, patches, width), after the class token's row if that has one
    card: Any = None  # a loaded model's, with its preprocessing and class names

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.compiled = False
        width = config.width
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width)) if config.has_class_token else None
        self._add_positions()
        self.patch_embed = PatchEmbedding(config)
        self.pos_drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            Block(config, config.recompute_level(i)) for i in range(config.depth)
        )
        final_norm = nn.LayerNorm(width, eps=config.norm_eps)
        self.norm = nn.Identity() if config.fc_norm else final_norm
        self.fc_norm = final_norm if config.fc_norm else nn.Identity()
        self.pre_logits: nn.Module = nn.Identity()
        if config.pre_logits:
            self.pre_logits = nn.Sequential(OrderedDict(fc=nn.Linear(width, width), act=nn.Tanh()))
        self.head: Any = nn.Linear(width, config.classes) if config.classes else nn.Identity()
        self._initialise()
        for name, parameter in self.named_parameters():
            parameter.requires_grad = not config.is_frozen(name)

    def forward(self, images: Tensor, drop_key: DropKey | None = None) -> Tensor:
        """Normalised images (batch, 3, height, width) -> logits (batch, classes)"""
        if self.config.pool == "token":
            pooled = self.forward_features(images, drop_key, class_token_only=True)[:, 0]
        else:
            pooled = self._patch_tokens(self.forward_features(images, drop_key)).mean(dim=1)
        return self.head(self.pre_logits(self.fc_norm(pooled)))

    def forward_features(
        self, images: Tensor, drop_key: DropKey | None = None, class_token_only: bool = False
    ) -> Tensor:
        """Normalised images -> tokens after the final norm (batch, tokens or 1, width)"""
        if images.shape[1:] != (expected := (3, *self.config.input_size)):
            raise UserError(f"Expected (batch, {str(expected)[1:]}, got {tuple(images.shape)}.")
        x = self._embed(
            images,
            self.pos_embed[0, -self.config.patches :],
            self._choose_visible(images, drop_key),
        )
        kept = self._choose_kept(x, drop_key)
        for i, block in enumerate(self.blocks):
            x = block(
                x,
                attn_kept=kept[2 * i],
                mlp_kept=kept[2 * i + 1],
                class_token_only=class_token_only and i == len(self.blocks) - 1,
            )
        return self.norm(x)

    def feature_maps(
        self, images: Tensor, blocks: Sequence[int] = (-1,), norm: bool = False
    ) -> list[Tensor]:
        """Normalised images of any size -> each block's patches (batch, width, rows, columns)"""
        depth, patch = self.config.depth, self.config.patch_size
        if not blocks or not all(-depth <= block < depth for block in blocks):
            raise UserError(f"blocks must be some of 0 to {depth - 1}, not {list(blocks)}.")
        if (
            images.ndim != 4
            or images.shape[1] != 3
            or any(side % patch for side in images.shape[2:])
        ):
            raise UserError(f"Expected (batch, 3, {patch}m, {patch}n), got {tuple(images.shape)}.")
        grid, wanted = (
            (images.shape[2] // patch, images.shape[3] // patch),
            [b % depth for b in blocks],
        )
        x = self._embed(images, self._positions_on(grid), visible=None)
        kept, maps = self._choose_kept(x, None), {}
        for i in range(max(wanted) + 1):
            x = self.blocks[i](x, attn_kept=kept[2 * i], mlp_kept=kept[2 * i + 1])
            if i in wanted:
                tokens = self._patch_tokens(self.fc_norm(self.norm(x)) if norm else x)
                maps[i] = tokens.transpose(1, 2).unflatten(2, grid)
        return [maps[block] for block in wanted]

    def compile_blocks(self) -> None:
        """Train through torch.compile, block by block. Equal blocks share one graph."""
        for module in self.modules():
            if isinstance(module, VisionTransformer | Block):
                module.compiled = True

    def _embed(self, images: Tensor, positions: Tensor, visible: Tensor | None) -> Tensor:
        if visible is not None:
            positions = F.embedding(visible, positions)
        x = self.patch_embed(images, visible) + positions
        if self.cls_token is not None:
            class_token: Tensor = self.cls_token
            if self.config.has_class_position:
                class_token = class_token + self.pos_embed[:, :1]
            x = torch.cat([class_token.expand(len(x), -1, -1), x], dim=1)
        return self.pos_drop(x)

    def _patch_tokens(self, x: Tensor) -> Tensor:
        return x if self.cls_token is None else x[:, 1:]

    def _positions_on(self, grid: Size) -> Tensor:
        config = self.config
        if config.positions == "sincos":
            return sincos_positions(grid, config.width).to(self.pos_embed)
        return resize_positions(self.pos_embed[:, -config.patches :], config.grid, grid)

    def _choose_visible(self, images: Tensor, key: DropKey | None) -> Tensor | None:
        config = self.config
        if not (self.training and config.patch_dropout):
            return None
        sizes = len(images), config.patches, config.visible_patches
        return upload(choose_visible(key or fresh_key(), *sizes), images.device)

    def _choose_kept(self, x: Tensor, key: DropKey | None) -> list[Kept | None]:
        """One entry for each residual branch."""
        rates = [self.config.drop_path_rate(i // 2) for i in range(2 * len(self.blocks))]
        if not (self.training and any(rates)):
            return [None] * len(rates)
        return choose_kept(rates, len(x), key or fresh_key(), x.device, self.compiled)

    def _add_positions(self) -> None:
        config = self.config
        table = torch.zeros(1, config.patches + config.has_class_position, config.width)
        if config.positions == "learned":
            self.pos_embed = nn.Parameter(table)
        else:  # in no state dict, so it must be real even while the model is built without storage
            fixed = sincos_positions(config.grid, config.width)
            self.register_buffer("pos_embed", fixed if table.is_meta else fixed.to(table), False)

    @torch.no_grad()
    def _initialise(self) -> None:
        is_xavier = self.config.initialisation == "xavier"
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Conv2d) and is_xavier:
                for kernel in module.weight.flatten(1).chunk(3 if name.endswith("qkv") else 1):
                    nn.init.xavier_uniform_(kernel)
            elif isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
            else:
                continue
            nn.init.zeros_(module.get_parameter("bias"))
        if self.config.positions == "learned":
            nn.init.normal_(self.pos_embed, std=0.02)
        if is_xavier and self.config.classes:
            nn.init.zeros_(self.head.weight)
        if not is_xavier and self.cls_token is not None:
            nn.init.normal_(self.cls_token, std=0.02)
