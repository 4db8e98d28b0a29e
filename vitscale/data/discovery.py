"""From what the user typed to a list of shards, and what their side files say."""

import fnmatch
import os
import posixpath
import re
import string
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from braceexpand import braceexpand
from pydantic import BaseModel, TypeAdapter, ValidationError, model_validator

from vitscale.config.run import Task
from vitscale.credentials import redact_address
from vitscale.data.dataset import Role
from vitscale.data.label_files import as_text, read_class_list
from vitscale.data.problems import Problem
from vitscale.data.remote import CONCURRENT_REQUESTS, RetryPolicy, locate
from vitscale.data.storage import ByteSource, LocalPath, Missing, Status, StoragePath
from vitscale.errors import Unreachable, UserError
from vitscale.formats import EDITED_ON_PURPOSE, MAX_JSON_BYTES, MAX_NESTING, StoredFile, parse_json

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "holdout"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
    "trainval": "trainval",
}
_SUITED: dict[Role, tuple[str, ...]] = {"train": ("train",), "val": ("val", "test")}


def split_in(name: str) -> str | None:
    """The last word that names one, as in imagenet1k-validation-00.tar or coco/Train2017/0.tar."""
    return next((_SPLITS[word] for word in reversed(_words(name)) if word in _SPLITS), None)


def split_of_folder(name: str) -> str | None:
    """Only the whole name counts: train_station and test_tube are classes."""
    return _SPLITS.get(name.lower().rstrip("0123456789-_/"))


def splits_among(folders: Iterable[str]) -> dict[str, list[str]]:
    """Each split's folders: train and val, or those that differ in no other word, as seg_train and
    seg_test do. A class may be called train, but then none is called val or test.
    """
    kinds = defaultdict[tuple[str, ...], dict[str, list[str]]](dict)
    for folder in sorted(folders):
        if split := split_in(folder):
            other_words = tuple(word for word in _words(folder) if word not in _SPLITS)
            kinds[other_words].setdefault(split, []).append(folder)
    return next((splits for splits in kinds.values() if len(splits) > 1), kinds.get((), {}))


def mixed_splits(paths: Iterable[str]) -> str:
    """A list of the splits that these files are in, or nothing if there is only one."""
    parents = {path.rpartition("/")[0] for path in paths}
    splits = splits_among({part for parent in parents for part in parent.split("/")})
    return ", ".join(folders[0] for folders in splits.values()) if len(splits) > 1 else ""


def are_several(splits: Collection[str | None]) -> bool:
    """Shards that name no split go with the training shards."""
    return len({split or "train" for split in splits}) > 1


def choose_split(examples: dict[str | None, str], role: Role, where: object) -> str:
    """`examples` has a name in each split."""
    suited = [split for split in _SUITED[role] if split in examples]
    if not suited or None in examples:
        raise several_splits(examples, where)
    return suited[0]


def choose_subfolder(by_split: dict[str, list[str]], role: Role, folder: object) -> str:
    examples: dict[str | None, str] = {split: names[0] for split, names in by_split.items()}
    name, *others = by_split[choose_split(examples, role, folder)]
    if others:
        raise UserError(
            f"{folder} holds both {name} and {others[0]}. Name the folders that are meant."
        )
    return name


def several_splits(examples: dict[str | None, str], where: object) -> UserError:
    return UserError(
        f"{where} holds several splits: {', '.join(examples.values())}. "
        "Name the shards of one, with a pattern such as 'FOLDER/*train*.tar'."
    )


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


# Brace patterns and globs, the same on every kind of storage.

MAX_SHARDS = 1_000_000
_MOST_CHARACTERS = 2**30
_DEEPEST_PATH = 256
_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_RANGE = r"\{(-?\d+(?=\.\.-?\d)|[A-Za-z](?=\.\.[A-Za-z]))\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?\n?}"


