"""Shows log lines, progress bars and errors to the user, from one rank."""

import io
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from rich import progress
from rich.console import Console

from vitscale.credentials import redact
from vitscale.errors import Failure
from vitscale.runtime.launcher import placement

_SECONDS_FOR_RANK_0 = 15


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # sys.stdout is looked up each time: a live progress bar swaps it to print above itself.
        print(prefix + redact(record.getMessage()), file=sys.stdout, flush=True)


def show_log() -> None:
    """Print the package's log on rank 0."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that can't be encoded mustn't end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("vitscale")
    logger.handlers = [_LineHandler() if placement().rank == 0 else logging.NullHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


@contextmanager
def showing_log() -> Iterator[None]:
    """Print the log during a call from Python, unless the caller has set up logging."""
    logger = logging.getLogger("vitscale")
    if logger.hasHandlers():
        yield
        return
    level, propagates = logger.level, logger.propagate
    show_log()
    try:
        yield
    finally:
        logger.handlers, logger.propagate = [], propagates
        logger.setLevel(level)


def progress_bar() -> progress.Progress:
    """Return a progress bar. It draws only on rank 0's terminal, and elsewhere `disable` is set."""
    console = Console(markup=False, highlight=False)
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        speed_estimate_period=600,  # It must hold several steps, or there is no time left to show.
        disable=placement().rank != 0 or not console.is_terminal,
    )


def exit_with(failure: Failure) -> NoReturn:
    """Print the failure's message, and exit with its status."""
    rank = placement().rank
    if rank:
        # Most failures hit all ranks. Wait for rank 0 to report it, and the launcher to end us.
        time.sleep(_SECONDS_FOR_RANK_0)
    print(f"error{f' on rank {rank}' if rank else ''}: {failure}", file=sys.stderr, flush=True)
    sys.exit(failure.exit_status)
