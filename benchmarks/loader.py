"""Measure a loader worker: its CPU time, its rate from remote storage, and its memory."""

import io
import itertools
import json
import os
import random
import re
import shutil
import statistics
import tarfile
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch
import webdataset
from PIL import Image
from timm.data import create_transform
from timm.data.loader import fast_collate
from torch.nn.utils.rnn import pad_sequence
from torchvision import tv_tensors
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.harness import Row, Settings
from benchmarks.internals import (
    boxed_batches,
    loaded_pixels,
    open_boxes,
    open_shards,
    train_batches,
)
from benchmarks.null_gpu.measure import measure
from benchmarks.sample_data import pack_photographs, pack_scenes, write_like_coco
from benchmarks.turns import PROCESSES, Clock, Turn, alternate
from vitscale.config import Config, load_config
from vitscale.data.io.images import open_image
from vitscale.data.pipeline.transforms import random_box, widest_box
from vitscale.data.sets.pack import pack
from vitscale.data.sources.scan import MemberChoice, scan_shard
from vitscale.planning.speed import images_per_core
from vitscale.planning.workload import Workload

BATCH = 32  # the micro-batch of deit3/h14 on 64 GPUs
ON_THE_DEVICE = ("deit3/h14", 32), ("deit3/h14", 256), ("mae/h14_finetune", 128)
SHORT_SIDES, TRAINING_SIZES = (192, 256, 320), (154, 224)


class Case(NamedTuple):
    flags: Settings
    short_side: int | None = None  # The images are packed at this size, or else as they are.
    target: float | None = None  # the speed over timm's that the case was designed for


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


def loader(work: Path, shards: Path | None, rounds: int, batches: int) -> Row:
    """Compare a worker's CPU time with timm's, and measure what packing smaller images costs."""
    originals = shards or pack_photographs(work, 512)
    by_side: dict[int | None, Path] = {None: originals}
    for side in SHORT_SIDES:
        (by_side[side],) = pack(originals, work / str(side), 256, short_side=side)
    packing = [
        {"short_side": side, "kb": round(_mean_bytes(path) / 1e3)}
        | {size: _lost_resolution(originals, side, size) for size in TRAINING_SIZES}
        for side, path in by_side.items()
    ]
    speed = {name: _compare(name, by_side, rounds, batches) for name in INPUTS}
    predicted = [_on_the_null_gpu(recipe, size, originals) for recipe, size in ON_THE_DEVICE]
    return {"speed": speed, "packing": packing, "null_gpu": predicted}


def _our_batches(config: Config) -> Iterator[torch.Tensor]:
    on_device = Workload.of(config, 1, on_gpu=True).layout.augments_on_device
    with loaded_pixels(train_batches(config, on_device), range(10**9), config) as stream:
        yield from stream


def _timm_batches(config: Config) -> Iterator[torch.Tensor]:
    """Yield batches by timm's fast path, in which workers give uint8 and the GPU normalises."""
    samples, augment = open_shards(config.data.train[0]), config.augment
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


def _prepare(
    stream: Callable[[Config], Iterator[torch.Tensor]], config: Config, count: int
) -> Turn:
    """Return a turn that takes `count` batches, and is timed by the worker's CPU clock."""
    torch.set_num_threads(1)
    batches, used = stream(config), 0.0

    def turn(_: Clock) -> Row:
        nonlocal used
        images = sum(map(len, itertools.islice(batches, count)))
        before, used = used, _workers_seconds_once_idle()
        return {"images_per_s": images / (used - before)}

    return turn


def _workers_seconds_once_idle() -> float:
    """Return the worker's CPU time, once it has made its two batches ahead and stopped.

    Without the wait, it would go on running in another contender's turn.
    """
    (worker,) = psutil.Process().children()
    # This is the result of clock_getcpuclockid. The times in /proc are only in whole ticks.
    clock = (~worker.pid << 3) | 2
    before, now = -1.0, time.clock_gettime(clock)
    while now != before:
        time.sleep(0.03)
        before, now = now, time.clock_gettime(clock)
    return now


