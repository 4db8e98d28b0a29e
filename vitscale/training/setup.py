"""Turn a config into a run that is ready for its first step."""

import gc
import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace

import torch

from vitscale.config import Config, to_yaml
from vitscale.config.duration import to_seconds
from vitscale.config.loading import to_sections
from vitscale.data.io.disk_cache import DiskCache
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.pipeline.loader import Loader
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.mixture import sources_of
from vitscale.data.sets.sampling import class_frequencies, log_epoch
from vitscale.data.sources.shards import Shards
from vitscale.engine.engine import Engine
from vitscale.engine.world import World, device_type, join_world
from vitscale.errors import UserError, explaining_failures
from vitscale.evaluation.inference import open_loaders
from vitscale.model import Network
from vitscale.model.lora import TERMS
from vitscale.objectives import Objective, create_objective
from vitscale.objectives.spec import spec_of, views_of
from vitscale.planning.trace import run_flops
from vitscale.runtime.launcher import in_a_batch_job, no_usable_gpu, placement, refuse_idle_tasks
from vitscale.runtime.processes import command_began, listening, one_command
from vitscale.runtime.progress import Progress
from vitscale.store.atomic import remove_abandoned_drafts
from vitscale.store.json_files import text_checksum
from vitscale.store.run_folder import RunFolder, RunInfo
from vitscale.training.bad_images import BadImages
from vitscale.training.changes import continued_schedule
from vitscale.training.checkpointing import (
    Saver,
    Start,
    final_step,
    find_start,
    load_untrained,
    resume,
)
from vitscale.training.data_watch import DataWatch
from vitscale.training.devices import explaining_memory, fit_to_devices, log_summary
from vitscale.training.health import Monitor, ending_if_diverged
from vitscale.training.initial_weights import objective_from_init
from vitscale.training.lock import RunLock
from vitscale.training.lora_setup import store_frozen
from vitscale.training.metrics import Meter, Records
from vitscale.training.palette import palette_of
from vitscale.training.profiling import Profiler
from vitscale.training.proving import Prover
from vitscale.training.spec import RunSpec, make_spec
from vitscale.training.stopping import Consensus, Watchdog
from vitscale.training.time_split import TimeSplit
from vitscale.training.zero_shot_head import zero_shot_head
from vitscale.weights.checkpoint import run_checkpoints
from vitscale.weights.sources import shapes_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """Everything that the training loop works with."""

    spec: RunSpec
    world: World
    batch_shard: BatchShard
    folder: RunFolder
    objective: Objective
    engine: Engine
    start: Start
    last_step: int
    loader: Loader
    val_loaders: dict[Dataset, Loader]  # Each evaluator finds those of its sets here.
    records: Records
    bad_images: BadImages
    meter: Meter
    monitor: Monitor
    data_watch: DataWatch
    profiler: Profiler
    self_check: Prover
    saver: Saver
    consensus: Consensus
    watchdog: Watchdog


