"""The report of what the null GPU predicts."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from reporting.rows import Row, table, with_spread

_WHOLE_RUN, _SMALL = "deit3/h14, whole run, 64 x 32", "deit3/h14, 64 x 32"
_STAGE_3, _LARGE = "deit3/h14, stage 3, 64 x 32", "deit3/h14, 8 x 256"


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
        table(["Figure", "Predicted", "Target", "Met"], _targets(groups, results["baseline"])),
        "## All cases",
        "Work is a recipe on ranks x micro-batch, in stage 2 unless another is named. "
        f"`{results['baseline']}` is that commit. timm has compiled blocks, autocast and fused "
        "AdamW, and no DDP. A replayed graph counts as one launch, and hides its kernels and its "
        "memory. A whole run's one sync in 20 steps is its report.",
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
        with_spread(row["host_ms"], 0),
        f"{row['roofline_ms']:.1f}" if "roofline_ms" in row else "",
        f"{row['launches']:,.0f}",
        f"{row['syncs']:g}",
        f"{row['sent'] / row['parameters']:.2f}" if is_step and row.get("sent", 0) > 1e6 else "",
        f"{row['peak_bytes'] / 2**30:.1f}" if "roofline_ms" in row else "",
    ]


def _targets(groups: dict[str, list[Row]], baseline: str) -> Iterator[list[str]]:
    def of(work: str, case: str) -> Row:
        return next(row for row in groups[work] if row["case"] == case)

    def host(work: str, case: str) -> list[float]:
        pairs = zip(of(work, case)["host_ms"], of(work, baseline)["host_ms"], strict=True)
        return [now / before for now, before in pairs]

    def line(what: str, values: list[float], target: float, at_most: bool = True) -> list[str]:
        is_met = median(values) <= target if at_most else median(values) >= target
        bound = f"{'≤' if at_most else '≥'} {target:g}"
        return [what, with_spread(values, 2), bound, "yes" if is_met else "**no**"]

    if _WHOLE_RUN in groups:
        yield line(
            f"Host time of a whole run, over `{baseline}`'s", host(_WHOLE_RUN, "defaults"), 0.65
        )
        yield line("The same with CUDA graphs", host(_WHOLE_RUN, "CUDA graphs"), 0.25)
    if _STAGE_3 in groups:
        yield line(f"Host time in stage 3, over `{baseline}`'s", host(_STAGE_3, "stage 3"), 0.35)
    if _SMALL in groups:
        row = of(_SMALL, "defaults")
        yield line("Host syncs in a step", [row["syncs"]], 0)
        yield line("Bytes sent a parameter", [round(row["sent"] / row["parameters"], 2)], 6)
    if _LARGE in groups:
        speed = of(_LARGE, "timm")["roofline_ms"] / of(_LARGE, "defaults")["roofline_ms"]
        yield line("Speed by the roofline at 8 x 256, over timm's", [speed], 2.4, at_most=False)


def _planner(groups: dict[str, list[Row]]) -> Iterator[list[str]]:
    for work, rows in groups.items():
        for row in (row for row in rows if "planner" in row):
            # The allocator's count leaves out what a graph's pool holds for its activations.
            names = (
                ("host_ms", "roofline_ms", "peak_bytes") if "roofline_ms" in row else ("host_ms",)
            )
            measured = row | {"host_ms": median(row["host_ms"])}
            yield [work, row["case"], *(f"{row['planner'][n] / measured[n]:.2f}" for n in names)]