def split_sources(text: str) -> list[str]:
    """open_clip joins them with ::, which an IPv6 address holds too."""
    return re.split(r"::(?![\da-fA-F:]*])", text)


def expand_braces(pattern: str, most: int = MAX_SHARDS) -> list[str]:
    shown = redact_address(pattern[:2000])[:200] + "..." * (len(pattern) > 200)
    try:
        count = _count_expansions(pattern)
        if count > most or count * len(pattern) > _MOST_CHARACTERS:
            raise UserError(
                f"{shown} names more than {MAX_SHARDS:,} shards, or their names take over 1 GiB."
            )
        return list(braceexpand(pattern, escape=False))  # a command needs its backslashes
    except UserError:
        raise
    except ValueError as error:
        raise UserError(f"The braces in {shown} don't pair up.") from error


def _count_expansions(pattern: str) -> int:
    """Without making them. Counts are capped, since only the limit matters."""
    sums, products, past = [0], [1], MAX_SHARDS + 1  # for each open brace
    unopened = 0
    for token in re.finditer(rf"{_RANGE}|[{{}},]", pattern):
        if unopened or (token[0] == "}" and len(sums) == 1):  # such as }{ is plain text
            unopened += {"}": 1, "{": -1}.get(token[0], 0)
        elif token[0] == "{":
            sums.append(0)
            products.append(1)
            if len(sums) > MAX_NESTING:
                raise UserError(f"Braces are nested deeper than the limit of {MAX_NESTING} levels.")
        elif token[0] == "," and len(sums) > 1:
            sums[-1], products[-1] = sums[-1] + products[-1], 1
        elif token[0] == "}":
            inner = sums.pop() + products.pop()
            products[-1] = min(past, products[-1] * inner)
        elif token[1]:
            first, last = (_LETTERS.index(t) if t.isalpha() else int(t) for t in token.group(1, 2))
            inner = abs(last - first) // (int(token[3] or 1) or 1) + 1
            products[-1] = min(past, products[-1] * inner)
    if len(sums) > 1:
        raise ValueError
    return products[0]


def is_glob(name: str) -> bool:
    return any(character in name for character in "*?[")


def glob(pattern: StoragePath) -> dict[str, StoragePath] | None:
    """The matches, by their path from the first wildcard on. None if it has no wildcard."""
    above = None if pattern.parent == pattern else glob(pattern.parent)
    if above is None and (pattern.parent == pattern or not is_glob(pattern.name)):
        return None
    matches: dict[str, StoragePath] = {}
    for path, folder in ({"": pattern.parent} if above is None else above).items():
        if pattern.name == "**":
            matches |= _folders_from(path, folder)
            continue
        names = [name.rstrip("/") for name in folder.entries()]
        if pattern.name in names:  # a real name is never read as a pattern
            names = [pattern.name]
        else:
            names = [n for n in fnmatch.filter(names, pattern.name) if not n.startswith(".")]
        matches |= {f"{path}/{n}".lstrip("/"): folder.child(n) for n in in_natural_order(names)}
    return matches


def _folders_from(path: str, folder: StoragePath) -> dict[str, StoragePath]:
    """It, and all the visible ones below it."""
    if path.count("/") > MAX_NESTING:
        raise UserError(f"{folder} is over {MAX_NESTING} folders deep. Is a link going in circles?")
    folders = {path: folder}
    for name in in_natural_order(folder.entries()):
        if name.endswith("/") and not name.startswith("."):
            folders |= _folders_from(f"{path}/{name}".strip("/"), folder.child(name.rstrip("/")))
    return folders


