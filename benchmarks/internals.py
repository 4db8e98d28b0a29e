"""Build vitscale's datasets, batches and objectives, which its public API doesn't expose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from vitscale.config import Config
from vitscale.data.io.disk_cache import DiskCache
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.pipeline.device import Batch
from vitscale.data.pipeline.loader import Loader
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.opening import open_dataset
from vitscale.objectives import Objective, create_objective


def open_shards(path: Path | str) -> Dataset:
    return open_dataset([str(path)])


def train_batches(config: Config, augment_on_device: bool = False) -> TrainBatches:
    """Return a single rank's batches of `data.train`. Any disk cache is filled first."""
    samples = open_dataset(config.data.train, config.data)
    if cache := DiskCache.of(config.data):
        cache.fill(samples.source.reader.files)
    whole_batch = BatchShard(0, 1, config.train.batch_size, 1)
    return TrainBatches(samples, config, whole_batch, augment_on_device)


@contextmanager
def loaded_pixels(
    batches: TrainBatches, steps: Sequence[int], config: Config
) -> Iterator[Iterator[Tensor]]:
    """Start the loader's workers, and give the uint8 images that they make for each step."""
    with Loader(batches, steps, config.data, torch.device("cpu")) as loader:
        yield (batch.pixels for batch in loader.host_batches())


def build_objective(config: Config) -> Objective:
    return create_objective(config)


def random_images(count: int, size: tuple[int, int], device: torch.device) -> Tensor:
    """Return [count, 3, H, W] noise, with the channels last in memory as the loader has them."""
    return torch.randn(count, *size, 3, device=device).permute(0, 3, 1, 2)


def random_batch(objective: Objective, config: Config, count: int, device: torch.device) -> Batch:
    """Return a micro-batch of noise, with each view that the objective asks for."""
    images = random_images(count, config.model.input_size, device)
    labels = torch.randint(config.model.classes or 1, (count,), device=device)
    batch = Batch(images, labels, count, labels, torch.ones(count, device=device))
    if config.objective.name == "dino":
        views = [random_images(count, view.size, device) for view in objective.views(config)[1:]]
        return replace(batch, other_views=views)
    return batch
