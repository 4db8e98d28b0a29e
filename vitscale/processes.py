"""Stop signals, and helper processes that take no part in stopping or outlive their parent."""

import ctypes
import gc
import os
import signal
import threading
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


# Signals that ask a run to stop. The handler only notes them.

_received: list[int] = []


@contextmanager
def listening(owns_process: bool = True) -> Iterator[None]:
    """It nests, so that a job can listen from before the run is set up.

    In someone else's process, the first signal is raised again afterwards. Only the main thread
    can listen.
    """

    def note(number: int, _: object) -> None:
        _received.append(number)
        if number == signal.SIGINT:  # a second Ctrl-C doesn't wait for the save
            signal.signal(number, signal.SIG_DFL if owns_process else previous[signal.SIGINT])

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS if is_main}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        first, _received[:] = _received[:1], []
    if first and not owns_process:
        signal.raise_signal(first[0])


def stop_signalled() -> bool:
    return bool(_received)
