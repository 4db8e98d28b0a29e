"""Which files are images, and how large one may be."""

import os
import re
from pathlib import Path

MAX_FILE_BYTES = 256 * 2**20
MAX_PIXELS = 150_000_000
SIGNATURE_BYTES = 12

# Fixed, so that Pillow's version doesn't decide how many samples a shard has.
IMAGE_SUFFIXES = frozenset(
    {
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".avif", ".gif"),
        *(".bmp", ".dib", ".tif", ".tiff", ".jp2", ".j2k", ".jpx", ".jpf", ".ppm", ".pgm", ".pbm"),
        *(".pnm", ".pfm", ".tga", ".pcx", ".ico", ".psd", ".qoi", ".sgi", ".dds", ".xbm", ".xpm"),
        *(".heic", ".heif", ".jxl"),  # these need a plug-in, but must not be passed over in silence
    }
)
_SIGNATURES = re.compile(rb"(?s)\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*")


def has_signature(start: bytes) -> bool:
    """Whether a file that starts so is a JPEG, PNG, GIF, WebP or TIFF, whatever its name."""
    return bool(_SIGNATURES.match(start))


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def is_litter(name: str) -> bool:
    """What desktops and notebooks leave in folders."""
    *folders, base = name.split("/")
    return (
        base.startswith("._")
        or base in (".DS_Store", "Thumbs.db", "desktop.ini")
        or not {"__MACOSX", ".AppleDouble", ".ipynb_checkpoints", "@eaDir"}.isdisjoint(folders)
    )


def files_under(folder: Path) -> list[str]:
    """The visible ones, as paths from `folder` on, sorted."""
    with os.scandir(folder) as listing:  # it knows what is a folder without a stat for each file
        entries = sorted((e for e in listing if is_visible(e.name)), key=lambda e: e.name)
    files = []
    for entry in entries:
        inner = files_under(Path(entry)) if entry.is_dir() else None
        files += [entry.name] if inner is None else [f"{entry.name}/{name}" for name in inner]
    return files


def is_visible(name: str) -> bool:
    return not (name.startswith(".") or is_litter(name) or is_litter(f"{name}/"))


def read_image_file(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise OSError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    return path.read_bytes()
