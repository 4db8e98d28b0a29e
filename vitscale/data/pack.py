"""A tree of class folders into shuffled WebDataset shards."""

import logging
import os
import random
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from vitscale.data.manifest import Manifest, write_manifest
from vitscale.data.parallel import map_with_progress
from vitscale.data.scan import IMAGE_SUFFIXES
from vitscale.errors import UserError
from vitscale.files import staged

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    key: str
    suffix: str
    encoded: bytes
    label: int


def pack(
    folder: Path, dest: Path, samples_per_shard: int, seed: int = 0, workers: int | None = None
) -> Manifest:
    """`dest` appears only once it is whole."""
    dest = dest.resolve()
    if dest.exists() and (not dest.is_dir() or any(dest.iterdir())):
        raise UserError(f"{dest} already exists. Give a new or an empty folder.")
    try:
        classes, images = _list_images(folder)
        random.Random(seed).shuffle(images)
        shards = {
            f"shard-{number:06d}.tar": (start, images[start : start + samples_per_shard])
            for number, start in enumerate(range(0, len(images), samples_per_shard))
        }
        counts = {name: len(part) for name, (_, part) in shards.items()}
        manifest = Manifest(classes=classes, shards=counts)
        with staged(dest) as draft:
            draft.mkdir(parents=True)
            jobs = [(draft / name, start, part) for name, (start, part) in shards.items()]
            map_with_progress(_pack_shard, jobs, "Packing shards", workers)
            write_manifest(draft, manifest)
    except OSError as error:
        raise UserError(f"Can't pack {folder} into {dest}: {error}") from error
    return manifest


def write_shard(path: Path, samples: Iterable[Sample]) -> None:
    from webdataset import TarWriter  # imports torch

    # An open file, because webdataset would run a name that starts with `pipe:`.
    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        for key, suffix, encoded, label in samples:
            writer.write({"__key__": key, suffix: encoded, "cls": str(label).encode()})


def _list_images(folder: Path) -> tuple[list[str], list[tuple[Path, int]]]:
    entries = sorted(entry for entry in folder.iterdir() if _is_visible(entry.name))
    class_folders = [entry for entry in entries if entry.is_dir()]
    others = [entry for entry in entries if not entry.is_dir()]
    if loose := next(filter(_is_image, others), None):
        raise UserError(f"{loose} is in no class folder. Lay images out as {folder}/CLASS/IMAGE.")

    images: list[tuple[Path, int]] = []
    for label, class_folder in enumerate(class_folders):
        files = _files_under(class_folder)
        images += [(file, label) for file in files if _is_image(file)]
        others += [file for file in files if not _is_image(file)]
    if not images:
        raise UserError(f"{folder} holds no images. Lay them out as {folder}/CLASS/IMAGE.")
    if others:
        log.warning("Left out %d files that are not images, such as %s.", len(others), others[0])
    return [class_folder.name for class_folder in class_folders], images


def _files_under(folder: Path) -> list[Path]:
    files = []
    with os.scandir(folder) as entries:  # it knows what is a folder without a stat for each file
        for entry in entries:
            if _is_visible(entry.name):
                files += _files_under(Path(entry)) if entry.is_dir() else [Path(entry)]
    return sorted(files)


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _pack_shard(path: Path, start: int, images: list[tuple[Path, int]]) -> None:
    write_shard(path, (_read(number, *image) for number, image in enumerate(images, start)))


def _read(number: int, path: Path, label: int) -> Sample:
    try:
        Image.open(path).close()  # the header only
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"Can't read {path} as an image: {error}. Mend or remove it.") from error
    # webdataset ends a key at its first dot, and a plain tar header holds 100 bytes of name.
    key = f"{number:09d}_{re.sub(r'[^A-Za-z0-9-]', '_', path.stem)[:80]}"
    suffix = path.suffix.lower()[1:].replace("jpeg", "jpg")
    return Sample(key, suffix, path.read_bytes(), label)
