"""The images to pack: in a folder, or in archives that are never unpacked."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vitscale.config import DataConfig
from vitscale.data.classes import settle_classes
from vitscale.data.finding.shards import is_shard_name
from vitscale.data.finding.splits import mixed_splits
from vitscale.data.image_files import (
    SIGNATURE_BYTES,
    files_under,
    has_image_suffix,
    has_signature,
    is_visible,
    read_image_file,
)
from vitscale.data.indexing.contents import NO_LABEL
from vitscale.data.indexing.joining import FOLDER
from vitscale.data.labelling.class_list import given_class_list
from vitscale.data.labelling.columns import Asked
from vitscale.data.labelling.labels import Labels
from vitscale.data.labelling.lookup import Lookup, NoLabel
from vitscale.data.labelling.table import read_table
from vitscale.data.problems import Problem, refuse
from vitscale.data.samples import Samples
from vitscale.data.storage import Patience
from vitscale.data.text import composed, locate_file
from vitscale.errors import UserError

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
    samples = Samples([source], data)
    if labelled:
        refuse(settle_classes(samples, None, None)[1])
    for remark in *samples.notes, *samples.problems:
        log.info("%s", remark)
    everything = np.arange(len(samples))
    return Originals(
        names=list(map(samples.key, range(len(samples)))),
        labels=samples.labels(everything) if labelled else np.full(len(samples), NO_LABEL),
        class_names=samples.class_names if labelled else None,
        read=samples.read,
        problem=samples.problem,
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
    return [composed(name.partition("/")[0]) for name in names], classes


def _from_table(folder: Path, names: list[str], table_name: str, data: DataConfig) -> list[str]:
    table = locate_file(table_name, Patience.of(data))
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
