"""Measure what checkpoints cost, and whether a run survives being killed."""

import json
import multiprocessing
import os
import random
import re
import shutil
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from safetensors.torch import load_file

from benchmarks.harness import (
    Row,
    Settings,
    as_flags,
    is_alive,
    read_metrics,
    start_ranks,
    wait_while_running,
)
from benchmarks.sample_data import pack_noise
from vitscale import cli
from vitscale.config import Config, ModelConfig
from vitscale.weights import tensor_files
from vitscale.weights.card import describe_model
from vitscale.weights.checkpoint import Checkpoint, Header
from vitscale.weights.sources import shapes_of

RANKS = 2
SAVED = r"Saved .* in ([\d.]+) s, of which copying held training up for ([\d.]+) s"


def checkpoint_cost(work: Path, model: str) -> Row:
    """Time saving, stopping and resuming, and compare resuming at an early step and a late one."""
    shards = pack_noise(work, 32)
    costs = [_save_stop_and_resume(model, stage, shards, work) for stage in ("zero2", "zero3")]
    resumes: dict[int, list[float]] = {10: [], 1_000_000: []}
    for step in 3 * list(resumes):
        resumes[step].append(round(_seconds_to_resume_at(step, work), 2))
    return {"ranks": RANKS, "costs": costs, "launch_to_step_seconds": resumes}


def _private_gib(rank: psutil.Process) -> float:
    memory = rank.memory_info()
    return (memory.rss - memory.shared) / 2**30


def _save_stop_and_resume(model: str, ds_config: str, shards: Path, work: Path) -> Row:
    folder, log = work / "run", work / "log"
    settings = {
        "model.name": model,
        "model.num_classes": 1000,
        "optim.ema": 0.9999,
        "ds_config": ds_config,
        "data.train": shards,
        "output": folder,
        "train.batch_size": RANKS,
        "train.duration": 100,
        "log.every": 1,
        "checkpoint.every": 3,
        "checkpoint.keep": 1,
    }
    flags = as_flags(settings)
    job = start_ranks(RANKS, log, *flags)

    def peak_gib_until(text: str) -> float:
        seen = [0.0]

        def sample() -> bool:
            seen.extend(map(_private_gib, job.children()))
            time.sleep(0.1)
            return text in log.read_text()

        wait_while_running(job, sample)
        return max(seen)

    peak_gib_until("step 1/")
    training_gib, saving_gib = peak_gib_until("step 3/"), peak_gib_until("Saved")
    # A step has just ended, so the signal waits for a whole one: the worst case.
    signalled = time.perf_counter()
    job.children()[-1].terminate()
    wait_while_running(job, lambda: "Stopped after" in log.read_text())
    stop_seconds = time.perf_counter() - signalled
    job.wait()
    (_, stall_seconds), (save_seconds, _) = re.findall(SAVED, log.read_text())
    size = sum(path.stat().st_size for path in folder.glob("checkpoints/step-*/*"))
    step_seconds = RANKS / read_metrics(folder, "loss")[2]["images_per_s"]

    start_ranks(RANKS, log, *flags, "--train.stop_at", 1).wait()
    (resume_seconds,) = re.findall(r"Resumed from .* in ([\d.]+) s", log.read_text())
    shutil.rmtree(folder)
    return {
        "model": model,
        "ds_config": ds_config,
        "checkpoint_gib": round(size / 2**30, 2),
        "step_seconds": round(step_seconds, 1),
        "stall_seconds": float(stall_seconds),
        "save_seconds": float(save_seconds),
        "signal_to_saved_seconds": round(stop_seconds, 1),
        "resume_seconds": float(resume_seconds),
        "training_peak_gib": round(training_gib, 2),
        "saving_peak_gib": round(saving_gib, 2),
    }


def _seconds_to_resume_at(step: int, work: Path) -> float:
    """Time the demo from launch to the end of a step, in a folder edited to stand at `step`."""
    folder, log = work / "aged", work / "log"
    flags = "--output", folder, "--train.duration", 2_000_000, "--log.every", 1
    start_ranks(RANKS, log, *flags, "--train.stop_at", 1).wait()
    (first,) = folder.glob("checkpoints/step-*")
    header = Header.read(first / "checkpoint.json").model_copy(update={"step": step})
    header.write(first.rename(first.with_name(f"step-{step:08d}")) / "checkpoint.json")
    (line,) = read_metrics(folder, "loss")
    with (folder / "metrics.jsonl").open("w") as file:
        file.writelines(json.dumps(line | {"step": s + 1}) + "\n" for s in range(step))

    launched = time.perf_counter()
    job = start_ranks(RANKS, log, *flags, "--train.stop_at", step + 1)
    wait_while_running(job, lambda: f"step {step + 1}/" in log.read_text())
    seconds = time.perf_counter() - launched
    job.wait()
    shutil.rmtree(folder)
    return seconds


