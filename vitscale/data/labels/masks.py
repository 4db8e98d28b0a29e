"""The mask as a field: each pixel's class, which follows the image's crops and flips."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from PIL import Image

from vitscale.config import Config
from vitscale.config.model import Size
from vitscale.data.io.images import turned
from vitscale.data.labels.legends import UNKNOWN, Legend
from vitscale.data.labels.mask_files import (
    UNKNOWN_TURN,
    BadMask,
    Reading,
    drawn_on,
    open_mask,
    runs_of,
    values_of,
)
from vitscale.data.sample import Field, Geometry

_JUDGED_EVERY = 4  # A crop's classes are counted on every so many rows and columns.
_MOST_LISTED = 12


@dataclass(frozen=True)
class Mask(Field):
    """A batch of masks is (batch, height, width). Ignored pixels have the value `classes`.

    Once a set's masks are scanned, it gets a copy of this field that says how they are read.
    """

    classes: int
    max_class_share: float = 1.0
    legend: Legend = UNKNOWN  # Without ids, a class's id is its number.
    reading: Reading = "ids"
    drawn_on: str = "auto"  # It takes the values of data.masks_drawn_on.

    stored_as = "mask.png"
    has_classes = True
    store = "masks"

    @classmethod
    def of(cls, config: Config) -> Self:
        data, legend = config.data, Legend.of_model(config.model).ignoring(config.data.ignore_index)
        share = config.augment.max_class_share
        return cls(config.model.classes, share, legend, drawn_on=data.masks_drawn_on)

    @property
    def class_names(self) -> list[str] | None:
        return list(self.legend.names) or None

    @property
    def dtype(self) -> Any:
        return np.uint8 if self.classes < 2**8 else np.int32

    def decode(self, raw: Any) -> Image.Image:
        """Return an image of class numbers. Raise BadMask if a value is of no class."""
        mask = open_mask(raw)
        values = values_of(mask, self.reading)
        if values.dtype == np.uint8 and self.classes < 255:
            numbers = values.tobytes().translate(self._translation)
            if 255 in numbers:
                raise BadMask(self.outside(int(values.flat[numbers.index(255)])))
            decoded = Image.frombuffer("L", mask.size, numbers)
        else:
            decoded = Image.fromarray(self._looked_up(values))
        decoded.info = mask.info
        return decoded

    def number_of(self, value: int) -> int | None:
        """Return the class of a value in a file: `classes` if it is ignored, None if unknown."""
        return self._numbers.get(value, self.classes if self.legend.ignores_unlisted else None)

    def outside(self, value: int) -> str:
        """Describe a value that is of no class, and what to do about it."""
        listed = [v for v, number in self._numbers.items() if number < self.classes]
        if self.reading == "colours":
            return (
                f"has the colour {value:06x}, which is none of the {self.classes:,} classes'. Give "
                "a table that has it as --data.classes or, to leave out such pixels, as on "
                "smoothed edges, set --data.ignore_index unlisted."
            )
        if listed == list(range(listed[0], listed[0] + len(listed))):
            ids = f"{listed[0]} to {listed[-1]}"
        else:
            ids = ", ".join(map(str, listed[:_MOST_LISTED])) + "..." * (len(listed) > _MOST_LISTED)
        return (
            f"has the value {value}, but the classes' ids are {ids}. Fix the mask, add {value} to "
            "--data.ignore_index, or list all the classes with their ids as --data.classes."
        )

    def accepts(self, value: Image.Image, geometry: Geometry) -> bool:
        """Decline a crop in which one class has max_class_share of the labelled pixels, or more."""
        if self.max_class_share == 1:
            return True
        height, width = (max(1, side // _JUDGED_EVERY) for side in geometry.resized)
        sparse = geometry._replace(resized=(height, width), size=(height, width))
        counts = np.bincount(self.transform(value, sparse).ravel(), minlength=1)[: self.classes]
        return bool(counts.max() < self.max_class_share * counts.sum())

    def transform(self, value: Image.Image, geometry: Geometry) -> np.ndarray:
        upright = self.upright(value, geometry.source_size, geometry.orientation)
        return np.array(geometry.warp(upright, fill=self.classes))

    def upright(self, mask: Image.Image, size: Size, orientation: int) -> Image.Image:
        """Turn a decoded mask with its image, whose upright size and EXIF tag these are."""
        fits = drawn_on(mask, size, orientation)
        if fits == "either" and (fits := self.drawn_on) == "auto":
            raise BadMask(UNKNOWN_TURN)
        return turned(mask, orientation) if fits == "stored" else mask

    def example(self, size: Size) -> np.ndarray:
        return np.zeros(size, self.dtype)

    @cached_property
    def _numbers(self) -> dict[int, int]:
        legend, ignored = self.legend, self.classes
        if self.reading == "binary":
            return {0: 0, 255: 1}
        if self.reading == "colours":
            numbers = {int(colour, 16): n for n, colour in enumerate(legend.colours) if colour}
            return numbers | {int(colour, 16): ignored for colour in legend.ignored_colours}
        ids = legend.ids or range(self.classes)
        return {v: n for n, v in enumerate(ids) if v >= 0} | dict.fromkeys(legend.ignored, ignored)

    @cached_property
    def _translation(self) -> bytes:
        """The class of each 8-bit value, or 255 if it has none."""
        return bytes(255 if (n := self.number_of(v)) is None else n for v in range(256))

    def _looked_up(self, values: np.ndarray) -> np.ndarray:
        of_runs, lengths = runs_of(values)
        distinct, codes = np.unique(of_runs, return_inverse=True)
        numbers = list(map(self.number_of, distinct.tolist()))
        if None in numbers:
            raise BadMask(self.outside(int(distinct[numbers.index(None)])))
        return np.array(numbers, self.dtype)[codes].repeat(lengths).reshape(values.shape)
