"""The cases of the engine's step, and their timing on one device beside timm's.

A work is a recipe at a micro-batch size. A lever is one change to the default way of running it.
"""

import gc
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.harness import ROOT, Row, Settings
from benchmarks.turns import Clock, Turn, one_at_a_time
from vitscale.config import Config
from vitscale.planning.hardware import GPUS, Cluster, listed_gpu
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import IMAGENET_BYTES, predict_step
from vitscale.store.atomic import write_text
from vitscale.training.devices import device_name, peak_memory


@dataclass(frozen=True)
class Lever:
    settings: Settings = field(default_factory=dict)
    in_json: dict[str, Any] = field(default_factory=dict)  # changes to ds_configs/zero2.json
    library: str = "vitscale"

    def all_settings(self, scratch: Path) -> Settings:
        """Return the settings. Any changed DeepSpeed config is written into `scratch`."""
        if not self.in_json:
            return self.settings
        content = json.loads((ROOT / "ds_configs" / "zero2.json").read_text())
        for key, value in self.in_json.items():
            content[key] = content[key] | value if isinstance(value, dict) else value
        path = scratch / f"{'-'.join(self.in_json)}.json"
        write_text(path, json.dumps(content))
        return self.settings | {"ds_config": str(path)}


class Work(NamedTuple):
    recipe: str
    micro_batch_size: int
    levers: tuple[str, ...] = ()  # besides timm and the defaults
    without: str = ""  # the name of the recipe's regulariser, if that is switched off
    ranks: int = 1

    @property
    def title(self) -> str:
        return f"{self.recipe}, no {self.without}" if self.without else self.recipe

    @property
    def settings(self) -> Settings:
        settings: Settings = {"train.batch_size": self.ranks * self.micro_batch_size}
        if self.without:
            settings |= {"model.drop_path": 0.0, "model.dropout": 0.0}
        return settings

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
_KERNELS = "no fused kernels", "flash attention", "FP8"
_MEMORY = "recompute cheap", "recompute mlp", "recompute full", "timm, checkpointing"
_GRAPHS = "no CUDA graphs", "stage 3", "stage 3, no CUDA graphs"
_HOST = "not compiled", "DeepSpeed's own reduction"

# The vit recipes go without dropout, because timm's model has none.
_vit = partial(Work, without="dropout")
_MAE = Work("mae/l16", 512)
_DEIT3 = {size: Work(f"deit3/{size}", 256) for size in ("b16", "l16", "h14")}

# These are timed on one real device, the most telling first in case time runs out.
WORKS = {
    f"{work.title}, {work.micro_batch_size}": work
    for work in (
        _vit("vit/h14", 128, _KERNELS + _MEMORY),
        _DEIT3["h14"]._replace(levers=("FP8",)),
        _vit("vit/b16", 256),
        _vit("vit/l16", 128),
        _DEIT3["b16"],
        _DEIT3["l16"],
        Work("deit3/h14", 32, ("no CUDA graphs", "stage 3", *_HOST)),
        _MAE,
    )
}
# These are counted on the null GPU, which can pretend to have many ranks.
NULL_GPU_WORKS = {
    f"{work.title}, {work.ranks} x {work.micro_batch_size}": work
    for work in (
        Work("deit3/h14", 32, _GRAPHS, ranks=64),
        _vit("vit/h14", 128, ("no fused kernels", "FP8"), ranks=8),
        _MAE._replace(ranks=8),
        Work("deit3/l16", 64, ranks=32),
        Work("deit3/b16", 64, ranks=32),
        *(w._replace(without=off, ranks=8) for w in _DEIT3.values() for off in ("", "drop path")),
        _vit("vit/b16", 128, ("FP8",), ranks=8),
        _vit("vit/l16", 128, ("FP8",), ranks=8),
        Work("deit3/h14", 32, (*_GRAPHS, *_HOST, "bf16 reduction")),
        _DEIT3["h14"]._replace(levers=(*_KERNELS, "FP8, no fused kernels"), without="drop path"),
        _DEIT3["h14"]._replace(levers=("no fused kernels", "FP8")),
    )
}


def compare(
    names: list[str], overrides: Settings, rounds: int, seconds: float, scratch: Path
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


def prepare(recipe: str, settings: Settings, name: str, seconds: float, scratch: Path) -> Turn:
    """Return one lever's turn.

    Many cases prepare on the GPU at once, so this compiles on a model of two blocks. The whole
    model is built in the first turn.
    """
    # The engine imports DeepSpeed, which only the contenders' processes need.
    from benchmarks.speed.engine_step import STEPS, configure, idle_in_graphs
    from vitscale.engine.world import join_world

    lever, world, numbers = LEVERS[name], join_world(), count()
    settings, build = settings | lever.all_settings(scratch), STEPS[lever.library]
    config, on_gpu = configure(recipe, settings), world.device.type == "cuda"
    facts = {"micro_batch_size": config.train.batch_size}
    if lever.library == "vitscale":
        facts |= _predictions(config, world.device)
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
        """Return the seconds of a step, and the seconds that the host took to launch it."""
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


def _predictions(config: Config, device: torch.device) -> Row:
    """Return what the planner expects of the step on this device."""
    from benchmarks.speed.engine_step import workload_of

    workload = workload_of(config, 1, device.type == "cuda")
    gpu = listed_gpu(device_name(device)) or GPUS["h100"]
    step = predict_step(workload, Cluster(gpu), IMAGENET_BYTES)
    return {
        "flops": workload.trace.flops,
        "cuda_graphs": workload.layout.cuda_graphs,
        "predicted_ms": max(step.on_gpu, step.host),
        "predicted_peak_bytes": predict_memory(workload).total,
    }
