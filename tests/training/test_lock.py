import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.ranks import run_ranks
from tests.support.runs import tiny_config, train
from vitscale import UserError
from vitscale.errors import Failure
from vitscale.training import lock
from vitscale.training.lock import RunLock, live_owner


@pytest.fixture
def on_other_nodes(monkeypatch):
    """No two looks at the machine agree, so only the heartbeat can tell."""
    monkeypatch.setattr(lock, "machine", lambda: str(time.perf_counter_ns()))
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.02)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 1)


def test_two_live_runs_cannot_share_a_folder(train_shards, tmp_path):
    with RunLock(tmp_path / "lock"), pytest.raises(UserError, match="is in use by process"):
        train(2, tiny_config(train_shards, tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]
    assert live_owner(tmp_path / "lock") is None


def test_a_killed_run_on_this_node_blocks_nothing(tmp_path, monkeypatch):
    run_ranks(1, lambda: RunLock(tmp_path).__enter__())
    monkeypatch.setattr(time, "sleep", None)  # nor is there a wait
    with RunLock(tmp_path):
        assert live_owner(tmp_path)


def test_a_live_run_on_another_node_is_seen_by_its_heartbeat(on_other_nodes, tmp_path):
    with RunLock(tmp_path), pytest.raises(UserError, match="in use"), RunLock(tmp_path):
        pass


def test_one_of_several_takes_over_from_a_silent_run_which_then_may_not_write(
    on_other_nodes, tmp_path
):
    frozen = RunLock(tmp_path)
    frozen.__enter__()
    frozen._closed.set()
    frozen._thread.join()
    with ExitStack() as held, ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(held.enter_context, RunLock(tmp_path)) for _ in range(4)]
        assert [attempt.exception() for attempt in attempts].count(None) == 1
    with pytest.raises(Failure, match="taken over"):
        frozen.check()
