"""From a config to a run that is ready for its first step."""

import errno
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from vitscale.config import Config, to_yaml
from vitscale.config.duration import to_seconds
from vitscale.data.batches import EvalBatches, Share, TrainBatches
from vitscale.data.loader import Loader
from vitscale.engine.engine import Engine
from vitscale.engine.world import World, device_type, join_world
from vitscale.errors import Failure, Fault, UserError
from vitscale.files import write_text
from vitscale.launcher import placement
from vitscale.model.attention import kernel_in_use
from vitscale.objectives import create_objective
from vitscale.training.consensus import Consensus
from vitscale.training.folder import Extent, RunFolder
from vitscale.training.lock import RunLock
from vitscale.training.meter import Meter
from vitscale.training.plan import Plan, make_plan
from vitscale.training.records import Records
from vitscale.training.resuming import Start, resume
from vitscale.training.saving import Saver
from vitscale.training.signals import listening
from vitscale.training.watchdog import Watchdog

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    plan: Plan
    world: World
    share: Share
    folder: RunFolder
    engine: Engine
    start: Start
    last_step: int
    loader: Loader
    val_loader: Loader | None
    records: Records
    meter: Meter
    saver: Saver
    consensus: Consensus
    watchdog: Watchdog


@contextmanager
def open_run(config: Config) -> Iterator[Run]:
    if config.train.deterministic:
        _select_deterministic_kernels()
    plan = make_plan(config, placement().ranks, on_gpu=device_type() == "cuda")
    config, layout, total = plan.config, plan.layout, plan.schedule.total

    with ExitStack() as stack:
        enter = stack.enter_context
        enter(_explaining_failures())
        enter(listening())
        world = join_world()
        watchdog = enter(Watchdog(world.rank, to_seconds(config.train.stall_timeout) or 0))
        _announce(plan, world)
        folder, lock = _claim_folder(plan, world, stack)
        engine = enter(closing(_create_engine(plan, world)))
        start = resume(folder, plan, engine.state, world)
        world.on_first(lambda: _record_settings(folder, plan))

        last_step = min(total, config.train.stop_at or total)
        share = Share(world.rank, world.ranks, layout.micro_batch_size, layout.accumulation)
        loader, val_loader = _open_loaders(plan, share, range(start.step, last_step), world, stack)
        records = enter(Records(folder, start, total, world.is_first))
        saver = enter(Saver(folder.checkpoints, plan, engine.state, start, world, lock))
        consensus = Consensus(world, folder.stop_file, saver, to_seconds(config.checkpoint.every))
        meter = Meter(plan, world, loader, records)
        yield Run(
            *(plan, world, share, folder, engine, start, last_step, loader, val_loader),
            *(records, meter, saver, consensus, watchdog),
        )


@contextmanager
def _explaining_failures() -> Iterator[None]:
    """These two can surface at any write and at any collective."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise Failure(
            f"Can't write to the run folder: {error.strerror}. Its checkpoints are untouched. "
            "Make room, then run the same command again."
        ) from error
    except RuntimeError as error:
        if not re.search("Connection (closed|reset) by peer", str(error)):
            raise
        raise Fault("Another rank has died; see its output. The same command resumes.") from error


def _select_deterministic_kernels() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read at cuBLAS's first use
    torch.use_deterministic_algorithms(True)


def _claim_folder(plan: Plan, world: World, stack: ExitStack) -> tuple[RunFolder, RunLock]:
    folder = world.on_first(lambda: RunFolder.create(plan.config.output))
    lock = RunLock(folder.lock)
    world.on_first(lambda: stack.enter_context(lock))
    log.info("Run folder: %s", folder.path)

    seen = world.on_all(lambda: (folder.lock.is_dir(), len(plan.train), len(plan.val or ())))
    for rank, (sees_folder, *samples) in enumerate(seen):
        if not sees_folder:
            raise UserError(f"Rank {rank} can't see {folder.path}. Put --output on shared storage.")
        if samples != list(seen[0][1:]):
            raise UserError(
                f"Rank {rank} finds {samples} training and validation samples, but rank 0 finds "
                f"{list(seen[0][1:])}. Every node needs all the shards."
            )
    return folder, lock


def _record_settings(folder: RunFolder, plan: Plan) -> None:
    extent = Extent(total_steps=plan.schedule.total, batch_size=plan.config.train.batch_size)
    write_text(folder.config, to_yaml(plan.config))
    write_text(folder.ds_config, json.dumps(plan.layout.deepspeed, indent=2))
    write_text(folder.extent, extent.model_dump_json(indent=2))


def _create_engine(plan: Plan, world: World) -> Engine:
    # Built whole and on the CPU, so that the first weights depend on the seed alone.
    torch.manual_seed(plan.config.train.seed)
    objective = create_objective(plan.config)
    if _compiles(plan.config, world):
        objective.model.compile_blocks()
    return Engine(objective, plan.config.optim, plan.layout, world)


def _compiles(config: Config, world: World) -> bool:
    return world.device.type == "cuda" if config.train.compile is None else config.train.compile


def _open_loaders(
    plan: Plan, share: Share, steps: range, world: World, stack: ExitStack
) -> tuple[Loader, Loader | None]:
    config = plan.config
    numbers = range(steps.start * share.accumulation, steps.stop * share.accumulation)
    batches = TrainBatches(plan.train, config, share)
    loader = stack.enter_context(Loader(batches, numbers, config.data, world.device))
    log.info("Loader: %d workers for each rank.", loader.workers)
    if plan.val is None:
        return loader, None
    val = EvalBatches(plan.val, config, share)
    return loader, stack.enter_context(Loader(val, range(len(val)), config.data, world.device))


def _announce(plan: Plan, world: World) -> None:
    config, model, layout = plan.config, plan.config.model, plan.layout
    dtype = torch.float32 if layout.precision == "fp32" else torch.bfloat16
    kernel = kernel_in_use(model, world.device, dtype)
    log.info(
        f"Model: depth {model.depth}, width {model.width}, {model.heads} heads, patch "
        f"{model.patch_size}, {model.image_size} px. Attention kernel: {kernel}. Recompute: "
        f"{model.recompute}. {'Compiled' if _compiles(config, world) else 'Not compiled'}."
    )
    log.info(
        f"Data: {len(plan.train):,} training and {len(plan.val or ()):,} validation samples, "
        f"{model.classes:,} classes. {plan.schedule.total:,} steps, "
        f"{plan.schedule.steps_per_epoch:,} to an epoch."
    )
    log.info(
        f"Layout: ZeRO stage {layout.stage}, {layout.precision}, on {world.device.type}. Batch "
        f"{config.train.batch_size} = {world.ranks} ranks x {layout.accumulation} micro-steps x "
        f"{layout.micro_batch_size}."
    )
    if kernel == "math" and model.attention != "math":
        log.warning(
            "Attention falls back to the math kernel, which is slow and stores every attention "
            "map. The fused kernels need a head width that is a multiple of 8; flash needs bf16."
        )