def checksum_cost(work: Path, model: str, rounds: int) -> Row:
    """Time saving and loading with all checks, beside safetensors alone on the same tensors."""
    torch.set_num_threads(1)  # A rank's writer has one thread.
    config, kinds = (
        Config(model=ModelConfig(name=model)),
        ("weights", "exp_avg", "exp_avg_sq", "ema"),
    )
    card, shapes = describe_model(config, None), shapes_of(config.model)
    state = {kind: {name: torch.rand(shape) for name, shape in shapes.items()} for kind in kinds}
    by_key = {f"{kind}/{name}": t for kind in kinds for name, t in state[kind].items()}
    header = Header(
        step=1,
        optimizer_steps=1,
        settings={},
        data={"train": "1 samples"},
        card=card,
        score=None,
        branched_from=None,
        shapes=shapes,
    )

    def save_checkpoint(folder: Path) -> None:
        tensor_files.not_finite(state["weights"])
        header.tensors = tensor_files.write_tensors(folder / "part", state)
        Checkpoint(folder, header).write_header()

    def load_checkpoint(folder: Path) -> None:
        """Verify every tensor and then read them, as a resume does."""
        checkpoint = Checkpoint.open(folder)
        for key in by_key:
            tensor_files.read_checked(checkpoint, *key.split("/"))
        for key, tensor in by_key.items():
            tensor.copy_(tensor_files.read_mapped(checkpoint, *key.split("/")))

    def save_model(folder: Path) -> None:
        tensor_files.not_finite(state["weights"])
        tensor_files.write_model(folder, state["weights"], card)

    def load_model(folder: Path) -> None:
        weights = tensor_files.read_weights(folder)
        tensor_files.not_finite(weights)
        copy_into(state["weights"], weights)

    def copy_into(tensors: dict[str, torch.Tensor], read: dict[str, torch.Tensor]) -> None:
        for name, tensor in tensors.items():
            tensor.copy_(read[name])

    def plain(tensors: dict[str, torch.Tensor]) -> tuple[Callable[[Path], None], ...]:
        return (
            lambda folder: tensor_files.write_tensor_file(folder / "part", tensors),
            lambda folder: copy_into(tensors, load_file(folder / "part")),
        )

    cases = {
        "checkpoint": (save_checkpoint, load_checkpoint),
        "checkpoint, safetensors alone": plain(by_key),
        "model": (save_model, load_model),
        "model, safetensors alone": plain(state["weights"]),
    }
    seconds: dict[str, list[float]] = {}
    folder = work / "case"
    for name, actions in rounds * list(cases.items()):
        folder.mkdir()
        for verb, action in zip(("save", "load"), actions, strict=True):
            began = time.perf_counter()
            action(folder)
            seconds.setdefault(f"{verb} {name}", []).append(time.perf_counter() - began)
        shutil.rmtree(folder)
    figures = {
        name: [round(statistic(times), 2) for statistic in (statistics.median, min, max)]
        for name, times in seconds.items()
    }
    return {"model": model, "median_min_max_seconds": figures}


# The run that is killed is tiny, and has every kind of random draw.
SURVIVAL_SETTINGS = {
    "model.name": "Ti/8",
    "model.depth": 2,
    "model.width": 48,
    "model.image_size": 32,
    "model.drop_path": 0.2,
    "model.dropout": 0.1,
    "model.patch_dropout": 0.25,
    "augment.rand_augment": "rand-m9",
    "augment.mixup": 0.8,
    "augment.cutmix": 1,
    "optim.ema": 0.99,
    "optim.eps": 1e-5,
    "train.batch_size": 12,
    "checkpoint.every": 2,
    "eval.every": 20,
    "eval.seen": "val",
    "log.every": 1,
}
# Ranks are forked from a server that has made the imports, which saves ten seconds a start.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["vitscale.training.loop", "timm", "torch.utils.tensorboard"])


