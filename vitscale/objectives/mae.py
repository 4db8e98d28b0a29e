"""The masked autoencoder (He et al., arXiv 2111.06377)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import Config, ModelConfig
from vitscale.config.model import Size
from vitscale.data.device import Batch
from vitscale.model import Block, DropKey, Network
from vitscale.model.draws import upload
from vitscale.model.initialising import initialise_layers
from vitscale.model.patches import cut_patches, shuffle_patches
from vitscale.model.positions import sincos_on, sincos_positions
from vitscale.objectives.base import Objective, Scores

_ILLUSTRATED = 8


class Decoder(nn.Module):
    pos_embed: Tensor

    def __init__(self, config: ModelConfig, encoder_width: int) -> None:
        super().__init__()
        self.has_class_token, self.grid = config.has_class_token, config.grid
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
        """The encoder's tokens -> the masked patches' pixels (batch, masked, size * size * 3)"""
        table = self.pos_embed
        if grid != self.grid:
            table = sincos_on(grid, table.shape[1], table.device, endpoint=False)[0]
        table = table.to(self.mask_token.dtype)
        seen = self.embed(encoded) + F.pad(table[visible], (0, 0, int(self.has_class_token), 0))
        # Attention knows no order. With the masked tokens first, the last block computes only them.
        x = torch.cat([self.mask_token + table[masked], seen], dim=1)
        for block in self.blocks:
            x = block(x, queries=masked.shape[1] if block is self.blocks[-1] else None)
        return self.pred(self.norm(x))


class MaskedAutoencoder(Objective):
    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model)
        self.config = config.objective
        self.decoder = Decoder(config.objective.decoder_for(config.model), config.model.width)

    def score(self, images: Tensor, batch: Batch, key: DropKey) -> Scores:
        visible, masked = self._split(images, key)
        encoded = self.model(images, key, output="tokens", visible=visible)
        predicted = self.decoder(
            encoded, visible, masked, self.model.config_for(images).grid
        ).float()
        pixels = self._patches(batch.images).take_along_dim(masked[..., None], dim=1)
        mean, deviation = self._scale_of(pixels)
        losses = (predicted - (pixels - mean) / deviation).square().mean(dim=(1, 2))
        return Scores(losses, predicted.detach())

    def illustrate(self, batch: Batch, key: DropKey, scores: Scores) -> Tensor:
        """Side by side: what the encoder saw, that with the predictions, and the whole image."""
        config, images = self.model.config_for(batch.images), batch.images[:_ILLUSTRATED]
        patches, (_, masked) = self._patches(images), self._split(images, key)
        places = masked[..., None].expand(-1, -1, patches.shape[2])
        mean, deviation = self._scale_of(patches.gather(1, places))
        predicted = scores.outputs[:_ILLUSTRATED] * deviation + mean
        views = [patches.scatter(1, places, 0), patches.scatter(1, places, predicted), patches]
        shape = (3, len(images), *config.grid, config.patch_size, config.patch_size, 3)
        pictures = torch.stack(views).view(shape).permute(1, 6, 2, 4, 0, 3, 5)
        return pictures.flatten(4).flatten(2, 3)

    def _split(self, images: Tensor, key: DropKey) -> tuple[Tensor, Tensor]:
        """The numbers of each image's visible patches, and of its masked ones."""
        model = self.model.config_for(images)
        order = upload(shuffle_patches(key, len(images), model.patches), images.device)
        masked = self.config.masked_patches(model)
        return order[:, :-masked], order[:, -masked:]

    def _patches(self, images: Tensor) -> Tensor:
        """(batch, patches, size * size * 3)"""
        return cut_patches(images, self.model.config.patch_size).movedim(2, -1).flatten(2)

    def _scale_of(self, pixels: Tensor) -> tuple[Tensor | float, Tensor | float]:
        if not self.config.normalise_pixels:
            return 0.0, 1.0
        variance, mean = torch.var_mean(pixels, dim=-1, keepdim=True)
        return mean, (variance + 1e-6).sqrt()
