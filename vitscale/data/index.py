"""The cached table of where every sample lies, memory-mapped and shared by all processes."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from vitscale.data.parallel import map_with_progress
from vitscale.data.scan import ROW, scan_shard
from vitscale.errors import Unreachable
from vitscale.files import cache_folder, staged
from vitscale.launcher import placement

FORMAT_VERSION = 1


def build_index(shards: Sequence[Path]) -> Path:
    """The .npy file with a ROW for each sample of `shards`. Only what is not cached is scanned."""
    cache = cache_folder(f"index-v{FORMAT_VERSION}")
    parts = [cache / f"shard-{_digest(_identity(shard))}.npy" for shard in shards]
    whole = cache / f"set-{_digest(' '.join(part.name for part in parts))}.npy"
    if whole.exists():
        return whole

    # Each rank starts at its own place and passes over what others have cached meanwhile. That
    # shares the work with no collective to time out, and holds if the cache is local to a node.
    here = placement()
    start = len(shards) * here.rank // here.ranks
    jobs = list(zip(shards, parts, strict=True))
    jobs = [(shard, part) for shard, part in jobs[start:] + jobs[:start] if not part.exists()]
    try:
        map_with_progress(_index_shard, jobs, "Indexing shards")
        with FileLock(whole.with_suffix(".lock")):
            if not whole.exists():
                _join(parts, whole)
    except OSError as error:
        raise Unreachable(
            f"Can't write the index in {cache}: {error.strerror}. "
            "Set VITSCALE_CACHE to a folder that you can write, and that has room."
        ) from error
    return whole


def _identity(shard: Path) -> str:
    try:
        status = shard.stat()
    except OSError as error:
        raise Unreachable(f"Can't read the shard {shard}: {error.strerror}.") from error
    return f"{shard.resolve()} {status.st_size} {status.st_mtime_ns}"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _index_shard(shard: Path, part: Path) -> None:
    if not part.exists():
        rows = scan_shard(shard)
        with staged(part, replace=False) as draft, draft.open("wb") as file:
            np.save(file, rows)


def _join(parts: Sequence[Path], whole: Path) -> None:
    """Part by part, so that the whole table is never in memory."""
    total = sum(len(np.load(part, mmap_mode="r")) for part in parts)
    header = {"descr": ROW.descr, "fortran_order": False, "shape": (total,)}
    with staged(whole, replace=False) as draft, draft.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for number, part in enumerate(parts):
            rows = np.load(part)
            rows["shard"] = number
            file.write(rows.tobytes())
