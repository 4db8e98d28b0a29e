"""Shows that long work is alive: a bar on a terminal, and elsewhere a line every half minute."""

import logging
import threading
import time
from datetime import timedelta
from typing import Self

from vitscale.runtime.console import progress_bar

log = logging.getLogger(__name__)

SECONDS_OF_SILENCE = 25


class Progress:
    """It reads only the host's clock, from a thread of its own, so it never waits for a GPU."""

    def __init__(self, unit: str, activity: str = "") -> None:
        self.activity = activity  # It says what is being done, if that isn't the counted work.
        self._unit = unit
        self._done = self._total = 0
        self._first: tuple[int, float] | None = None  # The first count, which includes compiling.
        self._shown_at = self._counted_at = time.monotonic()
        self._bar = progress_bar()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._break_silences, name="progress", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._thread.join()
        if self.has_bar:
            self._bar.stop()

    @property
    def has_bar(self) -> bool:
        return bool(self._total) and not self._bar.disable

    def begin(self, done: int, total: int, title: str) -> None:
        """Start counting. Until then there is no bar, since a terminal can show only one."""
        self._done, self._total = done, total
        self._task = self._bar.add_task(title, completed=done, total=total)
        self._bar.start()

    def advance(self, done: int) -> None:
        self._done, self._counted_at, self.activity = done, time.monotonic(), ""
        self._first = self._first or (done, self._counted_at)
        self._bar.update(self._task, completed=done)

    def describe(self, title: str) -> None:
        self._bar.update(self._task, description=title)

    def say(self, done: int, text: str, with_time_left: bool = True) -> None:
        """Log a line about this point of the work."""
        count = f"{self._unit} {done}/{self._total}" if self._total else ""
        left = self._time_left() if with_time_left else ""
        self._shown_at = time.monotonic()
        log.info("  ".join(filter(None, (count, text, left))))

    def _time_left(self) -> str:
        first, began = self._first or (self._done, 0)
        if not first < self._done < self._total:
            return ""
        each = (self._counted_at - began) / (self._done - first)
        return f"{timedelta(seconds=round(each * (self._total - self._done)))} left"

    def _break_silences(self) -> None:
        while not self._closed.wait(self._shown_at + SECONDS_OF_SILENCE - time.monotonic()):
            if self.has_bar:
                return
            if time.monotonic() >= self._shown_at + SECONDS_OF_SILENCE:
                self.say(self._done, self.activity)
