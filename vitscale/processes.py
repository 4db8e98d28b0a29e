"""Helper processes that take no part in stopping, and never outlive their parent."""

import ctypes
import gc
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT)
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def forking_workers() -> Iterator[None]:
    """Slurm and terminals signal every process, so those forked here keep stop signals blocked."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    gc.freeze()  # a child that collected the parent's CUDA objects would crash
    try:
        yield
    finally:
        gc.unfreeze()
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def die_with(parent: int) -> None:
    """Call it first in a forked child."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def keep_freed_memory() -> None:
    """Or malloc hands each image's pages back to the kernel, and the next image faults them in."""
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
