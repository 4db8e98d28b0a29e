"""Run a training experiment on Fashion-MNIST, as a YAML file in experiments/ describes it.

The file has these keys:

    method    the entry of METHODS that trains the arms and summarises them
    result    the name of the file in results/, if it isn't the experiment's
    data      each folder's split, and its `images` in shards or `per_class` in class folders
    ranks     if given, each run goes under DeepSpeed's launcher with so many ranks
    at_once   how many runs train at a time. Default: one on each core, with one thread each
    seeds     each arm is trained once with each seed
    settings  what all runs share
    arms      each arm's name and settings

Runs start in the experiment's folder, so a setting can name `train` or `runs/teacher` as a path.
"""

import json
import math
import multiprocessing
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import numpy as np
import yaml

import vitscale
from benchmarks.harness import (
    EXPERIMENTS,
    RESULTS,
    TOOLS,
    Row,
    Settings,
    launch,
    read_metrics,
    record,
)
from benchmarks.sample_data import pack_fashion_mnist, write_fashion_mnist
from vitscale.errors import Failure


def accuracy(experiment: str, runs: Path | None, source: Path, output: Path | None) -> None:
    file = Path(experiment if experiment.endswith(".yaml") else EXPERIMENTS / f"{experiment}.yaml")
    if not file.exists():
        raise SystemExit(f"There is no {file}. `accuracy --help` lists the experiments.")
    spec, source = yaml.safe_load(file.read_text()), source.absolute()
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(runs or temporary, file.stem)
        work.mkdir(parents=True, exist_ok=True)
        with chdir(work):
            results = Experiment(spec, source).run()
    record(output or RESULTS / f"{spec.get('result', file.stem)}.json", results)


class Experiment:
    """An experiment's data and runs, in the current folder. Finished ones are not made again."""

    def __init__(self, spec: dict[str, Any], source: Path) -> None:
        self.spec = spec
        self.settings: Settings = spec["settings"]
        self.arms: dict[str, Any] = spec.get("arms", {})
        self.seeds: list[int] = spec.get("seeds", [0])
        self.pack_seconds = 0.0
        for name, data in spec["data"].items():
            folder, split = Path(name), data["split"]
            if folder.exists():
                continue
            if "per_class" in data:
                write_fashion_mnist(source, split, folder, data["per_class"])
            else:
                self.pack_seconds += pack_fashion_mnist(source, split, folder, data.get("images"))

    def run(self) -> Any:
        if "at_once" not in self.spec:
            os.environ["OMP_NUM_THREADS"] = "1"
        workers = self.spec.get("at_once", len(os.sched_getaffinity(0)))
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as self._pool:
            return METHODS[self.spec["method"]](self)

    def train(self, name: str, settings: Settings) -> Path:
        """Train one run when a worker is free, and return its folder."""
        folder = _run_folder(name)
        settings = {"data.train": "train"} | self.settings | settings
        if "val" in self.spec["data"]:
            settings["data.val"] = "val"
        self._pool.submit(_train, folder, settings, self.spec.get("ranks")).result()
        return folder

    def probe(self, folder: Path, block: int) -> float:
        """Return the top-1 of a linear probe on a block's features, once a worker is free."""
        return self._pool.submit(_probe, folder, block).result()

    def train_seeds(self, name: str, settings: Settings, also: Iterable[str] = ()) -> list[Path]:
        """Train once with each seed, which goes into `train.seed` and the settings in `also`."""

        def train(seed: int) -> Path:
            seeds = dict.fromkeys(["train.seed", *also], seed)
            return self.train(f"{name}, seed {seed}", settings | seeds)

        return list(_for_each(self.seeds, train).values())


def _run_folder(name: str) -> Path:
    return Path("runs", name.replace("/", "-"))


def _train(folder: Path, settings: Settings, ranks: int | None) -> None:
    if isinstance(settings.get("ds_config"), dict):
        file = Path(f"{folder.name}.json")
        file.write_text(json.dumps(settings["ds_config"]))
        settings["ds_config"] = str(file)
    if ranks:
        launch(ranks, settings | {"output": folder})
    else:
        vitscale.train(settings.pop("recipe", ()), settings, output=folder)


def _probe(folder: Path, block: int) -> float:
    files = {data: Path(f"{folder.name}, {block}, {data}.safetensors") for data in ("bank", "val")}
    for data, file in files.items():
        if not file.exists():
            vitscale.embed(folder, data, file, {"eval.block": block, "data.workers": 0})
    return round(vitscale.linear_probe(*files.values())["top1"], 2)


def _for_each(keys: Iterable[Any], function: Callable[[Any], Any]) -> dict[Any, Any]:
    """Return `function(key)` by key. Each call has a thread, so that all their runs can queue."""
    keys = list(keys)
    with ThreadPoolExecutor(max(1, len(keys))) as threads:
        return dict(zip(keys, threads.map(function, keys), strict=True))


def _last(folder: Path, metric: str) -> float:
    return read_metrics(folder, metric)[-1][metric]


