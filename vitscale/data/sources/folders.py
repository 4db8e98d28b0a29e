"""Folders of image files as a data source, labelled by their subfolders or by a table."""

import os
import stat
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from vitscale.data.io.cache import digest
from vitscale.data.io.images import (
    MAX_FILE_BYTES,
    SIGNATURE_BYTES,
    Undecodable,
    files_under,
    has_image_suffix,
    has_signature,
    is_visible,
)
from vitscale.data.io.paths import LocalPath
from vitscale.data.io.text import composed, is_plain_text
from vitscale.data.labels.join import Lookup, NoLabel, NoRow, join_list
from vitscale.data.labels.kinds import LabelColumn
from vitscale.data.labels.metadata import (
    BY_FOLDER,
    METADATA,
    groups_alike,
    is_metadata,
    read_metadata,
)
from vitscale.data.labels.pairing import images_and_masks, masks_among
from vitscale.data.labels.tables import read_table
from vitscale.data.problems import Problem, printable
from vitscale.data.sources.base import TO_SEGMENT, DataSource
from vitscale.data.sources.discovery import is_shard_name
from vitscale.data.sources.scan import FieldPlace, MemberChoice
from vitscale.data.sources.set_index import FOLDER, TABLE
from vitscale.data.sources.spec import SetSpec
from vitscale.data.sources.split_names import choose_subfolder, mixed_splits, split_in, splits_among
from vitscale.errors import Fault, Unreachable, UserError

_FOLDERS_TRIED, _IMAGES_PROBED = 1000, 16
_ONLY_LISTED = (
    "The table names only some of the images. To take just those, give it as --data.{}_list too, "
    "or for pack, as --list."
)


def holds_loose_images(path: str) -> bool:
    """Return whether this is a local folder in which images are found before any shard."""
    walk = os.walk(os.path.expanduser(path), followlinks=True)  # noqa: PTH111 (it may be a URL)
    for _, (_, folders, files) in zip(range(_FOLDERS_TRIED), walk, strict=False):
        folders[:] = sorted(filter(is_visible, folders))
        if any(map(is_shard_name, files)):
            return False
        has_splits = len(splits_among(folders)) > 0  # A picture may lie beside splits of shards.
        if not has_splits and any(has_image_suffix(name) and is_visible(name) for name in files):
            return True
    return False


