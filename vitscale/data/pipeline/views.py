"""The views of a training image, each decided by its seed alone."""

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from vitscale.config import AugmentConfig, Config, DataConfig
from vitscale.config.model import Size
from vitscale.config.plugins import find, objective_class
from vitscale.data.io.images import Box, Picture, as_picture, decode, decode_boxes
from vitscale.data.pipeline.photometric import Draws, Photometric, apply_draws, fill_colour
from vitscale.data.pipeline.transforms import (
    cover,
    evaluation_pixels,
    flip,
    random_box,
    random_box_by_height,
    resize,
    widest_box,
)
from vitscale.errors import UserError


class View(NamedTuple):
    """One way to see a sample. An objective declares its own."""

    size: Size
    augment: AugmentConfig

    @classmethod
    def of(cls, config: Config, size: int | Size | None = None, **augment: Any) -> "View":
        """The run's own, but for the size and the augment settings that are given."""
        sides = (size, size) if isinstance(size, int) else size or config.model.input_size
        return cls(sides, AugmentConfig.parse(dict(config.augment) | augment, section="augment"))


def views_of(config: Config) -> list[View]:
    views = list(objective_class(config).views(config))
    if not views:
        raise UserError(f"The objective {config.objective.name} declares no view.")
    if len(views) > 1 and (config.augment.mixup or config.augment.cutmix):
        raise UserError(
            f"The objective {config.objective.name} has several views, which can't be mixed. "
            "Set augment.mixup and augment.cutmix to 0."
        )
    return views


class Crop(NamedTuple):
    pixels: np.ndarray  # uint8 (height, width, 3), cropped and flipped
    draws: Draws  # what is still to be done to them


class Augmentation:
    def __init__(self, config: AugmentConfig, data: DataConfig, size: Size) -> None:
        self.config = config
        self.data = data
        self.size = size
        self.transform = SeededTransform(config.transform, size) if config.transform else None
        self._photometric = Photometric(config, data, size)

    def __call__(self, image: Picture, seed: int) -> np.ndarray:
        """One finished view."""
        return apply_draws(*crops_of(image, [(self, seed)])[0])

    @property
    def cuts_a_box(self) -> bool:
        config = self.config
        return bool(config.crop_scale) and config.crop_padding is None and not self.transform

    def box(self, width: int, height: int, rng: random.Random) -> Box:
        config, aspect = self.config, self.size[1] / self.size[0]
        assert config.crop_scale
        ratio = aspect * config.crop_ratio[0], aspect * config.crop_ratio[1]
        draw = random_box if config.crop_by == "area" else random_box_by_height
        box = draw(width, height, config.crop_scale, ratio, rng)
        return box or widest_box(width, height, ratio)

    def cutter(self, picture: Image.Image) -> Callable[[random.Random], np.ndarray]:
        """What all its crops of one picture have in common is done once."""
        data, size = self.data, self.size
        if transform := self.transform:
            return lambda rng: transform(picture, rng.getrandbits(32))
        if self.cuts_a_box:
            return lambda rng: resize(
                np.array(picture.crop(self.box(*picture.size, rng))), size, data.interpolation
            )
        if (padding := self.config.crop_padding) is None:
            centre = evaluation_pixels(picture, size, data)
            return lambda _: centre.copy()
        whole = cover(picture, size, data.interpolation)
        whole = np.pad(whole, ((padding, padding), (padding, padding), (0, 0)), "reflect")

        def window(rng: random.Random) -> np.ndarray:
            top, left = (rng.randint(0, whole.shape[axis] - size[axis]) for axis in (0, 1))
            return whole[top : top + size[0], left : left + size[1]].copy()

        return window

    def finish(self, pixels: np.ndarray, rng: random.Random) -> Crop:
        if self.transform:
            return Crop(pixels, Draws())
        is_flipped = rng.random() < self.config.flip
        pixels = self._turned(flip(pixels) if is_flipped else pixels, rng)
        return Crop(pixels, self._photometric.draw(rng))

    def _turned(self, pixels: np.ndarray, rng: random.Random) -> np.ndarray:
        """What is off draws nothing, so that other runs keep their draws."""
        config, data = self.config, self.data
        if config.vertical_flip and rng.random() < config.vertical_flip:
            pixels = pixels[::-1].copy()
        if config.quarter_turns:
            turns = rng.randrange(0, 4, 1 if self.size[0] == self.size[1] else 2)
            pixels = np.rot90(pixels, turns).copy()
        if config.rotation:
            angle, how = rng.uniform(-config.rotation, config.rotation), data.interpolation.upper()
            picture = Image.fromarray(pixels)
            pixels = np.array(
                picture.rotate(angle, Image.Resampling[how], fillcolor=fill_colour(data))
            )
        return pixels


def crops_of(image: Picture, wanted: Sequence[tuple[Augmentation, int]]) -> list[Crop]:
    """One for each augmentation and seed, from one decode."""
    drawn = [(augment, random.Random(seed)) for augment, seed in wanted]
    data = drawn[0][0].data
    if all(augment.cuts_a_box for augment, _ in drawn):
        boxes = decode_boxes(
            image, lambda w, h: [a.box(w, h, rng) for a, rng in drawn], data.decode_side
        )
        pairs = zip(boxes, drawn, strict=True)
        return [a.finish(resize(box, a.size, data.interpolation), rng) for box, (a, rng) in pairs]
    picture = decode(image, data.decode_side)
    cutters = {augment: augment.cutter(picture) for augment in dict(drawn)}
    return [augment.finish(cutters[augment](rng), rng) for augment, rng in drawn]


class SeededTransform:
    """A user's, from a PIL image to another. It gets `seed` and `size` if it has such arguments."""

    def __init__(self, name: str, size: Size) -> None:
        self._name = name
        self._size = size
        self._transform = find("augment.transform", name)
        function = getattr(self._transform, "forward", self._transform)
        self._takes = inspect.signature(function).parameters.keys() & {"seed", "size"}

    def __call__(self, picture: Image.Image, seed: int) -> np.ndarray:
        offered = {"seed": seed, "size": self._size}
        with _seeded(seed):
            made = self._transform(picture.copy(), **{name: offered[name] for name in self._takes})
        pixels = np.array(decode(as_picture(made, f"The transform {self._name}")))
        if pixels.shape[:2] != self._size:
            raise UserError(
                f"The transform {self._name} gives a height and width of {pixels.shape[:2]}, but "
                f"the run needs {self._size}. Have it crop or resize, or take an argument `size`."
            )
        return pixels


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """The global generators, which torchvision's and timm's transforms draw from."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
