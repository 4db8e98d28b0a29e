"""Finding the shards that the user means."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

from vitscale.config.run import Task
from vitscale.data.io.locating import (
    _DEEPEST_PATH,
    MAX_SHARDS,
    expand_braces,
    glob,
    in_natural_order,
    locate,
    split_sources,
)
from vitscale.data.io.paths import ByteSource, LocalPath, Missing, Status, StoragePath
from vitscale.data.io.remote import CONCURRENT_REQUESTS
from vitscale.data.io.retries import RetryPolicy
from vitscale.data.labels.legends import Legend
from vitscale.data.problems import Problem
from vitscale.data.sources.base import Role
from vitscale.data.sources.side_files import ListedShard, SideFiles, is_shard_list, read_shard_list
from vitscale.data.sources.split_names import (
    are_several,
    choose_split,
    choose_subfolder,
    several_splits,
    split_in,
    split_of_folder,
    splits_among,
)
from vitscale.errors import UserError

_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_MAX_LISTS_TRIED = 8


@dataclass(frozen=True)
class Shard:
    source: ByteSource
    status: Status
    needs_staging: bool
    listing: ListedShard | None  # This is what a side file says about it.

    def __str__(self) -> str:
        return str(self.source)

    @property
    def stem(self) -> str:
        name = self.source.name
        return name[: name.lower().rfind(".t")] if is_shard_name(name) else name


@dataclass(frozen=True)
class Found:
    shards: list[Shard]  # Their order is stable.
    class_names: list[str] | None  # They come from side files.
    problems: list[Problem]
    notes: list[str]
    task: Task | None
    strays: dict[Shard, str]  # Each is left out of the named side file, which lists its neighbours.
    is_test_split: bool
    packed: dict[str, Legend]  # By store, these are the classes that `vitscale pack` has written.


def find_shards(sources: Sequence[str], role: Role, retry_policy: RetryPolicy) -> Found:
    """Expand paths and patterns to shards. Of several splits, only the one for `role` is taken."""
    search = _Search(role, retry_policy)
    return search.found([shard for source in sources for shard in search.expand(source)])


def is_shard_name(name: str) -> bool:
    return name.lower().endswith((".tar", *_COMPRESSED)) and not name.startswith(".")


def is_parquet_name(name: str) -> bool:
    return name.lower().endswith((".parquet", ".parq", ".pq"))


class _Search:
    def __init__(self, role: Role, retry_policy: RetryPolicy) -> None:
        self.role = role
        self.retry_policy = retry_policy
        self.side_files = cache(SideFiles)
        self.listed: dict[ByteSource, ListedShard] = {}  # These come from wids shard lists.
        self.problems: list[Problem] = []
        self.notes: list[str] = []
        self.is_test_split = False

    def expand(self, text: str) -> list[ByteSource]:
        if os.path.exists(text):  # noqa: PTH110 (Path.exists raises on a long pattern)
            return self._at(locate(text, self.retry_policy))
        shards = []
        patterns: list[str] = []
        for source in split_sources(text):
            if not source:
                raise UserError("The path of the shards is empty. Is a shell variable unset?")
            patterns += expand_braces(source, MAX_SHARDS - len(patterns))
        for pattern in patterns:
            if pattern.count("/") > _DEEPEST_PATH and not pattern.startswith("pipe:"):
                raise UserError(f"A path is over the limit of {_DEEPEST_PATH} folders deep.")
            shards += self._matching(locate(pattern, self.retry_policy))
        return shards

    def found(self, sources: list[ByteSource]) -> Found:
        folders = dict.fromkeys(s.parent for s in sources if isinstance(s, StoragePath))
        sides = [self.side_files(folder) for folder in folders]
        # Inspect one shard first, so that the threads find its folder's facts already cached.
        shards = [self._inspect(sources[0])]
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            shards += pool.map(self._inspect, sources[1:])
        _refuse_repeats(shards)
        problems = self.problems + [problem for side in sides for problem in side.problems]
        task, strays = sides[0].task if sides else None, _strays(shards)
        names, packed = _class_names(sides), sides[0].packed if sides else {}
        return Found(shards, names, problems, self.notes, task, strays, self.is_test_split, packed)

    def _matching(self, pattern: ByteSource) -> list[ByteSource]:
        if isinstance(pattern, StoragePath) and pattern.name == "**":
            pattern = pattern.child("*.tar")
        if not isinstance(pattern, StoragePath) or (matches := glob(pattern)) is None:
            return self._at(pattern)
        # A pattern such as in1k/* also matches the side files.
        shards = {p: m for p, m in matches.items() if is_shard_name(m.name) or m.is_folder()}
        if not (matches := shards or matches):
            raise Missing(f"No shard at {pattern}. Check the path.")
        examples = {
            self.side_files(match.parent).split(match.name) or split_in(path): path
            for path, match in reversed(matches.items())
        }
        if are_several(examples):
            raise several_splits(examples, pattern)
        return [shard for match in matches.values() for shard in self._at(match)]

    def _at(self, source: ByteSource) -> list[ByteSource]:
        if not isinstance(source, StoragePath):
            return [source]
        if source.name.lower().endswith(".json"):
            return self._from_list(source)
        spares_a_request = is_shard_name(source.name) and not isinstance(source, LocalPath)
        return [source] if spares_a_request or not source.is_folder() else self._in_folder(source)

    def _from_list(self, path: StoragePath) -> list[ByteSource]:
        if not (entries := read_shard_list(path, self.retry_policy)):
            raise UserError(f"{path} lists no shards.")
        self.listed.update(entries)
        return [shard for shard, _ in entries]

    def _in_folder(self, folder: StoragePath) -> list[ByteSource]:
        side, entries = self.side_files(folder), in_natural_order(folder.entries())
        names = list(filter(is_shard_name, entries or in_natural_order(side.claims)))
        names = names or [f"{n}.tar" for n in range(0 if entries else side.shard_count or 0)]
        lists = _shard_lists_in(folder, entries)
        if len(lists) > 1:
            return self._from_list(self._choose_list(folder, lists))
        if lists and not names:
            return self._from_list(lists[0])
        if lists:
            self.listed.update(read_shard_list(lists[0], self.retry_policy))
        if not names:
            return self._in_subfolder(folder, [e for e in entries if e.endswith("/")])

        examples = {side.split(name): name for name in reversed(names)}
        is_unsplit = list(examples) == [None] and not (side.claims or split_of_folder(folder.name))
        if side.lost_splits and names[1:] and is_unsplit:
            raise UserError(
                f"{folder.child(side.lost_splits)} can't be read, and only it could tell the "
                f"shards' splits. Repair it, or name the shards with a pattern: '{folder}/*.tar'."
            )
        if are_several(examples):
            split = self._note_split(choose_split(examples, self.role, folder))
            names = [name for name in names if side.split(name) == split]
            self.notes.append(f"{folder} holds several splits. Only {names[0]}'s is read.")
        self._check_complete(side, names, entries)
        return [folder.child(name) for name in names]

    def _choose_list(self, folder: StoragePath, lists: list[StoragePath]) -> StoragePath:
        names = [path.name for path in lists]
        by_split = {split_in(name): name for name in names}
        if None in by_split or len(by_split) < len(names):
            raise UserError(
                f"{folder} holds several lists of shards: {', '.join(names)}. Name one."
            )
        name = by_split[self._note_split(choose_split(by_split, self.role, folder))]
        self.notes.append(f"Of the lists in {folder}, only {name} is read.")
        return folder.child(name)

    def _in_subfolder(self, folder: StoragePath, names: list[str]) -> list[ByteSource]:
        if not (by_split := splits_among(names)):
            raise Missing(
                f"No images or .tar shards are found in the folder {folder}. Check the path, or "
                "name the shards with a pattern. `vitscale pack` makes them from Parquet files."
            )
        name = choose_subfolder(by_split, self.role, folder)
        self._note_split(split_in(name))
        self.notes.append(f"Of the splits in {folder}, only {name} is read.")
        return self._in_folder(folder.child(name.rstrip("/")))

    def _note_split(self, split: str | None) -> Any:
        self.is_test_split |= split == "test"
        return split

    def _check_complete(self, side: SideFiles, names: list[str], entries: list[str]) -> None:
        expected = {s.name: c for s, c in self.listed.items() if s == side.folder.child(s.name)}
        stats = {
            name.partition("_stats.json")[0]: name for name in entries if "_stats.json" in name
        }
        for stem in sorted(stats.keys() - {name.partition(".")[0] for name in names}):
            expected[f"{stem}.tar"] = ListedShard(stats[stem])
        present, wanted_splits = set(names), set(map(side.split, names))
        if self.role == "train":  # Otherwise a download of only the validation split would pass.
            wanted_splits.add("train")
        fix = "Copy what is missing, or name the shards that you have with a glob."
        for name, listing in (expected | side.claims).items():
            if name not in present and side.split(name) in wanted_splits:
                message = f"is missing, though {listing.side_file} lists it. {fix}"
                self.problems.append(Problem(message, str(side.folder.child(name))))
        if len(names) < (side.shard_count or 0):
            found = f"{side.folder} holds {len(names):,} shards"
            message = f"{found}, but nshards.txt says {side.shard_count:,}. {fix}"
            self.problems.append(Problem(message))

    def _inspect(self, source: ByteSource) -> Shard:
        status = source.status()
        if not isinstance(source, StoragePath):
            return Shard(source, status, needs_staging=True, listing=None)
        if is_parquet_name(source.name):
            raise UserError(
                f"{source} is a Parquet file, whose rows can't be read at random. Make shards of "
                f"it first: vitscale pack {source} SHARDS"
            )
        needs_staging = source.name.lower().endswith(_COMPRESSED) or not source.can_seek(status)
        listing = self.listed.get(source) or self.side_files(source.parent).claim(source.name)
        return Shard(source, status, needs_staging, listing)


def _strays(shards: list[Shard]) -> dict[Shard, str]:
    """Find the shards that a side file in their folder leaves out, and name that file."""
    in_folders = [(s, s.source.parent) for s in shards if isinstance(s.source, StoragePath)]
    lists = {folder: s.listing.side_file for s, folder in in_folders if s.listing}
    return {
        shard: lists[folder]
        for shard, folder in in_folders
        if folder in lists and not shard.listing and not lists[folder].endswith("_stats.json")
    }


def _shard_lists_in(folder: StoragePath, entries: list[str]) -> list[StoragePath]:
    names = [n for n in entries if n.lower().endswith(".json") and not n.endswith("_stats.json")]
    paths = map(folder.child, names[:_MAX_LISTS_TRIED])
    # The folder may hold gigabytes of annotations too.
    return [p for p in paths if (p.status().size or 0) < 2**26 and is_shard_list(p)]


def _refuse_repeats(shards: list[Shard]) -> None:
    seen: dict[object, Shard] = {}
    for shard in shards:
        source = shard.source
        twin = (source.parent, shard.stem) if isinstance(source, StoragePath) else source
        for mark in shard.status.identity, twin:
            if (first := seen.setdefault(mark, shard)) is not shard:
                again = "" if first.source == source else f", also as {first}"
                raise UserError(f"The shard {shard} is given twice{again}. Give each shard once.")


def _class_names(sides: list[SideFiles]) -> list[str] | None:
    for side in sides[1:]:
        if any(getattr(side, n) != getattr(sides[0], n) for n in ("class_names", "task", "packed")):
            raise UserError(
                f"The shards in {sides[0].folder} and in {side.folder} have different class "
                "lists, so their labels don't mean the same. Pack the images together, or to "
                "train on both, give data.weights, which joins their classes by name."
            )
    return sides[0].class_names if sides else None