@contextmanager
def open_run(config: Config, owns_process: bool = True) -> Iterator[Run]:
    """Open the data, lock the folder, build the engine and resume. All ranks call it together."""
    _refuse_idle_allocation()
    # A resumed run reuses its cached copies of pipes, since the checkpoint was made from those.
    shares_copies = run_checkpoints(config.output) and not config.checkpoint.allow_changes
    reading = Progress("step", "Still reading the data.")
    with one_command(0 if shares_copies else command_began()), reading:
        spec = make_spec(config, placement().ranks, on_gpu=device_type() == "cuda")
    config = spec.config

    with ExitStack() as stack:
        enter = stack.enter_context
        if config.train.deterministic:
            enter(_deterministic_kernels())
        enter(explaining_failures())
        progress = enter(Progress("step", "Still preparing the run."))
        enter(listening(owns_process))
        patience = to_seconds(config.train.stall_timeout) or 0
        watchdog = enter(
            Watchdog(placement().rank, patience, owns_process or placement().ranks > 1)
        )
        world = join_world()
        if world.device.type == "cuda":
            gc.collect()  # An earlier run in this process holds its memory through cycles.
        world.on_first(spec.check_data)
        folder, lock = _claim_folder(spec, world, stack)
        world.on_first(lambda: spec.fingerprints)  # Cached now, so no save waits for remote shards.
        start = find_start(folder, spec, world)
        if start.checkpoint:
            spec = replace(spec, schedule=continued_schedule(start.checkpoint, spec))
        spec = fit_to_devices(spec, world, start.checkpoint)
        enter(explaining_memory(spec, world))
        log_summary(spec, world)
        layout = spec.layout
        total = final_step(start, spec)
        last_step = min(total, config.train.stop_at or total)

        _fill_disk_cache(spec, world, stack)
        batch_shard = BatchShard(
            world.rank, world.ranks, layout.micro_batch_size, layout.accumulation
        )
        loader = enter(_train_loader(spec, batch_shard, range(start.step, last_step), world))
        inputs = {samples: v for each in spec.evaluators for samples, v in each.inputs.items()}
        val_loaders = open_loaders(inputs, config, world, stack, layout.micro_batch_size)
        objective = _create_objective(spec, start, world)
        shared = world.on_first(lambda: store_frozen(folder, objective, start.checkpoint))
        engine = enter(closing(Engine(objective, config.optim, layout, world)))
        resume(start, folder, spec, engine.state, world)
        world.on_first(lambda: _record_settings(folder, spec, start, start.step < last_step))
        records = enter(Records(folder, spec, start, progress, world.is_first))
        saver = enter(Saver(folder, spec, engine.state, start, shared, world, lock))
        consensus = Consensus(world, folder.stop_file, saver, to_seconds(config.checkpoint.every))
        bad_images = BadImages(folder.undecodable, spec, world, start.step)
        monitor = Monitor.of(spec, objective, start.health, start.changes)
        meter = Meter(spec, world, TimeSplit(engine, loader), records, bad_images, monitor)
        prover = Prover(spec, engine, folder, start.step)
        loader.vet = prover.check_augmentation
        enter(ending_if_diverged(folder, world, start.branched_from, saver.finish))
        yield Run(
            spec=spec,
            world=world,
            batch_shard=batch_shard,
            folder=folder,
            objective=objective,
            engine=engine,
            start=start,
            last_step=last_step,
            loader=loader,
            val_loaders=val_loaders,
            records=records,
            bad_images=bad_images,
            meter=meter,
            monitor=monitor,
            data_watch=DataWatch(spec, world),
            profiler=enter(closing(Profiler(config.log.profile, folder, world, meter))),
            self_check=prover,
            saver=saver,
            consensus=consensus,
            watchdog=watchdog,
        )


def _refuse_idle_allocation() -> None:
    """Stop a user's own batch script that would leave its tasks or its GPUs idle."""
    refuse_idle_tasks()
    has_gpus = in_a_batch_job() and os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    if has_gpus and device_type() != "cuda" and "DS_ACCELERATOR" not in os.environ:
        raise no_usable_gpu("To train on CPUs, set DS_ACCELERATOR=cpu.")


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read at cuBLAS's first use
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def _claim_folder(spec: RunSpec, world: World, stack: ExitStack) -> tuple[RunFolder, RunLock]:
    """Create and lock the run folder, and check that all ranks see it and the same data."""
    folder = world.on_first(lambda: RunFolder.create(spec.config.output))
    world.on_first(folder.refuse_foreign_files)
    lock = RunLock(folder.lock)
    world.on_first(lambda: stack.enter_context(lock))
    log.info("Run folder: %s", folder.path)
    if note := spec_of(spec.config).note:
        log.info(note)

    seen = world.on_all(lambda: (folder.lock.is_dir(), len(spec.train), len(spec.val or ())))
    for rank, (sees_folder, *samples) in enumerate(seen):
        if not sees_folder:
            raise UserError(f"Rank {rank} can't see {folder.path}. Put --output on shared storage.")
        if samples != list(seen[0][1:]):
            raise UserError(
                f"Rank {rank} finds {samples} training and validation samples, but rank 0 finds "
                f"{list(seen[0][1:])}. Every node needs all the shards."
            )
    return folder, lock


