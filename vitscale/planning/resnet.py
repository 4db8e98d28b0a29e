"""A ResNet's sizes, for one image. It mirrors model/resnet.py."""

from collections.abc import Iterator
from typing import NamedTuple

from vitscale.config import ModelConfig


class Part(NamedTuple):
    """The root, or one residual unit."""

    layer: int  # as `ModelConfig.layer_of` counts
    kernels: int  # the weights of its convolutions
    norms: int  # the channels of its GroupNorms
    products: int  # multiply-adds
    inputs: int  # this and the rest count activations
    normalised: int
    activated: int
    others: int  # padded copies
    places: int = 0  # those that max pooling chose

    @property
    def is_unit(self) -> bool:
        return not self.places


def parts_of(model: ModelConfig) -> Iterator[Part]:
    if not model.resnet_stages:
        return
    channels, norm_first = model.resnet_channels, model.is_resnet

    def area(stride: int) -> int:
        height, width = (-(-side // stride) for side in model.input_size)
        return height * width

    kernels, maps = 3 * 49 * channels[0], channels[0] * area(2)
    yield Part(
        layer=0,
        kernels=kernels,
        norms=0 if norm_first else channels[0],
        products=kernels * area(2),
        inputs=3 * area(1),
        normalised=0 if norm_first else maps,
        activated=0 if norm_first else maps,
        others=3 * area(1) + maps,
        places=channels[0] * area(4),
    )

    for stage, units in enumerate(model.resnet_stages):
        for unit in range(units):
            outputs, middle = channels[stage + 1], channels[stage + 1] // 4
            inputs, after = outputs if unit else channels[stage], area(4 << stage)
            is_strided = stage > 0 and unit == 0
            before = area(2 << stage) if is_strided else after
            shortcut = 0 if unit else outputs
            first, rest = inputs * middle, middle * (9 * middle + outputs) + inputs * shortcut
            inner = middle * (before + after)
            activated = inner + (inputs * before if norm_first else outputs * after)
            yield Part(
                layer=stage + 1 if norm_first else 0,
                kernels=first + rest,
                norms=2 * middle + (inputs if norm_first else outputs + shortcut),
                products=first * before + rest * after,
                inputs=inputs * before,
                normalised=activated + (0 if norm_first else shortcut * after),
                activated=activated,
                others=middle * before if is_strided and not norm_first else 0,
            )


def trained_parts(model: ModelConfig) -> list[Part]:
    return [part for part in parts_of(model) if model.trains_layer(part.layer)]
