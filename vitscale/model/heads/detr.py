"""DETR's head (Carion et al., arXiv 2005.12872): a transformer whose queries each find one object.

Boxes are a centre, a width and a height, as fractions of the whole input.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_convert

from vitscale.config import ModelConfig
from vitscale.config.built_in import DetrHeadSettings
from vitscale.config.model import Size
from vitscale.model.dropout import Dropout, Noise, draw_noise
from vitscale.model.heads.detection import DetectionHead, Detections
from vitscale.model.heads.layers import channels_of
from vitscale.model.sdpa import fused_attention, split_heads
from vitscale.rng import RandomKey

_HEAD_WIDTH, _MLP_RATIO = 32, 8

Kernels = tuple[str, tuple[str, ...]]  # model.attention, and the kernels that are ruled out


class QueryPredictions(NamedTuple):
    logits: Tensor  # (layers, batch, queries, classes + 1). The last is "no object".
    boxes: Tensor  # (layers, batch, queries, 4)


class Attention(nn.Module):
    """Attention whose queries and keys have their positions added, and whose values don't."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.proj = (nn.Linear(width, width) for _ in range(4))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, kernels: Kernels) -> Tensor:
        heads = queries.shape[2] // _HEAD_WIDTH
        parts = self.q(queries), self.k(keys), self.v(values)
        q, k, v = (split_heads(part, heads) for part in parts)
        return self.proj(fused_attention(q, k, v, None, *kernels))


class Layer(nn.Module):
    """A layer with its norms after the sums. A decoder's attends to the image too."""

    def __init__(self, width: int, dropout: float, decodes: bool) -> None:
        super().__init__()
        self.attn, self.attn_norm = Attention(width), nn.LayerNorm(width)
        if decodes:
            self.cross_attn, self.cross_norm = Attention(width), nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, _MLP_RATIO * width)
        self.fc2 = nn.Linear(_MLP_RATIO * width, width)
        self.mlp_norm, self.drop = nn.LayerNorm(width), Dropout(dropout)
        self.dropped_widths = [width, width, _MLP_RATIO * width, width]
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.xavier_uniform_(weight)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        image: tuple[Tensor, Tensor] | None,  # its keys and values
        noise: Noise | None,
        kernels: Kernels,
    ) -> Tensor:
        noises: list[Noise | None] = [None] * 4
        if noise is not None:
            noises = [
                Noise(noise.tokens, part) for part in noise.channels.split(self.dropped_widths)
            ]
        placed = x + positions
        x = self.attn_norm(x + self.drop(self.attn(placed, placed, x, kernels), noises[0]))
        if image is not None:
            attended = self.cross_attn(x + positions, *image, kernels)
            x = self.cross_norm(x + self.drop(attended, noises[1]))
        hidden = self.drop(F.relu(self.fc1(x)), noises[2])
        return self.mlp_norm(x + self.drop(self.fc2(hidden), noises[3]))


class DetrHead(DetectionHead):
    Settings = DetrHeadSettings
    objective = "detr"
    class_layers = ("classifier",)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        settings, width, self.kernel = self.settings, self.settings.head_width, config.attention
        self.project = nn.Linear(channels_of(config, -1), width)
        self.queries = nn.Parameter(nn.init.normal_(torch.empty(settings.queries, width)))
        layer = partial(Layer, width, settings.head_dropout)
        self.encoder = nn.ModuleList(layer(decodes=False) for _ in range(settings.encoder_layers))
        self.decoder = nn.ModuleList(layer(decodes=True) for _ in range(settings.decoder_layers))
        self.decoder_norm = nn.LayerNorm(width)
        self.classifier = nn.Linear(width, config.classes + 1)
        self.box_mlp = nn.Sequential(
            nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.regressor = nn.Linear(width, 4)

    def forward(self, maps: list[Tensor], size: Size) -> Detections:
        return self.detections(self.of_queries(maps, None, every_layer=False), size)

    def of_queries(
        self, maps: list[Tensor], key: RandomKey | None, every_layer: bool = True
    ) -> QueryPredictions:
        """Predict after each decoder layer, or only the last. `key` decides the dropout."""
        (features,) = maps
        x = self.project(features.flatten(2).mT)
        # Under autocast the matmuls give bf16, but the tokens between layers stay in fp32.
        matmul_type, token_type = x.dtype, self.decoder_norm.weight.dtype
        x = x.to(token_type)
        positions = sine_positions(features.shape[2], features.shape[3], x.shape[2], x.device)
        positions = positions.to(token_type)
        x = self._run(self.encoder, x, positions, None, key and key.fork("encoder"))[-1]

        # All decoder layers share these two, so they are rounded and kept only once.
        image = (x + positions).to(matmul_type), x.to(matmul_type)
        # The decoder starts from zeros. These have a gradient, so all its layers share one graph.
        empty = (0 * self.queries).repeat(x.shape[0], 1, 1)
        outputs = self._run(self.decoder, empty, self.queries, image, key and key.fork("decoder"))
        return self.tuned(DetrHead._predict)(self, outputs[1:] if every_layer else outputs[-1:])

    def detections(self, predicted: QueryPredictions, size: Size) -> Detections:
        scores, classes = predicted.logits[-1].softmax(dim=2)[:, :, :-1].max(dim=2)
        return Detections(
            scaled(box_convert(predicted.boxes[-1], "cxcywh", "xyxy"), size), scores, classes
        )

    def _run(
        self, layers: Any, x: Tensor, positions: Tensor, image: Any, key: RandomKey | None
    ) -> list[Tensor]:
        """Return the input, and then each layer's output."""
        noises: list[Noise | None] = [None] * len(layers)
        if self.training and self.settings.head_dropout and layers:
            tokens, channels = draw_noise(key, x, [sum(each.dropped_widths) for each in layers])
            noises = [Noise(tokens, part) for part in channels]
        outputs, kernels = [x], (self.kernel, self.failed_kernels)
        for layer, noise in zip(layers, noises, strict=True):
            outputs.append(
                self.tuned(Layer.forward)(layer, outputs[-1], positions, image, noise, kernels)
            )
        return outputs

    def _predict(self, outputs: list[Tensor]) -> QueryPredictions:
        x = self.decoder_norm(torch.stack(outputs))
        hidden, last = self.box_mlp(x).float(), self.regressor
        # In bf16, a coordinate would be off by up to a pixel in 500.
        with torch.autocast(x.device.type, enabled=False):
            boxes = F.linear(hidden, last.weight.float(), last.bias.float()).sigmoid()
        return QueryPredictions(self.classifier(x).float(), boxes)


def sine_positions(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    """Return (rows x columns, width): sines and cosines in turn, of the row and then the column."""
    periods = 10_000 ** (torch.arange(width // 4, device=device) / (width // 4))
    axes = []
    for side in rows, columns:
        angles = torch.arange(1, side + 1, device=device)[:, None] * (2 * math.pi / side) / periods
        axes.append(torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1))
    return torch.cat(torch.broadcast_tensors(axes[0][:, None], axes[1]), dim=2).flatten(0, 1)


def scaled(boxes: Tensor, size: tuple[float, float]) -> Tensor:
    """Multiply the boxes' vertical numbers by `size[0]`, and the horizontal ones by `size[1]`."""
    return torch.stack([boxes[..., n] * size[1 - n % 2] for n in range(4)], dim=-1)
