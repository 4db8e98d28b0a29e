"""SETR's three decoders (Zheng et al., arXiv 2012.15840), with their auxiliary heads.

LayerNorm over the channels stands where the paper has BatchNorm, which would make the result depend
on the micro-batch. All maps are (batch, rows, columns, channels).
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.config.built_in import SetrSettings
from vitscale.config.model import Size
from vitscale.model.bilinear import resize
from vitscale.model.heads.layers import (
    Conv3x3,
    ConvNormRelu,
    channels_of,
    new_classifier,
    scaled_blocks,
)
from vitscale.model.heads.segmentation import PixelHead


class Decoder(nn.Module):
    """A norm, convolutions with 2x upsampling between them, and a classifier."""

    def __init__(self, inputs: int, width: int, classes: int, kernels: Sequence[int]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(inputs)
        self.convs = nn.ModuleList(
            ConvNormRelu(width if number else inputs, width, kernel)
            for number, kernel in enumerate(kernels)
        )
        self.classifier = new_classifier(nn.Linear(width, classes))

    def forward(self, x: Tensor, size: Size) -> Tensor:
        x = self.norm(x)
        for number, conv in enumerate(self.convs):
            x = conv(_upsample(x, 2, size) if number else x)
        return self.classifier(x)


class _Setr(PixelHead):
    Settings = SetrSettings
    norm = False  # Each map has a norm of its own.
    auxiliary: nn.ModuleList

    @property
    def auxiliary_heads(self) -> int:
        return len(self.auxiliary)


class Naive(_Setr):
    """Two 1x1 convolutions on the last block. The auxiliary heads do so on earlier ones."""

    kernels: tuple[int, ...] = (1,)
    auxiliary_kernels = (1,)
    auxiliary_blocks: tuple[int, ...] = (9, 14, 19)
    auxiliary_upsampling = 1

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        settings = self.settings
        earlier = scaled_blocks(self.auxiliary_blocks, config) if settings.aux_heads else []
        self.blocks = -1, *dict.fromkeys(earlier)

        def decoder(block: int, kernels: Sequence[int]) -> Decoder:
            return Decoder(channels_of(config, block), settings.head_width, config.classes, kernels)

        self.decoder = decoder(-1, self.kernels)
        self.auxiliary = nn.ModuleList(decoder(b, self.auxiliary_kernels) for b in self.blocks[1:])

    def logits(self, maps: Sequence[Tensor], size: Size, auxiliary: bool) -> list[Tensor]:
        logits = [self.decoder(maps[0], size)]
        for head, x in zip(self.auxiliary, maps[1:], strict=True) if auxiliary else ():
            # The paper upsamples before the classifier. The two commute, and this order is cheaper.
            logits.append(_upsample(head(x, size), self.auxiliary_upsampling, size))
        return logits


class ProgressiveUpsampling(Naive):
    """PUP: four 3x3 convolutions on the last block, each at twice the resolution of the last."""

    kernels = 3, 3, 3, 3
    auxiliary_kernels = (3,)
    auxiliary_blocks = 9, 14, 19, 23
    auxiliary_upsampling = 4


class MultiLevelAggregation(_Setr):
    """MLA: four blocks' maps are summed from the deepest down, refined, upsampled and joined."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.blocks = scaled_blocks((23, 17, 11, 5), config)
        width, classes = self.settings.head_width, config.classes
        half, channels = max(1, width // 2), [channels_of(config, b) for b in self.blocks]
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(n), ConvNormRelu(n, width, 1)) for n in channels
        )
        self.levels = nn.ModuleList(ConvNormRelu(width, width, 3) for _ in channels)
        self.branches = nn.ModuleList(
            nn.Sequential(ConvNormRelu(width, half, 3), ConvNormRelu(half, half, 3))
            for _ in channels
        )
        self.classifier = new_classifier(Conv3x3(len(channels) * half, classes, bias=True))
        self.auxiliary = nn.ModuleList(
            new_classifier(nn.Linear(width, classes)) for _ in channels if self.settings.aux_heads
        )

    def logits(self, maps: Sequence[Tensor], size: Size, auxiliary: bool) -> list[Tensor]:
        # Only a ResNet's maps differ in size. Elsewhere these two resizings change nothing.
        laterals = [lateral(x) for lateral, x in zip(self.laterals, maps, strict=True)]
        sums = accumulate(laterals, lambda deeper, x: resize(deeper, _size_of(x)) + x)
        levels = [level(x) for level, x in zip(self.levels, sums, strict=True)]
        branches = [branch(x) for branch, x in zip(self.branches, levels, strict=True)]
        joined = torch.cat([resize(x, _size_of(branches[-1])) for x in branches], dim=3)
        logits = [self.classifier(_upsample(joined, 4, size, align_corners=True))]
        pairs = zip(self.auxiliary, levels, strict=False) if auxiliary else ()
        return logits + [head(x) for head, x in pairs]


def _upsample(x: Tensor, factor: int, limit: Size, align_corners: bool = False) -> Tensor:
    """Enlarge a map, but not beyond the image, which small patches would otherwise pass."""
    size = min(factor * x.shape[1], limit[0]), min(factor * x.shape[2], limit[1])
    return resize(x, size, align_corners)


def _size_of(x: Tensor) -> Size:
    return x.shape[1], x.shape[2]
