"""Packing images, as people have them, into shuffled WebDataset shards."""

import io
import logging
import posixpath
import random
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import Any, cast

import numpy as np
from PIL import Image

from vitscale.config import DataConfig, ModelConfig
from vitscale.data.io.images import (
    Undecodable,
    decode,
    has_image_suffix,
    open_image,
    size_and_orientation,
    stretch,
)
from vitscale.data.labels.box_records import write_record
from vitscale.data.labels.box_tables import BoxTable
from vitscale.data.labels.boxes import Boxes
from vitscale.data.labels.captions import Captions
from vitscale.data.labels.legends import MAX_ID, Legend
from vitscale.data.labels.masks import Mask
from vitscale.data.labels.overlays import resize_mask
from vitscale.data.problems import Problem, log_remarks, refuse
from vitscale.data.sample import Field
from vitscale.data.sets.box_classes import match_box_sets, table_of
from vitscale.data.sets.captioned import captions_of
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.label_checks import odd_classes
from vitscale.data.sets.mask_classes import match_mask_sets
from vitscale.data.sets.matching import match_sets
from vitscale.data.sets.opening import open_dataset, packed_stores
from vitscale.data.sets.vetting import unfit_images
from vitscale.data.sources.annotation_kinds import CHOOSE, named_stores
from vitscale.data.sources.folders import ImageFolders, holds_loose_images
from vitscale.data.sources.index import checksum_of_packed
from vitscale.data.sources.parquet import Parquet, find_parquet, holds_captions
from vitscale.data.sources.side_files import Manifest, write_manifest
from vitscale.data.sources.spec import SetSpec
from vitscale.data.sources.tar import NO_LABEL, PACKED_AS, Sample, write_shard
from vitscale.errors import UserError
from vitscale.runtime.parallel import map_with_progress
from vitscale.store.atomic import new_folder, staged_folder

log = logging.getLogger(__name__)

_JPEG_QUALITY = 90
_DEFAULTS = DataConfig()
_OF_MASKS = "ignore_index", "mask_format"
_FIELDS: dict[str, Field] = {"masks": Mask(classes=0), "boxes": Boxes(), "captions": Captions()}


def pack(
    source: Path | str,
    dest: Path,
    samples_per_shard: int,
    seed: int = 0,
    workers: int | None = None,
    *,
    data: DataConfig = _DEFAULTS,
    unlabelled: bool = False,
    only: str | None = None,
    val_fraction: float = 0.0,
    max_side: int | None = None,
    short_side: int | None = None,
    skip_unreadable: bool = False,
    white_level: int | None = None,
    overwrite: bool = False,
) -> dict[Path, Manifest]:
    """Write the shards, and return the manifest of `dest` or of each split's folder in it."""
    inputs = source, data.labels, data.classes, data.train_list
    dest, packed = new_folder(dest, overwrite, inputs), dict[Path, Manifest]()
    options = samples_per_shard, workers, max_side, short_side, skip_unreadable, white_level
    try:
        with staged_folder(dest, overwrite) as draft:
            splits = _open(str(source), data, not unlabelled, only, val_fraction, dest)
            for split, samples, labelled, stores in splits:
                labelled = labelled and not stores
                samples, boxes = _with_annotations(samples, labelled, stores)
                refuse([] if white_level else unfit_images(samples, may_be_undecodable=True))
                order = list(range(len(samples)))
                random.Random(seed).shuffle(order)
                classes = samples.classes_of(slice(None)) * labelled
                parts = _hold_out(order, classes, val_fraction) if val_fraction else {split: order}
                packer = _Packer(samples, boxes, labelled, _has_repeated_keys(samples), *options)
                packed |= {dest / n: packer.write(draft / n, part) for n, part in parts.items()}
    except OSError as error:
        raise UserError(f"Can't pack {source} into {dest}: {error}") from error
    return packed


def _open(
    source: str, data: DataConfig, labelled: bool, only: str | None, val_fraction: float, dest: Path
) -> Iterator[tuple[str, Dataset, bool, list[str]]]:
    """Yield each split's folder name, its samples, whether they have labels, and their stores."""
    if only and not labelled:
        raise UserError("--only and --unlabelled contradict each other. Leave one out.")
    splits = find_parquet(source)
    if len(splits) > 1 and val_fraction:
        raise UserError(
            f"{source} has the splits {', '.join(splits)} already. Drop --val_fraction."
        )
    if splits and (data.labels or data.train_list or only not in (None, "captions")):
        raise UserError(
            f"{source} holds its own labels and splits. Pack it without a table or list."
        )
    for split, files in splits.items():
        with tempfile.TemporaryFile(dir=dest.parent) as spool:
            spec = SetSpec.of(data, paths=list(map(str, files)))
            has_captions = labelled and (bool(only) or holds_captions(files[0], spec))
            rows = Parquet(spec, spool, labelled, "://" not in source, has_captions)
            folder = split if len(splits) > 1 else ""
            if has_captions:
                spec = replace(spec, fields={"captions": _FIELDS["captions"]})
                yield folder, Dataset.of(rows, spec), False, ["captions"]
                continue
            is_hidden = labelled and len(splits) > 1 and not rows.has_labels
            if is_hidden:
                log.info("The split %s has no labels.", split)
            yield folder, Dataset.of(rows, spec), labelled and not is_hidden, []
    if splits:
        return
    stores = [only] if only else named_stores(data, [source]) if labelled else []
    spec = _spec(data, source, stores)
    if holds_loose_images(source):
        yield "", Dataset.of(ImageFolders(spec, whole=True), spec), labelled, stores
        return
    samples = open_dataset(spec, strict=False)
    if labelled and not stores and (stores := packed_stores(samples)):
        samples = open_dataset(_spec(data, source, stores), strict=False)
    yield "", samples, labelled, stores


