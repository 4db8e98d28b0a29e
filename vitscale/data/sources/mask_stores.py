"""Where a set's masks are kept: in a folder, or in the parts of a mixture."""

import posixpath
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from vitscale.data.io.cache import digest
from vitscale.data.io.images import Undecodable, files_under
from vitscale.data.labels.legends import Legend
from vitscale.data.labels.mask_files import BadMask
from vitscale.data.labels.pairing import is_mask_name, is_named_like_masks, masks_among
from vitscale.data.problems import Problem, printable
from vitscale.data.sources.base import DataSource
from vitscale.data.sources.field_stores import FieldStore, JoinedStore, PairedStore
from vitscale.data.sources.folders import read_stamped, stamp_of
from vitscale.errors import Unreachable


class MaskFolder(PairedStore):
    def __init__(self, source: DataSource, folder: Path, names: list[str], ending: str | None):
        advice = (
            " To say how the masks' names end, give it as --data.label_field, such as _mask.png."
        )
        self._folder = folder
        super().__init__(source, str(folder.resolve()), names, ending, advice)
        stamps = [stamp_of(self._path(n)) if n >= 0 else (-1, 0) for n in self.chosen.tolist()]
        self._stamps = np.array(stamps, np.int64).reshape(-1, 2)

    def mistaken_images(self, images: Sequence[Path]) -> list[Problem]:
        """Find a file in the folders `images` that is named like a mask, but belongs to no image.

        It may be an image itself, as lab_1.jpg is. One in a folder of only masks is not.
        """
        root, images = self._folder.resolve(), [each.resolve() for each in images]
        used = {posixpath.dirname(self.stored_name(n)) for n in self.chosen[self.chosen >= 0]}
        of_masks = set(filter(is_named_like_masks, used))
        for name in map(self.stored_name, self.unused):
            is_among_images = any(map((root / name).is_relative_to, images))
            if is_among_images and posixpath.dirname(name) not in of_masks:
                message = (
                    f"{printable(str(root / name))} is named like a mask, but has no image, so it "
                    "may be an image itself. Say how the masks' names end, as --data.label_field "
                    "_mask.png, or move the masks to a folder of their own."
                )
                return [Problem(message)]
        return []

    def request(self, samples: Sequence[int]) -> list[Callable[[], Any]]:
        return [partial(self._read, sample) for sample in samples]

    def name(self, sample: int) -> str:
        return printable(str(self._path(self.chosen[sample])))

    def sizes(self) -> np.ndarray:
        return self._stamps[:, 0].astype("<u4")

    @property
    def identity(self) -> str | None:
        parts = self._names[self.chosen].tobytes(), self._stamps.tobytes()
        return self.source.identity and digest(self.source.identity, self.place, *parts)

    def changes(self) -> list[Problem]:
        for sample, number in enumerate(self.chosen.tolist()):
            if stamp_of(self._path(number)) != tuple(self._stamps[sample]):
                message = (
                    f"The mask {self.name(sample)} is gone, or has been written to or touched. "
                    "Reading it would end the attempt."
                )
                return [Problem(message, stops_training=False)]
        return []

    def _path(self, number: int) -> Path:
        return self._folder / self.stored_name(number)

    def _read(self, sample: int) -> bytes:
        try:
            return read_stamped(self._path(self.chosen[sample]), self._stamps[sample])
        except Undecodable as reason:
            raise BadMask(f"can't be read: {reason}.") from reason


def mask_names(folder: Path, ending: str | None, has_images: bool, are_expected: bool) -> list[str]:
    """List the masks below a folder, which may hold their images too."""
    try:
        names = list(filter(is_mask_name, files_under(folder)))
    except OSError as error:
        raise Unreachable(f"Can't read {error.filename}: {error.strerror}.") from error
    return sorted(masks_among(names, ending, are_expected)) if has_images or ending else names


class JoinedMasks(JoinedStore):
    """The masks of a mixture's parts, one after the other."""

    def __init__(self, source: DataSource, stores: Sequence[FieldStore]) -> None:
        super().__init__(source, stores)
        legends = list({store.legend: None for store in stores})
        self.legend = _joined(legends) if legends[1:] else legends[0]
        if legends[1:] and not self.legend:
            message = (
                "The sets of data.train come with different classes for their masks, so an id may "
                "not mean the same in each. Pack them all with the same --data.classes."
            )
            self.problems = [Problem(message)]
        if len({store.drawn_on for store in stores}) == 1:
            self.drawn_on = stores[0].drawn_on


def _joined(legends: Sequence[Legend | None]) -> Legend | None:
    """Join the classes that were found in each set, or return None if they may not agree."""
    known = [legend for legend in legends if legend and not legend.names]
    pairs = sorted(
        {pair for each in known for pair in zip_longest(each.ids, each.colours, fillvalue="")}
    )
    if len(known) < len(legends) or len({legend.ignored for legend in known}) > 1:
        return None
    ids, colours = zip(*pairs, strict=True)
    is_clear = len(set(ids)) == len(ids) and len(set(colours)) in (len(ids), not any(colours))
    colours = colours if all(colours) else ()
    return Legend(ids, colours=colours, ignored=known[0].ignored) if is_clear else None
