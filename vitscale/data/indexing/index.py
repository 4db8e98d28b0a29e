"""The cached table of all a set's samples, memory-mapped and shared by all processes."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from filelock import FileLock

from vitscale.data.indexing.contents import ROW
from vitscale.data.indexing.joining import LabelSource, Summary, join
from vitscale.data.indexing.shard_cache import CachedShard, digest, index_folder, writing_the_cache
from vitscale.files import staged


@dataclass(frozen=True)
class Index:
    path: Path  # of the rows; the other files differ in their suffix

    @cached_property
    def rows(self) -> np.ndarray:
        """A ROW for each sample. Its label is a place in `summary.labels`."""
        is_empty = not self.path.stat().st_size  # which can't be mapped
        return np.empty(0, ROW) if is_empty else np.asarray(np.memmap(self.path, ROW, "r"))

    @cached_property
    def summary(self) -> Summary:
        return Summary(**json.loads(self.path.with_suffix(".json").read_bytes()))

    @property
    def rows_used(self) -> np.ndarray:
        """Which rows of the label table name a sample."""
        return np.fromfile(self.path.with_suffix(".used"), bool)


def build_index(shards: Sequence[CachedShard], source: LabelSource) -> Index:
    parts = [f"{shard.contents.name} {shard.shard.stem}" for shard in shards]
    path = index_folder() / f"set-{digest(source.identity, *parts)}.rows"
    files = [path.with_suffix(suffix) for suffix in (".json", ".used", ".rows")]
    if not all(map(Path.exists, files)):
        with writing_the_cache(), FileLock(path.with_suffix(".lock")):
            if not all(map(Path.exists, files)):
                _write(shards, source, path)
    return Index(path)


def _write(shards: Sequence[CachedShard], source: LabelSource, path: Path) -> None:
    with (
        staged(path, replace=False) as rows,
        staged(path.with_suffix(".json"), replace=False) as summary_file,
        staged(path.with_suffix(".used"), replace=False) as used_file,
    ):
        with rows.open("wb") as file:
            summary, used = join(shards, source, file)
        summary_file.write_text(json.dumps(asdict(summary)))
        used_file.write_bytes(used.tobytes())
