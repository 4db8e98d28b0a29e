"""Record what a release stores: `python tests/released/record.py FOLDER`, with it installed.

It uses only the release's commands, so each expected value is that release's own.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import yaml
from PIL import Image

import vitscale
from vitscale.cli import main
from vitscale.config.loading import dotted_settings, load_config, shipped_recipes

CLASSES = ["ash", "elm", "oak"]
COMMON = {
    "model": {"image_size": 8, "patch_size": 4, "depth": 1, "width": 8, "heads": 2},
    "data": {"train": "shards/train", "workers": 0},
    "optim": {"lr": 0.01},
    "train": {"batch_size": 12, "duration": 10, "warmup": 3},
    "checkpoint": {"keep": 1},
    "eval": {"every": None},
    "log": {"every": 1, "sinks": []},
}
VAL = {"data.val": "shards/val"}
DISTILL = {"objective.name": "distill"}
RUNS = {
    "supervised": VAL | {"eval.every": 2, "optim.ema": 0.9, "model.drop_path": 0.3},
    "dino": VAL
    | {"objective.name": "dino", "objective.local_crops": 2, "objective.prototypes": 8}
    | {"objective.head_width": 8, "objective.ibot": 1, "objective.koleo": 0.1, "eval.knn": 3},
    "distill": VAL | DISTILL | {"objective.teacher": "model", "objective.label_weight": 0.5},
    "muon": {"optim.name": "muon", "optim.muon_lr": 2, "train.cuda_graphs": True},
    "lamb": {"optim.name": "lamb"},
    "mixture": {"data.train": ["shards/train", "photos"], "data.weights": [3, 1]},
    "multi_label": {"data.train": "tagged", "augment.mixup": 0.8},
    "folders": {"data.train": "photos", "data.balance": 0.5, "augment.erase": 0.5},
    "finetune": {"init": "model", "data.train": "photos", "data.labels": "numbers.csv"},
    "dropout": {"model.dropout": 0.1},
    "long_warmup": {"train.warmup": 100},
    "frozen": {"model.freeze": 0},
    "metadata": {"data.train": "described"},
    "overlap": {"data.val": "shards/train"},
    "unused_setting": {"optim.momentum": 0.5},
    "stray_label": {"data.train": "photos", "data.labels": "stray.csv"},
    "stray_shard": {"data.train": "stray"},
    "deep_images": {"data.train": "deep"},
    "broken_val": {"data.val": "broken"},
    "few_shots": VAL | {"fewshot.every": 5, "fewshot.shots": [1, 50]},
    "bare_teacher": DISTILL | {"objective.teacher": "bare.pth"},
    "unfinished_teacher": DISTILL | {"objective.teacher": "begun/lamb"},
}


def command(words):
    main(words.split())


def draw(folder, count, seed, dtype=np.uint8, top=256):
    """Write images of noise, brighter from class to class."""
    rng, paths = np.random.default_rng(seed), []
    for number in range(count):
        paths.append(Path(folder, CLASSES[number % 3], f"{number}.png"))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        shape = (10, 10, 3) if dtype == np.uint8 else (10, 10)
        Image.fromarray(rng.integers(top * (1 + number % 3) // 3, size=shape, dtype=dtype)).save(
            paths[-1]
        )
    return paths


def write_table(name, labels):
    rows = [f"{number}.png,{label}\n" for number, label in enumerate(labels)]
    Path(name).write_text("".join(["image,label\n", *rows]))


def make_data():
    draw("photos", 12, 0)
    draw("all", 30, 1)
    draw("deep", 12, 2, np.uint16, 1024)
    for path in draw("broken", 6, 3)[:3]:
        path.write_bytes(b"no image")
    rows = [
        json.dumps({"file_name": f"{path.parent.name}/{path.name}", "label": f"batch{n % 2}"})
        for n, path in enumerate(draw("described", 12, 4))
    ]
    Path("described/metadata.jsonl").write_text("\n".join(rows) + "\n")
    write_table("numbers.csv", [0, 1, 2] * 4)
    write_table("stray.csv", [150, *[0, 1] * 5, 0])
    write_table("tags.csv", ["ash", "ash|elm", "elm|oak"] * 4)
    command("pack all shards --val_share 0.2 --samples_per_shard 12")
    command("pack photos tagged --data.labels tags.csv")
    command("pack photos stray")
    shutil.copy("stray/shard-000000.tar", "stray/shard-000000 (copy).tar")
    shutil.rmtree("all")
    Path("tags.csv").unlink()


def record_model():
    command("pretrain --recipe common.yaml --data.val shards/val --optim.ema 0.9 --output whole")
    shutil.copytree("whole/model", "model")
    shutil.rmtree("whole")
    for split in "train", "val":
        command(f"embed model shards/{split} --output {split}.safetensors")
    scores = vitscale.evaluate("model", "shards/val")
    (prediction,) = vitscale.predict("model", "photos/ash/0.png")
    expected = {
        "evaluate": {name: value for name, value in scores.items() if name.startswith("val_")},
        "predict": {guess.label: guess.probability for guess in prediction.top},
        "knn": vitscale.knn("train.safetensors", "val.safetensors", 3),
        "probe": vitscale.linear_probe("train.safetensors", "val.safetensors"),
    }
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


def record_bare_file():
    """It tells its heads only if it has a published size, so its tensors share one small one."""
    values = torch.linspace(-0.02, 0.02, 192).sin()
    model = vitscale.create_model("Ti/4", image_size=8, mlp_size=4, num_classes=3)
    tensors = model.state_dict().items()
    shared = {
        n: values.as_strided(t.shape, [0] * (t.ndim - 1) + [int(t.shape[-1] <= 192)])
        for n, t in tensors
    }
    torch.save(shared | {"head.weight": torch.randn(3, 192)}, "bare.pth")


def record_run(name, settings):
    """Stop it at step 5, and keep the metrics of a copy that then goes on to its end."""
    recipe = Path("begun", f"{name}.yaml")
    recipe.write_text(yaml.safe_dump({"extends": "../common.yaml", **settings}, sort_keys=False))
    first = f"pretrain --recipe {recipe} --output begun/{name} --train.stop_at 5"
    if name == "supervised":
        torchrun = "-m torch.distributed.run --standalone --nproc_per_node 2 -m vitscale"
        subprocess.run([sys.executable, *torchrun.split(), *first.split()], check=True)
    else:
        command(first)
    shutil.rmtree(f"begun/{name}/lock")
    shutil.copytree(f"begun/{name}", "copy")
    command(f"pretrain --recipe {recipe} --output copy")
    shutil.copy("copy/metrics.jsonl", f"begun/{name}-to-the-end.jsonl")
    shutil.rmtree("copy")


def record_index():
    """Keep the scan of one shard. Its name in a cache follows the shard's place and times."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["VITSCALE_CACHE"] = cache
        command("check shards/val")
        shutil.copy(next(Path(cache).glob("index-*/shard-*.npz")), "val-index.npz")


