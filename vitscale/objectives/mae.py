"""The masked autoencoder (He et al., arXiv 2111.06377)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import Config, ModelConfig
from vitscale.config.built_in import MaeSettings
from vitscale.config.model import Size
from vitscale.data.sample import Batch
from vitscale.model import Block, Network, RandomKey
from vitscale.model.network import initialise_layers
from vitscale.model.patches import cut_patches, shuffle_patches, take_patches
from vitscale.model.positions import sincos_on, sincos_positions
from vitscale.objectives.base import Objective, Scores
from vitscale.objectives.masking import check_maskable, masked_patches
from vitscale.objectives.spec import Spec
from vitscale.rng import upload

_ILLUSTRATED = 8


class Decoder(nn.Module):
    pos_embed: Tensor

    def __init__(self, config: ModelConfig, encoder_width: int) -> None:
        super().__init__()
        self.prefix_tokens, self.grid = config.prefix_tokens, config.grid
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, config.width))
        positions = sincos_positions(config.grid, config.width, endpoint=False)[0]
        self.register_buffer("pos_embed", positions, persistent=False)
        self.embed = nn.Linear(encoder_width, config.width)
        self.blocks = nn.ModuleList(
            Block(config, config.recompute_level(i)) for i in range(config.depth)
        )
        self.norm = nn.LayerNorm(config.width, eps=config.norm_eps)
        self.pred = nn.Linear(config.width, 3 * config.patch_size**2)
        initialise_layers(self, is_xavier=True)

    def forward(self, encoded: Tensor, visible: Tensor, masked: Tensor, grid: Size) -> Tensor:
        """Predict the masked patches' pixels (batch, masked, size * size * 3)."""
        table = self.pos_embed
        if grid != self.grid:
            table = sincos_on(grid, table.shape[1], table.device, endpoint=False)[0]
        table = table.to(self.mask_token.dtype)
        seen = self.embed(encoded) + F.pad(table[visible], (0, 0, self.prefix_tokens, 0))
        # Attention knows no order. With the masked tokens first, the last block computes only them.
        x = torch.cat([self.mask_token + table[masked], seen], dim=1)
        for block in self.blocks:
            x = block(x, queries=masked.shape[1] if block is self.blocks[-1] else None)
        return self.pred(self.norm(x))


class MaskedAutoencoder(Objective):
    Settings = MaeSettings

    needs_labels = False

    @classmethod
    def spec(cls, config: Config) -> Spec:
        decoder = cls.decoder_config(config)
        is_uneven = decoder.width % 4 or decoder.width % decoder.heads
        obstacles = {
            "relative positions, which need all patches": config.model.positions == "relative",
            **{f"{name}, which needs all patches": True for name in config.model.pattern_settings},
            f"a decoder width of {decoder.width}, which 4 and its {decoder.heads} heads must "
            "divide": is_uneven,
        }
        check_maskable(config, obstacles)
        return Spec()

    @classmethod
    def decoder_config(cls, config: Config) -> ModelConfig:
        """Return the decoder's settings, with the encoder's grid, kernel and recomputation."""
        model, settings = config.model, cls.settings_in(config.objective)
        width = settings.decoder_width or min(512, model.width)
        shared = {"image_size", "patch_size", "gelu", "norm_eps", "attention", "recompute"}
        return ModelConfig().model_copy(
            update={
                **{field: getattr(model, field) for field in shared},
                "depth": settings.decoder_depth or min(8, model.depth),
                "width": width,
                "heads": settings.decoder_heads or (16 if width == 512 else model.heads),
                "pool": "mean",
                "class_token": model.has_class_token,
                "registers": model.registers,
            }
        )

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model, config)
        self.decoder = Decoder(self.decoder_config(config), config.model.width)
        self.untrained_loss = 1.0 if self.settings.normalise_pixels else None

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        visible, masked = self._split(images, key)
        encoded = self.model(images, key, output="tokens", visible=visible)
        grid = self.model.config_for(images).grid
        predicted = self.decoder(encoded, visible, masked, grid).float()
        targets = self._targets(take_patches(self._patches(batch.images), masked))
        losses = F.mse_loss(predicted, targets, reduction="none").mean(dim=(1, 2))
        predicted = predicted.detach()
        pictures = partial(self._pictures, batch.images, masked, predicted)
        return Scores(losses, predicted, pictures=pictures)

    def _pictures(self, images: Tensor, masked: Tensor, predicted: Tensor) -> Tensor:
        """Draw the masked image, its reconstruction and the original, side by side."""
        images, masked, predicted = (t[:_ILLUSTRATED] for t in (images, masked, predicted))
        config, patches = self.model.config_for(images), self._patches(images)
        index = masked[..., None].expand(-1, -1, patches.shape[2])
        mean, deviation = self._scale_of(patches.gather(1, index))
        predicted = predicted * deviation + mean
        views = [patches.scatter(1, index, 0), patches.scatter(1, index, predicted), patches]
        shape = (3, len(images), *config.grid, config.patch_size, config.patch_size, 3)
        pictures = torch.stack(views).view(shape).permute(1, 6, 2, 4, 0, 3, 5)
        return pictures.flatten(4).flatten(2, 3)

    def _split(self, images: Tensor, key: RandomKey) -> tuple[Tensor, Tensor]:
        """Return the indices of each image's visible patches, and of its masked ones."""
        model = self.model.config_for(images)
        order = upload(shuffle_patches(key, len(images), model.patches), images.device)
        masked = masked_patches(model, self.settings.mask_ratio or 0.75)
        return order[:, :-masked], order[:, -masked:]

    def _patches(self, images: Tensor) -> Tensor:
        """Cut the images into (batch, patches, size * size * 3)."""
        return cut_patches(images, self.model.config.patch_size, channels_last=True).flatten(2)

    def _targets(self, pixels: Tensor) -> Tensor:
        """Normalise each patch as `_scale_of` says, in one pass. LayerNorm's variance is biased."""
        if not self.settings.normalise_pixels:
            return pixels
        bias = 1 - 1 / (count := pixels.shape[2])
        return F.layer_norm(pixels, (count,), pixels.new_full((count,), bias**0.5), eps=1e-6 * bias)

    def _scale_of(self, pixels: Tensor) -> tuple[Tensor | float, Tensor | float]:
        if not self.settings.normalise_pixels:
            return 0.0, 1.0
        variance, mean = torch.var_mean(pixels, dim=-1, keepdim=True)
        return mean, (variance + 1e-6).sqrt()
