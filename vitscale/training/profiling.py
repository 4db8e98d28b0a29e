"""A torch.profiler trace of chosen steps, from rank 0."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import ProfilerActivity, profile, record_function

from vitscale.config.duration import steps_in
from vitscale.engine.world import World
from vitscale.store.run_folder import RunFolder
from vitscale.training.metrics import Meter

log = logging.getLogger(__name__)


class Profiler:
    def __init__(self, span: str | None, folder: RunFolder, world: World, meter: Meter) -> None:
        self._chosen = steps_in(span) if span and world.is_first else range(0)
        self._folder = folder.profiles
        self._meter = meter
        self._activities = [ProfilerActivity.CPU]
        if world.device.type == "cuda":
            self._activities.append(ProfilerActivity.CUDA)
        self._trace: profile | None = None
        self._traced: list[int] = []

    @contextmanager
    def watching(self, step: int) -> Iterator[None]:
        if step not in self._chosen:
            yield
            return
        if self._trace is None:
            self._trace = profile(activities=self._activities, record_shapes=True)
            self._trace.start()
        self._traced.append(step)
        with record_function(f"step {step}"):
            yield
        if step == self._chosen[-1]:
            with self._meter.paused():
                self._write()

    def close(self) -> None:
        """Write the trace so far, if the run ends within the chosen steps."""
        self._write()
        if self._chosen and not self._traced:
            log.warning("This run took none of the steps of log.profile, so it has no trace.")

    def _write(self) -> None:
        if self._trace is None:
            return
        trace, self._trace = self._trace, None
        trace.stop()
        self._folder.mkdir(exist_ok=True)
        path = self._folder / f"steps-{self._traced[0]}-{self._traced[-1]}.pt.trace.json.gz"
        trace.export_chrome_trace(str(path))
        log.info("Wrote the trace %s", path)
