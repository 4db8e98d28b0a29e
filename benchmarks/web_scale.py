"""Measure what a run costs each rank before its first step, on sets of web size.

The shards are hard links to one real tar, as img2dataset writes it. That is scanned once, and its
scan is linked too. All that follows, from joining the scans to the loader, is the real thing.
"""

import io
import json
import os
import tarfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import Row
from benchmarks.internals import loaded_pixels
from benchmarks.sample_data import noise_jpegs
from vitscale.config import load_config
from vitscale.data.io.retries import RetryPolicy
from vitscale.data.io.tokenizer import Tokenizer
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.sources.discovery import find_shards
from vitscale.data.sources.index import cache_shards
from vitscale.data.sources.scan import MemberChoice
from vitscale.training.spec import make_spec

SHARD_SIZE, SHARDS, BROKEN_EVERY = 10_000, (1_000, 10_000), 1_000
TOKENIZER = "google-bert/bert-base-uncased"


def start_up(work: Path) -> Row:
    rows = []
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as fresh:
        for count in SHARDS:
            folder = work / str(count)
            scan = fresh.submit(_make_set, folder, count).result()
            cases = {"the first start": (0, False), "a restart": (0, False)}
            cases |= {"a restart, on another rank": (1, False), "two weighted halves": (1, True)}
            for name, (rank, is_mixed) in cases.items():
                for _ in range(1 + is_mixed):  # A mixture's parts have indexes of their own.
                    measured = fresh.submit(_start, folder, count, rank, is_mixed).result()
                rows.append(
                    {"case": name, "shards": count, "samples": count * SHARD_SIZE, **measured}
                )
                print(rows[-1], flush=True)
                if name == "the first start":
                    sizes = (path.stat().st_size for path in folder.glob("cache/*/set-*"))
                    rows[-1] |= scan | {"index_mib": sum(sizes) >> 20}
            for path in folder.glob("cache/*/set-*"):
                path.unlink()
    return {"samples_in_a_shard": SHARD_SIZE, "rows": rows}


def _make_set(folder: Path, count: int) -> Row:
    os.environ["VITSCALE_CACHE"] = str(folder / "cache")
    (shards := folder / "shards").mkdir(parents=True)
    jpegs = noise_jpegs(16, 32, 32)
    with tarfile.open(first := shards / "000000.tar", "w") as tar:
        for key in range(SHARD_SIZE):
            members = {"jpg": jpegs[key % 16], "json": b"{}", "txt": b"a photo of item %d" % key}
            for suffix in list(members)[: 3 - (key % BROKEN_EVERY == 1)]:
                info = tarfile.TarInfo(f"{key:09d}.{suffix}")
                info.size = len(members[suffix])
                tar.addfile(info, io.BytesIO(members[suffix]))
    for number in range(count):
        (shards / f"{number:06d}_stats.json").write_text(json.dumps({"successes": SHARD_SIZE}))
        if number:
            os.link(first, shards / f"{number:06d}.tar")

    found = find_shards([str(shards)], "train", RetryPolicy.of(load_config().data)).shards
    members = MemberChoice.parse(None, None, optional="txt")
    (scanned,), seconds = _timed(lambda: cache_shards(found[:1], members)[0])
    for cached in cache_shards(found[1:], members, lambda _: True)[0]:
        os.link(scanned.contents, cached.contents)
    return {"seconds_to_scan_a_shard": seconds, "scan_kib": scanned.contents.stat().st_size >> 10}


def _start(folder: Path, count: int, rank: int, is_mixed: bool) -> Row:
    """Do a rank's part of a start. Its memory leaves out the mapped index, which is shared."""
    os.environ |= {"VITSCALE_CACHE": str(folder / "cache"), "RANK": str(rank), "WORLD_SIZE": "2"}
    flags = {"data.train": str(folder / "shards"), "text.tokenizer": TOKENIZER, "data.workers": 1}
    if is_mixed:
        halves = f"000000..{count // 2 - 1:06d}", f"{count // 2:06d}..{count - 1:06d}"
        flags["data.train"] = [f"{folder}/shards/{{{half}}}.tar" for half in halves]
        flags["data.weights"] = 1, 3
    config = load_config(["clip/b16"], flags | {"model.image_size": 32})
    assert Tokenizer(TOKENIZER).files  # Importing transformers is no cost of the data.
    before = _own_mib(psutil.Process())
    spec, opening = _timed(lambda: make_spec(config, 2, on_gpu=False))
    _, checking = _timed(lambda: rank or (spec.check_data(), spec.fingerprints, spec.files))
    batches = TrainBatches(spec.train, spec.config, BatchShard(0, 128, 256, 1))
    positions = np.arange(2**15) + len(spec.train) // 2
    _, ordering = _timed(
        lambda: [batches.order.samples_at(0, p) for p in positions.reshape(-1, 256)]
    )
    own = _own_mib(psutil.Process()) - before
    with loaded_pixels(batches, range(100), config) as stream:
        for _ in islice(stream, 80):
            pass
        worker = max(map(_unshared_bytes, psutil.Process().children()))
    figures = {"seconds_to_open": opening, "seconds_to_check": checking, "own_mib": own}
    return figures | {"worker_mib": worker >> 20, "order_us": round(1e6 * ordering / 2**15, 1)}


def _timed(action: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    return action(), round(time.perf_counter() - began, 3)


def _unshared_bytes(process: psutil.Process) -> int:
    """Return what a worker has allocated or copied. Mapped files are the page cache's."""
    return sum(part.private_dirty for part in process.memory_maps() if part.path[0] != "/")


def _own_mib(process: psutil.Process) -> int:
    memory = process.memory_info()
    return (memory.rss - memory.shared) >> 20
