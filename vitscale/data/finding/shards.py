"""Finding the shards that the user means."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

from vitscale.data.finding import patterns, splits
from vitscale.data.finding.shard_list import is_shard_list, read_shard_list
from vitscale.data.finding.side_files import Claim, SideFiles
from vitscale.data.problems import Problem
from vitscale.data.storage import LocalPlace, Missing, Patience, Place, Source, Status, locate
from vitscale.data.storage.filesystems import CONCURRENT_REQUESTS
from vitscale.errors import UserError

_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_MAX_LISTS_TRIED = 8


@dataclass(frozen=True)
class Shard:
    source: Source
    status: Status
    needs_staging: bool
    claim: Claim | None

    def __str__(self) -> str:
        return str(self.source)

    @property
    def stem(self) -> str:
        name = self.source.name
        return name[: name.lower().rfind(".t")] if is_shard_name(name) else name


@dataclass(frozen=True)
class Found:
    shards: list[Shard]  # in a stable order
    class_names: list[str] | None  # from side files
    problems: list[Problem]
    notes: list[str]


def find_shards(sources: Sequence[str], role: splits.Role, patience: Patience) -> Found:
    """Of a folder with several splits, only the one that suits `role` is taken."""
    search = _Search(role, patience)
    return search.found([shard for source in sources for shard in search.expand(source)])


def is_shard_name(name: str) -> bool:
    return name.lower().endswith((".tar", *_COMPRESSED)) and not name.startswith(".")


class _Search:
    def __init__(self, role: splits.Role, patience: Patience) -> None:
        self.role = role
        self.patience = patience
        self.side_files = cache(SideFiles)
        self.listed: dict[Source, Claim] = {}  # by wids
        self.problems: list[Problem] = []
        self.notes: list[str] = []

    def expand(self, text: str) -> list[Source]:
        if os.path.exists(text):  # noqa: PTH110 (Path.exists raises on a long pattern)
            return self._at(locate(text, self.patience))
        shards = []
        for source in patterns.split_sources(text):
            if not source:
                raise UserError("The path of the shards is empty. Is a shell variable unset?")
            for pattern in patterns.expand_braces(source):
                shards += self._matching(locate(pattern, self.patience))
        return shards

    def found(self, sources: list[Source]) -> Found:
        folders = dict.fromkeys(s.parent for s in sources if isinstance(s, Place))
        sides = [self.side_files(folder) for folder in folders]
        # The first alone, so that what is learned once for a folder isn't asked for many times.
        shards = [self._inspect(sources[0])]
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            shards += pool.map(self._inspect, sources[1:])
        _refuse_repeats(shards)
        problems = self.problems + [problem for side in sides for problem in side.problems]
        return Found(shards, _class_names(sides), problems, self.notes)

    def _matching(self, pattern: Source) -> list[Source]:
        if isinstance(pattern, Place) and pattern.name == "**":
            pattern = pattern.child("*.tar")
        if not isinstance(pattern, Place) or (matches := patterns.glob(pattern)) is None:
            return self._at(pattern)
        # in1k/* also matches the side files.
        shards = {p: m for p, m in matches.items() if is_shard_name(m.name) or m.is_folder()}
        if not (matches := shards or matches):
            raise Missing(f"No shard at {pattern}. Check the path.")
        examples = {
            self.side_files(match.parent).split(match.name) or splits.split_in(path): path
            for path, match in reversed(matches.items())
        }
        if splits.are_several(examples):
            raise splits.several_splits(examples, pattern)
        return [shard for match in matches.values() for shard in self._at(match)]

    def _at(self, source: Source) -> list[Source]:
        if not isinstance(source, Place):
            return [source]
        if source.name.lower().endswith(".json"):
            return self._from_list(source)
        spares_a_request = is_shard_name(source.name) and not isinstance(source, LocalPlace)
        return [source] if spares_a_request or not source.is_folder() else self._in_folder(source)

    def _from_list(self, place: Place) -> list[Source]:
        if not (entries := read_shard_list(place, self.patience)):
            raise UserError(f"{place} lists no shards.")
        self.listed.update(entries)
        return [shard for shard, _ in entries]

    def _in_folder(self, folder: Place) -> list[Source]:
        side, entries = self.side_files(folder), patterns.in_natural_order(folder.entries())
        names = list(filter(is_shard_name, entries or patterns.in_natural_order(side.claims)))
        names = names or [f"{n}.tar" for n in range(0 if entries else side.shard_count or 0)]
        lists = _shard_lists_in(folder, entries)
        if len(lists) > 1:
            return self._from_list(self._choose_list(folder, lists))
        if lists and not names:
            return self._from_list(lists[0])
        if lists:
            self.listed.update(read_shard_list(lists[0], self.patience))
        if not names:
            return self._in_subfolder(folder, [e for e in entries if e.endswith("/")])

        examples = {side.split(name): name for name in reversed(names)}
        if splits.are_several(examples):
            split = splits.choose_split(examples, self.role, folder)
            names = [name for name in names if side.split(name) == split]
            self.notes.append(f"{folder} holds several splits. Only {names[0]}'s is read.")
        self._check_complete(side, names, entries)
        return [folder.child(name) for name in names]

    def _choose_list(self, folder: Place, lists: list[Place]) -> Place:
        names = [place.name for place in lists]
        by_split = {splits.split_in(name): name for name in names}
        if None in by_split or len(by_split) < len(names):
            raise UserError(
                f"{folder} holds several lists of shards: {', '.join(names)}. Name one."
            )
        name = by_split[splits.choose_split(by_split, self.role, folder)]
        self.notes.append(f"Of the lists in {folder}, only {name} is read.")
        return folder.child(name)

    def _in_subfolder(self, folder: Place, names: list[str]) -> list[Source]:
        if not (by_split := splits.splits_among(names)):
            raise Missing(
                f"No .tar shards are found in the folder {folder}. Check the path, or name them "
                "with a pattern. `vitscale pack` makes them from images."
            )
        examples: dict[str | None, str] = {split: names[0] for split, names in by_split.items()}
        name, *others = by_split[splits.choose_split(examples, self.role, folder)]
        if others:
            raise UserError(
                f"{folder} holds both {name} and {others[0]}. Name the folders that are meant."
            )
        self.notes.append(f"Of the splits in {folder}, only {name} is read.")
        return self._in_folder(folder.child(name.rstrip("/")))

    def _check_complete(self, side: SideFiles, names: list[str], entries: list[str]) -> None:
        claims = {s.name: c for s, c in self.listed.items() if s == side.folder.child(s.name)}
        stats = {
            name.partition("_stats.json")[0]: name for name in entries if "_stats.json" in name
        }
        for stem in sorted(stats.keys() - {name.partition(".")[0] for name in names}):
            claims[f"{stem}.tar"] = Claim(stats[stem])
        present, own_splits = set(names), set(map(side.split, names))
        if self.role == "train":  # or a download of the validation split alone would be trained on
            own_splits.add("train")
        mend = "Copy what is missing, or name the shards that you have with a glob."
        for name, claim in (claims | side.claims).items():
            if name not in present and side.split(name) in own_splits:
                message = f"is missing, though {claim.side_file} lists it. {mend}"
                self.problems.append(Problem(message, str(side.folder.child(name))))
        if len(names) < (side.shard_count or 0):
            self.problems.append(
                Problem(
                    f"{side.folder} holds {len(names):,} shards, but nshards.txt says "
                    f"{side.shard_count:,}. {mend}"
                )
            )

    def _inspect(self, source: Source) -> Shard:
        status = source.status()
        if not isinstance(source, Place):
            return Shard(source, status, needs_staging=True, claim=None)
        needs_staging = source.name.lower().endswith(_COMPRESSED) or not source.can_seek(status)
        claim = self.listed.get(source) or self.side_files(source.parent).claim(source.name)
        return Shard(source, status, needs_staging, claim)


def _shard_lists_in(folder: Place, entries: list[str]) -> list[Place]:
    names = [n for n in entries if n.lower().endswith(".json") and not n.endswith("_stats.json")]
    places = map(folder.child, names[:_MAX_LISTS_TRIED])
    # The folder may hold gigabytes of annotations too.
    return [p for p in places if (p.status().size or 0) < 2**26 and is_shard_list(p)]


def _refuse_repeats(shards: list[Shard]) -> None:
    seen: dict[object, Shard] = {}
    for shard in shards:
        source = shard.source
        twin = (source.parent, shard.stem) if isinstance(source, Place) else source
        for mark in shard.status.identity, twin:
            if (first := seen.setdefault(mark, shard)) is not shard:
                again = "" if first.source == source else f", also as {first}"
                raise UserError(f"The shard {shard} is given twice{again}. Give each shard once.")


def _class_names(sides: list[SideFiles]) -> list[str] | None:
    for side in sides[1:]:
        if side.class_names != sides[0].class_names:
            raise UserError(
                f"The shards in {sides[0].folder} and in {side.folder} have different class "
                "lists, so their labels don't mean the same. Pack the images together."
            )
    return sides[0].class_names if sides else None