def _record_settings(folder: RunFolder, spec: RunSpec, start: Start, takes_a_step: bool) -> None:
    """Write config.yaml, deepspeed.json and run.json.

    With no step to take, the settings stay those that the run was trained with.
    """
    remove_abandoned_drafts(folder.path)
    folder.divergence.unlink(missing_ok=True)
    earlier = RunInfo.read_if_sound(folder.info)
    header, written = start.header, {}

    def is_ours(text: bytes) -> bool:
        return earlier is not None and text_checksum(text) in earlier.written.values()

    config, samples = spec.config, len(spec.train)
    if header and start.changes and not takes_a_step:
        config, samples = Config.parse(to_sections(header.all_settings)), header.train_samples
    flops = {p.steps.start: run_flops(p.config) for p in spec.schedule.phases}
    if earlier and earlier.flops_per_image and not takes_a_step:
        flops = earlier.flops_per_image
    texts = to_yaml(config), json.dumps(spec.layout.deepspeed, indent=2)
    for path, text in zip((folder.config, folder.ds_config), texts, strict=True):
        if not takes_a_step and path.exists() and is_ours(path.read_bytes()):
            text = path.read_text()
        written[folder.write_settings(path, text, is_ours).name] = text_checksum(text.encode())
    RunInfo(
        total_steps=final_step(start, spec),
        batch_size=config.train.batch_size,
        train_samples=samples,
        flops_per_image=flops,
        written=written,
    ).write(folder.info)


def _create_objective(spec: RunSpec, start: Start, world: World) -> Objective:
    # The objective is built whole and on the CPU, so its first weights depend on the seed alone.
    torch.manual_seed(spec.config.train.seed)
    config, total = spec.fitted_config, spec.schedule.total

    def frequencies() -> torch.Tensor:
        return torch.from_numpy(class_frequencies(spec.train, config)).float()

    def fit_palette(model: Network) -> None:
        if config.model.palette and not start.checkpoint:
            palette = world.on_first(lambda: palette_of(spec.train, config))
            model.load_state_dict({"palette": palette}, strict=False)

    if config.init and not start.checkpoint:
        head = None
        if config.finetune.head == "zero_shot":
            head = world.on_first(lambda: zero_shot_head(config, spec.train, world.device))
        objective = objective_from_init(config, spec.class_names, total, frequencies, head)
    else:
        objective = create_objective(config, total, fit_palette, frequencies)
    if start.checkpoint:
        load_untrained(start.checkpoint, objective)
    if config.text_tower:
        objective.model.text.tokenizer = spec.tokenizer
    shapes = {n: p.shape for n, p in objective.model.named_parameters() if not n.endswith(TERMS)}
    if shapes != shapes_of(config.model, config.text_tower):
        log.warning(
            "The objective has changed the model's layers, so load_model will refuse the run's "
            "weights. Read its model.safetensors yourself."
        )
    return objective


def _fill_disk_cache(spec: RunSpec, world: World, stack: ExitStack) -> None:
    if cache := DiskCache.of(spec.config.data):
        world.on_all(lambda: cache.folder)
        sources = [s for each in (spec.train, *spec.scored.values()) for s in sources_of(each)]
        files = [file for s in sources if isinstance(s, Shards) for file in s.reader.files]
        if placement().local_rank == 0:
            stack.enter_context(cache.filling(files))


def _train_loader(spec: RunSpec, batch_shard: BatchShard, steps: range, world: World) -> Loader:
    numbers = range(steps.start * batch_shard.accumulation, steps.stop * batch_shard.accumulation)
    batches = TrainBatches(
        spec.train, spec.config, batch_shard, spec.layout.augments_on_device, views_of
    )
    loader = Loader(batches, numbers, spec.config.data, world.device, spec.layout.compiles)
    log_epoch(batches.order, spec.config.data)
    rest = " The device does the photometric augmentation." if any(batches.stages) else ""
    log.info("Loader: %d workers for each rank.%s", loader.workers, rest)
    return loader
