"""`vitscale status` shows the state and the progress of runs."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from vitscale.cli.parser import Parser
from vitscale.cli.results import best_first, show_table
from vitscale.cluster.status import Status, read_status
from vitscale.store.json_files import as_json
from vitscale.store.metrics_file import merit
from vitscale.store.run_folder import BEST, with_members


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_argument("run", type=Path, nargs="+", help="A run's folder, a sweep's, or several.")
    parser.add_argument("--json", action="store_true", help="A JSON object; for several, a list.")
    options = parser.parse(args)
    with redirect_stdout(sys.stderr):  # Warnings must not mix with the results.
        statuses = {path: read_status(path) for path in with_members(options["run"])}
    if list(statuses) == options["run"][:1]:
        _show_one(*statuses.popitem(), options["json"])
        return
    ranked = best_first(statuses, lambda path: _merit(statuses[path]))
    if options["json"]:
        print(as_json([{"run": str(path), **asdict(statuses[path])} for path in ranked]))
    else:
        columns = "best", "step", "time left", "job", "state"
        lines = {path: _lines(statuses[path]) for path in ranked}
        show_table([{"run": path} | {n: lines[path].get(n) for n in columns} for path in ranked])


def _merit(status: Status) -> float | None:
    return status.best_score and merit(str(status.best_metric), status.best_score)


def _show_one(path: Path, status: Status, wants_json: bool) -> None:
    if wants_json:
        print(as_json(asdict(status)))
    else:
        lines = _lines(status) | ({"its source": f"{path}{BEST}"} if status.best_step else {})
        print("\n".join(f"{name:12}{text}" for name, text in lines.items()))


def _lines(status: Status) -> dict[str, str]:
    """Return the text to show under each title."""
    lines = {"state": status.state + (f": {status.message}" if status.message else "")}
    if status.job_id:
        lines["job"] = status.job_id
    if status.total_steps:
        lines["step"] = f"{status.step:,} of {status.total_steps:,}"
    if status.images_per_s:
        lines["speed"] = f"{status.images_per_s:,.2f} images/s"
    if status.seconds_left:
        lines["time left"] = f"{timedelta(seconds=round(status.seconds_left))} at that speed"
    if status.checkpoint_step:
        lines["checkpoint"] = f"step {status.checkpoint_step:,}"
    if status.milestones:
        lines["milestones"] = ", ".join(f"step {step:,}" for step in status.milestones)
    if status.best_top1 is not None:
        lines["best"] = f"step {status.best_step:,}, top-1 {status.best_top1:.2f}%"
    elif status.best_step:
        lines["best"] = f"step {status.best_step:,}, {status.best_metric} {status.best_score:.4g}"
    if status.best_is_ema:
        lines["best"] += ", by the averaged weights"
    return lines
