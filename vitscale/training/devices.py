"""A run's devices: what they hold, fitting the run to them, and the run summary."""

import logging
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from vitscale.config.layout import Fit
from vitscale.config.phases import last_phase
from vitscale.engine.world import World
from vitscale.errors import Failure, is_out_of_memory
from vitscale.model.sdpa import kernel_in_use
from vitscale.planning.fitting import choose_fit, choose_graphs, usable_memory, ways_to_save_memory
from vitscale.planning.hardware import GIB, GPUS, Cluster, bf16_peak, listed_gpu
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import mean_bytes, predict_step
from vitscale.planning.workload import Workload
from vitscale.runtime.launcher import cpus_per_rank, memory_per_rank, placement
from vitscale.training.changes import changed_settings
from vitscale.training.spec import RunSpec
from vitscale.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def total_memory(device: torch.device) -> int:
    """Return the total memory. The free memory would make choices differ from run to run."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return memory_per_rank()


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_flops(device: torch.device, in_bf16: bool) -> float:
    """Return the GPU's published bf16 peak, or else the best of a few timed matmuls."""
    if published := bf16_peak(device_name(device)):
        return published
    on_gpu = device.type == "cuda"
    size, dtype = (4096, torch.bfloat16 if in_bf16 else torch.float32) if on_gpu else (768, None)
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    timings = []
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        timings.append(time.perf_counter() - start)
    return 2 * size**3 / min(timings)


# Fitting a run to its devices' memory, and saying what to change when it doesn't fit.

_MEMORY_SETTINGS = (
    "model.", "text.", "objective.", "optim.name", "optim.ema",
    "train.batch_size", "train.micro_batch_size", "train.patch_dropout_until",
)  # fmt: skip


def fit_to_devices(spec: RunSpec, world: World, checkpoint: Checkpoint | None) -> RunSpec:
    """Choose what is unset or auto of micro-batch, recomputation and graphs, alike on all ranks."""
    device = world.device
    memory, name = min(world.on_all(lambda: (total_memory(device), device_name(device))))
    on_gpu = device.type == "cuda"
    usable = usable_memory(memory, on_gpu)
    workload = Workload(last_phase(spec.config), spec.layout, on_gpu)
    devices = f"{world.ranks} x {name}, {memory / GIB:.0f} GiB, {workload.sharding}"
    # Treating an unknown GPU as an H100 errs towards graphs, which cost a slower one little.
    gpu = listed_gpu(name) or GPUS["h100"]
    fit = _recorded_fit(checkpoint, spec, devices) or choose_graphs(
        workload, choose_fit(workload, usable), usable, gpu, spec.schedule.phases
    )

    workload = workload.fitted(fit)
    needed = predict_memory(workload).total
    log.info("Memory: %.1f of %.1f GiB predicted for each rank.", needed / GIB, memory / GIB)
    if needed > usable:
        log.warning("The run may not fit. %s", ways_to_save_memory(workload))
    return replace(spec, layout=workload.layout, fit=fit.model_copy(update={"chosen_for": devices}))


def _recorded_fit(checkpoint: Checkpoint | None, spec: RunSpec, devices: str) -> Fit | None:
    """Return the checkpoint's fit if it still applies. Choosing anew could change the last bits."""
    fit = checkpoint.header.fit if checkpoint else None
    if not checkpoint or not fit or fit.chosen_for != devices:
        return None
    if any(name.startswith(_MEMORY_SETTINGS) for name in changed_settings(checkpoint, spec.config)):
        return None
    layout = spec.layout  # The DeepSpeed JSON can set the micro-batch too.
    agrees = layout.micro_batch_is_open or layout.micro_batch_size == fit.micro_batch_size
    return fit if agrees else None


@contextmanager
def explaining_memory(spec: RunSpec, world: World) -> Iterator[None]:
    """Turn running out of memory into a Failure that says which flags would need less."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        workload = Workload(
            last_phase(spec.fitted_config), spec.layout, world.device.type == "cuda"
        )
        raise Failure(
            f"Out of memory on a {device_name(world.device)} with "
            f"{total_memory(world.device) / GIB:.1f} GiB. {ways_to_save_memory(workload)}\n"
            f"If another process holds memory there, end it. torch said: {error}"
        ) from error


# What a run says about itself as it starts.


def log_summary(spec: RunSpec, world: World) -> None:
    """Log the model, the data, the layout and the predicted speed, and warn of slow paths."""
    config, model, layout = spec.config, spec.fitted_config.model, spec.layout
    kernel = None if model.is_resnet else kernel_in_use(model, world.device, layout.precision)
    log.info(
        f"Model: {model.shape}, {model.pixels}. Attention kernel: {kernel or 'none'}. Recompute: "
        f"{model.recomputation}. {'Compiled' if layout.compiles and kernel else 'Not compiled'}."
    )
    if text := config.text_tower:
        log.info(
            f"Text tower: {text.shape}, a vocabulary of {text.vocabulary:,}, {text.loss} loss."
        )
    learns = f"{model.classes:,} classes" if model.classes else f"for {config.objective.name}"
    log.info(
        f"Data: {len(spec.train):,} training and {len(spec.val or ()):,} validation samples, "
        f"{learns}. {spec.schedule.total:,} steps, "
        f"{spec.schedule.steps_per_epoch:,} to an epoch."
    )
    levers = {
        "FP8 matmuls": layout.fp8,
        "CUDA graphs": layout.cuda_graphs,
        "gradients reduced in bf16": layout.wire_type == "bf16",
    }
    extras = "".join(f", {name}" for name, is_on in levers.items() if is_on)
    log.info(
        f"Layout: ZeRO stage {layout.stage}, {layout.precision}{extras}, on {world.device.type}. "
        f"Batch {config.train.batch_size} = {world.ranks} ranks x {layout.accumulation} "
        f"micro-steps x {layout.micro_batch_size}."
    )
    if Workload(config, layout, world.device.type == "cuda").repeats_forward:
        log.info("With several micro-steps, the global batch's loss takes a second forward pass.")
    if layout.cuda_graphs and world.device.type != "cuda":
        log.warning("A CPU has no CUDA graphs. The blocks use static buffers, and run as usual.")
    if layout.fp8 and world.device.type != "cuda":
        log.warning(
            "A CPU has no FP8 matmuls. It rounds their inputs to FP8, and is slower for it."
        )
    if gpu := listed_gpu(device_name(world.device)):
        cluster = Cluster(gpu, placement().local_ranks, cpus_per_rank())
        image_bytes = mean_bytes(spec.train)
        for phase in spec.schedule.phases:
            fitted = spec.fit.applied_to(phase.config) if spec.fit else phase.config
            step = predict_step(Workload(fitted, layout, on_gpu=True), cluster, image_bytes)
            log.info("Predicted at %s: a step of %s.", phase.words, step)
    if model.positions == "relative" and model.attention == "auto":
        log.warning(
            "Relative positions need a trained bias, which the flash kernel refuses. Attention "
            f"takes the {kernel} kernel, and stores tokens x tokens numbers for each head."
        )
    elif kernel == "math" and model.attention != "math":
        log.warning(
            "Attention falls back to the math kernel, which is slow and stores every attention "
            "map. The fused kernels need a head width that is a multiple of 8; flash needs bf16."
        )
