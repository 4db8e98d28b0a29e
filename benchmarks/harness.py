"""What the benchmarks share: running the product's commands, and recording results."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import vitscale

ROOT = Path(__file__).resolve().parents[1]
TOOLS = Path(sys.executable).parent
PRETRAIN = ROOT / "launch" / "pretrain.py"
RESULTS = ROOT / "benchmarks" / "results"
OUT_OF_MEMORY = "out of memory"

_HOST_MARGIN = 500 * 2**20
_PACKAGES = ("vitscale", "torch", "deepspeed", "timm", "pillow")


def run(tool: str, *arguments: object) -> float:
    """Run one of the environment's commands. Returns the seconds that it took."""
    start = time.perf_counter()
    subprocess.run([TOOLS / tool, *map(str, arguments)], check=True)
    return time.perf_counter() - start


def pretrain(ranks: int, *flags: object) -> float:
    return run("deepspeed", "--num_gpus", ranks, PRETRAIN, *flags)


def start_ranks(ranks: int, log: Path, *flags: object, script: Path = PRETRAIN) -> psutil.Popen:
    """Start a run under torchrun, in the background."""
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone"
    words = *torchrun, "--nproc_per_node", ranks, script, *flags
    with log.open("w") as output:
        return psutil.Popen(list(map(str, words)), stdout=output, stderr=subprocess.STDOUT)


def kill_tree(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        members = [process, *process.children(recursive=True)]
        for member in members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        while any(map(_holds_memory, members)):
            time.sleep(0.05)


def _holds_memory(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def host_is_out_of_memory() -> bool:
    """ColumnChoice while a case runs, so that the kernel's killer never has to choose a process."""
    return psutil.virtual_memory().available < _HOST_MARGIN


def as_flags(settings: dict[str, object]) -> list[str]:
    return [word for name, value in settings.items() for word in (f"--{name}", str(value))]


def wait_while_running(job: psutil.Popen, condition: Callable[[], object]) -> None:
    while not condition():
        if job.poll() is not None:
            raise SystemExit(f"The run ended too early, with status {job.returncode}.")
        time.sleep(0.01)


def read_metrics(run_folder: Path, name: str) -> list[dict[str, Any]]:
    """The whole lines so far that have `name`."""
    file = run_folder / "metrics.jsonl"
    lines = map(json.loads, file.read_text().split("\n")[:-1] if file.exists() else [])
    return [line for line in lines if name in line]


def pack_noise_jpegs(work: Path, count: int) -> Path:
    """Shards of 500x375 JPEGs in 8 classes, for measurements that the pictures don't affect."""
    rng = np.random.default_rng(0)
    for number in range(count):
        path = work / "images" / f"class-{number % 8}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(0, 256, (94, 125, 3), dtype=np.uint8))
        coarse.resize((500, 375)).save(path, quality=90)
    run("vitscale", "pack", work / "images", work / "shards", "--samples_per_shard", 16)
    return work / "shards"


def environment() -> dict[str, Any]:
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
        "versions": {package: _version(package) for package in _PACKAGES},
    }


def _version(package: str) -> str:
    # vitscale may be run from a checkout without being installed.
    return vitscale.__version__ if package == "vitscale" else version(package)


def record(name: str, results: object) -> None:
    """Print the results, and save them with the hardware and versions."""
    text = json.dumps({**environment(), "results": results}, indent=2)
    (RESULTS / f"{name}.json").write_text(text + "\n")
    print(text)
