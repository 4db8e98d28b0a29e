"""Files behind a URL, read in ranges."""

import posixpath
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Self, TypeVar, cast
from urllib.parse import quote, unquote

from vitscale.credentials import USER_INFO, redact
from vitscale.data.storage.filesystems import SCHEMES, filesystem
from vitscale.data.storage.place import Missing, Place, Status
from vitscale.data.storage.ranges import RangeFile
from vitscale.data.storage.retries import Patience, retrying
from vitscale.errors import UserError

T = TypeVar("T")

_VERSION_FIELDS = ("ETag", "generation", "blob_id", "xet_hash", "Last-Modified")
_URL_PUNCTUATION = "/%:@+,=~!$&'()*;[]"


def remote_place(url: str, patience: Patience) -> "RemotePlace":
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme not in SCHEMES:
        raise UserError(
            f"{url} is no URL that vitscale reads: {', '.join(SCHEMES)}. Try 'pipe:COMMAND'."
        )
    user_info = match[0] if scheme != "hf" and (match := re.match(USER_INFO, rest)) else ""
    rest, user_info = rest.removeprefix(user_info), user_info.removesuffix("@")
    if not scheme.startswith("http"):
        return RemotePlace(scheme, rest.rstrip("/"), patience, user_info)
    path, _, query = rest.partition("?")
    return WebPlace(scheme, quote(path.rstrip("/"), _URL_PUNCTUATION), patience, user_info, query)


@dataclass(frozen=True)
class RemotePlace(Place):
    """In a bucket or on the Hugging Face Hub."""

    scheme: str
    path: str  # from the bucket or host on
    patience: Patience
    user_info: str = field(default="", repr=False)
    query: str = field(default="", repr=False)

    def __str__(self) -> str:
        return redact(self._url)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> Self:
        return replace(self, path=posixpath.dirname(self.path) or self.path)

    def child(self, relative_path: str) -> Self:
        host, _, path = self.path.partition("/")
        below = posixpath.normpath(posixpath.join("/", path, relative_path))
        return replace(self, path=host + below)

    def is_folder(self) -> bool:
        return self._info()["type"] == "directory"

    def entries(self) -> list[str]:
        try:
            listing = self._request(lambda fs: fs.ls(self._address, detail=True, **self._limit))
        except Missing:
            return []
        return [
            posixpath.basename(entry["name"].rstrip("/")) + "/" * (entry["type"] == "directory")
            for entry in listing
            if entry["name"].rstrip("/") != self.path
        ]

    def status(self) -> Status:
        info = self._info()
        version = next(filter(None, map(info.get, _VERSION_FIELDS)), None)
        # Without the user, so that a new password doesn't mean a new index.
        return Status(info["size"], f"{replace(self, user_info='')._url} {info['size']} {version}")

    def content(self) -> bytes:
        return self._request(lambda fs: fs.cat_file(self._address, **self._limit))

    def read(self, start: int, size: int) -> bytes:
        def request(fs: Any) -> bytes:
            # The Hub's files would otherwise read 5 MB ahead.
            options = self._limit or {"cache_type": "none"}
            part = fs.cat_file(self._address, start=start, end=start + size, **options)
            if len(part) != size:
                raise OSError(f"{len(part):,} bytes came for {size:,}. Has the file changed?")
            return part

        return self._request(request) if size else b""

    def open(self, status: Status) -> BinaryIO:
        return cast(BinaryIO, RangeFile(self.read, status.size or 0))

    def download(self, target: Path, status: Status) -> None:
        with self.open(status) as source, target.open("wb") as file:
            shutil.copyfileobj(source, file)

    @property
    def _url(self) -> str:
        user, query = self.user_info and f"{self.user_info}@", self.query and f"?{self.query}"
        return f"{self.scheme}://{user}{self.path}{query}"

    @property
    def _address(self) -> str:
        """As the file system takes it."""
        return self.path

    @property
    def _limit(self) -> dict[str, Any]:
        """fsspec's asynchronous file systems take one. The Hub's client has its own."""
        return {} if self.scheme == "hf" else {"timeout": self.patience.seconds}

    def _info(self) -> dict[str, Any]:
        return self._request(lambda fs: fs.info(self._address, **self._limit))

    def _request(self, request: Callable[[Any], T]) -> T:
        user_info = self.user_info if self.scheme == "s3" else ""
        fs = filesystem(self.scheme, user_info, self.patience.seconds)
        return retrying(lambda: request(fs), self, self.patience.retries)


@dataclass(frozen=True)
class WebPlace(RemotePlace):
    """On a web server, which may list no folders and serve no ranges."""

    _serves_ranges: ClassVar[dict[str, bool]] = {}  # by folder

    @property
    def name(self) -> str:
        return unquote(super().name)

    def child(self, relative_path: str) -> Self:
        return super().child(quote(relative_path, _URL_PUNCTUATION.replace("%", "")))

    def is_folder(self) -> bool:
        try:
            return self._info().get("mimetype") == "text/html"
        except Missing:
            return True  # one without an index page; its side files may still name the shards

    def entries(self) -> list[str]:
        page = replace(self, path=f"{self.path}/")._address
        try:
            links = self._request(lambda fs: fs.ls(page, detail=False, **self._limit))
        except Missing:
            return []
        names = (re.search(r"[^/]*/?$", link) for link in links)
        return sorted({unquote(name[0]) for name in names if name})

    def can_seek(self, status: Status) -> bool:
        if status.size is None or status.size < 2:
            return False
        folder = self.parent.path
        if folder not in self._serves_ranges:
            self._serves_ranges[folder] = self._request(self._try_a_range)
        return self._serves_ranges[folder]

    def download(self, target: Path, status: Status) -> None:
        if self.can_seek(status):
            return super().download(target, status)
        with target.open("wb") as file:

            def from_the_start(fs: Any) -> None:
                file.seek(0)
                file.truncate()
                fs.get_file(self._address, file)

            return self._request(from_the_start)

    @property
    def _address(self) -> str:
        user, colon, password = self.user_info.partition(":")
        user_info = quote(user, "%") + colon + quote(password, "%")
        return replace(self, user_info=user_info)._url

    def _try_a_range(self, fs: Any) -> bool:
        """`cat_file` would load the whole shard from a server that ignores the range."""
        with fs.open(self._address, size=2, cache_type="none") as file:
            file.seek(1)
            try:
                return len(file.read(1)) == 1
            except ValueError:
                return False
