"""Whole training steps of real runs, from JPEG shards, as metrics.jsonl reports them."""

import json
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from harness import (
    OUT_OF_MEMORY,
    as_flags,
    host_is_out_of_memory,
    kill_tree,
    read_metrics,
    start_ranks,
)

from cases.turns import Row
from vitscale.config import Config, load_config
from vitscale.planning.memory import predict_memory
from vitscale.planning.workload import Workload

PRODUCT = Path(__file__).with_name("probed_pretrain.py")
BARE_LOOP = Path(__file__).with_name("bare_loop.py")


def measure(
    settings: dict[str, object],
    ranks: int,
    on_gpu: bool,
    repeats: int,
    scratch: Path,
    script: Path = PRODUCT,
    recipes: Sequence[str] = (),
) -> Row:
    """A repeat is `log.every` steps, and one more comes first as a warm-up."""
    row = _describe(load_config(recipes, settings), ranks, on_gpu)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    flags = as_flags(settings | {"output": folder, "train.duration": 10**6, "eval.every": None})
    flags += [f"--recipe={recipe}" for recipe in recipes]
    job = start_ranks(ranks, folder / "log", *flags, script=script)
    try:
        while len(lines := read_metrics(folder, "images_per_s")) <= repeats:
            if host_is_out_of_memory():
                return row | {"failure": OUT_OF_MEMORY}
            if job.poll() is not None:
                return row | {"failure": _cause(folder / "log")}
            time.sleep(0.2)
        state, checks = folder / "state.json", folder / "self_check.json"
        return row | {
            "images_per_s": [line["images_per_s"] for line in lines[1 : 1 + repeats]],
            "data_wait": lines[-1].get("data_wait"),
            "self_check": json.loads(checks.read_text())["checks"] if checks.exists() else None,
            "peak_bytes": round(lines[-1]["peak_memory_gib"] * 2**30),
            "state_bytes": json.loads(state.read_text()) if state.exists() else None,
        }
    finally:
        kill_tree(job)  # a stop would first write a checkpoint
        shutil.rmtree(folder)


def _describe(config: Config, ranks: int, on_gpu: bool) -> Row:
    workload = Workload.of(config, ranks, on_gpu)
    layout, memory = workload.layout, predict_memory(workload)
    return {
        "ds_config": workload.config.ds_config,
        "ranks": ranks,
        "micro_batch_size": layout.micro_batch_size,
        "precision": layout.precision,
        "compiled": layout.compiles,
        "flops": workload.trace.flops,
        "predicted_state_bytes": memory.weights + memory.gradients + memory.optimizer,
        "predicted_peak_bytes": memory.total,
    }


def _cause(log: Path) -> str:
    text = log.read_text()
    if OUT_OF_MEMORY in text.lower():
        return OUT_OF_MEMORY
    print(text)
    return next((line for line in text.splitlines() if "error" in line.lower()), "it ended early")
