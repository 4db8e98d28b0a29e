"""The views of one training image, each decided by its seed alone."""

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vitscale.config import AugmentConfig, DataConfig
from vitscale.config.model import Size
from vitscale.data.crops import random_box, random_box_by_height, widest_box
from vitscale.data.decoding import Box, decode, decode_boxes
from vitscale.data.images import cover, evaluation_pixels, flip, resize
from vitscale.data.photometric import Draws, Photometric, apply_draws


class View(NamedTuple):
    pixels: np.ndarray  # uint8 (height, width, 3), cropped and flipped
    draws: Draws  # what is still to be done to them


class Augmentation:
    def __init__(self, config: AugmentConfig, data: DataConfig, size: Size) -> None:
        self.config = config
        self.data = data
        self.size = size
        self._photometric = Photometric(config, data, size)

    def __call__(self, encoded: bytes, seed: int) -> np.ndarray:
        """One finished view."""
        return apply_draws(*self.views(encoded, [seed])[0])

    def views(self, encoded: bytes, seeds: Sequence[int]) -> list[View]:
        """From one decode."""
        rngs, views = list(map(random.Random, seeds)), []
        for pixels, rng in zip(self._crops(encoded, rngs), rngs, strict=True):
            is_flipped = rng.random() < self.config.flip
            views.append(View(flip(pixels) if is_flipped else pixels, self._photometric.draw(rng)))
        return views

    def _crops(self, encoded: bytes, rngs: list[random.Random]) -> list[np.ndarray]:
        data, size, least = self.data, self.size, self.data.decode_side
        if (padding := self.config.crop_padding) is not None:
            whole = cover(decode(encoded, least), size, data.interpolation)
            whole = np.pad(whole, ((padding, padding), (padding, padding), (0, 0)), "reflect")
            return [self._window(whole, rng) for rng in rngs]
        if self.config.crop_scale is None:
            centre = evaluation_pixels(decode(encoded, least), size, data)
            return [centre.copy() for _ in rngs]
        crops = decode_boxes(encoded, lambda w, h: [self._box(w, h, rng) for rng in rngs], least)
        return [resize(crop, size, data.interpolation) for crop in crops]

    def _box(self, width: int, height: int, rng: random.Random) -> Box:
        config, aspect = self.config, self.size[1] / self.size[0]
        assert config.crop_scale
        ratio = aspect * config.crop_ratio[0], aspect * config.crop_ratio[1]
        draw = random_box if config.crop_by == "area" else random_box_by_height
        box = draw(width, height, config.crop_scale, ratio, rng)
        return box or widest_box(width, height, ratio)

    def _window(self, pixels: np.ndarray, rng: random.Random) -> np.ndarray:
        top, left = (rng.randint(0, pixels.shape[axis] - self.size[axis]) for axis in (0, 1))
        return pixels[top : top + self.size[0], left : left + self.size[1]].copy()