def _spec(data: DataConfig, source: str, stores: list[str]) -> SetSpec:
    return SetSpec.of(data, paths=[source], fields={name: _FIELDS[name] for name in stores[:1]})


def _with_annotations(
    samples: Dataset, labelled: bool, stores: list[str]
) -> tuple[Dataset, BoxTable | None]:
    """Check the set, which was opened for its first store. Return it, and its boxes if any."""
    try:
        samples = with_boxes = _checked(samples, labelled)
        if stores[1:]:
            spec, source = (
                _spec(samples.spec.data, samples.spec.paths[0], stores[1:]),
                samples.source,
            )
            is_loose = isinstance(source, ImageFolders)
            with_boxes = Dataset.of(source, spec) if is_loose else open_dataset(spec)
            with_boxes = _checked(with_boxes, labelled)
    except UserError as error:
        if stores[1:]:
            raise type(error)(f"{error}\nThe data has both masks and boxes. {CHOOSE}") from error
        raise
    if not (field := with_boxes.spec.field_of(Boxes)):
        return samples, None
    return samples, replace(table_of(with_boxes), legend=field.legend)


def _checked(samples: Dataset, labelled: bool) -> Dataset:
    """Raise if the set can't be packed. Return it with its classes counted."""
    refuse(problems := samples.problems)
    if samples.spec.store == "masks":
        samples, _, _, mask_problems = match_mask_sets(samples, None, ModelConfig(), thorough=True)
        refuse(mask_problems)
    elif samples.spec.store == "boxes":
        samples = match_box_sets(samples, None, ModelConfig())[0]
    elif any(getattr(samples.spec.data, n) != getattr(_DEFAULTS, n) for n in _OF_MASKS):
        raise UserError(f"data.{' and data.'.join(_OF_MASKS)} need masks, as --data.labels.")
    if labelled:
        samples, _, _, label_problems = match_sets(samples, None)
        problems = problems + label_problems
        refuse(problems)
        # A single class may be meant: for validation, or for a part of a mixture.
        problems += odd_classes(samples, may_be_one=True, is_packed=True)
    log_remarks(samples.notes, problems)
    return samples


def _has_repeated_keys(samples: Dataset) -> bool:
    return len(set(map(samples.key, range(len(samples))))) < len(samples)


def _hold_out(order: list[int], classes: np.ndarray, fraction: float) -> dict[str, list[int]]:
    """Split off a fraction of each class, carrying roundings over. Each keeps one to train on."""
    by_class = defaultdict(list)
    for image in order:
        by_class[classes[image]].append(image)
    held: set[int] = set()
    seen = 0
    for images in by_class.values():
        seen += len(images)
        held.update(images[: min(len(images) - 1, round(fraction * seen) - len(held))])
    if not held:
        raise UserError(f"--val_fraction {fraction:g} of {len(order):,} images is none. Raise it.")
    return {"train": [i for i in order if i not in held], "val": [i for i in order if i in held]}


