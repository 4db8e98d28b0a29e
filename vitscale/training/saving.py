"""Writing checkpoints while training goes on."""

import logging
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from torch import Tensor

from vitscale.config import dotted_settings
from vitscale.engine.state import TrainingState
from vitscale.engine.world import World
from vitscale.errors import Failure, storage_failure
from vitscale.training.folder import RunFolder
from vitscale.training.lock import RunLock
from vitscale.training.plan import Plan
from vitscale.training.resuming import Start
from vitscale.weights.card import describe_model
from vitscale.weights.checkpoint import (
    Checkpoint,
    Header,
    Stored,
    checkpoint_path,
    commit,
    list_checkpoints,
    read_milestones,
    read_scores,
    step_of,
)
from vitscale.weights.checkpoint_tensors import write_tensors

log = logging.getLogger(__name__)

_UNWANTED = ".partial"  # ends the name of a draft, and of a pruned checkpoint until it is deleted


class Saver:
    """All ranks call each method together. Only the main thread makes collectives."""

    def __init__(
        self,
        run: RunFolder,
        plan: Plan,
        state: TrainingState,
        start: Start,
        world: World,
        lock: RunLock,
    ) -> None:
        self.last_began = time.monotonic()
        self._folder = run.checkpoints
        self._marker = run.has_saved
        self._keep = plan.config.checkpoint.keep
        self._state = state
        self._world = world
        self._lock = lock
        self._writers = state.share_out()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._in_flight: tuple[Checkpoint, Future[dict[str, Stored]]] | None = None
        self._blocked_seconds = 0.0
        self._attempt = world.on_first(time.time_ns)
        self._scores = world.on_first(self._tidy_up)
        kept = world.on_first(lambda: read_milestones(self._folder))
        self._milestones = plan.schedule.milestones.union(kept)
        evaluation = start.checkpoint.header.evaluation if start.checkpoint else {}
        self.header = Header(  # the newest checkpoint's, but for its tensors
            step=start.step,
            optimizer_steps=0,
            settings=dotted_settings(plan.config),
            data=world.on_first(lambda: plan.fingerprints),
            card=describe_model(plan.config, plan.class_names),
            score=None,
            evaluation=evaluation,
            branched_from=start.branched_from,
            fit=plan.fit,
            warmup=plan.schedule.warmup,
            shapes=state.shapes,
            frozen=state.frozen,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    @property
    def is_writing(self) -> bool:
        return self._in_flight is not None and not self._in_flight[1].done()

    def is_best(self, evaluation: dict[str, float]) -> bool:
        score = _score(evaluation)
        return score is not None and all(score > earlier for earlier in self._scores.values())

    def begin(self, step: int, evaluation: dict[str, float]) -> None:
        """Copy this rank's share of the state to the host, and write it in the background."""
        self.finish()
        self.last_began = time.monotonic()
        tensors = {kind: self._state.collect(kind, self._writers) for kind in self._state.kinds}
        self._note(step, evaluation)
        now = {"optimizer_steps": self._state.optimizer_steps, "tensors": {}}
        now["is_milestone"] = step in self._milestones
        # The name is this run's own, in case one that was taken for dead still writes.
        path = self._folder / f".step-{step}.{self._attempt}{_UNWANTED}"
        draft = Checkpoint(path, self.header.model_copy(update=now))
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
        """Note a late evaluation in the checkpoint of its step."""

        def rewrite() -> None:
            if (path := checkpoint_path(self._folder, step)).exists():
                checkpoint = Checkpoint.open(path)
                checkpoint.header.score = self.header.score
                checkpoint.header.evaluation = self.header.evaluation
                checkpoint.write_header()

        self._note(step, evaluation)
        self._world.on_first(rewrite)

    def _note(self, step: int, evaluation: dict[str, float]) -> None:
        score = _score(evaluation)
        self.header = self.header.model_copy(
            update={"step": step, "score": score, "evaluation": evaluation}
        )
        if score is not None:
            self._scores[step] = score

    def _write(self, draft: Checkpoint, tensors: dict[str, dict[str, Tensor]]) -> dict[str, Stored]:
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
        existing = list_checkpoints(self._folder)
        scored = [path for path in existing if step_of(path) in self._scores]
        best = max(scored, key=lambda path: self._scores[step_of(path)], default=None)
        for path in existing[: -self._keep]:
            if path != best and step_of(path) not in self._milestones:
                # Renamed first, so that a crash leaves no half-deleted checkpoint.
                unwanted = path.rename(path.with_name(f".{path.name}{_UNWANTED}"))
                self._thread.submit(shutil.rmtree, unwanted, ignore_errors=True)

    def _tidy_up(self) -> dict[int, float]:
        """Delete what a killed run left half done. Returns the scores of what it left whole."""
        for path in self._folder.glob(f".*{_UNWANTED}"):
            shutil.rmtree(path, ignore_errors=True)
        return read_scores(self._folder)

    def _failure(self, draft: Checkpoint, error: OSError) -> Failure:
        return storage_failure(f"Can't save step {draft.header.step} in {self._folder}", error)


def _score(evaluation: dict[str, float]) -> float | None:
    """Top-1: the EMA's, if that is higher."""
    return max((evaluation[n] for n in ("val_top1", "ema_top1") if n in evaluation), default=None)
