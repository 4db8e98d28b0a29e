"""Sending a failed request again, a bounded number of times."""

import errno
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self, TypeVar

from vitscale.config import DataConfig
from vitscale.config.duration import to_seconds
from vitscale.data.io.paths import (
    Missing,
    Replaced,
)
from vitscale.errors import Unreachable

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_QUIET_RETRIES = 4
_PRECONDITION_FAILED = 412
# S3 sends these with status 400, and botocore's own retries count them as transient.
_PASSING = (
    *("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete"),
    *("Throttling", "ThrottlingException", "RequestThrottled", "SlowDown"),
)
_JITTER = random.SystemRandom()  # forked workers must not all come back at the same moment


class RetryPolicy(NamedTuple):
    seconds: float  # for one request
    retries: int

    @classmethod
    def of(cls, data: DataConfig) -> Self:
        return cls(to_seconds(data.timeout) or 0, data.retries)


def retrying(request: Callable[[], T], subject: object, retries: int) -> T:
    """Each storage library has errors of its own, so all are retried but a plain refusal."""
    attempt = 0
    while True:
        try:
            return request()
        except Replaced:
            raise
        except Exception as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise  # of the disk that it downloads to
            causes = list(_causes(error))
            refusal, failure = _refusal(causes), _describe(causes)
        # Raised out here, so that no traceback shows a library's message with the whole URL.
        if _http_status(causes) == _PRECONDITION_FAILED:
            raise Replaced(f"{subject} has been replaced.")
        if refusal:
            raise Missing(f"Can't read {subject}: {refusal}. Check the URL and the credentials.")
        if attempt == retries:
            raise Unreachable(f"Can't read {subject}, in {retries + 1} attempts: {failure}.")
        if attempt == _QUIET_RETRIES:
            log.warning("Still trying to read %s: %s.", subject, failure)
        time.sleep(min(_LONGEST_PAUSE, _FIRST_PAUSE * 2**attempt) * _JITTER.uniform(0.5, 1))
        attempt += 1


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _refusal(causes: list[BaseException]) -> str | None:
    responses = (getattr(cause, "response", None) for cause in causes)
    if any(isinstance(r, dict) and r.get("Error", {}).get("Code") in _PASSING for r in responses):
        return None
    if status := _http_status(causes):
        return f"HTTP {status}" if 400 <= status < 500 and status not in (408, 429) else None
    # The root alone, since fsspec's `info` calls any failure "not found".
    root = causes[-1]
    if isinstance(root, FileNotFoundError | IsADirectoryError):
        return "not found"
    if isinstance(root, PermissionError) or "Credentials" in type(root).__name__:
        return str(root) or "access is denied"
    return None


def _http_status(causes: list[BaseException]) -> int | None:
    """Where aiohttp, the Hub's client, gcsfs and botocore each keep it."""
    for cause in causes:
        response = getattr(cause, "response", None)
        for status in (
            getattr(cause, "status", None),
            getattr(response, "status_code", None),
            getattr(cause, "code", None) if type(cause).__name__ == "HttpError" else None,
            isinstance(response, dict)
            and response.get("ResponseMetadata", {}).get("HTTPStatusCode"),
        ):
            if isinstance(status, int) and status >= 400:
                return status
    return None


def _describe(causes: list[BaseException]) -> str:
    if status := _http_status(causes):
        return f"HTTP {status}"
    if any(isinstance(cause, TimeoutError) for cause in causes):
        return "no answer within data.timeout"
    return str(causes[-1]).rstrip(".") or type(causes[-1]).__name__
