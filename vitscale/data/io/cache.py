"""Checksums for cached files, and uncompressed copies of the shards that can't seek."""

import hashlib
import logging
import lzma
import os
import shutil
import tarfile
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self, cast

from filelock import FileLock

from vitscale.data.io.paths import ByteSource, LocalPath, Status, StoragePath
from vitscale.errors import Unreachable, UserError
from vitscale.runtime.processes import command_began
from vitscale.store.access import PRIVATE_FILE
from vitscale.store.atomic import cache_root, make_durable, staged
from vitscale.store.json_files import StoredFile

log = logging.getLogger(__name__)

_ALWAYS_VERIFIED_BYTES = 2**26


def digest(*parts: object) -> str:
    return hashlib.sha256(os.fsencode("\0".join(map(str, parts)))).hexdigest()[:32]


@contextmanager
def writing_the_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unreachable(
            f"Can't write the index or a copy in {cache_root()}: {error.strerror}. "
            "Set VITSCALE_CACHE to a folder that you can write, and that has room."
        ) from error


def report_damage(path: Path) -> None:
    log.warning("%s in the cache is damaged or incomplete, and is made again.", path)


class FileSum(NamedTuple):
    """A file's size, checksum and ctime."""

    size: int
    crc32: int
    changed_ns: int

    @classmethod
    def of(cls, path: Path) -> Self:
        crc32 = 0
        with path.open("rb") as file:
            found = os.fstat(file.fileno())
            for block in iter(partial(file.read, 2**22), b""):
                crc32 = zlib.crc32(block, crc32)
        return cls(found.st_size, crc32, found.st_ctime_ns)


class Checksums(StoredFile):
    """A record of some files beside it. It is written last, so it shows that they are whole."""

    source: str = ""  # what they were made from
    began_ns: int = 0  # when that began to be read
    files: dict[str, FileSum]

    @classmethod
    def record(cls, path: Path, files: Sequence[Path], source: str = "", began: int = 0) -> None:
        sums = {str(file.relative_to(path.parent)): FileSum.of(file) for file in files}
        cls(source=source, began_ns=began, files=sums).write(path)

    @classmethod
    def at(cls, path: Path) -> Self | None:
        """Read the record, or return None if it is missing or damaged."""
        try:
            return cls.read(path)
        except UserError:
            return None

    @classmethod
    def needs_checksum(cls, version: int) -> bool:
        return True


def is_untouched(record: Path) -> bool:
    """Return whether the recorded files still have their sizes and ctimes, without reading them."""
    with suppress(FileNotFoundError):
        if sums := Checksums.at(record):
            found = (((record.parent / name).stat(), saved) for name, saved in sums.files.items())
            return all((f.st_size, f.st_ctime_ns) == (s.size, s.changed_ns) for f, s in found)
    return False


def is_intact(record: Path, read_up_to: int = 0) -> bool:
    """Return whether the recorded files match their checksums.

    Files of over `read_up_to` bytes in all are read only if something has touched them.
    """
    if not (sums := Checksums.at(record)):
        return False
    if sum(saved.size for saved in sums.files.values()) > read_up_to and is_untouched(record):
        return True
    try:
        found = {name: FileSum.of(record.parent / name) for name in sums.files}
    except FileNotFoundError:
        return False
    if any(found[name][:2] != saved[:2] for name, saved in sums.files.items()):
        return False
    if found != sums.files:
        with suppress(OSError):  # The cache may be someone else's.
            sums.model_copy(update={"files": found}).write(record)
    return True


def make_once(files: Sequence[Path], write: Callable[[], None]) -> None:
    """Call `write`, unless the cache has these files intact. Other ranks wait for the first."""
    record = files[0].with_suffix(".checksums")
    if is_intact(record, _ALWAYS_VERIFIED_BYTES):
        return
    with writing_the_cache(), FileLock(files[0].with_suffix(".lock")):
        if not is_intact(record, _ALWAYS_VERIFIED_BYTES):
            if record.exists():
                report_damage(files[0])
            write()
            Checksums.record(record, files)


def version_of(file: StoragePath) -> object:
    """Return a value that changes whenever the file does."""
    status = file.status()
    return status.version if status.is_versioned else zlib.crc32(file.content())


@dataclass(frozen=True)
class Copy:
    """A shard's uncompressed copy. Each location has one, so a new version replaces the old."""

    source: ByteSource
    status: Status
    folder: Path

    @property
    def record(self) -> Path:
        return self.folder / f"{digest(self.status.location)}.json"

    @property
    def stored(self) -> tuple[Path, FileSum] | None:
        """The copy's path and checksum, whichever version of the shard it holds."""
        sums = Checksums.at(self.record)
        files = sums.files if sums else {}
        return next(((self.folder / name, saved) for name, saved in files.items()), None)

    @property
    def is_ready(self) -> bool:
        return self._is_current and is_untouched(self.record)

    def make(self, adopts: Callable[[Path], bool]) -> None:
        """Make the copy unless it is current. Raise tarfile.ReadError if the stream is damaged.

        `adopts` says whether a copy that has no record may be used.
        """
        old, is_whole = self.stored, is_intact(self.record)
        if is_whole and self._is_current:
            return
        if self.record.exists() and not is_whole:
            report_damage(old[0] if old else self.record)
        path = old[0] if old else self.folder / f"{digest(self.status.identity)}.tar"
        began = max(time.time_ns(), command_began())  # Another node's clock may be ahead.
        if old or not (path.exists() and self._is_fresh(0) and adopts(path)):
            with staged(new := path.with_suffix(".new")) as draft:
                draft.touch(PRIVATE_FILE)
                self._uncompressed(draft)
                make_durable(draft)
            # If the shard was only touched, the runs that read the old copy can go on doing so.
            if old and is_whole and FileSum.of(new)[:2] == old[1][:2]:
                new.unlink()
            else:
                new.replace(path)
        Checksums.record(self.record, [path], digest(self.status.version), began)

    def discard(self) -> None:
        if stored := self.stored:
            stored[0].unlink(missing_ok=True)
        self.record.unlink(missing_ok=True)

    @property
    def _is_current(self) -> bool:
        sums = Checksums.at(self.record)
        version = digest(self.status.version)
        return sums is not None and sums.source == version and self._is_fresh(sums.began_ns)

    def _is_fresh(self, began: int) -> bool:
        """Return whether a copy is recent enough. Each command reads an unversioned source anew."""
        return self.status.is_versioned or began >= command_began()

    def _uncompressed(self, target: Path) -> None:
        if isinstance(self.source, LocalPath):
            return _uncompress(self.source.path, target)
        download = target.with_suffix(".partial-download")
        try:
            self.source.download(download, self.status)
            return _uncompress(download, target)
        finally:
            download.unlink(missing_ok=True)


def _uncompress(archive: Path, target: Path) -> None:
    try:
        with tarfile.open(archive) as tar, target.open("wb") as file:
            plain = cast(BinaryIO, tar.fileobj)  # tarfile has chosen the decompressor.
            plain.seek(0)
            shutil.copyfileobj(plain, file)
    except tarfile.ReadError as error:
        raise tarfile.ReadError("it is no tar, plain or in gzip, bzip2 or xz") from error
    except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise tarfile.ReadError(f"its compression is cut short or damaged ({error})") from error
