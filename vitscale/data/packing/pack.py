"""Shuffling the images, holding some out, and writing a set that appears only once it is whole."""

import io
import logging
import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from PIL import Image

from vitscale.config import DataConfig
from vitscale.data.decoding import Undecodable, decode, open_image
from vitscale.data.finding.manifest import Manifest, write_manifest
from vitscale.data.image_files import has_image_suffix
from vitscale.data.packing.originals import Originals, find_originals
from vitscale.data.packing.writing import Sample, write_shard
from vitscale.data.parallel import map_with_progress
from vitscale.errors import UserError
from vitscale.files import new_folder, staged

log = logging.getLogger(__name__)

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


def _hold_out(order: list[int], originals: Originals, share: float) -> dict[str, list[int]]:
    """That share of each class, with the roundings carried over. No class gives up its last."""
    by_class = defaultdict(list)
    for image in order:
        by_class[originals.labels[image]].append(image)
    held: set[int] = set()
    seen = 0
    for images in by_class.values():
        seen += len(images)
        held.update(images[: min(len(images) - 1, round(share * seen) - len(held))])
    if not held:
        raise UserError(f"--val_share {share:g} of {len(order):,} images is none. Raise it.")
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
                    raise UserError(f"{problem} Mend it, or add --skip_unreadable.") from reason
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
