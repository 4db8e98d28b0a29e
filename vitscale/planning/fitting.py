"""Choose the micro-batch, recomputation and graphs for a device, and advise if none fits."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import get_args

from vitscale.config.layout import Fit, Layout
from vitscale.config.model import Recompute
from vitscale.config.phases import Phase
from vitscale.planning.hardware import GIB, Cluster, Gpu
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import IMAGENET_BYTES, predict_step
from vitscale.planning.workload import Workload

LEVELS: tuple[Recompute, ...] = get_args(Recompute)

_UNFRAGMENTED = 0.9
_GPU_RESERVE = 2 * GIB  # CUDA's context, NCCL's buffers and the libraries' workspaces
_CPU_RESERVE = GIB  # the interpreter and its libraries
# Matmuls with fewer rows leave a GPU partly idle, and stages 2 and 3 reduce after each of them.
_EFFICIENT_TOKENS = 8192
# Allow for a host this much slower than the measured one, and for jitter among ranks.
_SLOWER_HOST = 1.25


def usable_memory(total: int, on_gpu: bool) -> int:
    """Return how much of a device's memory the predicted tensors may fill."""
    return int(_UNFRAGMENTED * total) - (_GPU_RESERVE if on_gpu else _CPU_RESERVE)


def choose_fit(workload: Workload, usable: int) -> Fit:
    """Choose the micro-batch and recomputation. If nothing fits, choose the least memory.

    Accumulating gradients repeats no work, so it comes before recomputing, for as long as the
    micro-batch stays large enough to keep a GPU busy. But if it takes a second forward pass, any
    recomputation that avoids it is cheaper.
    """
    model, layout = workload.model, workload.layout
    sizes = (
        divisors(layout.local_batch) if layout.micro_batch_is_open else [layout.micro_batch_size]
    )
    levels = LEVELS if model.recompute == "auto" else (model.recompute,)

    def fit(size: int, level: Recompute, blocks: int | None = model.recompute_blocks) -> Fit:
        return Fit(micro_batch_size=size, recompute=level, recompute_blocks=blocks)

    def fits(choice: Fit) -> bool:
        return predict_memory(workload.fitted(choice)).total <= usable

    efficient = efficient_micro_batch(workload)
    enough = next((size for size in sizes if size >= efficient), sizes[-1])
    if workload.spec.repeats_forward and any(fits(fit(sizes[-1], level)) for level in levels):
        enough = sizes[-1]
    fitting = {}
    for level in levels:
        fitting[level] = [size for size in sizes if fits(fit(size, level))]
        if enough in fitting[level]:  # Stop early, so that the other levels need no trace.
            break
    # Take the first level that fits enough, or else the first that fits the most.
    level = max(fitting, key=lambda level: min(max(fitting[level], default=0), enough))
    if not fitting[level]:
        return fit(sizes[0], levels[-1])
    if model.recompute != "auto" or level == "none":
        return fit(fitting[level][-1], level)

    # Recompute only for a micro-batch that is large enough, and in as few blocks as possible.
    size = next((size for size in fitting[level] if size >= enough), fitting[level][-1])
    most = model.recompute_blocks or model.depth
    blocks = bisect_left(range(most), True, key=lambda blocks: fits(fit(size, level, blocks)))
    return fit(size, level, None if blocks == model.depth else blocks)


def choose_graphs(
    workload: Workload, fit: Fit, usable: int, gpu: Gpu, phases: Sequence[Phase]
) -> Fit:
    """Decide `cuda_graphs: auto`. Graphs are on if they fit and the host limits the step.

    Only the GPU's model and the run's settings enter, so the same job always chooses alike.
    """

    def milliseconds(choice: Fit) -> float:
        total = 0.0
        for phase in phases:
            fitted = replace(workload, config=phase.config).fitted(choice)
            step = predict_step(fitted, Cluster(gpu), IMAGENET_BYTES)
            total += len(phase.steps) * max(step.on_gpu, _SLOWER_HOST * step.host)
        return total

    graphed = fit.model_copy(update={"cuda_graphs": True})
    if not workload.layout.graphs_are_open:
        return fit
    fits = predict_memory(workload.fitted(graphed)).total <= usable
    return graphed if fits and milliseconds(graphed) < milliseconds(fit) else fit


