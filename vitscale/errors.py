"""The errors that end a command with one message instead of a traceback."""

import difflib
import errno
from collections.abc import Iterable

from vitscale.credentials import redact


class Failure(Exception):
    """The command can't go on. The message names the cause and the fix."""

    exit_status = 1

    def __str__(self) -> str:
        return redact(super().__str__())


class UserError(Failure, ValueError):
    """A mistake in the user's flags, configs or data."""

    exit_status = 2


class Fault(Failure):
    """Hardware or storage has failed, so another attempt may succeed."""


class Unreachable(UserError, Fault):
    """A wrong path, or else a node that has lost its mount."""


def storage_failure(what: str, error: OSError) -> Failure:
    needs_the_user = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES)
    return (Failure if needs_the_user else Fault)(
        f"{what}: {error}. Earlier checkpoints are untouched. "
        "Make room or fix the storage, then run the same command again."
    )


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no known word is close."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.75)
    return f" Did you mean {close[0]}?" if close else ""


def missing_extra(what: str, extra: str, package: str) -> UserError:
    return UserError(
        f"{what} needs {package}, from vitscale's extra [{extra}]. Run: pip install {package}"
    )
