"""Reading a tar's members, with the checks that tarfile leaves out, and writing a shard."""

import io
import posixpath
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

from vitscale.data.io.images import is_system_file
from vitscale.data.labels.boxes import Boxes
from vitscale.data.labels.captions import Captions
from vitscale.data.labels.masks import Mask
from vitscale.store.atomic import make_durable

NO_LABEL = -1
LABELS, FILEPATH = "labels", "filepath"  # `pack` writes these members beside an image.
PACKED_AS = {kind.store: kind.stored_as for kind in (Mask, Boxes, Captions)}  # And one a store.

_MAX_HEADER_BYTES = 2**20  # This allows for a long name, or extended attributes.
_MAX_PADDING_BYTES = 4 * 2**20
_MAX_LINKS_IN_A_ROW = 40


class Member(NamedTuple):
    name: str  # It has no leading ./ or /.
    offset: int  # Its bytes start here, in the outermost tar.
    size: int
    target: str | None = None  # A link points to this name.
    is_regular: bool = True  # This is false for a sparse file or a device.


def read_members(file: BinaryIO, size: int) -> Iterator[Member]:
    """Yield every member except folders. An inner tar is read as a folder of its name.

    Raises tarfile.ReadError if the tar is damaged or cut short.
    """
    for member in _members(file, 0, size, folder=""):
        if member.name.lower().endswith(".tar") and member.size and not is_system_file(member.name):
            try:
                yield from _members(file, member.offset, member.size, folder=member.name[:-4])
            except tarfile.ReadError as error:
                raise tarfile.ReadError(f"in its member {member.name!r}, {error}") from error
        else:
            yield member


def follow(link: Member, by_name: dict[str, Member]) -> Member | None:
    """Return the link with its target's bytes, or None if the target isn't in the tar."""
    member: Member | None = link
    for _ in range(_MAX_LINKS_IN_A_ROW):
        if member is None or member.target is None:
            return member and member._replace(name=link.name)
        member = by_name.get(member.target)
    return None


def _members(file: BinaryIO, start: int, size: int, folder: str) -> Iterator[Member]:
    window = _Window(file, start, size)
    try:
        with tarfile.TarFile(fileobj=cast(BinaryIO, window), encoding="utf-8") as tar:
            while info := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                # A negative size would send tarfile round for ever.
                if info.size < 0 or tar.offset <= info.offset:
                    raise tarfile.ReadError(f"the header at byte {info.offset:,} is damaged")
                if tar.offset > size:
                    raise tarfile.ReadError(f"it ends inside {info.name!r}")
                if not info.isdir():
                    yield _member(info, start, folder)
            _check_ending(window, tar.offset, size)
    except tarfile.ReadError:
        raise
    except (tarfile.TarError, ValueError, OverflowError, IndexError, RecursionError) as error:
        if window.is_reading:  # The storage has failed, not the tar.
            raise
        raise tarfile.ReadError(f"a header is damaged ({error})") from error


def _member(info: tarfile.TarInfo, start: int, folder: str) -> Member:
    name = _clean(f"{folder}/{info.name}")
    if info.islnk():
        return Member(name, 0, 0, _clean(f"{folder}/{info.linkname}"))
    if info.issym():
        return Member(name, 0, 0, _clean(posixpath.join(posixpath.dirname(name), info.linkname)))
    return Member(
        name, start + info.offset_data, info.size, None, info.isfile() and not info.sparse
    )


def _clean(name: str) -> str:
    return posixpath.normpath(name.lstrip("/"))


def _check_ending(window: "_Window", offset: int, size: int) -> None:
    """Raise unless the tar really ends here. tarfile takes a cut, damage or a hole for the end."""
    window.seek(offset)
    padding = size - offset
    if padding < 2 * tarfile.BLOCKSIZE or padding % tarfile.BLOCKSIZE:
        raise tarfile.ReadError(f"it is cut short after byte {offset:,}")
    blocks = iter(lambda: window.read(_MAX_HEADER_BYTES), b"")
    if padding > _MAX_PADDING_BYTES or any(block.strip(b"\0") for block in blocks):
        raise tarfile.ReadError(f"it is damaged at byte {offset:,}, or another tar is joined there")


class _Window(io.RawIOBase):
    """Part of a file, with a position of its own."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._position = 0
        self.is_reading = False

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES or self._position < 0:
            raise tarfile.ReadError(f"the header before byte {self._position:,} is damaged")
        if self._position >= self._size:
            return b""
        self.is_reading = True
        self._file.seek(self._start + self._position)
        content = self._file.read(min(size, self._size - self._position))
        self.is_reading = False
        self._position += len(content)
        return content


class Sample(NamedTuple):
    key: str
    suffix: str
    encoded: bytes
    label: int | list[Any]
    path: str | None = None
    annotations: Mapping[str, bytes] = {}  # The keys are the names of stores.


def write_shard(path: Path, samples: Iterable[Sample]) -> int:
    """Write the samples as a tar, and return how many there were."""
    from webdataset import TarWriter  # It imports torch, which is slow.

    count = 0
    # Pass an open file, because webdataset would run a name that starts with `pipe:`.
    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        for key, suffix, encoded, label, original, annotations in samples:
            field = LABELS if isinstance(label, list) else "cls"  # webdataset reads cls as an int.
            notes = {field: None if label == NO_LABEL else str(label), FILEPATH: original}
            written = {
                k: text.encode(errors="surrogateescape") for k, text in notes.items() if text
            }
            written |= {PACKED_AS[store]: content for store, content in annotations.items()}
            writer.write({"__key__": key, suffix: encoded, **written})
            count += 1
    make_durable(path)
    return count
