"""The time and memory of indexing, as the number of samples grows."""

import argparse
import io
import os
import resource
import tarfile
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from harness import record

from vitscale.config import DataConfig
from vitscale.data.sets.opening import open_dataset

COUNTS = 100_000, 1_000_000
SHARD_SIZE = 10_000


def write_shard(path: Path, keys: range) -> None:
    """Indexing reads no image, so each is one block."""
    with tarfile.open(path, "w") as tar:
        for key in keys:
            for suffix, content in ("jpg", bytes(512)), ("cls", b"%d" % (key % 1000)):
                info = tarfile.TarInfo(f"{key:09d}.{suffix}")
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))


def index(source: str, table: str | None, cache: Path) -> dict[str, float]:
    def peak_mib(who: int) -> float:
        return resource.getrusage(who).ru_maxrss / 2**10

    def seconds_to_open() -> float:
        start = time.perf_counter()
        assert not open_dataset([source], DataConfig(labels=table)).label_problems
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scratch", help="A folder on the storage to measure, with 5 GB free.")
    options = parser.parse_args()

    rows = []
    # Forked from a small server: a spawned process would inherit this one's peak.
    fresh = ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory(dir=options.scratch) as temporary, fresh:
        work = Path(temporary)
        for number in range(max(COUNTS) // SHARD_SIZE):
            write_shard(
                work / f"{number}.tar", range(number * SHARD_SIZE, (number + 1) * SHARD_SIZE)
            )
        for count in COUNTS:
            table, single = work / f"{count}.csv", work / f"single-{count}.tar"
            table.write_text("".join(f"{key:09d}.jpg,{key % 1000}\n" for key in range(count)))
            fresh.submit(write_shard, single, range(count)).result()
            shards = f"{work}/{{0..{count // SHARD_SIZE - 1}}}.tar"
            cases = {
                "shards": (shards, None),
                "shards and a table": (shards, str(table)),
                "one tar": (str(single), None),
            }
            for name, case in cases.items():
                measured = fresh.submit(index, *case, work / f"cache {name} {count}").result()
                rows.append({"layout": name, "samples": count, **measured})
    record("indexing", {"samples_in_a_shard": SHARD_SIZE, "cases": rows})


if __name__ == "__main__":
    main()
