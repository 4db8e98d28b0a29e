"""From a config to a run that is ready for its first step."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import torch

from vitscale.config import Config, to_yaml
from vitscale.config.duration import to_seconds
from vitscale.data.batches import Share, TrainBatches
from vitscale.data.loader import Loader
from vitscale.data.storage.disk_cache import DiskCache
from vitscale.engine.engine import Engine
from vitscale.engine.world import World, device_type, join_world
from vitscale.errors import UserError
from vitscale.evaluation.standalone import evaluation_loader
from vitscale.files import write_text
from vitscale.launcher import placement
from vitscale.model.network import compile_blocks
from vitscale.objectives import Objective, create_objective
from vitscale.planning.flops import run_flops
from vitscale.training.announce import announce
from vitscale.training.bad_images import BadImages
from vitscale.training.changes import continued_schedule
from vitscale.training.consensus import Consensus
from vitscale.training.failures import explaining_failures
from vitscale.training.fitting import explaining_memory, fit_to_devices
from vitscale.training.folder import Extent, RunFolder
from vitscale.training.lock import RunLock
from vitscale.training.meter import Meter
from vitscale.training.origin import load_origin
from vitscale.training.plan import Plan, make_plan
from vitscale.training.profiling import Profiler
from vitscale.training.records import Records
from vitscale.training.resuming import Start, find_start, load_frozen, resume
from vitscale.training.saving import Saver
from vitscale.training.signals import listening
from vitscale.training.time_split import TimeSplit
from vitscale.training.watchdog import Watchdog

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    plan: Plan
    world: World
    share: Share
    folder: RunFolder
    objective: Objective
    engine: Engine
    start: Start
    last_step: int
    loader: Loader
    val_loader: Loader | None
    probe_loaders: list[Loader]
    records: Records
    bad_images: BadImages
    meter: Meter
    profiler: Profiler
    saver: Saver
    consensus: Consensus
    watchdog: Watchdog


@contextmanager
def open_run(config: Config) -> Iterator[Run]:
    if config.train.deterministic:
        _select_deterministic_kernels()
    plan = make_plan(config, placement().ranks, on_gpu=device_type() == "cuda")
    config, total = plan.config, plan.schedule.total

    with ExitStack() as stack:
        enter = stack.enter_context
        enter(explaining_failures())
        enter(listening())
        watchdog = enter(Watchdog(placement().rank, to_seconds(config.train.stall_timeout) or 0))
        world = join_world()
        folder, lock = _claim_folder(plan, world, stack)
        world.on_first(lambda: plan.fingerprints)  # now, so that no save waits for remote shards
        start = find_start(folder, plan, world)
        if start.checkpoint:
            plan = replace(plan, schedule=continued_schedule(start.checkpoint, plan))
        plan = fit_to_devices(plan, world, start.checkpoint)
        enter(explaining_memory(plan, world))
        announce(plan, world)
        layout = plan.layout
        last_step = min(total, config.train.stop_at or total)

        _fill_disk_cache(plan, world, stack)
        share = Share(world.rank, world.ranks, layout.micro_batch_size, layout.accumulation)
        loader = enter(_train_loader(plan, share, range(start.step, last_step), world))
        val_loader = enter(evaluation_loader(plan.val, config, world, share)) if plan.val else None
        probed = (plan.probe.examples, plan.probe.val) if plan.probe else ()
        probe_loaders = [
            enter(evaluation_loader(samples, config, world, share)) for samples in probed
        ]
        objective = _create_objective(plan, start)
        engine = enter(closing(Engine(objective, config.optim, layout, world)))
        resume(start, folder, plan, engine.state, world)
        world.on_first(lambda: _record_settings(folder, plan))
        records = enter(Records(folder, start, total, world.is_first))
        saver = enter(Saver(folder, plan, engine.state, start, world, lock))
        consensus = Consensus(world, folder.stop_file, saver, to_seconds(config.checkpoint.every))
        bad_images = BadImages(folder.undecodable, plan, world, start.step)
        meter = Meter(plan, world, TimeSplit(engine, loader), records, bad_images)
        yield Run(
            plan=plan,
            world=world,
            share=share,
            folder=folder,
            objective=objective,
            engine=engine,
            start=start,
            last_step=last_step,
            loader=loader,
            val_loader=val_loader,
            probe_loaders=probe_loaders,
            records=records,
            bad_images=bad_images,
            meter=meter,
            profiler=enter(closing(Profiler(config.log.profile, folder, world, meter))),
            saver=saver,
            consensus=consensus,
            watchdog=watchdog,
        )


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
    extent = Extent(
        total_steps=plan.schedule.total,
        batch_size=plan.config.train.batch_size,
        train_samples=len(plan.train),
        flops_per_image={p.steps.start: run_flops(p.config) for p in plan.schedule.phases},
    )
    write_text(folder.config, to_yaml(plan.config))
    write_text(folder.ds_config, json.dumps(plan.layout.deepspeed, indent=2))
    write_text(folder.extent, extent.model_dump_json(indent=2))


def _create_objective(plan: Plan, start: Start) -> Objective:
    # Built whole and on the CPU, so that the first weights depend on the seed alone.
    torch.manual_seed(plan.config.train.seed)
    objective = create_objective(plan.fitted_config)
    if start.checkpoint:
        load_frozen(start.checkpoint, objective)
    elif plan.config.init:
        load_origin(objective, plan.config, plan.class_names)
    if plan.layout.compiles:
        compile_blocks(objective)
    return objective


def _fill_disk_cache(plan: Plan, world: World, stack: ExitStack) -> None:
    if cache := DiskCache.of(plan.config.data):
        world.on_all(cache.create)
        sets = filter(None, [plan.train, plan.val])
        if placement().local_rank == 0:
            stack.enter_context(cache.filling([f for each in sets for f in each.reader.files]))


def _train_loader(plan: Plan, share: Share, steps: range, world: World) -> Loader:
    numbers = range(steps.start * share.accumulation, steps.stop * share.accumulation)
    batches = TrainBatches(plan.train, plan.config, share, plan.layout.augments_on_device)
    loader = Loader(batches, numbers, plan.config.data, world.device, plan.layout.compiles)
    rest = " The device does the photometric augmentation." * plan.layout.augments_on_device
    log.info("Loader: %d workers for each rank.%s", loader.workers, rest)
    return loader
