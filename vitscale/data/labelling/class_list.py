"""A file with a class's name on each line."""

import re
from collections import Counter

from vitscale.config import DataConfig
from vitscale.data.storage import Patience, Place
from vitscale.data.text import composed, locate_file, read_text
from vitscale.errors import UserError


def given_class_list(data: DataConfig) -> list[str] | None:
    return read_class_list(locate_file(data.classes, Patience.of(data))) if data.classes else None


def read_class_list(place: Place) -> list[str]:
    names, seen = [], Counter[str]()
    for line in filter(None, map(str.strip, composed(read_text(place)).splitlines())):
        # ImageNet's LOC_synset_mapping.txt has a gloss after each id.
        name = line[:9] if re.match(r"n\d{8}\s", line) else line
        seen[name] += 1  # ImageNet has two classes called missile
        names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    if not names:
        raise UserError(f"The class list {place} is empty.")
    return names
