"""What a run says about itself as it starts."""

import logging

from vitscale.engine.world import World
from vitscale.launcher import cpus_per_rank, placement
from vitscale.model.attention import kernel_in_use
from vitscale.planning.hardware import Cluster, listed_gpu
from vitscale.planning.speed import predict_step
from vitscale.planning.workload import Workload
from vitscale.training.devices import device_name
from vitscale.training.plan import Plan

log = logging.getLogger(__name__)

_SAMPLES_WEIGHED = 100_000


def announce(plan: Plan, world: World) -> None:
    config, model, layout = plan.config, plan.fitted_config.model, plan.layout
    kernel = None if model.is_resnet else kernel_in_use(model, world.device, layout.precision)
    log.info(
        f"Model: {model.shape}, {model.pixels}. Attention kernel: {kernel or 'none'}. Recompute: "
        f"{model.recomputation}. {'Compiled' if layout.compiles and kernel else 'Not compiled'}."
    )
    learns = f"{model.classes:,} classes" if model.classes else f"for {config.objective.name}"
    log.info(
        f"Data: {len(plan.train):,} training and {len(plan.val or ()):,} validation samples, "
        f"{learns}. {plan.schedule.total:,} steps, "
        f"{plan.schedule.steps_per_epoch:,} to an epoch."
    )
    levers = ", FP8 matmuls" * layout.fp8 + ", CUDA graphs" * layout.cuda_graphs
    levers += ", gradients reduced in bf16" * (layout.wire_type == "bf16")
    log.info(
        f"Layout: ZeRO stage {layout.stage}, {layout.precision}{levers}, on {world.device.type}. "
        f"Batch {config.train.batch_size} = {world.ranks} ranks x {layout.accumulation} "
        f"micro-steps x {layout.micro_batch_size}."
    )
    if layout.cuda_graphs and world.device.type != "cuda":
        log.warning("A CPU has no CUDA graphs. The blocks use static buffers, and run as usual.")
    if layout.fp8 and world.device.type != "cuda":
        log.warning(
            "A CPU has no FP8 matmuls. It rounds their inputs to FP8, and is slower for it."
        )
    if gpu := listed_gpu(device_name(world.device)):
        cluster = Cluster(gpu, placement().local_ranks, cpus_per_rank())
        image_bytes = float(plan.train.rows["size"][:_SAMPLES_WEIGHED].mean())
        for phase in plan.schedule.phases:
            fitted = plan.fit.applied_to(phase.config) if plan.fit else phase.config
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
