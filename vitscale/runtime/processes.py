"""Handles stop signals, and keeps child processes from seeing them or outliving their parent."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR2, signal.SIGINT)
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def forking_workers() -> Iterator[None]:
    """Block stop signals in workers forked here, since Slurm and terminals signal all processes."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with frozen_for_a_fork():
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextmanager
def frozen_for_a_fork() -> Iterator[None]:
    """Keep children forked here from garbage-collecting the parent's objects.

    Freeing a CUDA object would crash the child, and freeing a process group would hang it.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def die_with(parent: int) -> None:
    """Have the kernel kill this process when its parent dies. Call it first in a forked child."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def keep_freed_memory() -> None:
    """Make malloc keep freed pages, so that each image doesn't have to fault them in again."""
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)


def machine() -> str:
    """Return an id that two processes share only if a pid means the same process to both."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"


def started_at(pid: int) -> str:
    """Return a process's start time, or "dead". This tells it from a later one with its pid."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return "dead"
    return "dead" if state == "Z" else fields[18]


@contextmanager
def cleaning_up_on_term() -> Iterator[None]:
    """Make SIGTERM unwind the stack as Ctrl-C does, so that half-written output is removed."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def wait_for_ranks(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    """Wait for the ranks, and return the first failure's status or 0. A failure kills the rest."""
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return next((code if code > 0 else 1 for code in codes if code), 0)


# These are the times at which commands began. A cached copy of data whose changes can't be
# detected is trusted only if it is newer than the current command.
_began = [time.time_ns()]


@contextmanager
def one_command(began: int | None = None) -> Iterator[None]:
    """Treat the block as one command, which began now or at the time `began` in nanoseconds."""
    _began.append(time.time_ns() if began is None else began)
    try:
        yield
    finally:
        _began.pop()


def command_began() -> int:
    return _began[-1]


_received: list[int] = []  # The stop signals that have arrived.


@contextmanager
def listening(owns_process: bool = True) -> Iterator[None]:
    """Record stop signals for `stop_signalled`, instead of dying of them.

    Blocks may nest, so that a job can listen before its run is set up. Unless `owns_process`, the
    first signal is raised again afterwards. Outside the main thread no handler is installed.
    """

    def note(number: int, _: object) -> None:
        _received.append(number)
        if number == signal.SIGINT:  # A second Ctrl-C doesn't wait for the save.
            signal.signal(number, signal.SIG_DFL if owns_process else previous[signal.SIGINT])

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in STOP_SIGNALS if is_main}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        signals, _received[:] = _received.copy(), []
    if signals and not owns_process:
        signal.raise_signal(signals[0])


def stop_signalled() -> bool:
    return bool(_received)
