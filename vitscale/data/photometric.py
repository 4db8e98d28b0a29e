"""What follows the crop and the flip: RandAugment, 3-Augment, colour jitter and erasing.

They are drawn apart from being applied, so that a worker or the device can apply the same draws.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from vitscale.config import AugmentConfig, DataConfig
from vitscale.config.model import Size
from vitscale.data.images import Box
from vitscale.data.transforms import random_box

Enhancer = Literal["Brightness", "Contrast", "Color"]

_ENHANCERS: list[Enhancer] = ["Brightness", "Contrast", "Color"]
_ERASE_SCALE = (0.02, 1 / 3)
_ERASE_RATIO = (0.3, 1 / 0.3)


class Operation(NamedTuple):
    """One of RandAugment's, by timm's name."""

    name: str
    arguments: tuple[Any, ...]
    function: Callable[..., Image.Image]


class Erasure(NamedTuple):
    box: Box
    noise: np.ndarray  # uint8, in the box's shape


class Draws(NamedTuple):
    """One sample's, in the order in which they apply."""

    operations: tuple[Operation, ...] = ()
    three_augment: Literal["grey", "solarise"] | float | None = None  # a number blurs by it
    jitter: tuple[tuple[Enhancer, float], ...] = ()
    erasure: Erasure | None = None


class Photometric:
    def __init__(self, config: AugmentConfig, data: DataConfig, size: Size) -> None:
        self.config = config
        self.data = data
        self.size = size
        self._rand_augment = self._recorder(config.rand_augment) if config.rand_augment else None

    def draw(self, rng: random.Random) -> Draws:
        config, most = self.config, self.config.color_jitter
        operations = self._rand_augment(rng) if self._rand_augment else ()
        one_of_three = _one_of_three(rng) if config.three_augment else None
        order = rng.sample(_ENHANCERS, len(_ENHANCERS)) if most else []
        jitter = tuple((enhancer, rng.uniform(1 - most, 1 + most)) for enhancer in order)
        erasure = self._erasure(rng) if rng.random() < config.erase else None
        return Draws(operations, one_of_three, jitter, erasure)

    def _erasure(self, rng: random.Random) -> Erasure | None:
        """Noise that is standard normal once normalised, as far as uint8 can hold it."""
        box = random_box(self.size[1], self.size[0], _ERASE_SCALE, _ERASE_RATIO, rng)
        if box is None:
            return None
        height, width = box[3] - box[1], box[2] - box[0]
        normal = np.random.default_rng(rng.getrandbits(64)).standard_normal((height, 3 * width))
        values = 255 * (np.tile(self.data.mean, width) + np.tile(self.data.std, width) * normal)
        return Erasure(box, values.round().clip(0, 255).astype(np.uint8).reshape(height, width, 3))

    def _recorder(self, policy: str) -> Callable[[random.Random], tuple[Operation, ...]]:
        """timm's RandAugment, with operations that note themselves where it passes the image."""
        from timm.data import auto_augment  # seconds to import

        settings = {
            "translate_const": int(min(self.size) * 0.45),
            "img_mean": fill_colour(self.data),
            "interpolation": Image.Resampling[self.data.interpolation.upper()],
        }
        transform = auto_augment.rand_augment_transform(policy, settings)
        for each in transform.ops:
            each.aug_fn = partial(_note, each.name, each.aug_fn)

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


def fill_colour(data: DataConfig) -> tuple[int, ...]:
    """Of what a rotation, a shear or a shift uncovers."""
    return tuple(min(255, round(255 * mean)) for mean in data.mean)


def apply_draws(pixels: np.ndarray, draws: Draws) -> np.ndarray:
    """With Pillow. `pixels` may be written over."""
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
    if draws.erasure:
        left, top, right, bottom = draws.erasure.box
        pixels[top:bottom, left:right] = draws.erasure.noise
    return pixels


def _one_of_three(rng: random.Random) -> Literal["grey", "solarise"] | float:
    match rng.randrange(3):
        case 0:
            return "grey"
        case 1:
            return "solarise"
        case _:
            return rng.uniform(0.1, 2.0)


def _note(
    name: str,
    function: Callable[..., Image.Image],
    earlier: tuple[Operation, ...],
    *arguments: Any,
    **options: Any,
) -> tuple[Operation, ...]:
    return *earlier, Operation(name, arguments, partial(function, **options))
