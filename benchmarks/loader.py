"""A loader worker's CPU time for an image, beside timm's transforms, and what packing costs."""

import argparse
import io
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from cases.photographs import pack_photographs
from cases.turns import Clock, Row, Turn, alternate
from harness import record
from null_gpu.measure import measure
from PIL import Image
from timm.data import create_transform
from timm.data.loader import fast_collate

from vitscale.config import Config, load_config
from vitscale.data.io.images import open_image
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.pipeline.loader import Loader
from vitscale.data.pipeline.transforms import random_box, widest_box
from vitscale.data.sets.opening import open_dataset
from vitscale.data.sets.pack import pack
from vitscale.planning.speed import images_per_core
from vitscale.planning.workload import Workload

BATCH = 32  # deit3/h14's on each of 64 GPUs
ON_THE_DEVICE = ("deit3/h14", 32), ("deit3/h14", 256), ("mae/h14_finetune", 128)
SHORT_SIDES, TRAINING_SIZES = (192, 256, 320), (154, 224)


class Case(NamedTuple):
    flags: dict[str, Any]
    short_side: int | None = None  # at which its shards are packed
    target: float | None = None


_IN_WORKERS = Case({"data.augment_on": "workers"})
# Each input is a recipe with flags. timm gets the same augmentation, on the originals.
INPUTS = {
    "deit3/h14": (
        ["deit3/h14"],
        {
            "on a GPU": Case({}, target=3.5),
            "on a GPU, packed at 256": Case({}, 256, target=8),
            "on a GPU, data.decode_side 160": Case({"data.decode_side": 160}),
            "all in the workers": _IN_WORKERS,
        },
    ),
    "crop and flip at 224": ([], {"originals": Case({}, target=2), "packed at 256": Case({}, 256)}),
    "RandAugment at 224": (
        ["deit3/h14_finetune"],
        {
            "on a GPU": Case({"data.interpolation": "bicubic"}),
            "on a GPU, packed at 256": Case({"data.interpolation": "bicubic"}, 256),
            "all in the workers": Case({"data.interpolation": "bicubic"} | _IN_WORKERS.flags),
        },
    ),
}


def our_batches(config: Config) -> Iterator[torch.Tensor]:
    on_device = Workload.of(config, 1, on_gpu=True).layout.augments_on_device
    batches = TrainBatches(
        open_dataset(config.data.train), config, BatchShard(0, 1, BATCH, 1), on_device
    )
    with Loader(batches, range(10**9), config.data, torch.device("cpu")) as loader:
        yield from (batch.pixels for batch in loader.host_batches())


def timms_batches(config: Config) -> Iterator[torch.Tensor]:
    """Its fast path: workers give uint8, and the GPU normalises."""
    samples, augment = open_dataset(config.data.train), config.augment
    transform = create_transform(
        config.model.image_size,
        is_training=True,
        auto_augment="3a" if augment.three_augment else augment.rand_augment,
        color_jitter=augment.color_jitter or None,
        interpolation=config.data.interpolation,
        use_prefetcher=True,
    )

    def collate(numbers: list[int]) -> torch.Tensor:
        files = (io.BytesIO(samples.read(number % len(samples))) for number in numbers)
        return fast_collate([(transform(Image.open(f).convert("RGB")), 0) for f in files])[0]

    yield from torch.utils.data.DataLoader(
        range(10**9), BATCH, collate_fn=collate, num_workers=1, multiprocessing_context="fork"
    )


def prepare(stream: Callable[[Config], Iterator[torch.Tensor]], config: Config, count: int) -> Turn:
    torch.set_num_threads(1)
    batches, used = stream(config), 0.0

    def turn(_: Clock) -> Row:
        nonlocal used
        images = sum(map(len, itertools.islice(batches, count)))
        before, used = used, _workers_seconds_once_idle()
        return {"images_per_s": images / (used - before)}

    return turn


