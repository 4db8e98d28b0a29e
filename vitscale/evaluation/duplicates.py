"""Groups a set's near duplicates, and lists the training images that are left without them.

Embeddings find each image's nearest. But a recompressed copy can lie further from its original
than a different, similar image does, so each of those pairs is also compared by its pixels.
"""

import tempfile
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from vitscale.config import Config
from vitscale.data.sets.dataset import Dataset
from vitscale.errors import UserError
from vitscale.evaluation import page
from vitscale.evaluation.embedded_sets import EmbeddedSet, embedded_sets
from vitscale.evaluation.embeddings import require_one_model
from vitscale.evaluation.near_pairs import MOST_EXACT, Pairs, near_pairs, require_faiss
from vitscale.evaluation.predicting import csv_rows
from vitscale.runtime.parallel import map_with_progress
from vitscale.store.atomic import write_text
from vitscale.weights.sources import Source

LIST = "keep.txt"
_SIDE = 16  # Pixels are compared on thumbnails of this side.
_LEAST_DECODED_SIDE = 128
_IMAGES_IN_A_JOB, _PAIRS_AT_A_TIME = 1024, 8192
_GROUPS_SHOWN, _MEMBERS_SHOWN = 100, 6


class Likeness(NamedTuple):
    """Two images are duplicates if they reach either of these."""

    cosine: float = 0.95  # of their embeddings
    correlation: float = 0.996  # of their thumbnails' pixels


class Member(NamedTuple):
    images: EmbeddedSet
    row: int

    @property
    def is_validation(self) -> bool:
        return self.images.role == "val"

    @property
    def label(self) -> str:
        return self.images.labels[self.row]


Group = list[Member]  # Validation images come first, and then the largest files.


def find_duplicates(
    config: Config,
    source: Source | None,
    output: Path,
    overwrite: bool,
    likeness: Likeness,
    with_images: bool = True,
) -> dict[str, Any]:
    """Write the page, the groups and the list into the folder `output`. Return the counts."""
    if not all(0.5 <= value <= 1 for value in likeness):
        raise UserError("The cosine and the correlation must be from 0.5 to 1.")
    sizes = []

    def check(samples: Dataset) -> None:
        sizes.append(len(samples))
        if sum(sizes) > MOST_EXACT:
            require_faiss()

    with embedded_sets(config, source, output, overwrite, with_images, check) as (sets, folder):
        require_one_model(files := [each.stored for each in sets])
        compares_pixels = all(each.images for each in sets)
        pairs = near_pairs(files, -1 if compares_pixels else likeness.cosine - 1e-4)
        are_alike = pairs.cosines >= likeness.cosine - 1e-4
        if compares_pixels:
            are_alike |= _correlations(pairs, sets, folder) >= likeness.correlation - 1e-6
        groups = _groups(pairs.where(are_alike), sets)

        train, dropped = sets[0], {member.row for group in groups for member in _dropped(group)}
        kept = (train.name(row) + "\n" for row in range(len(train)) if row not in dropped)
        write_text(folder / LIST, "".join(kept).encode(errors="replace").decode())
        _write_groups(folder / "groups.csv", groups)
        counts = {
            "groups": len(groups),
            "mixed_labels": sum(map(_has_mixed_labels, groups)),
            "train_images": len(train),
            "left_out": len(dropped),
            "val_images": sum(map(len, sets[1:])),
            "val_in_train": sum(m.is_validation for g in filter(_leaks, groups) for m in g),
            "compared_pixels": compares_pixels,
            "list": str(output / LIST),
        }
        parts = _page_parts(groups, counts)
        page.write_page(folder / page.REPORT, "Near duplicates", config.data.train, parts)
    return counts


