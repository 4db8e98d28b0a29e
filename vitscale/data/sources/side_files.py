"""Read the files that describe a folder of shards: its counts, splits and class names."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, TypeAdapter, ValidationError, field_serializer, model_validator

from vitscale.config.run import Task
from vitscale.data.io.locating import MAX_SHARDS, expand_braces, locate
from vitscale.data.io.paths import LocalPath, Missing, StoragePath
from vitscale.data.io.retries import RetryPolicy
from vitscale.data.io.text import as_text
from vitscale.data.labels.class_lists import read_class_list
from vitscale.data.labels.legends import Legend
from vitscale.data.problems import Problem
from vitscale.data.sources.split_names import split_in, split_of_folder
from vitscale.errors import Unreachable, UserError
from vitscale.runtime.launcher import placement
from vitscale.store import upgrade
from vitscale.store.json_files import EDITED_ON_PURPOSE, MAX_JSON_BYTES, StoredFile, parse_json

MANIFEST = "vitscale.json"


class Manifest(StoredFile):
    """The vitscale.json that `vitscale pack` writes beside its shards."""

    editable = ("classes",)
    fix = f"Restore it, or pack the images again. {EDITED_ON_PURPOSE}"

    format_version: int = 4
    task: Task | None = None  # None: the images have no labels, or one class each
    classes: list[str] | None  # a label is an index into this list. None: they have no names
    shards: dict[str, int]  # file name -> samples
    checksums: dict[str, int] = {}  # file name -> checksum of the shard's index
    masks: Legend | None = None  # what the values in the samples' masks stand for, if any
    boxes: Legend | None = None  # the ids of their boxes' classes, and beside masks the names too

    @field_serializer("masks")
    def _by_name(self, masks: Legend | None) -> dict[str, Any] | None:
        return masks and {"ids": masks.ids, "colours": masks.colours, "ignored": masks.ignored}

    @field_serializer("boxes")
    def _ids_and_names(self, boxes: Legend | None) -> dict[str, Any] | None:
        return boxes and {"ids": boxes.ids, "names": boxes.names}

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name, count in Counter(self.classes).most_common(1):
            if count > 1 and not upgrade.manifest_may_repeat_classes(self.format_version):
                raise ValueError(f"the class {name!r} is there twice")
        for store, legend in self.packed.items():
            if len(legend.names) not in (0, count := len(legend.ids)):
                raise ValueError(f"its {store} have {count:,} classes, and each needs a name")
        return self

    @property
    def packed(self) -> dict[str, Legend]:
        """The classes of the fields that the samples have, by the names of their stores."""
        names, legends = tuple(self.classes or ()), {"masks": self.masks, "boxes": self.boxes}
        return {n: each._replace(names=each.names or names) for n, each in legends.items() if each}


def write_manifest(folder: Path, manifest: Manifest) -> None:
    manifest.write(folder / MANIFEST)


_COUNT = TypeAdapter(int)


class ListedShard(NamedTuple):
    """What a side file says of one shard."""

    side_file: str
    samples: int | None = None
    split: str | None = None
    checksum: int | None = None


class SideFiles:
    """The side files of one folder. Each is fetched by name, since a server may list nothing."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        self.problems: list[Problem] = []
        self.claims: dict[str, ListedShard] = {}  # by the shard's name
        self.shard_count: int | None = None
        self.lost_splits: str | None = None  # a side file that may tell them, but can't be read
        self._manifest = self._read_manifest()
        # There is a file of them for each shard. They only give warnings, so one rank reads them.
        self._has_stats: bool | None = False if placement().rank else None

        with self._reading("nshards.txt") as count:
            self.shard_count = None if count is None else _COUNT.validate_python(count)
        with self._reading("sizes.json") as sizes:
            for name, samples in (sizes or {}).items():
                self._claim(name, "sizes.json", samples)
        for side_file in "info.json", "_info.json":
            earlier = len(self.problems)
            with self._reading(side_file) as info:
                self._claim_splits(side_file, info.get("splits", {}) if type(info) is dict else {})
            self.lost_splits = side_file if self.problems[earlier:] else self.lost_splits
        if self._manifest:
            for name, samples in self._manifest.shards.items():
                self._claim(name, MANIFEST, samples)
            for name, checksum in self._manifest.checksums.items():
                listed = self.claims.get(name, ListedShard(MANIFEST))
                self.claims[name] = listed._replace(checksum=checksum)

    @property
    def task(self) -> Task | None:
        return self._manifest.task if self._manifest else None

    @property
    def packed(self) -> dict[str, Legend]:
        return self._manifest.packed if self._manifest else {}

    def split(self, name: str) -> str | None:
        return (name in self.claims and self.claims[name].split) or split_in(name)

    def claim(self, name: str) -> ListedShard | None:
        """Return what the side files say of the shard `name`, if anything."""
        if name in self.claims or self._has_stats is False:
            return self.claims.get(name)
        side_file = f"{name.partition('.')[0]}_stats.json"  # img2dataset writes these.
        with self._reading(side_file) as stats:
            self._has_stats = self._has_stats or stats is not None
            if stats:
                return ListedShard(side_file, _COUNT.validate_python(stats["successes"]))
        return None

    @cached_property
    def class_names(self) -> list[str] | None:
        if self._manifest:
            return self._manifest.classes
        is_a_split = self.shard_count is not None or split_of_folder(self.folder.name)
        for folder in (self.folder, self.folder.parent) if is_a_split else (self.folder,):
            with suppress(Missing):
                _content(file := folder.child("classnames.txt"))
                return read_class_list(file)
        return None

    def _claim(self, path: str, side_file: str, samples: Any, split: str | None = None) -> None:
        # Only a name is taken, so a side file can't point to another place or to a command.
        count = None if samples is None else _COUNT.validate_python(samples)
        self.claims[posixpath.basename(path)] = ListedShard(side_file, count, split)

    def _claim_splits(self, side_file: str, splits: dict[str, Any]) -> None:
        left = MAX_SHARDS
        for split, about in splits.items():
            names = about.get("filenames", ())
            names = expand_braces(names, left) if isinstance(names, str) else names
            left -= len(names)
            lengths = about.get("shard_lengths") or [None] * len(names)
            for name, samples in zip(names, lengths, strict=True):
                self._claim(name, side_file, samples, split_of_folder(split) or split)

    def _read_manifest(self) -> Manifest | None:
        file = self.folder.child(MANIFEST)
        try:
            return Manifest.parse(_content(file), file)
        except Missing:
            return None

    @contextmanager
    def _reading(self, name: str) -> Iterator[Any]:
        """Yield a file's JSON, or None. Another tool's file is only a check, so errors warn."""
        file, content = self.folder.child(name), None
        with self._warning_of(file), suppress(Missing):
            content = parse_json(_content(file))
        with self._warning_of(file):
            yield content

    @contextmanager
    def _warning_of(self, file: StoragePath) -> Iterator[None]:
        try:
            yield
        except Unreachable:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            reason = str(error).partition("\n")[0]
            message = f"The side file {file} can't be understood ({reason}), so it is not used."
            self.problems.append(Problem(message, stops_training=False))


