"""A run shows that it is alive, and a short one still has a curve."""

import logging
import re
import threading

from tests.support.runs import metrics, tiny_config, train
from vitscale.runtime import progress
from vitscale.runtime.progress import Progress


class Lines(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines, self.has_new = [], threading.Event()

    def emit(self, record):
        self.lines.append(record.getMessage())
        self.has_new.set()

    def wait_for(self, pattern):
        while not any(re.fullmatch(pattern, line) for line in self.lines):
            assert self.has_new.wait(30)
            self.has_new.clear()


def test_a_silence_is_broken_with_what_is_being_done_and_the_time_left(monkeypatch, caplog):
    monkeypatch.setattr(progress, "SECONDS_OF_SILENCE", 0.01)
    monkeypatch.setattr(progress.log, "handlers", [seen := Lines()])
    with caplog.at_level(logging.INFO, progress.log.name), Progress("step", "100% busy") as shown:
        seen.wait_for("100% busy")
        shown.begin(0, 9, "Training")
        for step in 1, 2:
            shown.advance(step)
        shown.activity = "evaluating"
        seen.wait_for(r"step 2/9  evaluating  0:00:\d\d left")
    assert "progress" not in [thread.name for thread in threading.enumerate()]


def test_a_short_run_has_fifty_points_however_it_is_stopped(train_shards, tmp_path):
    flags = {"train.duration": 101, "log.every": None, "model.depth": 1}
    train(1, tiny_config(train_shards, tmp_path, flags | {"train.stop_at": 33}))
    run = train(1, tiny_config(train_shards, tmp_path, flags))
    assert [line["step"] for line in metrics(run, "loss")] == [*range(2, 101, 2), 101]
