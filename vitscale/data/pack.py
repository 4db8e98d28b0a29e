"""Packing images, as people have them, into shuffled WebDataset shards."""

import io
import logging
import os
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import cast

import numpy as np
from PIL import Image

from vitscale.config import DataConfig
from vitscale.data.dataset import open_dataset
from vitscale.data.discovery import Manifest, is_shard_name, mixed_splits, write_manifest
from vitscale.data.images import (
    SIGNATURE_BYTES,
    Undecodable,
    decode,
    files_under,
    has_image_suffix,
    has_signature,
    is_visible,
    open_image,
    read_image_file,
)
from vitscale.data.index import FOLDER
from vitscale.data.labels import Labels, given_class_list
from vitscale.data.parallel import map_with_progress
from vitscale.data.problems import Problem, refuse
from vitscale.data.remote import RetryPolicy, composed, locate_file
from vitscale.data.shards import Shards
from vitscale.data.splits import settle_classes
from vitscale.data.tables import Asked, Lookup, NoLabel, read_table
from vitscale.data.tar import NO_LABEL, Sample, write_shard
from vitscale.errors import UserError
from vitscale.files import new_folder, staged

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Originals:
    names: list[str]
    labels: np.ndarray  # NO_LABEL throughout, if they are unlabelled
    class_names: list[str] | None
    read: Callable[[int], bytes]
    problem: Callable[[int, str], Problem]


def find_originals(source: str, data: DataConfig, labelled: bool) -> Originals:
    if not os.path.isdir(source):  # noqa: PTH112 (Path.is_dir raises on a long pattern)
        return _in_shards(source, data, labelled)
    folder = Path(source)
    images, others = list[str](), list[str]()
    for name in files_under(folder):
        (images if _is_image(folder, name) else others).append(name)
    if any(map(is_shard_name, others)) and len(images) < len(others):
        return _in_shards(source, data, labelled)
    if not images:
        raise UserError(f"{folder} holds no images. Lay them out as {folder}/CLASS/IMAGE.")
    if splits := mixed_splits(images):
        raise UserError(f"{folder} holds several splits: {splits}. Pack each by itself.")
    if data.image_field or data.label_field not in (None, FOLDER):
        raise UserError(
            f"Fields are the members of a tar, but {folder} holds loose files. Make one, as "
            "`tar cf all.tar FOLDER` does, and pack that with the same flags."
        )
    if others:
        log.warning(
            "Left out %d files that are not images, such as %s.", len(others), folder / others[0]
        )
    return _in_folder(folder, images, data, labelled)


def _in_shards(source: str, data: DataConfig, labelled: bool) -> Originals:
    samples = open_dataset([source], data)
    if labelled:
        refuse(settle_classes(samples, None, None)[1])
    for remark in *samples.notes, *samples.problems:
        log.info("%s", remark)
    everything = np.arange(len(samples))
    return Originals(
        names=list(map(samples.key, range(len(samples)))),
        labels=samples.labels(everything) if labelled else np.full(len(samples), NO_LABEL),
        class_names=samples.class_names if labelled else None,
        read=cast(Shards, samples.source).read,
        problem=lambda sample, message: Problem(
            message, samples.file_of(sample), samples.key(sample)
        ),
    )


def _in_folder(folder: Path, names: list[str], data: DataConfig, labelled: bool) -> Originals:
    def problem(image: int, message: str) -> Problem:
        return Problem(message, str(folder), names[image])

    def read(image: int) -> bytes:
        return read_image_file(folder / names[image])

    if not labelled:
        return Originals(names, np.full(len(names), NO_LABEL), None, read, problem)
    if data.labels:
        written = _from_table(folder, names, data.labels, data)
        distinct = list(dict.fromkeys(written))
    else:
        written, distinct = _from_folders(folder, names)
    firsts = {label: image for image, label in reversed(list(enumerate(written)))}

    def blame(place: int, message: str) -> Problem:
        return problem(firsts.get(distinct[place], 0), message)

    labels = Labels(distinct, not data.labels, None, given_class_list(data), blame)
    refuse(labels.problems)
    numbers = dict(zip(distinct, labels.numbers.tolist(), strict=False))
    return Originals(
        names, np.array([numbers[w] for w in written]), labels.class_names, read, problem
    )


def _from_folders(folder: Path, names: list[str]) -> tuple[list[str], list[str]]:
    """Each image's class, and all the classes: one whose folder is empty keeps its number."""
    if loose := next((name for name in names if "/" not in name), None):
        raise UserError(
            f"{folder / loose} is in no class folder. Lay images out as {folder}/CLASS/IMAGE, "
            "give a table as --data.labels, or add --unlabelled."
        )
    classes = [composed(e.name) for e in folder.iterdir() if e.is_dir() and is_visible(e.name)]
    return [composed(name.partition("/")[0]) for name in names], list(dict.fromkeys(classes))


def _from_table(folder: Path, names: list[str], table_name: str, data: DataConfig) -> list[str]:
    table = locate_file(table_name, RetryPolicy.of(data))
    lookup = Lookup(read_table(table, Asked.of(data)), str(table))
    labels, problems = [], []
    for name in names:
        try:
            labels.append(lookup.label(name, folder.resolve().name))
        except NoLabel as reason:
            problems.append(Problem(str(reason), str(folder), name))
    refuse(problems)
    unused, example = lookup.unused()
    if unused:
        log.warning("%d rows of %s, such as %r, name no image.", unused, table, example)
    return labels


