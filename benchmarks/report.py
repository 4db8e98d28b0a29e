"""Write Markdown pages and plots from saved results, and print the planner's table."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.harness import RESULTS, Row, SpeedResults

PREDICTED_FORMAT_VERSION = 2  # of the null GPU's results

_MIB = 2**20
_MODEL_ORDER = ("B/16", "L/16", "H/14")
_COLOURS = {"vitscale": "#1f6fb4", "timm": "#d9822b"}


def report(files: list[Path]) -> None:
    patterns = "speed-*.json", "scaling-*.json", "null-gpu.json"
    for source in files or sorted(path for pattern in patterns for path in RESULTS.glob(pattern)):
        print(f"Wrote {write_report(source)}")


def write_report(source: Path) -> Path:
    """Write the page for a file of results beside that file, and return the page's path."""
    results = json.loads(source.read_bytes())
    if results.get("format_version") == SpeedResults.FORMAT_VERSION:
        parts = _measured_page(results, source)
    elif results.get("format_version") == PREDICTED_FORMAT_VERSION:
        parts = _predicted_page(results, source)
    else:
        raise SystemExit(
            f"{source} has no report. Give the results of speed, gpu-report, gpu-step or scaling."
        )
    page = source.with_suffix(".md")
    page.write_text("\n\n".join(filter(None, parts)) + "\n")
    return page


def planned() -> None:
    """Print the manual's table of what the planner predicts for large models on H100s."""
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

    stages = [f"Stage {stage}" for stage in range(4)]
    lines = [line(name, gpus) for name in ("H/14", "G/14") for gpus in (8, 32, 64, 256, 1024)]
    print(table(["Model", "GPUs", *stages, "GiB sent a step, stage 2", "Hours", "Limit"], lines))


# Reading and formatting rows


def groups(results: Row, *kinds: str) -> Iterator[tuple[str, list[Row]]]:
    """Yield the subject and rows of each group of these kinds, small models first."""
    chosen = [group for group in results["groups"] if group["kind"] in kinds]
    rank = {name: number for number, name in enumerate(_MODEL_ORDER)}
    for group in sorted(chosen, key=lambda group: rank.get(group["subject"], 0)):
        yield group["subject"], group["rows"]


def matching(rows: Iterable[Row], **fields: object) -> list[Row]:
    """Return the rows that have these values and didn't fail."""
    return [row for row in rows if "failure" not in row and fields.items() <= row.items()]


def rate(row: Row) -> float:
    return median(row["images_per_s"])


def speed_ratios(ours: Sequence[Row], peers: Sequence[Row]) -> list[float]:
    """Return each round's ratio of the fastest variants, or nothing if a side has no rows."""
    if not (ours and peers):
        return []
    first, second = (max(rows, key=rate)["images_per_s"] for rows in (ours, peers))
    return [a / b for a, b in zip(first, second, strict=True)]


def label(row: Row) -> str:
    """Name a variant of the forward and backward pass, such as "timm, compiled"."""
    compiled = {"no": "eager", "by block": "compiled", "whole": "compiled whole"}[row["compiled"]]
    words = [row["library"], compiled]
    if row["recompute"] != "none":
        words.append(row["recompute"] if row["library"] == "vitscale" else "checkpointing")
    if row["attention"] != "auto":
        words.append(f"{row['attention']} attention")
    return ", ".join(words)


