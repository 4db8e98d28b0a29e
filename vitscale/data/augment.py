"""Augmentation of one training image, decided by a seed alone."""

import math
import random
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

from vitscale.config import AugmentConfig, DataConfig
from vitscale.config.model import Size
from vitscale.data.decoding import Box, ChooseBox
from vitscale.data.images import cover, evaluation_pixels, flip, resize

Decode = Callable[[ChooseBox | None], Image.Image]  # one image, or a box of it

_ERASE_SCALE = (0.02, 1 / 3)
_ERASE_RATIO = (0.3, 1 / 0.3)


class Augmentation:
    def __init__(self, config: AugmentConfig, data: DataConfig, size: Size) -> None:
        self.config = config
        self.data = data
        self.size = size
        self.rand_augment = self._rand_augment(config.rand_augment) if config.rand_augment else None

    def __call__(self, decode: Decode, seed: int) -> np.ndarray:
        """-> uint8 (height, width, 3)"""
        rng = random.Random(seed)
        pixels = self._crop(decode, rng)
        if rng.random() < self.config.flip:
            pixels = flip(pixels)
        if self.rand_augment:
            pixels = np.array(self.rand_augment(Image.fromarray(pixels), rng))
        if self.config.three_augment:
            pixels = np.array(_three_augment(Image.fromarray(pixels), rng))
        if self.config.color_jitter:
            pixels = np.array(_jitter(Image.fromarray(pixels), self.config.color_jitter, rng))
        if rng.random() < self.config.erase:
            self._erase(pixels, rng)
        return pixels

    def _crop(self, decode: Decode, rng: random.Random) -> np.ndarray:
        data, scale, aspect = self.data, self.config.crop_scale, self.size[1] / self.size[0]
        if self.config.crop_padding is not None:
            return self._padded_crop(decode(None), self.config.crop_padding, rng)
        if scale is None:
            return evaluation_pixels(decode(None), self.size, data)
        ratio = aspect * self.config.crop_ratio[0], aspect * self.config.crop_ratio[1]
        crop = decode(lambda w, h: random_box(w, h, scale, ratio, rng) or _widest_box(w, h, ratio))
        return resize(crop, self.size, data.interpolation)

    def _padded_crop(self, image: Image.Image, padding: int, rng: random.Random) -> np.ndarray:
        pixels = cover(image, self.size, self.data.interpolation)
        pixels = np.pad(pixels, ((padding, padding), (padding, padding), (0, 0)), "reflect")
        top, left = (rng.randint(0, pixels.shape[axis] - self.size[axis]) for axis in (0, 1))
        return pixels[top : top + self.size[0], left : left + self.size[1]]

    def _erase(self, pixels: np.ndarray, rng: random.Random) -> None:
        """Noise that is standard normal once normalised, as far as uint8 can hold it."""
        if box := random_box(self.size[1], self.size[0], _ERASE_SCALE, _ERASE_RATIO, rng):
            left, top, right, bottom = box
            region = pixels[top:bottom, left:right]
            noise = np.random.default_rng(rng.getrandbits(64))
            values = 255 * noise.normal(self.data.mean, self.data.std, region.shape)
            region[...] = values.round().clip(0, 255)

    def _rand_augment(self, policy: str) -> Callable[[Image.Image, random.Random], Image.Image]:
        from timm.data import auto_augment  # seconds to import

        settings = {
            "translate_const": int(min(self.size) * 0.45),
            "img_mean": tuple(min(255, round(255 * mean)) for mean in self.data.mean),
            "interpolation": Image.Resampling[self.data.interpolation.upper()],
        }
        transform = auto_augment.rand_augment_transform(policy, settings)

        def seeded(image: Image.Image, rng: random.Random) -> Image.Image:
            # timm draws from the global generators. The threads that fetch remote shards draw from
            # Python's as well, so timm is lent one of its own.
            auto_augment.random = random.Random(rng.getrandbits(64))
            np.random.seed(rng.getrandbits(32))
            try:
                return transform(image)
            finally:
                auto_augment.random = random

        return seeded


def _three_augment(image: Image.Image, rng: random.Random) -> Image.Image:
    match rng.randrange(3):
        case 0:
            return image.convert("L").convert("RGB")
        case 1:
            return ImageOps.solarize(image)
        case _:
            return image.filter(ImageFilter.GaussianBlur(rng.uniform(0.1, 2.0)))


def _jitter(image: Image.Image, most: float, rng: random.Random) -> Image.Image:
    enhancers = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]
    for enhancer in rng.sample(enhancers, len(enhancers)):
        image = enhancer(image).enhance(rng.uniform(1 - most, 1 + most))
    return image


def random_box(
    width: int,
    height: int,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    rng: random.Random,
) -> Box | None:
    """The Inception crop: a share of the area and a log-uniform aspect, given ten tries to fit."""
    for _ in range(10):
        area = width * height * rng.uniform(*scale)
        aspect = math.exp(rng.uniform(math.log(ratio[0]), math.log(ratio[1])))
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = rng.randint(0, width - w), rng.randint(0, height - h)
            return left, top, left + w, top + h
    return None


def _widest_box(width: int, height: int, ratio: tuple[float, float]) -> Box:
    w = max(1, min(width, round(height * ratio[1])))
    h = max(1, min(height, round(width / ratio[0])))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h
