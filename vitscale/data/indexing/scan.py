"""Gathering one tar's members into samples."""

import json
import posixpath
from collections import Counter, defaultdict
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from vitscale.data.finding.splits import mixed_splits
from vitscale.data.image_files import (
    IMAGE_SUFFIXES,
    MAX_FILE_BYTES,
    SIGNATURE_BYTES,
    has_signature,
    is_litter,
)
from vitscale.data.indexing.contents import NO_LABEL, ROW, Contents, Findings
from vitscale.data.indexing.members import Member, follow, read_members
from vitscale.data.text import is_plain

MAX_LABEL_BYTES = 1024
_MAX_JSON_BYTES = 16 * 2**20
_JSON_EXAMPLES = 8  # in each shard, to list the fields from
_NOTES = ("cls", "json", "txt")


class Fields(NamedTuple):
    """Which members make a sample, by what follows the key's dot, in lower case."""

    image: str | None = None  # None: any image
    label: str = "cls"
    json_path: str | None = None  # within the label member

    @classmethod
    def parse(cls, image: str | None, label: str | None) -> "Fields":
        image, label = image and image.lower().lstrip("."), (label or "cls").lstrip(".")
        if label.lower().startswith("json."):
            return cls(image, "json", label[len("json.") :])
        return cls(image, label.lower())


def scan_shard(file: BinaryIO, size: int, fields: Fields) -> Contents:
    """Raises tarfile.ReadError if the tar is damaged. Other problems are in the findings."""
    scan = _Scan(file, fields)
    for member in read_members(file, size):
        scan.add(member)
    return scan.contents()


class _Scan:
    def __init__(self, file: BinaryIO, fields: Fields) -> None:
        self.file = file
        self.fields = fields
        self.findings = Findings()
        self.members: dict[str, Member] = {}
        self.labels: dict[str, str | None] = {}  # by member
        self.unnamed_images: set[str] = set()  # members known for images only by their bytes
        self.json_fields: Counter[str] = Counter()
        self.json_examples = 0

    def add(self, member: Member) -> None:
        """Contents are read as they pass, since going back costs a remote shard a request."""
        if is_litter(member.name):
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
        place = {name: number for number, name in enumerate(self.members)}
        images.sort(key=lambda image: place[image[0].name])

        numbers: dict[str, int] = {}
        rows = [
            (m.offset, m.size, numbers.setdefault(label, len(numbers)) if label else NO_LABEL, 0)
            for m, label in images
        ]
        names = [member.name for member, _ in images]
        if splits := mixed_splits(names):
            message = f"holds several splits: {splits}. Make a tar of each."
            self.findings.problems.append((None, message))
        self.findings.labels = list(numbers)
        self.findings.fields = dict(counts) | dict.fromkeys(self.json_fields, counts["json"])
        self.findings.folders = list(dict.fromkeys(map(folder_of, names)))[:2]
        return Contents(np.array(rows, dtype=ROW), names, self.findings)

    def _follow_unnamed_links(self) -> None:
        """A file that a named image links to, as in a store of blobs, is no sample of its own."""
        links = [member for member in self.members.values() if member.target]
        for link in links:
            # With no suffix it may stand for a whole folder, so it must lead somewhere.
            is_unnamed = not self._split(link.name)[1]
            if is_unnamed and self._file(link) and link.target in self.unnamed_images:
                self.unnamed_images.add(link.name)
        named = [link for link in links if self._is_image(self._split(link.name)[1])]
        self.unnamed_images -= {link.target for link in named}

    def _set_aside_companions(self, samples: dict[str, list[tuple[str, Member]]]) -> None:
        """One 0.v2.png beside 0.jpg is a sample, but a 0.seg.png beside each is its mask."""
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
        self.findings.strays += len(members)
        self.findings.first_stray = self.findings.first_stray or members[0].name

    def _labelled_images(
        self, members: list[tuple[str, Member]], counts: Counter[str]
    ) -> list[tuple[Member, str | None]]:
        """Of the members that share a key."""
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
        _, suffix = self._split(member.name)
        if suffix == self.fields.label:
            self.labels[member.name] = self._read_label(member)
        if suffix == "json" and self.json_examples < _JSON_EXAMPLES:
            self.json_examples += 1
            self.json_fields.update(_paths(self._read_json(member), "json"))
        is_known = suffix in (*_NOTES, self.fields.label) or self._is_image(suffix)
        if not (is_known or self.fields.image) and has_signature(
            self._read(member, SIGNATURE_BYTES)
        ):
            self.unnamed_images.add(member.name)

    def _read_label(self, member: Member) -> str | None:
        if (path := self.fields.json_path) is None:
            value = self._read(member, MAX_LABEL_BYTES + 1).decode("utf-8-sig", "surrogateescape")
        elif (content := self._read_json(member)) is None:
            self._label_problem(member, f"is not JSON, or is over {_MAX_JSON_BYTES >> 20} MiB.")
            return None
        elif (value := _at_path(content, path)) is None:
            return None
        text = value if isinstance(value, str) else json.dumps(value)
        is_short = len(text.encode(errors="replace")) <= MAX_LABEL_BYTES
        if is_short and is_plain(text.strip()) and not isinstance(value, list | dict):
            return text.strip()
        self._label_problem(member, f"holds {text[:40]!r}. A label is one number or one name.")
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
        """Key and field. A key may hold dots, so only a chosen field can span several."""
        for field in self.fields.image, self.fields.label:
            if field and name[-len(field) - 1 :].lower() == f".{field}":
                return name[: -len(field) - 1], field
        key, dot, suffix = name.rpartition(".")
        return (key, suffix.lower()) if dot and "/" not in suffix else (name, "")

    def _is_image(self, suffix: str) -> bool:
        return suffix == self.fields.image if self.fields.image else f".{suffix}" in IMAGE_SUFFIXES

    def _problem(self, member: Member, message: str) -> None:
        self.findings.problems.append((member.name, message))

    def _label_problem(self, member: Member, message: str) -> None:
        self.findings.label_problems.append((member.name, message))


def folder_of(name: str) -> str:
    return posixpath.basename(posixpath.dirname(name))


def _at_path(content: Any, path: str) -> Any:
    """`a.b` is the key "a.b", or else b within a."""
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