def _correlations(pairs: Pairs, sets: list[EmbeddedSet], scratch: Path) -> np.ndarray:
    """Return the correlation of each pair's thumbnails, as they are or with one mirrored.

    The thumbnails wait in a temporary file in the folder `scratch`.
    """
    starts = np.cumsum([0, *map(len, sets)]).tolist()
    with tempfile.TemporaryFile(dir=scratch) as file:
        thumbnails = np.memmap(file, np.uint8, "w+", shape=(starts[-1], 3 * _SIDE**2))

        def shrink(job: tuple[int, int]) -> None:
            images, first = sets[job[0]], job[1]
            rows = range(first, min(first + _IMAGES_IN_A_JOB, len(images)))
            for row, picture in zip(rows, images.pictures(rows, _LEAST_DECODED_SIDE), strict=True):
                if picture:
                    small = picture.resize((_SIDE, _SIDE), Image.Resampling.BICUBIC)
                    thumbnails[starts[job[0]] + row] = np.asarray(small).ravel()

        jobs = [(n, row) for n, s in enumerate(sets) for row in range(0, len(s), _IMAGES_IN_A_JOB)]
        map_with_progress(shrink, jobs, "Comparing pixels")

        def centred(rows: np.ndarray) -> np.ndarray:
            pixels = thumbnails[rows].astype(np.float32)
            pixels -= pixels.mean(axis=1, keepdims=True)
            return pixels / np.linalg.norm(pixels, axis=1, keepdims=True).clip(1e-6)

        correlations = np.empty_like(pairs.cosines)
        for start in range(0, len(correlations), _PAIRS_AT_A_TIME):
            part = slice(start, start + _PAIRS_AT_A_TIME)
            first, second = centred(pairs.first[part]), centred(pairs.second[part])
            mirrored = second.reshape(-1, _SIDE, _SIDE, 3)[:, :, ::-1].reshape(second.shape)
            correlations[part] = np.maximum((first * second).sum(1), (first * mirrored).sum(1))
    return correlations


def _groups(pairs: Pairs, sets: list[EmbeddedSet]) -> list[Group]:
    """Join the pairs that share an image. Groups that matter most to a score come first."""
    count = sum(map(len, sets))
    links = coo_array((np.ones(len(pairs.first), bool), pairs[:2]), (count, count))
    _, group_of = connected_components(links, directed=False)
    groups: dict[int, Group] = {}
    for row in np.union1d(pairs.first, pairs.second).tolist():
        member = Member(sets[0], row) if row < len(sets[0]) else Member(sets[1], row - len(sets[0]))
        groups.setdefault(group_of[row], []).append(member)
    for group in groups.values():
        group.sort(
            key=lambda member: (not member.is_validation, -member.images.size_of(member.row))
        )
    return sorted(groups.values(), key=lambda g: (not _leaks(g), not _has_mixed_labels(g), -len(g)))


def _dropped(group: Group) -> Group:
    return [member for member in group[1:] if not member.is_validation]


def _leaks(group: Group) -> bool:
    return group[0].is_validation and not group[-1].is_validation


def _has_mixed_labels(group: Group) -> bool:
    return len({member.label for member in group} - {""}) > 1


def _fates(group: Group) -> Iterator[tuple[Member, str]]:
    for place, member in enumerate(group):
        yield member, "validation" if member.is_validation else "left out" if place else "kept"


def _write_groups(path: Path, groups: list[Group]) -> None:
    with csv_rows(path, ["group", "image", "label", "status"]) as write:
        for number, group in enumerate(groups, start=1):
            for member, fate in _fates(group):
                write([str(number), member.images.name(member.row), member.label, fate])


def in_words(counts: dict[str, Any]) -> list[str]:
    lines = ["There are {groups:,} groups of near duplicates."]
    if counts["mixed_labels"]:
        lines.append("In {mixed_labels:,} of them, the labels differ.")
    if counts["val_images"]:
        lines.append(
            "{val_in_train:,} of {val_images:,} validation images have a copy in training."
        )
    lines.append(f"{LIST} leaves out {{left_out:,}} of {{train_images:,}} training images.")
    if not counts["compared_pixels"]:
        lines.append("Only embeddings were compared, so heavily recompressed copies may be missed.")
    return [line.format(**counts) for line in lines]


def _page_parts(groups: list[Group], counts: dict[str, Any]) -> Iterator[str]:
    rest = [f"These are the first {_GROUPS_SHOWN} of groups.csv."] * (len(groups) > _GROUPS_SHOWN)
    yield f"<p>{' '.join(chain(in_words(counts), rest))}</p>"
    for number, group in enumerate(groups[:_GROUPS_SHOWN], start=1):
        marks = {"in both sets": _leaks(group), "with different labels": _has_mixed_labels(group)}
        about = "".join(f", {mark}" for mark, holds in marks.items() if holds)
        yield f"<h3>Group {number}: {len(group):,} images{about}</h3>"
        fates = list(_fates(group))
        for member, fate in [*fates[:-1][: _MEMBERS_SHOWN - 1], fates[-1]]:
            yield member.images.figure(member.row, member.label, fate.capitalize())
