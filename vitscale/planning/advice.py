"""What to change when a run doesn't fit, or when its GPUs wait."""

from vitscale.config.fit import Fit
from vitscale.config.layout import Layout
from vitscale.planning.fitting import LEVELS, divisors
from vitscale.planning.memory import GIB, predict_memory
from vitscale.planning.workload import Workload

_MORE_SHARDED = ("zero1", "zero2", "zero3", "zero3_offload")
_WORTHWHILE = 0.97


def ways_to_save_memory(workload: Workload) -> str:
    """For a workload that is fitted: the next flag of each kind that would need less."""
    model, layout = workload.model, workload.layout
    level = model.recompute if model.recompute != "auto" else "none"
    now = Fit(
        micro_batch_size=layout.micro_batch_size,
        recompute=level,
        recompute_blocks=model.recompute_blocks,
    )

    def changed(**fields: object) -> Workload:
        return workload.fitted(now.model_copy(update=fields))

    smaller = [size for size in divisors(layout.share) if size < layout.micro_batch_size]
    in_all = "" if model.recompute_blocks is None else " --model.recompute_blocks null"
    ladders = [
        {f"--train.micro_batch_size {n}": changed(micro_batch_size=n) for n in smaller[::-1]},
        {
            f"--model.recompute {more}{in_all}": changed(recompute=more, recompute_blocks=None)
            for more in LEVELS[LEVELS.index(level) :]
        },
        {f"--ds_config {name}": workload.under(name).fitted(now) for name in _MORE_SHARDED},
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
    """What would make a step with this limit shorter, or cheaper."""
    fewer = "fewer GPUs, each with a larger micro-batch"
    if limit == "loader":
        return (
            "Give each GPU more CPU cores, pack with --short_side, or on remote storage set "
            "data.disk_cache."
        )
    if limit == "network":
        once = ["--ds_config zero1, which reduces once a step"] * (
            layout.stage == 0 or (layout.stage > 1 and layout.accumulation > 1)
        )
        in_bf16 = ['"communication_data_type": "bf16"'] * (layout.wire_type == "fp32")
        return f"Use {', or '.join([*once, fewer, *in_bf16])}."
    if limit == "host":
        ways = ["--ds_config zero2, if it fits"] * (layout.stage == 3)
        ways += ["--train.compile true"] * (not layout.compiles)
        ways += ["--train.cuda_graphs true"] * (layout.stage < 3 and not layout.cuda_graphs)
        return f"Use {', or '.join([*ways, fewer])}."
    return "The GPUs are kept busy. More of them would shorten the run."
