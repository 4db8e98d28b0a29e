"""Where a run starts: its newest whole checkpoint, the one it branches from, or nothing."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from torch import nn

from vitscale.engine.state import TrainingState
from vitscale.engine.world import World
from vitscale.errors import Unreachable, UserError
from vitscale.training.changes import check_changes
from vitscale.training.folder import RunFolder
from vitscale.training.metrics_file import newest_first
from vitscale.training.plan import Plan
from vitscale.weights.checkpoint import HEADER, Checkpoint, DamagedCheckpoint, list_checkpoints
from vitscale.weights.checkpoint_tensors import read_checked, read_mapped, stored_kinds

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None = None
    branched_from: str | None = None
    damaged: tuple[Path, ...] = ()  # the newer ones that were passed over
    seconds_checking: float = 0.0

    @property
    def step(self) -> int:
        return self.checkpoint.header.step if self.checkpoint else 0

    @property
    def may_owe_evaluation(self) -> bool:
        header = self.checkpoint.header if self.checkpoint else None
        return header is not None and header.score is None and not header.evaluation


def find_start(folder: RunFolder, plan: Plan, world: World) -> Start:
    """Choose and verify a checkpoint, changing nothing. All ranks call it together."""
    began = time.monotonic()
    candidates = world.on_first(lambda: _candidates(folder, plan))
    for number, path in enumerate(candidates):
        is_own = path.parent == folder.checkpoints
        try:
            checkpoint = world.on_first(partial(_open_if_compatible, path, folder, plan))
            world.on_all(partial(_verify_share, checkpoint, world))
        except DamagedCheckpoint as damage:
            if not is_own:
                raise
            log.warning("%s It is passed over.", damage)
            continue
        origin = checkpoint.header.branched_from if is_own else str(path)
        return Start(checkpoint, origin, tuple(candidates[:number]), time.monotonic() - began)
    if candidates:
        raise UserError(
            f"All {len(candidates)} checkpoints in {folder.checkpoints} are damaged. "
            "Restore one from a backup, or start again with another --output."
        )
    return Start()


def load_frozen(checkpoint: Checkpoint, objective: nn.Module) -> None:
    """Before the engine is made, which has no say over them. Checks all the shapes too."""
    parameters = dict(objective.named_parameters())
    if checkpoint.header.shapes != {name: tuple(p.shape) for name, p in parameters.items()}:
        raise UserError(
            f"The model has other tensors than the checkpoint {checkpoint.path}, which no flag can "
            "allow. Undo the change to the model, or start again with another --output."
        )
    for name, parameter in parameters.items():
        if not parameter.requires_grad:
            parameter.copy_(read_mapped(checkpoint, "weights", name))


def resume(start: Start, folder: RunFolder, plan: Plan, state: TrainingState, world: World) -> None:
    """Restore `state`, if there is anything to restore. All ranks call it together."""
    began, checkpoint = time.monotonic(), start.checkpoint
    if checkpoint is None:
        return
    read, stored = partial(read_mapped, checkpoint), partial(stored_kinds, checkpoint)
    state.restore(read, stored, checkpoint.header.optimizer_steps)
    world.on_first(lambda: _set_aside("damaged", start.damaged))
    if start.step < plan.schedule.total:  # an earlier end's weights must not pass for the run's
        world.on_first(lambda: _set_aside("superseded", (folder.model, folder.ema_model)))
    seconds = start.seconds_checking + time.monotonic() - began
    log.info("Resumed from %s in %.1f s.", checkpoint.path, seconds)


def check_resumable(folder: RunFolder, plan: Plan) -> None:
    """Raise what `find_start` would, as far as headers can tell."""
    for path in _candidates(folder, plan):
        try:
            _open_if_compatible(path, folder, plan)
            return
        except DamagedCheckpoint as damage:
            log.warning("%s", damage)


def _candidates(folder: RunFolder, plan: Plan) -> list[Path]:
    if own := list_checkpoints(folder.checkpoints):
        return own[::-1]
    if folder.has_saved.exists():
        raise Unreachable(
            f"The checkpoints that this run saved in {folder.checkpoints} are gone. "
            "Restore them, or start again with another --output."
        )
    if folder.model.exists():
        raise UserError(f"{folder.model} is in the way, and would be overwritten. Change --output.")
    if origin := _branch_origin(plan):
        if not (origin / HEADER).is_file():
            raise UserError(
                f"No checkpoint at {origin}. Give one like RUN/checkpoints/step-00001000."
            )
        return [origin]
    if last := next((line for _, line in newest_first(folder.metrics)), None):
        log.warning(
            "An earlier run here reached step %d but left no checkpoint. Starting from step 0.",
            last["step"],
        )
    return []


def _branch_origin(plan: Plan) -> Path | None:
    origin = plan.config.checkpoint.branch_from
    return Path(origin).expanduser().resolve() if origin else None


def _open_if_compatible(path: Path, folder: RunFolder, plan: Plan) -> Checkpoint:
    checkpoint, origin = Checkpoint.open(path), _branch_origin(plan)
    is_own = path.parent == folder.checkpoints
    if is_own and origin and checkpoint.header.branched_from != str(origin):
        raise UserError(
            f"{folder.path} already holds a run that is no branch from {origin}. "
            "Give the branch a new --output."
        )
    check_changes(checkpoint, plan)
    return checkpoint


def _verify_share(checkpoint: Checkpoint, world: World) -> None:
    for name in list(checkpoint.header.shapes)[world.rank :: world.ranks]:
        for kind in stored_kinds(checkpoint, name):
            read_checked(checkpoint, kind, name)


def _set_aside(reason: str, paths: tuple[Path, ...]) -> None:
    """Out of the way of what will replace each, but not deleted."""
    for path in filter(Path.exists, paths):
        path.rename(path.with_name(f"{reason}-{path.name}-{time.time_ns()}"))
