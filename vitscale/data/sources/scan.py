"""Gathering one tar's members into samples."""

import io
import json
import posixpath
import zipfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from vitscale.data.io.images import (
    IMAGE_SUFFIXES,
    MAX_FILE_BYTES,
    SIGNATURE_BYTES,
    has_signature,
    is_system_file,
)
from vitscale.data.io.text import is_plain_text
from vitscale.data.sources.split_names import mixed_splits
from vitscale.data.sources.tar import FILEPATH, NO_LABEL, Member, follow, read_members
from vitscale.store.atomic import staged

ROW = np.dtype([("offset", "<i8"), ("size", "<u4"), ("label", "<i4"), ("shard", "<u4")])


@dataclass
class ScanResult:
    """What a scan found. A problem is a member's name (None for the shard) and a message."""

    labels: list[str] = field(default_factory=list)  # These are the distinct labels, as written.
    fields: dict[str, int] = field(default_factory=dict)  # This counts the samples with each field.
    problems: list[tuple[str | None, str]] = field(default_factory=list)
    label_problems: list[tuple[str, str]] = field(default_factory=list)
    strays: int = 0  # These members belong to no image.
    first_stray: str | None = None
    folders: list[str] = field(default_factory=list)  # These are up to two of the images' folders.
    probe: int = 0  # This checksum of a few images tells a replaced shard from a touched one.


@dataclass(frozen=True)
class Contents:
    rows: np.ndarray  # Each image has a ROW, in tar order, whose label indexes scanned.labels.
    names: list[str]
    scanned: ScanResult
    paths: list[str] = field(default_factory=list)  # These are the paths before packing, if known.
    field_rows: np.ndarray | None = None  # They are ROW (images, members that hold fields).

    def save(self, path: Path) -> None:
        # JSON can keep a name that is not UTF-8.
        parts = {"names": self.names, "paths": self.paths, "findings": asdict(self.scanned)}
        arrays = {
            name: np.frombuffer(json.dumps(part).encode(), "u1") for name, part in parts.items()
        }
        if self.field_rows is not None:
            arrays["field_rows"] = self.field_rows
        with staged(path, replace=False) as draft, draft.open("wb") as file:
            np.savez_compressed(file, rows=self.rows, **arrays)  # type: ignore[arg-type]


class DamagedScan(Exception):
    """A cached scan can't be read."""


def load_rows(path: Path) -> np.ndarray:
    return _load(path, "rows")


def load_field_rows(path: Path) -> np.ndarray:
    return _load(path, "field_rows")


def load_names(path: Path) -> list[str]:
    return json.loads(_load(path, "names").tobytes())


def load_paths(path: Path) -> list[str]:
    """Return each image's path before it was packed, or else its name."""
    return json.loads(_load(path, "paths").tobytes()) or load_names(path)


def load_scan(path: Path) -> ScanResult:
    return ScanResult(**json.loads(_load(path, "findings").tobytes()))


def _load(path: Path, part: str) -> np.ndarray:
    """Load one array through zipfile, which verifies its checksum before numpy reads it."""
    try:
        with zipfile.ZipFile(path) as parts:
            return np.load(io.BytesIO(parts.read(f"{part}.npy")))
    except Exception as error:  # Each kind of damage raises a different error.
        raise DamagedScan from error


_IMAGES_PROBED, _BYTES_PROBED = 4, 2**15


