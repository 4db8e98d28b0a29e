"""The views of a training image. Each one's geometry is drawn from its seed, and then applied."""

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
from vitscale.config.plugins import find
from vitscale.data.io.images import Picture, as_picture, decode, decode_boxes
from vitscale.data.pipeline.photometric import Draws, Photometric, apply_draws
from vitscale.data.pipeline.transforms import (
    centre_crop,
    covering,
    ending_top_left,
    fill_colour,
    flip,
    pad,
    random_box,
    random_box_by_height,
    random_window,
    resize,
    resize_with_pillow,
    widest_box,
    window,
    zoomed_size,
)
from vitscale.data.sample import Box, Geometry
from vitscale.errors import UserError

_PLACEMENTS_TRIED = 10

Accepts = Callable[[Geometry], bool]  # It says whether the sample's fields accept a crop.


class View(NamedTuple):
    """One way to crop and augment a sample. An objective may ask for several."""

    size: Size
    augment: AugmentConfig

    @classmethod
    def of(cls, config: Config, size: int | Size | None = None, **augment: Any) -> "View":
        """Return the run's view, with the size and the augment settings that are given here."""
        sides = (size, size) if isinstance(size, int) else size or config.model.input_size
        return cls(sides, AugmentConfig.parse(dict(config.augment) | augment, section="augment"))


ViewsOf = Callable[[Config], Sequence[View]]  # The views depend on the run's current image size.


def single_view(config: Config) -> list[View]:
    return [View.of(config)]


class Crop(NamedTuple):
    pixels: np.ndarray  # They are uint8 (height, width, 3), and the geometry is applied to them.
    draws: Draws  # This photometric augmentation is still to be applied.
    geometry: Geometry | None  # It is unknown after a user's transform.


