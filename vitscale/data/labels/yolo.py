"""Reading an image's boxes from YOLO's text, and a set's classes from its YAML."""

import re
from typing import NamedTuple

import yaml

from vitscale.data.io.paths import StoragePath
from vitscale.data.io.text import as_text
from vitscale.data.labels.box_tables import MAX_CATEGORY, Annotation, Object, checked_corners
from vitscale.data.labels.class_lists import told_apart
from vitscale.data.labels.legends import Legend
from vitscale.errors import UserError

_MOST_YAML_BYTES = 4 * 2**20
_LARGEST_FRACTION = 2  # A box may reach past the edge, but larger numbers are pixels.
_FIVE_NUMBERS = re.compile(r"\s*\d[\d.]*(?:[ \t,;]+[-+.\d][-+.\deE]*){4}")


class Description(NamedTuple):
    """What a set's YAML says."""

    legend: Legend
    has_key_points: bool


def is_yaml_name(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def looks_like_yolo(start: bytes) -> bool:
    return bool(_FIVE_NUMBERS.match(start.decode("utf-8-sig", "replace")))


def read_yolo(content: bytes, has_key_points: bool = False) -> Annotation:
    """Read boxes as fractions of the image's sides. Raise ValueError for a line that is none.

    A polygon gives the box around it, and a repeated line counts once, as in Ultralytics.
    """
    objects = []
    for number, line in enumerate(content.decode("utf-8-sig").splitlines(), 1):
        try:
            if words := re.sub(r"[,;]", " ", line).split() if " " not in line else line.split():
                objects.append(_object([float(w.rstrip(",")) for w in words], has_key_points))
        except ValueError as error:
            raise ValueError(f"in line {number}, {str(error)[:200]}") from error
    return Annotation(list(dict.fromkeys(objects)))


def _object(numbers: list[float], has_key_points: bool) -> Object:
    category, *values = numbers[:5] if has_key_points else numbers
    if not (category.is_integer() and 0 <= category < MAX_CATEGORY):
        raise ValueError(f"the class is {category:g}, and not a whole number from 0")
    if len(values) < 4 or len(values) % 2:
        raise ValueError(
            f"there are {len(numbers)} numbers. A box has 5: its class, its centre's x and y, its "
            "width and its height"
        )
    if outside := [value for value in values if not abs(value) < _LARGEST_FRACTION]:
        raise ValueError(f"{outside[0]:g} is no fraction of the image's width or height")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return Object(checked_corners(min(xs), min(ys), max(xs), max(ys)), int(category))
    x, y, width, height = values
    return Object((x - width / 2, y - height / 2, x + width / 2, y + height / 2), int(category))


def read_description(path: StoragePath) -> Description:
    """Read `names`, which is a list or a mapping from numbers. Its paths and scripts are unused."""
    try:
        if len(content := path.content()) > _MOST_YAML_BYTES:
            raise ValueError(f"it is over the limit of {_MOST_YAML_BYTES >> 20} MiB")
        # This loader builds only text, lists and mappings, so a class called no stays a name.
        about = yaml.load(as_text(path, content), yaml.BaseLoader)
        names = about.get("names") if isinstance(about, dict) else None
        if not (names and isinstance(names, list | dict)):
            raise ValueError("it has no list of names")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        by_id = {int(number): name for number, name in pairs}
        if min(by_id) < 0 or not all(name and isinstance(name, str) for name in by_id.values()):
            raise ValueError("each class needs a number from 0, and a name")
        if about.get("nc", str(len(by_id))) != str(len(by_id)):
            raise ValueError(f"it has {len(by_id):,} names, but nc gives another number")
    except UserError:
        raise
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(
            f"Can't read the classes in {path}: {cause}. It needs a line such as names: [cat, dog]."
        ) from error
    ids = tuple(sorted(by_id))
    return Description(Legend(ids, tuple(told_apart(by_id[n] for n in ids))), "kpt_shape" in about)