def in_natural_order(names: Iterable[str]) -> list[str]:
    """2.tar comes before 10.tar."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda n: n[0].zfill(20), name), name))


# The side file that `vitscale pack` leaves beside its shards.

MANIFEST = "vitscale.json"


class Manifest(StoredFile):
    editable = ("classes",)
    fix = f"Restore it, or pack the images again. {EDITED_ON_PURPOSE}"

    format_version: int = 4  # 3 has no checksums, and 2 no task
    task: Task | None = None  # None: the images have no labels, or one class each
    classes: list[str] | None  # a label is an index into this list. None: they have no names
    shards: dict[str, int]  # file name -> samples
    checksums: dict[str, int] = {}  # of what the index finds in each

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name, count in Counter(self.classes).most_common(1):
            if count > 1 and self.format_version > 1:
                raise ValueError(f"the class {name!r} is there twice")
        return self


def write_manifest(folder: Path, manifest: Manifest) -> None:
    manifest.write(folder / MANIFEST)


# What the files beside shards say of them: counts, splits and class names.

_COUNT = TypeAdapter(int)


class Claim(NamedTuple):
    """That a shard exists, and perhaps how many samples it has."""

    side_file: str
    samples: int | None = None
    split: str | None = None
    checksum: int | None = None


class SideFiles:
    """Of one folder. Each is asked for by name, since a web server may list nothing."""

    def __init__(self, folder: StoragePath) -> None:
        self.folder = folder
        self.problems: list[Problem] = []
        self.claims: dict[str, Claim] = {}  # by the shard's name
        self.shard_count: int | None = None
        self.lost_splits: str | None = None  # a side file that may tell them, but can't be read
        self._manifest = self._read_manifest()
        self._has_stats: bool | None = None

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
        for name, samples in self._manifest.shards.items() if self._manifest else ():
            self._claim(name, MANIFEST, samples)
        for name, checksum in self._manifest.checksums.items() if self._manifest else ():
            self.claims[name] = self.claims.get(name, Claim(MANIFEST))._replace(checksum=checksum)

    @property
    def task(self) -> Task | None:
        return self._manifest.task if self._manifest else None

    def split(self, name: str) -> str | None:
        return (name in self.claims and self.claims[name].split) or split_in(name)

    def claim(self, name: str) -> Claim | None:
        if name in self.claims or self._has_stats is False:
            return self.claims.get(name)
        side_file = f"{name.partition('.')[0]}_stats.json"  # img2dataset's
        with self._reading(side_file) as stats:
            self._has_stats = self._has_stats or stats is not None
            if stats:
                return Claim(side_file, _COUNT.validate_python(stats["successes"]))
        return None

    @cached_property
    def class_names(self) -> list[str] | None:
        if self._manifest:
            return self._manifest.classes
        is_a_split = self.shard_count is not None or split_of_folder(self.folder.name)
        for folder in (self.folder, self.folder.parent) if is_a_split else (self.folder,):
            with suppress(Missing):
                _content(place := folder.child("classnames.txt"))
                return read_class_list(place)
        return None

    def _claim(self, path: str, side_file: str, samples: Any, split: str | None = None) -> None:
        # Only a name is taken, so a side file can't point to another place or to a command.
        count = None if samples is None else _COUNT.validate_python(samples)
        self.claims[posixpath.basename(path)] = Claim(side_file, count, split)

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
        place = self.folder.child(MANIFEST)
        try:
            return Manifest.parse(_content(place), place)
        except Missing:
            return None

    @contextmanager
    def _reading(self, name: str) -> Iterator[Any]:
        """Its JSON, or None. Another tool's file is only a check, so a bad one stops nothing."""
        place, content = self.folder.child(name), None
        with self._warning_of(place), suppress(Missing):
            content = parse_json(_content(place))
        with self._warning_of(place):
            yield content

    @contextmanager
    def _warning_of(self, place: StoragePath) -> Iterator[None]:
        try:
            yield
        except Unreachable:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            reason = str(error).partition("\n")[0]
            message = f"The side file {place} can't be understood ({reason}), so it is not used."
            self.problems.append(Problem(message, stops_training=False))


