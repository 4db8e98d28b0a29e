"""Brace patterns and globs, the same on every kind of storage."""

import fnmatch
import math
import re
from collections.abc import Iterable

from braceexpand import braceexpand

from vitscale.data.storage import Place
from vitscale.errors import UserError

MAX_SHARDS = 1_000_000


def split_sources(text: str) -> list[str]:
    """open_clip joins them with ::, which an IPv6 address holds too."""
    return re.split(r"::(?![\da-fA-F:]*])", text)


def expand_braces(pattern: str) -> list[str]:
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern)
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > MAX_SHARDS:
        raise UserError(f"{pattern} names more than {MAX_SHARDS:,} shards.")
    try:
        return list(braceexpand(pattern, escape=False))  # a command needs its backslashes
    except ValueError as error:
        raise UserError(f"The braces in {pattern} don't pair up.") from error


def is_glob(name: str) -> bool:
    return any(character in name for character in "*?[")


def glob(pattern: Place) -> dict[str, Place] | None:
    """The matches, by their path from the first wildcard on. None if it has no wildcard."""
    above = None if pattern.parent == pattern else glob(pattern.parent)
    if above is None and (pattern.parent == pattern or not is_glob(pattern.name)):
        return None
    matches: dict[str, Place] = {}
    for path, folder in ({"": pattern.parent} if above is None else above).items():
        if pattern.name == "**":
            matches |= _folders_from(path, folder)
            continue
        names = [name.rstrip("/") for name in folder.entries()]
        if pattern.name in names:  # a real name is never read as a pattern
            names = [pattern.name]
        else:
            names = [n for n in fnmatch.filter(names, pattern.name) if not n.startswith(".")]
        matches |= {f"{path}/{n}".lstrip("/"): folder.child(n) for n in in_natural_order(names)}
    return matches


def _folders_from(path: str, folder: Place) -> dict[str, Place]:
    """It, and all the visible ones below it."""
    folders = {path: folder}
    for name in in_natural_order(folder.entries()):
        if name.endswith("/") and not name.startswith("."):
            folders |= _folders_from(f"{path}/{name}".strip("/"), folder.child(name.rstrip("/")))
    return folders


def in_natural_order(names: Iterable[str]) -> list[str]:
    """2.tar comes before 10.tar."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))
