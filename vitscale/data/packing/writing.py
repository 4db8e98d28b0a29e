"""One shard, as plain webdataset reads it."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from vitscale.data.indexing.contents import NO_LABEL
from vitscale.files import make_durable


class Sample(NamedTuple):
    key: str
    suffix: str
    encoded: bytes
    label: int


def write_shard(path: Path, samples: Iterable[Sample]) -> int:
    """Returns how many there were."""
    from webdataset import TarWriter  # imports torch

    count = 0
    # An open file, because webdataset would run a name that starts with `pipe:`.
    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        for key, suffix, encoded, label in samples:
            labelled = {} if label == NO_LABEL else {"cls": str(label).encode()}
            writer.write({"__key__": key, suffix: encoded, **labelled})
            count += 1
    make_durable(path)
    return count
