"""Naming the files that `predict` writes for each image."""

from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from vitscale.data.io.images import has_image_suffix
from vitscale.data.problems import printable
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import UserError

NameOf = Callable[[Dataset, int], str]


class Destinations(NamedTuple):
    output: Path | None  # It is a folder for masks, or a file for COCO's results.
    overlays: Path | None
    overwrite: bool = False


def file_in(folder: Path, name: str, sample: int, suffix: str) -> Path:
    """Return the path for an image's file, and make its folders."""
    path = folder / f"{_stem(name, sample)}.{suffix}"
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _stem(name: str, sample: int) -> str:
    """Drop an image's suffix, and any part of its name that would lead out of the folder."""
    path = PurePosixPath(name)
    parts = [part for part in path.parts if part not in ("/", "//", "..")] or [str(sample)]
    name = "/".join(parts)
    return name.rpartition(".")[0] if has_image_suffix(name) else name


def refuse_equal_names(sets: Sequence[Dataset], name_of: NameOf, suffix: str) -> None:
    seen: dict[str, str] = {}
    for samples in sets:
        for sample in range(len(samples)):
            name = _stem(name_of(samples, sample), sample)
            where = f"{printable(samples.key(sample))} in {samples.file_of(sample)}"
            if name in seen:
                raise UserError(
                    f"{seen[name]} and {where} would both be saved as {printable(name)}.{suffix}. "
                    "Rename one, or predict them into separate folders."
                )
            seen[name] = where
