"""Photometric augmentation: RandAugment, 3-Augment, jitter, DINO's distortions and erasing.

Drawing is separate from applying, so that a worker or the device can apply the same draws.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch import Tensor

from vitscale.config import AugmentConfig, DataConfig
from vitscale.config.model import Size
from vitscale.data.pipeline.transforms import fill_colour, random_box
from vitscale.data.sample import Box

Enhancer = Literal["Brightness", "Contrast", "Color"]

_ENHANCERS: list[Enhancer] = ["Brightness", "Contrast", "Color"]
_ERASE_SCALE = (0.02, 1 / 3)
_ERASE_RATIO = (0.3, 1 / 0.3)


class Operation(NamedTuple):
    """One of RandAugment's operations, under timm's name."""

    name: str
    arguments: tuple[Any, ...]
    function: Callable[..., Image.Image]


class Erasure(NamedTuple):
    box: Box
    noise: np.ndarray  # It is uint8, in the box's shape.


class Distortion(NamedTuple):
    """DINO's distortions, in the order in which they are applied."""

    hue: float = 0.0
    grey: bool = False
    blur: float = 0.0
    solarise: bool = False


class Draws(NamedTuple):
    """One sample's photometric augmentation, in the order in which it is applied."""

    operations: tuple[Operation, ...] = ()
    three_augment: Literal["grey", "solarise"] | float | None = None  # A number is a blur radius.
    jitter: tuple[tuple[Enhancer, float], ...] = ()
    distortion: Distortion = Distortion()
    erasure: Erasure | None = None


class Photometric:
    """Draws photometric augmentation. Checkpoints rely on the draws and their order."""

    def __init__(self, config: AugmentConfig, data: DataConfig, size: Size) -> None:
        self.config = config
        self.data = data
        self.size = size
        self._rand_augment = self._recorder(config.rand_augment) if config.rand_augment else None

    def draw(self, rng: random.Random) -> Draws:
        config = self.config
        operations = self._rand_augment(rng) if self._rand_augment else ()
        one_of_three = _one_of_three(rng) if config.three_augment else None
        is_jittered = config.jitter_probability == 1 or rng.random() < config.jitter_probability
        order = rng.sample(_ENHANCERS, len(_ENHANCERS)) if config.jitters and is_jittered else []
        most = dict.fromkeys(_ENHANCERS, config.color_jitter)
        if config.saturation_jitter is not None:
            most["Color"] = config.saturation_jitter
        jitter = tuple((name, rng.uniform(1 - most[name], 1 + most[name])) for name in order)
        distortion = self._distortion(rng, is_jittered) if config.distorts else Distortion()
        erasure = self._erasure(rng) if rng.random() < config.erase else None
        return Draws(operations, one_of_three, jitter, distortion, erasure)

    def _distortion(self, rng: random.Random, is_jittered: bool) -> Distortion:
        config = self.config
        return Distortion(
            hue=rng.uniform(-config.hue_jitter, config.hue_jitter) * is_jittered,
            grey=rng.random() < config.grey,
            blur=rng.uniform(0.1, config.blur_radius) * (rng.random() < config.blur),
            solarise=rng.random() < config.solarise,
        )

    def _erasure(self, rng: random.Random) -> Erasure | None:
        """Draw a box of noise that is standard normal once normalised, as far as uint8 allows."""
        box = random_box(self.size[1], self.size[0], _ERASE_SCALE, _ERASE_RATIO, rng)
        if box is None:
            return None
        height, width = box[3] - box[1], box[2] - box[0]
        normal = np.random.default_rng(rng.getrandbits(64)).standard_normal((height, 3 * width))
        values = 255 * (np.tile(self.data.mean, width) + np.tile(self.data.std, width) * normal)
        return Erasure(box, values.round().clip(0, 255).astype(np.uint8).reshape(height, width, 3))

    def _recorder(self, policy: str) -> Callable[[random.Random], tuple[Operation, ...]]:
        """Return timm's RandAugment, patched to record its operations instead of applying them."""
        from timm.data import auto_augment  # This takes seconds to import.

        settings = {
            "translate_const": int(min(self.size) * 0.45),
            "img_mean": fill_colour(self.data),
            "interpolation": Image.Resampling[self.data.interpolation.upper()],
        }
        transform = auto_augment.rand_augment_transform(policy, settings)
        for operation in transform.ops:
            operation.aug_fn = partial(_record, operation.name, operation.aug_fn)

        def seeded(rng: random.Random) -> tuple[Operation, ...]:
            # timm draws from the global generators. The threads that fetch remote shards draw from
            # Python's as well, so timm is lent one of its own.
            auto_augment.random = random.Random(rng.getrandbits(64))
            np.random.seed(rng.getrandbits(32))
            try:
                return transform(())
            finally:
                auto_augment.random = random

        return seeded


def apply_draws(pixels: np.ndarray, draws: Draws) -> np.ndarray:
    """Apply the draws on the CPU, with Pillow. `pixels` may be overwritten."""
    if draws.operations or draws.three_augment or draws.jitter:
        image = Image.fromarray(pixels)
        for operation in draws.operations:
            image = operation.function(image, *operation.arguments)
        if draws.three_augment == "grey":
            image = image.convert("L").convert("RGB")
        elif draws.three_augment == "solarise":
            image = ImageOps.solarize(image)
        elif draws.three_augment:
            image = image.filter(ImageFilter.GaussianBlur(draws.three_augment))
        for enhancer, factor in draws.jitter:
            image = getattr(ImageEnhance, enhancer)(image).enhance(factor)
        pixels = np.array(image)
    hue, is_grey, blur, is_solarised = draws.distortion
    if hue and not (pixels[..., :2] == pixels[..., 1:]).all():
        pixels = turn_hue(torch.from_numpy(pixels.copy()), torch.tensor(hue)).numpy()
    if is_grey or blur or is_solarised:
        image = Image.fromarray(pixels)
        image = image.convert("L").convert("RGB") if is_grey else image
        image = image.filter(ImageFilter.GaussianBlur(blur)) if blur else image
        pixels = np.array(ImageOps.solarize(image) if is_solarised else image)
    if draws.erasure:
        left, top, right, bottom = draws.erasure.box
        pixels[top:bottom, left:right] = draws.erasure.noise
    return pixels


def turn_hue(pixels: Tensor, turns: Tensor) -> Tensor:
    """Rotate the hue of uint8 (..., 3). Pillow's HSV would round the hue to 8 bits."""
    red, green, blue = pixels.float().split(1, dim=-1)
    value = red.maximum(green).maximum(blue)
    chroma = value - red.minimum(green).minimum(blue)
    of_others = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(value == red, green - blue, of_others) / chroma.clamp(min=1) + 6 * turns
    sectors = (sixths + torch.arange(5, 0, -2, device=pixels.device)) % 6
    return (value - chroma * sectors.minimum(4 - sectors).clamp(0, 1) + 0.5).byte()


def _one_of_three(rng: random.Random) -> Literal["grey", "solarise"] | float:
    match rng.randrange(3):
        case 0:
            return "grey"
        case 1:
            return "solarise"
        case _:
            return rng.uniform(0.1, 2.0)


def _record(
    name: str,
    function: Callable[..., Image.Image],
    earlier: tuple[Operation, ...],
    *arguments: Any,
    **options: Any,
) -> tuple[Operation, ...]:
    return *earlier, Operation(name, arguments, partial(function, **options))