def _compare(folders: list[Path]) -> list[Row]:
    """Return each run's last metrics and its FLOPs."""
    return json.loads(subprocess.check_output([TOOLS / "vitscale", "compare", *folders, "--json"]))


def curve(experiment: Experiment) -> Row:
    """Train one run, and return its time and every evaluation."""
    start = time.perf_counter()
    folder = experiment.train("run", {})
    return {
        "ranks": experiment.spec.get("ranks", 1),
        "pack_seconds": round(experiment.pack_seconds),
        "train_seconds": round(time.perf_counter() - start),
        "evaluations": read_metrics(folder, "val_top1"),
    }


def scores(experiment: Experiment) -> Row:
    """Return each arm's top-1 and loss, by seed."""

    def train(arm: str) -> Row:
        folders = experiment.train_seeds(arm, experiment.arms[arm])
        top1, loss = ([round(_last(f, m), 4) for f in folders] for m in ("val_top1", "val_loss"))
        return {"val_top1": top1, "val_loss": loss, "mean_top1": round(mean(top1), 2)}

    return _for_each(experiment.arms, train)


def scores_and_flops(experiment: Experiment) -> Row:
    """Return each arm's FLOPs, and its few-shot scores or else its top-1, by seed."""

    def train(arm: str) -> Row:
        settings = experiment.arms[arm]
        rows = _compare(experiment.train_seeds(arm, settings, also=["data.subset_seed"]))
        metrics = [name for name in rows[0] if name.startswith("fewshot_")] or ["val_top1"]
        by_seed = {name: [round(row[name], 2) for row in rows] for name in metrics}
        means = {name: round(mean(values), 2) for name, values in by_seed.items()}
        return {"flags": settings, "flops": rows[0]["flops"], "mean": means, "by_seed": by_seed}

    arms = _for_each(experiment.arms, train)
    return {"settings": experiment.settings, "seeds": experiment.seeds, "arms": arms}


def each_rate(experiment: Experiment) -> Row:
    """Train each arm once at each of its `rates`, and return every run's evaluation."""
    rows = []
    for name, arm in experiment.arms.items():
        for lr in arm["rates"]:
            folder = experiment.train(f"{name}, {lr}", arm["settings"] | {"optim.lr": lr})
            rows.append({"start": name, "lr": lr, **read_metrics(folder, "val_top1")[-1]})
    return {"settings": experiment.settings, "runs": rows}


def best_rate(experiment: Experiment) -> Row:
    """Choose each arm's learning rate with the first seed, and then train the other seeds."""
    teacher = experiment.spec["teacher"]
    teacher_top1 = _last(experiment.train("teacher", teacher), "val_top1")
    first_seed, *other_seeds = experiment.seeds

    def tune(name: str) -> Row:
        arm = experiment.arms[name]
        metric = arm.get("metric", "val_top1")

        def score(lr: float, seed: int = first_seed) -> float:
            settings = arm["settings"] | {"optim.lr": lr, "train.seed": seed}
            return _last(experiment.train(f"{name}, {lr}, seed {seed}", settings), metric)

        tried = _for_each(arm["rates"], score)
        best = max(tried, key=tried.get)
        # While the best rate is at an end of the range, the range grows by half a decade.
        while len(tried) > 1 and best in (min(tried), max(tried)):
            lr = float(f"{best * (3.16 if best == max(tried) else 0.316):.0e}")
            tried[lr] = score(lr)
            best = max(tried, key=tried.get)
        by_seed = [tried[best], *_for_each(other_seeds, lambda seed: score(best, seed)).values()]
        return {
            "metric": metric,
            "settings": arm["settings"],
            "tried": tried,
            "lr": best,
            "scores": by_seed,
            "mean": mean(by_seed),
            "deviation": stdev(by_seed),
        }

    return {
        "shared": experiment.settings,
        "teacher": teacher | {"val_top1": teacher_top1},
        "arms": _for_each(experiment.arms, tune),
    }


def schedules(experiment: Experiment) -> Row:
    """Train at several `lengths`, and compare each schedule with cosine at equal FLOPs."""
    lengths, arms = experiment.spec["lengths"], {"cosine": {}} | experiment.arms

    def train(case: tuple[str, int]) -> list[Path]:
        arm, steps = case
        return experiment.train_seeds(f"{arm}, {steps}", arms[arm] | {"train.duration": steps})

    # An arm that saves compute would fall below the cosine runs' range at the shortest length.
    cases = [("cosine", steps) for steps in lengths]
    cases += [(arm, steps) for arm in experiment.arms for steps in lengths[1:]]
    runs = _for_each(cases, train)
    cooled = _for_each(experiment.seeds, lambda seed: _cool_downs(experiment, seed))
    for steps in lengths:
        runs["cool-down", steps] = [by_length[steps] for by_length in cooled.values()]

    rows = []
    for (arm, steps), folders in runs.items():
        compared = _compare(folders)
        top1 = [round(row["val_top1"], 2) for row in compared]
        figures = {"flops": compared[0]["flops"], "mean": round(mean(top1), 2), "by_seed": top1}
        rows.append({"arm": arm, "steps": steps, **figures})
    cosine = [row for row in rows if row["arm"] == "cosine"]
    log_flops, means = [math.log(row["flops"]) for row in cosine], [row["mean"] for row in cosine]
    for row in rows:
        baseline = np.interp(math.log(row["flops"]), log_flops, means, left=np.nan)
        gain = None if np.isnan(baseline) else round(row["mean"] - baseline, 2)
        row["over_cosine_at_equal_flops"] = gain
    return {
        "settings": experiment.settings,
        "arms": experiment.arms,
        "seeds": experiment.seeds,
        "runs": rows,
    }


