"""The engine's step with each lever on and off, beside timm's, on one device."""

import json
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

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


LEVERS = {
    "timm": Lever(library="timm"),
    "defaults": Lever(),
    "CUDA graphs": Lever({"train.cuda_graphs": True}),
    "DeepSpeed's own reduction": Lever(in_json={"zero_optimization": {"reduce_scatter": False}}),
    "not compiled": Lever({"train.compile": False}),
    "stage 3": Lever({"ds_config": "zero3"}),
    "bf16 reduction": Lever(in_json={"communication_data_type": "bf16"}),
    "FP8": Lever({"train.fp8": True}),
}
# By micro-batch: the host limits the small one, and the kernels the large one.
ON_ONE_DEVICE = {32: list(LEVERS)[:-1], 256: ["timm", "defaults", "FP8"]}


def compare(
    size: int, overrides: dict[str, Any], rounds: int, steps: int, scratch: Path
) -> list[Row]:
    """One after another: together their optimisers wouldn't fit on a GPU."""
    rows = []
    for name in ON_ONE_DEVICE[size]:
        contender = partial(prepare, name, {"train.batch_size": size} | overrides, steps, scratch)
        rows.append({"lever": name, "micro_batch_size": size} | alternate([contender], rounds)[0])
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
