"""Our loader and timm's shard reader, from tar files to uint8 batches in the main process."""

import itertools
import logging
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import psutil
import torch
from timm.data import create_dataset, create_loader

from cases.turns import Clock, Row, Turn, alternate
from vitscale.config import Config, load_config
from vitscale.data.batches import Share, TrainBatches
from vitscale.data.loader import Loader
from vitscale.data.samples import Samples

PIPELINES: dict[str, dict[str, object]] = {
    "crop and flip": {},
    "crop and flip, bicubic": {"data.interpolation": "bicubic"},
    "RandAugment": {
        "data.interpolation": "bicubic",
        "augment.rand_augment": "rand-m9-mstd0.5-inc1",
    },
}


def compare(
    pipeline: str, shards: Sequence[str], batch_size: int, batches: int, rounds: int
) -> list[Row]:
    """`images_per_s` is for each second of CPU time, the worker's and the main process's."""
    flags = {"data.train": shards, "data.workers": 1, "train.batch_size": batch_size}
    config = load_config([], flags | PIPELINES[pipeline])
    mean_bytes = float(Samples(shards).rows["size"].mean())
    libraries = {"vitscale": _our_batches, "timm": _timms_batches}
    rows = alternate([partial(_prepare, s, config, batches) for s in libraries.values()], rounds)
    return [
        {"library": library, "mean_bytes": mean_bytes, **row}
        for library, row in zip(libraries, rows, strict=True)
    ]


def _prepare(
    source: Callable[[Config], Iterator[torch.Tensor]], config: Config, batches: int
) -> Turn:
    multiprocessing.set_start_method("fork", force=True)  # timm's workers, as in its train.py
    torch.set_num_threads(1)
    stream, used = source(config), 0.0

    def turn(_: Clock) -> Row:
        nonlocal used
        images = sum(map(len, itertools.islice(stream, batches)))
        before, used = used, _cpu_seconds_once_idle()
        return {"images_per_s": images / (used - before)}

    return turn


def _cpu_seconds_once_idle() -> float:
    """The worker goes on for two more batches, and must not run into another's turn."""
    workers, before = psutil.Process().children(), -1.0
    while before != (now := sum(sum(worker.cpu_times()[:2]) for worker in workers)):
        before = now
        time.sleep(0.1)
    return now + time.process_time()


def _our_batches(config: Config) -> Iterator[torch.Tensor]:
    share = Share(0, 1, config.train.batch_size, 1)
    batches = TrainBatches(Samples(config.data.train), config, share)
    with Loader(batches, range(10**9), config.data, torch.device("cpu")) as loader:
        yield from (batch.pixels for batch in loader.host_batches())


def _timms_batches(config: Config) -> Iterator[torch.Tensor]:
    logging.getLogger("timm").setLevel(logging.ERROR)  # it would miss an info.json
    samples, size = Samples(config.data.train), config.train.batch_size
    split = "::".join(map(str, samples.shards)) + f"|{len(samples)}"
    dataset = create_dataset("wds/", "/", split, is_training=True, batch_size=size)
    dataset.reader.input_key = "jpg;jpeg;png;webp"
    # While its shuffle buffer fills it reads twice as much, and while it drains, nothing.
    dataset.reader.sample_shuffle_size = dataset.reader.sample_initial_size = size
    # Its prefetcher is its fast path: workers give uint8, and the GPU normalises.
    prefetcher = create_loader(
        dataset,
        config.model.image_size,
        size,
        is_training=True,
        color_jitter=None,
        auto_augment=config.augment.rand_augment,
        interpolation=config.data.interpolation,
        num_workers=1,
        use_prefetcher=True,
        device=torch.device("cpu"),
    )
    while True:
        yield from (images for images, _ in prefetcher.loader)