def _compare(name: str, shards: dict[int | None, Path], rounds: int, count: int) -> list[Row]:
    recipes, cases = INPUTS[name]

    def configure(case: Case) -> Config:
        flags = {"data.train": str(shards[case.short_side]), "data.workers": 1}
        return load_config(recipes, flags | {"train.batch_size": BATCH} | case.flags)

    configs = list(map(configure, cases.values()))
    contenders = [partial(_prepare, _our_batches, config, count) for config in configs]
    timm, *ours = alternate(
        [partial(_prepare, _timm_batches, configs[0], count), *contenders], rounds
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


def _lost_resolution(originals: Path, short_side: int | None, size: int) -> Row:
    """Return the fraction of random crops that are enlarged, and of the resolution they keep."""
    samples, rng = open_shards(originals), random.Random(0)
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


def _on_the_null_gpu(recipe: str, size: int, shards: Path) -> Row:
    """Count the GPU's work on a worker's batch, for each place where augmentation can run."""
    settings, rows = {"data.train": str(shards), "train.batch_size": size}, {}
    for place in "workers", "device":
        row = measure("input", 1, recipe=recipe, settings=settings | {"data.augment_on": place})
        rows[place] = {n: round(row[n], 3) for n in ("host_ms", "roofline_ms", "launches", "syncs")}
    return {"recipe": recipe, "micro_batch_size": size, **rows}


def _mean_bytes(shards: Path) -> float:
    return float(open_shards(shards).sizes.mean())


# Each has the size of its set's images, and that of the crops of SETR's recipe for it.
SCENES = {"like ADE20K": (683, 512, 512), "like Cityscapes, as JPEG": (2048, 1024, 768)}
_NO_JITTER = {f"augment.{name}_jitter": 0 for name in ("color", "saturation", "hue")}


def with_masks(work: Path, rounds: int, batches: int) -> Row:
    """Compare a worker's CPU time for segmentation's input with torchvision's transforms.v2."""
    rows = []
    for name, (width, height, crop) in SCENES.items():
        flags = {"data.train": str(pack_scenes(work / str(width), 96, width, height))}
        flags |= {"data.workers": 1, "data.short_side": height, "model.image_size": crop}
        flags |= {"train.batch_size": BATCH, "model.num_classes": 150}
        usual, in_workers, no_jitter = (
            load_config(["segment/setr_naive"], flags | more)
            for more in ({}, _IN_WORKERS.flags, _NO_JITTER)
        )
        streams = [(_our_batches, config) for config in (usual, in_workers, no_jitter)]
        streams += [(_torchvision_batches, config) for config in (usual, no_jitter)]
        turns = alternate([partial(_prepare, *stream, batches) for stream in streams], rounds)
        rates = [turn["images_per_s"] for turn in turns]
        pairs = {"on a GPU": (0, 3), "all in the workers": (1, 3), "no colour jitter": (2, 4)}
        for case, (ours, theirs) in pairs.items():
            workload = Workload.of(streams[ours][1], 1, True)
            rows.append(
                {
                    "images": name,
                    "case": case,
                    **_beside_torchvision(rates[ours], rates[theirs]),
                    "planner": round(images_per_core(workload, _mean_bytes(flags["data.train"]))),
                }
            )
    return {"rows": rows}


def _torchvision_batches(config: Config) -> Iterator[torch.Tensor]:
    """Yield batches by torchvision's fast path, on uint8 tensors. It never redraws a crop."""
    side, crop = config.data.short_side, config.model.image_size
    steps = [
        v2.RandomResize(side // 2, 2 * side),
        v2.RandomCrop(crop, pad_if_needed=True, fill={tv_tensors.Mask: 255, "others": 0}),
        v2.RandomHorizontalFlip(),
    ]
    if config.augment.color_jitter:
        steps.append(v2.RandomApply([v2.ColorJitter(0.3, 0.3, 0.5, 0.1)]))
    transform = v2.Compose(steps)
    (shard,) = Path(config.data.train[0]).glob("*.tar")
    with tarfile.open(shard) as tar:
        files = {m.name: bytearray(tar.extractfile(m).read()) for m in tar.getmembers()}
    stems = [name.removesuffix(".jpg") for name in files if name.endswith(".jpg")]

    def sample(number: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, mask = (
            decode_image(
                torch.frombuffer(files[stems[number % len(stems)] + end], dtype=torch.uint8)
            )
            for end in (".jpg", ".mask.png")
        )
        return transform(tv_tensors.Image(image), tv_tensors.Mask(mask))

    def collate(numbers: list[int]) -> list[torch.Tensor]:
        return torch.utils.data.default_collate(list(map(sample, numbers)))

    batches = torch.utils.data.DataLoader(
        range(10**9), BATCH, collate_fn=collate, num_workers=1, multiprocessing_context="fork"
    )
    yield from (images for images, _ in batches)


# Each has the side of the canvas, and the range of the image's scale in it.
CANVASES = {
    "large-scale jitter at 1,024 px": (1024, (0.1, 2.0)),
    "large-scale jitter at 640 px": (640, (0.1, 2.0)),
    "a mild jitter at 640 px": (640, (0.8, 1.25)),
}
BOXED_BATCH = 8


def with_boxes(work: Path, rounds: int, batches: int) -> Row:
    """Compare a worker's CPU time for detection's input with torchvision's transforms.v2."""
    images, labels = write_like_coco(work, 256, 1860)  # COCO has as many boxes in an image.
    flags = {"data.train": str(images), "data.labels": str(labels), "data.resize": "pad"}
    flags |= {"data.workers": 1, "data.interpolation": "bilinear", "train.batch_size": BOXED_BATCH}
    rows = []
    for case, (side, scales) in CANVASES.items():
        config = load_config([], flags | {"model.image_size": side, "augment.scale_jitter": scales})
        streams = _our_boxed_batches, _torchvision_boxed_batches
        turns = alternate([partial(_prepare, each, config, batches) for each in streams], rounds)
        rows.append({"case": case} | _beside_torchvision(*(t["images_per_s"] for t in turns)))
    return {"rows": rows}


def _beside_torchvision(ours: list[float], theirs: list[float]) -> Row:
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return {
        "images_per_cpu_s": round(statistics.median(ours)),
        "torchvision": round(statistics.median(theirs)),
        "over_torchvision": round(statistics.median(ratios), 2),
        "range": [round(min(ratios), 2), round(max(ratios), 2)],
    }


def _our_boxed_batches(config: Config) -> Iterator[torch.Tensor]:
    with loaded_pixels(boxed_batches(open_boxes(config), config), range(10**9), config) as stream:
        yield from stream


def _torchvision_boxed_batches(config: Config) -> Iterator[torch.Tensor]:
    """Yield batches by the large-scale jitter of torchvision's references, on uint8 tensors."""
    side = config.model.image_size
    transform = v2.Compose(
        [
            v2.ScaleJitter((side, side), config.augment.scale_jitter),
            v2.RandomCrop(side, pad_if_needed=True, fill=128),
            v2.RandomHorizontalFlip(),
            v2.SanitizeBoundingBoxes(),
        ]
    )
    coco, objects = json.loads(Path(config.data.labels).read_text()), defaultdict(list)
    for each in coco["annotations"]:
        x, y, width, height = each["bbox"]
        objects[each["image_id"]].append([x, y, x + width, y + height, each["category_id"]])

    def sample(number: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        entry = coco["images"][number % len(coco["images"])]
        image = decode_image(f"{config.data.train[0]}/{entry['file_name']}")
        rows = torch.tensor(objects[entry["id"]]).reshape(-1, 5)
        boxes = tv_tensors.BoundingBoxes(rows[:, :4], format="XYXY", canvas_size=image.shape[1:])
        return transform(tv_tensors.Image(image), {"boxes": boxes, "labels": rows[:, 4].long()})

    def collate(numbers: list[int]) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        images, targets = zip(*map(sample, numbers), strict=True)
        padded = {n: pad_sequence([each[n] for each in targets], True) for n in targets[0]}
        return torch.utils.data.default_collate(images), padded

    batches = torch.utils.data.DataLoader(
        range(10**9), BOXED_BATCH, collate_fn=collate, num_workers=1, multiprocessing_context="fork"
    )
    yield from (images for images, _ in batches)


REMOTE_IMAGES, REMOTE_BATCH, WARM_UP_BATCHES = 2048, 64, 6
LATENCY, FAILURES = 0.03, 0.05  # a request's delay in seconds, and the fraction that fail
READING = {
    "run length 1": {},
    "run length 16": {"data.run_length": 16},
    "run length 1, once the disk cache is full": {"data.disk_cache": "$VITSCALE_CACHE/disk"},
}


def remote(work: Path, rounds: int) -> Row:
    """Compare the rate from a slow server with the local rate, and count the bytes fetched."""
    from tests.support import servers

    os.environ["VITSCALE_CACHE"] = str(work / "cache")
    shards = pack_photographs(work, REMOTE_IMAGES)
    shard_bytes = sum(path.stat().st_size for path in shards.glob("*.tar"))
    # S3 reads of a known key are plain range requests, so one light server answers both.
    with servers.Server(servers.web(work, listings=False)) as server:
        pattern = "shards/shard-{000000..000001}.tar"
        sources = {"local": str(shards), "http": f"{server.url}/{pattern}", "s3": f"s3://{pattern}"}
        env = servers.ISOLATED | {
            "AWS_ENDPOINT_URL": server.url,
            "VITSCALE_CACHE": str(work / "cache"),
        }

        def read_epoch(reading: str, storage: str, warm_up: int = 0) -> float:
            return _in_a_fresh_process(_epoch_rate, sources[storage], reading, warm_up, env)

        for storage in sources:
            read_epoch("run length 1", storage)  # This builds the index.

        cases = list(itertools.product(READING, sources))
        fetched, server.failures = {}, FAILURES
        for reading, storage in cases:
            server.reset()
            if storage != "local":
                read_epoch(reading, storage)
                fetched[reading, storage] = round(server.sent / shard_bytes, 3)

        server.latency, server.failures = LATENCY, 0
        rates: dict[tuple[str, str], list[float]] = {case: [] for case in cases}
        for case in rounds * cases:
            rates[case].append(read_epoch(*case, WARM_UP_BATCHES))

    rows = []
    for (reading, storage), share in fetched.items():
        local = rates[reading, "local"]
        ratios = [round(a / b, 2) for a, b in zip(rates[reading, storage], local, strict=True)]
        rows.append(
            {
                "storage": storage,
                "reading": reading,
                "local_images_per_s": round(statistics.median(local)),
                "share_of_local_rate": statistics.median(ratios),
                "by_round": ratios,
                "fetched_over_shard_bytes": share,
            }
        )
    return {"latency_s": LATENCY, "failing_share": FAILURES, "cases": rows}


def _epoch_rate(source: str, reading: str, warm_up: int, env: dict[str, str]) -> float:
    """Return one worker's images per second over an epoch, after `warm_up` batches."""
    os.environ.update(env)
    torch.set_num_threads(1)
    flags = {"data.train": source, "data.workers": 1, "train.batch_size": REMOTE_BATCH}
    config, count = load_config([], flags | READING[reading]), REMOTE_IMAGES // REMOTE_BATCH
    # A timed pass goes on reading ahead to its end, as a run does.
    steps = range(10**6 if warm_up else count)
    with loaded_pixels(train_batches(config), steps, config) as stream:
        for _ in itertools.islice(stream, warm_up):
            pass
        start = time.perf_counter()
        images = sum(map(len, itertools.islice(stream, count)))
        return images / (time.perf_counter() - start)


def worker_memory(shards: int, shard_size: int, batches_per_epoch: int, scratch: Path) -> Row:
    """Return a worker's private memory after each of three epochs of a very large dataset."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    _in_a_fresh_process(_index_linked_shards, folder, shards, shard_size)
    by_epoch = _in_a_fresh_process(_watch_worker, folder, batches_per_epoch)
    shutil.rmtree(folder)
    return {"samples": shards * shard_size, "private_bytes_by_epoch": by_epoch}


def _index_linked_shards(folder: Path, shards: int, shard_size: int) -> None:
    """Index many hard links to one tar as that many shards, scanning the tar only once."""
    os.environ["VITSCALE_CACHE"] = str(folder / "cache")
    first, jpeg = folder / "0.tar", io.BytesIO()
    Image.new("RGB", (8, 8)).save(jpeg, "JPEG")
    with webdataset.TarWriter(str(first)) as tar:
        for number in range(shard_size):
            tar.write({"__key__": str(number), "jpg": jpeg.getvalue(), "cls": number % 1000})
    for number in range(1, shards):
        (folder / f"{number}.tar").hardlink_to(first)
    with first.open("rb") as file:
        contents = scan_shard(file, first.stat().st_size, MemberChoice())
    with mock.patch("vitscale.data.sources.index.scan_shard", return_value=contents):
        open_shards(folder)


def _watch_worker(folder: Path, batches_per_epoch: int) -> list[int]:
    os.environ["VITSCALE_CACHE"] = str(folder / "cache")
    flags = {"data.train": str(folder), "data.workers": 1, "train.batch_size": 256}
    config = load_config([], flags | {"model.image_size": 16})
    batches = train_batches(config)
    # The steps are evenly spread over an epoch, so that every part of the index is read.
    stride = -(-batches.order.steps_per_epoch // batches_per_epoch)
    by_epoch = []
    with loaded_pixels(batches, range(0, 10**12, stride), config) as stream:
        (worker,) = psutil.Process().children()
        for _ in range(3):
            for _ in itertools.islice(stream, batches_per_epoch):
                pass
            by_epoch.append(_private_bytes(worker.pid))
    return by_epoch


def _private_bytes(pid: int) -> int:
    """Return the memory that no file backs, with inherited pages and the page tables."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"(?:RssAnon|VmPTE):\s+(\d+) kB", status)))


def _in_a_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        return pool.submit(function, *arguments).result()
