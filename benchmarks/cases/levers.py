"""The engine's step with each lever on and off, beside timm's, on one device."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from harness import ROOT

from cases.turns import Clock, Row, Turn, alternate
from vitscale.files import write_text

RECIPE = "deit3/h14"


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


class OnOneDevice(NamedTuple):
    micro_batch_size: int
    changes: dict[str, Any]  # to the recipe
    levers: list[str]

    @property
    def settings(self) -> dict[str, Any]:
        return {"train.batch_size": self.micro_batch_size} | self.changes


LEVERS = {
    "timm": Lever(library="timm"),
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
}
# The host limits the first, and the kernels the others.
ON_ONE_DEVICE = {
    "deit3/h14, 1 x 32": OnOneDevice(
        32,
        {},
        [
            *("timm", "defaults", "no CUDA graphs", "stage 3", "stage 3, no CUDA graphs"),
            *("not compiled", "DeepSpeed's own reduction", "bf16 reduction"),
        ],
    ),
    "deit3/h14, no drop path, 1 x 256": OnOneDevice(
        256,
        {"model.drop_path": 0.0},
        ["timm", "defaults", "no fused kernels", "flash attention", "FP8", "FP8, no fused kernels"],
    ),
    "deit3/h14, 1 x 256": OnOneDevice(256, {}, ["timm", "defaults", "no fused kernels", "FP8"]),
}


def compare(
    name: str, overrides: dict[str, Any], rounds: int, steps: int, scratch: Path
) -> list[Row]:
    """One after another: together their optimisers wouldn't fit on a GPU."""
    work, rows = ON_ONE_DEVICE[name], []
    for lever in work.levers:
        contender = partial(prepare, lever, work.settings | overrides, steps, scratch)
        about = {"lever": lever, "work": name, "micro_batch_size": work.micro_batch_size}
        rows.append(about | alternate([contender], rounds)[0])
    return rows


def prepare(name: str, settings: dict[str, Any], steps: int, scratch: Path) -> Turn:
    from cases.engine_step import STEPS, configure
    from vitscale.engine.world import join_world

    config = configure(RECIPE, settings | LEVERS[name].all_settings(scratch))
    step = STEPS[LEVERS[name].library](config, world := join_world())
    on_gpu = world.device.type == "cuda"
    wait = torch.cuda.synchronize if on_gpu else lambda: None

    def turn(clock: Clock) -> Row:
        wait()
        began = clock()
        for number in range(steps):
            step(number)
        wait()
        row = {"images_per_s": steps * config.train.batch_size / (clock() - began)}
        if on_gpu:
            began = clock()
            step(steps)  # into an empty queue, so that the host waits as little as it can
            row["host_ms"] = 1e3 * (clock() - began)
        return row

    return turn
