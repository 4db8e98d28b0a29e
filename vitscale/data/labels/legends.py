"""Legends: what the values in a set of masks stand for. Two public sets' are built in."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from vitscale.config import DataConfig, ModelConfig

USUALLY_IGNORED = 255
BACKGROUND = "background"  # It names what no object of a COCO file covers.
MAX_ID = 2**16 - 1
_NO_CLASS = re.compile(r"(?i)void|ignor|unlabel|unknown|border|boundar|no.?data|don.?t.?care")


class Legend(NamedTuple):
    """Each class's id, name and colour, as far as they are known, and the values to ignore."""

    ids: tuple[int, ...] = ()  # An id of -1 marks a class that this set has no value for.
    names: tuple[str, ...] = ()
    colours: tuple[str, ...] = ()  # They are written as ff8000.
    ignored: tuple[int, ...] = ()
    ignored_colours: tuple[str, ...] = ()
    ignores_unlisted: bool = False

    @classmethod
    def of_model(cls, model: ModelConfig, names: Sequence[str] | None = None) -> "Legend":
        ids, colours = (model.plugin_settings.get(n, ()) for n in ("class_ids", "class_colours"))
        return cls(tuple(ids), tuple(names or ()), tuple(colours))

    @property
    def classes(self) -> int:
        return max(len(self.ids), len(self.names), len(self.colours))

    def ignoring(self, ignore_index: Sequence[int | str]) -> "Legend":
        """Add data.ignore_index to what is ignored. 255 is left out of it if it is a class's id."""
        values = {value for value in ignore_index if isinstance(value, int)}
        values -= {USUALLY_IGNORED} & set(self.ids)
        return self._replace(
            ignored=tuple(sorted({*self.ignored, *values})),
            ignores_unlisted=self.ignores_unlisted or "unlisted" in ignore_index,
        )

    def without_ignored(self, ignore_index: Sequence[int | str]) -> "Legend":
        """Drop a table's rows for ignored ids. A row for 255 stays if it names a real class."""
        names = self.names or [""] * len(self.ids)
        is_usual = tuple(ignore_index) == DataConfig().ignore_index
        dropped = [
            row
            for row, (value, name) in enumerate(zip(self.ids, names, strict=True))
            if value < 0 or (value in ignore_index and (not is_usual or _NO_CLASS.search(name)))
        ]
        gone = self.rows(dropped)
        return self.rows([row for row in range(len(self.ids)) if row not in dropped])._replace(
            ignored=self.ignored + gone.ids, ignored_colours=self.ignored_colours + gone.colours
        )

    def rows(self, numbers: Sequence[int]) -> "Legend":
        """Return only these classes, in this order."""
        return self._replace(
            ids=tuple(self.ids[n] for n in numbers if self.ids),
            names=tuple(self.names[n] for n in numbers if self.names),
            colours=tuple(self.colours[n] for n in numbers if self.colours),
        )


UNKNOWN = Legend()

# These are the 19 classes that Cityscapes scores, by their values in the files *_labelIds.png.
_CITYSCAPES = {
    7: ("road", "804080"),
    8: ("sidewalk", "f423e8"),
    11: ("building", "464646"),
    12: ("wall", "66669c"),
    13: ("fence", "be9999"),
    17: ("pole", "999999"),
    19: ("traffic light", "faaa1e"),
    20: ("traffic sign", "dcdc00"),
    21: ("vegetation", "6b8e23"),
    22: ("terrain", "98fb98"),
    23: ("sky", "4682b4"),
    24: ("person", "dc143c"),
    25: ("rider", "ff0000"),
    26: ("car", "00008e"),
    27: ("truck", "000046"),
    28: ("bus", "003c64"),
    31: ("train", "005064"),
    32: ("motorcycle", "0000e6"),
    33: ("bicycle", "770b20"),
}

CONVENTIONS = {  # The keys are values of data.mask_format.
    "cityscapes": Legend(
        ids=tuple(_CITYSCAPES),
        names=tuple(name for name, _ in _CITYSCAPES.values()),
        colours=tuple(colour for _, colour in _CITYSCAPES.values()),
        ignored=tuple(value for value in range(-1, 34) if value not in _CITYSCAPES),
    ),
    "ade20k": Legend(ids=tuple(range(1, 151)), ignored=(0,)),
}
