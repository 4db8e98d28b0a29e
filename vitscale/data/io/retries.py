"""Send a failed request again, a bounded number of times."""

import errno
import logging
import random
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self, TypeVar

from vitscale.config import DataConfig
from vitscale.config.duration import to_seconds
from vitscale.data.io.paths import Missing, Replaced
from vitscale.errors import Unreachable

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0
_QUIET_RETRIES = 4
_PRECONDITION_FAILED = 412
# S3 sends these with status 400, and botocore's own retries count them as transient.
_TRANSIENT = (
    "RequestTimeout",
    "RequestTimeoutException",
    "PriorRequestNotComplete",
    "Throttling",
    "ThrottlingException",
    "RequestThrottled",
    "SlowDown",
)
_JITTER = random.SystemRandom()  # Forked workers must not all retry at the same moment.


class RetryPolicy(NamedTuple):
    seconds: float  # for one request
    retries: int

    @classmethod
    def of(cls, data: DataConfig) -> Self:
        return cls(to_seconds(data.timeout) or 0, data.retries)


def retrying(request: Callable[[], T], subject: object, retries: int) -> T:
    """Return the result of `request`, retrying it with growing pauses.

    Each storage library has errors of its own, so every error is retried but a plain refusal.
    """
    attempt = 0
    while True:
        try:
            return request()
        except Replaced:
            raise
        except Exception as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise  # The local disk is full, which no retry mends.
            causes = list(_causes(error))
            refusal, failure = _refusal(causes), _describe(causes)
        # Raising out here keeps a library's message, with the whole URL, out of the traceback.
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
    """Return why the request was refused for good, or None if a retry may succeed."""
    responses = (getattr(cause, "response", None) for cause in causes)
    if any(isinstance(r, dict) and r.get("Error", {}).get("Code") in _TRANSIENT for r in responses):
        return None
    if status := _http_status(causes):
        return f"HTTP {status}" if 400 <= status < 500 and status not in (408, 429) else None
    # Only the root cause counts, since fsspec's `info` calls any failure "not found".
    root = causes[-1]
    if isinstance(root, FileNotFoundError | IsADirectoryError):
        return "not found"
    if isinstance(root, PermissionError) or "Credentials" in type(root).__name__:
        return str(root) or "access is denied"
    return None


def _http_status(causes: list[BaseException]) -> int | None:
    """Return the HTTP error status from where aiohttp, the Hub, gcsfs or botocore keeps it."""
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
