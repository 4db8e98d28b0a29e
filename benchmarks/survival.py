"""SIGKILL a run at seeded random moments, and compare its end with an unbroken run's.

The ranks run the real command. They are forked from a server that has imported it, which spares
each start ten seconds.
"""

import argparse
import json
import multiprocessing
import os
import random
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from harness import as_flags, pack_noise_jpegs, read_metrics, record
from safetensors.numpy import load_file

from vitscale import cli

SETTINGS = {
    **{"model.name": "Ti/8", "model.depth": 2, "model.width": 48, "model.image_size": 32},
    **{"model.drop_path": 0.2, "model.patch_dropout": 0.25, "augment.rand_augment": "rand-m9"},
    **{"augment.mixup": 0.8, "augment.cutmix": 1, "optim.ema": 0.99, "optim.eps": 1e-5},
    **{"train.batch_size": 12, "checkpoint.every": 2, "eval.every": 20, "log.every": 1},
}
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["vitscale.training.loop", "timm", "torch.utils.tensorboard"])


class Layout(NamedTuple):
    ranks: int = 2
    stage: int = 2
    micro_batch_size: int = 2
    recompute: str = "none"
    workers: int = 1

    @classmethod
    def drawn(cls, rng: random.Random) -> "Layout":
        choices = (1, 2, 3), (0, 1, 2, 3), (1, 2, 4), ("none", "cheap", "mlp", "full"), (0, 1)
        layout = cls(*map(rng.choice, choices))
        return cls.drawn(rng) if 12 % (layout.ranks * layout.micro_batch_size) else layout


def _rank(words: list[str], env: dict[str, str], log: Path) -> None:
    os.environ.update(env)
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    cli.main(words)


class Job:
    def __init__(self, settings: dict[str, object], layout: Layout, folder: Path) -> None:
        self.folder, self.log = folder, folder.with_suffix(".log")
        self.log.write_text("")
        ds_config = folder.with_suffix(".json")
        ds_config.write_text(json.dumps({"zero_optimization": {"stage": layout.stage}}))
        own = {"ds_config": ds_config, "train.micro_batch_size": layout.micro_batch_size}
        own |= {"model.recompute": layout.recompute, "data.workers": layout.workers}
        words = ["pretrain", *as_flags(settings | own | {"output": folder})]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(layout.ranks))
        places = (dict.fromkeys(("RANK", "LOCAL_RANK"), str(n)) for n in range(layout.ranks))
        self.ranks = [
            _SERVER.Process(target=_rank, args=(words, env | p, self.log)) for p in places
        ]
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

    def kill(self, rng: random.Random) -> dict[str, object]:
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
        if is_alone := len(ranks) > 1 and rng.random() < 0.5:
            rng.choice(ranks).kill()
            time.sleep(rng.uniform(0, 0.3))  # until a launcher ends the others
        for rank in self.ranks:
            rank.kill()
            rank.join()
        return {
            "moment": moment,
            "one_rank_first": is_alone,
            "inside_a_save": bool(drafts() - stale),
            "met_damage": "damaged" in self.log.read_text(),
            "processes_left": _left_of(workers),
        }


def _left_of(processes: list[psutil.Process]) -> int:
    def lives(process: psutil.Process) -> bool:
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE
        return False

    deadline = time.monotonic() + 10
    while (left := sum(map(lives, processes))) and time.monotonic() < deadline:
        time.sleep(0.02)
    return left


def differences(broken: Path, unbroken: Path) -> dict[str, float]:
    """The largest of each kind."""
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


def survive(
    settings: dict[str, object], layouts: list[Layout], work: Path, rng: random.Random
) -> dict[str, object]:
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
        "largest_difference": differences(work / "broken", work / "unbroken"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="Each with a new layout.")
    parser.add_argument("--kills_in_one_layout", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = random.Random(options.seed)
    os.environ |= {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        shards = pack_noise_jpegs(work, 100)
        settings = SETTINGS | {"data.train": shards, "data.val": shards / "shard-000000.tar"}
        settings |= {"eval.seen": "val", "model.dropout": 0.1}
        same = [Layout()] * options.kills_in_one_layout
        fixed = survive(settings, same, work / "fixed", rng)
        layouts = [Layout.drawn(rng) for _ in range(options.kills)]
        changing = survive(settings, layouts, work / "changing", rng)
    record("survival", {"seed": options.seed, "one_layout": fixed, "changing_layouts": changing})
    if any(fixed["largest_difference"].values()) or changing["largest_difference"]["loss"] > 1e-4:
        raise SystemExit("A broken run differs from the unbroken one.")


if __name__ == "__main__":
    main()
