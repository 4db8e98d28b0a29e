"""Faster R-CNN on a plain ViT, as in ViT-FRCNN and in ViTDet.

The first stage proposes regions. The second pools each region's features, classifies it and moves
its box.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torchvision.ops import box_area, roi_align

from vitscale.config import ModelConfig
from vitscale.config.built_in import FasterRcnnHeadSettings
from vitscale.config.model import Size
from vitscale.model.heads.box_ops import best_detections, moved
from vitscale.model.heads.detection import DetectionHead, Detections
from vitscale.model.heads.layers import (
    Conv3x3,
    ConvNormRelu,
    channels_last,
    channels_of,
    new_classifier,
)
from vitscale.model.heads.proposals import ProposalNetwork, Proposals
from vitscale.model.heads.pyramid import Grids, Level, stride_of

POOLED = 7  # A region is pooled to this many bins a side, each from 2 x 2 samples.
_LEAST_SIDE = 14  # A region is pooled from the coarsest level in which it has this many strides.
_LEAST_SCORE = 0.05
_MOST_NUMBERS = 2**31 - 1  # `roi_align` indexes its input and its output with 32 bits.


class FasterRcnnHead(DetectionHead):
    """Both stages. A subclass makes the levels, the proposal network and the box network."""

    Settings = FasterRcnnHeadSettings
    objective = "faster_rcnn"
    class_layers = "classifier", "regressor"
    finest_scale: int  # The first level is this many times as fine as the backbone's map.
    proposal_network: ProposalNetwork
    box_network: nn.Module  # It maps pooled regions to vectors of 4 x head_width.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.finest_stride = stride_of(config) / self.finest_scale
        features = 4 * self.settings.head_width
        self.classifier = new_classifier(nn.Linear(features, config.classes + 1))
        self.regressor = nn.Linear(features, 4 * config.classes)
        nn.init.normal_(self.regressor.weight, std=0.001)
        nn.init.zeros_(self.regressor.bias)

    def make_levels(self, x: Tensor) -> list[Tensor]:
        """Turn the backbone's last map into levels, each with twice the stride of the last."""
        raise NotImplementedError

    def forward(self, maps: list[Tensor], size: Size) -> Detections:
        levels, grids = self.levels_of(maps)
        return self.detections(levels, grids, self.propose(levels, grids, size), size)

    def levels_of(self, maps: list[Tensor]) -> tuple[list[Tensor], Grids]:
        levels = self.tuned(type(self).make_levels)(self, *channels_last(maps))
        return levels, Grids.of(levels, self.finest_stride)

    @torch.no_grad()
    def propose(self, levels: list[Tensor], grids: Grids, size: Size) -> Proposals:
        # These are detectron2's numbers, with a pyramid and without.
        count = self.settings.proposals
        of_each_level = count * (2 if self.training else 1) * (1 if len(levels) > 1 else 6)
        candidates = self.tuned(ProposalNetwork.candidates)
        return candidates(self.proposal_network, levels, grids, size, of_each_level).best(count)

    def refine(self, levels: list[Tensor], grids: Grids, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the regions' logits (batch, n, classes + 1), and deltas (batch, n, classes, 4).

        The last logit is the background's. The deltas are in the units of `weighted`.
        """
        stacked, regions = self.tuned(stack_levels)(levels[:4], grids, boxes)
        with torch.autocast(boxes.device.type, enabled=False):
            pooled = pool_regions(stacked, regions)
        logits, deltas = self.tuned(FasterRcnnHead._classify)(self, pooled, levels[0].dtype)
        return logits.view(*boxes.shape[:2], -1), deltas.view(*boxes.shape[:2], -1, 4)

    def detections(
        self, levels: list[Tensor], grids: Grids, proposals: Proposals, size: Size
    ) -> Detections:
        logits, deltas = self.refine(levels, grids, proposals.boxes)
        scores = logits.softmax(dim=2)[:, :, :-1] * (proposals.scores > -math.inf)[:, :, None]
        boxes = moved(proposals.boxes[:, :, None], weighted(deltas, -1))
        limits = _LEAST_SCORE, self.settings.nms_iou, self.settings.max_detections
        return best_detections(boxes, scores, size, *limits)

    def _classify(self, pooled: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        features = self.box_network(pooled.permute(0, 2, 3, 1).to(dtype).contiguous())
        return self.classifier(features).float(), self.regressor(features).float()


class VitDet(FasterRcnnHead):
    """Li et al., arXiv 2203.16527: a simple feature pyramid, and four convolutions for regions."""

    norm, finest_scale = False, 4

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        channels, width = channels_of(config, -1), self.settings.head_width
        self.pyramid: Any = nn.ModuleList(Level(channels, width, s) for s in (4, 2, 1, 0.5))
        self.proposal_network = ProposalNetwork(width, convs=2, least_side=8, sizes=1)
        convs = (ConvNormRelu(width, width, 3) for _ in range(4))
        self.box_network = nn.Sequential(
            *convs, nn.Flatten(), *_dense(POOLED**2 * width, 4 * width)
        )

    def make_levels(self, x: Tensor) -> list[Tensor]:
        levels = [level(x) for level in self.pyramid]
        return [*levels, levels[-1][:, ::2, ::2].contiguous()]  # The fifth only proposes.


class VitFrcnn(FasterRcnnHead):
    """Beal et al., arXiv 2012.09958: residual convolutions on the last map, and no pyramid."""

    finest_scale = 1

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = self.settings.head_width
        self.lateral = ConvNormRelu(channels_of(config, -1), width, 1)
        self.residuals = nn.ModuleList(
            nn.Sequential(
                ConvNormRelu(width, width, 3), Conv3x3(width, width, False), nn.LayerNorm(width)
            )
            for _ in range(4)
        )
        self.proposal_network = ProposalNetwork(width, convs=1, least_side=2, sizes=5)
        layers = *_dense(POOLED**2 * width, 4 * width), *_dense(4 * width, 4 * width)
        self.box_network = nn.Sequential(nn.Flatten(), *layers)

    def make_levels(self, x: Tensor) -> list[Tensor]:
        x = self.lateral(x)
        for residual in self.residuals:
            x = F.relu(x + residual(x)).to(x.dtype)
        return [x]


def stack_levels(levels: list[Tensor], grids: Grids, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Stack the levels into one tall map, and place each box in the level that suits its size.

    So one call of `roi_align` pools all regions, and the host needn't learn each one's level.
    Return the map (batch, channels, rows, columns), and the regions (batch x n, 5) in it.
    """
    boxes = boxes.nan_to_num()  # A NaN would make `roi_align` read outside the map.
    sides = box_area(boxes).sqrt()[..., None]
    framed, regions, top = [], boxes, 0
    for level, stride in zip(levels, grids.strides, strict=False):
        # RoIAlign repeats a map's edge for the samples just outside it. So does this frame.
        level = torch.cat([level[:, :1], level, level[:, -1:]], dim=1)
        level = torch.cat([level[:, :, :1], level, level[:, :, -1:]], dim=2)
        framed.append(
            F.pad(level.permute(0, 3, 1, 2), (0, levels[0].shape[2] + 2 - level.shape[2]))
        )
        x0, y0, x1, y1 = (boxes / stride + 1).unbind(dim=2)
        placed = torch.stack([x0, y0 + top, x1, y1 + top], dim=2)
        regions = placed.where(sides >= _LEAST_SIDE * stride, regions) if top else placed
        top += level.shape[1]
    images = torch.arange(boxes.shape[0], device=boxes.device, dtype=boxes.dtype)
    regions = torch.cat([images[:, None, None].expand_as(sides), regions], dim=2)
    return torch.cat(framed, dim=2).float().contiguous(), regions.flatten(0, 1)


def pool_regions(stacked: Tensor, regions: Tensor) -> Tensor:
    """Pool what `stack_levels` gives, to (batch x n, channels, POOLED, POOLED).

    A batch that is too large for one call is pooled in two halves.
    """
    images, channels = stacked.shape[:2]
    sizes = stacked.numel(), regions.shape[0] * channels * POOLED**2
    # The planner traces a huge batch, and an export one of any size. Both must see it whole.
    is_traced = isinstance(stacked, FakeTensor) or torch.compiler.is_exporting()
    if is_traced or max(sizes) <= _MOST_NUMBERS or images == 1:
        return roi_align(stacked, regions, POOLED, sampling_ratio=2, aligned=True)
    half = images // 2
    first, second = regions.tensor_split([half * (len(regions) // images)])
    second = torch.cat([second[:, :1] - half, second[:, 1:]], dim=1)
    return torch.cat([pool_regions(stacked[:half], first), pool_regions(stacked[half:], second)])


def weighted(deltas: Tensor, power: int = 1) -> Tensor:
    """Scale deltas to the second stage's units, where they are about 1. The power -1 undoes it."""
    return torch.cat([deltas[..., :2] * 10**power, deltas[..., 2:] * 5**power], dim=-1)


def _dense(inputs: int, outputs: int) -> list[nn.Module]:
    linear = nn.Linear(inputs, outputs)
    nn.init.kaiming_uniform_(linear.weight, a=1)
    nn.init.zeros_(linear.bias)
    return [linear, nn.ReLU()]
