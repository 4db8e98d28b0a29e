"""What a sample is made of besides its image: fields, their geometry, and the batch of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from vitscale.config.model import Size

if TYPE_CHECKING:
    from torch import Tensor

Box = tuple[int, int, int, int]  # left, top, right, bottom


class Geometry(NamedTuple):
    """How one view was cut from its image. The steps are applied in the order of the fields.

    Sizes are (height, width). Points are (x, y) in pixels, where (0, 0) is the top left corner of
    the image as a viewer shows it, so the centre of the first pixel is (0.5, 0.5).
    """

    source_size: Size  # This is the size of the upright image at full resolution.
    decoded_size: Size  # This is smaller if data.decode_side has reduced a JPEG.
    box: Box  # This part of the decoded image is kept.
    resized: Size  # The box is resized to this size.
    offset: tuple[int, int]  # The view starts at this top and left. They may be negative.
    size: Size
    flip: bool = False
    vertical_flip: bool = False
    quarter_turns: int = 0  # The turns are anticlockwise.
    angle: float = 0.0  # This rotation is in degrees, anticlockwise.
    orientation: int = 1  # This EXIF tag says how the stored image was turned upright.

    def to_view(self, points: Any) -> np.ndarray:
        """Map points (..., 2) from the image to the view. They may land outside it."""
        return _mapped(points, self.matrix())

    def shows(self, points: Any) -> np.ndarray:
        """Return whether each of these points (..., 2) of the image can be seen in the view."""
        both = np.stack([self.to_view(points), self._replace(angle=0).to_view(points)])
        return np.asarray(((both >= 0) & (both <= self.size[::-1])).all(axis=(0, -1)))

    def to_source(self, points: Any) -> np.ndarray:
        """Map points (..., 2) from the view back to the image."""
        return _mapped(points, np.linalg.inv(self.matrix()))

    def upright(self, points: Any) -> np.ndarray:
        """Map points (..., 2) that were marked on the stored pixels to the upright image."""
        points, (height, width) = np.array(points, float), self.source_size
        if self.orientation >= 5:
            points = points[..., ::-1].copy()
        if self.orientation in (2, 3, 6, 7):
            points[..., 0] = width - points[..., 0]
        if self.orientation in (3, 4, 7, 8):
            points[..., 1] = height - points[..., 1]
        return points

    def warp(self, mask: Image.Image, fill: int = 0) -> Image.Image:
        """Cut the view from a mask of the image's size, taking the nearest pixels.

        What shows nothing of the image is set to `fill`.
        """
        if mask.size[::-1] != self.source_size:
            raise ValueError(f"its size is {mask.size}, but its image has {self.source_size[::-1]}")
        # A rotation's corners are outside the crop, so the crop is cut first, as the image's is.
        to_source = np.linalg.inv(self._replace(angle=0).matrix())[:2].flatten().tolist()
        crop = mask.transform(self.size[::-1], Image.Transform.AFFINE, to_source, fillcolor=fill)
        return crop.rotate(self.angle, fillcolor=fill) if self.angle else crop

    def matrix(self) -> np.ndarray:
        """Return the affine map (3, 3) from the image to the view."""
        left, top, right, bottom = self.box
        height, width = self.size
        steps = [
            _scaling(self.source_size, self.decoded_size),
            _shift(-left, -top),
            _scaling((bottom - top, right - left), self.resized),
            _shift(-self.offset[1] - width / 2, -self.offset[0] - height / 2),
            *self._turns(),
            _shift(width / 2, height / 2),
        ]
        return np.linalg.multi_dot(steps[::-1])

    def turning(self) -> np.ndarray:
        """Return the map (3, 3) of the flips and turns alone, which are about the view's centre."""
        mirror, rotation = self._turns()
        return rotation @ mirror

    def _turns(self) -> tuple[np.ndarray, np.ndarray]:
        mirror = np.diag([-1 if self.flip else 1, -1 if self.vertical_flip else 1, 1])
        return mirror, _rotation(90 * self.quarter_turns + self.angle)


