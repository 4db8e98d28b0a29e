"""Train a shallow copy of a run's model for a few steps on noise, under the self-checks."""

from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import torch

from vitscale.config import Config, ObjectiveConfig
from vitscale.config.layout import derive_layout
from vitscale.data.sample import Batch
from vitscale.engine.engine import Engine
from vitscale.engine.world import World
from vitscale.objectives import create_objective
from vitscale.rng import RandomKey
from vitscale.store.run_folder import Fallback
from vitscale.training.proving import FIRST_STEPS, describe_path

_DEPTH, _CLASSES = 2, 10
_MICRO_BATCH = {"cuda": 8, "cpu": 2}


class Trial(NamedTuple):
    path: str
    fallbacks: list[Fallback]


def run_trial(config: Config, world: World) -> Trial:
    """Run the trial on all ranks together. What would stop a run raises a Failure here too."""
    device, size = world.device, _MICRO_BATCH[world.device.type]
    config = _shallow(config, size * world.ranks)
    layout = derive_layout(config, world.ranks, device.type == "cuda", any_batch=True)
    # A run may choose graphs, so they are tried.
    may_choose = layout.graphs_are_open and config.model.recompute == "none"
    layout = replace(layout, cuda_graphs=layout.cuda_graphs or may_choose)
    torch.manual_seed(0)
    images = torch.randn(size, *config.model.input_size, 3).to(device).permute(0, 3, 1, 2)
    batch = Batch([images], torch.arange(size, device=device), size)
    with closing(Engine(create_objective(config), config.optim, layout, world)) as engine:
        keys = [RandomKey(0, step, world.rank * size) for step in range(FIRST_STEPS)]
        engine.check_kernels([(batch, keys[0])])
        for step, key in enumerate(keys, start=1):
            engine.backward(engine(batch, key).losses.mean())
            engine.update(config.optim.lr)
            engine.check_weights(step)
        return Trial(describe_path(engine), engine.self_check.fallbacks)


def _shallow(config: Config, batch_size: int) -> Config:
    """Return a small classifier's config, since the run's objective may need the run's files."""
    model = config.model
    fields: dict[str, object] = {"num_classes": _CLASSES, "freeze": None, "recompute_blocks": None}
    fields["projection"] = None
    if model.recompute == "auto":
        fields["recompute"] = "none"
    if not model.is_resnet:
        fields["depth"] = min(_DEPTH, model.depth)
    config = config.model_copy(update={"model": model.without_head(**fields)})
    config = config.with_train(batch_size=batch_size, micro_batch_size=None)
    return config.with_text(depth=0).model_copy(update={"objective": ObjectiveConfig()})
