"""From images to patch tokens. Patches that patch dropout drops are never embedded."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.model.draws import PATCH_STREAM, DropKey, uniform


class PatchEmbedding(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.size = config.patch_size
        self.proj = nn.Conv2d(3, config.width, self.size, stride=self.size)

    def forward(self, images: Tensor, visible: Tensor | None = None) -> Tensor:
        """(batch, 3, height, width) -> (batch, patches or visible ones, width)"""
        grid = images.unflatten(3, (-1, self.size)).unflatten(2, (-1, self.size))
        patches = grid.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        if visible is not None:
            patches = patches.take_along_dim(visible[..., None], dim=1)
        # The convolution as a matrix product, which can take any subset of the patches.
        return F.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


def choose_visible(key: DropKey, count: int, patches: int, visible: int) -> np.ndarray:
    """(count, visible) patch numbers, ascending, drawn for each sample without replacement."""
    draws = uniform(PATCH_STREAM, key, key.first * patches, (count, patches))
    return np.sort(draws.argsort()[:, :visible])
