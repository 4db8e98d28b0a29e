"""Tiny training runs on real ranks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.ranks import run_ranks
from tests.support.shards import CLASSES
from vitscale.config import load_config
from vitscale.objectives import create_objective
from vitscale.training import setup
from vitscale.training.loop import pretrain

REPOSITORY = Path(__file__).parents[2]
TOOLS = Path(sys.executable).parent

# No size here divides by 2 and by 3, so partitions are uneven.
TINY = {
    "model.image_size": 16,
    "model.patch_size": 4,
    "model.depth": 2,
    "model.width": 20,
    "model.heads": 2,
    "model.num_classes": CLASSES,
    "train.batch_size": 12,
    "train.duration": 10,
    "train.warmup": 3,
    "optim.lr": 3e-3,
    "data.workers": 0,
    "log.every": 1,
    "eval.every": None,
}
EVERYTHING_RANDOM = {
    "augment.rand_augment": "rand-m9-mstd0.5-inc1",
    "augment.erase": 0.5,
    "augment.mixup": 0.8,
    "augment.cutmix": 1.0,
    "objective.smoothing": 0.1,
    "model.drop_path": 0.4,
    "model.layer_scale": 0.5,
}


def tiny_flags(shards, output, flags=None):
    return TINY | {"data.train": str(shards), "output": str(output)} | (flags or {})


def tiny_config(shards, output="unused", flags=None):
    return load_config([], tiny_flags(shards, output, flags))


def as_arguments(flags):
    return [text for name, value in flags.items() for text in (f"--{name}", str(value))]


def shipped_with(name, folder, **sections):
    """A shipped DeepSpeed config with keys added. Stage 3 partitions even the smallest tensor."""
    content = json.loads((REPOSITORY / "ds_configs" / f"{name}.json").read_text())
    if content["zero_optimization"]["stage"] == 3:
        content["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    for section, keys in sections.items():
        content[section] = content.get(section, {}) | keys
    path = folder / f"{name}.json"
    path.write_text(json.dumps(content))
    return str(path)


def objective_with_random_head(config):
    """With the paper's zero head, the body's first gradients are all 0."""
    objective = create_objective(config)
    torch.nn.init.normal_(objective.model.head.weight, std=0.3)
    return objective


def randomise_heads():
    setup.create_objective = objective_with_random_head


def train(ranks, config, prepare=None):
    """Returns the run folder. `prepare` is called first, in each rank."""

    def rank():
        randomise_heads()
        if prepare:
            prepare()
        return pretrain(config)

    return run_ranks(ranks, rank)[0]


def metrics(folder, name):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if name in line]


def column(folder, name):
    return [line[name] for line in metrics(folder, name)]


def final_weights(folder):
    return load_file(folder / "model" / "model.safetensors")


def command(*words, cwd=None, env=None, timeout=300):
    """Run one of the environment's commands. stderr is merged into stdout."""
    return subprocess.run(
        [TOOLS / words[0], *map(str, words[1:])],
        cwd=cwd,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
