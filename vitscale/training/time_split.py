"""Measure a step's time in the host's Python, the loader and the network, with no added sync."""

import logging
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from vitscale.data.pipeline.loader import Loader
from vitscale.engine.engine import Engine
from vitscale.planning.fitting import way_to_lift

log = logging.getLogger(__name__)

_HOST_LIMITS, _LOADER_LIMITS = 0.8, 0.1  # Each is the limit from this fraction of a step on.
_STEPS_BEFORE_WARNING = 30  # These are in a row, so that neither the start nor one slow read warns.


class TimeSplit:
    def __init__(self, engine: Engine, loader: Loader) -> None:
        self._layout = layout = engine.layout
        self._loader = loader
        self._on_gpu = engine.world.device.type == "cuda"
        self._exchange = engine.exchange
        # In other layouts the host waits for the GPU, so its time doesn't show which is the limit.
        self._host_runs_ahead = self._on_gpu and (layout.stage == 0 or bool(self._exchange))
        self._least = dict.fromkeys(("micro-step", "update"), math.inf)
        self._mark = 0.0
        self._reports = 0
        self._limited_steps: Counter[str] = Counter()
        self._warned: set[str] = set()

    @contextmanager
    def step(self, is_reported: bool) -> Iterator[None]:
        if self._exchange:
            self._exchange.is_timed = is_reported
        self._mark = self._clock()
        yield
        self._lap("update")
        if self._exchange:
            self._exchange.is_timed = False

    def end_micro_step(self) -> None:
        self._lap("micro-step")

    def take(self, steps: int) -> dict[str, float]:
        """Return this rank's ms a step since the last call. The device must have caught up."""
        waited, self._loader.seconds_waited = self._loader.seconds_waited, 0.0
        seconds = {"loader_wait_ms": waited / steps}
        if self._exchange and (network := self._exchange.seconds_waited()) is not None:
            seconds["network_wait_ms"] = network
        if self._on_gpu:
            micro_steps = self._layout.accumulation * self._least["micro-step"]
            seconds["host_ms"] = micro_steps + self._least["update"]
        self._least = dict.fromkeys(self._least, math.inf)
        return {name: 1e3 * value for name, value in seconds.items()}

    def warn_of_limit(self, pace: dict[str, float], steps: int) -> None:
        """Warn once if the loader or the host limits the run, given the worst rank's figures."""
        self._reports += 1
        if self._reports == 1 or not self._on_gpu:  # The first report includes compiling.
            return
        step, loader, host = pace["step_ms"], pace["loader_wait_ms"], pace["host_ms"]
        by_loader = loader >= _LOADER_LIMITS * step
        by_host = self._host_runs_ahead and host >= _HOST_LIMITS * step and not by_loader
        for limit, ms, holds in ("loader", loader, by_loader), ("host", host, by_host):
            self._limited_steps[limit] = self._limited_steps[limit] + steps if holds else 0
            if self._limited_steps[limit] >= _STEPS_BEFORE_WARNING and limit not in self._warned:
                self._warned.add(limit)
                log.warning(
                    "The %s limits this run: the GPUs wait for it. It takes %.0f ms of a step's "
                    "%.0f. %s",
                    limit,
                    ms,
                    step,
                    way_to_lift(limit, self._layout),
                )

    def _lap(self, part: str) -> None:
        """Keep the shortest time of `part`. In longer ones the host may have waited for the GPU."""
        now = self._clock()
        self._least[part], self._mark = min(self._least[part], now - self._mark), now

    def _clock(self) -> float:
        return time.perf_counter() - self._loader.seconds_waited