def survival(work: Path, kills: int, kills_in_one_layout: int, seed: int) -> Row:
    """Send SIGKILL to a run at random moments, and compare its end with an unbroken run's."""
    rng = random.Random(seed)
    os.environ |= {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    shards = pack_noise(work, 100)
    settings = SURVIVAL_SETTINGS | {"data.train": shards, "data.val": shards / "shard-000000.tar"}
    fixed = _survive(settings, [Layout()] * kills_in_one_layout, work / "fixed", rng)
    layouts = [Layout.drawn(rng) for _ in range(kills)]
    changing = _survive(settings, layouts, work / "changing", rng)
    results = {"seed": seed, "one_layout": fixed, "changing_layouts": changing}
    if any(fixed["largest_difference"].values()) or changing["largest_difference"]["loss"] > 1e-4:
        results["failure"] = "A broken run differs from the unbroken one."
    return results


class Layout(NamedTuple):
    """The settings that may change a run's speed, but never its result."""

    ranks: int = 2
    stage: int = 2
    micro_batch_size: int = 2
    recompute: str = "none"
    workers: int = 1

    @classmethod
    def drawn(cls, rng: random.Random) -> "Layout":
        """Return a random layout whose ranks and micro-batch divide the batch of 12."""
        choices = (1, 2, 3), (0, 1, 2, 3), (1, 2, 4), ("none", "cheap", "mlp", "full"), (0, 1)
        layout = cls(*map(rng.choice, choices))
        return cls.drawn(rng) if 12 % (layout.ranks * layout.micro_batch_size) else layout


def _rank(words: list[str], env: dict[str, str], log: Path) -> None:
    os.environ.update(env)
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    cli.main(words)


class Job:
    """One attempt at a run. Each rank runs the real command, in the background."""

    def __init__(self, settings: Settings, layout: Layout, folder: Path) -> None:
        self.folder, self.log = folder, folder.with_suffix(".log")
        self.log.write_text("")
        ds_config = folder.with_suffix(".json")
        ds_config.write_text(json.dumps({"zero_optimization": {"stage": layout.stage}}))
        settings = settings | {
            "ds_config": ds_config,
            "train.micro_batch_size": layout.micro_batch_size,
            "model.recompute": layout.recompute,
            "data.workers": layout.workers,
            "output": folder,
        }
        words = ["pretrain", *as_flags(settings)]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(layout.ranks))
        rank_envs = (env | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(layout.ranks))
        self.ranks = [_SERVER.Process(target=_rank, args=(words, e, self.log)) for e in rank_envs]
        for rank in self.ranks:
            rank.start()

    def wait_for(self, condition: Callable[[], object]) -> None:
        while not condition():
            if not all(rank.is_alive() for rank in self.ranks):
                raise SystemExit(f"The run ended too early:\n{self.log.read_text()}")
            time.sleep(0.002)

    def finish(self) -> None:
        for rank in self.ranks:
            rank.join()
        if any(rank.exitcode for rank in self.ranks):
            raise SystemExit(self.log.read_text())

    def kill(self, rng: random.Random) -> Row:
        """Kill the ranks while they start, train or save, and describe what the kill hit."""

        def drafts() -> set[Path]:
            return set(self.folder.glob("checkpoints/.step-*.partial"))

        moment = rng.choice(["starting", "training", "training", "saving", "saving"])
        steps, stale = rng.randint(1, 4), drafts()
        self.wait_for(lambda: "Run folder" in self.log.read_text())
        if moment != "starting":
            self.wait_for(lambda: self.log.read_text().count("\nstep ") >= steps)
        if moment == "saving":
            self.wait_for(lambda: drafts() - stale)
        time.sleep(rng.uniform(0, {"starting": 0.5, "training": 0.1, "saving": 0.02}[moment]))

        ranks = [psutil.Process(rank.pid) for rank in self.ranks]
        workers = [child for rank in ranks for child in rank.children(recursive=True)]
        one_rank_first = len(ranks) > 1 and rng.random() < 0.5
        if one_rank_first:
            rng.choice(ranks).kill()
            time.sleep(rng.uniform(0, 0.3))  # A launcher takes a moment to end the others.
        for rank in self.ranks:
            rank.kill()
            rank.join()
        return {
            "moment": moment,
            "one_rank_first": one_rank_first,
            "inside_a_save": bool(drafts() - stale),
            "met_damage": "damaged" in self.log.read_text(),
            "processes_left": _count_survivors(workers),
        }


def _count_survivors(processes: list[psutil.Process]) -> int:
    """Return how many of the processes are still alive after up to ten seconds."""
    deadline = time.monotonic() + 10
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return sum(map(is_alive, processes))


def _differences(broken: Path, unbroken: Path) -> dict[str, float]:
    """Return the largest relative difference of each loss, and absolute one of the weights."""
    found = {}
    for name in "loss", "val_loss", "ema_loss":
        pairs = list(zip(read_metrics(broken, name), read_metrics(unbroken, name), strict=True))
        if any(a["step"] != b["step"] for a, b in pairs):
            raise SystemExit(f"The broken run logged {name} at other steps.")
        found[name] = max(abs(a[name] / b[name] - 1) for a, b in pairs)
    for name in "model", "model_ema":
        a, b = (load_file(run / name / "model.safetensors") for run in (broken, unbroken))
        found[name] = max(float(abs(a[key] - b[key]).max()) for key in b)
    return found


def _survive(settings: Settings, layouts: list[Layout], work: Path, rng: random.Random) -> Row:
    """Kill a run once in each layout, finish it, and compare it with an unbroken run."""
    work.mkdir()
    settings = settings | {"train.duration": 3 * len(layouts) + 20}
    kills = []
    for layout in layouts:
        kills.append(Job(settings, layout, work / "broken").kill(rng))
        print(len(kills), layout, kills[-1], flush=True)
    last_step = read_metrics(work / "broken", "loss")[-1]["step"]
    for name in "broken", "unbroken":
        Job(settings, Layout(), work / name).finish()
    counted = "one_rank_first", "inside_a_save", "met_damage", "processes_left"
    return {
        "kills": len(kills),
        "layouts": len(set(layouts)),
        "steps": settings["train.duration"],
        "step_of_the_last_kill": last_step,
        "moments": Counter(kill["moment"] for kill in kills),
        **{name: sum(kill[name] for kill in kills) for name in counted},
        "largest_difference": _differences(work / "broken", work / "unbroken"),
    }