def efficient_micro_batch(workload: Workload) -> int:
    """Return the smallest micro-batch that keeps a GPU busy."""
    model = workload.model
    if model.is_resnet:  # Its third stage has a row for each 16 x 16 pixels.
        return math.ceil(_EFFICIENT_TOKENS * 256 / math.prod(model.input_size))
    calls = [call for call in workload.trace.calls if call.block is not None]
    rows = sum(call.passes * call.keep * call.shapes[0][0] for call in calls)
    return math.ceil(_EFFICIENT_TOKENS * len(calls) / (rows or 1))


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


# What to change when a run doesn't fit, or when its GPUs wait.

_MORE_SHARDED = ("zero1", "zero2", "zero3", "zero3_offload")
_WORTHWHILE = 0.97


def ways_to_save_memory(workload: Workload) -> str:
    """Describe a fitted workload's memory, and the next flag of each kind that needs less."""
    model, layout = workload.model, workload.layout
    level = model.recompute if model.recompute != "auto" else "none"
    current = Fit(
        micro_batch_size=layout.micro_batch_size,
        recompute=level,
        recompute_blocks=model.recompute_blocks,
        cuda_graphs=layout.cuda_graphs,
    )

    def changed(**fields: object) -> Workload:
        return workload.fitted(current.model_copy(update=fields))

    smaller = [size for size in divisors(layout.local_batch) if size < layout.micro_batch_size]
    in_all = "" if model.recompute_blocks is None else " --model.recompute_blocks null"
    ladders = [
        {"--train.cuda_graphs false": replace(workload, layout=replace(layout, cuda_graphs=False))},
        {f"--train.micro_batch_size {n}": changed(micro_batch_size=n) for n in smaller[::-1]},
        {
            f"--model.recompute {more}{in_all}": changed(recompute=more, recompute_blocks=None)
            for more in LEVELS[LEVELS.index(level) :]
        },
        {f"--ds_config {name}": workload.under(name).fitted(current) for name in _MORE_SHARDED},
    ]

    needed, lines = predict_memory(workload).total, []
    for ladder in ladders:
        totals = ((flag, predict_memory(other).total) for flag, other in ladder.items())
        if way := next((way for way in totals if way[1] < _WORTHWHILE * needed), None):
            lines.append(f"\n  {way[0]} ({way[1] / GIB:.1f} GiB)")
    return (
        f"A micro-batch of {layout.micro_batch_size} in stage {layout.stage}, with recompute "
        f"{model.recomputation}, is predicted to need {needed / GIB:.1f} GiB. "
        + ("Each of these needs less:" + "".join(lines) if lines else "Use more or larger GPUs.")
    )


def way_to_lift(limit: str, layout: Layout) -> str:
    """Return advice on how to make a step with this limit shorter or cheaper."""
    if limit == "loader":
        return (
            "Give each GPU more CPU cores, pack with --short_side, or on remote storage set "
            "data.disk_cache."
        )
    fewer = "fewer GPUs, each with a larger micro-batch" if layout.ranks > 1 else "a larger batch"
    if limit == "network":
        reduces_often = layout.stage == 0 or (layout.stage > 1 and layout.accumulation > 1)
        ways = {
            "--ds_config zero1, which reduces once a step": reduces_often,
            fewer: True,
            '"communication_data_type": "bf16"': layout.wire_type == "fp32",
        }
    elif limit == "host":
        ways = {
            "--ds_config zero3, if it fits": layout.weights_move,
            "--train.compile true": not layout.compiles,
            "--train.cuda_graphs true": not (layout.weights_move or layout.cuda_graphs),
            fewer: True,
        }
    else:
        return "The GPUs are kept busy. More of them would shorten the run."
    return f"Use {', or '.join(way for way, helps in ways.items() if helps)}."