def _content(place: StoragePath) -> bytes:
    """Some servers answer any name that they lack with a web page."""
    if (
        isinstance(place, LocalPath)
        and place.path.is_file()
        and place.path.stat().st_size > MAX_JSON_BYTES
    ):
        raise UserError(f"{place} is over the limit of {MAX_JSON_BYTES >> 20} MiB.")
    content = place.content()
    if re.match(rb"\s*<(!doctype html|html)", content, re.IGNORECASE):
        raise Missing(f"{place} is a web page.")
    return content


# wids's list of shards: {wids_version: 1, shardlist: [{url, nsamples}]}.


class _Entry(BaseModel):
    url: str
    nsamples: int | None = None


class _ShardList(BaseModel):
    wids_version: Literal[1]
    shardlist: list[_Entry]
    base: str = ""
    datasets: tuple[()] = ()  # lists within lists would be left out without a word


def is_shard_list(place: StoragePath) -> bool:
    return b'"wids_version"' in place.content()


def read_shard_list(
    place: StoragePath, retry_policy: RetryPolicy
) -> list[tuple[StoragePath, Claim]]:
    try:
        content = _ShardList.model_validate_json(as_text(place, place.content()))
    except ValidationError as error:
        first = error.errors()[0]
        raise UserError(
            f"{place} is not a wids list of shards: {'.'.join(map(str, first['loc']))}: "
            f"{first['msg']}. For any other side file, give its folder."
        ) from error

    def resolve(url: str, base: StoragePath) -> StoragePath:
        if not url.startswith(("pipe:", "/")) and "://" not in url:
            return base.child(url) if url else base
        found = locate(url, retry_policy)
        if not isinstance(found, StoragePath):
            raise UserError(
                f"{place} names the command {found}. A command from a side file is never run: "
                "if you trust it, type it yourself."
            )
        if isinstance(found, LocalPath) and not isinstance(place, LocalPath):
            raise UserError(f"{place} is remote, so it may not name the local file {found}.")
        return found

    base = resolve(content.base, place.parent)
    return [(resolve(e.url, base), Claim(place.name, e.nsamples)) for e in content.shardlist]


# Finding the shards that the user means.

_COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_MAX_LISTS_TRIED = 8


@dataclass(frozen=True)
class Shard:
    source: ByteSource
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
    task: Task | None
    strays: dict[Shard, str]  # the side file that lists others in its folder, but not it
    is_test_split: bool