def _content(file: StoragePath) -> bytes:
    """Return a file's bytes. A web page counts as missing: some servers send one for any name."""
    if (
        isinstance(file, LocalPath)
        and file.path.is_file()
        and file.path.stat().st_size > MAX_JSON_BYTES
    ):
        raise UserError(f"{file} is over the limit of {MAX_JSON_BYTES >> 20} MiB.")
    content = file.content()
    if re.match(rb"\s*<(!doctype html|html)", content, re.IGNORECASE):
        raise Missing(f"{file} is a web page.")
    return content


# wids's list of shards: {wids_version: 1, shardlist: [{url, nsamples}]}.


class _Entry(BaseModel):
    url: str
    nsamples: int | None = None


class _ShardList(BaseModel):
    wids_version: Literal[1]
    shardlist: list[_Entry]
    base: str = ""
    datasets: tuple[()] = ()  # Nested lists are refused, since they aren't read.


def is_shard_list(file: StoragePath) -> bool:
    return b'"wids_version"' in file.content()


def read_shard_list(
    file: StoragePath, retry_policy: RetryPolicy
) -> list[tuple[StoragePath, ListedShard]]:
    """Return the shards that a wids list names, each with what the list says of it."""
    try:
        content = _ShardList.model_validate_json(as_text(file, file.content()))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"{file} is not a wids list of shards: {'.'.join(map(str, first['loc']))}: "
            f"{first['msg']}. For any other side file, give its folder."
        ) from error

    def resolve(url: str, base: StoragePath) -> StoragePath:
        if not url.startswith(("pipe:", "/")) and "://" not in url:
            return base.child(url) if url else base
        found = locate(url, retry_policy)
        if not isinstance(found, StoragePath):
            raise UserError(
                f"{file} names the command {found}. A command from a side file is never run: "
                "if you trust it, type it yourself."
            )
        if isinstance(found, LocalPath) and not isinstance(file, LocalPath):
            raise UserError(f"{file} is remote, so it may not name the local file {found}.")
        return found

    base = resolve(content.base, file.parent)
    return [(resolve(e.url, base), ListedShard(file.name, e.nsamples)) for e in content.shardlist]
