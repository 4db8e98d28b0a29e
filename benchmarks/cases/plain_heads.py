"""The per-pixel segmentation heads as one would write them in plain torch, with channels first.

Each takes its blocks' maps, and returns its logits and those of its auxiliary heads. Parameters are
made in the order of vitscale's, so `copy_weights` can pair them.
"""

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from torch import Tensor, nn

AUX_WEIGHT = 0.4


def _conv(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(conv, LayerNorm2d(outputs, eps=1e-5), nn.ReLU())


def _up(factor: int, align_corners: bool = False) -> nn.Module:
    return nn.Upsample(scale_factor=factor, mode="bilinear", align_corners=align_corners)


class Separate(nn.ModuleList):
    """Heads that each read one map."""

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        return [head(x) for head, x in zip(self, maps, strict=True)]


def linear(channels: int, classes: int, width: int = 256) -> nn.Module:
    return Separate([nn.Conv2d(channels, classes, 1)])


def naive(channels: int, classes: int, width: int = 256) -> nn.Module:
    def head() -> nn.Module:
        norm = LayerNorm2d(channels, eps=1e-5)
        return nn.Sequential(norm, _conv(channels, width, 1), nn.Conv2d(width, classes, 1))

    return Separate(head() for _ in range(4))


def pup(channels: int, classes: int, width: int = 256) -> nn.Module:
    def head(*middle: nn.Module) -> nn.Module:
        first = LayerNorm2d(channels, eps=1e-5), _conv(channels, width, 3)
        return nn.Sequential(*first, *middle, nn.Conv2d(width, classes, 1))

    stages = [layer for _ in range(3) for layer in (_up(2), _conv(width, width, 3))]
    return Separate([head(*stages), *(head(_up(4)) for _ in range(4))])


class Mla(nn.Module):
    def __init__(self, channels: int, classes: int, width: int = 256) -> None:
        super().__init__()
        half = width // 2
        self.laterals = Separate(
            nn.Sequential(LayerNorm2d(channels, eps=1e-5), _conv(channels, width, 1))
            for _ in range(4)
        )
        self.levels = Separate(_conv(width, width, 3) for _ in range(4))
        self.branches = Separate(
            nn.Sequential(_conv(width, half, 3), _conv(half, half, 3), _up(4, True))
            for _ in range(4)
        )
        self.classifier = nn.Conv2d(4 * half, classes, 3, padding=1)
        self.auxiliary = Separate(nn.Conv2d(width, classes, 1) for _ in range(4))

    def forward(self, maps: list[Tensor]) -> list[Tensor]:
        p5, p4, p3, p2 = self.laterals(maps)
        p4 = p5 + p4
        p3 = p4 + p3
        levels = self.levels([p5, p4, p3, p3 + p2])
        return [self.classifier(torch.cat(self.branches(levels), 1)), *self.auxiliary(levels)]


# By vitscale's name: the head, and the blocks of L/16 that it reads.
HEADS = {
    "segment_linear": (linear, [23]),
    "setr_naive": (naive, [23, 9, 14, 19]),
    "setr_pup": (pup, [23, 9, 14, 19, 23]),
    "setr_mla": (Mla, [23, 17, 11, 5]),
}


def loss(all_logits: list[Tensor], masks: Tensor, ignore_index: int) -> Tensor:
    main, *auxiliary = (
        F.cross_entropy(
            F.interpolate(logits, masks.shape[1:], mode="bilinear"),
            masks.long(),
            ignore_index=ignore_index,
        )
        for logits in all_logits
    )
    return main + AUX_WEIGHT * sum(auxiliary)


@torch.no_grad()
def copy_weights(ours: nn.Module, plain: nn.Module) -> None:
    for source, target in zip(ours.parameters(), plain.parameters(), strict=True):
        target.copy_(source.view_as(target))
