"""The mask as a field: each pixel's class, which follows the image's crops and flips."""

import io
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image

from vitscale.config import Config
from vitscale.config.model import Size
from vitscale.data.sample import Field, Geometry

_JUDGED_EVERY = 4  # A crop's classes are counted on every so many rows and columns.


@dataclass(frozen=True)
class Mask(Field):
    """A batch of masks is (batch, height, width). Ignored pixels have the value `classes`."""

    classes: int
    max_class_share: float = 1.0

    stored_as = "mask.png"
    has_classes = True

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.model.classes, config.augment.max_class_share)

    @property
    def dtype(self) -> Any:
        return np.uint8 if self.classes < 2**8 else np.int32

    def decode(self, raw: bytes) -> Image.Image:
        return Image.fromarray(
            np.array(Image.open(io.BytesIO(raw)), self.dtype).clip(0, self.classes)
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
        return np.array(geometry.warp(value, fill=self.classes))

    def example(self, size: Size) -> np.ndarray:
        return np.zeros(size, self.dtype)
