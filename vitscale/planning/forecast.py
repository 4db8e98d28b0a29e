"""What `vitscale plan` predicts for a recipe on a cluster."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from vitscale.config import Config
from vitscale.config.duration import to_steps
from vitscale.errors import UserError
from vitscale.planning.advice import way_to_lift
from vitscale.planning.fitting import choose_fit, usable_memory
from vitscale.planning.flops import run_flops
from vitscale.planning.hardware import Cluster
from vitscale.planning.memory import GIB, predict_memory
from vitscale.planning.parameters import run_parameters
from vitscale.planning.speed import Limit, images_per_core, predict_step
from vitscale.planning.traffic import exchanged_bytes
from vitscale.planning.workload import Workload

_SHIPPED = ("zero0", "zero1", "zero2", "zero3")
_WORTHWHILE = 0.95  # of the GPU-hours


class DataSet(NamedTuple):
    samples: int
    mean_bytes: float


IMAGENET = DataSet(1_281_167, 110_000)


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
    memory_bytes: dict[str, int]
    exchanged_bytes: int
    milliseconds: dict[str, float]  # of a step, and of each thing that may limit it
    limit: Limit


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
    alternatives: list[Alternative]


def forecast(config: Config, gpus: int, cluster: Cluster, data: DataSet) -> Forecast:
    """The speed is that of the recommended option or, if none fits, of the run's own."""
    result = _forecast(config, gpus, cluster, data)
    alternatives = []
    for flags, changed in _changes(config, gpus, cluster, result):
        try:
            other = _forecast(*changed, data)
        except UserError:  # such as graphs in stage 3, or a JSON that fixes the accumulation
            continue
        if other.recommended and other.gpu_hours < _WORTHWHILE * result.gpu_hours:
            figures = other.limit, other.images_per_s, other.hours, other.gpu_hours
            alternatives.append(Alternative(flags, *figures))
    return replace(result, alternatives=alternatives)


def _forecast(config: Config, gpus: int, cluster: Cluster, data: DataSet) -> Forecast:
    batch = config.train.batch_size
    if data.samples < batch:
        raise UserError(f"{data.samples:,} samples are fewer than train.batch_size {batch:,}.")
    usable = usable_memory(int(cluster.gpu.memory_gib * GIB), on_gpu=True)
    asked = Workload.of(config, gpus, on_gpu=True)
    own = _option(asked, usable, cluster)
    options = [_option(asked.under(name), usable, cluster) for name in _SHIPPED]
    if own not in (replace(option, ds_config=own.ds_config) for option in options):
        options.append(own)
    if not any(option.fits for option in options) and config.ds_config != "zero3_offload":
        options.append(_option(asked.under("zero3_offload"), usable, cluster))
    # The times are for bf16, so a JSON that trains in fp32 would only seem as fast.
    fitting = [option for option in options if option.fits]
    best = min(fitting, key=lambda o: (o.precision == "fp32", *_cost(o)), default=None)

    chosen, flops = best or own, run_flops(config)
    steps = to_steps(config.train.duration, data.samples // batch)
    images_per_s = 1e3 * batch / chosen.milliseconds["step"]
    hours = steps * batch / images_per_s / 3600
    fed = max(_on_gpu(chosen), chosen.milliseconds["host"]) / 1e3  # with no wait for data
    layout = asked.under(chosen.ds_config).layout.with_micro_batch(chosen.micro_batch_size)
    kernels = chosen.milliseconds["kernels"] / 1e3
    return Forecast(
        parameters=run_parameters(config),
        flops_per_image=flops,
        usable_bytes=usable,
        options=options,
        recommended=best,
        samples=data.samples,
        steps=steps,
        utilisation=cluster.utilisation or layout.share * flops / kernels / cluster.gpu.bf16_peak,
        images_per_s=images_per_s,
        hours=hours,
        gpu_hours=gpus * hours,
        loader_cores_per_gpu=math.ceil(layout.share / fed / images_per_core(asked)),
        storage_bytes_per_s=images_per_s * data.mean_bytes,
        limit=chosen.limit,
        advice=way_to_lift(chosen.limit, layout),
        alternatives=[],
    )


def _changes(
    config: Config, gpus: int, cluster: Cluster, now: Forecast
) -> Iterator[tuple[str, tuple[Config, int, Cluster]]]:
    if now.limit == "host":
        yield "--train.cuda_graphs true", (config.with_train(cuda_graphs=True), gpus, cluster)
    if now.limit == "loader":
        cores = now.loader_cores_per_gpu + 1
        yield f"--cpus_per_gpu {cores}", (config, gpus, cluster._replace(cpus_per_gpu=cores))
    if now.limit in ("host", "network"):
        for fewer in (gpus // n for n in (2, 4, 8) if gpus % n == 0):
            yield f"--gpus {fewer}", (config, fewer, cluster)


def _option(workload: Workload, usable: int, cluster: Cluster) -> Option:
    workload = workload.fitted(choose_fit(workload, usable))
    layout, memory = workload.layout, predict_memory(workload)
    time = predict_step(workload, cluster)
    return Option(
        ds_config=workload.config.ds_config,
        stage=layout.stage,
        precision=layout.precision,
        fits=memory.total <= usable,
        micro_batch_size=layout.micro_batch_size,
        accumulation=layout.accumulation,
        recompute=workload.model.recompute,
        recompute_blocks=workload.model.recompute_blocks,
        memory_bytes=asdict(memory) | {"total": memory.total},
        exchanged_bytes=exchanged_bytes(workload),
        milliseconds=asdict(time) | {"step": time.step},
        limit=time.limit,
    )


def _on_gpu(option: Option) -> float:
    return option.milliseconds["kernels"] + option.milliseconds["exposed"]


def _cost(option: Option) -> tuple[float, float, bool]:
    """The shortest step; then the least work for the GPU; then the default stage."""
    return option.milliseconds["step"], _on_gpu(option), option.stage != 2
