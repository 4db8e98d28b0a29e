"""Predict the training step on H100s with the null GPU, beside compiled timm under DDP."""

import argparse
import json
import re
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cases import levers
from cases.engine_step import configure, workload_of
from cases.photographs import pack_photographs
from harness import RESULTS, as_flags, environment
from null_gpu.measure import measure
from reporting.predicted import write_predictions
from reporting.rows import Row

from vitscale.planning.hardware import GPUS
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import engine_host_ms, roofline_seconds

FORMAT_VERSION = 2
_HOST_MATTERS_UP_TO = 64  # With a larger micro-batch, the kernels take longer in every case.
_KEPT = (
    *("launches", "replays", "syncs", "sent", "roofline_ms", "kinds_ms", "peak_bytes"),
    "parameters",
)

Case = Callable[[], Row]


class Cases:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch

    def groups(self) -> dict[str, dict[str, Case]]:
        """The first is the one that the host limits, and is measured in several rounds."""
        pair, ungraphed = ("timm", "defaults"), "no CUDA graphs"
        of_stage_3 = "stage 3", "stage 3, no CUDA graphs"
        undropped = levers.UNDROPPED
        groups = {
            "deit3/h14, 64 x 32": self._steps(
                "deit3/h14", 64, 32, {}, *pair, ungraphed, *of_stage_3
            ),
            "deit3/h14, whole run, 64 x 32": {"defaults": partial(self._whole_run, "deit3/h14")},
            "vit/h14, no dropout, 8 x 128": self._steps(
                "vit/h14", 8, 128, undropped, *pair, "no fused kernels", "FP8"
            ),
            "mae/l16, 8 x 512": self._steps("mae/l16", 8, 512, {}, *pair),
            "deit3/l16, 32 x 64": self._steps("deit3/l16", 32, 64, {}, *pair),
            "deit3/b16, 32 x 64": self._steps("deit3/b16", 32, 64, {}, *pair),
        }
        for size in "b16", "l16", "h14":
            groups[f"deit3/{size}, 8 x 256"] = self._steps(f"deit3/{size}", 8, 256, {}, *pair)
            groups[f"deit3/{size}, no drop path, 8 x 256"] = self._steps(
                f"deit3/{size}", 8, 256, undropped, *pair
            )
        for size in "b16", "l16":
            groups[f"vit/{size}, no dropout, 8 x 128"] = self._steps(
                f"vit/{size}", 8, 128, undropped, *pair, "FP8"
            )
        of_the_host = "not compiled", "DeepSpeed's own reduction", "bf16 reduction"
        of_kernels = "no fused kernels", "flash attention", "FP8", "FP8, no fused kernels"
        alone = partial(self._steps, "deit3/h14", 1)
        return groups | {
            "deit3/h14, 1 x 32": alone(32, {}, *pair, ungraphed, *of_stage_3, *of_the_host),
            "deit3/h14, no drop path, 1 x 256": alone(256, undropped, *pair, *of_kernels),
            "deit3/h14, 1 x 256": alone(256, {}, *pair, "no fused kernels", "FP8"),
        }

    def _steps(
        self, recipe: str, ranks: int, size: int, changes: dict[str, Any], *names: str
    ) -> dict[str, Case]:
        settings = {"train.batch_size": ranks * size} | changes
        return {name: partial(self._step, recipe, ranks, settings, name) for name in names}

    def _step(self, recipe: str, ranks: int, settings: dict[str, Any], name: str) -> Row:
        lever = levers.LEVERS[name]
        settings = settings | lever.all_settings(self._scratch)
        row = measure("engine", ranks, recipe=recipe, settings=settings, library=lever.library)
        if lever.library == "vitscale":
            workload = workload_of(configure(recipe, settings), ranks)
            row["planner"] = {
                "host_ms": engine_host_ms(workload),
                "roofline_ms": 1e3 * roofline_seconds(workload, GPUS["h100"]),
                "peak_bytes": predict_memory(workload).total,
            }
        return row

    def _whole_run(self, recipe: str) -> Row:
        shards, output = pack_photographs(self._scratch, 4096), self._scratch / "run"
        settings = {"recipe": recipe, "data.train": shards, "output": output}
        settings |= {"model.num_classes": 1000, "log.every": 20}
        return measure("run", 64, flags=as_flags(settings))


def in_turns(cases: dict[str, Case], rounds: int) -> list[Row]:
    """Only the host's time varies, so only it is kept from every round, if there are any."""
    rows: dict[str, list[Row]] = {name: [] for name in cases}
    for number in range(rounds or 1):
        for name in list(cases)[:: -1 if number % 2 else 1]:
            print(f"  {name}", flush=True)
            rows[name].append(cases[name]())
    return [
        {"case": name, "host_ms": [round(row["host_ms"], 1) for row in measured[:rounds]]}
        | {key: measured[0][key] for key in (*_KEPT, "planner") if key in measured[0]}
        for name, measured in rows.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="Of the first group.")
    parser.add_argument("--only", default="", metavar="REGEX", help="The groups to measure.")
    parser.add_argument("--output", type=Path, default=RESULTS / "null-gpu.json")
    options = parser.parse_args()

    results = {"format_version": FORMAT_VERSION, **environment(), "groups": {}}
    if options.only and options.output.exists():  # The other groups are kept.
        results["groups"] = json.loads(options.output.read_bytes())["groups"]
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, cases) in enumerate(Cases(Path(scratch)).groups().items()):
            if re.search(options.only, name):
                print(name, flush=True)
                is_timed = int(name.rpartition(" ")[2]) <= _HOST_MATTERS_UP_TO
                results["groups"][name] = in_turns(
                    cases, is_timed * (1 if number else options.rounds)
                )
                options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Wrote {write_predictions(options.output)}")


if __name__ == "__main__":
    main()
