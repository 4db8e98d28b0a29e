"""`vitscale compare` tabulates and plots runs against each other."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from vitscale.cli.parser import Parser
from vitscale.cli.results import best_first, make_folder, show_table
from vitscale.cluster.status import read_status
from vitscale.errors import UserError
from vitscale.evaluation.comparison import Experiment, choose_metric, differences
from vitscale.store.atomic import refuse_to_overwrite
from vitscale.store.json_files import as_json
from vitscale.store.metrics_file import is_loss
from vitscale.store.run_folder import RunFolder, with_members


def run(parser: Parser, args: Sequence[str]) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="Runs, finished or not, or a sweep.")
    add("--output", type=Path, metavar="DIR", help="Plot into compute.png and data.png there.")
    add("--metric", help="What to plot and rank by. Default: val_top1, or else a probe's.")
    add("--json", action="store_true", help="Print a JSON list, with an object for each run.")
    parser.add_overwrite()
    options = parser.parse(args)
    with redirect_stdout(sys.stderr):  # Warnings must not mix with the results.
        rows, runs, metric = _rows(options["runs"], options["metric"])
    if options["json"]:
        print(as_json(rows))
    else:
        show_table(rows)
    if options["output"]:
        _plot(runs, metric, options["output"], options["overwrite"])


def _rows(
    given: list[Path], asked: str | None
) -> tuple[list[dict[str, Any]], list[Experiment], str | None]:
    """Return the table's rows, the runs that have started, and the metric to compare them by."""
    paths = with_members(given)
    # A run of a sweep may have failed, or be waiting, with nothing to read.
    started = (
        path for path, swept in paths.items() if swept is None or RunFolder(path).info.exists()
    )
    runs = {path: Experiment.read(path) for path in started}
    metric = choose_metric(list(runs.values()), asked)
    settings = differences(list(runs.values()))
    rows = []
    for path, swept in paths.items():
        row: dict[str, Any] = {"run": str(path)}
        if swept is not None:
            row |= {"state": read_status(path).state, **swept}
        rows.append(row | (_figures(runs[path], settings, metric) if path in runs else {}))
    if metric and any(swept is not None for swept in paths.values()):
        rows = best_first(rows, lambda row: row.get(f"best_{metric}"), is_loss(metric))
    return rows, list(runs.values()), metric


def _figures(run: Experiment, settings: list[str], metric: str | None) -> dict[str, Any]:
    return {
        **{name: run.settings.get(name) for name in settings},
        "samples": run.samples,
        "step": run.step,
        "total_steps": run.info.total_steps,
        "flops": run.info.flops_until(run.step),
        **run.last,
        **({f"best_{metric}": run.best(metric)} if metric in run.curves else {}),
    }


def _plot(runs: list[Experiment], metric: str | None, folder: Path, overwrite: bool) -> None:
    if metric is None:
        raise UserError("No run has been evaluated yet, so there is nothing to plot.")
    from vitscale.evaluation.plots import against_compute, against_data, save

    plots = {folder / "compute.png": against_compute, folder / "data.png": against_data}
    for path in plots:
        refuse_to_overwrite(path, overwrite)
    make_folder(folder)
    if unfinished := [run.path for run in runs if not run.is_finished]:
        print(
            f"data.png leaves out what has not finished: {', '.join(unfinished)}", file=sys.stderr
        )
    for path, plot in plots.items():
        save(plot(runs, metric), path)
        print(f"Wrote {path}", file=sys.stderr)
