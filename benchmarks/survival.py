"""SIGKILL a run at seeded random moments, and compare its end with an unbroken run's."""

import argparse
import random
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from harness import pack_noise_jpegs, read_metrics, record, start_ranks, wait_while_running

RANKS = 2
FLAGS = (
    *("--model.name", "Ti/16", "--model.depth", 4, "--model.image_size", 64),
    *("--model.drop_path", 0.2, "--model.dropout", 0.1, "--optim.ema", 0.99),
    *("--augment.rand_augment", "rand-m9", "--augment.mixup", 0.8, "--augment.cutmix", 1),
    *("--train.batch_size", 12, "--train.micro_batch_size", 3, "--data.workers", 1),
    *("--checkpoint.every", 3, "--eval.every", 50, "--log.every", 1),
)


def kill_once(job: psutil.Popen, folder: Path, log: Path, rng: random.Random) -> dict[str, object]:
    def drafts() -> set[Path]:
        return set(folder.glob("checkpoints/.step-*.partial"))

    moment = rng.choice(["starting", "training", "training", "saving", "saving"])
    victim, stale = rng.choice(["all", *range(RANKS)]), drafts()
    wait_while_running(job, lambda: "Layout" in log.read_text())
    if moment != "starting":
        wait_while_running(job, lambda: "\nstep " in log.read_text())
    time.sleep(rng.uniform(0, 0.5 if moment == "starting" else 2))
    if moment == "saving":
        wait_while_running(job, lambda: drafts() - stale)
        time.sleep(rng.uniform(0, 0.05))

    ranks = {int(child.environ()["RANK"]): child for child in job.children()}
    everything = [job, *job.children(recursive=True)]
    for process in everything if victim == "all" else [ranks[victim]]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    _, alive = psutil.wait_procs(everything, timeout=60)
    saved = sorted(path.name for path in folder.glob("checkpoints/step-*"))
    return {
        "moment": moment,
        "victim": victim,
        "inside_a_save": bool(drafts() - stale),
        "newest_checkpoint": saved[-1] if saved else None,
        "processes_left": sum(p.status() != psutil.STATUS_ZOMBIE for p in alive),
    }


def ending(folder: Path) -> tuple[object, ...]:
    weights = [
        (folder / name / "model.safetensors").read_bytes() for name in ("model", "model_ema")
    ]
    lines = read_metrics(folder, "step")
    return weights, [(line["step"], line.get("loss"), line.get("val_loss")) for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=200, help="Enough to outlast the kills.")
    options = parser.parse_args()
    rng = random.Random(options.seed)

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        shards, log = pack_noise_jpegs(work, 100), work / "log"

        def start(name: str) -> psutil.Popen:
            data = "--data.train", shards, "--data.val", shards / "shard-000000.tar"
            run = "--train.duration", options.steps, "--output", work / name
            return start_ranks(RANKS, log, *FLAGS, *data, *run)

        kills = []
        for _ in range(options.kills):
            kills.append(kill_once(start("broken"), work / "broken", log, rng))
            print(kills[-1], flush=True)
        for name in "broken", "unbroken":
            if start(name).wait():
                raise SystemExit(log.read_text())
        identical = ending(work / "broken") == ending(work / "unbroken")
    record("survival", {**vars(options), "identical": identical, "kills": kills})
    if not identical:
        raise SystemExit("The broken run differs from the unbroken one.")


if __name__ == "__main__":
    main()
