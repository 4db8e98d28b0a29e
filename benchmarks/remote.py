"""The loader's rate from a slow server against its local rate, and what an epoch fetches."""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from cases.photographs import pack_photographs
from cases.turns import PROCESSES
from harness import ROOT, record

from vitscale.config import load_config
from vitscale.data.io.disk_cache import DiskCache
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.pipeline.loader import Loader
from vitscale.data.sets.opening import open_dataset

sys.path.append(str(ROOT))
from tests.support import servers

IMAGES, BATCH, WARM_UP_BATCHES = 2048, 64, 6
LATENCY, FAILURES = 0.03, 0.05
READING = {
    "run length 1": {},
    "run length 16": {"data.run_length": 16},
    "run length 1, once the disk cache is full": {"data.disk_cache": "$VITSCALE_CACHE/disk"},
}


def images_per_s(source: str, reading: str, warm_up: int, env: dict[str, str]) -> float:
    """Over one epoch's worth, with one worker."""
    os.environ.update(env)
    torch.set_num_threads(1)
    flags = {"data.train": source, "data.workers": 1} | READING[reading]
    config = load_config([], flags | {"train.batch_size": BATCH})
    samples = open_dataset([source], config.data)
    if cache := DiskCache.of(config.data):
        cache.create()
        cache.fill(samples.source.reader.files)
    batches = TrainBatches(samples, config, BatchShard(0, 1, BATCH, 1))
    # A timed pass goes on reading ahead to its end, as a run does.
    numbers = range(10**6 if warm_up else IMAGES // BATCH)
    with Loader(batches, numbers, config.data, torch.device("cpu")) as loader:
        stream = loader.host_batches()
        for _ in itertools.islice(stream, warm_up):
            pass
        start = time.perf_counter()
        images = sum(len(batch.pixels) for batch in itertools.islice(stream, IMAGES // BATCH))
        return images / (time.perf_counter() - start)


def in_a_fresh_process(source: str, reading: str, server: servers.Server, warm_up: int) -> float:
    env = servers.ISOLATED | {
        "AWS_ENDPOINT_URL": server.url,
        "VITSCALE_CACHE": os.environ["VITSCALE_CACHE"],
    }
    with ProcessPoolExecutor(1, PROCESSES) as fresh:
        return fresh.submit(images_per_s, source, reading, warm_up, env).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        os.environ["VITSCALE_CACHE"] = str(work / "cache")
        shards = pack_photographs(work, IMAGES)
        shard_bytes = sum(path.stat().st_size for path in shards.glob("*.tar"))
        # S3 reads of a known key are plain range requests, so one light server answers both.
        with servers.Server(servers.web(work, listings=False)) as server:
            pattern = "shards/shard-{000000..000001}.tar"
            sources = {
                "local": str(shards),
                "http": f"{server.url}/{pattern}",
                "s3": f"s3://{pattern}",
            }
            cases = list(itertools.product(READING, sources))
            for source in sources.values():
                in_a_fresh_process(source, "run length 1", server, warm_up=0)  # builds the index

            fetched, server.failures = {}, FAILURES
            for reading, kind in cases:
                server.reset()
                if kind != "local":
                    in_a_fresh_process(sources[kind], reading, server, warm_up=0)
                    fetched[reading, kind] = round(server.sent / shard_bytes, 3)

            server.latency, server.failures = LATENCY, 0
            rates: dict[tuple[int, str], list[float]] = {case: [] for case in cases}
            for reading, kind in options.rounds * cases:
                rate = in_a_fresh_process(sources[kind], reading, server, WARM_UP_BATCHES)
                rates[reading, kind].append(rate)

    rows = []
    for (reading, kind), share in fetched.items():
        local = rates[reading, "local"]
        ratios = [round(a / b, 2) for a, b in zip(rates[reading, kind], local, strict=True)]
        rows.append(
            {
                "storage": kind,
                "reading": reading,
                "local_images_per_s": round(statistics.median(local)),
                "share_of_local_rate": statistics.median(ratios),
                "by_round": ratios,
                "fetched_over_shard_bytes": share,
            }
        )
    record("remote", {"latency_s": LATENCY, "failing_share": FAILURES, "cases": rows})


if __name__ == "__main__":
    main()
