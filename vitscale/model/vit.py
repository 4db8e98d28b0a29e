"""The Vision Transformer (Dosovitskiy et al., arXiv 2010.11929), under timm's parameter names."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.config.model import Size
from vitscale.model.block import Block
from vitscale.model.drop_path import Kept, choose_kept
from vitscale.model.dropout import Dropout, Noise, draw_noise, dropped
from vitscale.model.network import Network, Output, count_hooks, initialise_layers, is_plain
from vitscale.model.patches import PatchEmbedding, choose_visible, take_patches
from vitscale.model.pooling import AttentionPool
from vitscale.model.positions import (
    join_axes,
    resize_axis,
    resize_positions,
    rope_table,
    sincos_on,
    sincos_positions,
)
from vitscale.rng import RandomKey, fresh_key, lent_key, upload


class VisionTransformer(Network):
    blocks: Any
    pos_embed: Tensor  # (1, patches, width), after the class token's row if that has one
    blocks_name, after_blocks = "blocks", ("norm", "attn_pool", "fc_norm", "pre_logits", "head")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.width
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width)) if config.has_class_token else None
        self.reg_token = None
        if config.registers:
            self.reg_token = nn.Parameter(torch.zeros(1, config.registers, width))
        self._add_positions()
        self.patch_embed = PatchEmbedding(config)
        self.pos_drop = Dropout(config.dropout)
        self.norm_pre = self._norm_if(config.pre_norm)
        self.blocks = nn.ModuleList(
            Block(config, config.recompute_level(i), config.drop_path_rate(i))
            for i in range(config.depth)
        )
        self.norm = self._norm_if(config.final_norm and not config.fc_norm)
        self.attn_pool = AttentionPool(config) if config.pool == "attention" else None
        self.fc_norm = self._norm_if(config.fc_norm)
        self.pre_logits: nn.Module = nn.Identity()
        if config.pre_logits:
            fc = nn.Linear(config.features, config.features)
            self.pre_logits = nn.Sequential(OrderedDict(fc=fc, act=nn.Tanh()))
        self.head = self._new_head()
        self._initialise()
        self._freeze()
        self.projection = None
        if config.projection:  # It is frozen, since only output="embedding" goes through it.
            self.projection = nn.Linear(config.features, config.projection, bias=False)
            self.projection.requires_grad_(False)

    def forward(
        self,
        images: Tensor,
        key: RandomKey | None = None,
        output: Output = "logits",
        visible: Tensor | None = None,  # (batch, n): the only patches to encode
        corrupt: Callable[[Tensor], Tensor] | None = None,  # alters the patches' embeddings
    ) -> Tensor:
        """Normalised images (batch, 3, height, width) -> logits (batch, classes)"""
        config, key = self.config_for(images), self._key_for(images, key)
        if visible is None and self.training and config.patch_dropout:
            sizes = len(images), config.patches, config.visible_patches
            visible = upload(choose_visible(key or fresh_key(), *sizes), images.device)
        x, noises = self._enter(self._embed(images, config.grid, visible, corrupt), key)
        shared = self._block_options(config, x.device, key, visible)

        class_token_only = output != "tokens" and self._may_skip_patches()
        kept, last = self._choose_kept(x, key), len(self.blocks) - 1
        for i, block in enumerate(self.blocks):
            own = {"attn_kept": kept[2 * i], "mlp_kept": kept[2 * i + 1], **noises[i]}
            x = block(x, queries=1 if class_token_only and i == last else None, **own, **shared)
        x = self.norm(x)
        if output == "tokens":
            return x
        x = self.forward_head(x, pre_logits=output != "logits")
        return self.projection(x) if output == "embedding" and self.projection else x

    def forward_features(self, images: Tensor, key: RandomKey | None = None) -> Tensor:
        """Normalised images -> tokens after the final norm (batch, tokens, width)"""
        return self(images, key, output="tokens")

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Those tokens -> logits, or with `pre_logits` the head's input (batch, width)"""
        features = self.pre_logits(self.fc_norm(self._pool(x)))
        return features if pre_logits else self.head(features)

    @property
    def num_prefix_tokens(self) -> int:
        return self.config.prefix_tokens

    def feature_maps(
        self,
        images: Tensor,
        blocks: Sequence[int] = (-1,),
        norm: bool = False,
        key: RandomKey | None = None,
    ) -> list[Tensor]:
        """Normalised images of any size -> each block's patches (batch, width, rows, columns)"""
        wanted, config, maps = self._layers_among(blocks), self.config_for(images), {}
        key = self._key_for(images, key)
        x, noises = self._enter(self._embed(images, config.grid), key)
        kept, shared = self._choose_kept(x, key), self._block_options(config, x.device, key)
        for i in range(max(wanted) + 1):
            own = {"attn_kept": kept[2 * i], "mlp_kept": kept[2 * i + 1], **noises[i]}
            x = self.blocks[i](x, **own, **shared)
            if i in wanted:
                tokens = self.patch_tokens(self.fc_norm(self.norm(x)) if norm else x)
                maps[i] = tokens.transpose(1, 2).unflatten(2, config.grid)
        return [maps[block] for block in wanted]

    def attention_maps(self, images: Tensor) -> Iterator[Tensor]:
        """Each block's weights (batch, heads, queries, keys), which training never forms."""
        config, key = self.config_for(images), self._key_for(images, None)
        x, noises = self._enter(self._embed(images, config.grid), key)
        shared = self._block_options(config, x.device, key)
        for block, noise in zip(self.blocks, noises, strict=True):
            yield block.attn.weights(block.norm1(x), **shared)
            x = block(x, **shared, **noise)

    def patch_tokens(self, x: Tensor) -> Tensor:
        return x[:, self.num_prefix_tokens :] if self.num_prefix_tokens else x

    def positions_on(self, grid: Size) -> Tensor | None:
        """What is added to the patches (1, patches, width), if anything."""
        config = self.config
        if config.positions == "learned":
            table = self.pos_embed[:, -config.patches :]
            return resize_positions(table, config.grid, grid, config.antialias_positions)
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
        class_token: Tensor | None = self.cls_token
        if class_token is not None and self.config.has_class_position:
            class_token = class_token + self.pos_embed[:, :1]
        if prefix := [each for each in (class_token, self.reg_token) if each is not None]:
            x = torch.cat([*(each.expand(x.shape[0], -1, -1) for each in prefix), x], dim=1)
        return x

    def _key_for(self, images: Tensor, key: RandomKey | None) -> RandomKey | None:
        """In a run, a call that draws but was given no key borrows the micro-batch's."""
        config = self.config
        draws = config.dropout or config.drop_path or self.patch_dropout or config.rope_rescale > 1
        return key or (lent_key(len(images)) if self.training and draws else None)

    def _enter(self, x: Tensor, key: RandomKey | None) -> tuple[Tensor, list[dict[str, Tensor]]]:
        """Return the first block's input, and each block's draws for dropout."""
        if not (self.training and self.config.dropout):
            return self.norm_pre(self.pos_drop(x)), [{}] * len(self.blocks)
        width = self.config.width
        sizes = [width, *[2 * width + self.config.mlp_width] * len(self.blocks)]
        of_tokens, (first, *others) = draw_noise(key, x, sizes)
        x = self.norm_pre(dropped(self.pos_drop, x, Noise(of_tokens, first)))
        return x, [{"token_noise": of_tokens, "channel_noise": each} for each in others]

    def _block_options(
        self,
        config: ModelConfig,
        device: torch.device,
        key: RandomKey | None = None,
        visible: Tensor | None = None,
    ) -> dict[str, Any]:
        """What every block is told of the tokens' places."""
        if config.positions != "rope":
            return {"grid": config.grid}
        rescales = self.training and config.rope_rescale > 1
        rope = rope_table(config, key or fresh_key() if rescales else None, device)
        if visible is not None:  # all prefix tokens have the first row's angles
            prefix = config.prefix_tokens
            rope = F.embedding(F.pad(visible + prefix, (prefix, 0)), rope)
        return {"grid": config.grid, "rope": rope}

    def _pool(self, x: Tensor) -> Tensor:
        if self.config.pool == "token":
            return x[:, 0]
        if self.attn_pool is not None:
            return self.attn_pool(self.patch_tokens(x))
        mean = self.patch_tokens(x).mean(dim=1)
        return mean if self.config.pool == "mean" else torch.cat([x[:, 0], mean], dim=1)

    def _may_skip_patches(self) -> bool:
        """In the last block, unless someone else would see that only the class token is left."""
        if self.config.pool != "token" or not is_plain(self.blocks[-1], Block):
            return False
        after = *self.blocks[-1].modules(), self.norm
        return all(count_hooks(m) <= getattr(m, "engine_hooks", 0) for m in after)

    def _new_head(self) -> nn.Module:
        config = self.config
        return nn.Linear(config.features, config.classes) if config.classes else nn.Identity()

    def _norm_if(self, is_there: bool) -> nn.Module:
        config = self.config
        return nn.LayerNorm(config.width, eps=config.norm_eps) if is_there else nn.Identity()

    def _choose_kept(self, x: Tensor, key: RandomKey | None) -> list[Kept | None]:
        """One entry for each residual branch."""
        rates = [self.config.drop_path_rate(i // 2) for i in range(2 * len(self.blocks))]
        if not (self.training and any(rates)):
            return [None] * len(rates)
        compiled, static = bool(self.blocks[0].compiled), bool(self.blocks[0].static_shapes)
        return choose_kept(rates, len(x), key or fresh_key(), x.device, compiled, static)

    def _add_positions(self) -> None:
        """Relative and rotary ones are in each block."""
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
            if "pos" in name or name == "reg_token" or (name == "cls_token" and not is_xavier):
                nn.init.normal_(parameter, std=0.02)
        if is_xavier and self.config.classes:
            nn.init.zeros_(self.classifier.weight)
