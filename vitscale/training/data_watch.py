"""Noticing that the data's files change while a run reads them."""

import logging
import time

from vitscale.data.problems import Problem, first_few
from vitscale.engine.world import World
from vitscale.errors import Fault
from vitscale.training.spec import RunSpec

log = logging.getLogger(__name__)

_MAX_TIME_SHARE = 0.005  # The checks take at most this fraction of the run's time.


class DataWatch:
    def __init__(self, spec: RunSpec, world: World) -> None:
        self._sets = list(spec.sets.values())
        self._world = world
        self._warned: set[Problem] = set()
        self._next = 0.0

    def check(self, is_last: bool) -> None:
        """Raise if the files have changed. All ranks call it before a checkpoint is saved."""
        self._world.on_first(lambda: self._check(is_last))

    def _check(self, is_last: bool) -> None:
        if (began := time.monotonic()) < self._next and not is_last:
            return
        found = [problem for samples in self._sets for problem in samples.changes()]
        if fatal := [problem for problem in found if problem.stops_training]:
            raise Fault("\n".join(first_few(fatal)))
        for line in first_few([problem for problem in found if problem not in self._warned]):
            log.warning("%s", line)
        self._warned.update(found)
        self._next = began + (time.monotonic() - began) / _MAX_TIME_SHARE
