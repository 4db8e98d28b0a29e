"""vitscale status"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from vitscale.cli.parser import Parser
from vitscale.cluster.status import Status, read_status


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_argument("run", type=Path, help="A run folder.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    options = parser.parse(args)
    status = read_status(options["run"])
    if options["json"]:
        print(json.dumps(asdict(status)))
    else:
        print("\n".join(f"{name:12}{text}" for name, text in _lines(status).items()))


def _lines(status: Status) -> dict[str, str]:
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
    if status.best_step:
        lines["best"] = f"step {status.best_step:,}, top-1 {status.best_top1:.2f}%"
    return lines
