"""The interface to storage, with its implementations for local files and `pipe:` commands."""

import os
import re
import select
import shutil
import signal
import stat
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, BinaryIO, NamedTuple, Self

from vitscale.credentials import SHARD_WORD, redact_address
from vitscale.errors import Unreachable, UserError

MAX_TEXT_BYTES = 2 * 2**30  # of a label table or a class list


class Missing(Unreachable):
    """Nothing is there, or nothing that the user may read."""


class Replaced(Unreachable):
    """A remote file is no longer the version that was asked for."""


class Status(NamedTuple):
    """A file's size and version. Identity and location may hold credentials: store only hashes."""

    size: int | None  # None if only reading it through would tell
    identity: str  # It changes with the content.
    location: str  # It stays the same when the content changes.
    changed_ns: int = 0  # a local file's ctime, which no tool can set back as it can the mtime
    is_versioned: bool = True  # If not, the content can change while the identity stays.
    tag: tuple[str, str] | None = None  # A remote file's version, such as ("ETag", "1f2e").

    @property
    def version(self) -> str:
        return f"{self.identity} {self.changed_ns}"


class ByteSource(ABC):
    """A source of bytes, such as a file or a command. Its str() holds no credentials."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def download(self, target: Path, status: Status) -> None: ...


class StoragePath(ByteSource):
    """A file or a folder."""

    @property
    @abstractmethod
    def parent(self) -> Self: ...

    @abstractmethod
    def child(self, relative_path: str) -> Self: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def entries(self) -> list[str]:
        """Return the names in a folder, if it can be listed. A subfolder's ends in a slash."""

    @abstractmethod
    def content(self) -> bytes: ...

    @abstractmethod
    def read(self, start: int, size: int) -> bytes: ...

    @abstractmethod
    def open(self, status: Status) -> BinaryIO:
        """Open the file for reading forwards, with skips."""

    def forget_listings(self) -> None:
        """Drop any cached listings, so that the next status is current."""

    def can_seek(self, status: Status) -> bool:
        return status.size is not None and status.is_versioned


@dataclass(frozen=True)
class LocalPath(StoragePath):
    """A file or a folder on a local or mounted file system."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> Self:
        return type(self)(self.path.parent)

    def child(self, relative_path: str) -> Self:
        return type(self)(self.path / relative_path)

    def is_folder(self) -> bool:
        with self._reaching():
            return self.path.is_dir()

    def entries(self) -> list[str]:
        if not self.is_folder():
            return []
        with self._reaching(), os.scandir(self.path) as entries:
            return [f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries]

    def status(self) -> Status:
        with self._reaching():
            found = self.path.stat()
        if not stat.S_ISREG(found.st_mode):  # Opening a FIFO would wait for ever.
            raise UserError(f"{self} is not a file. For a stream, give 'pipe:COMMAND'.")
        location, size = str(self.path.resolve()), found.st_size
        return Status(size, f"{location} {size} {found.st_mtime_ns}", location, found.st_ctime_ns)

    def content(self) -> bytes:
        with self._reaching():
            if self.path.stat().st_size > MAX_TEXT_BYTES:
                raise UserError(f"{self} is over the limit of {MAX_TEXT_BYTES >> 30} GiB.")
            return self.path.read_bytes()

    def read(self, start: int, size: int) -> bytes:
        with self._reaching(), self.path.open("rb", buffering=0) as file:
            return os.pread(file.fileno(), size, start)

    def open(self, status: Status) -> BinaryIO:
        with self._reaching():
            # It is unbuffered, or each header would pull in the start of its image as well.
            return self.path.open("rb", buffering=0)

    def download(self, target: Path, status: Status) -> None:
        shutil.copyfile(self.path, target)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
            raise Missing(f"Can't read {self}: {error.strerror}. Check the path.") from error
        except OSError as error:
            raise Unreachable(f"Can't read {self}: {error.strerror}.") from error


_VARIABLE = re.compile(r"\$\{?(\w+)")


@dataclass(frozen=True)
class Pipe(ByteSource):
    """A shard that a user's shell command writes to its standard output."""

    command: str = field(repr=False)
    seconds: float  # for which it may stay silent

    def __str__(self) -> str:
        return redact_address(f"pipe:{self.command}")

    @property
    def name(self) -> str:
        named = SHARD_WORD.search(str(self))
        return Path(named[0]).name if named else "pipe"

    def status(self) -> Status:
        """Return a status that follows the command's variables and the local shards it names."""
        files = map(Path, filter(os.path.isfile, SHARD_WORD.findall(self.command)))
        named = [LocalPath(file).status() for file in files]
        values = (os.environ.get(name, "") for name in _VARIABLE.findall(self.command))
        location = " ".join([self.command, *values])
        identity = " ".join([location, *(shard.identity for shard in named)])
        changed = max((shard.changed_ns for shard in named), default=0)
        return Status(None, identity, location, changed, is_versioned=False)

    def download(self, target: Path, status: Status) -> None:
        with target.open("wb") as file, tempfile.TemporaryFile() as stderr:
            failure = self._run(file, stderr)
            stderr.seek(0)
            last_words = stderr.read().decode(errors="replace").strip().splitlines()[-1:]
        if failure:
            raise Unreachable(" ".join([f"The command {self} {failure}.", *last_words]))

    def _run(self, file: BinaryIO, stderr: IO[bytes]) -> str | None:
        """Run the command into `file`, and return how it failed, if it did."""
        with subprocess.Popen(
            self.command,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            process_group=0,
        ) as process:
            assert process.stdout
            output = select.poll()  # select() fails in a process with over 1,024 open files.
            output.register(process.stdout, select.POLLIN)
            try:
                while output.poll(min(1e3 * self.seconds, 2**31 - 1)):
                    if not file.write(os.read(process.stdout.fileno(), 2**20)):
                        status = process.wait(self.seconds)
                        return f"ended with status {status}" if status else None
            except subprocess.TimeoutExpired:
                pass
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return f"gave nothing for {self.seconds:g} s (data.timeout)"
