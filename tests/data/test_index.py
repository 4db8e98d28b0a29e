import gc
import os
import resource
import shutil
import time

import pytest
import torch

from tests.support.processes import limit_file_size
from tests.support.ranks import run_ranks
from tests.support.runs import tiny_config
from tests.support.shards import contents, open_samples, read_with_tarfile, write_labelled
from vitscale import UserError
from vitscale.data.pipeline.batches import BatchShard, EvalBatches
from vitscale.data.pipeline.loader import Loader
from vitscale.data.sources import index as indexing
from vitscale.errors import Fault
from vitscale.runtime.parallel import map_with_progress


def test_uneven_and_empty_shards_with_the_same_keys_give_every_sample(val_shards):
    assert contents(open_samples(val_shards)) == read_with_tarfile(val_shards)


def test_a_shard_is_indexed_again_only_when_it_changes(tmp_path, monkeypatch):
    shard = write_labelled(tmp_path / "0.tar", [1, 2])
    assert len(open_samples(shard)) == 2
    write_labelled(shard, [1, 2, 3])
    assert len(open_samples(shard)) == 3
    monkeypatch.setattr(indexing, "scan_shard", None)
    assert len(open_samples(shard)) == 3


def test_a_shard_that_changes_under_a_run_is_named(tmp_path):
    samples = open_samples(write_labelled(tmp_path / "0.tar", [1, 2]))
    write_labelled(tmp_path / "0.tar", range(20))
    with pytest.raises(Fault, match=r"0\.tar has changed"):
        samples.read(0)


def test_the_fingerprint_follows_labels_but_not_sharding(tmp_path):
    def fingerprint(name, *shards):
        for number, labels in enumerate(shards):
            write_labelled(tmp_path / name / f"{number}.tar", labels)
        return open_samples(tmp_path / name).fingerprint

    assert fingerprint("a", [3, 1], [2]) == fingerprint("b", [3], [], [1, 2])
    assert fingerprint("c", [3, 1, 2]) != fingerprint("d", [3, 1, 258])  # the same images


@pytest.mark.parametrize("as_one_job", [True, False])
def test_ranks_and_jobs_share_the_indexing(as_one_job, tmp_path):
    for number in range(12):
        write_labelled(tmp_path / "set" / f"{number}.tar", [number])

    def index():
        process, scan = os.environ["RANK"], indexing.scan_shard
        if not as_one_job:
            os.environ.update(RANK="0", WORLD_SIZE="1")

        def slow_scan(*arguments):
            with (tmp_path / "scans").open("a") as log:
                log.write(process)
            time.sleep(0.1)
            return scan(*arguments)

        indexing.scan_shard = slow_scan
        (tmp_path / f"ready-{process}").touch()
        while len(list(tmp_path.glob("ready-*"))) < 2:
            time.sleep(0.01)
        return [label for _, label in contents(open_samples(tmp_path / "set"))]

    assert run_ranks(2, index) == [list(range(12))] * 2
    scans = (tmp_path / "scans").read_text()
    assert (len(scans), set(scans)) == (12, {"0", "1"})


def test_a_cache_without_room_is_named(tmp_path):
    shard = write_labelled(tmp_path / "0.tar", [1, 2])

    def index_without_room():
        limit_file_size(100)
        open_samples(shard)

    with pytest.raises(UserError, match=r"Can't write the index .* VITSCALE_CACHE"):
        run_ranks(1, index_without_room)


@pytest.mark.slow
def test_4096_shards_work_with_1024_open_files(tmp_path):
    first = write_labelled(tmp_path / "0.tar", [5])
    for number in range(1, 4096):
        shutil.copy(first, tmp_path / f"{number}.tar")

    def count_samples():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        config = tiny_config(tmp_path, flags={"data.workers": 1})
        batches = EvalBatches(open_samples(tmp_path), config, BatchShard(0, 1, 64, 1))
        with Loader(batches, range(64), config.data, torch.device("cpu")) as loader:
            return sum(int((batch.labels == 5).sum()) for batch in loader)

    assert run_ranks(1, count_samples) == [4096]


def test_workers_never_collect_the_parents_objects():
    """Among them may be an earlier run's process groups, whose threads no fork has."""
    assert map_with_progress(lambda _: gc.get_freeze_count() > 0, [1], "Indexing") == [True]
