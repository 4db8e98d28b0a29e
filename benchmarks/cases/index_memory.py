"""A loader worker's private memory, over epochs of a very large set."""

import io
import itertools
import os
import re
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import psutil
import torch
import webdataset
from PIL import Image

from cases.turns import PROCESSES, Row
from vitscale.config import load_config
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.pipeline.loader import Loader
from vitscale.data.sets.opening import open_dataset
from vitscale.data.sources.scan import MemberChoice, scan_shard

EPOCHS = 3
_BATCH = 256


def measure(shards: int, shard_size: int, batches_an_epoch: int, scratch: Path) -> Row:
    """Batches are taken at even strides, so that every part of the index is read."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for job, arguments in (_index, (shards, shard_size)), (_watch_worker, (batches_an_epoch,)):
        with ProcessPoolExecutor(1, PROCESSES) as fresh:
            by_epoch = fresh.submit(job, folder, *arguments).result()
    shutil.rmtree(folder)
    return {"samples": shards * shard_size, "private_bytes_by_epoch": by_epoch}


def _index(folder: Path, shards: int, shard_size: int) -> None:
    """One real tar, linked many times. It is scanned once, and indexed as that many."""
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
        open_dataset([str(folder)])


def _watch_worker(folder: Path, batches_an_epoch: int) -> list[int]:
    os.environ["VITSCALE_CACHE"] = str(folder / "cache")
    flags = {"data.train": str(folder), "data.workers": 1, "train.batch_size": _BATCH}
    config = load_config([], flags | {"model.image_size": 16})
    batches = TrainBatches(open_dataset(config.data.train), config, BatchShard(0, 1, _BATCH, 1))
    stride = -(-batches.order.steps_per_epoch // batches_an_epoch)
    by_epoch = []
    with Loader(batches, range(0, 10**12, stride), config.data, torch.device("cpu")) as loader:
        stream, (worker,) = loader.host_batches(), psutil.Process().children()
        for _ in range(EPOCHS):
            for _ in itertools.islice(stream, batches_an_epoch):
                pass
            by_epoch.append(_private_bytes(worker.pid))
    return by_epoch


def _private_bytes(pid: int) -> int:
    """All that no file backs, inherited pages included, and the page tables."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * sum(map(int, re.findall(r"(?:RssAnon|VmPTE):\s+(\d+) kB", status)))
