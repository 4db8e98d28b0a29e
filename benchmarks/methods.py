"""Distillation, DINO and Muon: on Fashion-MNIST beside their baselines, and on the null GPU."""

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from statistics import mean, stdev
from typing import Any, NamedTuple

from cases import fashion_mnist
from cases.engine_step import configure, workload_of
from harness import record
from null_gpu.measure import measure

import vitscale
from vitscale.planning.hardware import GPUS
from vitscale.planning.memory import predict_memory
from vitscale.planning.speed import roofline_seconds

SEEDS = 0, 1, 2
SHARED = {"ds_config": "zero0", "data.workers": 0, "eval.every": None, "log.sinks": []}
SHARED |= {"train.batch_size": 64, "train.duration": 1000, "log.diagnostics": None}
SHARED |= {"model.width": 64, "model.depth": 3}
TEACHER = {"model.width": 96, "model.depth": 4, "optim.name": "muon", "optim.lr": 3e-3}
TEACHER |= {"train.batch_size": 128}
STUDENT = {"model.width": 48, "model.depth": 2, "data.subset": 0.05, "augment.mixup": 1.0}
UNLABELLED = {"eval.knn": 20, "eval.knn_bank": 10_000}


class Arm(NamedTuple):
    settings: dict[str, Any]
    rates: tuple[float, ...]  # the first seed chooses among them
    metric: str = "val_top1"


ARMS = {
    "DINO": Arm(
        UNLABELLED | {"objective.name": "dino", "objective.local_crops": 2, "augment.flip": 0.5},
        (3e-4, 1e-3, 3e-3),
        "val_knn_top1",
    ),
    "MAE": Arm(
        UNLABELLED | {"objective.name": "mae", "model.positions": "sincos"},
        (1e-3, 3e-3, 1e-2),
        "val_knn_top1",
    ),
    "random weights": Arm(
        UNLABELLED | {"objective.name": "mae", "train.duration": 1, "train.warmup": 0},
        (0,),
        "val_knn_top1",
    ),
    "AdamW": Arm({}, (1e-3, 3e-3, 1e-2)),
    "Muon": Arm({"optim.name": "muon"}, (1e-3, 3e-3, 1e-2)),
    "student alone": Arm(STUDENT, (1e-3, 3e-3, 1e-2)),
    "distilled student": Arm(STUDENT | {"objective.name": "distill"}, (1e-3, 3e-3, 1e-2)),
}


def train(work: Path, name: str, settings: dict[str, Any]) -> dict[str, float]:
    data = {"data.train": work / "train", "data.val": work / "t10k"}
    return vitscale.train("fashion_mnist", SHARED | data | settings, output=work / name).metrics


def accuracy(work: Path, options: argparse.Namespace) -> dict[str, Any]:
    """One thread for each run. A run that is finished in `work` is not made again."""
    for split in "train", "t10k":
        if not (work / split).exists():
            fashion_mnist.pack(options.source, split, work / split)
    os.environ["OMP_NUM_THREADS"] = "1"
    spawning = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(os.cpu_count(), spawning) as pool,
        ThreadPoolExecutor(len(ARMS)) as arms,
    ):
        teacher = pool.submit(train, work, "teacher", TEACHER)

        def study(name: str) -> dict[str, Any]:
            settings, rates, metric = ARMS[name]
            if settings.get("objective.name") == "distill":
                teacher.result()
                settings = settings | {"objective.teacher": work / "teacher"}

            def scores(runs: list[tuple[float, int]]) -> list[float]:
                started = [
                    pool.submit(
                        train,
                        work,
                        f"{name}-{lr}-{seed}",
                        settings | {"optim.lr": lr, "train.seed": seed},
                    )
                    for lr, seed in runs
                ]
                return [each.result()[metric] for each in started]

            tried = dict(zip(rates, scores([(lr, SEEDS[0]) for lr in rates]), strict=True))
            # While the best is at an end of the range, the range grows.
            while len(rates) > 1 and (best := max(tried, key=tried.get)) in (
                min(tried),
                max(tried),
            ):
                lr = float(f"{best * (3.16 if best == max(tried) else 0.316):.0e}")
                (tried[lr],) = scores([(lr, SEEDS[0])])
            best = max(tried, key=tried.get)
            found = [tried[best], *scores([(best, seed) for seed in SEEDS[1:]])]
            summary = {"lr": best, "scores": found, "mean": mean(found), "deviation": stdev(found)}
            return {"metric": metric, "settings": ARMS[name].settings, "tried": tried} | summary

        results = dict(zip(ARMS, arms.map(study, ARMS), strict=True))
    return {
        "shared": SHARED,
        "teacher": TEACHER | {"val_top1": teacher.result()["val_top1"]},
        "arms": results,
    }


def null_gpu(work: Path, _: argparse.Namespace) -> dict[str, Any]:
    """A step on 32 ranks of 64 samples. The host's time is the least of three rounds'."""
    vitscale.save_model(vitscale.create_model("H/14"), work / "h14")
    taught = {"objective.teacher": str(work / "h14")}
    cases = {
        "deit3/l16 with AdamW": ("deit3/l16", {"optim.name": "adamw"}),
        "deit3/l16 with Muon": ("deit3/l16", {"optim.name": "muon"}),
        "distill/b16 from H/14": ("distill/b16", taught),
        "The same in stage 3": ("distill/b16", taught | {"ds_config": "zero3"}),
        "dino/b16": ("dino/b16", {}),
        "dinov2/l16": ("dinov2/l16", {}),
        "dinov2/l14_21k": ("dinov2/l14_21k", {}),
    }
    kept = (
        "host_ms",
        "roofline_ms",
        "launches",
        "syncs",
        "compiled_graphs",
        "peak_bytes",
        "kinds_ms",
    )
    cases = {name: (r, s | {"train.batch_size": 32 * 64}) for name, (r, s) in cases.items()}
    rounds = [
        {n: measure("engine", 32, recipe=r, settings=s, steps=10) for n, (r, s) in cases.items()}
        for _ in range(3)
    ]
    rows = []
    for name, (recipe, settings) in cases.items():
        counted = min((each[name] for each in rounds), key=lambda each: each["host_ms"])
        workload = workload_of(configure(recipe, settings), 32)
        planner = {
            "roofline_ms": 1e3 * roofline_seconds(workload, GPUS["h100"]),
            "peak_bytes": predict_memory(workload).total,
        }
        rows.append({"case": name, **{key: counted[key] for key in kept}, "planner": planner})
    return {"rows": rows}


PARTS = {"accuracy": accuracy, "null-gpu": null_gpu}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--work", type=Path, help="Keep the runs here, so that it can go on later.")
    if "accuracy" in sys.argv:
        fashion_mnist.add_source_flag(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = options.work or Path(temporary)
        record(f"methods-{options.part}", PARTS[options.part](work, options))


if __name__ == "__main__":
    main()