class Augmentation:
    """The random policy of one view. Checkpoints rely on its draws and their order."""

    def __init__(self, config: AugmentConfig, data: DataConfig, size: Size) -> None:
        self.config = config
        self.data = data
        self.size = size
        self.transform = SeededTransform(config.transform, size) if config.transform else None
        is_resized_crop = bool(config.crop_scale) and config.crop_padding is None
        self.cuts_a_box = bool(is_resized_crop or config.scale_jitter) and not self.transform
        self._photometric = Photometric(config, data, size)
        self._fill = fill_colour(data)
        # With this, the padding stays at the bottom and the right whatever the flips and turns.
        self._pads_last = data.resize == "pad" and config.crop_padding is None

    def __call__(self, image: Picture, seed: int) -> np.ndarray:
        """Return one finished view."""
        crop = crops_of(image, [Order(self, seed)])[0]
        return apply_draws(crop.pixels, crop.draws)

    def draw(
        self, width: int, height: int, rng: random.Random, accepts: Accepts | None = None
    ) -> Geometry:
        """Draw the geometry for an image of this size. What is turned off draws nothing."""
        config, crop = self.config, self._draw_crop(width, height, rng, accepts)
        is_square = self.size[0] == self.size[1]
        geometry = Geometry(
            *crop[:6],
            flip=rng.random() < config.flip,
            vertical_flip=bool(config.vertical_flip) and rng.random() < config.vertical_flip,
            quarter_turns=rng.randrange(0, 4, 1 if is_square else 2) if config.quarter_turns else 0,
            angle=rng.uniform(-config.rotation, config.rotation) if config.rotation else 0.0,
        )
        return ending_top_left(geometry) if self._pads_last else geometry

    def _draw_crop(
        self, width: int, height: int, rng: random.Random, accepts: Accepts | None
    ) -> Geometry:
        config, size = self.config, self.size
        if config.scale_jitter:
            zoomed = zoomed_size(width, height, size, self.data, rng.uniform(*config.scale_jitter))
            for _ in range(_PLACEMENTS_TRIED):
                geometry = random_window(width, height, zoomed, size, rng)
                if not accepts or geometry.box == (0, 0, width, height) or accepts(geometry):
                    break
            return geometry
        if (padding := config.crop_padding) is not None:
            geometry = covering(width, height, size)
            slack = (geometry.resized[axis] + 2 * padding - size[axis] for axis in (0, 1))
            top, left = (rng.randint(0, most) - padding for most in slack)
            return geometry._replace(offset=(top, left))
        if not config.crop_scale:
            return centre_crop(width, height, size, self.data)
        aspect, whole = size[1] / size[0], (height, width)
        ratio = aspect * config.crop_ratio[0], aspect * config.crop_ratio[1]
        draw = random_box if config.crop_by == "area" else random_box_by_height
        box = draw(width, height, config.crop_scale, ratio, rng) or widest_box(width, height, ratio)
        return Geometry(whole, whole, box, size, (0, 0), size)

    def crops(self, picture: Image.Image, orders: Sequence["Order"]) -> list[Crop]:
        """Make a crop for each order. A picture that they all resize alike is resized once."""
        rngs = [random.Random(order.seed) for order in orders]
        interpolation, padding = self.data.interpolation, self.config.crop_padding or 0
        if self.transform:
            return [Crop(self.transform(picture, r.getrandbits(32)), Draws(), None) for r in rngs]
        geometries = [
            self.draw(*picture.size, r, o.accepts) for r, o in zip(rngs, orders, strict=True)
        ]
        if self.cuts_a_box:
            cut = [self.fit(np.array(picture.crop(each.box)), each) for each in geometries]
        else:
            whole = resize_with_pillow(picture, geometries[0], interpolation)
            if padding:
                whole = np.pad(whole, ((padding, padding), (padding, padding), (0, 0)), "reflect")
            cut = [
                (whole if self._pads_last else window(whole, g, padding)).copy() for g in geometries
            ]
        return list(map(self.finish, cut, geometries, rngs))

    def fit(self, box: np.ndarray, geometry: Geometry) -> np.ndarray:
        """Resize a box's pixels. What they leave of the view gets the mean colour."""
        resized = resize(box, geometry.resized, self.data.interpolation)
        return resized if self._pads_last else pad(resized, self.size, self._fill)

    def finish(self, pixels: np.ndarray, geometry: Geometry, rng: random.Random) -> Crop:
        """Flip and turn the cut pixels, and draw their photometric augmentation."""
        if geometry.flip:
            pixels = flip(pixels)
        if geometry.vertical_flip:
            pixels = pixels[::-1].copy()
        if geometry.quarter_turns:
            pixels = np.rot90(pixels, geometry.quarter_turns).copy()
        pixels = pad(pixels, self.size, self._fill)
        if geometry.angle:
            how, fill = Image.Resampling[self.data.interpolation.upper()], self._fill
            pixels = np.array(Image.fromarray(pixels).rotate(geometry.angle, how, fillcolor=fill))
        return Crop(pixels, self._photometric.draw(rng), geometry)


class Order(NamedTuple):
    """A request for one crop."""

    view: Augmentation
    seed: int
    accepts: Accepts | None = None


def crops_of(image: Picture, orders: Sequence[Order]) -> list[Crop]:
    """Make a crop for each order, from one decode of the image."""
    views = [order.view for order in orders]
    if not all(view.cuts_a_box for view in views):
        picture, made = decode(image, views[0].data.decode_side), {}
        for view in dict.fromkeys(views):
            made[view] = iter(view.crops(picture, [each for each in orders if each.view is view]))
        return [next(made[view]) for view in views]

    # The boxes are drawn from the header's size, so that the rows below them needn't be decoded.
    rngs, geometries = [random.Random(order.seed) for order in orders], list[Geometry]()

    def draw_boxes(width: int, height: int) -> list[Box]:
        for order, rng in zip(orders, rngs, strict=True):
            geometries.append(order.view.draw(width, height, rng, order.accepts))
        return [geometry.box for geometry in geometries]

    boxes = decode_boxes(image, draw_boxes, views[0].data.decode_side)
    return [
        view.finish(view.fit(box, geometry), geometry, rng)
        for view, box, geometry, rng in zip(views, boxes, geometries, rngs, strict=True)
    ]


class SeededTransform:
    """Calls a user's transform with seeded generators, and with `seed` and `size` if it asks."""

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
    """Seed the global generators that torchvision and timm draw from, and restore them after."""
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
