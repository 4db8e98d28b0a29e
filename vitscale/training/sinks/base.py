"""The interface of a metrics sink, and the thread that keeps a sink from delaying the run."""

import logging
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from vitscale.config import Config
from vitscale.config.plugins import Plugin, where_raised
from vitscale.errors import missing_extra
from vitscale.store.atomic import write_text
from vitscale.store.run_folder import RunFolder

log = logging.getLogger(__name__)

_MAX_QUEUED_CALLS = 10_000
_SECONDS_TO_FLUSH, _SECONDS_TO_CLOSE = 2, 20  # A pre-empted job has little time.
_SECONDS_TO_RETRY = 300  # The wait before a sink that failed to open is tried again.


class Sink(Plugin):
    """A destination for metrics. Define `scalars`. Each sink runs in a thread of rank 0."""

    seam = "log.sinks"

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        """`step` is where this attempt starts. An earlier attempt may have logged past it."""
        self.config = config
        self.folder = folder
        self.settings = self.settings_in(config.log)

    @classmethod
    def check(cls, config: Config) -> None:
        """Raise a UserError before the run starts if the sink can't work, as without a package."""

    def scalars(self, step: int, metrics: Mapping[str, float]) -> None:
        raise NotImplementedError

    def image(self, step: int, title: str, pixels: np.ndarray) -> None:
        """Record a picture. `pixels` is uint8 (height, width, 3)."""

    def flush(self) -> None:
        """Write out anything buffered. This is called before each checkpoint."""

    def close(self) -> None:
        """Release the sink. This is called when an attempt ends."""

    def run_id(self, name: str, create: Callable[[], str] = lambda: uuid.uuid4().hex) -> str:
        """Return an id that is stored in the run folder, so that all attempts share it."""
        if not (file := self.folder / f"{name}_run_id").exists():
            write_text(file, create())
        return file.read_text().strip()


class GuardedSink:
    """Runs a sink in a thread, so that training goes on if the sink fails, lags or hangs."""

    def __init__(
        self, name: str, kind: type[Sink], config: Config, folder: RunFolder, step: int
    ) -> None:
        self._name = name
        self._calls: SimpleQueue[tuple[str, tuple[Any, ...], threading.Event]] = SimpleQueue()
        self._warned: set[str] = set()
        self._flushed = threading.Event()
        self._flushed.set()
        create = partial(kind, config, folder.path, step)
        threading.Thread(target=self._serve, args=[create], name=name, daemon=True).start()

    def send(self, method: str, *arguments: Any) -> threading.Event:
        """Queue a call of the sink's method. Return an event that is set once it has run."""
        done = threading.Event()
        if self._calls.qsize() < _MAX_QUEUED_CALLS or method == "close":
            self._calls.put((method, arguments, done))
        else:
            self._warn("can't keep up, and misses metrics")
        return done

    def flush(self) -> None:
        """Flush and wait briefly, unless the previous flush is still pending."""
        is_behind = not self._flushed.is_set()
        self._flushed = self.send("flush")
        self._flushed.wait(0 if is_behind else _SECONDS_TO_FLUSH)

    def close(self) -> None:
        if not self.send("close").wait(_SECONDS_TO_CLOSE):
            self._warn(f"has not finished in {_SECONDS_TO_CLOSE} s, and may miss metrics")

    def _serve(self, create: Callable[[], Sink]) -> None:
        sink, method, retry_at = None, "", 0.0
        while method != "close":
            method, arguments, done = self._calls.get()
            try:
                if sink is None and method != "close" and time.monotonic() >= retry_at:
                    retry_at = time.monotonic() + _SECONDS_TO_RETRY
                    sink = create()
                if sink:
                    getattr(sink, method)(*arguments)
            except (Exception, SystemExit) as error:
                self._warn("has failed", f" {where_raised(error)}")
            done.set()

    def _warn(self, what: str, cause: str = "") -> None:
        if what not in self._warned:
            self._warned.add(what)
            log.warning(
                "The sink %s %s. Training goes on, with all metrics in metrics.jsonl.%s",
                self._name,
                what,
                cause,
            )


def require(package: str, sink: str) -> None:
    if find_spec(package) is None:
        raise missing_extra(f"The sink {sink}", sink, package)
