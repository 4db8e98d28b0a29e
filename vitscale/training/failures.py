"""Errors that can surface at any write or any collective, as one message each."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from vitscale.errors import Fault, storage_failure


def is_out_of_memory(error: Exception) -> bool:
    """By its text: only torch's CUDA allocator has a type for it, and the compiler wraps that."""
    return bool(re.search("out of memory|can't allocate memory|ALLOC_FAILED", str(error)))


@contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise storage_failure("Can't go on", error) from error
    except RuntimeError as error:
        if not re.search("Connection (closed|reset) by peer", str(error)):
            raise
        raise Fault("Another rank has died; see its output. The same command resumes.") from error