def _scaling(old: Size, new: Size) -> np.ndarray:
    return np.diag([new[1] / old[1], new[0] / old[0], 1])


def _shift(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])


def _rotation(degrees: float) -> np.ndarray:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def _mapped(points: Any, matrix: np.ndarray) -> np.ndarray:
    return np.asarray(points, float) @ matrix[:2, :2].T + matrix[:2, 2]


class Field:
    """A value that comes with each image, such as a key point, a mask or a caption.

    A subclass says how the value is decoded, how it follows the image's crops and flips, and how a
    micro-batch of them is stacked. The loader's workers call these methods.
    """

    has_classes = False  # If true, the model's classes are this field's, as they are a mask's.
    may_be_missing = False  # If true, `decode` may raise Undecodable, as a bad image does.
    store: str | None = None  # If data.labels gives the field, this is its store's name in STORES.

    def __init__(self, stored_as: str) -> None:
        """`stored_as` is a suffix, such as seg.png, or json.NAME, or a key of a dataset's items."""
        self.stored_as = stored_as

    def decode(self, raw: Any) -> Any:
        """Return the value, given the bytes of its file or what the JSON or the dataset holds."""
        return raw

    def choose(self, value: Any, seed: int | None) -> Any:
        """Return the part of the value to use this time. In evaluation, there is no seed."""
        return value

    def accepts(self, value: Any, geometry: Geometry) -> bool:
        """Return whether a crop of augment.scale_jitter will do. If not, it is placed anew."""
        return True

    def transform(self, value: Any, geometry: Geometry) -> Any:
        """Return the value as it is in the view. It must not change `value` in place."""
        return value

    def collate(self, values: Sequence[Any]) -> Any:
        """Stack a micro-batch into a tensor or a dict of tensors, with a row for each sample."""
        from torch.utils.data import default_collate

        return default_collate(list(values))

    def example(self, size: Size) -> Any:
        """Return any value that `transform` could give. With it, the planner can trace the loss."""
        return None

    @property
    def class_names(self) -> list[str] | None:
        """The names of the field's classes, once a set is matched to them."""
        return None

    @property
    def follows_geometry(self) -> bool:
        return type(self).transform is not Field.transform


class BadImage(NamedTuple):
    """A sample whose image could not be decoded."""

    row: int  # This is its row in the micro-batch.
    sample: int
    reason: str


@dataclass(frozen=True)
class Batch:
    """A micro-batch on the device, as an objective and an evaluator get it."""

    # Each is normalised float32 (batch, 3, height, width). Only an evaluator that asks for whole
    # images gets uint8 (1, height, width, 3), with a view for each of eval.scales.
    views: Sequence["Tensor"]
    labels: "Tensor"  # Classes are (batch,). Multi-hot rows or values are float (batch, outputs).
    counted: int  # This many leading rows count. In evaluation, the rest are padding.
    fields: Mapping[str, Any] = field(default_factory=dict)  # These match the first view.
    samples: Sequence[int] = ()  # These are the counted rows' indices in their set.
    geometries: Sequence[
        Geometry | None
    ] = ()  # These describe the first view, if there are fields.
    partner_labels: "Tensor | None" = None  # These are the labels of the Mixup or CutMix partners.
    mix_weight: "Tensor | None" = None  # This is the weight (batch,) that `labels` keep in a mix.
    bad: Sequence[BadImage] = ()
    prepared: Any = None  # In training, this is what the objective's `prepare` returned.

    @property
    def images(self) -> "Tensor":
        """The first view."""
        return self.views[0]

    @property
    def decoded_rows(self) -> list[int]:
        """The rows of an evaluation batch that count and whose images could be decoded."""
        bad = {image.row for image in self.bad}
        return [row for row in range(self.counted) if row not in bad]
