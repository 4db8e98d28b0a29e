"""Read files in buckets, on the Hugging Face Hub and on web servers, by byte ranges."""

import os
import posixpath
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO, ClassVar, Self, TypeVar, cast
from urllib.parse import quote, unquote

from fsspec.asyn import sync
from fsspec.spec import AbstractBufferedFile

from vitscale.credentials import BUCKET_USER_INFO, USER_INFO, redact
from vitscale.data.io.paths import Missing, Replaced, Status, StoragePath
from vitscale.data.io.retries import RetryPolicy, retrying
from vitscale.errors import UserError, missing_extra

T = TypeVar("T")

CONCURRENT_REQUESTS = 32
_EXTRAS = {
    "http": ("http", "aiohttp"),
    "https": ("http", "aiohttp"),
    "gs": ("gs", "gcsfs"),
    "gcs": ("gs", "gcsfs"),
    "s3": ("s3", "s3fs"),
}
SCHEMES = (*_EXTRAS, "hf")

_creating = {os.getpid(): Lock()}


def filesystem(scheme: str, user_info: str, seconds: float) -> Any:
    """Return this process's fsspec file system for a scheme."""
    process = os.getpid()
    with _creating.setdefault(process, Lock()):
        return _filesystem(process, scheme, user_info, seconds)


@cache
def _filesystem(process: int, scheme: str, user_info: str, seconds: float) -> Any:
    """Create a file system. A fork keeps its parent's cached: closing that breaks the parent."""
    import fsspec

    configured = fsspec.config.conf.get(scheme, {})
    try:
        if scheme in ("gs", "gcs"):
            # The registered subclass is avoided, since its gRPC channels don't survive a fork.
            from gcsfs.core import GCSFileSystem

            return GCSFileSystem(skip_instance_cache=True)
        options = {}
        if scheme == "s3":
            options = _s3_options(configured, user_info)
        elif scheme != "hf":
            options = _http_options(configured, seconds)
        made = fsspec.filesystem(scheme, skip_instance_cache=True, **options)
        if scheme == "s3":
            made.retries = 1  # Otherwise s3fs's retries would multiply ours.
        return made
    except ImportError as error:
        raise missing_extra(f"{scheme}://", *_EXTRAS[scheme]) from error


def _http_options(configured: dict[str, Any], seconds: float) -> dict[str, Any]:
    from aiohttp import ClientTimeout

    client = {
        "timeout": ClientTimeout(sock_connect=seconds, sock_read=seconds),
        "trust_env": True,  # proxies and ~/.netrc
        **configured.get("client_kwargs", {}),
    }
    headers = {"Accept-Encoding": "identity", **configured.get("headers", {})}
    # Encoding a signed URL a second time would spoil its signature.
    return {"client_kwargs": client, "headers": headers, "encoded": True}


def _s3_options(configured: dict[str, Any], user_info: str) -> dict[str, Any]:
    # Each worker asks the instance for its credentials, and botocore would try once, for 1 s.
    os.environ.setdefault("AWS_METADATA_SERVICE_NUM_ATTEMPTS", "10")
    client = {
        "max_pool_connections": CONCURRENT_REQUESTS,
        "retries": {"total_max_attempts": 1},  # Otherwise botocore's would multiply ours.
        **configured.get("config_kwargs", {}),
    }
    key, _, secret = map(unquote, user_info.partition(":"))
    return {"config_kwargs": client} | ({"key": key, "secret": secret} if key else {})


REQUEST_BYTES = 8 * 2**20


class RangeFile(AbstractBufferedFile):
    """A seekable file over ranged requests, which reads ahead by REQUEST_BYTES."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        super().__init__(None, "", block_size=REQUEST_BYTES, cache_type="readahead", size=size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._fetch(start, end - start)


_VERSION_FIELDS = ("ETag", "generation", "blob_id", "xet_hash", "Last-Modified")
_CONDITIONS = {"ETag": "If-Match", "Last-Modified": "If-Unmodified-Since"}
_URL_PUNCTUATION = "/%:@+,=~!$&'()*;[]"


async def _read_s3_range(fs: Any, path: str, start: int, end: int, etag: str) -> bytes:
    """Read a range only if the object has this ETag. s3fs's `cat_file` takes no condition."""
    bucket, key, _ = fs.split_path(path)
    span = f"bytes={start}-{end - 1}"
    answer = await fs._call_s3("get_object", Bucket=bucket, Key=key, Range=span, IfMatch=etag)
    async with answer["Body"] as body:
        return await body.read()