@dataclass(frozen=True)
class _Packer:
    samples: Dataset
    boxes: BoxTable | None
    labelled: bool
    names_the_file: bool  # If keys repeat across files, each path starts with its file.
    samples_per_shard: int
    workers: int | None
    max_side: int | None
    short_side: int | None
    skip_unreadable: bool
    white_level: int | None

    def write(self, folder: Path, images: list[int]) -> Manifest:
        folder.mkdir(exist_ok=True)
        starts = range(0, len(images), self.samples_per_shard)
        names = {start: f"shard-{number:06d}.tar" for number, start in enumerate(starts)}

        task = self.samples.task if self.labelled and self.samples.task != "single_label" else None
        mask = self.samples.spec.field_of(Mask)
        members = [
            PACKED_AS[store] for store, has in (("masks", mask), ("boxes", self.boxes)) if has
        ]

        def write_one(start: int) -> tuple[int, int]:
            path, part = folder / names[start], images[start : start + self.samples_per_shard]
            count = write_shard(path, self._samples(start, part))
            return count, checksum_of_packed(path, task, members)

        written = map_with_progress(write_one, starts, "Packing shards", self.workers)
        counts, checksums = zip(*written, strict=True)
        if not any(counts):
            raise UserError("None of the images can be read.")
        shards = dict(zip(names.values(), counts, strict=True))
        names_of_classes = self.samples.class_names if self.labelled or members else None
        by_name = dict(zip(shards, checksums, strict=True))
        manifest = Manifest(task=task, classes=names_of_classes, shards=shards, checksums=by_name)
        manifest.masks = _packed_legend(mask) if mask else None
        if self.boxes:  # Beside masks, which have a background, the boxes need their own names.
            manifest.boxes = self.boxes.legend if mask else Legend(self.boxes.legend.ids)
        write_manifest(folder, manifest)
        return manifest

    def _samples(self, start: int, images: list[int]) -> Iterator[Sample]:
        for number, image in enumerate(images, start):
            try:
                yield self._sample(number, image)
            except Undecodable as reason:
                where = self.samples.file_of(image), self.samples.key(image)
                problem = Problem(f"can't be read as an image: {reason}.", *where)
                if not self.skip_unreadable:
                    raise UserError(f"{problem} Fix it, or add --skip_unreadable.") from reason
                log.warning("%s It is left out.", problem)

    def _sample(self, number: int, image: int) -> Sample:
        path, encoded = self.samples.key(image), cast(bytes, self.samples.read(image))
        name, header, original = PurePosixPath(path), open_image(encoded), encoded
        kind = (header.format or "png").lower()
        suffix = name.suffix.lower()[1:] if has_image_suffix(name.suffix) else kind
        if self.white_level:
            encoded, kind, suffix = _stretched(encoded, self.white_level), "png", "png"
        if (longest := self._longest_side(header.size)) < max(header.size):
            suffix = "png" if kind in ("png", "gif", "bmp") else "jpeg"
            encoded = _reduced(decode(encoded), longest, suffix)
        elif self.skip_unreadable:
            decode(encoded)
        # webdataset ends a key at its first dot, and a plain tar header holds 100 bytes of name.
        key = f"{number:09d}_{re.sub(r'[^A-Za-z0-9-]', '_', name.stem)[:80]}"
        if self.names_the_file:
            path = f"{posixpath.basename(self.samples.file_of(image))}/{path}"
        suffix, mask = suffix.replace("jpeg", "jpg"), self._mask(image, original, encoded)
        annotations = {"masks": mask} if mask else {}
        if self.boxes:  # They stay in the pixels of the original, whose size they state.
            annotations["boxes"] = write_record(self.boxes, image)
        if self.samples.spec.field_of(Captions):
            (captions,) = captions_of(self.samples, [image])
            annotations["captions"] = "\n".join(captions).encode()
        return Sample(key, suffix, encoded, self._label(image), path, annotations)

    def _mask(self, image: int, original: bytes, packed: bytes) -> bytes | None:
        """Return a PNG of the classes' ids, upright and of the packed image's size."""
        if not (field := self.samples.spec.field_of(Mask)):
            return None
        ((read,),) = self.samples.request_fields([image]).values()
        upright = field.upright(field.decode(read()), *size_and_orientation(original))
        classes = resize_mask(np.asarray(upright), size_and_orientation(packed)[0][::-1])
        legend = _packed_legend(field)
        ids = np.array(legend.ids + legend.ignored)[classes]
        is_small = ids.max() < 2**8
        Image.fromarray(ids.astype(np.uint8 if is_small else np.uint16)).save(
            file := io.BytesIO(), "png"
        )
        return file.getvalue()

    def _label(self, image: int) -> int | list[Any]:
        if not self.labelled:
            return NO_LABEL
        numbers = self.samples.numbers_of(image)
        return numbers[0] if self.samples.task == "single_label" else numbers

    def _longest_side(self, size: tuple[int, int]) -> int:
        """Return the longest side that an image may keep under both size limits."""
        short, long = sorted(size)
        by_short = round(long * self.short_side / short) if self.short_side else long
        return min(long, by_short, self.max_side or long)


def _packed_legend(mask: Mask) -> Legend:
    """Return the classes, with one value for all ignored pixels: 255, unless a class has that."""
    ids = set(mask.legend.ids)
    free = (value for value in chain(range(255, -1, -1), range(MAX_ID, 0, -1)) if value not in ids)
    return Legend(mask.legend.ids, colours=mask.legend.colours, ignored=(next(free),))


def _reduced(picture: Image.Image, max_side: int, kind: str) -> bytes:
    picture.thumbnail((max_side, max_side), Image.Resampling.LANCZOS)
    file = io.BytesIO()
    # The original's profile and EXIF are dropped, since the picture is upright and RGB.
    picture.save(file, kind, quality=_JPEG_QUALITY, icc_profile=None, exif=b"")
    return file.getvalue()


def _stretched(encoded: bytes, white_level: int) -> bytes:
    stretch(encoded, white_level).save(file := io.BytesIO(), "png")
    return file.getvalue()