def _is_image(folder: Path, name: str) -> bool:
    if has_image_suffix(name) or not (folder / name).is_file():
        return has_image_suffix(name)
    with (folder / name).open("rb") as file:
        return has_signature(file.read(SIGNATURE_BYTES))


# Shuffling the images, holding some out, and writing a set that appears only once it is whole.

_JPEG_QUALITY = 90
_DEFAULTS = DataConfig()


def pack(
    source: Path | str,
    dest: Path,
    samples_per_shard: int,
    seed: int = 0,
    workers: int | None = None,
    *,
    data: DataConfig = _DEFAULTS,
    unlabelled: bool = False,
    val_share: float = 0.0,
    max_side: int | None = None,
    short_side: int | None = None,
    skip_unreadable: bool = False,
) -> dict[Path, Manifest]:
    """Returns each folder of shards: `dest`, or with a `val_share`, its train and val."""
    dest = new_folder(dest)
    try:
        originals = find_originals(str(source), data, labelled=not unlabelled)
        order = list(range(len(originals.names)))
        random.Random(seed).shuffle(order)
        splits = _hold_out(order, originals, val_share) if val_share else {"": order}
        sides = max_side, short_side
        packer = _Packer(originals, samples_per_shard, workers, *sides, skip_unreadable)
        with staged(dest) as draft:
            return {dest / name: packer.write(draft / name, part) for name, part in splits.items()}
    except OSError as error:
        raise UserError(f"Can't pack {source} into {dest}: {error}") from error


def _hold_out(order: list[int], originals: Originals, fraction: float) -> dict[str, list[int]]:
    """That fraction of each class, with the roundings carried over. No class gives up its last."""
    by_class = defaultdict(list)
    for image in order:
        by_class[originals.labels[image]].append(image)
    held: set[int] = set()
    seen = 0
    for images in by_class.values():
        seen += len(images)
        held.update(images[: min(len(images) - 1, round(fraction * seen) - len(held))])
    if not held:
        raise UserError(f"--val_share {fraction:g} of {len(order):,} images is none. Raise it.")
    return {"train": [i for i in order if i not in held], "val": [i for i in order if i in held]}


@dataclass(frozen=True)
class _Packer:
    originals: Originals
    samples_per_shard: int
    workers: int | None
    max_side: int | None
    short_side: int | None
    skip_unreadable: bool

    def write(self, folder: Path, images: list[int]) -> Manifest:
        folder.mkdir(parents=True)
        starts = range(0, len(images), self.samples_per_shard)
        names = {start: f"shard-{number:06d}.tar" for number, start in enumerate(starts)}

        def write_one(start: int) -> int:
            part = images[start : start + self.samples_per_shard]
            return write_shard(folder / names[start], self._samples(start, part))

        counts = map_with_progress(write_one, starts, "Packing shards", self.workers)
        if not any(counts):
            raise UserError("None of the images can be read.")
        shards = dict(zip(names.values(), counts, strict=True))
        manifest = Manifest(classes=self.originals.class_names, shards=shards)
        write_manifest(folder, manifest)
        return manifest

    def _samples(self, start: int, images: list[int]) -> Iterator[Sample]:
        for number, image in enumerate(images, start):
            try:
                yield self._sample(number, image)
            except Undecodable as reason:
                problem = self.originals.problem(image, f"can't be read as an image: {reason}.")
                if not self.skip_unreadable:
                    raise UserError(f"{problem} Fix it, or add --skip_unreadable.") from reason
                log.warning("%s It is left out.", problem)

    def _sample(self, number: int, image: int) -> Sample:
        name, encoded = PurePosixPath(self.originals.names[image]), self.originals.read(image)
        header = open_image(encoded)
        kind = (header.format or "png").lower()
        suffix = name.suffix.lower()[1:] if has_image_suffix(name.suffix) else kind
        if (longest := self._longest_side(header.size)) < max(header.size):
            suffix = "png" if kind in ("png", "gif", "bmp") else "jpeg"
            encoded = _reduced(decode(encoded), longest, suffix)
        elif self.skip_unreadable:
            decode(encoded)
        # webdataset ends a key at its first dot, and a plain tar header holds 100 bytes of name.
        key = f"{number:09d}_{re.sub(r'[^A-Za-z0-9-]', '_', name.stem)[:80]}"
        return Sample(
            key, suffix.replace("jpeg", "jpg"), encoded, int(self.originals.labels[image])
        )

    def _longest_side(self, size: tuple[int, int]) -> int:
        """That the image may keep under both bounds."""
        short, long = sorted(size)
        by_short = round(long * self.short_side / short) if self.short_side else long
        return min(long, by_short, self.max_side or long)


def _reduced(picture: Image.Image, max_side: int, kind: str) -> bytes:
    picture.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    file = io.BytesIO()
    # Without the original's profile and EXIF: the picture is now upright, and RGB.
    picture.save(file, kind, quality=_JPEG_QUALITY, icc_profile=None, exif=b"")
    return file.getvalue()