def record_jobs():
    """Submit a chain with a sweep to an sbatch that only answers."""
    with tempfile.TemporaryDirectory() as programs:
        for name, line in {
            "sbatch": "echo Submitted batch job 7",
            "srun": "",
            "squeue": "",
        }.items():
            Path(programs, name).write_text(f"#!/bin/sh\n{line}\n")
            Path(programs, name).chmod(0o755)
        os.environ["PATH"] = f"{programs}:{os.environ['PATH']}"
        command(
            "submit pretrain --recipe common.yaml --slurm.nodes 3 --slurm.options gres=gpu:2 "
            "--output chain --then finetune --train.batch_size 6 --sweep optim.lr 0.1 0.2"
        )
    shutil.rmtree("chain/slurm")
    for path in Path("chain").glob("*/slurm/*/*"):
        if path.name not in ("job.json", "job_id"):
            path.unlink()


def record_recipes():
    defaults = dotted_settings(load_config(demo=False))
    recipes = {"defaults": defaults}
    for name in shipped_recipes():
        settings = dotted_settings(load_config([name], demo=False)).items()
        recipes[name] = {n: v for n, v in settings if n not in defaults or v != defaults[n]}
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in recipes.items())
    Path("recipes.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(folder):
    Path(folder, "begun").mkdir(parents=True)
    os.chdir(folder)
    Path("common.yaml").write_text(yaml.safe_dump(COMMON, default_flow_style=None))
    make_data()
    record_model()
    record_bare_file()
    for name, settings in RUNS.items():
        record_run(name, settings)
    record_jobs()
    record_recipes()
    record_index()


if __name__ == "__main__":
    record(sys.argv[1])
