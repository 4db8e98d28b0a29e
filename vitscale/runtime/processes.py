"""Stop signals, and helper processes that take no part in stopping or outlive their parent."""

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
    """Slurm and terminals signal every process, so those forked here keep stop signals blocked."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        with frozen_for_a_fork():
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextmanager
def frozen_for_a_fork() -> Iterator[None]:
    """A child that collected the parent's CUDA objects would crash, and its groups' would hang."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def die_with(parent: int) -> None:
    """Call it first in a forked child."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def keep_freed_memory() -> None:
    """Or malloc hands each image's pages back to the kernel, and the next image faults them in."""
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)


def machine() -> str:
    """The same for two processes only if a pid means the same to both."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"


def started_at(pid: int) -> str:
    """A process's start time, which tells it from a later one with its pid."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return "dead"
    return "dead" if state == "Z" else fields[18]


@contextmanager
def cleaning_up_on_term() -> Iterator[None]:
    """For a command that writes for long: TERM unwinds it, as Ctrl-C does."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def wait_for_ranks(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    """Return 0 once all have succeeded. The first to fail ends the others, and gives the status."""
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    return next((code if code > 0 else 1 for code in codes if code), 0)


# When the user's command began. Copies of data that can't be seen to change must be newer.

_began = [time.time_ns()]


@contextmanager
def one_command(began: int | None = None) -> Iterator[None]:
    """Count what follows as a command that began now, or at that time in nanoseconds."""
    _began.append(time.time_ns() if began is None else began)
    try:
        yield
    finally:
        _began.pop()


def command_began() -> int:
    return _began[-1]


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
