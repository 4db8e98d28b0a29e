"""The training loop. It serves every objective and every layout."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.config.phases import Phase
from vitscale.data.device import Batch
from vitscale.data.order import keyed_seed
from vitscale.model import DropKey
from vitscale.objectives import Scores
from vitscale.training.setup import Run, open_run
from vitscale.training.validation import validate
from vitscale.weights.model_folder import save_model
from vitscale.weights.source import model_part

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    folder: Path
    # A run is `stopped` by its user, and `interrupted` by a signal.
    ending: Literal["finished", "stopped", "interrupted"]


def pretrain(config: Config) -> Outcome:
    """Train or fine-tune on this rank, with the others, from wherever the run has got to."""
    with open_run(config) as run:
        step = train(run)
        if step == run.plan.schedule.total and not run.consensus.stopping:
            _save_final_models(run)
            return Outcome(run.folder.path, "finished")
        return _report_stop(run, step)


def train(run: Run) -> int:
    """Returns the last step taken. A checkpoint of it is then whole."""
    config, schedule = run.plan.config, run.plan.schedule
    consensus, saver = run.consensus, run.saver
    step = run.start.step
    if run.start.may_owe_evaluation and (evaluation := validate(run, step)):
        saver.add_evaluation(step, evaluation)

    batches = iter(run.loader)
    while step < run.last_step and not consensus.stopping:
        lr, phase = schedule.lr(step), schedule.phase(step)
        if step in (run.start.step, phase.steps.start) and len(schedule.phases) > 1:
            _enter(run, phase)
        reports = schedule.is_due(config.log.every, step + 1) or step == phase.steps[-1]
        with run.profiler.watching(step + 1), run.meter.split.step(is_reported=reports):
            loss = _accumulate_gradients(run, step, batches)
            consensus.propose()
            grad_norm = run.engine.update(lr)
            consensus.agree()
        run.watchdog.progress()
        step += 1

        run.meter.add(step, lr, loss, grad_norm)
        if reports:
            run.meter.report()
        evaluation = validate(run, step)
        is_last = step == run.last_step or consensus.stopping
        is_due = consensus.time_to_save or schedule.is_due(config.checkpoint.every, step)
        if is_last or is_due or step in schedule.milestones or saver.is_best(evaluation):
            run.meter.report(only_skipped=True)
            run.records.flush()
            saver.begin(step, evaluation)
    consensus.close()
    saver.finish()
    return step


def _enter(run: Run, phase: Phase) -> None:
    """The loader knows the image size by the step, and the model by the images."""
    log.info("Steps %d to %d: %s.", phase.steps.start + 1, phase.steps.stop, phase.words)
    run.objective.model.patch_dropout = phase.config.model.patch_dropout
    run.watchdog.expect_a_slow_step()
    if run.engine.graphs:
        run.engine.graphs.discard()


def _accumulate_gradients(run: Run, done: int, batches: Iterator[Batch]) -> Tensor:
    """Forward and backward over this rank's share of one global batch. Returns its mean loss."""
    config, rank, losses = run.plan.config, run.world.rank, []
    seed = config.train.seed
    for micro_step in range(run.share.accumulation):
        batch = next(batches)
        run.bad_images.add(done + 1, batch.bad)
        _seed_dropout(run.world.device, keyed_seed("dropout", seed, done, rank, micro_step))
        key = DropKey(seed, done, run.share.first_position(micro_step))
        scores = run.engine(batch, key)
        if micro_step == 0 and run.world.is_first:
            _show_pictures(run, batch, key, scores)
        loss = scores.losses.mean()
        run.engine.backward(loss)
        losses.append(loss.detach())
        run.meter.split.end_micro_step()
    return torch.stack(losses).mean()


def _show_pictures(run: Run, batch: Batch, key: DropKey, scores: Scores) -> None:
    config, step = run.plan.config, key.step + 1
    if step == 1:
        run.records.show("augmented_samples", 0, batch.images, config.data)
    if step == 1 or run.plan.schedule.is_due(config.eval.every, step):
        pictures = run.objective.illustrate(batch, key, scores)
        if pictures is not None:
            run.records.show("reconstructions", step, pictures, config.data)


def _seed_dropout(device: torch.device, seed: int) -> None:
    """Only this device's generator: torch.manual_seed visits every backend, which is slow."""
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def _report_stop(run: Run, step: int) -> Outcome:
    folder, consensus = run.folder, run.consensus
    is_interrupted = consensus.signalled and not consensus.asked_to_stop
    cause = "a signal" if is_interrupted else "train.stop_at"
    if consensus.asked_to_stop:
        cause = f"the file {folder.stop_file.name}"
        run.world.on_first(lambda: folder.stop_file.unlink(missing_ok=True))
    log.info("Stopped after step %d by %s. --output %s resumes it.", step, cause, folder.path)
    return Outcome(folder.path, "interrupted" if is_interrupted else "stopped")


def _save_final_models(run: Run) -> None:
    state, header = run.engine.state, run.saver.header
    # `model` is last, so that it marks a finished run.
    for kind, folder in ("ema", run.folder.ema_model), ("weights", run.folder.model):
        if kind in state.kinds:
            weights = model_part(state.collect(kind, dict.fromkeys(state.shapes, 0)))
            run.world.on_first(partial(save_model, folder, weights, header.card_of(kind)))
    log.info("Finished. The final weights are in %s", run.folder.model)