class ImageFolders(DataSource):
    def __init__(self, spec: SetSpec, whole: bool = False) -> None:
        """List the images. Of several splits, read only the set's own, unless `whole` is true."""
        super().__init__(spec.paths, spec.data, spec.role)
        self.spec, paths = spec, spec.paths
        fields = MemberChoice.parse(None, None, spec.stored_fields, spec.optional_field)
        self._field_suffixes, self._optional_suffix = fields.others, fields.optional
        self.problems: list[Problem] = []
        self.notes: list[str] = []
        self._label_problems: list[Problem] = []
        self._list = spec.image_list
        self._table = spec.table
        self.metadata: list[Path] = []  # These are Hugging Face's metadata files.
        given = [Path(path).expanduser() for path in paths]
        self.folders = given if whole or self._list else list(map(self._split_of, given))
        if len({folder.resolve() for folder in self.folders}) < len(paths):
            raise UserError(f"A folder is given twice: {', '.join(paths)}. Give each once.")
        images = [(folder, name) for folder in self.folders for name in self._images_in(folder)]
        images = self._listed(images) if self._list else images
        if splits := mixed_splits(name for _, name in images):
            message = f"{self.folders[0]} holds several splits: {splits}. Give each by itself."
            self.problems.append(Problem(message))
        # These are arrays, which forked workers share without copying them.
        self._names = np.array([os.fsencode(name) for _, name in images])
        self._folder_of = np.array([self.folders.index(folder) for folder, _ in images], np.int32)
        self._stamps = np.array([stamp_of(folder / name) for folder, name in images]).reshape(-1, 2)
        self._field_stamps = {s: self._stamp_fields(s) for s in self._field_suffixes}
        self._column = self._by_table(images) or self._by_metadata(images, self._by_folder(images))

    def __len__(self) -> int:
        return len(self._names)

    def read(self, sample: int) -> bytes:
        return read_stamped(self.path_of(sample), self._stamps[sample])

    def read_field(self, sample: int, name: str) -> Any:
        """Read the file beside the image, as cats/1.seg.png is beside cats/1.jpg."""
        location = FieldPlace.parse(name)
        stamp = self._field_stamps[location.suffix][sample]
        if stamp[0] < 0 and location.suffix == self._optional_suffix:
            return location.value_in(b"")
        return location.value_in(read_stamped(self._field_path(sample, location.suffix), stamp))

    def field_sizes(self, name: str) -> np.ndarray:
        return self._field_stamps[FieldPlace.parse(name).suffix][:, 0].clip(0).astype("<u4")

    def key(self, sample: int) -> str:
        """Return the image's path within its folder."""
        return os.fsdecode(self._names[sample])

    def file_of(self, sample: int) -> str:
        return str(self.folders[self._folder_of[sample] if len(self) else 0])

    def path_of(self, sample: int) -> Path:
        return self.folders[self._folder_of[sample]] / self.key(sample)

    def sizes(self) -> np.ndarray:
        return self._stamps[:, 0].clip(0, MAX_FILE_BYTES).astype("<u4")

    @property
    def identity(self) -> str:
        folders = [folder.resolve() for folder in self.folders]
        return digest(folders, self._names.tobytes(), self._stamps.tobytes())

    def files(self) -> list[tuple[str, int, int]]:
        counts = np.bincount(self._folder_of, minlength=len(self.folders)).tolist()
        spread = np.linspace(0, len(self) - 1, min(len(self), _IMAGES_PROBED), dtype=int)
        checksums = [0] * len(counts)
        for sample in spread.tolist():
            with suppress(Undecodable):
                number = self._folder_of[sample]
                checksums[number] = zlib.crc32(self.read(sample), checksums[number])
        return list(zip((printable(f.name) for f in self.folders), counts, checksums, strict=True))

    def changes(self) -> list[Problem]:
        samples = (
            n for n in range(len(self)) if stamp_of(self.path_of(n)) != tuple(self._stamps[n])
        )
        if (sample := next(samples, None)) is None:
            return []
        message = "is gone, or has been written to or touched. Reading it would end the attempt."
        return [Problem(message, self.file_of(sample), self.key(sample), stops_training=False)]

    def label_column(self) -> LabelColumn:
        return self._column

    def label_problems(self) -> list[Problem]:
        return self._label_problems

    def shared_with(self, val: "ImageFolders") -> int:
        def paths(source: ImageFolders) -> set[Path]:
            folders = [folder.resolve() for folder in source.folders]
            return {folders[number] / source.key(n) for n, number in enumerate(source._folder_of)}

        pairs = ((a.resolve(), b.resolve()) for a in self.folders for b in val.folders)
        overlap = any(a.is_relative_to(b) or b.is_relative_to(a) for a, b in pairs)
        return len(paths(self) & paths(val)) if overlap else 0

    def survey(self) -> dict[str, Any]:
        return {"labels_from": TABLE if self._table else FOLDER}

    def _field_path(self, sample: int, suffix: str) -> Path:
        return self.path_of(sample).with_suffix(f".{suffix}")

    def _stamp_fields(self, suffix: str) -> np.ndarray:
        """Return the size and time of each image's file with this suffix. List those missing."""
        paths = (self._field_path(sample, suffix) for sample in range(len(self)))
        stamps = np.array(list(map(stamp_of, paths))).reshape(-1, 2)
        message = f"has no .{suffix} beside it, which the objective needs."
        is_lacking = (stamps[:, 0] < 0) & (suffix != self._optional_suffix)
        for sample in np.flatnonzero(is_lacking).tolist():
            self.problems.append(Problem(message, self.file_of(sample), self.key(sample)))
        return stamps

    # Choosing the images.

    def _split_of(self, folder: Path) -> Path:
        by_split = splits_among(_subfolders(folder))
        if len(by_split) < 2:  # A class may be called train.
            return folder
        name = choose_subfolder(by_split, self.role, folder)
        self.notes.append(f"Of the splits in {folder}, only {name} is read.")
        self.is_test_split |= split_in(name) == "test"
        self.metadata += filter(Path.is_file, (folder / file for file in METADATA))
        return folder / name

    def _images_in(self, folder: Path) -> list[str]:
        endings = tuple(f".{suffix}" for suffix in self._field_suffixes)
        try:
            names = [name for name in files_under(folder) if not name.lower().endswith(endings)]
            names = self._without_masks(folder, names) if self.spec.store == "masks" else names
            kinds = {name: _is_image(folder, name) for name in names}
        except OSError as error:
            raise Unreachable(f"Can't read {error.filename}: {error.strerror}.") from error
        if not any(kinds.values()):
            raise UserError(f"{folder} holds no images. Lay them out as {folder}/CLASS/IMAGE.")
        if self.spec.image_field or self.spec.label_field not in (None, FOLDER):
            raise UserError(
                f"Fields are the members of a tar, but {folder} holds loose files. Make one, as "
                "`tar cf all.tar FOLDER` does, and give that with the same flags."
            )
        self.metadata += [folder / name for name in kinds if is_metadata(name)]
        if others := [n for n, is_image in kinds.items() if not (is_image or is_metadata(n))]:
            example = folder / others[0]
            self.notes.append(
                f"Left out {len(others):,} files that are not images, such as {example}."
            )
        return [name for name, is_image in kinds.items() if is_image]

    def _without_masks(self, folder: Path, names: list[str]) -> list[str]:
        """Leave out the masks, if they are in the images' folder or in one below it."""
        images, masks = (
            folder.resolve(),
            Path(self.spec.annotations or folder).expanduser().resolve(),
        )
        if images.is_relative_to(masks):
            found = masks_among(names, self.spec.ending, bool(self.spec.annotations))
            return [name for name in names if name not in found]
        if masks.is_relative_to(images):
            return [name for name in names if not name.startswith(f"{masks.relative_to(images)}/")]
        return names

    def _listed(self, images: list[tuple[Path, str]]) -> list[tuple[Path, str]]:
        path, key_column = self.spec.locate(str(self._list)), self.spec.columns.key
        listing = join_list(path, key_column, list(self._named(images)), self.folders[0])
        self.problems += _problems(images, listing.rows, unless=NoRow)
        self.problems += [Problem(listing.lack)] if listing.lack else []
        self.notes.append(listing.note)
        return list(compress(images, listing.is_listed))

    def _named(self, images: list[tuple[Path, str]]) -> Iterator[tuple[str, str]]:
        containers = {folder: folder.resolve().name for folder in self.folders}
        return ((containers[folder], name) for folder, name in images)

    def _is_of_a_sibling(self, key: str) -> bool:
        """Return whether a row names a file beside this set, as train/cat/1.jpg is beside val."""
        own = self.folders[0].resolve()
        return key.partition("/")[0] != own.name and os.path.isfile(own.parent / key)  # noqa: PTH113

    # Labelling the images.

    def _by_table(self, images: list[tuple[Path, str]]) -> LabelColumn | None:
        if not self._table:
            return None
        path = self.spec.locate(self._table)
        lookup = Lookup(read_table(path, self.spec.columns), str(path))
        labels = lookup.join(self._named(images))
        are_in_folders = all("/" in name for _, name in images[:1])
        used = compress(lookup.table.keys, lookup.used)
        if self.spec.is_table_shared and are_in_folders and all(map(self._is_of_a_sibling, used)):
            self._table = None
            return None
        self._label_problems = _problems(images, labels)
        if lookup.used.any() and any(isinstance(label, NoRow) for label in labels):
            self._label_problems.insert(0, Problem(_ONLY_LISTED.format(self.role)))
        self.table_rows, self.class_names = (str(path), lookup.used), lookup.table.columns
        unused, example = lookup.unused()
        image = "listed image" if self._list else "image"
        rest = f" {unused:,} of its rows, such as {example!r}, name no {image}." if unused else ""
        self.notes.append(f"The images' labels are from {path}.{rest}")
        return LabelColumn.of(label if isinstance(label, str) else None for label in labels)

    def _by_metadata(self, images: list[tuple[Path, str]], by_folder: LabelColumn) -> LabelColumn:
        """Take the labels of Hugging Face's metadata files, unless they are the folders' too."""
        if not self.metadata or self.spec.label_field or self.spec.store:
            return by_folder
        name = str(self.metadata[0])
        try:
            table = read_metadata(self.metadata, self.spec.columns)
        except UserError as error:
            self._label_problems = [Problem(f"{error} {BY_FOLDER}")]
            return by_folder
        if not table:
            return by_folder
        rows = Lookup(table, name).join(("", str(folder.absolute() / n)) for folder, n in images)
        if failure := next((row for row in rows if isinstance(row, NoLabel)), None):
            self._label_problems = [Problem(f"An image {failure} {BY_FOLDER}")]
            return by_folder
        labels = list(map(str, rows))
        if by_folder.categories and groups_alike(labels, by_folder.codes.tolist()):
            return by_folder
        self._table, self._label_problems, self.class_names = name, [], table.columns
        self.notes.append(f"The images' labels are from {name}. {BY_FOLDER}")
        return LabelColumn.of(labels)

    def _by_folder(self, images: list[tuple[Path, str]]) -> LabelColumn:
        """Label images by their top-level subfolders. An empty subfolder keeps its class number."""
        if loose := next((folder / name for folder, name in images if "/" not in name), None):
            message = (
                f"{loose} is in no class folder. Lay images out as {loose.parent}/CLASS/IMAGE, "
                f"give a table as --{self.spec.table_setting}, or for pack and check, add "
                "--unlabelled."
            )
            self._label_problems = [Problem(message)]
            return LabelColumn.of([None] * len(images))
        column = LabelColumn.of((composed(name.partition("/")[0]) for _, name in images), True)
        if (both := images_and_masks(column.categories)) and not self.spec.label_field:
            photos, masks = (self.folders[0] / name for name in both)
            message = (
                f"{photos} and {masks} would be two classes. If they are images and their masks, "
                f"give the first as the data, with --{self.spec.labels_setting} {masks}. "
                f"{TO_SEGMENT} {BY_FOLDER}"
            )
            self._label_problems = [Problem(message)]
            return column
        classes = {composed(name) for folder in self.folders for name in _subfolders(folder)}
        has_empty_classes = classes > set(column.categories)
        if has_empty_classes and not self.spec.classes and all(map(is_plain_text, classes)):
            self.class_names = sorted(classes)
        within = defaultdict[Path, set[str]](set)
        for folder, path in {(folder, name.rpartition("/")[0]) for folder, name in images}:
            within[folder / path.partition("/")[0]].add(path)
        if merged := [top for top, paths in within.items() if len(paths) > 1]:
            first, second, *_ = sorted(within[top := min(merged)])
            message = (
                f"The images in {first} and in {second} are one class, {top.name!r}. If those "
                f"are the classes, give {top} as the folder, or a table as "
                f"--{self.spec.table_setting}."
            )
            self._label_problems = [Problem(message, stops_training=False)]
        return column


