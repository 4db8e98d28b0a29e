"""The errors that end a command with one message instead of a traceback."""

import difflib
import errno
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager

from vitscale.credentials import redact


class Failure(Exception):
    """The command can't go on. The message names the cause and the fix."""

    exit_status = 1

    def __str__(self) -> str:
        return redact(super().__str__())


class UserError(Failure, ValueError):
    """A mistake in the user's flags, configs or data."""

    exit_status = 2


class NeedsModelSetting(UserError):
    """A weights file leaves a `model.` setting open, so the user must give it."""


class Fault(Failure):
    """Hardware or storage has failed, so another attempt may succeed."""


class Unreachable(UserError, Fault):
    """A path that can't be reached: either it is wrong, or the node has lost a mount."""


class Damaged(UserError):
    """A stored file has missing or wrong content. This is not for a read that may work later."""


def storage_failure(what: str, error: OSError) -> Failure:
    """Return the error for a failed read or write: a Fault, unless the user has to act first."""
    needs_the_user = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES)
    return (Failure if needs_the_user else Fault)(
        f"{what}: {error}. What was saved earlier is untouched. "
        "Make room or fix the storage, then run the same command again."
    )


def is_out_of_memory(error: Exception) -> bool:
    """Tell by the text, since only CUDA's allocator has an error type and the compiler wraps it."""
    return bool(re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error)))


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def explaining_failures() -> Iterator[None]:
    """Turn the errors that any write, allocation or collective can raise into one-line Failures."""
    try:
        yield
    except (OSError, RuntimeError, MemoryError) as error:
        if failure := _as_failure(error):
            raise failure from error
        raise


def _as_failure(error: Exception) -> Failure | None:
    text = str(error)
    if isinstance(error, OSError):
        return storage_failure("Can't go on", error) if error.errno else None
    if re.search(r"shared memory|unable to \w+ (to )?file </torch_", text):
        return Failure(
            "The loader's workers have run out of shared memory. Make room in /dev/shm (in "
            "Docker, --shm-size), raise `ulimit -f`, or lower data.workers."
        )
    if isinstance(error, BrokenExecutor) or re.match(r"DataLoader worker \(pid", text):
        cause = re.search(r"by signal: ([\w -]+)", text)
        return Fault(
            f"A worker process has died{f' ({cause[1]})' if cause else ''}, most likely for lack "
            "of memory. Ask for more memory or fewer workers, then run the same command again."
        )
    if isinstance(error, MemoryError) or is_out_of_memory(error):
        detail = text.partition("\n")[0]
        return Failure(f"Out of memory. Use a smaller batch, image size or model. {detail}".strip())
    if re.search("Connection (closed|reset) by peer", text):
        return Fault("Another rank has died; see its output. The same command resumes.")
    return None


def check_all(checks: Iterable[Callable[[], object]]) -> None:
    """Run every check, and raise one error for all that fail, so the user can fix them together."""
    lines = []
    for check in checks:
        try:
            check()
        except UserError as error:
            lines += str(error).splitlines()
    if lines:
        raise UserError("\n".join(dict.fromkeys(lines)))


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the closest known word, or "" if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.75)
    return f" Did you mean {close[0]}?" if close else ""


def missing_extra(what: str, extra: str, package: str) -> UserError:
    return UserError(
        f"{what} needs {package}, from vitscale's extra [{extra}]. Run: pip install {package}"
    )
