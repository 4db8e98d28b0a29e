"""`vitscale doctor` reports on the machines, and names what would stop or slow a run."""

import sys
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING

from vitscale.cli.parser import Parser
from vitscale.errors import Failure
from vitscale.planning.hardware import GIB
from vitscale.store.json_files import as_json
from vitscale.training.configuration import run_config

if TYPE_CHECKING:
    from vitscale.cluster.doctor import Facts, Finding


def run(parser: Parser, args: Sequence[str]) -> None:
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    options, flags = parser.parse_with_run(args)
    config = run_config(flags, demo=False)

    try:
        from vitscale.engine.world import join_world, leave_world
    except Exception as error:
        raise Failure(f"torch or DeepSpeed can't be imported: {error!r}") from error
    from vitscale.cluster.doctor import all_reduce_speed, diagnose, gather_facts, try_training

    world = join_world()
    ranks = world.on_all(lambda: gather_facts(config, world.device))
    speed = all_reduce_speed(world)
    findings, path = diagnose(config, ranks, speed), None
    if not any(finding.effect == "stops" for finding in findings):
        with redirect_stdout(sys.stderr):  # The log must not mix with the JSON.
            path, trial_findings = try_training(config, world, ranks)
        findings = trial_findings + findings
    leave_world()
    if not world.is_first:
        return
    report = {
        "ranks": list(map(asdict, ranks)),
        "all_reduce_bytes_per_s": speed,
        "self_check": path,
        "findings": [finding._asdict() for finding in findings],
    }
    lines = _lines(ranks, speed, path, findings)
    print(as_json(report) if options.json else "\n".join(lines), flush=True)
    if any(finding.effect == "stops" for finding in findings):
        raise Failure("A run would stop here.")


def _lines(
    ranks: list["Facts"], speed: float | None, path: str | None, findings: list["Finding"]
) -> Iterator[str]:
    first, hosts = ranks[0], {facts.host for facts in ranks}
    devices = Counter(f"{facts.device}, {facts.memory_bytes / GIB:.0f} GiB" for facts in ranks)
    shared = min(facts.free_shared_bytes for facts in ranks) / GIB
    rows = [
        ("versions", ", ".join(f"{name} {version}" for name, version in first.versions.items())),
        ("ranks", f"{len(ranks)} on {len(hosts)} host{'s' if len(hosts) > 1 else ''}"),
        ("devices", "; ".join(f"{count} x {device}" for device, count in devices.items())),
        ("attention", f"{first.kernel or 'none'}, in {first.precision}"),
        ("loader", f"{first.cpus} CPUs and {first.workers} workers for each rank"),
        ("shared memory", f"{shared:.1f} GiB free"),
        ("all-reduce", f"{speed / 1e9:.2f} GB/s" if speed else "not measured: use a launcher"),
        ("self-check", f"passed: {path}" if path else "not passed"),
    ]
    for effect, message, where in findings:
        named = f" On {textwrap.shorten(', '.join(where), 80)}." if set(where) != hosts else ""
        rows.append((f"{effect} a run", message + named))
    yield from (f"{name:15}{text}" for name, text in rows)
    if not findings:
        yield "Nothing was found that would stop or slow a run."
