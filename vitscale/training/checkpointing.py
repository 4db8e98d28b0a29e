"""Find and resume a checkpoint, save new ones in the background, and prune old ones."""

import logging
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from vitscale.config import dotted_settings
from vitscale.config.layout import precision_of
from vitscale.config.plugins import objective_class
from vitscale.engine.state import TrainingState
from vitscale.engine.world import World
from vitscale.errors import Failure, Unreachable, UserError, storage_failure
from vitscale.objectives import Objective
from vitscale.store.atomic import set_aside
from vitscale.store.metrics_file import newest_first
from vitscale.store.run_folder import RunFolder
from vitscale.training.changes import check_changes, learned_changes
from vitscale.training.health import Diverged
from vitscale.training.lock import RunLock
from vitscale.training.spec import RunSpec
from vitscale.weights.best import Yardstick
from vitscale.weights.card import Change
from vitscale.weights.checkpoint import (
    BUFFER,
    HEADER,
    PRECISION,
    Checkpoint,
    DamagedCheckpoint,
    Header,
    Health,
    Stored,
    checkpoint_path,
    commit,
    list_checkpoints,
    read_headers,
    step_of,
)
from vitscale.weights.tensor_files import (
    check_listed,
    not_finite,
    read_checked,
    read_mapped,
    stored_kinds,
    write_tensors,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """Where a run starts: at a checkpoint, or with the defaults at step 0."""

    checkpoint: Checkpoint | None = None
    branched_from: str | None = None
    damaged: tuple[Path, ...] = ()  # the newer ones that were passed over
    seconds_checking: float = 0.0
    changes: tuple[Change, ...] = ()  # since the checkpoint
    health: Health = field(default_factory=Health)
    since_best: int = 0  # the evaluations in a row that count against eval.patience

    @classmethod
    def at(cls, checkpoint: Checkpoint, spec: RunSpec, is_own: bool) -> Self:
        """Return the start at `checkpoint`. A branch, a change or a new metric resets patience."""
        header, changes = checkpoint.header, tuple(learned_changes(checkpoint, spec))
        goes_on = is_own and not changes and spec.yardstick.is_like(Yardstick.of_header(header))
        return cls(
            checkpoint,
            header.branched_from if is_own else str(checkpoint.path),
            changes=changes,
            health=header.health.model_copy(deep=True),
            since_best=header.since_best if goes_on else 0,
        )

    @property
    def header(self) -> Header | None:
        return self.checkpoint.header if self.checkpoint else None

    @property
    def step(self) -> int:
        return self.header.step if self.header else 0

    @property
    def may_owe_evaluation(self) -> bool:
        return self.header is not None and self.header.score is None and not self.header.evaluation


def final_step(start: Start, spec: RunSpec) -> int:
    """Return the schedule's last step, unless the run has ended early."""
    patience = spec.config.eval.patience
    return start.step if patience and start.since_best >= patience else spec.schedule.total


def find_start(folder: RunFolder, spec: RunSpec, world: World) -> Start:
    """Choose and verify a checkpoint, changing nothing. All ranks call it together."""
    began = time.monotonic()
    candidates = world.on_first(lambda: _candidates(folder, spec))
    for number, path in enumerate(candidates):
        is_own = path.parent == folder.checkpoints
        try:
            checkpoint = world.on_first(partial(_open_if_compatible, path, folder, spec))
            world.on_all(partial(_verify_part, checkpoint, world))
        except DamagedCheckpoint as damage:
            if not is_own:
                raise
            log.warning("%s It is passed over.", damage.what)
            continue
        # The copy has no open files, since those can't be sent to other ranks.
        start = world.on_first(partial(Start.at, Checkpoint(path, checkpoint.header), spec, is_own))
        damaged, seconds = tuple(candidates[:number]), time.monotonic() - began
        return replace(start, checkpoint=checkpoint, damaged=damaged, seconds_checking=seconds)
    if candidates:
        raise UserError(
            f"All {len(candidates)} checkpoints in {folder.checkpoints} are damaged. "
            "Restore one from a backup, or start again with another --output."
        )
    return Start()


@torch.no_grad()
def load_untrained(checkpoint: Checkpoint, objective: Objective) -> None:
    """Check all the shapes, and load the frozen parameters, which the engine doesn't restore."""
    parameters = objective.saved_parameters()
    if checkpoint.header.shapes != {name: tuple(p.shape) for name, p in parameters.items()}:
        raise UserError(
            f"The model has other tensors than the checkpoint {checkpoint.path}, which no flag can "
            "allow. Undo the change to the model, or start again with another --output."
        )
    for name, parameter in parameters.items():
        if not parameter.requires_grad:
            parameter.copy_(read_mapped(checkpoint, "weights", name))


def resume(
    start: Start, folder: RunFolder, spec: RunSpec, state: TrainingState, world: World
) -> None:
    """Restore `state`, if there is anything to restore. All ranks call it together."""
    began, checkpoint = time.monotonic(), start.checkpoint
    if checkpoint is None:
        return
    read = partial(read_mapped, checkpoint)
    # Muon's state has the names of AdamW's, and another meaning. LAMB's has the same.
    names = {checkpoint.header.all_settings["optim.name"], spec.config.optim.name}
    is_same_optimizer = len(names) == 1 or names == {"adamw", "lamb"}
    is_same_optimizer &= checkpoint.kinds >= set(state.kinds) - {"ema"}

    def stored(name: str) -> list[str]:
        kinds = stored_kinds(checkpoint, name)
        return [kind for kind in kinds if is_same_optimizer or kind in ("weights", "ema")]

    state.restore(read, stored, checkpoint.header.optimizer_steps if is_same_optimizer else 0)
    for name, buffer in state.buffers.items():
        saved = read(BUFFER, name) if name in checkpoint.buffers else None
        if saved is not None and saved.shape == buffer.shape:
            buffer.copy_(saved)
        elif spec.config.checkpoint.allow_changes:
            log.info("The checkpoint has no %s of this shape, so that starts afresh.", name)
        else:
            raise UserError(
                f"The checkpoint {checkpoint.path} has no {name} of this shape. To start that "
                "afresh, add --checkpoint.allow_changes true."
            )
    checkpoint.open_parts.clear()  # An open file would keep its disk space after it is pruned.
    world.on_first(lambda: set_aside("damaged", start.damaged))
    if start.step < final_step(start, spec):  # An earlier final model must not pass for this run's.
        world.on_first(lambda: set_aside("superseded", (folder.model, folder.ema_model)))
    seconds = start.seconds_checking + time.monotonic() - began
    log.info("Resumed from %s in %.1f s.", checkpoint.path, seconds)


def check_resumable(folder: RunFolder, spec: RunSpec) -> None:
    """Raise what `find_start` would, as far as headers can tell, on any kind of device."""
    for path in _candidates(folder, spec):
        try:
            _open_if_compatible(path, folder, spec, knows_device=False)
            return
        except DamagedCheckpoint as damage:
            log.warning("%s", damage.what)


def _candidates(folder: RunFolder, spec: RunSpec) -> list[Path]:
    """Return the checkpoints that the run may start from, newest first."""
    if saved := list_checkpoints(folder.checkpoints):
        return saved[::-1]
    if folder.has_saved.exists():
        raise Unreachable(
            f"The checkpoints that this run saved in {folder.checkpoints} are gone. "
            "Restore them, or start again with another --output."
        )
    if folder.model.exists():
        raise UserError(f"{folder.model} is in the way, and would be overwritten. Change --output.")
    if origin := _branch_origin(spec):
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


def _branch_origin(spec: RunSpec) -> Path | None:
    origin = spec.config.checkpoint.branch_from
    return Path(origin).expanduser().resolve() if origin else None


def _open_if_compatible(
    path: Path, folder: RunFolder, spec: RunSpec, knows_device: bool = True
) -> Checkpoint:
    checkpoint, origin = Checkpoint.open(path), _branch_origin(spec)
    is_own = path.parent == folder.checkpoints
    if is_own and origin and checkpoint.header.branched_from != str(origin):
        raise UserError(
            f"{folder.path} already holds a run that is no branch from {origin}. "
            "Give the branch a new --output."
        )
    possible = {precision_of(spec.config.ds_config, on_gpu) for on_gpu in (False, True)}
    may_be_same = not knows_device and checkpoint.header.inputs.get(PRECISION) in possible
    check_changes(checkpoint, spec, unknown=[PRECISION] if may_be_same else [])
    return checkpoint


def _verify_part(checkpoint: Checkpoint, world: World) -> None:
    """Verify this rank's share of the checkpoint's tensors and files."""
    for name in list(checkpoint.header.shapes)[world.rank :: world.ranks]:
        for kind in stored_kinds(checkpoint, name):
            read_checked(checkpoint, kind, name)
    for name in checkpoint.buffers[world.rank :: world.ranks]:
        read_checked(checkpoint, BUFFER, name)
    for part in sorted(checkpoint.path.glob("part-*.safetensors"))[world.rank :: world.ranks]:
        check_listed(checkpoint, part)


# Writing checkpoints while training goes on.

_UNWANTED = ".partial"  # ends the name of a draft, and of a pruned checkpoint until it is deleted


class Saver:
    """Writes checkpoints in a background thread, tracks the best score, and prunes.

    All ranks call each method together. Only the main thread makes collective calls.
    """

    def __init__(
        self,
        run: RunFolder,
        spec: RunSpec,
        state: TrainingState,
        start: Start,
        shared: dict[str, Stored],  # These tensors are written already, for all checkpoints.
        world: World,
        lock: RunLock,
    ) -> None:
        self.last_began = time.monotonic()
        self._folder = run.checkpoints
        self._marker = run.has_saved
        self._keep = spec.config.checkpoint.keep
        self._state = state
        self._world = world
        self._lock = lock
        self._writers = state.assign_writers()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._in_flight: tuple[Checkpoint, Future[dict[str, Stored]]] | None = None
        self._blocked_seconds = 0.0
        self._attempt = world.on_first(time.time_ns)
        self._yardstick = world.on_first(lambda: spec.yardstick)
        self._patience = spec.config.eval.patience
        self._best_score, kept = world.on_first(self._tidy_up)
        self._milestones = spec.schedule.milestones.union(kept)
        earlier = start.header
        self._since_best = start.since_best
        self._template = Header(
            step=start.step,
            optimizer_steps=0,
            settings=dotted_settings(spec.config),
            presets=spec.config.origins.presets,
            data=world.on_first(lambda: spec.fingerprints),
            scored_sets=world.on_first(lambda: spec.scored_sets),
            scored_on=spec.scored_on,
            card=world.on_first(lambda: spec.card),
            inputs=world.on_first(lambda: spec.inputs),
            result=objective_class(spec.config).result,
            score=None,
            score_name=spec.best_by,
            branched_from=start.branched_from,
            fit=spec.fit,
            warmup=spec.schedule.warmup,
            shapes=state.shapes,
            frozen=state.frozen,
            tensors=shared,
            changes=[*(earlier.changes if earlier else ()), *start.changes],
            files=spec.files if world.is_first else {},
        )
        # This is the newest checkpoint's header. New settings enter it only after a step with them.
        self.header = earlier or self._template

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    @property
    def is_writing(self) -> bool:
        return self._in_flight is not None and not self._in_flight[1].done()

    @property
    def is_out_of_patience(self) -> bool:
        return self._patience is not None and self._since_best >= self._patience

    def judge(self, evaluation: dict[str, float]) -> bool:
        """Return whether this evaluation is the best so far. Call it once for each evaluation."""
        yardstick, best = self._yardstick, self._best_score
        score = yardstick.score_in(evaluation)
        is_best = score is not None and (
            best is None or yardstick.merit(score) > yardstick.merit(best)
        )
        if yardstick.scores_in(evaluation):
            self._since_best = 0 if is_best else self._since_best + 1
        self._best_score = score if is_best else best
        return is_best

    def begin(self, step: int, evaluation: dict[str, float], health: Health) -> None:
        """Copy this rank's shard of the state to the host, and write it in the background."""
        self.finish()
        self.last_began = time.monotonic()
        tensors = {kind: self._state.collect(kind, self._writers) for kind in self._state.kinds}
        buffers = self._state.buffers
        if self._world.is_first:
            tensors[BUFFER] = {n: t.to("cpu", copy=True).contiguous() for n, t in buffers.items()}
        now = {
            "optimizer_steps": self._state.optimizer_steps,
            "health": health.model_copy(deep=True),
            "is_milestone": step in self._milestones,
        }
        self.header = self._template.model_copy(update=now)
        self._note(step, evaluation)
        # The name is unique to this attempt, in case a run that was taken for dead still writes.
        path = self._folder / f".step-{step}.{self._attempt}{_UNWANTED}"
        draft = Checkpoint(
            path, self.header.model_copy(update={"tensors": dict(self.header.tensors)})
        )
        self._in_flight = draft, self._thread.submit(self._write, draft, tensors)
        self._blocked_seconds = time.monotonic() - self.last_began

    def finish(self) -> None:
        """Wait for the save in flight, if there is one, and commit it."""
        if self._in_flight is None:
            return
        (draft, writing), self._in_flight = self._in_flight, None
        try:
            for written in self._world.on_all(writing.result):
                draft.header.tensors.update(written)
            path = self._world.on_first(lambda: self._commit(draft))
        except Failure:
            if self._world.is_first:
                shutil.rmtree(draft.path, ignore_errors=True)
            raise
        log.info(
            "Saved %s in %.1f s, of which copying held training up for %.1f s.",
            path,
            time.monotonic() - self.last_began,
            self._blocked_seconds,
        )

    def add_evaluation(self, step: int, evaluation: dict[str, float]) -> None:
        """Note a late evaluation in the checkpoint of its step, with how it was made."""

        def rewrite() -> None:
            if (path := checkpoint_path(self._folder, step)).exists():
                Checkpoint(path, self.header).write_header()

        now = self._template
        how = {
            name: v for name, v in now.settings.items() if name.startswith(("eval.", "fewshot."))
        }
        update = {"settings": self.header.settings | how, "scored_sets": now.scored_sets}
        self.header = self.header.model_copy(update=update | {"scored_on": now.scored_on})
        self.judge(evaluation)
        self._note(step, evaluation)
        self._world.on_first(rewrite)

    def best(self) -> Checkpoint | None:
        """Return the best committed checkpoint. One rank may call this alone."""
        header = self._yardstick.best_of(read_headers(self._folder).values())
        return Checkpoint(checkpoint_path(self._folder, header.step), header) if header else None

    def _note(self, step: int, evaluation: dict[str, float]) -> None:
        self.header = self.header.model_copy(
            update={
                "step": step,
                "score": self._yardstick.score_in(evaluation),
                "score_name": self._yardstick.metric,
                "evaluation": evaluation,
                "since_best": self._since_best,
            }
        )

    def _write(self, draft: Checkpoint, tensors: dict[str, dict[str, Tensor]]) -> dict[str, Stored]:
        if found := not_finite(tensors["weights"]):
            raise Diverged(f"after step {draft.header.step:,}, {min(found)} is not finite")
        try:
            draft.path.mkdir(parents=True, exist_ok=True)
            return write_tensors(draft.path / f"part-{self._world.rank:05d}.safetensors", tensors)
        except OSError as error:
            raise self._failure(draft, error) from error

    def _commit(self, draft: Checkpoint) -> Path:
        self._lock.check()
        path = checkpoint_path(self._folder, draft.header.step)
        try:
            commit(draft, path)
            self._marker.touch()
        except OSError as error:
            raise self._failure(draft, error) from error
        self._prune()
        return path

    def _prune(self) -> None:
        """Delete all but the newest, the newest healthy, the milestones and the best.

        A checkpoint that can't be read stays, since it may be the best.
        """
        headers = read_headers(self._folder, aloud=False)
        healthy = [step for step, header in headers.items() if header.is_healthy]
        kept = {*list(headers)[-self._keep :], *healthy[-self._keep :], *self._milestones}
        # The best by a metric that the run has used earlier is kept too.
        for yardstick in set(map(Yardstick.of_header, headers.values())):
            if best := yardstick.best_of(headers.values()):
                kept.add(best.step)
        pruned = headers.keys() - kept
        for path in (p for p in list_checkpoints(self._folder) if step_of(p) in pruned):
            # It is renamed first, so that a crash leaves no half-deleted checkpoint.
            unwanted = path.rename(path.with_name(f".{path.name}{_UNWANTED}"))
            self._thread.submit(shutil.rmtree, unwanted, ignore_errors=True)

    def _tidy_up(self) -> tuple[float | None, list[int]]:
        """Delete what a killed run left half done, and return the best score and the milestones."""
        for path in self._folder.glob(f".*{_UNWANTED}"):
            shutil.rmtree(path, ignore_errors=True)
        headers = read_headers(self._folder).values()
        best = self._yardstick.best_of(headers)
        return best.score if best else None, [h.step for h in headers if h.is_milestone]

    def _failure(self, draft: Checkpoint, error: OSError) -> Failure:
        return storage_failure(f"Can't save step {draft.header.step} in {self._folder}", error)
