"""The Vision Transformer (Dosovitskiy et al., arXiv 2010.11929), under timm's parameter names."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.config.model import Size
from vitscale.errors import UserError
from vitscale.model.block import Block, may_skip_tokens
from vitscale.model.drop_path import Kept, choose_kept
from vitscale.model.dropout import Dropout, Noise, draw_noise, dropped
from vitscale.model.heads.base import ExtraTokens, new_head
from vitscale.model.network import (
    Network,
    Output,
    initialise_layers,
    is_plain,
    new_norm,
)
from vitscale.model.patches import PatchEmbedding, choose_visible, take_patches
from vitscale.model.patterns import KeyCache
from vitscale.model.pixels import PixelEmbedding, even_palette, nearest_colours
from vitscale.model.pooling import AttentionPool
from vitscale.model.positions import (
    join_axes,
    resize_axis,
    resize_positions,
    rope_table,
    sincos_on,
    sincos_positions,
    with_unrotated_rows,
)
from vitscale.rng import RandomKey, fresh_key, lent_key, upload


class VisionTransformer(Network):
    """A ViT. Each published family is a choice of settings in ModelConfig."""

    blocks: Any
    head: Any
    pos_embed: Tensor  # (1, patches, width), after the class token's row if that has one
    palette: Tensor  # (colours, 3), if the model has one
    blocks_name = "blocks"
    after_blocks = "norm", "attn_pool", "fc_norm", "pre_logits", "head", "pixel_head", "projection"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.width
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width)) if config.has_class_token else None
        self.reg_token = None
        if config.registers:
            self.reg_token = nn.Parameter(torch.zeros(1, config.registers, width))
        self._add_positions()
        self.patch_embed = PixelEmbedding(config) if config.palette else PatchEmbedding(config)
        self.pos_drop = Dropout(config.dropout)
        self.norm_pre = self._norm_if(config.pre_norm)
        self.blocks = nn.ModuleList(
            Block(config, config.recompute_level(i), config.drop_path_rate(i), i)
            for i in range(config.depth)
        )
        self._dropout_channels_per_block = sum(self.blocks[0].dropped_widths)
        self.norm = self._norm_if(config.final_norm and not config.fc_norm)
        self.attn_pool = AttentionPool(config) if config.pool == "attention" else None
        self.fc_norm = self._norm_if(config.fc_norm)
        self.pre_logits: nn.Module = nn.Identity()
        if config.pre_logits:
            fc = nn.Linear(config.features, config.features)
            self.pre_logits = nn.Sequential(OrderedDict(fc=fc, act=nn.Tanh()))
        self.head = self._new_head()
        self._initialise()
        if config.head:  # It comes after, so that it keeps the first weights that it gives itself.
            self.head = new_head(config)
        self.pixel_head = None
        if config.pixel_head:
            self.pixel_head = nn.Linear(width, config.palette or 0, bias=False)
            nn.init.zeros_(self.pixel_head.weight)
        self._freeze()
        if config.palette:  # A run fits it to the data before the first step.
            self.palette = nn.Parameter(even_palette(config.palette), requires_grad=False)
        self.projection = None
        if config.projection:  # Only a text tower gives it a gradient, so it is frozen without one.
            self.projection = nn.Linear(config.features, config.projection, bias=False)
            self.projection.requires_grad_(False)

    def forward(
        self,
        images: Tensor,
        key: RandomKey | None = None,
        output: Output = "logits",
        visible: Tensor | None = None,  # (batch, n): the only patches to encode
        corrupt: Callable[[Tensor], Tensor] | None = None,  # alters the patches' embeddings
        block: int | None = None,  # the block to stop after, for features from the middle
    ) -> Tensor:
        """Map normalised images (batch, 3, height, width) to logits, or to another `output`."""
        if output == "logits" and self.config.head:
            return self.head(self.maps_for_head(images, key), images.shape[2:])
        config, key = self.config_for(images), self._key_for(images, key)
        needed = {"colours": "palette", "pixels": "pixel_head", "completed": "pixel_head"}
        if output in needed and not getattr(config, needed[output]):
            raise UserError(f"The output {output} needs a model.{needed[output]}.")
        if output == "colours":
            return nearest_colours(images, self.palette)
        if output == "completed":
            return self._completed(images, config, key or fresh_key())
        if visible is None and self.training and config.patch_dropout:
            sizes = len(images), config.patches, config.visible_patches
            visible = upload(choose_visible(key or fresh_key(), *sizes), images.device)
        if visible is not None and config.has_pattern:
            raise UserError(f"{config.pattern_settings[0]} needs all patches, not some `visible`.")
        class_token_only = output != "tokens" and self._may_skip_patches()
        outputs = self._run_blocks(images, config, key, visible, corrupt, class_token_only)
        stop = None if block is None else self._layers_among([block])[0] + 2
        for tokens, _ in islice(outputs, stop):
            x = tokens
        x = self.norm(x)
        if output == "pixels":
            return self.pixel_head(x)
        if output == "tokens":
            return x
        x = self.forward_head(x, pre_logits=output != "logits")
        return self.projection(x) if output == "embedding" and self.projection else x

    def forward_features(self, images: Tensor, key: RandomKey | None = None) -> Tensor:
        """Return the tokens after the final norm (batch, tokens, width)."""
        return self(images, key, output="tokens")

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Map the final tokens to logits, or with `pre_logits` to the head's input."""
        self._refuse_pooled_logits(pre_logits)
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
        """Return the chosen blocks' outputs as maps (batch, width, rows, columns)."""
        wanted, config, maps = self._layers_among(blocks), self.config_for(images), {}
        key = self._key_for(images, key)
        outputs = islice(self._run_blocks(images, config, key), 1, max(wanted) + 2)
        for i, (x, _) in enumerate(outputs):
            if i in wanted:
                tokens = self.patch_tokens(self.fc_norm(self.norm(x)) if norm else x)
                maps[i] = tokens.transpose(1, 2).unflatten(2, config.grid)
        return [maps[block] for block in wanted]

    def maps_for_head(self, images: Tensor, key: RandomKey | None = None) -> list[Tensor]:
        if extra := self.head.extra_tokens():
            return self.run_with_tokens(images, extra, key)
        return self.feature_maps(images, self.head.blocks, self.head.norm, key)

    def run_with_tokens(
        self, images: Tensor, extra: ExtraTokens, key: RandomKey | None = None
    ) -> list[Tensor]:
        """Return the patches' map and the extra tokens (batch, count, width), after the norm."""
        config, key = self.config_for(images), self._key_for(images, key)
        for tokens, _ in self._run_blocks(images, config, key, extra=extra):
            x = tokens
        return self._map_and_extra_tokens(x, config)

    def attention_maps(self, images: Tensor) -> Iterator[Tensor]:
        """Yield each block's attention weights (batch, heads, queries, keys)."""
        config, key = self.config_for(images), self._key_for(images, None)
        inputs = self._run_blocks(images, config, key, drop_path=False)
        for block, (x, positions) in zip(self.blocks, inputs, strict=False):
            yield block.attn.weights(block.norm1(x), **positions)

    def patch_tokens(self, x: Tensor) -> Tensor:
        return x[:, self.num_prefix_tokens :] if self.num_prefix_tokens else x

    def positions_on(self, grid: Size) -> Tensor | None:
        """Return the position embeddings (1, patches, width) to add on this grid, if any."""
        config = self.config
        if config.positions == "learned":
            table = self.pos_embed[:, -config.patches :]
            return resize_positions(table, config.grid, grid, config.antialias_positions)
        if config.positions == "2d":
            return join_axes(resize_axis(self.pos_y, grid[0]), resize_axis(self.pos_x, grid[1]))
        if config.positions == "sincos" and grid != config.grid:
            return sincos_on(grid, config.width, self.pos_embed.device)
        return self.pos_embed if config.positions == "sincos" else None

    def _run_blocks(
        self,
        images: Tensor,
        config: ModelConfig,
        key: RandomKey | None,
        visible: Tensor | None = None,
        corrupt: Callable[[Tensor], Tensor] | None = None,
        class_token_only: bool = False,
        drop_path: bool = True,
        extra: ExtraTokens | None = None,
    ) -> Iterator[tuple[Tensor, dict[str, Any]]]:
        """Yield the embedded tokens and then each block's output, with `_position_options`."""
        x, noises = self._enter(self._embed(images, config.grid, visible, corrupt), key)
        positions = self._position_options(config, x.device, key, visible)
        kept = self._choose_kept(x, key) if drop_path else [None] * (2 * len(self.blocks))
        last = len(self.blocks) - 1
        yield x, positions
        joins_at = len(self.blocks) - (extra.blocks if extra else 0)
        for i, block in enumerate(self.blocks):
            if extra and i == joins_at:
                x, positions, noises = self._join(extra.tokens, x, positions, noises, key)
            masking = {}
            if extra and extra.before_block and i >= joins_at:
                masking["attn_mask"] = extra.before_block(self._map_and_extra_tokens(x, config))
            draws = {"attn_kept": kept[2 * i], "mlp_kept": kept[2 * i + 1], **noises[i]}
            queries = 1 if class_token_only and i == last else None
            x = block(x, queries=queries, **draws, **positions, **masking)
            yield x, positions

    @torch.no_grad()
    def _completed(self, images: Tensor, config: ModelConfig, key: RandomKey) -> Tensor:
        """Return the images in the palette's colours, with the lower half drawn pixel by pixel."""
        if self.training:
            raise UserError("A model draws pixels in evaluation mode. Call model.eval() first.")
        colours, device = nearest_colours(images, self.palette), images.device
        draws = key.rand("completions", colours.shape, device)
        positions, options = self.positions_on(config.grid), self._position_options(config, device)
        rules = {block.attn.pattern for block in self.blocks}
        allowed = {pattern: pattern.allowed(config.grid, device) for pattern in rules}
        for block in self.blocks:
            block.attn.cache = KeyCache(allowed[block.attn.pattern])
        try:
            done = 0
            for pixel in range(config.grid[0] // 2 * config.grid[1], config.patches):
                # The first pass takes the whole upper half, and each later one the newest pixel.
                new, before = slice(done, pixel + 1), max(0, done - 1)
                x = self.patch_embed(colours[:, before : pixel + 1])[:, done - before :]
                x = self.norm_pre(x if positions is None else x + positions[:, new].to(x.dtype))
                rope = {"rope": options["rope"][new]} if "rope" in options else {}
                for block in self.blocks:
                    x = block(x, **options | rope)
                odds = self.pixel_head(self.norm(x[:, -1])).float().softmax(dim=1)
                colours[:, pixel] = (odds.cumsum(dim=1)[:, :-1] <= draws[:, pixel, None]).sum(dim=1)
                done = pixel + 1
        finally:
            for block in self.blocks:
                block.attn.cache = None
        return self.palette[colours].transpose(1, 2).unflatten(2, config.grid).to(images.dtype)

    def _join(
        self,
        tokens: Tensor,
        x: Tensor,
        positions: dict[str, Any],
        noises: list[dict[str, Tensor]],
        key: RandomKey | None,
    ) -> tuple[Tensor, dict[str, Any], list[dict[str, Tensor]]]:
        """Put extra tokens in front of `x`, and extend RoPE's table and dropout's draws to them."""
        tokens = tokens.to(x.dtype).expand(x.shape[0], -1, -1)
        if "rope" in positions:
            positions = positions | {
                "rope": with_unrotated_rows(positions["rope"], tokens.shape[1])
            }
        if noises[0]:
            in_front, _ = draw_noise(key and key.fork("extra tokens"), tokens, [1])
            token_noise = torch.cat([in_front, noises[0]["token_noise"]], dim=1)
            noises = [noise | {"token_noise": token_noise} for noise in noises]
        return torch.cat([tokens, x], dim=1), positions, noises

    def _map_and_extra_tokens(self, x: Tensor, config: ModelConfig) -> list[Tensor]:
        sizes = [x.shape[1] - config.tokens, config.prefix_tokens, config.patches]
        extra, _, patches = self.fc_norm(self.norm(x)).split(sizes, dim=1)
        return [patches.transpose(1, 2).unflatten(2, config.grid), extra]

    def _embed(
        self,
        images: Tensor,
        grid: Size,
        visible: Tensor | None = None,
        corrupt: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        if self.config.palette:
            x = take_patches(self.patch_embed(nearest_colours(images, self.palette)), visible)
        elif is_plain(self.patch_embed, PatchEmbedding):
            x = self.patch_embed(images, visible)
        else:
            x = take_patches(self.patch_embed(images), visible)
        # Under autocast the matmuls are in bf16, but the stream stays as precise as the weights.
        norm = self.fc_norm if self.config.fc_norm else self.norm
        x = (corrupt(x) if corrupt else x).to(getattr(norm, "weight", images).dtype)
        if (positions := self.positions_on(grid)) is not None:
            positions = positions.to(x.dtype)  # DeepSpeed's bf16 mode doesn't cast buffers.
            x = x + (positions if visible is None else F.embedding(visible, positions[0]))
        class_token: Tensor | None = self.cls_token
        if class_token is not None and self.config.has_class_position:
            class_token = class_token + self.pos_embed[:, :1]
        if prefix := [token for token in (class_token, self.reg_token) if token is not None]:
            x = torch.cat([*(token.expand(x.shape[0], -1, -1) for token in prefix), x], dim=1)
        return x

    def _key_for(self, images: Tensor, key: RandomKey | None) -> RandomKey | None:
        """Return `key`, or borrow the micro-batch's key if a run's call needs random draws."""
        config = self.config
        draws = config.dropout or config.drop_path or self.patch_dropout or config.rope_rescale > 1
        return key or (lent_key(len(images)) if self.training and draws else None)

    def _enter(self, x: Tensor, key: RandomKey | None) -> tuple[Tensor, list[dict[str, Tensor]]]:
        """Return the first block's input, and each block's draws for dropout."""
        if not (self.training and self.config.dropout):
            return self.norm_pre(self.pos_drop(x)), [{}] * len(self.blocks)
        sizes = [self.config.width] + [self._dropout_channels_per_block] * len(self.blocks)
        token_noise, (embedding_noise, *block_noises) = draw_noise(key, x, sizes)
        x = self.norm_pre(dropped(self.pos_drop, x, Noise(token_noise, embedding_noise)))
        return x, [{"token_noise": token_noise, "channel_noise": noise} for noise in block_noises]

    def _position_options(
        self,
        config: ModelConfig,
        device: torch.device,
        key: RandomKey | None = None,
        visible: Tensor | None = None,
    ) -> dict[str, Any]:
        """Return the arguments that tell a block where its tokens are: the grid, and RoPE."""
        if config.positions != "rope":
            return {"grid": config.grid}
        rescales = self.training and config.rope_rescale > 1
        rope = rope_table(config, key or fresh_key() if rescales else None, device)
        if visible is not None:  # All prefix tokens have the first row's angles.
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
        """Return whether the last block may compute the class token alone."""
        return self.config.pool == "token" and may_skip_tokens(self.blocks[-1], self.norm)

    def _new_head(self) -> nn.Module:
        config = self.config
        return (
            nn.Linear(config.features, config.classes) if config.has_classifier else nn.Identity()
        )

    def _norm_if(self, is_wanted: bool) -> nn.Module:
        return new_norm(self.config) if is_wanted else nn.Identity()

    def _choose_kept(self, x: Tensor, key: RandomKey | None) -> list[Kept | None]:
        """Return the samples that drop path keeps, with one entry for each residual branch."""
        rates = [self.config.drop_path_rate(i // 2) for i in range(2 * len(self.blocks))]
        if not (self.training and any(rates)):
            return [None] * len(rates)
        compiled, static = bool(self.blocks[0].compiled), bool(self.blocks[0].static_shapes)
        return choose_kept(rates, len(x), key or fresh_key(), x.device, compiled, static)

    def _add_positions(self) -> None:
        """Create the position embeddings. Relative and rotary ones are applied in the blocks."""
        config = self.config
        table = torch.zeros(1, config.patches + config.has_class_position, config.width)
        if config.positions == "learned":
            self.pos_embed = nn.Parameter(table)
        elif config.positions == "2d":
            self.pos_y = nn.Parameter(torch.zeros(1, config.grid[0], config.width // 2))
            self.pos_x = nn.Parameter(torch.zeros(1, config.grid[1], config.width // 2))
        elif config.positions == "sincos":
            # No state dict holds this buffer, so it needs real values on the meta device too.
            fixed = sincos_positions(config.grid, config.width)
            self.register_buffer("pos_embed", fixed if table.is_meta else fixed.to(table), False)

    def _initialise(self) -> None:
        is_xavier = self.config.initialisation == "xavier"
        initialise_layers(self, is_xavier)
        for name, parameter in self.named_parameters():
            is_position = "pos" in name and ".rel_pos_" not in name  # Decomposed ones start at 0.
            if is_position or name == "reg_token" or (name == "cls_token" and not is_xavier):
                nn.init.normal_(parameter, std=0.02)
        if is_xavier and self.config.has_classifier:
            nn.init.zeros_(self.classifier.weight)