def remote_path(url: str, retry_policy: RetryPolicy) -> "RemotePath":
    """Parse a URL into a path, which keeps any credentials apart."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme not in SCHEMES:
        raise UserError(
            f"{url} is no URL that vitscale reads: {', '.join(SCHEMES)}. Try 'pipe:COMMAND'."
        )
    match = re.match(USER_INFO if scheme.startswith("http") else BUCKET_USER_INFO, rest)
    user_info = match[0] if match and scheme != "hf" else ""
    rest, user_info = rest.removeprefix(user_info), user_info.removesuffix("@")
    if not scheme.startswith("http"):
        return RemotePath(scheme, rest.rstrip("/"), retry_policy, user_info)
    path, _, query = rest.partition("?")
    return WebPath(
        scheme, quote(path.rstrip("/"), _URL_PUNCTUATION), retry_policy, user_info, query
    )


@dataclass(frozen=True)
class RemotePath(StoragePath):
    """A file or a folder in a bucket or on the Hugging Face Hub."""

    scheme: str
    path: str  # from the bucket or host on
    retry_policy: RetryPolicy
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
            posixpath.basename(entry["name"].rstrip("/"))
            + ("/" if entry["type"] == "directory" else "")
            for entry in listing
            if entry["name"].rstrip("/") != self.path
        ]

    def status(self) -> Status:
        info = self._info()
        tag = next(((name, str(info[name])) for name in _VERSION_FIELDS if info.get(name)), None)
        # The user is left out, so that a new password doesn't mean a new index.
        url = replace(self, user_info="")._url
        identity = f"{url} {info['size']} {tag and tag[1]}"
        return Status(info["size"], identity, url, is_versioned=bool(tag), tag=tag)

    def forget_listings(self) -> None:
        self._request(lambda fs: fs.invalidate_cache())

    def can_seek(self, status: Status) -> bool:
        """Return whether to read by ranges. The Hub allows too few requests for one a sample."""
        return self.scheme != "hf" and super().can_seek(status)

    def content(self) -> bytes:
        return self._request(lambda fs: fs.cat_file(self._address, **self._limit))

    def read(self, start: int, size: int, tag: tuple[str, str] | None = None) -> bytes:
        """Read a range. With a status's `tag`, raise Replaced unless the file is that version."""

        def request(fs: Any) -> bytes:
            part = self._read_range(fs, start, start + size, *tag or ("", ""))
            if len(part) != size:
                raise OSError(f"{len(part):,} bytes came for {size:,}. Has the file changed?")
            return part

        return self._request(request) if size else b""

    def open(self, status: Status) -> BinaryIO:
        return cast(BinaryIO, RangeFile(self.read, status.size or 0))

    def download(self, target: Path, status: Status) -> None:
        if self.scheme == "hf":  # in one request
            return self._request(lambda fs: fs.get_file(self._address, str(target)))
        with self.open(status) as source, target.open("wb") as file:
            return shutil.copyfileobj(source, file)

    def _read_range(self, fs: Any, start: int, end: int, field: str, version: str) -> bytes:
        # The Hub's files would otherwise read 5 MB ahead.
        options = self._limit or {"cache_type": "none"}
        if self.scheme == "s3" and field == "ETag":
            return sync(fs.loop, _read_s3_range, fs, self.path, start, end, version, **options)
        if field == "generation":  # An overwritten generation is served as it was, or is gone.
            try:
                return fs.cat_file(self.path, start=start, end=end, generation=version, **options)
            except FileNotFoundError as error:
                raise Replaced(f"{self} has been replaced.") from error
        if condition := self.scheme.startswith("http") and _CONDITIONS.get(field):
            weak = version.startswith("W/")  # If-Match would never hold.
            options["headers"] = fs.kwargs["headers"] | ({} if weak else {condition: version})
        return fs.cat_file(self._address, start=start, end=end, **options)

    @property
    def _url(self) -> str:
        user, query = self.user_info and f"{self.user_info}@", self.query and f"?{self.query}"
        return f"{self.scheme}://{user}{self.path}{query}"

    @property
    def _address(self) -> str:
        """The path in the form that the fsspec file system takes."""
        return self.path

    @property
    def _limit(self) -> dict[str, Any]:
        """The timeout argument for fsspec's async file systems. The Hub's client has its own."""
        return {} if self.scheme == "hf" else {"timeout": self.retry_policy.seconds}

    def _info(self) -> dict[str, Any]:
        return self._request(lambda fs: fs.info(self._address, **self._limit))

    def _request(self, request: Callable[[Any], T]) -> T:
        user_info = self.user_info if self.scheme == "s3" else ""
        fs = filesystem(self.scheme, user_info, self.retry_policy.seconds)
        return retrying(lambda: request(fs), self, self.retry_policy.retries)


@dataclass(frozen=True)
class WebPath(RemotePath):
    """A file or a folder on a web server, which may list no folders and serve no ranges."""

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
            return True  # It may be a folder with no index page, whose side files name the shards.

    def entries(self) -> list[str]:
        page = replace(self, path=f"{self.path}/")._address
        try:
            links = self._request(lambda fs: fs.ls(page, detail=False, **self._limit))
        except Missing:
            return []
        names = (re.search(r"[^/]*/?$", link) for link in links)
        return sorted({unquote(name[0]) for name in names if name})

    def can_seek(self, status: Status) -> bool:
        return status.is_versioned and self._takes_ranges(status)

    def _takes_ranges(self, status: Status) -> bool:
        if status.size is None or status.size < 2:
            return False
        folder = self.parent.path
        if folder not in self._serves_ranges:
            self._serves_ranges[folder] = self._request(self._try_a_range)
        return self._serves_ranges[folder]

    def download(self, target: Path, status: Status) -> None:
        if self._takes_ranges(status):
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
        """Return whether the server honours a range. `cat_file` might load the whole shard."""
        with fs.open(self._address, size=2, cache_type="none") as file:
            file.seek(1)
            try:
                return len(file.read(1)) == 1
            except ValueError:
                return False
