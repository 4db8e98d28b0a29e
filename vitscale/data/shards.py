"""Finding the shards that the user means."""

import glob
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from braceexpand import braceexpand

from vitscale.data.manifest import read_manifest
from vitscale.errors import Unreachable, UserError

MAX_SHARDS = 1_000_000


def find_shards(sources: Sequence[str]) -> list[Path]:
    """Absolute paths for folders, files, globs and brace patterns, in a stable order."""
    try:
        shards = [shard.absolute() for source in sources for shard in _expand(source)]
    except OSError as error:
        raise Unreachable(
            f"Can't look for shards at {error.filename}: {error.strerror}."
        ) from error
    for shard, times in Counter(shard.resolve() for shard in shards).items():
        if times > 1:
            raise UserError(f"The shard {shard} is given {times} times. Give each shard once.")
    return shards


def _expand(source: str) -> list[Path]:
    if not source:
        raise UserError("The path of the shards is empty. Is a shell variable unset?")
    if Path(source).exists():  # so that a real name is never read as a pattern
        return _shards_at(Path(source))
    ranges = re.findall(r"\{(-?\d+)\.\.(-?\d+)", source)
    if math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > MAX_SHARDS:
        raise UserError(f"{source} names more than {MAX_SHARDS:,} shards.")
    try:
        patterns = list(braceexpand(source))
    except ValueError as error:
        raise UserError(f"The braces in {source} don't pair up.") from error
    shards = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        matches = [path] if path.exists() else list(map(Path, glob.glob(str(path))))  # noqa: PTH207
        if not matches:
            of_source = f" (from {source})" if pattern != source else ""
            raise Unreachable(f"No shard at {pattern}{of_source}. Check the path.")
        shards += [shard for match in _in_natural_order(matches) for shard in _shards_at(match)]
    return shards


def _shards_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    shards = _in_natural_order(
        entry
        for entry in path.iterdir()
        if entry.suffix.lower() == ".tar" and not entry.name.startswith(".")
    )
    manifest = read_manifest(path)
    if manifest and (missing := sorted(set(manifest.shards) - {shard.name for shard in shards})):
        raise UserError(
            f"The shard {path / missing[0]} is missing ({len(missing)} of the "
            f"{len(manifest.shards)} that were packed). Copy it again, or pack again."
        )
    if not shards:
        raise Unreachable(
            f"The folder {path} holds no .tar shards. `vitscale pack` makes them from images."
        )
    return shards


def _in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """2.tar comes before 10.tar."""
    return sorted(paths, key=lambda p: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(p)), p))
