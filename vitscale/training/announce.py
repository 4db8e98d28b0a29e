"""What a run says about itself as it starts."""

import logging

from vitscale.engine.world import World
from vitscale.model.attention import kernel_in_use
from vitscale.training.plan import Plan

log = logging.getLogger(__name__)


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
    log.info(
        f"Layout: ZeRO stage {layout.stage}, {layout.precision}, on {world.device.type}. Batch "
        f"{config.train.batch_size} = {world.ranks} ranks x {layout.accumulation} micro-steps x "
        f"{layout.micro_batch_size}."
    )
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
