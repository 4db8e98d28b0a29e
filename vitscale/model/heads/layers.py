"""Layers that several heads share. Their maps are (batch, rows, columns, channels).

So a Linear is a 1x1 convolution, and LayerNorm works over the channels.
"""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from vitscale.config import ModelConfig

_DEPTH_OF_L = 24


class Conv3x3(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class ConvNormRelu(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int) -> None:
        super().__init__()
        self.conv = (Conv3x3 if kernel == 3 else nn.Linear)(inputs, outputs, bias=False)
        self.norm = nn.LayerNorm(outputs)
        nn.init.kaiming_normal_(self.conv.weight, mode="fan_out")

    def forward(self, x: Tensor) -> Tensor:
        x = self.conv(x)
        return F.relu(self.norm(x)).to(x.dtype)  # Under autocast, the norm gives fp32.


def channels_of(config: ModelConfig, block: int) -> int:
    return config.resnet_channels[1:][block] if config.is_resnet else config.width


def new_classifier(layer: nn.Linear | nn.Conv2d) -> nn.Module:
    """Give a head's last layer small weights, so that it starts with nearly even odds."""
    nn.init.normal_(layer.weight, std=0.01)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def channels_last(maps: list[Tensor]) -> list[Tensor]:
    """Convert a backbone's maps, which are (batch, channels, rows, columns)."""
    return [each.permute(0, 2, 3, 1) for each in maps]


def pixel_shuffle(x: Tensor) -> Tensor:
    """Double a map's size: the four quarters of a pixel's channels become 2x2 pixels."""
    return x.unflatten(3, (2, 2, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def scaled_blocks(blocks_of_l: Sequence[int], config: ModelConfig) -> list[int]:
    """Return the blocks that lie as deep in this backbone as the given ones do in L/16."""
    return [-(-(block + 1) * config.layers // _DEPTH_OF_L) - 1 for block in blocks_of_l]
