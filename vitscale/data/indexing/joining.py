"""The shards' contents into one table, with the labels taken from where the user has them."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress
from typing import BinaryIO, NamedTuple

import numpy as np

from vitscale.data.image_files import is_visible
from vitscale.data.indexing.contents import (
    NO_LABEL,
    Findings,
    load_findings,
    load_names,
    load_rows,
)
from vitscale.data.indexing.scan import folder_of
from vitscale.data.indexing.shard_cache import CachedShard
from vitscale.data.labelling.columns import Asked
from vitscale.data.labelling.lookup import Lookup, NoLabel
from vitscale.data.labelling.numbering import MAX_CLASSES, as_number
from vitscale.data.labelling.table import read_table
from vitscale.data.storage import Place
from vitscale.data.text import composed
from vitscale.errors import UserError

MAX_PROBLEMS = 100_000
FOLDER, TABLE = "folder", "table"

ShardProblem = tuple[int, str | None, str]  # the shard's number, a key and a message


class LabelSource(NamedTuple):
    field: str | None = None  # None: cls, or else the folder
    table: Place | None = None
    columns: Asked = Asked()

    @property
    def identity(self) -> str:
        return f"{self.table.status().identity} {self.columns}" if self.table else f"{self.field}"


@dataclass
class Summary:
    source: str | None = None  # a field, FOLDER or TABLE. None: nothing labels the samples
    labels: list[str] = field(default_factory=list)  # each distinct one, as it is written
    counts: list[int] = field(default_factory=list)  # for each label
    first_samples: list[int] = field(default_factory=list)  # likewise
    shard_sizes: list[int] = field(default_factory=list)  # with the samples that are skipped
    fields: dict[str, int] = field(default_factory=dict)
    skipped: int = 0  # by a negative label in a JSON field
    strays: int = 0
    first_stray: str | None = None
    unused_rows: int = 0  # of the table
    first_row: str | None = None
    problems: list[ShardProblem] = field(default_factory=list)
    label_problems: list[ShardProblem] = field(default_factory=list)


def join(
    shards: Sequence[CachedShard], source: LabelSource, file: BinaryIO
) -> tuple[Summary, np.ndarray]:
    """Write the rows, a shard at a time. Also returns which rows of the table were used."""
    joiner = _Joiner(source, source.field or _usual_field(shards))
    for number, shard in enumerate(shards):
        file.write(joiner.add(number, shard).tobytes())
    summary, lookup = joiner.summary, joiner.lookup
    summary.labels = list(joiner.places)
    if not summary.labels and not lookup:
        summary.source = None
    if lookup:
        summary.unused_rows, summary.first_row = lookup.unused()
    return summary, lookup.used if lookup else np.zeros(0, bool)


@lru_cache(maxsize=8)
def names_of_samples(shard: CachedShard, may_skip: bool) -> list[str]:
    """In the order of the shard's rows in the set."""
    if not may_skip:
        return load_names(shard.contents)
    is_skipped = _is_skipped(shard, load_findings(shard.contents), load_rows(shard.contents))
    return list(compress(load_names(shard.contents), ~is_skipped))


def _is_skipped(shard: CachedShard, findings: Findings, rows: np.ndarray) -> np.ndarray:
    """timm's label_12k is negative for the samples outside its classes."""
    labels = findings.labels if shard.fields.json_path else []
    return np.isin(
        rows["label"], [n for n, text in enumerate(labels) if (as_number(text) or 0) < 0]
    )


def _usual_field(shards: Sequence[CachedShard]) -> str:
    """Folders are classes only if there are several, and the images have nothing beside them."""
    folders = set()
    for shard in shards:
        findings = load_findings(shard.contents)
        if findings.fields.keys() & {"cls", "json", "txt"}:
            return "cls"
        folders.update(findings.folders)
    return FOLDER if len(folders - {""}) > 1 else "cls"


