"""fsspec's file system for each kind of URL."""

import os
from functools import cache
from threading import Lock
from typing import Any
from urllib.parse import unquote

from vitscale.errors import missing_extra

CONCURRENT_REQUESTS = 32
_EXTRAS = {
    **dict.fromkeys(("http", "https"), ("http", "aiohttp")),
    **dict.fromkeys(("gs", "gcs"), ("gs", "gcsfs")),
    "s3": ("s3", "s3fs"),
}
SCHEMES = (*_EXTRAS, "hf")

_creating = {os.getpid(): Lock()}


def filesystem(scheme: str, user_info: str, seconds: float) -> Any:
    process = os.getpid()
    with _creating.setdefault(process, Lock()):
        return _filesystem(process, scheme, user_info, seconds)


@cache
def _filesystem(process: int, scheme: str, user_info: str, seconds: float) -> Any:
    """A forked process makes its own, and keeps its parent's: closing those breaks the parent."""
    import fsspec

    configured = fsspec.config.conf.get(scheme, {})
    try:
        if scheme in ("gs", "gcs"):
            # Not the registered subclass, whose gRPC channels don't survive a fork.
            from gcsfs.core import GCSFileSystem

            return GCSFileSystem(skip_instance_cache=True)
        options = {}
        if scheme == "s3":
            options = _s3_options(configured, user_info)
        elif scheme != "hf":
            options = _http_options(configured, seconds)
        return fsspec.filesystem(scheme, skip_instance_cache=True, **options)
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
    client = {
        "max_pool_connections": CONCURRENT_REQUESTS,
        "retries": {"total_max_attempts": 1},  # or botocore's would multiply ours
        **configured.get("config_kwargs", {}),
    }
    key, _, secret = map(unquote, user_info.partition(":"))
    return {"config_kwargs": client} | ({"key": key, "secret": secret} if key else {})
