"""Files on a local or mounted file system."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self

from vitscale.data.storage.place import Missing, Place, Status
from vitscale.errors import Unreachable, UserError


@dataclass(frozen=True)
class LocalPlace(Place):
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
            return [entry.name + "/" * entry.is_dir() for entry in entries]

    def status(self) -> Status:
        with self._reaching():
            found = self.path.stat()
        if not stat.S_ISREG(found.st_mode):  # opening a FIFO would wait for ever
            raise UserError(f"{self} is not a file. For a stream, give 'pipe:COMMAND'.")
        return Status(found.st_size, f"{self.path.resolve()} {found.st_size} {found.st_mtime_ns}")

    def content(self) -> bytes:
        with self._reaching():
            return self.path.read_bytes()

    def open(self, status: Status) -> BinaryIO:
        with self._reaching():
            # Unbuffered, or each header would pull in the start of its image as well.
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
