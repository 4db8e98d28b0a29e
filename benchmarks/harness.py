"""Run vitscale's commands, and save results with the hardware and versions that gave them."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

import vitscale
from vitscale.store.atomic import write_text

Row = dict[str, Any]  # the figures of one case
Settings = dict[str, Any]  # by dotted name, such as "train.batch_size"

ROOT = Path(__file__).resolve().parents[1]
TOOLS = Path(sys.executable).parent
PRETRAIN = ROOT / "launch" / "pretrain.py"
CASES = ROOT / "benchmarks" / "cases"
EXPERIMENTS = ROOT / "benchmarks" / "experiments"
RESULTS = ROOT / "benchmarks" / "results"
OUT_OF_MEMORY = "out of memory"

_HOST_MARGIN = 500 * 2**20
_PACKAGES = ("torch", "deepspeed", "timm", "pillow")


def run(tool: str, *arguments: object) -> None:
    """Run one of the Python environment's commands, and wait for it."""
    subprocess.run([TOOLS / tool, *map(str, arguments)], check=True)


def launch(ranks: int, settings: Settings, script: Path = PRETRAIN) -> None:
    """Train under DeepSpeed's launcher, and wait for the run."""
    run("deepspeed", "--num_gpus", ranks, script, *as_flags(settings))


def start_ranks(ranks: int, log: Path, *flags: object, script: Path = PRETRAIN) -> psutil.Popen:
    """Start a run under torchrun, in the background."""
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone"
    words = *torchrun, "--nproc_per_node", ranks, script, *flags
    with log.open("w") as output:
        return psutil.Popen(list(map(str, words)), stdout=output, stderr=subprocess.STDOUT)


def kill_tree(process: psutil.Process) -> None:
    """Kill a process and its descendants, and wait until their memory is free."""
    with suppress(psutil.NoSuchProcess):
        members = [process, *process.children(recursive=True)]
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        while any(map(is_alive, members)):
            time.sleep(0.05)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def host_is_out_of_memory() -> bool:
    """Return whether memory is nearly gone, so a case can be ended before the kernel picks one."""
    return psutil.virtual_memory().available < _HOST_MARGIN


def as_flags(settings: Settings) -> list[str]:
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def wait_while_running(job: psutil.Popen, condition: Callable[[], object]) -> None:
    """Wait until `condition` holds. It is an error if the job ends first."""
    while not condition():
        if job.poll() is not None:
            raise SystemExit(f"The run ended too early, with status {job.returncode}.")
        time.sleep(0.01)


def read_metrics(run_folder: Path, name: str) -> list[Row]:
    """Return the lines of metrics.jsonl that have `name`, without any that is half written."""
    file = run_folder / "metrics.jsonl"
    lines = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else [])
    return [line for line in lines if name in line]


def environment() -> dict[str, Any]:
    """Describe this machine's hardware and the versions of the main packages."""
    import torch

    cpu_lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(": ")[1] for line in cpu_lines if "model name" in line), None)
    return {
        "hardware": {
            "cpu": cpu or platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
            "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        },
        # vitscale may be run from a checkout without being installed.
        "versions": {"vitscale": vitscale.__version__} | {p: version(p) for p in _PACKAGES},
    }


def record(path: Path, results: object) -> None:
    """Print the results, and save them with the hardware and versions."""
    text = json.dumps({**environment(), "results": results}, indent=2)
    print(text)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text + "\n")


class SpeedResults:
    """One machine's file of speed results, which is saved after each group of cases.

    An existing file is added to if it has the same hardware, versions and size, and else replaced.
    """

    FORMAT_VERSION = 1

    def __init__(self, path: Path | None, size: str | None = None, **facts: Any) -> None:
        setup = {"format_version": self.FORMAT_VERSION, **environment(), "size": size}
        self.path = path or _default_path(setup["hardware"]["gpus"], size)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        saved = json.loads(self.path.read_bytes()) if self.path.exists() else {}
        if any(saved.get(key) != value for key, value in setup.items()):
            saved = {}
        self._content = setup | facts | {"groups": [], **saved, "notes": []}
        self.errors: list[str] = []  # Running out of memory is a result, not an error.

    def add(self, kind: str, subject: str, rows: list[Row]) -> None:
        """Save a group of rows. Only rows that were measured together may be compared."""
        name = {"kind": kind, "subject": subject}
        others = [g for g in self._content["groups"] if not name.items() <= g.items()]
        self._save(groups=[*others, {**name, "rows": rows}])
        failures = [row["failure"] for row in rows if "failure" in row]
        self.errors += [failure for failure in failures if failure != OUT_OF_MEMORY]
        print(f"Saved {kind}, {subject}: {len(rows)} cases", *failures, sep="; ", flush=True)

    def note(self, text: str) -> None:
        self._save(notes=[*self._content["notes"], text])
        print(text, flush=True)

    def _save(self, **changes: Any) -> None:
        self._content |= changes
        write_text(self.path, json.dumps(self._content, indent=1) + "\n")


def _default_path(gpus: list[str], size: str | None) -> Path:
    if size == "toy":  # Toy figures are not worth keeping.
        return ROOT / "runs" / "speed-toy.json"
    name = re.sub(r"\W+", "-", gpus[0].lower()) if gpus else "cpu"
    return RESULTS / f"speed-{name}.json"
