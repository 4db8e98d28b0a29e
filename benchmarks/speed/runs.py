"""Time real training runs from JPEG shards, by what they write into metrics.jsonl."""

import json
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import (
    CASES,
    OUT_OF_MEMORY,
    Row,
    Settings,
    SpeedResults,
    as_flags,
    host_is_out_of_memory,
    kill_tree,
    launch,
    read_metrics,
    run,
    start_ranks,
)
from benchmarks.report import write_report
from benchmarks.sample_data import pack_noise
from vitscale.config import Config, load_config
from vitscale.planning.memory import predict_memory
from vitscale.planning.workload import Workload
from vitscale.store.run_folder import RunFolder
from vitscale.weights.checkpoint import Checkpoint, list_checkpoints

PRODUCT = CASES / "probed_pretrain.py"
BARE_LOOP = CASES / "bare_loop.py"


def measure(
    settings: Settings,
    ranks: int,
    on_gpu: bool,
    repeats: int,
    scratch: Path,
    script: Path = PRODUCT,
    recipes: Sequence[str] = (),
) -> Row:
    """Return a run's speed and memory. A repeat is `log.every` steps, after one to warm up."""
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
        kill_tree(job)  # A gentler stop would first write a checkpoint.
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
    """Return one line that says why a run ended early."""
    text = log.read_text()
    if OUT_OF_MEMORY in text.lower():
        return OUT_OF_MEMORY
    print(text)
    return next((line for line in text.splitlines() if "error" in line.lower()), "it ended early")


def large_model(work: Path, model: str, ranks: int, micro_batch_size: int) -> list[Row]:
    """Take four steps of a large model in ZeRO-2 and in ZeRO-3."""
    batch_size = ranks * micro_batch_size
    settings = {
        "data.train": pack_noise(work, 8 * batch_size),
        "model.name": model,
        "model.num_classes": 1000,
        "model.recompute": "full",
        "train.batch_size": batch_size,
        "train.duration": 4,
        "optim.lr": 1e-5,
        "log.every": 1,
    }
    rows = []
    for ds_config in "zero2", "zero3":
        launch(ranks, settings | {"ds_config": ds_config, "output": work / ds_config})
        steps = read_metrics(work / ds_config, "loss")
        rows.append(
            {
                "model": model,
                "ranks": ranks,
                "micro_batch_size": micro_batch_size,
                "ds_config": ds_config,
                "losses": [step["loss"] for step in steps],
                "step_seconds": [round(batch_size / step["images_per_s"], 2) for step in steps],
                "peak_memory_gib": round(steps[-1]["peak_memory_gib"], 2),
            }
        )
    return rows


def scaling(
    runs: Path,
    nodes: list[int],
    gpus_per_node: int,
    samples_per_rank: int,
    steps: int,
    repeats: int,
    output: Path | None,
    submit_flags: list[str],
) -> None:
    """Run one short Slurm job for each node count, one after another, and write the report."""
    results, rows = SpeedResults(output or runs / "scaling.json"), []
    for count in nodes:
        ranks, folder = count * max(1, gpus_per_node), runs / f"nodes-{count}"
        settings = {
            "slurm.nodes": count,
            "slurm.gpus_per_node": gpus_per_node,
            "train.batch_size": ranks * samples_per_rank,
            "train.duration": (1 + repeats) * steps,
            "log.every": steps,
            "output": folder,
        }
        run("vitscale", "submit", "pretrain", *submit_flags, *as_flags(settings))
        rows.append({"nodes": count, "ranks": ranks} | _await_job(folder))
        results.add("scaling", f"{samples_per_rank} images", rows)
    print(f"Wrote {write_report(results.path)}")


def _await_job(folder: Path) -> Row:
    """Wait for a submitted run, and return its speed or its failure."""
    from vitscale.cluster.status import read_status
    from vitscale.cluster.submission import Submission

    submission = Submission.latest_queued(RunFolder(folder))
    while submission.state_in_queue():
        time.sleep(2)

    status = read_status(folder)
    if status.state != "FINISHED":
        return {"failure": (status.message or status.state).splitlines()[0]}
    lines = read_metrics(folder, "images_per_s")[1:]  # The first includes the warm-up.
    header = Checkpoint.open(list_checkpoints(RunFolder(folder).checkpoints)[-1]).header
    return {
        "model": header.settings["model.name"],
        "devices": ", ".join(header.fit.chosen_for.split(", ")[:4]),
        "images_per_s": [line["images_per_s"] for line in lines],
        "data_wait": max(line["data_wait"] for line in lines),
    }
