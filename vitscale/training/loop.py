"""The training loop. It serves every objective and every layout."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.data.device import Batch
from vitscale.data.order import keyed_seed
from vitscale.evaluation.accuracy import evaluate
from vitscale.model import DropKey
from vitscale.training.setup import Run, open_run
from vitscale.weights.model_folder import describe_model, save_model

log = logging.getLogger(__name__)


def pretrain(config: Config) -> Path:
    """Train on this rank, together with the others. Returns the run folder."""
    with open_run(config) as run:
        train(run)
        _save_final_model(run)
    return run.folder.path


def train(run: Run) -> None:
    config, schedule = run.plan.config, run.plan.schedule
    batches = iter(run.loader)
    for done in run.steps:
        step, lr = done + 1, schedule.lr(done)
        loss = _accumulate_gradients(run, done, batches)
        grad_norm = run.engine.update(lr)

        run.meter.add(step, lr, loss, grad_norm)
        if schedule.is_due(config.log.every, step):
            run.meter.report()
        if run.val_loader and schedule.is_due(config.eval.every, step):
            with run.meter.paused():
                run.records.write(step, evaluate(run.engine, run.val_loader))


def _accumulate_gradients(run: Run, done: int, batches: Iterator[Batch]) -> Tensor:
    """Forward and backward over this rank's share of one global batch. Returns its mean loss."""
    config, losses = run.plan.config, []
    for micro_step in range(run.share.accumulation):
        batch = next(batches)
        if done == micro_step == 0:
            run.records.show_samples(batch.images, config.data)
        seed = config.train.seed
        _seed_dropout(
            run.world.device, keyed_seed("dropout", seed, done, run.world.rank, micro_step)
        )
        scores = run.engine(batch, DropKey(seed, done, run.share.first_position(micro_step)))
        loss = scores.losses.mean()
        run.engine.backward(loss)
        losses.append(loss.detach())
    return torch.stack(losses).mean()


def _seed_dropout(device: torch.device, seed: int) -> None:
    """Only this device's generator: torch.manual_seed visits every backend, which is slow."""
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    else:
        torch.default_generator.manual_seed(seed)


def _save_final_model(run: Run) -> None:
    weights = run.engine.gather_weights()
    if run.world.is_first:
        weights = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
        card = describe_model(run.plan.config, run.plan.train.class_names)
        save_model(run.folder.model, weights, card)
    log.info("Finished. The final weights are in %s", run.folder.model)
