"""`vitscale fewshot`: the few-shot accuracy of any source's model, and a file of its features."""

import json
import logging
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.data.sets.dataset import Dataset
from vitscale.engine.world import World, join_world
from vitscale.errors import UserError
from vitscale.evaluation.embeddings import encoder_of
from vitscale.evaluation.evaluators.base import Runner
from vitscale.evaluation.evaluators.features import Features, extract
from vitscale.evaluation.evaluators.fewshot import FewShot
from vitscale.evaluation.inference import inference, open_loaders
from vitscale.objectives import Objective
from vitscale.store.atomic import staged
from vitscale.weights.sources import Source
from vitscale.weights.tensor_files import write_tensor_file

log = logging.getLogger(__name__)


def probe_source(
    config: Config, source: Source | None, saved: Path | None
) -> dict[int, list[float]]:
    """Return each draw's top-1, by shots. All ranks call it together, and get the same result."""
    probe, world = FewShot(config), join_world()
    world.on_first(lambda: probe.check_all_images(config.eval.seen))
    sets = {"train": probe.examples, "val": probe.val}
    with ExitStack() as stack:
        loaders = open_loaders(probe.inputs, config, world, stack)
        encoder = Objective(encoder_of(config, source), config).to(world.device).eval()
        precision = stack.enter_context(inference(config, world.device))
        log.info("Encoding %s images in %s.", f"{sum(map(len, sets.values())):,}", precision)
        runner = Runner(encoder, loaders.__getitem__, world)
        features = {name: extract(runner, each, probe.block) for name, each in sets.items()}
    if saved:
        _save(saved, sets, features, world)
    return probe.accuracies(features["train"], features["val"])


def _save(
    path: Path, sets: dict[str, Dataset], features: dict[str, Features], world: World
) -> None:
    ranks = world.on_all(lambda: {name: [t.cpu() for t in f] for name, f in features.items()})

    def write() -> None:
        tensors: dict[str, Tensor] = {}
        metadata = {"format_version": "1", "class_names": json.dumps(sets["train"].class_names)}
        for name, samples in sets.items():
            whole = Features(*map(torch.cat, zip(*(rank[name] for rank in ranks), strict=True)))
            tensors |= {f"{name}_features": whole.values, f"{name}_labels": whole.labels}
            metadata[f"{name}_keys"] = json.dumps([samples.key(n) for n in whole.samples.tolist()])
        try:
            with staged(path) as draft:
                write_tensor_file(draft, tensors, metadata)
        except OSError as error:
            raise UserError(f"Can't write the features to {path}: {error.strerror}.") from error

    world.on_first(write)
