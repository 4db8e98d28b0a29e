"""The check of a set's images before use, which every command makes.

It reads a fixed sample, so it takes a few seconds whatever the size of the set.
"""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
from PIL import Image

from vitscale.data.io.images import (
    Picture,
    Undecodable,
    decode,
    has_deep_colour,
    is_deep,
    open_image,
    spans_0_to_1,
)
from vitscale.data.problems import Problem
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.label_checks import files_in_common

_IMAGES_DECODED, _IMAGES_COMPARED, _CLASSES_TRIED, _TRIES_IN_A_CLASS = 256, 1024, 1024, 16
_FEWEST_IMAGES, _MOST_BYTES = 16, 2**26  # If the images are large, fewer are read.
_MOST_ROWS, _ROWS_IN_A_RUN, _MANY_OF_ONE_SIZE = 2**24, 2**14, 64
_FAINTEST = 16  # Out of 255, this is the brightest that 12 bits stored in 16 can be.


def vet(train: Dataset, scored: Mapping[str, Dataset], seen: Collection[str] = ()) -> list[Problem]:
    """Return what is wrong with a run's images. `seen` names the sets that may be trained on."""
    problems = unfit_images(train) or classes_without_images(train)
    for name, val in scored.items():
        problems += unfit_images(val) or ([] if name in seen else leakage(train, val, name))
    return problems


def unfit_images(samples: Dataset, may_be_undecodable: bool = False) -> list[Problem]:
    """Return a problem if too many images can't be decoded, or if decoding loses their content."""
    failures, deep, chosen = {}, list[Picture](), _draw(samples, _IMAGES_DECODED)
    for sample, image in _read(samples, chosen):
        try:
            if isinstance(image, Undecodable):
                raise image
            decode(image, least_side=1)
            if len(deep) < _FEWEST_IMAGES and (is_deep(image) or has_deep_colour(image)):
                deep.append(image)
        except Undecodable as reason:
            failures[sample] = str(reason)
    failures = samples.lacking_fields(chosen.tolist()) | failures
    too_many = [] if may_be_undecodable else too_many_undecodable(samples, failures, len(chosen))
    return too_many or ([] if samples.spec.white_level else _misscaled(samples, deep))


# Images that can't be decoded.


