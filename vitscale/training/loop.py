"""The training loop. It serves every objective and every layout."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.config.phases import Phase
from vitscale.data.sample import Batch
from vitscale.errors import Damaged, UserError
from vitscale.model import RandomKey
from vitscale.objectives import Scores
from vitscale.rng import keyed_seed
from vitscale.store.atomic import set_aside
from vitscale.store.metrics_file import latest_metrics
from vitscale.store.run_folder import RunInfo
from vitscale.training.diagnostics import DiagnosticImages, diagnose, log_largest
from vitscale.training.health import Diverged
from vitscale.training.metrics import checked_metric_name
from vitscale.training.setup import Run, open_run
from vitscale.training.validation import require_best_by, validate
from vitscale.weights.card import ModelCard
from vitscale.weights.checkpoint import Checkpoint, checkpoint_path
from vitscale.weights.sources import Tensors, checkpoint_source, in_own_units, model_part
from vitscale.weights.tensor_files import not_finite, read_terms, read_weights, write_model

log = logging.getLogger(__name__)

# A run is `stopped` by its user, and `interrupted` by a signal.
Ending = Literal["finished", "stopped", "interrupted"]


@dataclass(frozen=True)
class Outcome:
    folder: Path
    ending: Ending
    metrics: dict[str, Any]  # It has each metric's latest value in metrics.jsonl.


def pretrain(config: Config, owns_process: bool = True) -> Outcome:
    """Train or fine-tune, from the run's last checkpoint if any. All ranks call it together.

    Unless it `owns_process`, as a command does, it leaves the signal handlers as it found them.
    """
    with open_run(config, owns_process) as run:
        step = train(run)
        ending: Ending = "finished"
        is_over = step == run.spec.schedule.total or run.saver.is_out_of_patience
        if is_over and not run.consensus.stopping:
            _note_early_end(run, step)
            _save_final_models(run)
        else:
            ending = _report_stop(run, step)
        metrics = run.world.on_first(lambda: latest_metrics(run.folder.metrics))
        return Outcome(run.folder.path, ending, metrics)


def train(run: Run) -> int:
    """Take the steps, and return the last one. Its checkpoint is complete by then."""
    config, schedule = run.spec.config, run.spec.schedule
    consensus, saver, monitor = run.consensus, run.saver, run.monitor
    step = run.start.step
    # A plug-in's metrics are known only once it has run, so find out now if eval.best_by is one.
    if run.spec.may_lack_best_by and step < run.last_step:
        require_best_by(run)
    if run.start.may_owe_evaluation:  # The run may have been stopped during this step's evaluation.
        evaluation = validate(run, step)
        if evaluation and not run.start.changes:  # Under other settings, it isn't the checkpoint's.
            saver.add_evaluation(step, evaluation)

    batches, run.records.progress.activity = iter(run.loader), "taking the first step"
    while step < run.last_step and not (consensus.stopping or saver.is_out_of_patience):
        done, step = step, step + 1  # Steps count from 1, and `done` of them come before this one.
        lr, phase = schedule.lr(done), schedule.phase(done)
        if done in (run.start.step, phase.steps.start) and len(schedule.phases) > 1:
            _enter_phase(run, phase, done)
        follows_a_spike, monitor.wants_diagnosis = monitor.wants_diagnosis, False
        diagnoses = follows_a_spike or schedule.recurs_at(config.log.diagnostics, step)
        images = DiagnosticImages() if diagnoses else None
        reports = diagnoses or schedule.is_due(run.meter.every, step) or step == phase.steps.stop
        with run.profiler.watching(step), run.meter.split.step(is_reported=reports):
            results, completions = _accumulate_gradients(run, done, batches, images)
            # The ranks vote on whether to stop or save, so that all act after the same step. The
            # votes travel while the update runs.
            consensus.propose()
            if images:
                run.engine.optimizer.measure_next_update()
            run.engine.before_update(step)
            grad_norm = run.engine.update(lr)
            run.engine.after_update(step, grad_norm)
            consensus.agree()
        run.watchdog.progress()
        run.self_check.after_step(step)

        run.meter.add(step, lr, results | {"grad_norm": grad_norm})
        if reports:
            diagnosis = _diagnose(run, step, images, grad_norm, follows_a_spike) if images else {}
            run.meter.report(diagnosis=diagnosis)
        if completions and config.log.sinks and schedule.is_due(config.eval.every, step):
            _show_completions(run, step, completions)
        try:
            evaluation = validate(run, step)
        except UserError:  # The validation data is at fault, so the training is worth keeping.
            _save(run, step, {}, is_last=True)
            saver.finish()
            raise
        is_best = saver.judge(evaluation)
        is_last = step == run.last_step or consensus.stopping or saver.is_out_of_patience
        is_due = consensus.time_to_save or schedule.is_due(config.checkpoint.every, step)
        if is_last or is_due or is_best or step in schedule.milestones:
            _save(run, step, evaluation, is_last)
    consensus.close()
    saver.finish()
    return step


def _save(run: Run, step: int, evaluation: dict[str, float], is_last: bool) -> None:
    run.meter.report(only_skipped=True)
    run.records.progress.activity = "saving"
    run.records.flush()
    if not run.consensus.stopping:  # A pre-empted job has no time for this check.
        run.data_watch.check(is_last)
    run.self_check.before_save(step)
    run.saver.begin(step, evaluation, run.monitor.health)


def _enter_phase(run: Run, phase: Phase, done: int) -> None:
    """Start a phase. The loader and the model follow the image size without being told."""
    log.info("Steps %d to %d: %s.", phase.steps.start + 1, phase.steps.stop, phase.words)
    run.objective.model.patch_dropout = phase.config.model.patch_dropout
    if done == phase.steps.start:
        run.monitor.expect_another_loss()
    run.watchdog.expect_a_slow_step()
    run.self_check.expect_other_shapes()


def _accumulate_gradients(
    run: Run, done: int, batches: Iterator[Batch], images: DiagnosticImages | None
) -> tuple[dict[str, Tensor], Callable[[], Tensor] | None]:
    """Run forward and backward over this rank's batch.

    Return its mean loss and metrics, and the first micro-batch's `Scores.completions`.
    """
    config, rank, means = run.spec.config, run.world.rank, defaultdict(list)
    seed, completions = config.train.seed, None
    firsts = map(run.batch_shard.first_position, range(run.batch_shard.accumulation))
    inputs: Iterable[tuple[Batch, RandomKey]]
    inputs = ((next(batches), RandomKey(seed, done, first)) for first in firsts)
    inputs = run.self_check.before_step(done, inputs)
    if run.engine.prepares:  # The word "preview" is part of the seed, so resumed runs rely on it.
        _seed_generator(run.world.device, keyed_seed("preview", seed, done, rank))
        inputs = run.engine.prepare(inputs)
    for micro_step, (batch, key) in enumerate(inputs):
        run.bad_images.add(done + 1, batch.bad)
        _seed_generator(run.world.device, keyed_seed("dropout", seed, done, rank, micro_step))
        if images:
            images.add(batch, key.first)
        scores = run.engine(batch, key)
        if micro_step == 0 and run.world.is_first:
            _show_pictures(run, done + 1, batch, scores)
        completions = completions or scores.completions
        loss = scores.losses.mean()
        run.engine.backward(loss)
        means["loss"].append(loss.detach())
        for name, values in scores.metrics.items():
            means[checked_metric_name(name)].append(values.detach().float().mean())
        run.meter.split.end_micro_step()
    return {name: torch.stack(each).mean() for name, each in means.items()}, completions


def _diagnose(
    run: Run, step: int, images: DiagnosticImages, grad_norm: Tensor, logs_largest: bool
) -> dict[str, float]:
    with run.meter.paused():
        metrics = diagnose(run.engine, images, grad_norm)
    if logs_largest:
        log_largest(step, metrics)
    return metrics


def _show_pictures(run: Run, step: int, batch: Batch, scores: Scores) -> None:
    config = run.spec.config
    if step == 1:
        run.records.show("augmented_samples", 0, batch.images, config.data)
    if scores.pictures and (step == 1 or run.spec.schedule.is_due(config.eval.every, step)):
        run.records.show("reconstructions", step, scores.pictures(), config.data)


def _show_completions(run: Run, step: int, completions: Callable[[], Tensor]) -> None:
    if run.consensus.stopping:
        return
    run.engine.train(False)
    with run.meter.paused(), torch.no_grad():
        images = run.engine(completions)
    run.engine.train(True)
    run.watchdog.progress()
    if run.world.is_first:
        run.records.show("completions", step, images.float(), run.spec.config.data)


def _seed_generator(device: torch.device, seed: int) -> None:
    """Seed this device's generator for a plug-in's own draws. torch.manual_seed would be slow."""
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def _report_stop(run: Run, step: int) -> Ending:
    folder, consensus = run.folder, run.consensus
    is_interrupted = consensus.signalled and not consensus.asked_to_stop
    cause = "a signal" if is_interrupted else "train.stop_at"
    if consensus.asked_to_stop:
        cause = f"the file {folder.stop_file.name}"
        run.world.on_first(lambda: folder.stop_file.unlink(missing_ok=True))
    log.info("Stopped after step %d by %s. --output %s resumes it.", step, cause, folder.path)
    return "interrupted" if is_interrupted else "stopped"


def _note_early_end(run: Run, step: int) -> None:
    def shorten(info: Path = run.folder.info) -> None:
        RunInfo.read(info).model_copy(update={"total_steps": step}).write(info)

    if step < run.spec.schedule.total:
        run.world.on_first(shorten)
        log.info(
            "Ended early, after step %d: %s was no better in %d evaluations. The best is kept.",
            step,
            run.spec.best_by,
            run.saver.header.since_best,
        )


def _save_final_models(run: Run) -> None:
    """Write the last step's weights or, if eval.patience has ended the run, the best ones."""
    state, header = run.engine.state, run.saver.header
    run.monitor.check_end(header.step)
    best = run.world.on_first(run.saver.best) if run.saver.is_out_of_patience else None
    last = None
    if header.card.lora:  # Only the checkpoints have the frozen weights in fp32.
        path = checkpoint_path(run.folder.checkpoints, header.step)
        last = run.world.on_first(partial(Checkpoint.open, path))
    has_average = (best.header if best else header).settings.get("optim.ema")
    # `model` is last, so that it marks a finished run.
    for kind, folder in ("ema", run.folder.ema_model), ("weights", run.folder.model):
        if kind == "ema" and not (has_average and kind in (best or state).kinds):
            continue
        if stored := best or last:
            run.world.on_first(partial(_write_from, stored, kind, folder))
            continue
        names = (name for name in state.shapes if name.startswith(f"{header.result}."))
        weights = model_part(state.collect(kind, dict.fromkeys(names, 0)), header.result)
        weights = in_own_units(weights, header.settings)
        run.world.on_first(partial(_write_once, folder, weights, header.card_of(kind)))
    log.info("Finished. The final weights are in %s", run.folder.model)


def _write_from(checkpoint: Checkpoint, kind: str, folder: Path) -> None:
    source = checkpoint_source(checkpoint, ema=kind == "ema")
    _write_once(folder, source.read(), checkpoint.header.card_of(kind), source.read_terms())


def _write_once(
    folder: Path, weights: Tensors, card: ModelCard, terms: Tensors | None = None
) -> None:
    """Write a model folder. One that has these weights already stays, with any edited card."""
    if found := not_finite(weights):
        raise Diverged(f"at its end, {min(found)} is not finite")
    if folder.exists():
        try:
            stored, _ = read_weights(folder), read_terms(folder)
            if stored.keys() == weights.keys() and all(stored[n].equal(weights[n]) for n in stored):
                return
            reason = "superseded"
        except Damaged:
            reason = "damaged"
        log.warning("%s is %s. It is set aside, and written again.", folder, reason)
        set_aside(reason, [folder])
    write_model(folder, weights, card, terms=terms)