class _Joiner:
    def __init__(self, source: LabelSource, label_field: str) -> None:
        table = source.table
        self.lookup = Lookup(read_table(table, source.columns), str(table)) if table else None
        self.summary = Summary(TABLE if table else label_field)
        self.is_chosen = source.field is not None
        self.places: dict[str, int] = {}  # of each label in the summary's lists
        self.samples = 0

    def add(self, number: int, shard: CachedShard) -> np.ndarray:
        summary, findings = self.summary, load_findings(shard.contents)
        rows = load_rows(shard.contents)
        summary.shard_sizes.append(len(rows))
        summary.fields = dict(Counter(summary.fields) + Counter(findings.fields))
        summary.strays += findings.strays
        summary.first_stray = summary.first_stray or findings.first_stray
        _extend(summary.problems, number, findings.problems)

        if summary.source in (FOLDER, TABLE):
            labels, rows["label"] = self._by_name(number, shard)
        else:
            labels, rows = self._from_members(number, shard, findings, rows)
        rows["label"] = self._count(labels, rows["label"])
        rows["shard"] = number
        self.samples += len(rows)
        return rows

    def _from_members(
        self, number: int, shard: CachedShard, findings: Findings, rows: np.ndarray
    ) -> tuple[list[str], np.ndarray]:
        problems = self.summary.label_problems
        _extend(problems, number, findings.label_problems)
        unlabelled = np.flatnonzero(rows["label"] == NO_LABEL)
        if len(unlabelled) and len(problems) < MAX_PROBLEMS:
            names, told = load_names(shard.contents), {_key(n) for n, _ in findings.label_problems}
            message = f"has no label in its field {self.summary.source}."
            untold = [names[row] for row in unlabelled if _key(names[row]) not in told]
            _extend(problems, number, [(name, message) for name in untold])
        is_skipped = _is_skipped(shard, findings, rows)
        self.summary.skipped += int(is_skipped.sum())
        return findings.labels, rows[~is_skipped]

    def _by_name(self, number: int, shard: CachedShard) -> tuple[list[str], list[int]]:
        names, stem = load_names(shard.contents), shard.shard.stem
        if not (self.lookup or self.is_chosen):
            self._doubt_folders(number, names)
        places: dict[str, int] = {}
        found = []
        for name in names:
            try:
                label = self.lookup.label(name, stem) if self.lookup else self._folder(name, stem)
                found.append(places.setdefault(label, len(places)))
            except NoLabel as reason:
                _extend(self.summary.label_problems, number, [(name, str(reason))])
                found.append(NO_LABEL)
        return list(places), found

    def _folder(self, name: str, shard_stem: str) -> str:
        """If the user has chosen folders, a flat shard is a class, as ImageNet's inner tars are."""
        if folder := folder_of(name) or (self.is_chosen and shard_stem):
            return folder
        raise NoLabel("is in no class folder.")

    def _doubt_folders(self, number: int, names: list[str]) -> None:
        """Unless the user has said so, only the visible folders of one parent are classes."""
        examples = {posixpath.dirname(name): name for name in reversed(names) if "/" in name}
        usual = Counter(map(posixpath.dirname, examples)).most_common(1)
        for folder, name in examples.items():
            if posixpath.dirname(folder) != usual[0][0] or not is_visible(folder_of(name)):
                message = (
                    "is in a folder that is hidden, or not beside the other classes' folders. If "
                    "each image's own folder is its class, set data.label_field to folder. "
                    "Otherwise unpack the tar: `vitscale pack` takes top-level folders as classes."
                )
                _extend(self.summary.label_problems, number, [(name, message)])

    def _count(self, labels: list[str], shards_places: np.ndarray) -> np.ndarray:
        """From places in a shard's labels to places in the set's."""
        summary, places = self.summary, np.full(len(labels) + 1, NO_LABEL)
        found = np.unique(shards_places, return_index=True, return_counts=True)
        for own, first, count in zip(*(column.tolist() for column in found), strict=True):
            if own == NO_LABEL:
                continue
            place = places[own] = self.places.setdefault(composed(labels[own]), len(self.places))
            if place == len(summary.counts):
                summary.counts.append(0)
                summary.first_samples.append(self.samples + first)
            summary.counts[place] += count
        if len(self.places) > MAX_CLASSES:
            raise UserError(
                f"The labels in {summary.source} take over {MAX_CLASSES:,} values, which is the "
                "limit. Is it the right field or column?"
            )
        return places[shards_places]


def _extend(
    problems: list[ShardProblem], shard: int, found: Sequence[tuple[str | None, str]]
) -> None:
    problems += [(shard, key, text) for key, text in found[: max(0, MAX_PROBLEMS - len(problems))]]


def _key(name: str) -> str:
    return name.rpartition(".")[0]
