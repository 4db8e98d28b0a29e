"""Tiny training runs on real ranks."""

import json
import os
from dataclasses import replace

import torch
from safetensors.torch import load_file
from torch._subclasses import FakeTensor

from tests.support.processes import REPOSITORY
from tests.support.ranks import run_ranks
from tests.support.shards import CLASSES
from vitscale.config import load_config
from vitscale.config.built_in import BUILT_IN
from vitscale.config.plugins import find, registered
from vitscale.objectives import create_objective
from vitscale.runtime.console import show_log
from vitscale.store.metrics_file import newest_first
from vitscale.training.loop import pretrain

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
    "optim.eps": 1e-5,  # or Adam would magnify a gradient that is only rounding noise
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
    "model.patch_dropout": 0.25,
    "model.layer_scale": 0.5,
}


def tiny_flags(shards, output, flags=None):
    """Return TINY with `flags`, and without what those would make a run refuse."""
    flags, base = flags or {}, TINY | {"data.train": str(shards), "output": str(output)}
    if flags.get("optim.name", "adamw") not in ("adamw", "lamb", "muon"):
        del base["optim.eps"]
    if flags.get("train.duration") in (1, 2):
        base["train.warmup"] = flags["train.duration"]
    if "model.freeze" in flags and "init" not in flags:
        base["from_scratch"] = True
    return base | flags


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
        content[section] = content.get(section, {}) | keys if isinstance(keys, dict) else keys
    path = folder / f"{name}.json"
    path.write_text(json.dumps(content))
    return str(path)


def extend_objectives(mixin):
    """In this process, each built-in objective's name stands for a subclass with `mixin`."""
    for name in BUILT_IN["objective.name"]:
        base = find("objective.name", name)
        registered["objective.name"][name] = type(base.__name__, (mixin, base), {})


class RandomHead:
    """With the paper's zero head, the body's first gradients are all 0."""

    @classmethod
    def spec(cls, config):
        usual = super().spec(config)
        return replace(usual, initialise=lambda m: (usual.initialise(m), _randomise_head(m)))


def _randomise_head(model):
    if model.config.has_classifier:
        torch.nn.init.normal_(model.classifier.weight, std=0.3)


def objective_with_random_head(config):
    return create_objective(config, load=_randomise_head)


def randomise_heads():
    extend_objectives(RandomHead)


def train(ranks, config, prepare=None, random_head=True, accelerator="cpu"):
    """Returns the run folder. `prepare` is called first, in each rank."""

    def rank():
        show_log()
        if random_head:
            randomise_heads()
        if prepare:
            prepare()
        return pretrain(config).folder

    return run_ranks(ranks, rank, accelerator=accelerator)[0]


def train_across_layouts(shards, folder, flags, stop_at=4):
    """Stopped on 2 ranks in stage 2, with two micro-steps each, and resumed on 1 in stage 3."""
    first = {"ds_config": "zero2", "train.micro_batch_size": 3, "train.stop_at": stop_at}
    train(2, tiny_config(shards, folder / "run", flags | first))
    last = tiny_config(shards, folder / "run", flags | {"ds_config": shipped_with("zero3", folder)})
    return train(1, last), last


def in_training(action):
    """A `prepare` that calls `action(images, key)` before each loss. The planner's is left out."""

    class Watched:
        def score(self, images, batch, key):
            if self.training and not isinstance(images, FakeTensor):
                action(images, key)
            return super().score(images, batch, key)

    return lambda: extend_objectives(Watched)


def at_step(step, action, rank=0):
    """A `prepare` that has one rank call `action` in the forward pass of `step`."""

    def if_due(_, key):
        if key.step + 1 == step and os.environ["RANK"] == str(rank):
            action()

    return in_training(if_due)


def poison(steps):
    """Makes the last rank's first micro-batch non-finite at `steps`."""

    def action(images, key):
        if key.step + 1 in steps and key.first == 6:
            images[:] = torch.nan

    return in_training(action)


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in (folder / "checkpoints").glob("step-*"))


def saved_tensors(folder, step):
    """A checkpoint's tensors, read with safetensors alone."""
    files = (folder / "checkpoints" / f"step-{step:08d}").glob("*.safetensors")
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def learning(folder):
    """metrics.jsonl without what depends on the clock."""
    timed = {"images_per_s", "mfu", "data_wait", "peak_memory_gib"}
    return [
        {name: value for name, value in line.items() if name not in timed and name[-3:] != "_ms"}
        for line in metrics(folder, "step")
    ]


def assert_same_run(folder, expected):
    """Bit for bit."""
    step = saved_steps(expected)[-1]
    assert learning(folder) == learning(expected)
    torch.testing.assert_close(
        saved_tensors(folder, step), saved_tensors(expected, step), rtol=0, atol=0
    )
    torch.testing.assert_close(final_weights(folder), final_weights(expected), rtol=0, atol=0)


def last_step(folder):
    return next((line["step"] for _, line in newest_first(folder / "metrics.jsonl")), 0)


def metrics(folder, name):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if name in line]


def column(folder, name):
    return [line[name] for line in metrics(folder, name)]


def self_checks(folder):
    return json.loads((folder / "self_check.json").read_text())["checks"]


def final_weights(folder):
    return load_file(folder / "model" / "model.safetensors")
