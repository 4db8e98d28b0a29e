"""The rules for a diverged or collapsed run, on small real runs: healthy ones, and sick ones.

Each recipe keeps its objective, augmentation and optimiser, on a tiny model and Fashion-MNIST.
The rules get a tenth of their shortest default patience, so a false alarm is likelier than in use.
"""

import argparse
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from cases import fashion_mnist
from harness import read_metrics, record

import vitscale
from vitscale.errors import Failure

Settings = dict[str, Any]

SMALL = {"model.image_size": 28, "model.patch_size": 7, "model.depth": 2, "model.width": 48}
SMALL |= {"model.heads": 2, "model.mlp_size": 96}
SHARED = {"ds_config": "zero0", "data.workers": 0, "eval.every": None, "log.sinks": []}
SHARED |= {"train.batch_size": 32, "train.duration": 600, "train.warmup": "10%", "log.every": 1}
SHARED |= {"train.max_spike": 50, "log.diagnostics": None, "checkpoint.allow_changes": True}
DINO = {"objective.name": "dino", "objective.local_crops": 2, "objective.teacher_momentum": None}
DINO |= {"train.batch_size": 16}
DINOV2 = DINO | {"objective.koleo_group": 16, "objective.local_crops": 0, "optim.lr": 2e-3}
TUNED = {"init": "source"}


class Case(NamedTuple):
    recipe: str
    attempts: list[Settings]  # Each goes on from the one before.
    is_healthy: bool = True


def halves(change: Settings, first: Settings | None = None) -> list[Settings]:
    return [(first or {}) | {"train.stop_at": 300}, change]


CASES = {
    "dino/s16": Case("dino/s16", [DINO]),
    "dinov2/l16": Case("dinov2/l16", [DINOV2 | {"train.batch_size": 48, "model.layer_scale": 0.1}]),
    "dinov2/adapt": Case("dinov2/adapt", [DINO | TUNED | {"train.warmup": "20%"}]),
    "DINO whose loss rises with the temperature": Case(
        "fashion_mnist", [DINO | {"objective.teacher_temperature": "0.02,0.07", "optim.lr": 1e-3}]
    ),
    "vit/b16": Case("vit/b16", [{}]),
    "vit/b16_finetune": Case("vit/b16_finetune", [TUNED]),
    "vit/b16_masked_patch": Case("vit/b16_masked_patch", [{}]),
    "deit3/b16": Case("deit3/b16", [{}]),
    "deit3/b16_finetune": Case("deit3/b16_finetune", [TUNED]),
    "deit3/h14_fast": Case(
        "deit3/h14_fast", [{"checkpoint.milestones": [], "optim.timescale": 300}]
    ),
    "big_vision/s16": Case("big_vision/s16", [{}]),
    "mae/b16": Case("mae/b16", [{}]),
    "mae/b16_finetune": Case("mae/b16_finetune", [TUNED]),
    "distill/b16": Case("distill/b16", [{"objective.teacher": "source"}]),
    "finetune": Case("finetune", [TUNED]),
    "Muon": Case("fashion_mnist", [{"optim.name": "muon"}]),
    "a warm-up of 90%": Case("fashion_mnist", [{"train.warmup": "90%", "optim.lr": 1e-2}]),
    "a spike that recovers": Case(
        "fashion_mnist",
        [{"train.stop_at": 300}, {"train.stop_at": 305, "optim.lr": 0.05}, {}],
    ),
    "a change of resolution": Case("fashion_mnist", [{"train.early_sizes": [14, 21]}]),
    "a change of mixture": Case(
        "fashion_mnist",
        halves(
            {"data.train": ["easy", "train"], "data.weights": [1, 20]},
            {"data.train": ["easy", "train"], "data.weights": [20, 1]},
        ),
    ),
    "mixup that is switched on": Case("fashion_mnist", halves({"augment.mixup": 1.0})),
    "a cool-down": Case("fashion_mnist", [{"optim.schedule": "constant", "train.cooldown": "20%"}]),
    "fine-tuning at batch 8": Case("finetune_small", [TUNED | {"train.batch_size": 8}]),
    "fine-tuning at batch 8, to a loss near 0": Case(
        "fashion_mnist",
        [TUNED | {"train.batch_size": 8, "data.train": "easy", "objective.smoothing": 0}],
    ),
    "a rate that wrecks the model": Case("fashion_mnist", halves({"optim.lr": 1.0}), False),
    "a rate that rises until the loss climbs": Case(
        "fashion_mnist", [{"train.warmup": "100%", "optim.lr": 0.3}], False
    ),
    "MAE at a rate that wrecks it": Case(
        "mae/b16", halves({"optim.lr": 3.0, "optim.schedule": "constant"}), False
    ),
    "DINO at too high a rate": Case("fashion_mnist", [DINO | {"optim.lr": 0.3}], False),
    "DINO with Sinkhorn at too high a rate": Case(
        "fashion_mnist", [DINO | {"optim.lr": 0.3, "objective.sinkhorn": True}], False
    ),
    "DINOv2 whose targets fade at batch 16": Case("dinov2/l16", [DINOV2], False),
    "DINO whose teacher is not sharpened": Case(
        "fashion_mnist", [DINO | {"objective.teacher_temperature": "0.2,0.2"}], False
    ),
}


def run(work: Path, name: str) -> dict[str, Any]:
    os.chdir(work)
    recipe, attempts, is_healthy = CASES[name]
    output, ending = Path("runs", name.replace("/", "-")), "finished"
    try:
        for own in attempts:
            model = {"model.image_size": 28} if "init" in own else SMALL
            vitscale.train(recipe, SHARED | model | {"data.train": "train"} | own, output=output)
    except Failure as failure:
        ending = str(failure).partition(". ")[0]
    losses = [line["loss"] for line in read_metrics(output, "loss")]
    tenths = [losses[start : start + 60] for start in range(0, len(losses), 60)]
    return {
        "is_right": (ending == "finished") == is_healthy,
        "ending": ending,
        "steps": len(losses),
        "mean_losses": [round(sum(part) / len(part), 4) for part in tenths],
    }


def prepare(work: Path, source: Path) -> None:
    """Make the data, a set of two easy classes, and a model to start from."""
    fashion_mnist.pack(source, "train", work / "train", 10_000)
    fashion_mnist.write_folders(source, "t10k", work / "easy", [0, 500, 0, 0, 0, 0, 0, 0, 500, 0])
    settings = SHARED | SMALL | {"data.train": work / "train", "train.duration": 1500}
    vitscale.train("fashion_mnist", settings, output=work / "source")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="Keep the runs here, so that it can go on later.")
    fashion_mnist.add_source_flag(parser)
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    with (
        tempfile.TemporaryDirectory() as temporary,
        ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool,
    ):
        work = (options.work or Path(temporary)).absolute()
        if not (work / "source" / "model").exists():
            pool.submit(prepare, work, options.source).result()
        endings = pool.map(run, [work] * len(CASES), CASES)
        record("health", dict(zip(CASES, endings, strict=True)))


if __name__ == "__main__":
    main()
