"""Fitting a run to its devices' memory, and saying what to change when it doesn't fit."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from vitscale.config.fit import Fit
from vitscale.config.phases import last_phase
from vitscale.engine.world import World
from vitscale.errors import Failure
from vitscale.planning.advice import ways_to_save_memory
from vitscale.planning.fitting import choose_fit, usable_memory
from vitscale.planning.memory import GIB, predict_memory
from vitscale.planning.workload import Workload
from vitscale.training.changes import changed_settings
from vitscale.training.devices import device_name, total_memory
from vitscale.training.failures import is_out_of_memory
from vitscale.training.plan import Plan
from vitscale.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_BEAR_ON_MEMORY = (
    *("model.", "objective.", "optim.name", "optim.momentum", "optim.ema"),
    *("train.batch_size", "train.micro_batch_size", "train.patch_dropout_until"),
)


def fit_to_devices(plan: Plan, world: World, checkpoint: Checkpoint | None) -> Plan:
    """Settle an unset micro-batch and `recompute: auto`, alike on all ranks."""
    device = world.device
    memory, name = min(world.on_all(lambda: (total_memory(device), device_name(device))))
    on_gpu = device.type == "cuda"
    usable = usable_memory(memory, on_gpu)
    workload = Workload(last_phase(plan.config), plan.layout, on_gpu)
    devices = f"{world.ranks} x {name}, {memory / GIB:.0f} GiB, {workload.sharding}"
    fit = _recorded_fit(checkpoint, plan, devices) or choose_fit(workload, usable)

    workload = workload.fitted(fit)
    needed = predict_memory(workload).total
    log.info("Memory: %.1f of %.1f GiB predicted for each rank.", needed / GIB, memory / GIB)
    if needed > usable:
        log.warning("The run may not fit. %s", ways_to_save_memory(workload))
    return replace(plan, layout=workload.layout, fit=fit.model_copy(update={"chosen_for": devices}))


def _recorded_fit(checkpoint: Checkpoint | None, plan: Plan, devices: str) -> Fit | None:
    """A later release may choose otherwise, and that would change a resumed run's last bits."""
    fit = checkpoint.header.fit if checkpoint else None
    if not checkpoint or not fit or fit.chosen_for != devices:
        return None
    if any(name.startswith(_BEAR_ON_MEMORY) for name in changed_settings(checkpoint, plan.config)):
        return None
    layout = plan.layout  # the DeepSpeed JSON can set the micro-batch too
    agrees = layout.micro_batch_is_open or layout.micro_batch_size == fit.micro_batch_size
    return fit if agrees else None


@contextmanager
def explaining_memory(plan: Plan, world: World) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        workload = Workload(
            last_phase(plan.fitted_config), plan.layout, world.device.type == "cuda"
        )
        raise Failure(
            f"Out of memory on a {device_name(world.device)} with "
            f"{total_memory(world.device) / GIB:.1f} GiB. {ways_to_save_memory(workload)}\n"
            f"If another process holds memory there, end it. torch said: {error}"
        ) from error