def _problems(
    images: list[tuple[Path, str]], labels: list[str | NoLabel], unless: Any = ()
) -> list[Problem]:
    """Return a problem for each image without a label, `unless` the reason is of that class."""
    return [
        Problem(str(label), str(folder), name)
        for (folder, name), label in zip(images, labels, strict=True)
        if isinstance(label, NoLabel) and not isinstance(label, unless)
    ]


def read_stamped(path: Path, stamp: np.ndarray) -> bytes:
    """Read a file, which must still have the size and time that it was listed with."""
    if stamp[0] < 0:
        raise Undecodable("it is no file, or a link to none")
    if stamp[0] > MAX_FILE_BYTES:
        raise Undecodable(f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise Fault(f"Can't read {path}: {error.strerror}.") from error
    if stamp_of(path) != tuple(stamp) or len(content) != stamp[0]:
        raise Fault(f"{path} has changed since it was listed. Run the command again.")
    return content


def _subfolders(folder: Path) -> list[str]:
    names = (name[:-1] for name in LocalPath(folder).entries() if name.endswith("/"))
    return list(filter(is_visible, names))


def _is_image(folder: Path, name: str) -> bool:
    if has_image_suffix(name) or not (folder / name).is_file():
        return has_image_suffix(name)
    with (folder / name).open("rb") as file:
        return has_signature(file.read(SIGNATURE_BYTES))


def stamp_of(path: Path) -> tuple[int, int]:
    """Return a file's size and time, or size -1 for anything else, such as a FIFO that blocks."""
    with suppress(FileNotFoundError):
        if stat.S_ISREG((found := path.stat()).st_mode):
            return found.st_size, found.st_mtime_ns
    return -1, 0
