"""The ViT paper's studies at a small size, on Fashion-MNIST. Run again, it resumes."""

import argparse
import json
import os
import statistics
import subprocess
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from cases import fashion_mnist
from harness import ROOT, TOOLS, as_flags, record

SEEDS = 0, 1, 2
VAL_IMAGES = 2000
PATCH_SIZE = 8
SETTINGS = {
    "recipe": "fashion_mnist",
    "model.image_size": 32,
    "data.workers": 0,
    "train.batch_size": 64,
    "train.duration": 300,
    "eval.every": "null",
}
_NETWORKS = {
    "ViT": {},
    "hybrid": {"model.resnet_stages": "1,1", "model.resnet_width": 0.5, "model.depth": 2},
    "ResNet": {"model.resnet_stages": "1,1,1", "model.resnet_width": 0.5, "model.name": "R26x1"},
}
_PROBED = {"model.pool": "mean", "fewshot.every": "100%", "train.duration": 800}
STUDIES = {
    "positions": {
        "learned": {},
        **{kind: {"model.positions": kind} for kind in ("none", "2d", "relative", "sincos")},
    },
    "pooling": {
        "token, 2e-3": {},
        "token, 7e-4": {"optim.lr": 7e-4},
        "mean, 2e-3": {"model.pool": "mean"},
        "mean, 7e-4": {"model.pool": "mean", "optim.lr": 7e-4},
    },
    "architectures": {
        f"{name}, {images} a class": flags | {"data.images_per_class": images}
        for (name, flags), images in product(_NETWORKS.items(), (20, 200, 2000))
    },
    "self_supervision": {
        "random weights": _PROBED | {"optim.lr": 0, "train.duration": 1},
        "masked_patch": _PROBED | {"objective.name": "masked_patch"},
        "mae": _PROBED | {"objective.name": "mae", "objective.decoder_depth": 2},
    },
}


def train(work: Path, flags: dict[str, object], seed: int) -> Path:
    """On one core. A run is named after its flags, so that studies share those in common."""
    output = work / "_".join(
        [*(f"{name}={value}" for name, value in flags.items()), f"seed={seed}"]
    )
    flags = SETTINGS | flags | {"train.seed": seed, "data.subset_seed": seed, "output": output}
    flags |= {} if "model.name" in flags else {"model.patch_size": PATCH_SIZE}
    flags |= {"data.train": work / "train", "data.val": work / "t10k"}
    if not (output / "model").exists():
        with Path(f"{output}.log").open("w") as log:
            words = [TOOLS / "vitscale", "pretrain", *as_flags(flags)]
            subprocess.run(words, stdout=log, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return output


def summarise(runs: list[Path]) -> dict[str, object]:
    table = subprocess.check_output([TOOLS / "vitscale", "compare", *runs, "--json"])
    rows = json.loads(table)
    shown = [name for name in rows[0] if name.startswith("fewshot_")] or ["val_top1"]
    by_seed = {name: [round(row[name], 2) for row in rows] for name in shown}
    means = {name: round(statistics.mean(values), 2) for name, values in by_seed.items()}
    return {"flops": rows[0]["flops"], "mean": means, "by_seed": by_seed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--runs", type=Path, default=ROOT / "runs" / "studies", metavar="DIR")
    fashion_mnist.add_source_flag(parser)
    options = parser.parse_args()
    work, arms = options.runs, STUDIES[options.study]
    for split, count in ("train", None), ("t10k", VAL_IMAGES):
        if not (work / split).exists():
            fashion_mnist.pack(options.source, split, work / split, count)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs = {arm: [pool.submit(train, work, arms[arm], seed) for seed in SEEDS] for arm in arms}
    runs = {arm: [job.result() for job in jobs[arm]] for arm in arms}
    results = {arm: {"flags": arms[arm], **summarise(runs[arm])} for arm in arms}
    record(f"studies-{options.study}", {"settings": SETTINGS, "seeds": SEEDS, "arms": results})


if __name__ == "__main__":
    main()
