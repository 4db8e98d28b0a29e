"""Predict the training step on H100s with the null GPU, beside timm and an earlier commit."""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from cases import levers
from cases.engine_step import configure
from cases.photographs import pack_photographs
from harness import RESULTS, ROOT, as_flags, environment
from null_gpu.measure import measure
from reporting.predicted import write_predictions
from reporting.rows import Row

from vitscale.planning.hardware import GPUS
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import engine_host_ms, roofline_seconds
from vitscale.planning.workload import Workload

FORMAT_VERSION = 1
_KEPT = "launches", "syncs", "sent", "roofline_ms", "kinds_ms", "peak_bytes", "parameters"

Case = Callable[[], Row]


class Cases:
    def __init__(self, baseline: str, scratch: Path) -> None:
        self._scratch = scratch
        self._baseline = baseline
        self._tree = scratch / "baseline"
        self._tree.mkdir()
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", baseline, "--"])
        subprocess.run(["tar", "-x", "-C", self._tree], input=archive, check=True)
        self._shards = pack_photographs(scratch, 4096)

    def groups(self) -> dict[str, dict[str, Case]]:
        usual = "timm", "defaults", "CUDA graphs"
        return {
            "deit3/h14, whole run, 64 x 32": self._whole_runs("deit3/h14"),
            "deit3/h14, 64 x 32": self._steps("deit3/h14", 64, 32, *usual, "bf16 reduction"),
            "deit3/h14, stage 3, 64 x 32": self._steps("deit3/h14", 64, 32, "stage 3"),
            "deit3/h14, 8 x 256": self._steps("deit3/h14", 8, 256, *usual[:2], "FP8"),
            "vit/h14, 32 x 128": self._steps("vit/h14", 32, 128, "defaults", "FP8"),
            "deit3/l16, 32 x 64": self._steps("deit3/l16", 32, 64, *usual),
            "deit3/b16, 8 x 256": self._steps("deit3/b16", 8, 256, *usual),
            "mae/l16, 64 x 64": self._steps("mae/l16", 64, 64, *usual[1:]),
            **{
                f"{levers.RECIPE}, 1 x {size}": {
                    name: partial(self._step, levers.RECIPE, 1, size, name) for name in names
                }
                for size, names in levers.ON_ONE_DEVICE.items()
            },
        }

    def _steps(self, recipe: str, ranks: int, size: int, *names: str) -> dict[str, Case]:
        step = partial(self._step, recipe, ranks, size)
        first = next(name for name in names if name != "timm")
        cases = {self._baseline: partial(step, first, self._tree)}
        return cases | {name: partial(step, name) for name in names}

    def _step(self, recipe: str, ranks: int, size: int, name: str, tree: Path | None = None) -> Row:
        lever = levers.LEVERS[name]
        settings = {"train.batch_size": ranks * size} | lever.all_settings(self._scratch)
        row = measure(
            "engine", ranks, tree, recipe=recipe, settings=settings, library=lever.library
        )
        if tree is None and lever.library == "vitscale":
            workload = Workload.of(configure(recipe, settings), ranks, on_gpu=True)
            row["planner"] = {
                "host_ms": engine_host_ms(workload),
                "roofline_ms": 1e3 * roofline_seconds(workload, GPUS["h100"]),
                "peak_bytes": predict_memory(workload).total,
            }
        return row

    def _whole_runs(self, recipe: str) -> dict[str, Case]:
        def run(settings: dict[str, Any], tree: Path | None = None) -> Row:
            output = tempfile.mkdtemp(dir=self._scratch)
            settings = settings | {"recipe": recipe, "data.train": self._shards, "output": output}
            settings |= {"model.num_classes": 1000, "log.every": 20}
            return measure("run", 64, tree, flags=as_flags(settings))

        return {
            self._baseline: partial(run, {}, self._tree),
            "defaults": partial(run, {}),
            "CUDA graphs": partial(run, {"train.cuda_graphs": True}),
        }


def in_turns(cases: dict[str, Case], rounds: int) -> list[Row]:
    """Only the host's time varies, so only it is kept from every round."""
    rows: dict[str, list[Row]] = {name: [] for name in cases}
    for number in range(rounds):
        for name in list(cases)[:: -1 if number % 2 else 1]:
            rows[name].append(cases[name]())
            print(f"  {name}: {rows[name][-1]['host_ms']:.0f} ms of host time", flush=True)
    return [
        {"case": name, "host_ms": [round(row["host_ms"], 1) for row in measured]}
        | {key: measured[0][key] for key in (*_KEPT, "planner") if key in measured[0]}
        for name, measured in rows.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default="a84cd1c", help="A commit. Default: a84cd1c.")
    parser.add_argument("--rounds", type=int, default=3, help="Of the first three groups.")
    parser.add_argument("--only", default="", metavar="TEXT", help="The groups that are named so.")
    parser.add_argument("--output", type=Path, default=RESULTS / "null-gpu.json")
    options = parser.parse_args()

    results = {"format_version": FORMAT_VERSION, **environment(), "baseline": options.baseline}
    results["groups"] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, cases) in enumerate(
            Cases(options.baseline, Path(scratch)).groups().items()
        ):
            if options.only in name:
                print(name, flush=True)
                results["groups"][name] = in_turns(cases, options.rounds if number < 3 else 1)
                options.output.write_text(json.dumps(results, indent=1) + "\n")
    print(f"Wrote {write_predictions(options.output)}")


if __name__ == "__main__":
    main()