def _cool_downs(experiment: Experiment, seed: int) -> dict[int, Path]:
    """Return a cooled run of each length. The shorter runs branch from the longest."""
    *shorter, longest = lengths = experiment.spec["lengths"]
    fraction = experiment.spec["cool_down_fraction"]
    starts = {steps: round(steps * (1 - fraction)) for steps in lengths}
    shared = experiment.spec["cool_down"] | {"train.cooldown": f"{fraction:.0%}"}

    def train(steps: int, settings: Settings) -> Path:
        settings = shared | settings | {"train.duration": steps, "train.seed": seed}
        return experiment.train(f"cool-down, {steps}, seed {seed}", settings)

    runs = {longest: train(longest, {"checkpoint.milestones": list(starts.values())})}
    for steps in shorter:
        milestone = runs[longest] / "checkpoints" / f"step-{starts[steps]:08d}"
        runs[steps] = train(steps, {"checkpoint.branch_from": str(milestone)})
    return runs


def probes_and_fine_tuning(experiment: Experiment) -> Row:
    """Score k-NN and a linear probe on a backbone's embeddings, and then fine-tune it."""
    tuning = experiment.spec["fine_tuning"]
    size = {"model.image_size": experiment.settings["model.image_size"]}
    files = Path("train.safetensors"), Path("val.safetensors")
    for file in files:
        if not file.exists():
            vitscale.embed(tuning["init"], file.stem, file, size)
    found = {"k-NN": vitscale.knn(*files), "linear probe": vitscale.linear_probe(*files)}
    for arm, settings in experiment.arms.items():
        folder = experiment.train(arm, tuning | settings)
        found[arm] = {name: _last(folder, name) for name in ("val_top1", "ema_top1")}
        newest = max(folder.glob("checkpoints/step-*"))
        found[arm]["checkpoint_mib"] = sum(file.stat().st_size for file in newest.iterdir()) / 2**20
    sizes = experiment.spec["data"]["train"]["per_class"]
    return {"sizes": sizes, "settings": experiment.settings, "scores": found}


def probes_by_block(experiment: Experiment) -> Row:
    """Return each arm's loss and FLOPs, and each block's top-1 by a probe fitted to `bank`."""

    def train(arm: str) -> Row:
        folders = experiment.train_seeds(arm, experiment.arms[arm])
        blocks = range(experiment.settings["model.depth"])
        by_block = [[experiment.probe(folder, block) for folder in folders] for block in blocks]
        return {
            "flags": experiment.arms[arm],
            "flops": _compare(folders)[0]["flops"],
            "val_loss": [round(_last(folder, "val_loss"), 4) for folder in folders],
            "mean": [round(mean(by_seed), 2) for by_seed in by_block],
            "by_seed": by_block,
        }

    arms = _for_each(experiment.arms, train)
    return {"settings": experiment.settings, "seeds": experiment.seeds, "arms": arms}


def endings(experiment: Experiment) -> Row:
    """Return how each arm ends, and whether that is right: only a sick arm should be stopped."""
    small_model = experiment.spec["small_model"]
    experiment.train("source", small_model | experiment.spec["source"])

    def train(name: str) -> Row:
        arm, ending = experiment.arms[name], "finished"
        try:
            for settings in arm.get("attempts", [{}]):  # Each resumes the one before.
                model = small_model
                if "init" in settings:
                    model = {"model.image_size": small_model["model.image_size"]}
                recipe = {"recipe": arm.get("recipe", name)}
                experiment.train(name, recipe | model | settings)
        except Failure as failure:
            ending = str(failure).partition(". ")[0]
        losses = [line["loss"] for line in read_metrics(_run_folder(name), "loss")]
        tenth = experiment.settings["train.duration"] // 10
        parts = [losses[start : start + tenth] for start in range(0, len(losses), tenth)]
        return {
            "is_right": (ending == "finished") != arm.get("sick", False),
            "ending": ending,
            "steps": len(losses),
            # A loss that isn't finite is logged as null.
            "mean_losses": [None if None in part else round(mean(part), 4) for part in parts],
        }

    return _for_each(experiment.arms, train)


METHODS = {
    method.__name__: method
    for method in (
        curve,
        scores,
        scores_and_flops,
        each_rate,
        best_rate,
        schedules,
        probes_and_fine_tuning,
        probes_by_block,
        endings,
    )
}
