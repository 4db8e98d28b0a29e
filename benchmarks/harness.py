"""What the benchmarks share: running the product's commands, and recording results."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
TOOLS = Path(sys.executable).parent


def run(tool: str, *arguments: object) -> float:
    """Run one of the environment's commands. Returns the seconds that it took."""
    start = time.perf_counter()
    subprocess.run([TOOLS / tool, *map(str, arguments)], check=True)
    return time.perf_counter() - start


def pretrain(ranks: int, *flags: object) -> float:
    return run("deepspeed", "--num_gpus", ranks, ROOT / "launch" / "pretrain.py", *flags)


def start_ranks(ranks: int, log: Path, *flags: object) -> psutil.Popen:
    """Start a run under torchrun, in the background."""
    launcher = TOOLS / "torchrun", "--standalone", "--nproc_per_node", ranks
    words = *launcher, ROOT / "launch" / "pretrain.py", *flags
    with log.open("w") as output:
        return psutil.Popen(list(map(str, words)), stdout=output, stderr=subprocess.STDOUT)


def wait_while_running(job: psutil.Popen, condition: Callable[[], object]) -> None:
    while not condition():
        if job.poll() is not None:
            raise SystemExit(f"The run ended too early, with status {job.returncode}.")
        time.sleep(0.01)


def read_metrics(run_folder: Path, name: str) -> list[dict[str, Any]]:
    lines = map(json.loads, (run_folder / "metrics.jsonl").read_text().splitlines())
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


def record(name: str, results: object) -> None:
    """Print the results, and save them with the hardware and versions."""
    import torch

    cpu_lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(": ")[1] for line in cpu_lines if "model name" in line), None)
    content = {
        "hardware": {
            "cpu": cpu or platform.machine(),
            "cores": len(os.sched_getaffinity(0)),
            "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
            "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        },
        "versions": {package: version(package) for package in ("vitscale", "torch", "deepspeed")},
        "results": results,
    }
    text = json.dumps(content, indent=2)
    (ROOT / "benchmarks" / "results" / f"{name}.json").write_text(text + "\n")
    print(text)