def with_spread(values: Sequence[float], digits: int | None = None) -> str:
    """Format the values as "median (lowest to highest)"."""
    if digits is None and median(values) >= 100:
        digits = 0
    elif digits is None:
        digits = 3 if median(values) < 0.5 else 2
    middle, low, high = (f"{f(values):,.{digits}f}" for f in (median, min, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    """Format a Markdown table. A short line is padded with empty cells."""
    padded = [[*line, *[""] * (len(header) - len(line))] for line in lines]
    rows = [header, ["---"] * len(header), *padded]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def _versions(results: Row) -> str:
    return ", ".join(f"{name} {version}" for name, version in results["versions"].items())


# The page of measured results. A section with no results is left out.


class Ratio(NamedTuple):
    """vitscale's figure over a peer's from the same group of cases, for each round."""

    what: str
    subject: str
    values: list[float]
    is_speed: bool = True


def _measured_page(results: Row, source: Path) -> list[str]:
    ratios = [ratio for ratio in _peer_ratios(results) if ratio.values]

    def picture(name: str, has_data: object, draw: Callable[[Path], None]) -> str:
        if not has_data:
            return ""
        path = source.with_name(f"{source.stem}-{name}.png")
        draw(path)
        return f"![{name}]({path.name})"

    scaled = [rows for _, rows in groups(results, "layouts", "scaling")]
    has_scaling = any(len({row["ranks"] for row in rows}) > 1 for rows in scaled)
    return [
        f"# Speed and memory\n\n{_introduction(results, source)}",
        _section(
            "Compared with peers",
            "Each ratio is vitscale's figure over its peer's, which is timm unless another is "
            "named. Each side is its best variant, compiled or not.",
            ["Ratio", "Of", "Measured"],
            ([ratio.what, ratio.subject, with_spread(ratio.values, 2)] for ratio in ratios),
        ),
        picture("ratios", ratios, partial(_plot_ratios, ratios)),
        _levers_section(results),
        _passes_section(results, "passes", "Forward and backward"),
        picture("memory", any(groups(results, "passes")), partial(_plot_trade_off, results)),
        _passes_section(results, "drop_path", "Forward and backward, with drop path"),
        _steps_section(results),
        _scaling_section(results),
        picture("scaling", has_scaling, partial(_plot_scaling, results)),
        _index_section(results),
    ]


def _introduction(results: dict, source: Path) -> str:
    hardware = results["hardware"]
    gpus = f"{len(hardware['gpus'])} x {hardware['gpus'][0]}" if hardware["gpus"] else "no GPU"
    lines = [
        f"`python -m benchmarks report` wrote this page from `{source.name}`.",
        "The manual's benchmarks page has the methods.",
        "A figure is the median of its repeats, with their range in brackets.",
        f"\nMachine: {hardware['cores']} cores of {hardware['cpu']}, {hardware['memory_gib']} GiB, "
        f"{gpus}. Versions: {_versions(results)}.",
    ]
    if peak := results.get("peak_flops"):
        lines.append(f"Utilisation is a share of {peak / 1e9:,.0f} GFLOP/s.")
    if results.get("size") == "toy":
        lines.append("\n**These are toy sizes, which only show that the benchmarks run.**")
    for _, (row,) in groups(results, "tests"):
        lines.append(f"\nThe tests in `tests/gpu`: {row['summary']}.")
    lines += [f"\n{note}" for note in results.get("notes", ())]
    return "\n".join(lines)


def _peer_ratios(results: Row) -> Iterator[Ratio]:
    """Yield every ratio. One whose two sides weren't both measured has no values."""
    for kind, what in ("passes", "no drop path"), ("drop_path", "DeiT III's drop path"):
        for model, rows in groups(results, kind):
            yield Ratio(f"Speed, {what}", model, speed_ratios(*_sides(rows, "none", "none")))

    for level, timm_level in ("cheap", "none"), ("mlp", "none"), ("full", "full"):
        peer = "timm's checkpointing" if timm_level == "full" else "no checkpointing"
        sides = [(m, _sides(rows, level, timm_level)) for m, rows in groups(results, "passes")]
        for model, (ours, peers) in sides:
            least = [min(row["activation_bytes"] for row in side) for side in (ours, peers) if side]
            shares = [least[0] / least[1]] if len(least) == 2 else []
            yield Ratio(f"Activations, `{level}` against {peer}", model, shares, is_speed=False)
        for model, (ours, peers) in sides:
            yield Ratio(f"Speed, `{level}` against {peer}", model, speed_ratios(ours, peers))

    for model, rows in groups(results, "overhead"):
        ours, bare = (matching(rows, library=name) for name in ("vitscale", "bare loop"))
        yield Ratio("Whole step, against a bare DeepSpeed loop", model, speed_ratios(ours, bare))


def _sides(rows: list[Row], our_level: str, timm_level: str) -> tuple[list[Row], list[Row]]:
    """Return vitscale's rows and timm's, each at its own level of recomputation."""
    return (
        matching(rows, library="vitscale", recompute=our_level, attention="auto"),
        matching(rows, library="timm", recompute=timm_level),
    )


def _section(
    title: str, text: str, header: Sequence[str], lines: Iterable[Sequence[object]]
) -> str:
    lines = list(lines)
    return f"## {title}\n\n{text}\n\n{table(header, lines)}" if lines else ""


def _cells(row: Row, measured: Callable[[Row], list[object]]) -> list[object]:
    """Return a row's speed and its `measured` cells, or else why it failed."""
    if "failure" in row:
        return [row["failure"].replace("|", "/")]
    return [with_spread(row["images_per_s"]), *measured(row)]


def _against_prediction(measured: int, predicted: int | None) -> list[str]:
    """Return the measured bytes in MiB, and the planner's error."""
    return [f"{measured / _MIB:,.0f}", f"{predicted / measured - 1:+.1%}" if predicted else ""]


def _levers_section(results: Row) -> str:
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
        return f"{row['lever']} (graphs)" if row.get("cuda_graphs") else row["lever"]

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


def _passes_section(results: Row, kind: str, title: str) -> str:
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


def _steps_section(results: Row) -> str:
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


def _index_section(results: Row) -> str:
    def growth(row: Row, smallest: Row) -> list[str]:
        pairs = zip(row["private_bytes_by_epoch"], smallest["private_bytes_by_epoch"], strict=True)
        return [f"{(large - small) / 1e6:.1f}" for large, small in pairs]

    return _section(
        "The index's cost in a worker",
        "Anonymous memory and page tables, in MB more than a worker has on a single shard.",
        ["Samples", "After epoch 1", "After epoch 2", "After epoch 3"],
        (
            [f"{row['samples']:,}", *growth(row, rows[0])]
            for _, rows in groups(results, "index")
            for row in rows[1:]
        ),
    )


def _scaling_section(results: Row) -> str:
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


def _plot_ratios(ratios: list[Ratio], path: Path) -> None:
    speeds = [ratio for ratio in ratios if ratio.is_speed][::-1]
    figure = Figure((9, 1 + 0.3 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    for position, ratio in enumerate(speeds):
        middle = median(ratio.values)
        spread = [[middle - min(ratio.values)], [max(ratio.values) - middle]]
        axes.barh(position, middle, xerr=spread, color=_COLOURS["vitscale"], ecolor="grey")
    names = [f"{ratio.what.replace('`', '')}: {ratio.subject}" for ratio in speeds]
    axes.set_yticks(range(len(speeds)), names, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("Speed, vitscale / peer. Grey is the range of the rounds.")
    figure.savefig(path, dpi=110)


def _plot_trade_off(results: Row, path: Path) -> None:
    models = list(groups(results, "passes"))
    figure = Figure((1 + 4 * len(models), 4.2), layout="constrained")
    for axes, (model, rows) in zip(
        figure.subplots(1, len(models), squeeze=False)[0], models, strict=True
    ):
        cases = matching(rows, attention="auto")
        for row, marker in zip(cases, "osD^v<>PX*hp", strict=False):
            point = row["activation_bytes"] / 2**20 / row["micro_batch_size"], rate(row)
            axes.plot(*point, marker, color=_COLOURS[row["library"]], label=label(row))
        axes.set(title=model, xlabel="Activations, MiB an image", ylabel="Images/s")
        axes.set_xlim(left=0)
        axes.legend(fontsize=7, loc="lower right")
    figure.savefig(path, dpi=110)


def _plot_scaling(results: Row, path: Path) -> None:
    figure = Figure((5.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for subject, rows in groups(results, "layouts", "scaling"):
        measured = [row for row in matching(rows) if row.get("ds_config", "zero2") == "zero2"]
        measured.sort(key=lambda row: row["ranks"])
        ranks = [row["ranks"] for row in measured]
        speed_ups = [ranks[0] * rate(row) / rate(measured[0]) for row in measured]
        axes.plot(ranks, speed_ups, "o-", label=subject)
    axes.axline((1, 1), slope=1, color="grey", linestyle=":", label="linear")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.set(xlabel="Ranks", ylabel="Speed, in single ranks")
    axes.legend()
    figure.savefig(path, dpi=110)


# The page of the null GPU's predictions

_SMALL, _VIT = "deit3/h14, 64 x 32", "vit/h14, no dropout, 8 x 128"
_MAE = "mae/l16, 8 x 512"


def _predicted_page(results: Row, source: Path) -> list[str]:
    hardware, works, versions = results["hardware"], results["groups"], _versions(results)
    columns = "Host, ms", "Roofline, ms", "Launches", "Syncs", "Bytes sent a parameter", "Peak, GiB"
    return [
        "# The training step on H100s, predicted",
        f"`python -m benchmarks gpu-step` wrote this page from `{source.name}`. **No kernel ran:** "
        "every figure is a prediction from the null GPU, whose method is in the manual. Host time "
        f"is the median of its rounds, with their range in brackets, on {hardware['cpu']}. "
        f"Versions: {versions}.",
        "## Main figures",
        table(["Figure", "Predicted"], _main_figures(works)),
        "## Speed over timm's",
        "Work is a recipe on ranks x micro-batch, in stage 2 unless another is named. timm has "
        "compiled blocks, autocast, fused AdamW and, on several ranks, DDP's copies and hooks. "
        "Neither side pays for the network. A step is the longer of the host's time and the "
        "roofline. The host is timed only at the micro-batches that it may limit.",
        table(["Work", "CUDA graphs", "By the roofline", "By the step"], _over_timm(works)),
        "## All cases",
        "A replayed graph counts as one launch. A whole run's one sync in 20 steps is its report.",
        table(
            ["Work", "Case", *columns],
            (
                [work, row["case"], *_predicted_cells(row)]
                for work, rows in works.items()
                for row in rows
            ),
        ),
        "## The planner beside the null GPU",
        "Each cell is the planner's figure over the null GPU's.",
        table(["Work", "Case", "Host", "Roofline", "Peak memory"], _planner_ratios(works)),
    ]


def _predicted_cells(row: Row) -> list[str]:
    is_step = "parameters" in row  # A whole run's row has none.
    return [
        with_spread(row["host_ms"], 0) if row["host_ms"] else "",
        f"{row['roofline_ms']:.1f}" if is_step else "",
        f"{row['launches']:,.0f}",
        f"{row['syncs']:g}",
        f"{row['sent'] / row['parameters']:.2f}" if is_step and row.get("sent", 0) > 1e6 else "",
        f"{row['peak_bytes'] / 2**30:.1f}" if is_step else "",
    ]


def _find_case(works: dict[str, list[Row]], work: str, case: str) -> Row | None:
    return next((row for row in works.get(work, ()) if row["case"] == case), None)


def _step_ms(row: Row) -> list[float]:
    """Return each round's step, which is the longer of the host's time and the roofline."""
    return [max(host, row["roofline_ms"]) for host in row["host_ms"]]


def _roofline_ms(row: Row) -> list[float]:
    return [row["roofline_ms"]]


def _over(first: list[float], second: list[float]) -> list[float]:
    return [a / b for a, b in zip(first, second, strict=True)]


def _main_figures(works: dict[str, list[Row]]) -> Iterator[list[str]]:
    for what, work, slower, faster, times in (
        ("The step over timm's", _SMALL, "timm", "defaults", _step_ms),
        ("Stage 3 over stage 2 without graphs", _SMALL, "no CUDA graphs", "stage 3", _step_ms),
        ("The roofline over timm's", _VIT, "timm", "defaults", _roofline_ms),
        ("The roofline over timm's", _MAE, "timm", "defaults", _roofline_ms),
        ("FP8's roofline over bf16's", _VIT, "defaults", "FP8", _roofline_ms),
    ):
        first, second = _find_case(works, work, slower), _find_case(works, work, faster)
        if first and second:
            yield [f"{what}, in speed: {work}", with_spread(_over(times(first), times(second)), 2)]


def _over_timm(works: dict[str, list[Row]]) -> Iterator[list[str]]:
    for work in works:
        timm, ours = _find_case(works, work, "timm"), _find_case(works, work, "defaults")
        if timm and ours:
            speeds = (_over(times(timm), times(ours)) for times in (_roofline_ms, _step_ms))
            cells = (with_spread(ratios, 2) if ratios else "" for ratios in speeds)
            yield [work, "on" if ours["replays"] else "off", *cells]


def _planner_ratios(works: dict[str, list[Row]]) -> Iterator[list[str]]:
    for work, rows in works.items():
        for row in (row for row in rows if "planner" in row):
            measured = row | {"host_ms": median(row["host_ms"] or [0])}
            pairs = ((figure, measured[name]) for name, figure in row["planner"].items())
            yield [work, row["case"], *(f"{a / b:.2f}" if b else "" for a, b in pairs)]
