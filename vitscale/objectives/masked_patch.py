"""The ViT paper's masked patch prediction: tell the mean colour of each corrupted patch."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import Config
from vitscale.config.built_in import MaskedPatchSettings
from vitscale.data.sample import Batch
from vitscale.model import Network, RandomKey
from vitscale.model.patches import shuffle_patches
from vitscale.objectives.base import Objective, Scores
from vitscale.objectives.masking import check_maskable, masked_patches
from vitscale.objectives.spec import Spec
from vitscale.rng import CORRUPTION_STREAM, uniform, upload

COLOUR_LEVELS = 8  # 3 bits of each channel
_MASKED, _SWAPPED = 0.8, 0.1  # The other corrupted patches stay as they are.


def choose_corruption(
    key: RandomKey, count: int, patches: int, corrupted: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the patches to predict (count, corrupted), and all stand-ins (count, patches).

    A stand-in is the patch itself, another of its image, or `patches` for the mask token.
    """
    chosen = shuffle_patches(key, count, patches)[:, :corrupted]
    draws = uniform(CORRUPTION_STREAM, key, key.first * 2 * corrupted, (count, 2, corrupted))
    fate, step = draws[:, 0], 1 + (draws[:, 1] * (patches - 1)).astype(np.int64)
    conditions = [fate < _MASKED, fate < _MASKED + _SWAPPED]
    replaced = np.select(conditions, [patches, (chosen + step) % patches], chosen)
    stand_ins = np.tile(np.arange(patches), (count, 1))
    np.put_along_axis(stand_ins, chosen, replaced, axis=1)
    return chosen, stand_ins


class MaskedPatch(Objective):
    Settings = MaskedPatchSettings

    needs_labels = False

    @classmethod
    def spec(cls, config: Config) -> Spec:
        check_maskable(config)
        return Spec()

    def __init__(self, model: Network, config: Config) -> None:
        super().__init__(model, config)
        self.data = config.data
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, config.model.width))
        self.colour_head = nn.Linear(config.model.width, COLOUR_LEVELS**3)

    def score(self, images: Tensor, batch: Batch, key: RandomKey) -> Scores:
        config = self.model.config_for(images)
        corrupted = masked_patches(config, self.settings.mask_ratio or 0.5)
        drawn = choose_corruption(key, len(images), config.patches, corrupted)
        chosen, stand_ins = (upload(each, images.device) for each in drawn)

        def corrupt(patches: Tensor) -> Tensor:
            mask = self.mask_token.to(patches.dtype).expand(len(patches), -1, -1)
            return torch.cat([patches, mask], dim=1).take_along_dim(stand_ins[..., None], dim=1)

        tokens = self.model(images, key, output="tokens", corrupt=corrupt)
        tokens = tokens.take_along_dim(config.prefix_tokens + chosen[..., None], dim=1)
        logits = self.colour_head(tokens).float()  # (batch, corrupted, colours)
        colours = self._colours(batch.images).take_along_dim(chosen, dim=1)
        losses = F.cross_entropy(logits.flatten(0, 1), colours.flatten(), reduction="none")
        return Scores(losses.view_as(colours).mean(dim=1), logits.detach())

    def _colours(self, images: Tensor) -> Tensor:
        """Return the class (batch, patches) of each mean colour, with red in the highest bits."""
        means = F.avg_pool2d(images, self.model.config.patch_size).flatten(2)
        colours = torch.zeros_like(means[:, 0], dtype=torch.int64)
        for channel, mean, std in zip(means.unbind(1), self.data.mean, self.data.std, strict=True):
            # Rounded first, or a flat 128 would fall on either side of a level's edge.
            level = (255 * (channel * std + mean)).round().long() * COLOUR_LEVELS // 256
            colours = colours * COLOUR_LEVELS + level
        return colours
