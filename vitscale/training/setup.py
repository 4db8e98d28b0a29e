"""From a config to a run that is ready for its first step."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import torch

from vitscale.config import Config
from vitscale.data.batches import EvalBatches, Share, TrainBatches
from vitscale.data.loader import Loader
from vitscale.engine.engine import Engine
from vitscale.engine.world import World, device_type, join_world
from vitscale.launcher import placement
from vitscale.model.attention import kernel_in_use
from vitscale.objectives import create_objective
from vitscale.training.folder import RunFolder
from vitscale.training.meter import Meter
from vitscale.training.plan import Plan, make_plan
from vitscale.training.records import Records

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    plan: Plan
    world: World
    share: Share
    folder: RunFolder
    engine: Engine
    steps: range  # the steps to take, counted from 0
    loader: Loader
    val_loader: Loader | None
    records: Records
    meter: Meter


@contextmanager
def open_run(config: Config) -> Iterator[Run]:
    plan = make_plan(config, placement().ranks, on_gpu=device_type() == "cuda")
    config, layout, world = plan.config, plan.layout, join_world()
    _announce(plan, world)
    folder = world.from_first(RunFolder.create(config.output) if world.is_first else None)
    assert folder is not None
    if world.is_first:
        folder.record_settings(plan)
    log.info("Run folder: %s", folder.path)

    with ExitStack() as stack:
        engine = stack.enter_context(closing(_create_engine(plan, world)))
        steps = range(plan.schedule.total)
        share = Share(world.rank, world.ranks, layout.micro_batch_size, layout.accumulation)
        loader, val_loader = _open_loaders(plan, share, steps, world, stack)
        records = stack.enter_context(
            Records(folder, steps.start, plan.schedule.total, world.is_first)
        )
        meter = Meter(plan, world, loader, records)
        yield Run(plan, world, share, folder, engine, steps, loader, val_loader, records, meter)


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
