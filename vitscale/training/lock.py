"""A lock that allows one live run in a folder. It relies neither on flock nor on others' clocks.

A claim is a numbered file that its owner keeps rewriting, and the highest number holds the lock.
To take over is to create the next number, which only one contender can do.
"""

import logging
import os
import socket
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from vitscale.errors import Failure, UserError
from vitscale.runtime.processes import machine, started_at

log = logging.getLogger(__name__)

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 20.0  # after which an owner on another node counts as dead
_RELEASED = "released"


class RunLock:
    """Holds the lock while it is entered, and rewrites its claim from a background thread."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._beat, name="lock", daemon=True)

    def __enter__(self) -> None:
        self._folder.mkdir(exist_ok=True)
        previous = _latest(self._folder)
        refuse_if_held(self._folder, previous)
        self._claim = self._folder / str(previous + 1)
        try:
            self._claim.touch(exist_ok=False)
        except FileExistsError:
            raise _in_use(self._folder, "another run that has just started") from None
        self._write("0")
        self.check()
        (self._folder / str(previous)).unlink(missing_ok=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        with suppress(OSError):
            self._write(_RELEASED)

    def check(self) -> None:
        """Raise if the lock was lost, as by a run that was frozen. Call this before writing."""
        if str(_latest(self._folder)) != self._claim.name:
            raise Failure(f"Another run has taken over {self._folder.parent}, so this one stops.")

    def _beat(self) -> None:
        for beat in count(1):
            if self._closed.wait(BEAT_SECONDS):
                return
            with suppress(OSError):  # A brief storage failure must not end the heartbeat.
                self._write(str(beat))

    def _write(self, state: str) -> None:
        # The claim is rewritten in place at a fixed length, so that this works on a full disk.
        fields = [socket.gethostname(), machine(), str(os.getpid()), started_at(os.getpid()), state]
        with self._claim.open("r+") as file:
            file.write(" ".join(fields).ljust(512))


def live_owner(folder: Path, number: int | None = None) -> str | None:
    """Return who holds the lock, if anyone. For an owner on another node, wait for a heartbeat."""
    claim = folder / str(_latest(folder) if number is None else number)
    first = _read(claim)
    deadline = time.monotonic() + SILENCE_SECONDS
    for attempt in count():
        fields = _read(claim)
        if fields is None or _RELEASED in fields[4:]:
            break
        # A claim is empty for a moment after it is created.
        if len(fields) == 5 and fields[2].isdecimal():
            host, owner_machine, pid, birth, _ = fields
            if owner_machine == machine():
                return f"process {pid} on {host}" if started_at(int(pid)) == birth else None
            if fields != first:
                return f"process {pid} on {host}"
        if time.monotonic() > deadline:
            break
        if attempt == 3:
            log.info("Waiting up to %g s to see if the last run here is alive.", SILENCE_SECONDS)
        time.sleep(BEAT_SECONDS)
    return None


def refuse_if_held(folder: Path, number: int | None = None) -> None:
    if owner := live_owner(folder, number):
        raise _in_use(folder, owner)


def _in_use(folder: Path, owner: str) -> UserError:
    return UserError(f"{folder.parent} is in use by {owner}. Stop that run, or change --output.")


def _latest(folder: Path) -> int:
    return max((int(path.name) for path in folder.glob("*") if path.name.isdecimal()), default=0)


def _read(claim: Path) -> list[str] | None:
    try:
        return claim.read_text(errors="replace").split()
    except FileNotFoundError:
        return None