def _workers_seconds_once_idle() -> float:
    """The worker goes on for two more batches, and must not run into another's turn."""
    (worker,), before = psutil.Process().children(), -1.0
    clock = (~worker.pid << 3) | 2  # clock_getcpuclockid's; the times in /proc are in ticks
    while before != (now := time.clock_gettime(clock)):
        before = now
        time.sleep(0.03)
    return now


def compare(name: str, shards: dict[int | None, Path], rounds: int, count: int) -> list[Row]:
    recipes, cases = INPUTS[name]

    def configure(case: Case) -> Config:
        flags = {"data.train": str(shards[case.short_side]), "data.workers": 1}
        return load_config(recipes, flags | {"train.batch_size": BATCH} | case.flags)

    configs = list(map(configure, cases.values()))
    contenders = [partial(prepare, our_batches, config, count) for config in configs]
    timm, *ours = alternate(
        [partial(prepare, timms_batches, configs[0], count), *contenders], rounds
    )
    rows = [{"case": "timm", "images_per_cpu_s": round(statistics.median(timm["images_per_s"]))}]
    for (title, case), config, row in zip(cases.items(), configs, ours, strict=True):
        ratios = [a / b for a, b in zip(row["images_per_s"], timm["images_per_s"], strict=True)]
        planned = images_per_core(
            Workload.of(config, 1, True), _mean_bytes(shards[case.short_side])
        )
        rows.append(
            {
                "case": title,
                "images_per_cpu_s": round(statistics.median(row["images_per_s"])),
                "planner": round(planned),
                "over_timm": round(statistics.median(ratios), 2),
                "range": [round(min(ratios), 2), round(max(ratios), 2)],
                "target": case.target,
            }
        )
    return rows


def lost_resolution(originals: Path, short_side: int | None, size: int) -> Row:
    """Over default random crops: those that are enlarged, and the detail that the input keeps."""
    samples, rng = open_dataset([str(originals)]), random.Random(0)
    scale, ratio = (0.08, 1.0), (0.75, 4 / 3)
    enlarged, kept = [], []
    for sample in range(min(len(samples), 500)):
        width, height = open_image(samples.read(sample)).size
        zoom = min(1, (short_side or 1e9) / min(width, height))
        for _ in range(20):
            box = random_box(width, height, scale, ratio, rng) or widest_box(width, height, ratio)
            side = ((box[2] - box[0]) * (box[3] - box[1])) ** 0.5
            enlarged.append(zoom * side < size)
            kept.append(min(size, zoom * side) / min(size, side))
    return {
        "enlarged": round(statistics.mean(enlarged), 3),
        "kept": round(statistics.mean(kept), 3),
    }


def on_the_null_gpu(recipe: str, size: int, shards: Path) -> Row:
    """From a worker's batch to the model's input, by where the augmentation runs."""
    settings, rows = {"data.train": str(shards), "train.batch_size": size}, {}
    for place in "workers", "device":
        row = measure("input", 1, recipe=recipe, settings=settings | {"data.augment_on": place})
        rows[place] = {n: round(row[n], 3) for n in ("host_ms", "roofline_ms", "launches", "syncs")}
    return {"recipe": recipe, "micro_batch_size": size, **rows}


def _mean_bytes(shards: Path) -> float:
    return float(open_dataset([str(shards)]).sizes.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=Path, help="A few of your own. Default: ImageNet-like.")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--batches", type=int, default=10, help="In a round.")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        originals = options.shards or pack_photographs(work, 512)
        shards: dict[int | None, Path] = {None: originals}
        for side in SHORT_SIDES:
            (shards[side],) = pack(originals, work / str(side), 256, short_side=side)
        packing = [
            {"short_side": side, "kb": round(_mean_bytes(path) / 1e3)}
            | {size: lost_resolution(originals, side, size) for size in TRAINING_SIZES}
            for side, path in shards.items()
        ]
        speed = {name: compare(name, shards, options.rounds, options.batches) for name in INPUTS}
        predicted = [on_the_null_gpu(*work, originals) for work in ON_THE_DEVICE]
    record("loader", {"speed": speed, "packing": packing, "null_gpu": predicted})


if __name__ == "__main__":
    main()