def undecodable_allowed(samples: int, fraction: float | None) -> int:
    """Return how many of that many images data.max_undecodable allows."""
    if fraction is None:
        return max(samples // 100, min(10, samples // 4))
    return int(fraction * samples + 1e-9)  # 0.29 * 100 is just under 29.


def too_many_undecodable(
    samples: Dataset, failures: Mapping[int, str], tried: int | None = None
) -> list[Problem]:
    """Return a problem if these failures, among `tried` images or all, exceed the limit."""
    total, tried = len(samples), tried or len(samples)
    allowed = undecodable_allowed(total, samples.spec.max_undecodable)
    if len(failures) < tried and not _exceeds(len(failures), tried, total, allowed):
        return []
    first = samples.undecodable(*min(failures.items())) if failures else None
    message = (
        f"{first} That makes {len(failures):,} of the {tried:,} images tried, and "
        f"data.max_undecodable allows {allowed:,} of all {total:,}. `vitscale check --decode` "
        "lists them. Convert or remove them, or raise --data.max_undecodable."
    )
    return [Problem(message)] if first else []


def classes_without_images(train: Dataset) -> list[Problem]:
    """Return a problem if a class has no image that can be decoded. The rarest are tried."""
    if train.task != "single_label" or not train.outputs or train.spec.max_undecodable == 1:
        return []
    examples = train.examples_of_rarest_classes(_most_read(train, _CLASSES_TRIED))
    for sample in [n for n, image in _read(train, examples) if not _decodes(image)]:
        rows = np.flatnonzero(train.classes_of(slice(_MOST_ROWS)) == (label := train.label(sample)))
        tries = np.linspace(0, len(rows) - 1, min(len(rows), _TRIES_IN_A_CLASS), dtype=int)
        if len(rows) and not any(_decodes(image) for _, image in _read(train, rows[tries])):
            return [class_without_images(train, label, sample)]
    return []


def class_without_images(train: Dataset, label: int, example: int) -> Problem:
    return Problem(
        f"The class {train.classes.name(label)!r} would never be seen: its images, such as "
        f"{train.key(example)} in {train.file_of(example)}, can't be decoded. Convert them, or to "
        "train without that class, set --data.max_undecodable 1."
    )


def _decodes(image: Picture | Undecodable) -> bool:
    with suppress(Undecodable):
        return not isinstance(image, Undecodable) and bool(decode(image, least_side=1))
    return False


# 16-bit and float images whose range isn't the one that decoding takes them to have.


def _misscaled(samples: Dataset, images: Sequence[Picture]) -> list[Problem]:
    originals = [np.nan_to_num(np.asarray(open_image(image)), posinf=0) for image in images]
    lost = [
        values
        for image, values in zip(images, originals, strict=True)
        if values.any() and _is_lost(np.asarray(decode(image)), values)
    ]
    scales = {spans_0_to_1(values) for values in originals if values.dtype.kind == "f"}
    if 2 * len(lost) <= len(images) and len(scales) < 2:
        return []
    where = f"The images at {samples.file_of(0)}"
    if any(values.ndim == 3 for values in lost):
        message = (
            f"{where} are in 16-bit colour, of which only the upper 8 bits are read, and those are "
            "almost black. Convert them to 8 bits, or if that is meant, set "
            "--data.white_level 65535."
        )
        return [Problem(message)]
    least, peak = min(v.min() for v in originals), max(v.max() for v in originals)
    level = 2 ** max(1, int(peak).bit_length()) - 1
    message = (
        f"{where} have values from {least:,.6g} to {peak:,.6g}, which would decode to black or "
        f"white, or on two scales. Say which value is white: --data.white_level {level}, or for "
        f"pack, --white_level {level}."
    )
    return [Problem(f"{message} Values under 0 are black." if least < 0 else message)]


def _is_lost(pixels: np.ndarray, values: np.ndarray) -> bool:
    """Return whether most of an image's `values` are black or white in its decoded `pixels`."""
    float_white = 1 if spans_0_to_1(values) else 255
    white = 65535 if values.dtype.kind in "iu" else float_white
    is_clipped = (values > white).mean() > 0.5 or (values < 0).mean() > 0.25
    return bool(pixels.max() < _FAINTEST or is_clipped)


# Validation images that are trained on.


def leakage(train: Dataset, val: Dataset, name: str) -> list[Problem]:
    """Return a problem if more than a few of `val`'s images are in `train`, byte for byte."""
    total = len(val)
    allowed = max(total // 10, min(3, total // 4))
    if (shared := files_in_common(train, val)) > allowed and not train.is_subset:
        found = f"{shared:,} of the {total:,} images at {val.file_of(0)} are"
    else:
        copies, tried = _copies_in(train, val)
        if not _exceeds(len(copies), tried, total, allowed):
            return []
        found = (
            f"{len(copies):,} of the {tried:,} images tried, such as {val.key(copies[0])} in "
            f"{val.file_of(copies[0])}, are"
        )
    message = (
        f"{found} both trained and validated on, so the scores would be too high. Keep the sets "
        f"apart, as `vitscale pack --val_fraction` does. If it is meant, add --eval.seen {name}."
    )
    return [Problem(message)]


def _copies_in(train: Dataset, val: Dataset) -> tuple[list[int], int]:
    """Look for some of `val`'s images in `train`. Return the copies, and how many were tried."""
    chosen, sizes, val_sizes = _draw(val, _IMAGES_DECODED), train.sizes, val.sizes
    rows = np.arange(min(len(train), _MOST_ROWS))
    if len(train) > _MOST_ROWS:  # Evenly spread runs of rows leave most of a huge index unread.
        run, within = np.divmod(rows, _ROWS_IN_A_RUN)
        rows = run * (len(train) // (_MOST_ROWS // _ROWS_IN_A_RUN)) + within
    budget = _most_read(train, _IMAGES_COMPARED)
    if sizes is None or val_sizes is None:
        found, wanted = np.zeros(len(rows)), np.zeros(len(chosen))
        budget = _IMAGES_DECODED
    else:
        found, wanted = sizes[rows], val_sizes[chosen]
        is_candidate = np.isin(found, wanted)
        rows, found = rows[is_candidate], found[is_candidate]

    looked_for, compared = [], set[int]()
    for index in np.random.default_rng(0).permutation(len(chosen)):
        candidates = rows[found == wanted[index]]
        if len(rows) > budget and len(candidates) > _MANY_OF_ONE_SIZE:
            candidates = candidates[train.classes_of(candidates) == val.label(chosen[index])]
        if len(candidates) <= budget and len(both := compared | {*candidates.tolist()}) <= budget:
            compared = both
            looked_for.append(int(chosen[index]))
    trained = {_digest(image) for _, image in _read(train, sorted(compared))} - {None}
    images = _read(val, sorted(looked_for) if trained else [])
    return [sample for sample, image in images if _digest(image) in trained], len(looked_for)


def _digest(image: Picture | Undecodable) -> bytes | None:
    with suppress(Undecodable):
        if not isinstance(image, Undecodable):
            content = decode(image).tobytes() if isinstance(image, Image.Image) else image
            return hashlib.sha256(content).digest()
    return None


# Reading a sample of a set.


def _exceeds(found: int, tried: int, total: int, allowed: int) -> bool:
    """Return whether `found` among `tried` is clear evidence of over `allowed` in `total`."""
    expected = tried * allowed / total
    return found > allowed or (tried < total and found > expected + 3 * math.sqrt(expected) + 1)


def _draw(samples: Dataset, most: int) -> np.ndarray:
    count = min(len(samples), _most_read(samples, most))
    return np.sort(np.random.default_rng(0).choice(len(samples), count, replace=False))


def _most_read(samples: Dataset, most: int) -> int:
    sizes = samples.source.sizes()
    usual = 1 if sizes is None or not len(sizes) else 1 + int(sizes[:1000].mean())
    return min(most, max(_FEWEST_IMAGES, most * _MOST_BYTES // _IMAGES_DECODED // usual))


def _read(
    samples: Dataset, chosen: Sequence[int] | np.ndarray
) -> Iterator[tuple[int, Picture | Undecodable]]:
    numbers = list(map(int, chosen))
    try:
        for sample, pending in zip(numbers, samples.request(numbers), strict=True):
            try:
                yield sample, pending()
            except Undecodable as reason:
                yield sample, reason
    finally:
        samples.source.cancel_requests()
