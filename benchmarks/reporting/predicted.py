"""The report of what the null GPU predicts."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from reporting.rows import Row, table, with_spread

_SMALL, _VIT = "deit3/h14, 64 x 32", "vit/h14, no dropout, 8 x 128"
_MAE = "mae/l16, 8 x 512"


def write_predictions(source: Path) -> Path:
    results = json.loads(source.read_bytes())
    hardware, groups = results["hardware"], results["groups"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    columns = "Host, ms", "Roofline, ms", "Launches", "Syncs", "Bytes sent a parameter", "Peak, GiB"
    parts = [
        "# The training step on H100s, predicted",
        f"From `{source.name}`, by `benchmarks/gpu_step.py`. **No kernel ran:** every figure is a "
        "prediction from the null GPU, whose method is in docs/speed.md. Host time is the median "
        f"of its rounds, with their range in brackets, on {hardware['cpu']}. Versions: {versions}.",
        "## Against the targets",
        table(["Figure", "Predicted", "Target", "Met"], _targets(groups)),
        "## Speed over timm's",
        "Work is a recipe on ranks x micro-batch, in stage 2 unless another is named. timm has "
        "compiled blocks, autocast, fused AdamW and, on several ranks, DDP's copies and hooks. "
        "Neither side pays for the network. A step is the longer of the host's time and the "
        "roofline. The host is timed only at the micro-batches that it may limit.",
        table(["Work", "CUDA graphs", "By the roofline", "By the step"], _ratios(groups)),
        "## All cases",
        "A replayed graph counts as one launch. A whole run's one sync in 20 steps is its report.",
        table(
            ["Work", "Case", *columns],
            ([work, row["case"], *_cells(row)] for work, rows in groups.items() for row in rows),
        ),
        "## The planner beside the null GPU",
        "Each cell is the planner's figure over the null GPU's.",
        table(["Work", "Case", "Host", "Roofline", "Peak memory"], _planner(groups)),
    ]
    report = source.with_suffix(".md")
    report.write_text("\n\n".join(parts) + "\n")
    return report


def _cells(row: Row) -> list[str]:
    is_step = "parameters" in row  # and not a whole run
    return [
        with_spread(row["host_ms"], 0) if row["host_ms"] else "",
        f"{row['roofline_ms']:.1f}" if is_step else "",
        f"{row['launches']:,.0f}",
        f"{row['syncs']:g}",
        f"{row['sent'] / row['parameters']:.2f}" if is_step and row.get("sent", 0) > 1e6 else "",
        f"{row['peak_bytes'] / 2**30:.1f}" if is_step else "",
    ]


def _of(groups: dict[str, list[Row]], work: str, case: str) -> Row | None:
    return next((row for row in groups.get(work, ()) if row["case"] == case), None)


def _steps(row: Row) -> list[float]:
    return [max(host, row["roofline_ms"]) for host in row["host_ms"]]


def _kernels(row: Row) -> list[float]:
    return [row["roofline_ms"]]


def _over(first: list[float], second: list[float]) -> list[float]:
    return [a / b for a, b in zip(first, second, strict=True)]


def _targets(groups: dict[str, list[Row]]) -> Iterator[list[str]]:
    for what, work, slower, faster, times, target in (
        ("The step over timm's", _SMALL, "timm", "defaults", _steps, 2.3),
        ("Stage 3 over stage 2 without graphs", _SMALL, "no CUDA graphs", "stage 3", _steps, 1),
        ("The roofline over timm's", _VIT, "timm", "defaults", _kernels, 1.15),
        ("The roofline over timm's", _MAE, "timm", "defaults", _kernels, 1.12),
        ("FP8's roofline over bf16's", _VIT, "defaults", "FP8", _kernels, 1.2),
    ):
        if (first := _of(groups, work, slower)) and (second := _of(groups, work, faster)):
            speeds = _over(times(first), times(second))
            is_met = "yes" if median(speeds) >= target else "**no**"
            yield [f"{what}, in speed: {work}", with_spread(speeds, 2), f"≥ {target:g}", is_met]


def _ratios(groups: dict[str, list[Row]]) -> Iterator[list[str]]:
    for work in groups:
        if (timm := _of(groups, work, "timm")) and (ours := _of(groups, work, "defaults")):
            speeds = (_over(times(timm), times(ours)) for times in (_kernels, _steps))
            cells = (with_spread(each, 2) if each else "" for each in speeds)
            yield [work, "on" if ours["replays"] else "off", *cells]


def _planner(groups: dict[str, list[Row]]) -> Iterator[list[str]]:
    for work, rows in groups.items():
        for row in (row for row in rows if "planner" in row):
            measured = row | {"host_ms": median(row["host_ms"] or [0])}
            planned = ((figure, measured[name]) for name, figure in row["planner"].items())
            yield [work, row["case"], *(f"{a / b:.2f}" if b else "" for a, b in planned)]
