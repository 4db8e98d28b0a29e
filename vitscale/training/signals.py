"""Signals that ask a run to stop. The handler only notes them."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from vitscale.processes import STOP_SIGNALS

_received: list[int] = []


@contextmanager
def listening() -> Iterator[None]:
    """It nests, so that a job can listen from before the run is set up."""
    previous = {number: signal.signal(number, _note) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        _received.clear()


def stop_signalled() -> bool:
    return bool(_received)


def _note(number: int, _: object) -> None:
    _received.append(number)
    if number == signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C doesn't wait for the save
