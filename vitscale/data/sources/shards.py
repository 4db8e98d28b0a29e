"""WebDataset shards as a data source: any sample can be read with one request."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from vitscale.credentials import redact_address
from vitscale.data.io.images import IMAGE_SUFFIXES
from vitscale.data.io.paths import StoragePath
from vitscale.data.io.remote import RemotePath
from vitscale.data.labels.captions import Captions
from vitscale.data.labels.kinds import LabelColumn
from vitscale.data.labels.metadata import BY_FOLDER, is_metadata
from vitscale.data.labels.pairing import images_and_masks
from vitscale.data.labels.tables import ColumnChoice
from vitscale.data.problems import Problem, printable
from vitscale.data.sources.base import TO_CAPTION, TO_DETECT, TO_SEGMENT, DataSource, Pending
from vitscale.data.sources.discovery import Found, Shard, find_shards
from vitscale.data.sources.index import cache_shards, names_of_samples
from vitscale.data.sources.reader import Reader, changed
from vitscale.data.sources.scan import FieldPlace, MemberChoice
from vitscale.data.sources.set_index import (
    FOLDER,
    MAX_PROBLEMS,
    TABLE,
    Index,
    LabelSource,
    ShardProblem,
    Summary,
    build_index,
    has_index,
)
from vitscale.data.sources.side_files import MANIFEST
from vitscale.data.sources.spec import SetSpec
from vitscale.data.sources.tar import FILEPATH, LABELS, PACKED_AS
from vitscale.errors import UserError, did_you_mean

_AS_INDEXED = (
    "The run goes on with the samples and labels that it began with; a resume compares them."
)


class Shards(DataSource):
    def __init__(self, spec: SetSpec) -> None:
        super().__init__(spec.paths, spec.data, spec.role)
        self.spec = spec
        table = spec.locate(spec.table) if spec.table else None
        found = find_shards(spec.paths, spec.role, spec.retry_policy)
        self.task = None if table or spec.label_field else found.task
        self._label_field = spec.label_field or (LABELS if found.task else None)
        in_members = None if self._label_field == FOLDER else self._label_field
        self.packed, self.own_member = found.packed, _own_member(spec, found)
        # Packed masks are named even if they aren't needed, or they would count as images.
        annotations = filter(None, [self.own_member, *map(PACKED_AS.get, found.packed)])
        fields = [*spec.stored_fields, *annotations]
        self._members = MemberChoice.parse(
            spec.image_field, in_members, fields, spec.optional_field
        )
        from_members = LabelSource(
            self._label_field, None, ColumnChoice(task=spec.task or self.task)
        )
        are_joined = partial(has_index, source=from_members)
        self._cached, damage = cache_shards(found.shards, self._members, are_joined)
        self.shards: list[Shard] = [cached.shard for cached in self._cached]
        self.index, self.table = self._labelled_index(from_members, table)
        self.rows, summary = self.index.rows, self.index.summary
        files = [cached.file for cached in self._cached]
        self.reader = Reader(files, self.rows, summary.probes, spec.disk_cache)
        others = self._members.others
        self._field_rows = (
            dict(zip(others, self.index.field_rows(len(others)).T, strict=True)) if others else {}
        )
        self._class_lists = found.class_names, spec.read_classes()
        self._table_status = self.table and self.table.status()
        self.table_rows = (str(self.table), self.index.rows_used) if self.table else None
        self.is_remote = self.reader.is_remote

        is_numbered = summary.source not in (TABLE, FOLDER, None)
        self.class_names = found.class_names if is_numbered else summary.columns
        empty = [] if len(self) or damage else [no_images(summary, spec.paths)]
        self.problems = found.problems + damage + _named(summary.problems, self.shards) + empty
        self.problems += contradictions(summary, self.shards, found, spec)
        self.is_test_split = found.is_test_split
        self.notes = found.notes + notes(summary, self.table)

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, sample: int) -> bytes:
        return self.reader.read(sample)

    def request(self, samples: Sequence[int]) -> list[Pending]:
        return self.reader.request(samples)

    def request_field(self, samples: Sequence[int], name: str) -> list[Callable[[], Any]]:
        location = FieldPlace.parse(name)

        def value(read: Callable[[], Any]) -> Any:
            return location.value_in(read())

        rows = self._field_rows[location.suffix]
        present = [sample for sample in samples if rows["size"][sample]]
        pending = dict(zip(present, self.reader.request(present, rows), strict=True))
        return [partial(value, pending.get(sample, bytes)) for sample in samples]

    def cancel_requests(self) -> None:
        self.reader.cancel_requests()

    def key(self, sample: int) -> str:
        """Return the image's path before `vitscale pack`, or else its name in its shard."""
        shard = int(self.rows["shard"][sample])
        names = names_of_samples(self._cached[shard], may_skip=self.index.summary.skipped > 0)
        return names[sample - bisect_left(self.rows["shard"], shard)]

    def file_of(self, sample: int) -> str:
        return str(self.shards[self.rows["shard"][sample]])

    def sizes(self) -> np.ndarray:
        return self.rows["size"]

    def field_sizes(self, name: str) -> np.ndarray:
        return self._field_rows[FieldPlace.parse(name).suffix]["size"]

    @property
    def identity(self) -> str:
        return self.index.path.name

    def files(self) -> list[tuple[str, int, int]]:
        starts = [bisect_left(self.rows["shard"], n) for n in range(len(self.shards) + 1)]
        names = (printable(shard.source.name) for shard in self.shards)
        return list(zip(names, np.diff(starts).tolist(), self.index.summary.probes, strict=True))

    def changes(self) -> list[Problem]:
        paths = (s.source for s in self.shards if isinstance(s.source, StoragePath))
        for folder in {path.parent for path in paths}:
            folder.forget_listings()
        try:
            found = find_shards(self.paths, self.role, self.spec.retry_policy)
            now = {shard.source: shard for shard in found.shards}
            problems = [
                self._change(number, now.pop(shard.source, None))
                for number, shard in enumerate(self.shards)
            ]
            has_other_table = self.table and self.table.status() != self._table_status
            class_lists = found.class_names, self.spec.read_classes()
        except UserError as error:
            return [Problem(f"The data can't be listed again. {error}", stops_training=False)]
        remarks: list[tuple[str, str | None]] = [
            (f"has been added since the run began. {_AS_INDEXED}", str(s)) for s in now
        ]
        if has_other_table:
            remarks.append((f"{self.table} has been written to or touched. {_AS_INDEXED}", None))
        if class_lists != self._class_lists:
            remarks.append(
                (f"The class list of {_listed(self.paths)} has changed. {_AS_INDEXED}", None)
            )
        return [*filter(None, problems), *(Problem(*r, stops_training=False) for r in remarks)]

    def _change(self, number: int, now: Shard | None) -> Problem | None:
        then = self.shards[number]
        if now and now.status == then.status:
            return None
        # A local shard is checked at each read, so no step has used its new bytes.
        path = self.reader.files[number][0]
        is_remote = isinstance(path, RemotePath)
        if now and is_remote and not self.reader.is_same(number, now.status.size, path.read):
            return changed(then)
        what = "has been written to or touched" if now else "is gone"
        message = f"{what} since the run began. {_AS_INDEXED}"
        return Problem(message, str(then), stops_training=False)

    def label_column(self) -> LabelColumn:
        summary = self.index.summary
        codes, are_names = self.rows["label"], summary.source == FOLDER
        return LabelColumn(summary.labels, codes, summary.first_samples, summary.counts, are_names)

    def label_problems(self) -> list[Problem]:
        if self.packed and not self.index.summary.labels:
            kinds = " and ".join(self.packed)
            advice = " ".join(TO_SEGMENT if kind == "masks" else TO_DETECT for kind in self.packed)
            return [Problem(f"The samples at {_listed(self.paths)} have {kinds}. {advice}")]
        return label_problems(self.index.summary, self.shards, self.spec)

    @property
    def has_only_captions(self) -> bool:
        """Whether the samples have no labels, but a .txt as img2dataset writes it."""
        summary, is_told = self.index.summary, self.spec.label_field or self.spec.table
        return Captions.stored_as in summary.fields and not (summary.labels or is_told)

    def shared_with(self, val: "Shards") -> int:
        identities = {shard.status.identity for shard in self.shards}
        pairs = zip(val.shards, val.index.summary.shard_sizes, strict=True)
        return sum(samples for shard, samples in pairs if shard.status.identity in identities)

    def survey(self) -> dict[str, Any]:
        summary = self.index.summary
        return {"shards": len(self.shards), "labels_from": summary.source, "fields": summary.fields}

    def _labelled_index(
        self, from_members: LabelSource, table: StoragePath | None
    ) -> tuple[Index, StoragePath | None]:
        spec = self.spec
        if table is None:
            return build_index(self._cached, from_members), None
        index = build_index(self._cached, LabelSource(None, table, spec.columns))
        if spec.is_table_shared and not index.rows_used.any():
            without = build_index(self._cached, from_members)
            if without.summary.source:
                return without, None
        return index, table


