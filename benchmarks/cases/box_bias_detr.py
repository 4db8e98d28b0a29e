"""Plain-DETR's decoder (Lin et al., arXiv 2308.01904) as a plug-in, to compare with detect/small.

The map proposes first boxes, and each layer moves them. A bias steers a query's attention by its
box. In training, further queries are matched to six copies of each object.
"""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert, generalized_box_iou, sigmoid_focal_loss

import vitscale
from vitscale.model.heads.box_ops import deltas_between, moved, take
from vitscale.model.heads.detr import sine_positions
from vitscale.model.heads.pyramid import Grids
from vitscale.model.sdpa import split_heads
from vitscale.objectives.detection import CountedDetection, Objects, paired_giou
from vitscale.objectives.matching import UNMATCHED, match

WIDTH, HEADS, LAYERS, COPIES = 256, 8, 6, 6
QUERIES, EXTRA_QUERIES = 100, 1500  # A small map has fewer extra ones, a query for each patch.


def mlp(*sizes: int) -> nn.Sequential:
    pairs = ((nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(sizes))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))[:-1]


class Predictor(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.norm, self.classifier = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, classes)
        self.regressor = mlp(WIDTH, WIDTH, WIDTH, 4)
        nn.init.constant_(self.classifier.bias, -math.log(99))
        for parameter in self.regressor[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, the deltas, and the boxes that those move."""
        x = self.norm(x)
        return self.classifier(x).float(), self.regressor(x).float(), boxes


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(8))
        self.biases = nn.ModuleList(mlp(2, 512, HEADS) for _ in "xy")
        self.mlp = mlp(WIDTH, 2048, WIDTH)

    def attend(self, first: int, inputs: tuple[Tensor, ...], bias: Tensor) -> Tensor:
        *projections, output = self.linears[first : first + 4]
        q, k, v = (split_heads(f(x), HEADS) for f, x in zip(projections, inputs, strict=True))
        return output(F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2))

    def forward(self, x, positions, boxes, image, lines) -> Tensor:
        is_extra = torch.arange(x.shape[1], device=x.device) >= QUERIES
        y = self.norms[0](x)
        x = x + self.attend(0, (y + positions, y + positions, y), is_extra == is_extra[:, None])
        across, down = (
            self.biases[axis](boxes[:, :, None, axis::2] - lines[axis][:, None]) for axis in (0, 1)
        )
        bias = (down[:, :, :, None] + across[:, :, None]).flatten(2, 3).permute(0, 3, 1, 2)
        x = x + self.attend(4, (self.norms[1](x) + positions, *image), bias)
        return x + self.mlp(self.norms[2](x))


@vitscale.register("box_bias_detr")
class Head(vitscale.DetectionHead):
    objective = "box_bias_detr"

    def __init__(self, config) -> None:
        super().__init__(config)
        self.stride = config.patch_size
        self.project = nn.Sequential(nn.Linear(config.width, WIDTH), nn.LayerNorm(WIDTH))
        self.proposer, self.place = (
            Predictor(1),
            nn.Sequential(mlp(512, WIDTH), nn.LayerNorm(WIDTH)),
        )
        self.queries = nn.Parameter(torch.randn(QUERIES + EXTRA_QUERIES, WIDTH))
        self.layers = nn.ModuleList(Layer() for _ in range(LAYERS))
        self.predictors = nn.ModuleList(Predictor(config.classes) for _ in range(LAYERS))

    def stages(self, maps: list[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the map's proposals, and then each layer's prediction."""
        (rows, columns), x = maps[0].shape[2:], self.project(maps[0].flatten(2).mT)
        image = x + sine_positions(rows, columns, WIDTH, x.device), x
        squares = Grids(((rows, columns),), (self.stride,)).squares(3, x.device)
        stages = [self.proposer(x, squares.expand(len(x), -1, -1))]
        count = min(x.shape[1], QUERIES + EXTRA_QUERIES * self.training)
        best = stages[0][0][..., 0].topk(count).indices
        boxes = take(moved(squares, stages[0][1]), best).detach()
        periods = 10_000 ** (torch.arange(64, device=x.device) / 64)
        angles = (box_convert(boxes, "xyxy", "cxcywh")[..., None] / self.stride / periods).flatten(
            2
        )
        positions = self.place(torch.cat([angles.sin(), angles.cos()], dim=2))
        lines = [(torch.arange(n, device=x.device) + 0.5) * self.stride for n in (columns, rows)]
        x = self.queries[:count].expand(len(x), -1, -1)
        for layer, predictor in zip(self.layers, self.predictors, strict=True):
            x = layer(x, positions, boxes.detach(), image, lines)
            stages.append(predictor(x, boxes))  # Its gradient reaches the last layer's box too.
            boxes = moved(boxes.detach(), stages[-1][1])
        return stages

    def detections(self, logits: Tensor, deltas: Tensor, boxes: Tensor) -> vitscale.Detections:
        scores, pairs = logits.sigmoid().flatten(1).topk(min(QUERIES, logits.shape[1]))
        classes = logits.shape[2]
        return vitscale.Detections(
            take(moved(boxes, deltas), pairs // classes), scores, pairs % classes
        )

    def forward(self, maps: list[Tensor], size: tuple[int, int]) -> vitscale.Detections:
        return self.detections(*self.stages(maps)[-1])


@vitscale.register("box_bias_detr")
class Objective(CountedDetection):
    def score(self, images, batch, key) -> vitscale.Scores:
        head, objects = self.model.head, Objects.of(batch)
        proposals, *layers = head.stages(self.model.maps_for_head(images, key))
        copies = Objects(*(torch.cat([each] * COPIES, dim=1) for each in objects))
        losses = set_loss(*proposals, objects._replace(classes=0 * objects.classes))
        for layer in layers:
            losses = losses + set_loss(*(each[:, :QUERIES] for each in layer), objects)
            if layer[0].shape[1] > QUERIES:
                losses = losses + set_loss(*(each[:, QUERIES:] for each in layer), copies) / COPIES
        found = None if self.training else head.detections(*layers[-1])
        return vitscale.Scores(losses / self.count_for(batch).nonzero, found)


def set_loss(logits: Tensor, deltas: Tensor, before: Tensor, objects: Objects) -> Tensor:
    """Match by, and then sum, 2 x the focal loss, the deltas' L1 and 2 x the GIoU loss."""
    boxes = moved(before, deltas)
    with torch.no_grad():
        own = logits.gather(2, objects.classes[:, None].expand(-1, logits.shape[1], -1))
        costs = 2 * (sigmoid_focal_loss(own, own * 0 + 1) - sigmoid_focal_loss(own, own * 0))
        costs += (
            (deltas[:, :, None] - deltas_between(before[:, :, None], objects.boxes[:, None]))
            .abs()
            .sum(3)
        )
        costs -= 2 * generalized_box_iou(boxes, objects.boxes)
        slots = torch.from_numpy(match(costs, objects.is_object)).to(logits.device)
    is_matched, slots = slots != UNMATCHED, slots.clamp(min=0)
    wanted = F.one_hot(take(objects.classes, slots), logits.shape[2]) * is_matched[..., None]
    targets = take(objects.boxes, slots)
    of_boxes = (deltas - deltas_between(before, targets)).abs().sum(2) + 2 * (
        1 - paired_giou(boxes, targets)
    )
    return 2 * sigmoid_focal_loss(logits, wanted.float()).sum(dim=(1, 2)) + (
        of_boxes * is_matched
    ).sum(1)
