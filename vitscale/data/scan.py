"""Reading one tar's headers into a table of its samples."""

import posixpath
import tarfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from vitscale.errors import UserError

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".avif"}
)
ROW = np.dtype([("offset", "<i8"), ("size", "<u4"), ("label", "<i4"), ("shard", "<u4")])
NO_LABEL = -1
_MAX_LABEL_BYTES = 64


def scan_shard(path: Path) -> np.ndarray:
    """A ROW for each image, in the tar's order. `shard` is left at 0."""
    images: dict[str, tarfile.TarInfo] = {}
    labels: dict[str, int] = {}
    try:
        # Unbuffered, or each header would pull in the start of its image as well.
        with path.open("rb", buffering=0) as file, tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                key, suffix = posixpath.splitext(posixpath.normpath(member.name))
                is_image, is_label = suffix.lower() in IMAGE_SUFFIXES, suffix.lower() == ".cls"
                is_litter = posixpath.basename(key).startswith("._")
                if member.isdir() or is_litter or not (is_image or is_label):
                    continue
                if not member.isfile() or member.issparse():
                    raise UserError(
                        f"{member.name} in {path} is a link or a sparse file. "
                        "Make the tar with --dereference --hard-dereference."
                    )
                if key in (images if is_image else labels):
                    kind = "images" if is_image else "labels"
                    raise UserError(f"The sample {key} in {path} has two {kind}. It must have one.")
                if is_image:
                    images[key] = member
                else:
                    labels[key] = _read_label(file, member, path)
            _check_ending(file, tar.offset)
    except (tarfile.TarError, OSError) as error:
        raise UserError(f"The shard {path} is not a whole, uncompressed tar: {error}") from error

    if orphan := next((key for key in labels if key not in images), None):
        raise UserError(f"The sample {orphan} in {path} has a label but no image.")
    rows = [(m.offset_data, m.size, labels.get(key, NO_LABEL), 0) for key, m in images.items()]
    return np.array(rows, dtype=ROW)


def member_name(path: Path, offset: int) -> str:
    """The name of the member whose bytes start at `offset`. Slow: it is for error messages."""
    with tarfile.open(path, mode="r:") as tar:
        return next(member.name for member in tar if member.offset_data == offset)


def _read_label(file: BinaryIO, member: tarfile.TarInfo, path: Path) -> int:
    file.seek(member.offset_data)
    wanted = min(member.size, _MAX_LABEL_BYTES)
    text = file.read(wanted)
    if len(text) < wanted:
        raise tarfile.ReadError(f"it ends inside {member.name}")
    if not text.strip().isdigit() or int(text) >= 2**31:
        raise UserError(
            f"The label {member.name} in {path} is out of range: it holds "
            f"{text.decode(errors='replace')!r}. It must be a whole number from 0."
        )
    return int(text)


def _check_ending(file: BinaryIO, offset: int) -> None:
    """tarfile takes a cut between members, or a damaged header, for the end."""
    file.seek(offset)
    ending = file.read(4 * tarfile.RECORDSIZE)
    if len(ending) < tarfile.BLOCKSIZE or any(ending):
        raise tarfile.ReadError(f"it is cut short or damaged at byte {offset:,}")
