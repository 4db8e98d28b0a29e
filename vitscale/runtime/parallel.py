"""Runs a function over many jobs in forked processes, with a progress bar."""

import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any, TypeVar

from vitscale.runtime.console import progress_bar
from vitscale.runtime.launcher import cpus_per_rank
from vitscale.runtime.processes import die_with, frozen_for_a_fork

log = logging.getLogger(__name__)

Job = TypeVar("Job")
Result = TypeVar("Result")

_SECONDS_BETWEEN_LINES = 30

_inherited: Any = None  # In a worker, the function and the jobs. A fork needn't pickle them.


def map_with_progress(
    work: Callable[[Job], Result], jobs: Sequence[Job], description: str, workers: int | None = None
) -> list[Result]:
    """Return `work(job)` for each job, computed in processes. The first error cancels the rest."""
    if not jobs:
        return []
    workers = min(workers or cpus_per_rank(), len(jobs))
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, fork, _init_worker, (os.getpid(), work, jobs)) as pool:
        try:
            with frozen_for_a_fork():  # Submitting forks, so it precedes the bar's thread.
                futures = [pool.submit(_run_job, n) for n in range(len(jobs))]
            with progress_bar() as bar:
                finished = bar.track(as_completed(futures), len(jobs), description=description)
                logged_at = -float("inf")
                for done, future in enumerate(finished, start=1):
                    future.result()
                    if bar.disable and time.monotonic() - logged_at > _SECONDS_BETWEEN_LINES:
                        log.info("%s: %d of %d.", description, done, len(jobs))
                        logged_at = time.monotonic()
        finally:
            pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


def _init_worker(parent: int, work: Callable[[Any], Any], jobs: Sequence[Any]) -> None:
    global _inherited
    die_with(parent)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Don't inherit the parent's handler.
    _inherited = work, jobs


def _run_job(number: int) -> Any:
    work, jobs = _inherited
    return work(jobs[number])
