import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import wait_for
from tests.support.runs import assert_same_run, at_step, tiny_config, train
from tests.support.servers import Server, web
from tests.support.shards import contents, open_samples, read_with_tarfile, write_random_shards
from vitscale import UserError
from vitscale.data.io.disk_cache import DiskCache


@pytest.fixture
def server(tmp_path):
    """Write two sets, each of three shards of one size."""
    for seed, name in enumerate("ab"):
        write_random_shards(tmp_path / "site" / name, [4] * 3, seed)
    with Server(web(tmp_path / "site")) as server:
        server.site = tmp_path / "site"
        yield server


@pytest.fixture
def cached(server, tmp_path):
    """Opens a set, and fills a cache that has room for so many shards."""
    (size,) = {path.stat().st_size for path in tmp_path.glob("site/*/*.tar")}

    def fill(name, room):
        settings = {"disk_cache": tmp_path / "disk", "disk_cache_gb": (room + 0.5) * size / 1e9}
        samples = open_samples(f"{server.url}/{name}", retries=0, **settings)
        samples.spec.disk_cache.fill(samples.source.reader.files)
        return samples

    return fill


def requests_for(samples, server):
    server.reset()
    read = [pending() for pending in samples.request(range(len(samples)))]
    assert read == [
        image for image, _ in read_with_tarfile(server.site / samples.source.paths[0][-1])
    ]
    return server.shard_requests


def copies(tmp_path):
    return sorted(tmp_path.glob("disk/*/*.shard"))


@pytest.mark.parametrize("room", [0, 2, 3])
def test_the_shards_that_fit_are_read_from_the_disk(room, cached, server, tmp_path):
    assert requests_for(cached("a", room), server) == 3 - room
    assert len(copies(tmp_path)) == room
    server.reset()
    cached("a", room)
    assert server.sent < 2000  # a listing, and no shard


def test_another_set_evicts_only_what_no_run_reads(cached, server, tmp_path):
    in_use = cached("a", 3)
    in_use.read(0)
    assert requests_for(cached("b", 3), server) == 1
    assert requests_for(in_use, server) == 2
    assert len(copies(tmp_path)) == 3


def test_runs_that_fill_together_keep_to_the_limit(cached, tmp_path):
    cached("a", 0), cached("b", 0)
    with ThreadPoolExecutor(4) as pool:
        sets = list(pool.map(cached, "abab", [4] * 4))
    assert len(copies(tmp_path)) == 4
    assert not list(tmp_path.glob("disk/*/*.draft"))
    assert contents(sets[1]) == read_with_tarfile(tmp_path / "site" / "b")


def test_what_a_kill_or_a_purge_left_is_copied_again(cached, server, tmp_path):
    samples = cached("a", 3)
    killed, cut, _ = copies(tmp_path)
    killed.rename(killed.with_suffix(".draft"))
    os.truncate(cut, 100)
    assert requests_for(samples, server) == 2
    assert requests_for(cached("a", 3), server) == 0


def test_a_replaced_shard_is_not_read_from_its_old_copy(cached, server, tmp_path):
    cached("a", 3)
    shutil.copyfile(server.site / "b" / "part-01.tar", server.site / "a" / "part-01.tar")
    assert requests_for(cached("a", 3), server) == 0


def test_a_failure_leaves_the_shards_remote(cached, server, tmp_path, caplog):
    samples = cached("a", 0)
    server.failures = 1
    DiskCache(samples.spec.disk_cache.parent, 10**9).fill(samples.source.reader.files)
    assert "no longer copied" in caplog.text
    assert [path.name for path in tmp_path.glob("disk/*/*")] in ([], ["lock"])


def test_ranks_share_it_and_learn_the_same(server, tmp_path, monkeypatch):
    def once_it_is_full():
        wait_for(lambda: len(copies(tmp_path)) == 3)
        shutil.rmtree(tmp_path / "site" / "a")

    local = train(2, tiny_config(tmp_path / "site" / "a", tmp_path / "local"))
    config = tiny_config(f"{server.url}/a", tmp_path / "run", {"data.disk_cache": "$NODE/disk"})
    with pytest.raises(UserError, match="a variable that is not set"):
        train(1, config)
    monkeypatch.setenv("NODE", str(tmp_path))
    assert_same_run(train(2, config, at_step(2, once_it_is_full)), local)
