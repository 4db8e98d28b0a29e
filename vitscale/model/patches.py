"""Turn images into patch tokens. Patches that patch dropout drops are never embedded."""

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.model.network import is_plain
from vitscale.rng import PATCH_STREAM, RandomKey, uniform


class PatchEmbedding(nn.Module):
    """A linear embedding of patches. A hybrid cuts them from a ResNet's feature map."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.backbone: nn.Module = nn.Identity()
        if config.resnet_stages:
            from vitscale.model.resnet import create_body  # timm takes seconds to import

            self.backbone = create_body(config)
        channels, self.size = config.embedded_patch
        self.proj = nn.Conv2d(
            channels, config.width, self.size, stride=self.size, bias=config.patch_bias
        )

    def forward(self, images: Tensor, visible: Tensor | None = None) -> Tensor:
        """Embed images (batch, 3, height, width) as (batch, patches or visible ones, width)."""
        maps = self.backbone(images)
        if not is_plain(self.proj, nn.Conv2d):
            return take_patches(self.proj(maps).flatten(2).transpose(1, 2), visible)
        # Compute the convolution as a matmul, which can take any subset of the patches.
        patches = take_patches(cut_patches(maps, self.size).flatten(2), visible)
        return F.linear(patches, self.proj.weight.flatten(1), self.proj.bias)


def take_patches(patches: Tensor, visible: Tensor | None) -> Tensor:
    """Take the visible patches: (batch, patches, width) -> (batch, visible, width)."""
    if visible is None:
        return patches
    return patches.gather(1, visible[..., None].expand(-1, -1, patches.shape[2]))


def cut_patches(images: Tensor, size: int, channels_last: bool = False) -> Tensor:
    """Cut images into (batch, patches, channels, size, size), or with the channels last."""
    rows, columns = (int(side) // size for side in images.shape[2:])
    whole = images[:, :, : rows * size, : columns * size]
    # unflatten would fix the batch's size in a traced ONNX graph.
    grid = whole.reshape(*images.shape[:2], rows, size, columns, size)
    within = (3, 5, 1) if channels_last else (1, 3, 5)
    return grid.permute(0, 2, 4, *within).flatten(1, 2)


def shuffle_patches(key: RandomKey, count: int, patches: int) -> np.ndarray:
    """Return a random order of the patch numbers for each sample (count, patches)."""
    return uniform(PATCH_STREAM, key, key.first * patches, (count, patches)).argsort()


def choose_visible(key: RandomKey, count: int, patches: int, visible: int) -> np.ndarray:
    """Draw each sample's visible patches without replacement (count, visible), ascending."""
    return np.sort(shuffle_patches(key, count, patches)[:, :visible])