def probe(rows: np.ndarray, read: Callable[[int, int], bytes]) -> int:
    """Return a checksum of the middles of a few images. `read` takes an offset and a size."""
    checksum, count = 0, min(len(rows), _IMAGES_PROBED)
    for offset, size, *_ in rows[np.linspace(0, len(rows) - 1, count, dtype=int)].tolist():
        length = min(size, _BYTES_PROBED)
        checksum = zlib.crc32(read(offset + (size - length) // 2, length), checksum)
    return checksum


MAX_LABEL_BYTES, MAX_LIST_BYTES = 1024, 2**16
_MAX_JSON_BYTES = 16 * 2**20
_JSON_EXAMPLES = 8  # in each shard, to list the fields from
_NOTES = ("cls", "json", "txt")


class FieldPlace(NamedTuple):
    """Where a sample holds a value: in the member with this suffix, or at a path in its JSON."""

    suffix: str
    json_path: str | None = None

    @classmethod
    def parse(cls, name: str) -> "FieldPlace":
        name = name.lstrip(".")
        if name.lower().startswith("json."):
            return cls("json", name[len("json.") :])
        return cls(name.lower())

    def value_in(self, content: bytes) -> Any:
        """Return the member's bytes, or the value at the path, which must be there."""
        if self.json_path is None:
            return content
        if (value := _at_path(json.loads(content), self.json_path)) is None:
            raise ValueError(f"its JSON has no {self.json_path}")
        return value


class MemberChoice(NamedTuple):
    """Which members make a sample, by what follows the key's dot, in lower case."""

    image: str | None = None  # None takes any image.
    label: str = "cls"
    json_path: str | None = None  # The label is at this path within its member.
    others: tuple[str, ...] = ()  # These hold the fields.
    optional: str | None = None  # A sample may lack this one of them.

    @classmethod
    def parse(
        cls,
        image: str | None,
        label: str | None,
        fields: Iterable[str] = (),
        optional: str | None = None,
    ) -> "MemberChoice":
        needed = {FieldPlace.parse(name).suffix for name in fields}
        spare = {FieldPlace.parse(optional).suffix} - needed if optional else set()
        image = image and image.lower().lstrip(".")
        return cls(image, *FieldPlace.parse(label or "cls"), tuple(sorted(needed | spare)), *spare)

    @property
    def cache_key(self) -> tuple[str | None, ...]:
        may_lack = [f"{self.optional}?"] if self.optional else []
        return self.image, self.label, self.json_path, *self.others, *may_lack


def scan_shard(file: BinaryIO, size: int, fields: MemberChoice) -> Contents:
    """List a tar's samples and their problems. Raise tarfile.ReadError if the tar is damaged."""
    scan = _Scan(file, fields)
    for member in read_members(file, size):
        scan.add(member)
    return scan.contents()


class _Scan:
    def __init__(self, file: BinaryIO, fields: MemberChoice) -> None:
        self.file = file
        self.fields = fields
        # The longest suffix comes first, so that seg.png is not taken for png.
        others = sorted(fields.others, key=len, reverse=True)
        self._chosen = [*(s for s in others if "." in s), fields.image, fields.label]
        self.scanned = ScanResult()
        self.members: dict[str, Member] = {}
        self.labels: dict[str, str | None] = {}  # The keys are member names.
        self.paths: dict[str, str] = {}  # The keys are sample keys.
        self.unnamed_images: set[str] = set()  # Only their bytes show that these are images.
        self.json_fields: Counter[str] = Counter()
        self.json_examples = 0

    def add(self, member: Member) -> None:
        """Add a member and read it now, since going back would cost a remote shard a request."""
        if is_system_file(member.name):
            return
        if member.name in self.members:
            self._problem(member, "is in the tar twice. Keys must differ within a shard.")
        self.members[member.name] = member
        if member.target is None and member.is_regular:
            self._look_into(member)

    def contents(self) -> Contents:
        samples: defaultdict[str, list[tuple[str, Member]]] = defaultdict(list)
        self._follow_unnamed_links()
        for name, member in self.members.items():
            key, suffix = self._split(name)
            samples[key].append((suffix, member))

        self._set_aside_companions(samples)

        images, counts = [], Counter[str]()
        for members in samples.values():
            images += self._labelled_images(members, counts)
        position = {name: number for number, name in enumerate(self.members)}
        images.sort(key=lambda image: position[image[0].name])

        numbers: dict[str, int] = {}
        rows = [
            (m.offset, m.size, numbers.setdefault(label, len(numbers)) if label else NO_LABEL, 0)
            for m, label in images
        ]
        names = [member.name for member, _ in images]
        if splits := mixed_splits(names):
            message = f"holds several splits: {splits}. Make a tar of each."
            self.scanned.problems.append((None, message))
        self.scanned.labels = list(numbers)
        self.scanned.fields = dict(counts) | dict.fromkeys(self.json_fields, counts["json"])
        self.scanned.folders = list(dict.fromkeys(map(folder_of, names)))[:2]
        paths = [self.paths.get(self._split(name)[0], name) for name in names if self.paths]
        field_rows = None
        if others := self.fields.others:
            found = [self._field_row(m, suffix, samples) for m, _ in images for suffix in others]
            field_rows = np.array(found, dtype=ROW).reshape(-1, len(others))
        return Contents(np.array(rows, dtype=ROW), names, self.scanned, paths, field_rows)

    def _field_row(
        self, image: Member, suffix: str, samples: dict[str, list[tuple[str, Member]]]
    ) -> tuple[int, int, int, int]:
        """Return the ROW of the image's member with this suffix."""
        member = dict(samples[self._split(image.name)[0]]).get(suffix)
        if member is None and suffix != self.fields.optional:
            self._problem(image, f"has no .{suffix} beside it, which the objective needs.")
        file = member and self._file(member)
        return (file.offset, file.size, NO_LABEL, 0) if file else (0, 0, NO_LABEL, 0)

    def _follow_unnamed_links(self) -> None:
        """Count links to suffixless images as images, and not their targets, as in a blob store."""
        links = [member for member in self.members.values() if member.target]
        for link in links:
            # With no suffix it may stand for a whole folder, so it must lead somewhere.
            is_unnamed = not self._split(link.name)[1]
            if is_unnamed and self._file(link) and link.target in self.unnamed_images:
                self.unnamed_images.add(link.name)
        named = [link for link in links if self._is_image(self._split(link.name)[1])]
        self.unnamed_images -= {link.target for link in named}

    def _set_aside_companions(self, samples: dict[str, list[tuple[str, Member]]]) -> None:
        """Drop second images that most samples have, such as masks. A lone 0.v2.png is a sample."""
        images = {key for key, members in samples.items() if self._is_any_image(members)}
        companions = sorted(
            key for key in images if len(samples[key]) == 1 and key.rpartition(".")[0] in images
        )
        if len(companions) < 2 or 3 * len(companions) < len(images):
            return
        members = [samples.pop(key)[0][1] for key in companions]
        self._count_strays(members)
        if not self.fields.image:
            message = "is a second image of a sample. Choose one with data.image_field."
            self._problem(members[0], message)

    def _is_any_image(self, members: list[tuple[str, Member]]) -> bool:
        return any(self._is_image(suffix) for suffix, _ in members)

    def _count_strays(self, members: list[Member]) -> None:
        self.scanned.strays += len(members)
        self.scanned.first_stray = self.scanned.first_stray or members[0].name

    def _labelled_images(
        self, members: list[tuple[str, Member]], counts: Counter[str]
    ) -> list[tuple[Member, str | None]]:
        """Return the images, each with its label, among the members that share a key."""
        images = [member for suffix, member in members if self._is_image(suffix)]
        images = images or [member for _, member in members if member.name in self.unnamed_images]
        label = self._label([member for suffix, member in members if suffix == self.fields.label])
        if not images:
            if label:
                message = "is a label but no image has its key. Is data.image_field needed?"
                self._label_problem(members[0][1], message)
            self._count_strays([member for _, member in members])
            return []
        if len(images) > 1 and (label or any(suffix in _NOTES for suffix, _ in members)):
            message = f"and {images[1].name!r} are two images of one sample."
            self._problem(images[0], f"{message} Choose one with data.image_field.")
            return []
        counts.update(suffix for suffix, _ in members if suffix)
        return [(file, label) for image in images if (file := self._file(image))]

    def _label(self, members: list[Member]) -> str | None:
        if len(members) > 1:
            self._label_problem(members[0], f"and {members[1].name!r} are two labels of one key.")
        if not members or not (file := self._file(members[0])):
            return None
        return self.labels[file.name] if file.name in self.labels else self._read_label(file)

    def _file(self, member: Member) -> Member | None:
        if not (file := follow(member, self.members)):
            self._problem(
                member,
                f"is a link to {member.target!r}, which is no file in the tar. "
                "Make the tar with --dereference.",
            )
        elif not file.is_regular:
            self._problem(member, "is a sparse file or a device. Make the tar without --sparse.")
        elif file.size > MAX_FILE_BYTES:
            self._problem(member, f"is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
        else:
            return file
        return None

    def _look_into(self, member: Member) -> None:
        key, suffix = self._split(member.name)
        if suffix == FILEPATH:
            self.paths[key] = self._read(member, MAX_LIST_BYTES).decode(errors="surrogateescape")
        if suffix == self.fields.label:
            self.labels[member.name] = self._read_label(member)
        if suffix == "json" and self.json_examples < _JSON_EXAMPLES:
            self.json_examples += 1
            self.json_fields.update(_paths(self._read_json(member), "json"))
        known = *_NOTES, FILEPATH, self.fields.label, *self.fields.others
        is_known = suffix in known or self._is_image(suffix)
        may_be_image = not (is_known or self.fields.image)
        if may_be_image and has_signature(self._read(member, SIGNATURE_BYTES)):
            self.unnamed_images.add(member.name)

    def _read_label(self, member: Member) -> str | None:
        if (path := self.fields.json_path) is None:
            value = self._read(member, MAX_LIST_BYTES + 1).decode("utf-8-sig", "surrogateescape")
        elif (content := self._read_json(member)) is None:
            self._label_problem(member, f"is not JSON, or is over {_MAX_JSON_BYTES >> 20} MiB.")
            return None
        elif (value := _at_path(content, path)) is None:
            return None
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        most = MAX_LIST_BYTES if text.startswith("[") else MAX_LABEL_BYTES
        parts = value if isinstance(value, list) else [value]
        is_flat = not any(isinstance(part, list | dict) for part in parts)
        if len(text.encode(errors="replace")) <= most and is_plain_text(text.strip()) and is_flat:
            return text.strip()
        message = f"holds {text[:40]!r}. A label is one number or one name, or a list of them."
        self._label_problem(member, message)
        return None

    def _read_json(self, member: Member) -> Any:
        text = self._read(member, _MAX_JSON_BYTES)
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return None

    def _read(self, member: Member, limit: int) -> bytes:
        self.file.seek(member.offset)
        return self.file.read(min(member.size, limit))

    def _split(self, name: str) -> tuple[str, str]:
        """Split a name into key and field. Only a chosen field, such as seg.png, may hold dots."""
        for chosen in self._chosen:
            if chosen and name[-len(chosen) - 1 :].lower() == f".{chosen}":
                return name[: -len(chosen) - 1], chosen
        key, dot, suffix = name.rpartition(".")
        return (key, suffix.lower()) if dot and "/" not in suffix else (name, "")

    def _is_image(self, suffix: str) -> bool:
        if suffix in self.fields.others:
            return False
        return suffix == self.fields.image if self.fields.image else f".{suffix}" in IMAGE_SUFFIXES

    def _problem(self, member: Member, message: str) -> None:
        self.scanned.problems.append((member.name, message))

    def _label_problem(self, member: Member, message: str) -> None:
        self.scanned.label_problems.append((member.name, message))


def folder_of(name: str) -> str:
    return posixpath.basename(posixpath.dirname(name))


def _at_path(content: Any, path: str) -> Any:
    """Return the value at a path, where `a.b` is the key "a.b", or else b within a."""
    if not isinstance(content, dict):
        return None
    outer, _, inner = path.partition(".")
    return content[path] if path in content else _at_path(content.get(outer), inner)


def _paths(content: Any, path: str) -> list[str]:
    if not isinstance(content, dict):
        return [] if path == "json" else [path]
    if path.count(".") > 2:
        return []
    return [inner for key, value in content.items() for inner in _paths(value, f"{path}.{key}")]
