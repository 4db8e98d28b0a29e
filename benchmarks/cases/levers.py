"""The engine's step with each lever on and off, beside timm's, on one device."""

import gc
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import ROOT

from cases.turns import Clock, Row, Turn, one_at_a_time
from vitscale.config import Config
from vitscale.planning.hardware import GPUS, Cluster, listed_gpu
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import IMAGENET_BYTES, predict_step
from vitscale.store.atomic import write_text
from vitscale.training.devices import device_name, peak_memory


@dataclass(frozen=True)
class Lever:
    settings: dict[str, Any] = field(default_factory=dict)
    in_json: dict[str, Any] = field(default_factory=dict)  # over the sections of zero2.json
    library: str = "vitscale"

    def all_settings(self, scratch: Path) -> dict[str, Any]:
        if not self.in_json:
            return self.settings
        content = json.loads((ROOT / "ds_configs" / "zero2.json").read_text())
        for key, value in self.in_json.items():
            content[key] = content[key] | value if isinstance(value, dict) else value
        write_text(path := scratch / f"{'-'.join(self.in_json)}.json", json.dumps(content))
        return self.settings | {"ds_config": str(path)}


class Work(NamedTuple):
    recipe: str
    micro_batch_size: int
    changes: dict[str, Any]  # to the recipe
    levers: tuple[str, ...] = ()  # besides timm and the defaults

    @property
    def settings(self) -> dict[str, Any]:
        return {"train.batch_size": self.micro_batch_size} | self.changes

    @property
    def cases(self) -> tuple[str, ...]:
        return "timm", "defaults", *self.levers


LEVERS = {
    "timm": Lever(library="timm"),
    "timm, checkpointing": Lever({"model.recompute": "full"}, library="timm"),
    "defaults": Lever(),
    "no CUDA graphs": Lever({"train.cuda_graphs": False}),
    "no fused kernels": Lever({"train.fused_kernels": False}),
    "flash attention": Lever({"model.attention": "flash"}),
    "DeepSpeed's own reduction": Lever(in_json={"zero_optimization": {"reduce_scatter": False}}),
    "not compiled": Lever({"train.compile": False}),
    "stage 3": Lever({"ds_config": "zero3"}),
    "stage 3, no CUDA graphs": Lever({"ds_config": "zero3", "train.cuda_graphs": False}),
    "bf16 reduction": Lever(in_json={"communication_data_type": "bf16"}),
    "FP8": Lever({"train.fp8": True}),
    "FP8, no fused kernels": Lever({"train.fp8": True, "train.fused_kernels": False}),
    **{f"recompute {n}": Lever({"model.recompute": n}) for n in ("cheap", "mlp", "full")},
}
UNDROPPED = {"model.drop_path": 0.0, "model.dropout": 0.0}  # timm's model has no dropout.
_OF_KERNELS = "no fused kernels", "flash attention", "FP8"
_OF_MEMORY = "recompute cheap", "recompute mlp", "recompute full", "timm, checkpointing"
_OF_THE_HOST = "no CUDA graphs", "stage 3", "DeepSpeed's own reduction", "not compiled"
WORKS = {
    "vit/h14, no dropout, 128": Work("vit/h14", 128, UNDROPPED, (*_OF_KERNELS, *_OF_MEMORY)),
    "deit3/h14, 256": Work("deit3/h14", 256, {}, ("FP8",)),
    "vit/b16, no dropout, 256": Work("vit/b16", 256, UNDROPPED),
    "vit/l16, no dropout, 128": Work("vit/l16", 128, UNDROPPED),
    "deit3/b16, 256": Work("deit3/b16", 256, {}),
    "deit3/l16, 256": Work("deit3/l16", 256, {}),
    "deit3/h14, 32": Work("deit3/h14", 32, {}, _OF_THE_HOST),
    "mae/l16, 512": Work("mae/l16", 512, {}),
}


def compare(
    names: list[str], overrides: dict[str, Any], rounds: int, seconds: float, scratch: Path
) -> Iterator[tuple[str, list[Row]]]:
    """Yield each work's name and rows. A case is timed in `rounds` turns of about `seconds`."""
    contenders = [
        partial(prepare, work.recipe, work.settings | overrides, lever, seconds, scratch)
        for work in map(WORKS.get, names)
        for lever in work.cases
    ]
    rows = one_at_a_time(contenders, rounds)
    for name in names:
        yield name, [{"lever": lever} | next(rows) for lever in WORKS[name].cases]


def prepare(
    recipe: str, settings: dict[str, Any], name: str, seconds: float, scratch: Path
) -> Turn:
    """Compile on a model of two blocks. The whole one is built in its first turn."""
    from cases.engine_step import STEPS, configure
    from vitscale.engine.world import join_world

    lever, world, numbers = LEVERS[name], join_world(), count()
    settings, build = settings | lever.all_settings(scratch), STEPS[lever.library]
    config, on_gpu = configure(recipe, settings), world.device.type == "cuda"
    facts = {"micro_batch_size": config.train.batch_size}
    facts |= _predictions(config, world.device) if lever.library == "vitscale" else {}
    if on_gpu:
        shallow = {"model.depth": 2, "train.cuda_graphs": facts.get("cuda_graphs", False)}
        build(configure(recipe, settings | shallow), world)(0)
        gc.collect()
        torch.cuda.empty_cache()
    left_over = torch.cuda.memory_allocated() if on_gpu else 0

    @cache
    def step() -> Any:
        return build(config, world)

    def timed(steps: int, clock: Clock) -> tuple[float, float]:
        """Return the seconds of a step, and those until the host was done with it."""
        began = clock()
        for number in islice(numbers, steps):
            step()(number)
        launched = clock()
        if on_gpu:
            torch.cuda.synchronize()
        return (clock() - began) / steps, (launched - began) / steps

    def turn(clock: Clock) -> Row:
        # A single step goes into an empty queue, so the host waits as little as it can.
        first, host = timed(1, clock)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        rate = config.train.batch_size / timed(max(2, round(seconds / first)), clock)[0]
        peak = peak_memory(world.device) - left_over + (idle_in_graphs() if on_gpu else 0)
        return facts | {"images_per_s": rate, "host_ms": 1e3 * host, "peak_bytes": peak}

    return turn


def idle_in_graphs() -> int:
    """Return the bytes that CUDA graphs hold for activations, which don't count as allocated."""
    pools = (each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))
    return sum(each["total_size"] - each["allocated_size"] for each in pools)


def _predictions(config: Config, device: torch.device) -> Row:
    from cases.engine_step import workload_of

    workload = workload_of(config, 1, device.type == "cuda")
    gpu = listed_gpu(device_name(device)) or GPUS["h100"]
    step = predict_step(workload, Cluster(gpu), IMAGENET_BYTES)
    return {
        "flops": workload.trace.flops,
        "cuda_graphs": workload.layout.cuda_graphs,
        "predicted_ms": max(step.on_gpu, step.host),
        "predicted_peak_bytes": predict_memory(workload).total,
    }