def _own_member(spec: SetSpec, found: Found) -> str | None:
    """Return the suffix of the members that hold the annotations, unless data.labels has them."""
    may_be_for_others = spec.is_table_shared and (spec.role == "val" or spec.data.weights)
    field, is_packed = spec.annotated, spec.store in found.packed
    if not field or field.may_be_missing:
        return None
    if spec.annotations and not (is_packed and may_be_for_others):
        return None
    return field.stored_as if is_packed else (spec.ending or field.stored_as).lower().lstrip(".")


# Turning an index's summary into messages for the user.

_FIELDS_SHOWN = 30


def contradictions(
    summary: Summary, shards: Sequence[Shard], found: Found, spec: SetSpec
) -> list[Problem]:
    """Check the shards against their side files. Only our own manifest can stop training."""
    problems, copies = [], _copies(summary, shards, found)
    has_usual_fields = not (spec.label_field or spec.image_field)
    for number, shard in enumerate(shards):
        listing, samples = shard.listing, summary.shard_sizes[number]
        side_file = listing.side_file if listing else found.strays.get(shard)
        checksums = summary.checksums[number : number + 1] if has_usual_fields else []
        if shard in copies:
            message = f"is a copy of {copies[shard]}, so its samples would count twice."
        elif shard in found.strays:
            message = f"is not listed in {side_file}."
        elif listing and listing.samples not in (None, samples):
            message = f"has {samples:,} samples, but {side_file} says {listing.samples:,}."
        elif listing and listing.checksum is not None and checksums not in ([], [listing.checksum]):
            message = f"is not the one that {side_file} lists: it has other images or labels."
        else:
            continue
        stops = spec.check_manifest and (side_file == MANIFEST or shard in copies)
        fix = "Move it away or restore it. If it is meant, set --data.check_manifest false."
        problems.append(
            Problem(f"{message} {fix if stops else 'It is used.'}", str(shard), None, stops)
        )
    return problems


