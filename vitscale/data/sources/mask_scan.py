"""Reading a set's masks once, to learn their values and find the faulty ones. It is cached."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from vitscale.data.io.cache import digest, report_damage, writing_the_cache
from vitscale.data.io.images import Undecodable, size_and_orientation
from vitscale.data.labels.mask_files import (
    GREY,
    BadMask,
    Reading,
    drawn_on,
    has_a_third_level,
    is_lossy,
    open_mask,
    runs_of,
    values_of,
)
from vitscale.data.sources.base import Pending
from vitscale.data.sources.field_stores import FieldStore
from vitscale.data.sources.index import index_folder
from vitscale.errors import UserError
from vitscale.runtime.launcher import placement
from vitscale.runtime.parallel import map_with_progress
from vitscale.store.json_files import StoredFile

MOST_LOCAL, MOST_REMOTE = 200_000, 2_000  # Of a larger set, about this many samples are checked.
_MOST_VALUES = 4096  # in one mask
_MOST_KEPT = 2**17  # distinct values in a part
_LEAST_PART, _MOST_PARTS, _AT_A_TIME = 256, 512, 32


class Value(NamedTuple):
    """A value in the masks. A palette gives it both an id and a colour, and other files one."""

    id: int | None
    colour: int | None

    @property
    def shown(self) -> int:
        """Its colour in a viewer, as 0xRRGGBB."""
        return (self.id or 0) * GREY if self.colour is None else self.colour

    @property
    def is_grey(self) -> bool:
        return self.colour is None or self.colour == (self.colour & 255) * GREY

    @property
    def as_id(self) -> int:
        return self.shown & 255 if self.id is None else self.id


class Count(NamedTuple):
    pixels: int
    masks: int
    first_sample: int


class _Part(StoredFile):
    """What some of the masks hold. A new way of reading them needs a new format_version."""

    values: list[tuple[Value, Count]] = []
    kinds: dict[str, Count] = {}
    problems: list[tuple[int, str]] = []
    busiest: tuple[int, int] = (0, 0)
    checksum_sum: int = 0  # A sum doesn't depend on how the set is cut into parts.

    @classmethod
    def needs_checksum(cls, version: int) -> bool:
        return True


@dataclass(frozen=True)
class MaskScan:
    scanned: int
    values: dict[Value, Count]
    # These count the masks that are "lossy", that have "only 0 and 255" or "255 and another id",
    # and, for images with an EXIF turn, that fit the "stored" or the "upright" image or "either".
    kinds: dict[str, Count]
    problems: list[tuple[int, str]]  # Each has a sample, and continues "The mask FILE".
    busiest: int  # This sample's mask has the most distinct values.
    checksum: int  # It covers the samples that every scan of the set reads.


def scan_masks(
    store: FieldStore, is_binary: bool, all_masks: bool = False, all_images: bool = False
) -> MaskScan:
    """Scan the masks, and compare their sizes with their images'.

    Of a large set, only evenly spaced samples are read, unless `all_masks` or `all_images` is true.
    """
    total = len(store.source)
    stride = max(1, -(-total // (MOST_REMOTE if store.source.is_remote else MOST_LOCAL)))
    samples = range(0, total, 1 if all_masks or all_images else stride)
    length = max(_LEAST_PART, -(-len(samples) // _MOST_PARTS))
    jobs = [samples[start : start + length] for start in range(0, len(samples), length)]
    all_images = all_images or stride == 1
    work = partial(_scan_part, store, is_binary, stride, all_images)
    store.source.cancel_requests()
    if identity := store.identity:
        key = digest(_Part().format_version, identity, is_binary, stride, all_images)
        paths = {job: index_folder() / f"masks-{digest(key, job)}.json" for job in jobs}
        parts = _cached(work, paths)
    else:
        parts = _in_processes(work, jobs, "Scanning masks")

    values, kinds = dict[Value, Count](), dict[str, Count]()
    for part in parts:
        for value, count in part.values:
            _add(values, value, count)
        for kind, count in part.kinds.items():
            _add(kinds, kind, count)
    problems = [problem for part in parts for problem in part.problems]
    busiest = max((part.busiest for part in parts), default=(0, 0))[1]
    checksum = sum(part.checksum_sum for part in parts) % 2**64
    return MaskScan(len(samples), values, kinds, problems, busiest, checksum)


def _add(counts: dict[Any, Count], key: Any, more: Count) -> None:
    if old := counts.get(key):
        counts[key] = Count(old.pixels + more.pixels, old.masks + more.masks, old.first_sample)
    elif len(counts) < _MOST_KEPT:
        counts[key] = more


def _in_processes(work: Callable[[range], Any], jobs: list[range], description: str) -> list[Any]:
    return map_with_progress(work, jobs, description) if jobs[1:] else list(map(work, jobs))


def _cached(work: Callable[[range], _Part], paths: dict[range, Path]) -> list[_Part]:
    """Share the parts among the ranks through file locks, as the indexing of shards does."""

    def load(job: range) -> _Part | None:
        with suppress(UserError):  # What is missing or damaged is made again.
            return _Part.read(paths[job])
        return None

    def make(job: range, waits: bool) -> _Part | None:
        path = paths[job]
        with suppress(Timeout), FileLock(path.with_suffix(".lock"), timeout=-1 if waits else 0):
            if not (part := load(job)):
                if path.exists():
                    report_damage(path)
                (part := work(job)).write(path)
            return part
        return None

    parts, jobs = {job: load(job) for job in paths}, list(paths)
    start = len(jobs) * placement().rank // placement().ranks
    jobs = jobs[start:] + jobs[:start]
    for waits, description in (False, "Scanning masks"), (True, "Waiting for others' masks"):
        jobs = [job for job in jobs if not parts[job]]
        with writing_the_cache():
            made = _in_processes(partial(make, waits=waits), jobs, description)
        parts |= dict(zip(jobs, made, strict=True))
    return [part for part in parts.values() if part]


def _scan_part(
    store: FieldStore, is_binary: bool, stride: int, all_images: bool, samples: range
) -> _Part:
    part, values, checksum = _Part(), dict[Value, Count](), 0
    for start in range(0, len(samples), _AT_A_TIME):
        some = samples[start : start + _AT_A_TIME]
        with_images = [sample for sample in some if all_images or sample % stride == 0]
        images = dict(zip(with_images, store.source.request(with_images), strict=True))
        for sample, read in zip(some, store.request(some), strict=True):
            try:
                mask = open_mask(read())
                pixels, kinds = _look_into(mask, is_binary, images.get(sample))
            except BadMask as reason:
                part.problems.append((sample, str(reason)))
                continue
            except Undecodable:  # A dataset's item fails as a whole, and counts as a bad image.
                continue
            for value, count in pixels.items():
                _add(values, value, Count(count, 1, sample))
            for kind in kinds:
                _add(part.kinds, kind, Count(mask.width * mask.height, 1, sample))
            part.busiest = max(part.busiest, (len(pixels), sample))
            if sample % stride == 0:
                content = mask.tobytes() + bytes(mask.getpalette() or ())
                checksum += zlib.crc32(content, sample % 2**32)
    store.source.cancel_requests()
    part.values, part.checksum_sum = list(values.items()), checksum
    return part


def _look_into(
    mask: Image.Image, is_binary: bool, image: Pending | None
) -> tuple[dict[Value, int], Sequence[str]]:
    """Return the pixels of each value in a mask, and the kinds that it is of."""
    kinds = []
    with suppress(Undecodable):  # Such an image is dealt with as in any other set.
        if image and (fits := drawn_on(mask, *size_and_orientation(image()))):
            kinds.append(fits)
    if is_lossy(mask):
        if not is_binary and has_a_third_level(mask):
            raise BadMask(
                "is a JPEG with more than black and white, so its compression has changed the "
                "classes' values. Export the masks again as PNG or, if it shows one soft-edged "
                "object, set --data.mask_format binary."
            )
        kinds.append("lossy")
    pixels = _pixels_by_value(mask, is_binary or is_lossy(mask))
    if (ids := {value.as_id for value in pixels}) == {0, 255}:
        kinds.append("only 0 and 255")
    elif 255 in ids and len(ids) > 1:
        kinds.append("255 and another id")
    return pixels, kinds


def _pixels_by_value(mask: Image.Image, is_binary: bool) -> dict[Value, int]:
    is_colour = mask.mode == "RGB" and not is_binary
    reading: Reading = "binary" if is_binary else "colours" if is_colour else "ids"
    of_runs, lengths = runs_of(values_of(mask, reading))
    distinct, codes = np.unique(of_runs, return_inverse=True)
    if len(distinct) > _MOST_VALUES:
        raise BadMask(f"has over {_MOST_VALUES:,} different values. Is it an image, and no mask?")
    found = distinct.tolist()
    if is_colour:
        keys = [Value(None, colour) for colour in found]
    elif mask.mode == "P" and not is_binary:
        palette = bytes(mask.getpalette() or ()).ljust(768, b"\0")
        keys = [Value(n, int.from_bytes(palette[3 * n : 3 * n + 3])) for n in found]
    else:
        keys = [Value(n, None) for n in found]
    return dict(zip(keys, np.bincount(codes, lengths).astype(np.int64).tolist(), strict=True))