def find_shards(sources: Sequence[str], role: Role, retry_policy: RetryPolicy) -> Found:
    """Of a folder with several splits, only the one that suits `role` is taken."""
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
        self.listed: dict[ByteSource, Claim] = {}  # by wids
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
        # The first alone, so that what is learned once for a folder isn't asked for many times.
        shards = [self._inspect(sources[0])]
        with ThreadPoolExecutor(CONCURRENT_REQUESTS) as pool:
            shards += pool.map(self._inspect, sources[1:])
        _refuse_repeats(shards)
        problems = self.problems + [problem for side in sides for problem in side.problems]
        task, strays = sides[0].task if sides else None, _strays(shards)
        names = _class_names(sides)
        return Found(shards, names, problems, self.notes, task, strays, self.is_test_split)

    def _matching(self, pattern: ByteSource) -> list[ByteSource]:
        if isinstance(pattern, StoragePath) and pattern.name == "**":
            pattern = pattern.child("*.tar")
        if not isinstance(pattern, StoragePath) or (matches := glob(pattern)) is None:
            return self._at(pattern)
        # in1k/* also matches the side files.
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

    def _from_list(self, place: StoragePath) -> list[ByteSource]:
        if not (entries := read_shard_list(place, self.retry_policy)):
            raise UserError(f"{place} lists no shards.")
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
        is_untold = list(examples) == [None] and not (side.claims or split_of_folder(folder.name))
        if side.lost_splits and names[1:] and is_untold:
            raise UserError(
                f"{folder.child(side.lost_splits)} can't be read, and only it could tell the "
                f"shards' splits. Mend it, or name the shards with a pattern: '{folder}/*.tar'."
            )
        if are_several(examples):
            split = self._noted(choose_split(examples, self.role, folder))
            names = [name for name in names if side.split(name) == split]
            self.notes.append(f"{folder} holds several splits. Only {names[0]}'s is read.")
        self._check_complete(side, names, entries)
        return [folder.child(name) for name in names]

    def _choose_list(self, folder: StoragePath, lists: list[StoragePath]) -> StoragePath:
        names = [place.name for place in lists]
        by_split = {split_in(name): name for name in names}
        if None in by_split or len(by_split) < len(names):
            raise UserError(
                f"{folder} holds several lists of shards: {', '.join(names)}. Name one."
            )
        name = by_split[self._noted(choose_split(by_split, self.role, folder))]
        self.notes.append(f"Of the lists in {folder}, only {name} is read.")
        return folder.child(name)

    def _in_subfolder(self, folder: StoragePath, names: list[str]) -> list[ByteSource]:
        if not (by_split := splits_among(names)):
            raise Missing(
                f"No images or .tar shards are found in the folder {folder}. Check the path, or "
                "name the shards with a pattern. `vitscale pack` makes them from Parquet files."
            )
        name = choose_subfolder(by_split, self.role, folder)
        self._noted(split_in(name))
        self.notes.append(f"Of the splits in {folder}, only {name} is read.")
        return self._in_folder(folder.child(name.rstrip("/")))

    def _noted(self, split: str | None) -> Any:
        self.is_test_split |= split == "test"
        return split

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
        fix = "Copy what is missing, or name the shards that you have with a glob."
        for name, claim in (claims | side.claims).items():
            if name not in present and side.split(name) in own_splits:
                message = f"is missing, though {claim.side_file} lists it. {fix}"
                self.problems.append(Problem(message, str(side.folder.child(name))))
        if len(names) < (side.shard_count or 0):
            self.problems.append(
                Problem(
                    f"{side.folder} holds {len(names):,} shards, but nshards.txt says "
                    f"{side.shard_count:,}. {fix}"
                )
            )

    def _inspect(self, source: ByteSource) -> Shard:
        status = source.status()
        if not isinstance(source, StoragePath):
            return Shard(source, status, needs_staging=True, claim=None)
        if is_parquet_name(source.name):
            raise UserError(
                f"{source} is a Parquet file, whose rows can't be read at random. Make shards of "
                f"it first: vitscale pack {source} SHARDS"
            )
        needs_staging = source.name.lower().endswith(_COMPRESSED) or not source.can_seek(status)
        claim = self.listed.get(source) or self.side_files(source.parent).claim(source.name)
        return Shard(source, status, needs_staging, claim)


def _strays(shards: list[Shard]) -> dict[Shard, str]:
    in_folders = [(s, s.source.parent) for s in shards if isinstance(s.source, StoragePath)]
    lists = {folder: s.claim.side_file for s, folder in in_folders if s.claim}
    return {
        shard: lists[folder]
        for shard, folder in in_folders
        if folder in lists and not shard.claim and not lists[folder].endswith("_stats.json")
    }


def _shard_lists_in(folder: StoragePath, entries: list[str]) -> list[StoragePath]:
    names = [n for n in entries if n.lower().endswith(".json") and not n.endswith("_stats.json")]
    places = map(folder.child, names[:_MAX_LISTS_TRIED])
    # The folder may hold gigabytes of annotations too.
    return [p for p in places if (p.status().size or 0) < 2**26 and is_shard_list(p)]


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
        if (side.class_names, side.task) != (sides[0].class_names, sides[0].task):
            raise UserError(
                f"The shards in {sides[0].folder} and in {side.folder} have different class "
                "lists, so their labels don't mean the same. Pack the images together, or to "
                "train on both, give data.weights, which joins their classes by name."
            )
    return sides[0].class_names if sides else None
