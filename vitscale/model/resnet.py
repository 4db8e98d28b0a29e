"""timm's ResNets with standardised convolutions and GroupNorm: a hybrid's stem, and BiT."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from timm.layers import GroupNormAct, StdConv2d, StdConv2dSame
from timm.models.resnetv2 import Bottleneck, PreActBottleneck, ResNetStage, create_resnetv2_stem
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from vitscale.config import ModelConfig
from vitscale.config.model import Recompute
from vitscale.model.heads.base import new_head
from vitscale.model.network import Network, Output, Unit
from vitscale.rng import RandomKey

_NORM = partial(GroupNormAct, num_groups=32)


class _Recomputable(Unit):
    """A mixin that makes one of timm's bottlenecks a Unit, which can be recomputed."""

    def __init__(self, *sizes: int, recompute: Recompute, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.recompute = recompute

    def forward(self, x: Tensor) -> Tensor:
        if self.recompute == "none" or not torch.is_grad_enabled():
            return super().forward(x)
        return checkpoint(super().forward, x, use_reentrant=False, preserve_rng_state=False)


class _NormAfter(_Recomputable, Bottleneck):
    pass


class _NormBefore(_Recomputable, PreActBottleneck):
    pass


def create_body(config: ModelConfig) -> nn.Sequential:
    """Build the stem and stages, which map images to (batch, channels, rows, columns)."""
    conv = partial(StdConv2d if config.is_resnet else StdConv2dSame, eps=1e-8)
    layers = {"conv_layer": conv, "norm_layer": _NORM}
    unit = partial(
        _NormBefore if config.is_resnet else _NormAfter,
        recompute="full" if config.recomputes else "none",
    )
    channels = config.resnet_channels
    stem_type = "fixed" if config.is_resnet else "same"
    stem = create_resnetv2_stem(3, channels[0], stem_type, preact=config.is_resnet, **layers)
    stages = (
        ResNetStage(*channels[i : i + 2], 2 if i else 1, 1, units, block_fn=unit, **layers)
        for i, units in enumerate(config.resnet_stages)
    )
    body = nn.Sequential(OrderedDict(stem=stem, stages=nn.Sequential(*stages)))
    for module in body.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return body


class ResNet(Network):
    """The paper's baseline (Kolesnikov et al., arXiv 1912.11370): timm's `resnetv2_*_bit`."""

    blocks_name, after_blocks = "stages", ("norm", "head")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.stem, self.stages = create_body(config)
        self.norm = _NORM(config.features)
        self.head: Any = new_head(config) if config.head else self._new_head()
        if config.has_classifier:
            std = 0.01 if config.initialisation == "normal" else 0.0
            nn.init.normal_(self.classifier.weight, std=std)
            nn.init.zeros_(self.classifier.bias)
        self._freeze()

    @property
    def classifier(self) -> Any:
        return self.head.fc

    def forward(
        self, images: Tensor, key: RandomKey | None = None, output: Output = "logits"
    ) -> Tensor:
        """Map normalised images (batch, 3, height, width) to logits, or to another `output`."""
        if output == "logits" and self.config.head:
            return self.head(self.maps_for_head(images), images.shape[2:])
        maps = self.forward_features(images)
        if output == "tokens":
            return maps.flatten(2).transpose(1, 2)
        return self.forward_head(maps, pre_logits=output != "logits")

    def forward_features(self, images: Tensor) -> Tensor:
        """Return the feature map after the final norm (batch, channels, rows, columns)."""
        self.config_for(images)  # This checks the images' shape.
        return self.norm(self.stages(self.stem(images)))

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        self._refuse_pooled_logits(pre_logits)
        pooled = x.mean(dim=(2, 3), keepdim=True)
        return (pooled if pre_logits else self.head(pooled)).flatten(1)

    def feature_maps(
        self, images: Tensor, blocks: Sequence[int] = (-1,), *, key: RandomKey | None = None
    ) -> list[Tensor]:
        """Return the chosen stages' outputs (batch, channels, rows, columns)."""
        wanted, maps = self._layers_among(blocks), [self.stem(images)]
        for stage in list(self.stages.children())[: max(wanted) + 1]:
            maps.append(stage(maps[-1]))
        return [maps[1 + stage] for stage in wanted]

    def maps_for_head(self, images: Tensor, key: RandomKey | None = None) -> list[Tensor]:
        return self.feature_maps(images, self.head.blocks)

    def _new_head(self) -> nn.Module:
        head, config = nn.Sequential(), self.config
        if config.classes:
            head.add_module("fc", nn.Conv2d(config.features, config.classes, 1))
        return head
