"""What every kind of storage offers."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from vitscale.errors import Unreachable


class Missing(Unreachable):
    """Nothing is there, or nothing that the user may read."""


class Status(NamedTuple):
    size: int | None  # None if only reading it through would tell
    identity: str  # it changes with the content. It may hold credentials: store only its hash


class Source(ABC):
    """Something that gives bytes. As text it holds no credentials."""

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def download(self, target: Path, status: Status) -> None: ...


class Place(Source):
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
        """The names in a folder, a subfolder's ending in a slash. Empty if it has no listing."""

    @abstractmethod
    def content(self) -> bytes: ...

    @abstractmethod
    def open(self, status: Status) -> BinaryIO:
        """For reading forwards, with skips."""

    def can_seek(self, status: Status) -> bool:
        return status.size is not None
