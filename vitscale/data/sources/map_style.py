"""A torch map-style dataset as a data source."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from vitscale.config import DataConfig
from vitscale.data.io.images import Picture, Undecodable, as_picture, decode
from vitscale.data.problems import Problem
from vitscale.data.sources.base import TO_SEGMENT, DataSource
from vitscale.data.sources.spec import Role
from vitscale.errors import UserError

_SAMPLES_TRIED = 16


class MapStyle(DataSource):
    """Reads a dataset of images, or of tuples or dicts with an image and its label or mask."""

    datasets: ClassVar[dict[str, Any]]  # The keys are their names in data.train or data.val.

    def __init__(self, paths: Sequence[str], data: DataConfig, role: Role) -> None:
        super().__init__(paths, data, role)
        if paths[0] not in self.datasets:
            raise UserError(f"{paths[0]} can't be read beside a dataset object. Give both alike.")
        self._dataset = self.datasets[paths[0]]
        if not (hasattr(self._dataset, "__len__") and hasattr(self._dataset, "__getitem__")):
            raise UserError(f"{paths[0]} must have a length, and give its samples by number.")
        self._has_masks = False  # Reading the labels finds this out.
        self._labels = self._read_labels()
        if self._labels is not None and isinstance(self._labels[0], int | np.integer):
            self.class_names = self._names()

    def __len__(self) -> int:
        return len(self._dataset)

    def read(self, sample: int) -> Picture:
        return as_picture(self._item(sample)[0], f"{self.paths[0]}[{sample}]")

    def read_field(self, sample: int, name: str) -> Any:
        item = self._load(sample)
        if name == "mask" and isinstance(item, tuple | list) and item[1:] and _is_mask(item[1]):
            return item[1]
        if name == "caption" and isinstance(item, tuple | list) and item[1:]:
            return item[1]  # torchvision's CocoCaptions gives (image, captions).
        if name == "boxes":  # torchvision's datasets give (image, target).
            target = item[1] if isinstance(item, tuple | list) and item[1:] else item
            if isinstance(target, dict):
                return target
        if not isinstance(item, dict) or name not in item:
            other = " It may also be (image, mask), or have the key that data.label_field names."
            message = f"{self.paths[0]}[{sample}] must be a dict with the key {name!r}."
            raise UserError(message + other * (name == "mask"))
        return item[name]

    def labels(self) -> Any:
        return self._labels

    def label_problems(self) -> list[Problem]:
        if self._labels is None and self._has_masks:
            return [Problem(f"The items of {self.paths[0]} have masks. {TO_SEGMENT}")]
        return super().label_problems()

    def shared_with(self, val: "MapStyle") -> int:
        return len(val) if val._dataset is self._dataset else 0

    def _load(self, sample: int) -> Any:
        try:
            return self._dataset[sample]
        except (OSError, Image.DecompressionBombError) as error:
            if getattr(error, "errno", None):  # The storage has failed, not Pillow.
                raise
            raise Undecodable(str(error)) from error

    def _item(self, sample: int) -> tuple[Any, Any]:
        """Return the sample's image and label."""
        item = self._load(sample)
        if isinstance(item, dict):
            image = item[self.data.image_field or "image"]
            item = image, item.get(self.data.label_field or "label")
        image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
        self._has_masks |= _is_mask(label)
        is_field = _is_mask(label) or isinstance(label, dict)
        return image, None if is_field else np.asarray(label).tolist()

    def _read_labels(self) -> Any:
        """Use the dataset's `targets` if sampled items agree with it, or else read every item."""
        tried = {}
        for sample in np.linspace(0, len(self) - 1, min(len(self), _SAMPLES_TRIED), dtype=int):
            with suppress(Undecodable):
                tried[int(sample)] = self._item(int(sample))[1]
                self._refuse_if_random(int(sample))
        if all(label is None for label in tried.values()):
            return None
        targets = np.asarray(getattr(self._dataset, "targets", ()))
        is_whole = targets.shape == (len(self),)
        if is_whole and all(targets[sample] == label for sample, label in tried.items()):
            return targets
        try:
            return [self._item(sample)[1] for sample in range(len(self))]
        except Undecodable as reason:
            raise UserError(
                f"An item of {self.paths[0]} can't be read for its label: {reason}. Remove it, or "
                "give the dataset its labels as `targets`."
            ) from reason

    def _refuse_if_random(self, sample: int) -> None:
        if decode(self.read(sample)).tobytes() != decode(self.read(sample)).tobytes():
            raise UserError(
                f"{self.paths[0]}[{sample}] is another image each time, so a run could not be "
                "repeated or resumed. Take the transform out of the dataset, and pass it as "
                "transform=, which is seeded."
            )

    def _names(self) -> list[str] | None:
        """Return torchvision's `classes`, unless a target_transform has renumbered them."""
        names = getattr(self._dataset, "classes", None)
        is_renumbered = getattr(self._dataset, "target_transform", None) is not None
        return None if names is None or is_renumbered else list(map(str, names))


def _is_mask(label: Any) -> bool:
    return isinstance(label, Image.Image) or getattr(label, "ndim", 0) > 1
