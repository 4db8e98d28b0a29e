"""vitscale compare"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from vitscale.cli.parser import Parser
from vitscale.cli.results import make_folder
from vitscale.comparison.runs import Experiment, choose_metric, differences
from vitscale.errors import UserError


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="Run folders, finished or not.")
    add("--output", type=Path, metavar="DIR", help="Plot into compute.png and data.png there.")
    add("--metric", help="What to plot. Default: val_top1, or the probe's accuracy.")
    add("--json", action="store_true", help="Print a JSON list, with an object for each run.")
    options = parser.parse(args)
    runs = list(map(Experiment.read, options["runs"]))
    metric, settings = choose_metric(runs, options["metric"]), differences(runs)
    rows = [
        {
            "run": run.path,
            **{name: run.settings[name] for name in settings},
            "samples": run.samples,
            "step": run.step,
            "total_steps": run.total_steps,
            "flops": run.step * run.flops_per_step,
            **run.last,
        }
        for run in runs
    ]
    if options["json"]:
        print(json.dumps(rows))
    else:
        _show(rows)
    if options["output"]:
        _plot(runs, metric, options["output"])


def _show(rows: list[dict[str, Any]]) -> None:
    def cell(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)

    titles = list(dict.fromkeys(title for row in rows for title in row))
    table = Table(*titles, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(cell(row.get(title)) for title in titles))
    Console(markup=False, highlight=False, emoji=False, width=10_000).print(table)


def _plot(runs: list[Experiment], metric: str | None, folder: Path) -> None:
    if metric is None:
        raise UserError("No run has been evaluated yet, so there is nothing to plot.")
    from vitscale.comparison.plots import against_compute, against_data

    make_folder(folder)
    if unfinished := [run.path for run in runs if not run.is_finished]:
        print(
            f"data.png leaves out what has not finished: {', '.join(unfinished)}", file=sys.stderr
        )
    for name, plot in ("compute.png", against_compute), ("data.png", against_data):
        plot(runs, metric).savefig(folder / name, dpi=110)
        print(f"Wrote {folder / name}", file=sys.stderr)
