"""Work on many shards at once."""

import logging
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

from vitscale.console import progress_bar
from vitscale.launcher import cpus_per_rank
from vitscale.processes import die_with

log = logging.getLogger(__name__)


def map_with_progress(
    work: Callable[..., None],
    jobs: Sequence[tuple[Any, ...]],
    description: str,
    workers: int | None = None,
) -> None:
    """Call `work(*job)` for each job, in processes. The first error cancels the rest."""
    if not jobs:
        return
    workers = min(workers or cpus_per_rank(), len(jobs))
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, fork, die_with, (os.getpid(),)) as pool:
        try:
            futures = [pool.submit(work, *job) for job in jobs]  # forks before the bar's thread
            with progress_bar() as bar:
                if bar.disable:
                    log.info("%s: %d to do.", description, len(jobs))
                for future in bar.track(as_completed(futures), len(jobs), description=description):
                    future.result()
        finally:
            pool.shutdown(cancel_futures=True)
