"""A dense one-stage detector: every point of a small pyramid gives class scores and one box.

It has no anchors, as in FCOS (Tian et al., arXiv 1904.01355). A score is trained to tell how well
its box fits too, so there is no branch for centre-ness.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitscale.config import ModelConfig
from vitscale.config.built_in import PyramidHeadSettings
from vitscale.config.model import Size
from vitscale.model.heads.box_ops import best_detections, moved
from vitscale.model.heads.detection import DetectionHead, Detections
from vitscale.model.heads.layers import (
    ConvNormRelu,
    channels_last,
    channels_of,
    new_classifier,
    scaled_blocks,
)
from vitscale.model.heads.pyramid import Grids, Level, stride_of

_SCALES = 2, 1, 0.5
_FIRST_SIDE = 4  # An untrained point predicts a square of this many strides.
_FIRST_PROBABILITY = 0.01  # Objects are rare, so the scores start low.
_LEAST_SCORE = 0.001


class PointPredictions(NamedTuple):
    logits: Tensor  # (batch, points, classes)
    boxes: Tensor  # (batch, points, 4)
    grids: Grids


class OneStageHead(DetectionHead):
    """Joins the maps of four blocks, since the earlier ones know edges better than the last."""

    Settings = PyramidHeadSettings
    objective = "one_stage"
    class_layers = ("classifier.2",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        if not config.is_resnet:
            self.blocks = list(dict.fromkeys(scaled_blocks((5, 11, 17, 23), config)))
        width, self.stride = self.settings.head_width, stride_of(config)
        channels = sum(channels_of(config, block) for block in self.blocks)
        self.join = ConvNormRelu(channels, 4 * width, 1)
        self.levels: Any = nn.ModuleList(Level(4 * width, width, scale) for scale in _SCALES)

        def tower(outputs: int) -> Any:
            convs = (ConvNormRelu(width, width, 3) for _ in range(2))
            return nn.Sequential(*convs, new_classifier(nn.Linear(width, outputs)))

        self.classifier, self.regressor = tower(config.classes), tower(4)
        nn.init.constant_(self.classifier[-1].bias, -math.log(1 / _FIRST_PROBABILITY - 1))

    def forward(self, maps: list[Tensor], size: Size) -> Detections:
        return self.detections(self.at_points(maps), size)

    def at_points(self, maps: list[Tensor]) -> PointPredictions:
        return self.tuned(OneStageHead._at_points)(self, channels_last(maps))

    def detections(self, predicted: PointPredictions, size: Size) -> Detections:
        boxes, scores = predicted.boxes[:, :, None], predicted.logits.float().sigmoid()
        limits = _LEAST_SCORE, self.settings.nms_iou, self.settings.max_detections
        return best_detections(boxes, scores, size, *limits)

    def _at_points(self, maps: list[Tensor]) -> PointPredictions:
        joined = self.join(torch.cat(maps, dim=3))
        levels = [level(joined) for level in self.levels]
        logits, deltas = (
            torch.cat([tower(x).flatten(1, 2) for x in levels], dim=1)
            for tower in (self.classifier, self.regressor)
        )
        grids = Grids.of(levels, self.stride / _SCALES[0])
        squares = grids.squares(_FIRST_SIDE, deltas.device)
        return PointPredictions(logits, moved(squares, deltas.float()), grids)
