"""What `vitscale plan` predicts for a recipe on a cluster."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import NamedTuple

from vitscale.config import Config
from vitscale.config.phases import Phase, last_phase, phases_of
from vitscale.errors import UserError
from vitscale.planning.fitting import (
    choose_fit,
    choose_graphs,
    efficient_micro_batch,
    usable_memory,
    way_to_lift,
)
from vitscale.planning.hardware import GIB, Cluster
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import (
    IMAGENET_BYTES,
    Limit,
    StepTime,
    exchanged_bytes,
    images_per_core,
    predict_step,
)
from vitscale.planning.workload import Workload

_SHIPPED = ("zero0", "zero1", "zero2", "zero3")
_WORTHWHILE = 0.95  # An alternative is shown if it takes under this fraction of the GPU-hours.
_STAGE_3_HANDICAP = 1.02  # It sends more, so a gain within the model's error is not worth it.


class DataSet(NamedTuple):
    samples: int
    mean_bytes: float


IMAGENET = DataSet(1_281_167, IMAGENET_BYTES)


@dataclass(frozen=True)
class PhaseSpeed:
    inputs: str  # the size and the patch dropout, in words
    steps: int
    images_per_s: float
    limit: Limit
    loader_cores_per_gpu: int  # enough that the loader isn't the limit


@dataclass(frozen=True)
class Option:
    """A DeepSpeed JSON, with what a run would choose under it."""

    ds_config: str
    stage: int
    precision: str
    fits: bool
    micro_batch_size: int
    accumulation: int
    recompute: str
    recompute_blocks: int | None
    cuda_graphs: bool
    memory_bytes: dict[str, int]
    exchanged_bytes: int
    milliseconds: dict[str, float]  # of a mean step, and of each thing that may limit it
    limit: Limit  # in the phase that takes longest
    phases: list[PhaseSpeed]


@dataclass(frozen=True)
class Alternative:
    """Flags that would save GPU-hours."""

    flags: str
    limit: Limit
    images_per_s: float
    hours: float
    gpu_hours: float


@dataclass(frozen=True)
class Forecast:
    parameters: int
    flops_per_image: float
    usable_bytes: int
    options: list[Option]
    recommended: Option | None
    samples: int
    steps: int
    utilisation: float
    images_per_s: float
    hours: float
    gpu_hours: float
    loader_cores_per_gpu: int
    storage_bytes_per_s: float
    limit: Limit
    advice: str
    efficient_micro_batch: int  # a smaller one leaves a GPU partly idle
    alternatives: list[Alternative]


def forecast(config: Config, gpus: int, cluster: Cluster, data: DataSet) -> Forecast:
    """Predict a run under each ZeRO stage.

    The speed is that of the recommended option or, if none fits, of the run's own DeepSpeed JSON.
    """
    result = _forecast(config, gpus, cluster, data)
    alternatives = []
    for flags, changed in _changes(config, gpus, cluster, result):
        try:
            other = _forecast(*changed, data)
        except UserError:  # The change is refused, as graphs are with offload.
            continue
        if other.recommended and other.gpu_hours < _WORTHWHILE * result.gpu_hours:
            figures = other.limit, other.images_per_s, other.hours, other.gpu_hours
            alternatives.append(Alternative(flags, *figures))
    return replace(result, alternatives=alternatives)


def _forecast(config: Config, gpus: int, cluster: Cluster, data: DataSet) -> Forecast:
    batch = config.train.batch_size
    if data.samples < batch:
        raise UserError(
            f"{data.samples:,} samples are fewer than train.batch_size {batch:,}. Lower the batch "
            "size."
        )
    usable = usable_memory(int(cluster.gpu.memory_gib * GIB), on_gpu=True)
    asked = Workload.of(last_phase(config), gpus, on_gpu=True)
    phases = phases_of(config, data.samples // batch)
    option = partial(_option, phases=phases, usable=usable, cluster=cluster, data=data)
    given, options = option(asked), [option(asked.under(name)) for name in _SHIPPED]
    if given not in (replace(other, ds_config=given.ds_config) for other in options):
        options.append(given)
    if not any(other.fits for other in options) and config.ds_config != "zero3_offload":
        options.append(option(asked.under("zero3_offload")))
    # The times are for bf16, so a JSON that trains in fp32 would only seem as fast.
    fitting = [other for other in options if other.fits]
    best = min(fitting, key=lambda o: (o.precision == "fp32", *_cost(o)), default=None)

    chosen, steps = best or given, phases[-1].steps.stop
    flops = _mean(phases, [replace(asked, config=phase.config).trace.flops for phase in phases])
    images_per_s = 1e3 * batch / chosen.milliseconds["step"]
    hours = steps * batch / images_per_s / 3600
    layout = asked.under(chosen.ds_config).layout.with_micro_batch(chosen.micro_batch_size)
    layout = replace(layout, cuda_graphs=chosen.cuda_graphs)
    kernels = chosen.milliseconds["kernels"] / 1e3
    return Forecast(
        parameters=asked.trace.parameters,
        flops_per_image=flops,
        usable_bytes=usable,
        options=options,
        recommended=best,
        samples=data.samples,
        steps=steps,
        utilisation=cluster.utilisation
        or layout.local_batch * flops / kernels / cluster.gpu.bf16_peak,
        images_per_s=images_per_s,
        hours=hours,
        gpu_hours=gpus * hours,
        loader_cores_per_gpu=max(phase.loader_cores_per_gpu for phase in chosen.phases),
        storage_bytes_per_s=images_per_s * data.mean_bytes,
        limit=chosen.limit,
        advice=way_to_lift(chosen.limit, layout),
        efficient_micro_batch=efficient_micro_batch(asked),
        alternatives=[],
    )


def _changes(
    config: Config, gpus: int, cluster: Cluster, current: Forecast
) -> Iterator[tuple[str, tuple[Config, int, Cluster]]]:
    if current.limit == "host" and config.train.cuda_graphs is False:
        yield "--train.cuda_graphs true", (config.with_train(cuda_graphs=True), gpus, cluster)
    if current.limit == "loader":
        cores = current.loader_cores_per_gpu + 1
        yield f"--cpus_per_gpu {cores}", (config, gpus, cluster._replace(cpus_per_gpu=cores))
    if current.limit in ("host", "network"):
        for fewer in (gpus // n for n in (2, 4, 8) if gpus % n == 0):
            yield f"--gpus {fewer}", (config, fewer, cluster)


def _option(
    workload: Workload, phases: list[Phase], usable: int, cluster: Cluster, data: DataSet
) -> Option:
    fit = choose_graphs(workload, choose_fit(workload, usable), usable, cluster.gpu, phases)
    workload = workload.fitted(fit)
    layout, memory = workload.layout, predict_memory(workload)
    times, speeds = zip(*(_in_phase(workload, p, cluster, data) for p in phases), strict=True)
    parts = [*asdict(times[0]), "step"]
    return Option(
        ds_config=workload.config.ds_config,
        stage=layout.stage,
        precision=layout.precision,
        fits=memory.total <= usable,
        micro_batch_size=layout.micro_batch_size,
        accumulation=layout.accumulation,
        recompute=workload.model.recompute,
        recompute_blocks=workload.model.recompute_blocks,
        cuda_graphs=layout.cuda_graphs,
        memory_bytes=asdict(memory) | {"total": memory.total},
        exchanged_bytes=exchanged_bytes(workload),
        milliseconds={part: _mean(phases, [getattr(t, part) for t in times]) for part in parts},
        limit=max(speeds, key=lambda speed: speed.steps / speed.images_per_s).limit,
        phases=list(speeds),
    )


def _in_phase(
    workload: Workload, phase: Phase, cluster: Cluster, data: DataSet
) -> tuple[StepTime, PhaseSpeed]:
    model = phase.config.model
    config = workload.config.with_model(
        image_size=model.image_size, patch_dropout=model.patch_dropout
    )
    workload = replace(workload, config=config)
    time = predict_step(workload, cluster, data.mean_bytes)
    wanted = 1e3 * workload.layout.local_batch / max(time.on_gpu, time.host)
    cores = math.ceil(wanted / images_per_core(workload, data.mean_bytes))
    images_per_s = 1e3 * config.train.batch_size / time.step
    return time, PhaseSpeed(phase.words, len(phase.steps), images_per_s, time.limit, cores)


def _mean(phases: list[Phase], values: list[float]) -> float:
    weighted = (
        len(p.steps) / phases[-1].steps.stop * v for p, v in zip(phases, values, strict=True)
    )
    return sum(weighted)


def _on_gpu(option: Option) -> float:
    return option.milliseconds["kernels"] + option.milliseconds["exposed"]


def _cost(option: Option) -> tuple[float, float, bool]:
    """Rank options by the shortest step, then the least GPU work, then the default stage."""
    handicap = _STAGE_3_HANDICAP if option.stage == 3 else 1
    return handicap * option.milliseconds["step"], _on_gpu(option), option.stage != 2
