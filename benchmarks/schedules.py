"""Accuracy against FLOPs for the schedules that save compute, on Fashion-MNIST. It resumes."""

import argparse
import json
import math
import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from cases import fashion_mnist
from harness import ROOT, TOOLS, as_flags, record

SEEDS = 0, 1, 2
LENGTHS = 200, 400, 800
COOLING = 0.2  # of a run's length
SETTINGS = {
    "recipe": "fashion_mnist",
    "model.patch_size": 4,
    "model.width": 64,
    "data.workers": 0,
    "train.batch_size": 64,
    "train.warmup": 40,
    "eval.every": "null",
}
_PROGRESSIVE = {"train.early_sizes": "16,20", "train.early_sizes_until": "40%,70%"}
_DROPOUT = {"model.patch_dropout": 0.5, "train.patch_dropout_until": "80%"}
SAVING = {
    "progressive resolution": _PROGRESSIVE,
    "patch dropout": _DROPOUT,
    "both": _PROGRESSIVE | _DROPOUT,
}


def train(work: Path, name: str, seed: int, steps: int, flags: dict[str, object]) -> Path:
    """On one core."""
    output = work / f"{name}, {steps} steps, seed {seed}"
    flags = SETTINGS | flags | {"train.seed": seed, "train.duration": steps, "output": output}
    flags |= {"data.train": work / "train", "data.val": work / "t10k"}
    if not (output / "model").exists():
        with Path(f"{output}.log").open("w") as log:
            words = [TOOLS / "vitscale", "pretrain", *as_flags(flags)]
            subprocess.run(words, stdout=log, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return output


def cool_downs(work: Path, seed: int) -> dict[tuple[str, int], Path]:
    """The longest run keeps milestones, and the shorter ones branch from them."""
    starts = {steps: round(steps * (1 - COOLING)) for steps in LENGTHS}
    flags = {"optim.schedule": "rsqrt", "optim.timescale": 400, "train.cooldown": f"{COOLING:.0%}"}
    milestones = {"checkpoint.milestones": ",".join(map(str, starts.values()))}
    trunk = train(work, "cool-down", seed, LENGTHS[-1], flags | milestones)
    runs = {("cool-down", LENGTHS[-1]): trunk}
    for steps in LENGTHS[:-1]:
        origin = {"checkpoint.branch_from": trunk / "checkpoints" / f"step-{starts[steps]:08d}"}
        runs["cool-down", steps] = train(work, "cool-down", seed, steps, flags | origin)
    return runs


def summarise(runs: list[Path]) -> dict[str, object]:
    rows = json.loads(subprocess.check_output([TOOLS / "vitscale", "compare", *runs, "--json"]))
    top1 = [round(row["val_top1"], 2) for row in rows]
    return {"flops": rows[0]["flops"], "mean": round(statistics.mean(top1), 2), "by_seed": top1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "schedules", metavar="DIR")
    fashion_mnist.add_source_flag(parser)
    options = parser.parse_args()
    work = options.runs
    for split, count in ("train", 25_600), ("t10k", 5_000):
        if not (work / split).exists():
            fashion_mnist.pack(options.source, split, work / split, count)

    arms = [("cosine", steps, {}) for steps in LENGTHS]
    arms += [(name, steps, flags) for name, flags in SAVING.items() for steps in LENGTHS[1:]]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        cooled = [pool.submit(cool_downs, work, seed) for seed in SEEDS]
        jobs = {
            (name, steps): [pool.submit(train, work, name, seed, steps, flags) for seed in SEEDS]
            for name, steps, flags in arms
        }
    runs = {arm: [job.result() for job in of_arm] for arm, of_arm in jobs.items()}
    runs |= {arm: [job.result()[arm] for job in cooled] for arm in sorted(cooled[0].result())}
    rows = [{"arm": arm, "steps": steps, **summarise(each)} for (arm, steps), each in runs.items()]

    curve = [(math.log(row["flops"]), row["mean"]) for row in rows if row["arm"] == "cosine"]
    for row in rows:  # where it lies between the cosine runs
        at_equal_flops = np.interp(math.log(row["flops"]), *zip(*curve, strict=True), left=np.nan)
        gain = None if np.isnan(at_equal_flops) else round(row["mean"] - at_equal_flops, 2)
        row["over_cosine_at_equal_flops"] = gain
    record("schedules", {"settings": SETTINGS, "arms": SAVING, "seeds": SEEDS, "runs": rows})


if __name__ == "__main__":
    main()
