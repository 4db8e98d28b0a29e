"""Print the manual's table of what the planner predicts for large models on H100s."""

from reporting.rows import table

from vitscale.config import load_config
from vitscale.planning.forecast import IMAGENET, forecast
from vitscale.planning.hardware import GIB, GPUS, Cluster


def line(name: str, gpus: int) -> list[str]:
    flags = {"model.name": name, "train.batch_size": 4096, "train.duration": "300ep"}
    result = forecast(load_config([], flags, demo=False), gpus, Cluster(GPUS["h100"]), IMAGENET)
    cells = [
        f"{o.micro_batch_size} x {o.accumulation}, {o.memory_bytes['total'] / GIB:.0f}"
        + ("" if o.recompute == "none" else f", `{o.recompute}`")
        for o in result.options
    ]
    sent = result.options[2].exchanged_bytes / GIB
    return [name, f"{gpus:,}", *cells, f"{sent:.0f}", f"{result.hours:.1f}", result.limit]


if __name__ == "__main__":
    stages = [f"Stage {stage}" for stage in range(4)]
    lines = [line(name, gpus) for name in ("H/14", "G/14") for gpus in (8, 32, 64, 256, 1024)]
    print(table(["Model", "GPUs", *stages, "GiB sent a step, stage 2", "Hours", "Limit"], lines))
