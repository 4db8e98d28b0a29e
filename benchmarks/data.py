"""Measure the time and memory of opening large sets, and of `pack`, `embed` and `knn`."""

import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from safetensors.numpy import save_file

import vitscale
from benchmarks.harness import CASES, TOOLS, Row
from benchmarks.internals import boxed_batches, loaded_pixels, open_boxes, open_shards
from benchmarks.sample_data import noise_jpegs, write_like_coco
from vitscale.config import load_config
from vitscale.data.io.paths import LocalPath
from vitscale.data.labels.coco_boxes import read_coco_boxes

INDEXED_SAMPLES, SHARD_SIZE = (100_000, 1_000_000), 10_000
IMAGES, BANKS = (10_000, 100_000), (130_000, 1_300_000)
CLASSES, WIDTH, QUERIES = 1000, 768, 2000
COCO_IMAGES, COCO_OBJECTS = 118_287, 860_001  # Its training set of 2017 has these.


def indexing(work: Path) -> Row:
    """Index many shards, the same shards with a label table, and one large tar."""
    for number in range(max(INDEXED_SAMPLES) // SHARD_SIZE):
        _write_shard(work / f"{number}.tar", range(number * SHARD_SIZE, (number + 1) * SHARD_SIZE))
    rows = []
    # Each case is forked from a small server. A spawned process would inherit this one's peak.
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as fresh:
        for count in INDEXED_SAMPLES:
            table, single = work / f"{count}.csv", work / f"single-{count}.tar"
            table.write_text("".join(f"{key:09d}.jpg,{key % 1000}\n" for key in range(count)))
            fresh.submit(_write_shard, single, range(count)).result()
            shards = f"{work}/{{0..{count // SHARD_SIZE - 1}}}.tar"
            cases = {
                "shards": (shards, None),
                "shards and a table": (shards, str(table)),
                "one tar": (str(single), None),
            }
            for name, case in cases.items():
                measured = fresh.submit(_index, *case, work / f"cache {name} {count}").result()
                rows.append({"layout": name, "samples": count, **measured})
    return {"samples_in_a_shard": SHARD_SIZE, "cases": rows}


def _write_shard(path: Path, keys: range) -> None:
    """Write a tar whose images are one block of zeros each, since indexing reads none."""
    with tarfile.open(path, "w") as tar:
        for key in keys:
            for suffix, content in ("jpg", bytes(512)), ("cls", b"%d" % (key % 1000)):
                info = tarfile.TarInfo(f"{key:09d}.{suffix}")
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))


def _index(source: str, table: str | None, cache: Path) -> Row:
    """Open a dataset with an empty cache and then again, and return the time and memory."""

    def peak_mib(who: int) -> float:
        return resource.getrusage(who).ru_maxrss / 2**10

    def seconds_to_open() -> float:
        start = time.perf_counter()
        assert not open_shards(source, table).label_problems
        return round(time.perf_counter() - start, 2)

    os.environ["VITSCALE_CACHE"] = str(cache)
    before = peak_mib(resource.RUSAGE_SELF)
    return {
        "seconds": seconds_to_open(),
        "seconds_once_cached": seconds_to_open(),
        "added_mib": round(
            max(map(peak_mib, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))) - before
        ),
        "cache_mib": round(sum(path.stat().st_size for path in cache.rglob("*.*")) / 2**20, 1),
    }


def coco_reading(work: Path) -> Row:
    """Open a generated set of COCO's size, with an empty cache and again. Then time its JSON."""
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as fresh:
        images, labels = fresh.submit(write_like_coco, work, COCO_IMAGES, COCO_OBJECTS).result()
        rows = [
            {"case": case} | fresh.submit(_open_coco, images, labels, work / "cache").result()
            for case in ("the first time", "once cached")
        ]
        readers = {"the file alone": _read_coco, "the file alone, pycocotools": _read_with_peer}
        rows += [{"case": n} | fresh.submit(read, labels).result() for n, read in readers.items()]
    size = {"images": COCO_IMAGES, "objects": COCO_OBJECTS}
    return size | {"file_mb": round(labels.stat().st_size / 1e6), "rows": rows}


