"""The few-shot probe of any source's model, outside a run."""

import json
import logging
from pathlib import Path

import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.data.samples import Samples
from vitscale.engine.world import World, join_world
from vitscale.errors import UserError
from vitscale.evaluation.fewshot import Features, Probe, extract
from vitscale.evaluation.standalone import evaluation_loader, inference
from vitscale.files import staged
from vitscale.model import Network, new_network
from vitscale.objectives import Objective
from vitscale.weights.loading import build_model
from vitscale.weights.source import Source
from vitscale.weights.tensor_file import write_tensor_file

log = logging.getLogger(__name__)


def probe_source(
    config: Config, source: Source | None, saved: Path | None
) -> dict[int, list[float]]:
    """By shots, each draw's top-1. All ranks call it together, and get the same result."""
    probe, world = Probe.open(config), join_world()
    sets = {"train": probe.examples, "val": probe.val}
    with (
        evaluation_loader(probe.examples, config, world) as examples,
        evaluation_loader(probe.val, config, world) as val,
    ):
        encoder = Objective(_encoder(config, source)).to(world.device).eval()
        with inference(config, world) as precision:
            log.info("Encoding %s images in %s.", f"{sum(map(len, sets.values())):,}", precision)
            features = {"train": extract(encoder, examples), "val": extract(encoder, val)}
    if saved:
        _save(saved, sets, features, world)
    return probe.accuracies(features["train"], features["val"])


def _encoder(config: Config, source: Source | None) -> Network:
    if source:
        is_declined = "pre_logits" in config.model.model_fields_set and not config.model.pre_logits
        pre_logits = source.card.model.pre_logits and not is_declined
        return build_model(source, config.with_model(num_classes=0, pre_logits=pre_logits).model)
    log.warning("There is no --init, so these are random weights, from train.seed.")
    torch.manual_seed(config.train.seed)
    return new_network(config.with_model(num_classes=0).model)


def _save(
    path: Path, sets: dict[str, Samples], features: dict[str, Features], world: World
) -> None:
    ranks = world.on_all(lambda: {name: [t.cpu() for t in own] for name, own in features.items()})

    def write() -> None:
        tensors: dict[str, Tensor] = {}
        about = {"format_version": "1", "class_names": json.dumps(sets["train"].class_names)}
        for name, samples in sets.items():
            whole = Features(*map(torch.cat, zip(*(rank[name] for rank in ranks), strict=True)))
            tensors |= {f"{name}_features": whole.values, f"{name}_labels": whole.labels}
            about[f"{name}_keys"] = json.dumps([samples.key(n) for n in whole.samples.tolist()])
        try:
            with staged(path) as draft:
                write_tensor_file(draft, tensors, about)
        except OSError as error:
            raise UserError(f"Can't write the features to {path}: {error.strerror}.") from error

    world.on_first(write)
