"""The Vision Transformer (Dosovitskiy et al., arXiv 2010.11929), under timm's parameter names."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.config.model import Size
from vitscale.data.draws import RandomKey, fresh_key, upload
from vitscale.model.block import Block
from vitscale.model.drop_path import Kept, choose_kept
from vitscale.model.network import Network, Output, count_hooks, initialise_layers, is_plain
from vitscale.model.patches import PatchEmbedding, choose_visible, take_patches
from vitscale.model.positions import (
    join_axes,
    resize_axis,
    resize_positions,
    sincos_on,
    sincos_positions,
)


class VisionTransformer(Network):
    blocks: Any
    pos_embed: Tensor  # (1, patches, width), after the class token's row if that has one
    blocks_name, after_blocks = "blocks", ("norm", "fc_norm", "pre_logits", "head")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.width
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width)) if config.has_class_token else None
        self._add_positions()
        self.patch_embed = PatchEmbedding(config)
        self.pos_drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            Block(config, config.recompute_level(i), config.drop_path_rate(i))
            for i in range(config.depth)
        )
        final_norm = nn.LayerNorm(width, eps=config.norm_eps)
        self.norm = nn.Identity() if config.fc_norm else final_norm
        self.fc_norm = final_norm if config.fc_norm else nn.Identity()
        self.pre_logits: nn.Module = nn.Identity()
        if config.pre_logits:
            self.pre_logits = nn.Sequential(OrderedDict(fc=nn.Linear(width, width), act=nn.Tanh()))
        self.head = self._new_head()
        self._initialise()
        self._freeze()

    def forward(
        self,
        images: Tensor,
        key: RandomKey | None = None,
        *,
        output: Output = "logits",
        visible: Tensor | None = None,  # (batch, n): the only patches to encode
        corrupt: Callable[[Tensor], Tensor] | None = None,  # alters the patches' embeddings
    ) -> Tensor:
        """Normalised images (batch, 3, height, width) -> logits (batch, classes)"""
        config = self.config_for(images)
        if visible is None and self.training and config.patch_dropout:
            sizes = len(images), config.patches, config.visible_patches
            visible = upload(choose_visible(key or fresh_key(), *sizes), images.device)
        x = self._embed(images, grid := config.grid, visible, corrupt)

        class_token_only = output != "tokens" and self._may_skip_patches()
        kept, last = self._choose_kept(x, key), len(self.blocks) - 1
        for i, block in enumerate(self.blocks):
            queries = 1 if class_token_only and i == last else None
            x = block(
                x, attn_kept=kept[2 * i], mlp_kept=kept[2 * i + 1], queries=queries, grid=grid
            )
        x = self.norm(x)
        return x if output == "tokens" else self.forward_head(x, pre_logits=output == "features")

    def forward_features(self, images: Tensor, key: RandomKey | None = None) -> Tensor:
        """Normalised images -> tokens after the final norm (batch, tokens, width)"""
        return self(images, key, output="tokens")

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Those tokens -> logits, or with `pre_logits` the head's input (batch, width)"""
        pooled = x[:, 0] if self.config.pool == "token" else self.patch_tokens(x).mean(dim=1)
        features = self.pre_logits(self.fc_norm(pooled))
        return features if pre_logits else self.head(features)

    @property
    def num_prefix_tokens(self) -> int:
        return int(self.config.has_class_token)

    def feature_maps(
        self, images: Tensor, blocks: Sequence[int] = (-1,), norm: bool = False
    ) -> list[Tensor]:
        """Normalised images of any size -> each block's patches (batch, width, rows, columns)"""
        wanted, grid, maps = self._layers_among(blocks), self.config_for(images).grid, {}
        x = self._embed(images, grid)
        kept = self._choose_kept(x, None)
        for i in range(max(wanted) + 1):
            x = self.blocks[i](x, attn_kept=kept[2 * i], mlp_kept=kept[2 * i + 1], grid=grid)
            if i in wanted:
                tokens = self.patch_tokens(self.fc_norm(self.norm(x)) if norm else x)
                maps[i] = tokens.transpose(1, 2).unflatten(2, grid)
        return [maps[block] for block in wanted]

    def attention_maps(self, images: Tensor) -> Iterator[Tensor]:
        """Each block's weights (batch, heads, queries, keys), which training never forms."""
        grid = self.config_for(images).grid
        x = self._embed(images, grid)
        for block in self.blocks:
            yield block.attn.weights(block.norm1(x), grid)
            x = block(x, grid=grid)

    def patch_tokens(self, x: Tensor) -> Tensor:
        return x[:, 1:] if self.config.has_class_token else x

    def positions_on(self, grid: Size) -> Tensor | None:
        """What is added to the patches (1, patches, width), if anything."""
        config = self.config
        if config.positions == "learned":
            return resize_positions(self.pos_embed[:, -config.patches :], config.grid, grid)
        if config.positions == "2d":
            return join_axes(resize_axis(self.pos_y, grid[0]), resize_axis(self.pos_x, grid[1]))
        if config.positions == "sincos" and grid != config.grid:
            return sincos_on(grid, config.width, self.pos_embed.device)
        return self.pos_embed if config.positions == "sincos" else None

    def _embed(
        self,
        images: Tensor,
        grid: Size,
        visible: Tensor | None = None,
        corrupt: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        if is_plain(self.patch_embed, PatchEmbedding):
            x = self.patch_embed(images, visible)
        else:
            x = take_patches(self.patch_embed(images), visible)
        # Under autocast the matmuls are in bf16, but the stream stays as precise as the weights.
        norm = self.fc_norm if self.config.fc_norm else self.norm
        x = (corrupt(x) if corrupt else x).to(getattr(norm, "weight", images).dtype)
        if (positions := self.positions_on(grid)) is not None:
            positions = positions.to(x.dtype)  # DeepSpeed's bf16 section casts no buffer
            x = x + (positions if visible is None else F.embedding(visible, positions[0]))
        if self.cls_token is not None:
            class_token: Tensor = self.cls_token
            if self.config.has_class_position:
                class_token = class_token + self.pos_embed[:, :1]
            x = torch.cat([class_token.expand(len(x), -1, -1), x], dim=1)
        return self.pos_drop(x)

    def _may_skip_patches(self) -> bool:
        """In the last block, unless someone else would see that only the class token is left."""
        if self.config.pool != "token" or not is_plain(self.blocks[-1], Block):
            return False
        after = *self.blocks[-1].modules(), self.norm
        return all(count_hooks(m) <= getattr(m, "engine_hooks", 0) for m in after)

    def _new_head(self) -> nn.Module:
        config = self.config
        return nn.Linear(config.width, config.classes) if config.classes else nn.Identity()

    def _choose_kept(self, x: Tensor, key: RandomKey | None) -> list[Kept | None]:
        """One entry for each residual branch."""
        rates = [self.config.drop_path_rate(i // 2) for i in range(2 * len(self.blocks))]
        if not (self.training and any(rates)):
            return [None] * len(rates)
        compiled, static = bool(self.blocks[0].compiled), bool(self.blocks[0].static_shapes)
        return choose_kept(rates, len(x), key or fresh_key(), x.device, compiled, static)

    def _add_positions(self) -> None:
        """Relative ones are in each block."""
        config = self.config
        table = torch.zeros(1, config.patches + config.has_class_position, config.width)
        if config.positions == "learned":
            self.pos_embed = nn.Parameter(table)
        elif config.positions == "2d":
            self.pos_y = nn.Parameter(torch.zeros(1, config.grid[0], config.width // 2))
            self.pos_x = nn.Parameter(torch.zeros(1, config.grid[1], config.width // 2))
        elif config.positions == "sincos":
            # In no state dict, so it must be real even while the model is built without storage.
            fixed = sincos_positions(config.grid, config.width)
            self.register_buffer("pos_embed", fixed if table.is_meta else fixed.to(table), False)

    def _initialise(self) -> None:
        is_xavier = self.config.initialisation == "xavier"
        initialise_layers(self, is_xavier)
        for name, parameter in self.named_parameters():
            if "pos" in name or (name == "cls_token" and not is_xavier):
                nn.init.normal_(parameter, std=0.02)
        if is_xavier and self.config.classes:
            nn.init.zeros_(self.classifier.weight)