def _copies(summary: Summary, shards: Sequence[Shard], found: Found) -> dict[Shard, Shard]:
    """Find shards that repeat another, and are unlisted or named as a copy is: "a (1).tar"."""
    alike = defaultdict(list)
    for shard, samples, probe in zip(shards, summary.shard_sizes, summary.probes, strict=True):
        alike[shard.status.size, samples, probe].extend([shard] if samples else [])
    copies: dict[Shard, Shard] = {}
    for group in filter(None, alike.values()):
        first, *others = sorted(group, key=lambda shard: (shard in found.strays, len(shard.stem)))
        named = re.compile(rf"{re.escape(first.stem)}[ ._(-].*")
        copies |= {s: first for s in others if s in found.strays or named.fullmatch(s.stem)}
    return copies


def no_images(summary: Summary, sources: Sequence[str]) -> Problem:
    message = f"The shards at {_listed(sources)} hold no images."
    if summary.skipped:
        message += f" All {summary.skipped:,} are skipped, for a negative {summary.source}."
    elif summary.first_stray:
        message += f" They hold files such as {summary.first_stray!r}; see data.image_field."
    return Problem(message)


def label_problems(summary: Summary, shards: Sequence[Shard], spec: SetSpec) -> list[Problem]:
    """Return what is wrong with the labels. If no sample has one, the likely cause comes first."""
    problems, give_a_table = _named(summary.label_problems, shards), f"--{spec.table_setting}"
    if summary.merged_folders and not spec.label_field:
        first, second = summary.merged_folders
        message = (
            f"The images in {first} and in {second} would be one class, since those folders have "
            f"one name. If so, set --data.label_field folder. If not, give a table as "
            f"{give_a_table}."
        )
        problems.append(Problem(message))
    guesses_folders = summary.source == FOLDER and not spec.label_field
    if guesses_folders and (both := images_and_masks(summary.labels)):
        message = (
            f"The folders {both[0]} and {both[1]} at {_listed(spec.paths)} would be two classes. "
            "If they are images and their masks, unpack them, and give the first as the data and "
            f"the second as --{spec.labels_setting}."
        )
        problems.append(Problem(f"{message} {TO_SEGMENT} {BY_FOLDER}"))
    if guesses_folders and is_metadata(summary.first_stray or ""):
        message = (
            f"If {summary.first_stray} has the labels, unpack it and give it as {give_a_table}."
        )
        problems.append(Problem(f"{message} {BY_FOLDER}"))
    with_unlabelled = problems + _named(summary.unlabelled, shards)
    if summary.labels:
        return with_unlabelled
    where = _listed(spec.paths)
    if summary.source == TABLE:
        example = f"Its rows have keys such as {summary.first_row!r} (data.key_column)."
        return [Problem(f"The table labels no image at {where}. {example} {problems[0]}")]

    wanted = spec.label_field or "cls"
    if wanted.lstrip(".") in summary.fields and with_unlabelled:  # It is there, but is no label.
        return with_unlabelled
    fields = sorted(summary.fields, key=lambda name: (name.count("."), name))[:_FIELDS_SHOWN]
    could_label = [
        name for name in summary.fields if f".{name}" not in (*IMAGE_SUFFIXES, f".{FILEPATH}")
    ]
    hint = did_you_mean(f"json.{wanted}", could_label) if spec.label_field else ""
    message = (
        f"The samples at {where} have no labels in the field {wanted}. The fields found are: "
        f"{', '.join(fields)}.{hint} Give one of them, or {FOLDER}, as data.label_field, or give "
        f"a table as {spec.table_setting}."
    )
    if Captions.stored_as in summary.fields:
        message += f" {TO_CAPTION}"
    return [Problem(message), *problems]


def notes(summary: Summary, table: StoragePath | None) -> list[str]:
    """Return remarks on what is fine if the user intends it."""
    found = []
    if summary.source == FOLDER:
        found.append(f"The labels are the images' folders, such as {summary.labels[0]!r}.")
    if summary.skipped:
        found.append(f"{summary.skipped:,} samples are skipped, for a negative {summary.source}.")
    if summary.strays:
        found.append(
            f"{summary.strays:,} members belong to no image, such as {summary.first_stray!r}."
        )
    if table and summary.labels:
        unused = f" {summary.unused_rows:,} of its rows, such as {summary.first_row!r}, name none."
        found.append(f"The images' labels are from {table}.{unused if summary.unused_rows else ''}")
    return found


def _named(problems: list[ShardProblem], shards: Sequence[Shard]) -> list[Problem]:
    named = [Problem(message, str(shards[shard]), key) for shard, key, message in problems]
    if len(named) >= MAX_PROBLEMS:
        named.append(Problem(f"Only the first {MAX_PROBLEMS:,} such problems are listed."))
    return named


def _listed(sources: Sequence[str]) -> str:
    return ", ".join(map(redact_address, sources[:3])) + (" and more" if sources[3:] else "")
