"""Build vitscale's datasets, batches and objectives, which its public API doesn't expose."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from vitscale.config import Config, DataConfig
from vitscale.data.io.disk_cache import DiskCache
from vitscale.data.labels.boxes import Boxes
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.pipeline.loader import Loader
from vitscale.data.sample import Batch
from vitscale.data.sets.box_classes import match_box_sets
from vitscale.data.sets.dataset import Dataset
from vitscale.data.sets.opening import open_dataset
from vitscale.data.sources.spec import SetSpec
from vitscale.objectives import Objective, create_objective
from vitscale.objectives.spec import spec_of, views_of
from vitscale.training.classes import settle_classes


def open_shards(path: Path | str, table: str | None = None) -> Dataset:
    return open_dataset(SetSpec.of(DataConfig(labels=table), paths=[str(path)]))


def train_batches(config: Config, augment_on_device: bool = False) -> TrainBatches:
    """Return a single rank's batches of `data.train`. Any disk cache is filled first."""
    samples = open_dataset(SetSpec.of(config.data, fields=spec_of(config).fields))
    if samples.store:
        config, samples, _ = settle_classes(config, samples, None)
    if cache := DiskCache.of(config.data):
        cache.fill(samples.source.reader.files)
    whole_batch = BatchShard(0, 1, config.train.batch_size, 1)
    return TrainBatches(samples, config, whole_batch, augment_on_device, views_of)


def open_boxes(config: Config) -> Dataset:
    """Open `data.train` with its boxes, as a detector's run does."""
    samples = open_dataset(SetSpec.of(config.data, fields={"boxes": Boxes()}))
    return match_box_sets(samples, None, config.model)[0]


def boxed_batches(samples: Dataset, config: Config) -> TrainBatches:
    return TrainBatches(samples, config, BatchShard(0, 1, config.train.batch_size, 1))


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


def random_batch(config: Config, count: int, device: torch.device) -> Batch:
    """Return a micro-batch of noise, with each view and field that the objective asks for."""
    views = [random_images(count, view.size, device) for view in views_of(config)]
    labels = torch.randint(config.model.classes or 1, (count,), device=device)
    mix_weight = torch.ones(count, device=device)
    size, kinds = views[0].shape[2:], spec_of(config).fields
    fields = {name: kind.collate([kind.example(size)] * count) for name, kind in kinds.items()}
    fields = tree_map_only(Tensor, lambda tensor: tensor.to(device), fields)
    return Batch(views, labels, count, fields, partner_labels=labels, mix_weight=mix_weight)
