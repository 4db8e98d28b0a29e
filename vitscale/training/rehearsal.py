"""Find what would stop a run before its first step, as far as that shows without its devices."""

import logging
import os
from pathlib import Path

from vitscale.config import Config
from vitscale.config.layout import derive_layout
from vitscale.data.problems import Problem
from vitscale.data.sets.dataset import Dataset
from vitscale.engine.world import device_type
from vitscale.errors import UserError
from vitscale.store.run_folder import RunFolder
from vitscale.training.checkpointing import check_resumable
from vitscale.training.initial_weights import open_initial_weights
from vitscale.training.lock import refuse_if_held
from vitscale.training.spec import make_spec


def rehearse(
    config: Config, ranks: int, sets: tuple[Dataset, Dataset | None] | None
) -> list[Problem]:
    """Return the warnings and the error that a run's start gives.

    No `sets` checks only the layout.
    """
    problems: list[Problem] = []

    class Collecting(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            problems.append(Problem(record.getMessage(), stops_training=False))

    logger = logging.getLogger("vitscale")
    handlers, logger.handlers = logger.handlers, [Collecting(logging.WARNING)]
    try:
        if sets is None:
            derive_layout(config, ranks, device_type() == "cuda")
        else:
            _start(config, ranks, sets)
    except UserError as error:
        problems.append(Problem(str(error)))
    finally:
        logger.handlers = handlers
    return problems


def _start(config: Config, ranks: int, sets: tuple[Dataset, Dataset | None]) -> None:
    spec = make_spec(config, ranks, device_type() == "cuda", sets=sets)
    if config.init:
        hints = config.model.model_dump()
        open_initial_weights(config.init, config.init_ema, config.output, hints).tensors()
    run = RunFolder(Path(config.output or "runs/NEW").expanduser().absolute())
    nearest = next(path for path in (run.path, *run.path.parents) if os.path.lexists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"Can't make the run folder: {nearest} is not a writable folder.")
    run.refuse_foreign_files()
    refuse_if_held(run.lock)
    check_resumable(run, spec)
    spec.check_data()
