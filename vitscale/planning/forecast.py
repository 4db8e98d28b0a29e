"""What `vitscale plan` predicts for a recipe on a cluster."""

import math
from dataclasses import asdict, dataclass
from typing import NamedTuple

from vitscale.config import Config
from vitscale.config.duration import to_steps
from vitscale.errors import UserError
from vitscale.planning.fitting import LEVELS, choose_fit, usable_memory
from vitscale.planning.flops import run_flops
from vitscale.planning.hardware import Gpu
from vitscale.planning.memory import GIB, predict_memory
from vitscale.planning.parameters import run_parameters
from vitscale.planning.traffic import exchanged_bytes
from vitscale.planning.workload import Workload

_SHIPPED = ("zero0", "zero1", "zero2", "zero3")
# For ImageNet-like JPEGs at 224 px, rounded from the loader's benchmark.
_IMAGES_PER_CORE_SECOND = 400
_WITH_RAND_AUGMENT = 250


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


def forecast(config: Config, gpus: int, gpu: Gpu, data: DataSet, utilisation: float) -> Forecast:
    batch = config.train.batch_size
    if data.samples < batch:
        raise UserError(f"{data.samples:,} samples are fewer than train.batch_size {batch:,}.")
    usable = usable_memory(int(gpu.memory_gib * GIB), on_gpu=True)
    asked = Workload.of(config, gpus, on_gpu=True)
    own = _option(asked, usable)
    options = [_option(asked.under(name), usable) for name in _SHIPPED]
    if not any(asdict(o) | {"ds_config": own.ds_config} == asdict(own) for o in options):
        options.append(own)
    if not any(option.fits for option in options) and config.ds_config != "zero3_offload":
        options.append(_option(asked.under("zero3_offload"), usable))

    flops = run_flops(config)
    steps = to_steps(config.train.duration, data.samples // batch)
    images_per_s = gpus * gpu.bf16_peak * utilisation / flops
    hours = steps * batch / images_per_s / 3600
    is_heavy = config.augment.rand_augment or config.augment.three_augment
    per_core = _WITH_RAND_AUGMENT if is_heavy else _IMAGES_PER_CORE_SECOND
    return Forecast(
        parameters=run_parameters(config),
        flops_per_image=flops,
        usable_bytes=usable,
        options=options,
        recommended=min((o for o in options if o.fits), key=_cost, default=None),
        samples=data.samples,
        steps=steps,
        utilisation=utilisation,
        images_per_s=images_per_s,
        hours=hours,
        gpu_hours=gpus * hours,
        loader_cores_per_gpu=math.ceil(images_per_s / gpus / per_core),
        storage_bytes_per_s=images_per_s * data.mean_bytes,
    )


def _option(workload: Workload, usable: int) -> Option:
    workload = workload.fitted(choose_fit(workload, usable))
    layout, memory = workload.layout, predict_memory(workload)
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
    )


def _cost(option: Option) -> tuple[int, int]:
    """The least recomputation, and for that the lowest stage."""
    return list[str](LEVELS).index(option.recompute), option.stage
