"""The report's tables. Each function gives a section, or nothing if it has no results."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from reporting.rows import Row, groups, label, matching, rate, table, with_spread
from reporting.targets import Ratio

_MIB = 2**20


def _section(
    title: str, text: str, header: Sequence[str], lines: Iterable[Sequence[object]]
) -> str:
    lines = list(lines)
    return f"## {title}\n\n{text}\n\n{table(header, lines)}" if lines else ""


def _cells(row: Row, measured: Callable[[Row], list[object]]) -> list[object]:
    if "failure" in row:
        return [row["failure"].replace("|", "/")]
    return [with_spread(row["images_per_s"]), *measured(row)]


def _against_prediction(measured: int, predicted: int | None) -> list[str]:
    return [f"{measured / _MIB:,.0f}", f"{predicted / measured - 1:+.1%}" if predicted else ""]


def targets(ratios: list[Ratio]) -> str:
    def verdict(ratio: Ratio) -> list[str]:
        if ratio.target is None:
            return []
        return [
            f"{'≤' if ratio.at_most else '≥'} {ratio.target:g}",
            "yes" if ratio.is_met else "**no**",
        ]

    return _section(
        "Against the targets",
        "Each ratio is vitscale's figure over its peer's, which is timm unless another is named.",
        ["Ratio", "Of", "Measured", "Target", "Met"],
        # A miss gets a digit more, or it could round to its target.
        (
            [r.what, r.subject, with_spread(r.values, 2 if r.is_met else 3), *verdict(r)]
            for r in ratios
        ),
    )


def levers(results: Row) -> str:
    def measured(row: Row, timm: list[Row]) -> list[object]:
        step_ms, is_ours = 1e3 * row["micro_batch_size"] / rate(row), "flops" in row
        return [
            f"{rate(row) / rate(timm[0]):.2f}" if timm else "",
            f"{rate(row) * row['flops'] / results['peak_flops']:.0%}" if is_ours else "",
            f"{step_ms:.1f}",
            f"{row['predicted_ms'] / step_ms - 1:+.0%}" if is_ours else "",
            f"{row['host_ms']:.0f}",
            *_against_prediction(row["peak_bytes"], row.get("predicted_peak_bytes")),
        ]

    def case(row: Row) -> str:
        return row["lever"] + " (graphs)" * row.get("cuda_graphs", False)

    columns = "Over timm", "Utilisation", "Step, ms", "Planner's error", "Host, ms", "Peak, MiB"
    return _section(
        "The training step",
        "Forward, backward, clipping and AdamW on one device and ready images. Work is a recipe "
        "and its micro-batch. The host's time includes any wait for room in the GPU's queue.",
        ["Work", "Case", "Images/s", *columns, "Planner's error"],
        (
            [work, case(row), *_cells(row, partial(measured, timm=matching(rows, lever="timm")))]
            for work, rows in groups(results, "levers")
            for row in rows
        ),
    )


def passes(results: Row, kind: str, title: str) -> str:
    def measured(row: Row) -> list[object]:
        return [
            f"{rate(row) * row['flops'] / results['peak_flops']:.0%}",
            *_against_prediction(row["activation_bytes"], row["predicted_activation_bytes"]),
            f"{row['peak_bytes'] / _MIB:,.0f}",
        ]

    def work(model: str, row: Row) -> str:
        drop_path = f", drop path {row['drop_path']:g}" if row["drop_path"] else ""
        return f"{model} x {row['micro_batch_size']}{drop_path}"

    columns = "Images/s", "Utilisation", "Activations, MiB", "Planner's error", "Peak, MiB"
    return _section(
        title,
        "The model alone, on one micro-batch of ready images.",
        ["Work", "Case", *columns],
        (
            [work(model, row), label(row), *_cells(row, measured)]
            for model, rows in groups(results, kind)
            for row in rows
        ),
    )


def steps(results: Row) -> str:
    on_gpu = bool(results["hardware"]["gpus"])

    def lines() -> Iterable[list[object]]:
        for kind in "run", "overhead", "layouts", "precision":
            for model, rows in groups(results, kind):
                for row in rows:
                    # In `layouts` a CPU rank has one core. Otherwise it has them all.
                    devices = row["ranks"] if on_gpu else 1
                    if kind == "layouts" and not on_gpu:
                        devices = row["ranks"] / results["hardware"]["cores"]
                    yield line(model, row, devices * results["peak_flops"])

    def line(model: str, row: Row, peak: float) -> list[object]:
        def measured(row: Row) -> list[object]:
            state = row["state_bytes"]
            return [
                f"{rate(row) * row['flops'] / peak:.0%}",
                *(_against_prediction(state, row["predicted_state_bytes"]) if state else ["", ""]),
                f"{row['peak_bytes'] / _MIB:,.0f}",
            ]

        case = ", ".join(filter(None, [row.get("library"), row["ds_config"], row["precision"]]))
        return [f"{model} x {row['micro_batch_size']}", case, row["ranks"], *_cells(row, measured)]

    columns = "Images/s", "Utilisation", "State, MiB", "Planner's error", "Peak, MiB"
    return _section(
        "Whole training steps",
        "Real runs from JPEG shards, with AdamW. Memory is one rank's; state is its weights, "
        "gradients and optimiser.",
        ["Work of a rank", "Case", "Ranks", *columns],
        lines(),
    )


def index(results: Row) -> str:
    def growth(row: Row, smallest: Row) -> list[str]:
        pairs = zip(row["private_bytes_by_epoch"], smallest["private_bytes_by_epoch"], strict=True)
        return [f"{(large - small) / 1e6:.1f}" for large, small in pairs]

    return _section(
        "The index's cost in a worker",
        "Anonymous memory and page tables, in MB more than a worker has on a single shard. The "
        "target is under 50 for 14 million samples.",
        ["Samples", "After epoch 1", "After epoch 2", "After epoch 3"],
        (
            [f"{row['samples']:,}", *growth(row, rows[0])]
            for _, rows in groups(results, "index")
            for row in rows[1:]
        ),
    )


def scaling(results: Row) -> str:
    def measured(row: Row, rows: list[Row]) -> list[object]:
        first = matching(rows)[0]
        efficiency = rate(row) / row["ranks"] / (rate(first) / first["ranks"])
        return [f"{efficiency:.0%}", f"{row['data_wait']:.0%}", row["devices"]]

    return _section(
        "Scaling under Slurm",
        "Each rank has the same work at every size. Efficiency is against the smallest job.",
        ["Work of a rank", "Nodes", "Ranks", "Images/s", "Efficiency", "Data wait", "Devices"],
        (
            [work, row["nodes"], row["ranks"], *_cells(row, lambda r, rows=rows: measured(r, rows))]
            for work, rows in groups(results, "scaling")
            for row in rows
        ),
    )
