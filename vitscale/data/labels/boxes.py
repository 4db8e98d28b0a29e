"""Boxes as a field: an image's objects, which follow its crops, flips and turns."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vitscale.config.model import Size
from vitscale.data.labels.box_tables import USUAL
from vitscale.data.labels.legends import UNKNOWN, Legend
from vitscale.data.sample import Field, Geometry

_LEAST_SIDE = 1e-3  # Rounding can leave this much, in pixels, of a box that only touches a crop.
_CORNERS = [[0, 1], [2, 1], [0, 3], [2, 3]]


class ImageBoxes(NamedTuple):
    """One image's objects, as a store gives them."""

    corners: np.ndarray  # They are (objects, 4): x0, y0, x1, y1 in the upright image.
    classes: np.ndarray
    kinds: np.ndarray  # Each is USUAL, CROWD or DIFFICULT.
    size: Size  # The image had this size when it was annotated. `pack` may have reduced it since.

    def at_size(self, size: Size) -> np.ndarray:
        """Return the corners in a copy of the image that has this height and width."""
        return self.corners * ([size[1] / self.size[1], size[0] / self.size[0]] * 2)


@dataclass(frozen=True)
class Boxes(Field):
    """A batch of boxes is a dict of three tensors, whose shapes are the same in every step.

    boxes: float32 (batch, capacity, 4), as x0, y0, x1, y1 in the view's pixels.
    classes: int64 (batch, capacity).
    is_object: bool (batch, capacity). An image's objects come first, and the other rows are zeros.

    Each set gets a copy of this field, whose capacity fits the image with the most objects. Crowds,
    difficult objects and boxes that have no area in the view are left out.
    """

    capacity: int = 100  # The planner, which sees no data, takes this default.
    legend: Legend = UNKNOWN

    stored_as = "boxes.json"
    has_classes = True
    store = "boxes"

    @property
    def class_names(self) -> list[str] | None:
        return list(self.legend.names) or None

    def transform(self, value: ImageBoxes, geometry: Geometry) -> dict[str, np.ndarray]:
        corners = in_view(value.at_size(geometry.source_size), geometry)
        is_seen = (corners[:, 2:] - corners[:, :2] > _LEAST_SIDE).all(axis=1)
        (kept,) = (is_seen & (value.kinds == USUAL)).nonzero()
        padded, count = self.example(geometry.size), len(kept)
        padded["boxes"][:count] = corners[kept]
        padded["classes"][:count] = value.classes[kept]
        padded["is_object"][:count] = True
        return padded

    def example(self, size: Size) -> dict[str, np.ndarray]:
        return {
            "boxes": np.zeros((self.capacity, 4), np.float32),
            "classes": np.zeros(self.capacity, np.int64),
            "is_object": np.zeros(self.capacity, bool),
        }


def in_view(corners: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Map boxes (n, 4) from the image to the view, and cut them to what it shows of the image.

    After a rotation, a box is the upright one around its four corners.
    """
    # These are the steps of `Geometry.matrix`, with a cut after each one that can hide something.
    box, ends = np.reshape(geometry.box, (2, 2)), np.array(geometry.size[::-1])
    zoom = np.divide(geometry.decoded_size, geometry.source_size)[::-1]
    points = (corners.reshape(-1, 2, 2) * zoom).clip(*box)
    points = (points - box[0]) * (geometry.resized[::-1] / (box[1] - box[0]))
    points = (points - geometry.offset[::-1]).clip(0, ends)
    has_area = (points[:, 1] - points[:, 0] > _LEAST_SIDE).all(axis=1, keepdims=True)
    turned = (points - ends / 2).reshape(-1, 4)[:, _CORNERS] @ geometry.turning()[:2, :2].T
    return _around((turned + ends / 2).clip(0, ends)) * has_area


def in_source(corners: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Map boxes (n, 4) from the view back to the image, and cut them to it."""
    ends = np.tile(geometry.source_size[::-1], 2)
    return _around(geometry.to_source(corners[:, _CORNERS])).clip(0, ends)


def made_upright(corners: np.ndarray, size: Size, orientation: int) -> np.ndarray:
    """Turn boxes (n, 4) that were drawn on stored pixels, in an image of this upright size."""
    whole = Geometry(size, size, (0, 0, *size[::-1]), size, (0, 0), size, orientation=orientation)
    turned = _around(whole.upright(corners[:, _CORNERS]))
    is_reversed = (corners[:, 2:] < corners[:, :2]).any(axis=1)
    turned[is_reversed, 2:] = turned[is_reversed, :2]  # It had no area, and gets none.
    return turned


def _around(points: np.ndarray) -> np.ndarray:
    return np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1)