def _open_coco(images: Path, labels: Path, cache: Path) -> Row:
    """Open the set. Also measure the memory that a worker shares with no other process."""
    os.environ["VITSCALE_CACHE"] = str(cache)
    flags = {"data.train": str(images), "data.labels": str(labels), "data.resize": "pad"}
    flags |= {"data.workers": 1, "model.image_size": 64, "augment.scale_jitter": (0.1, 2.0)}
    config = load_config([], flags | {"train.batch_size": 16})
    samples, cost = _with_its_cost(lambda: open_boxes(config))
    with loaded_pixels(boxed_batches(samples, config), range(10**6), config) as stream:
        for _ in islice(stream, 100):
            pass
        worker = max(each.memory_full_info().uss for each in psutil.Process().children())
    return cost | {"worker_mib": worker >> 20}


def _read_coco(labels: Path) -> Row:
    return _with_its_cost(lambda: read_coco_boxes(LocalPath(labels)))[1]


def _read_with_peer(labels: Path) -> Row:
    from pycocotools.coco import COCO

    return _with_its_cost(lambda: COCO(labels))[1]


def _with_its_cost(load: Callable[[], Any]) -> tuple[Any, Row]:
    """Return what is loaded, its time, and the memory that it adds at its peak and for good."""
    process, kinds = psutil.Process(), (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    before, start, used = process.memory_info().rss, time.perf_counter(), process.cpu_times()
    loaded = load()
    return loaded, {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(sum(process.cpu_times()[:4]) - sum(used[:4]), 1),
        "peak_mib": (1024 * max(resource.getrusage(k).ru_maxrss for k in kinds) - before) >> 20,
        "kept_mib": (process.memory_info().rss - before) >> 20,
    }


def commands_at_scale(work: Path) -> Row:
    """Time each command beside cases/plain_tools.py.

    The model has one block, so that the command's own costs show.
    """
    model = vitscale.create_model("B/16", depth=1, image_size=32, num_classes=0)
    vitscale.export(model, work / "model", "timm")
    rows = []

    def compare(job: str, size: int, ours: tuple[object, ...], peer: tuple[object, ...]) -> None:
        both = {
            "vitscale": measure_command(TOOLS / "vitscale", *ours),
            "peer": measure_command(sys.executable, CASES / "plain_tools.py", job, *peer),
        }
        if job != "knn":  # Its last line has the accuracy. The others' name temporary files.
            for figures in both.values():
                del figures["said"]
        rows.append({"job": job, "size": size} | both)
        print(json.dumps(rows[-1]), flush=True)

    for count in IMAGES:
        data = work / str(count)
        _write_images(data, count)
        for job, source in ("pack_folder", data / "folder"), ("pack_parquet", data / "set.parquet"):
            compare(job, count, ("pack", source, data / job), (source, data / f"{job}-peer"))
        inputs = work / "model", data / "folder"
        ours = "embed", *inputs, "--output", data / "ours", "--data.workers", 1
        compare("embed", count, ours, (*inputs, data / "peer"))
        shutil.rmtree(data)
    _write_features(work / "val", QUERIES)
    for count in BANKS:
        _write_features(work / "bank", count)
        files = work / "bank", work / "val"
        compare("knn", count, ("knn", *files, "--k", 20), files)
    return {"queries": QUERIES, "rows": rows}


def measure_command(*words: object) -> Row:
    """Return a command's seconds, its processes' peak proportional memory, and its last line."""
    start, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(list(map(str, words)), stdout=output)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                members = process, *process.children(recursive=True)
                peak = max(peak, sum(member.memory_full_info().pss for member in members))
            time.sleep(0.25)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        said = output.read().strip().rpartition("\n")[2]
    return {"seconds": round(time.perf_counter() - start, 1), "mib": peak >> 20, "said": said}


def _write_images(work: Path, count: int) -> None:
    """Write JPEGs of 160 x 120 into class folders, and again into one Parquet file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    jpegs = noise_jpegs(100, 160, 120)
    rows = [
        {"image": {"bytes": jpegs[n % 100], "path": f"{n % 50}/{n}.jpg"}, "label": n % 50}
        for n in range(count)
    ]
    for row in rows:
        path = work / "folder" / row["image"]["path"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(row["image"]["bytes"])
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, work / "set.parquet", row_group_size=1000, use_dictionary=False)


def _write_features(path: Path, count: int) -> None:
    """Write embeddings [count, WIDTH] that are noise around a centre for each class."""
    rng = np.random.default_rng(count)
    centres = 0.15 * np.random.default_rng(0).standard_normal((CLASSES, WIDTH), np.float32)
    labels, features = np.arange(count) % CLASSES, rng.standard_normal((count, WIDTH), np.float32)
    features.reshape(-1, CLASSES, WIDTH)[:] += centres
    save_file({"features": features, "labels": labels}, path)
