"""Signals, the stop file, and ranks that die or stall."""

import os
import signal
import uuid

import psutil
import pytest

from tests.support.models import save_small_model
from tests.support.processes import SCRIPT, processes_with, rank_process, start, wait_for
from tests.support.ranks import free_port, run_ranks
from tests.support.runs import (
    as_arguments,
    assert_same_run,
    at_step,
    column,
    extend_objectives,
    last_step,
    metrics,
    saved_steps,
    tiny_config,
    tiny_flags,
    train,
)
from vitscale.errors import Failure
from vitscale.training import checkpointing, stopping
from vitscale.training.loop import pretrain


@pytest.fixture(scope="module")
def flags(val_shards):
    return {"data.val": str(val_shards), "eval.every": 5, "data.workers": 1, "optim.ema": 0.9}


@pytest.fixture(scope="module")
def unbroken(flags, train_shards, tmp_path_factory):
    return train(2, tiny_config(train_shards, tmp_path_factory.mktemp("unbroken"), flags))


@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGTERM, 1), (signal.SIGUSR2, 0), (signal.SIGINT, 1)]
)
def test_a_signal_to_one_rank_and_its_workers_stops_all(
    number, rank, flags, train_shards, tmp_path
):
    def send():
        for process in psutil.Process(), *psutil.Process().children():
            process.send_signal(number)

    def run():
        at_step(3, send, rank)()
        return pretrain(
            tiny_config(train_shards, tmp_path, flags)
        ).ending, psutil.Process().children()

    assert run_ranks(2, run) == [("interrupted", [])] * 2
    assert saved_steps(tmp_path) == [3]


@pytest.mark.parametrize(("slow_from", "saved"), [(1e9, 4), (0, 3)], ids=["quick", "slow steps"])
def test_gpus_read_the_votes_a_step_late_unless_steps_are_slow(
    slow_from, saved, flags, unbroken, train_shards, tmp_path
):
    def as_on_gpus():
        stopping.reads_votes_late = lambda _: True
        stopping._SLOW_STEP_SECONDS = slow_from

    def signalled():
        as_on_gpus()
        at_step(3, lambda: signal.raise_signal(signal.SIGTERM), rank=1)()

    config = tiny_config(train_shards, tmp_path, flags)
    assert saved_steps(train(2, config, signalled)) == [saved]
    assert_same_run(train(2, config, as_on_gpus), unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dino", "distill"])
def test_a_mixture_with_a_teacher_survives_kills_in_a_step_and_in_a_save(
    name, train_shards, val_shards, tmp_path
):
    save_small_model(tmp_path / "teacher", None, num_classes=7)
    settings = {
        "dino": {"objective.local_crops": 2, "objective.ibot": 1, "model.num_classes": 0},
        "distill": {"objective.teacher": str(tmp_path / "teacher"), "augment.mixup": 1},
    }[name]
    settings |= {"objective.name": name, "checkpoint.every": 2, "ds_config": "zero3"}
    settings |= {"data.train": [str(train_shards), str(val_shards)], "data.weights": [1, 3]}

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    def in_a_save():
        checkpointing.commit = die

    for kill in at_step(4, die, rank=1), in_a_save, at_step(8, die):
        with pytest.raises((EOFError, RuntimeError, Failure)):
            train(2, tiny_config(train_shards, tmp_path / "killed", settings), kill)
    runs = (
        train(2, tiny_config(train_shards, tmp_path / n, settings)) for n in ("killed", "whole")
    )
    assert_same_run(*runs)


def test_the_stop_file_stops_once(flags, unbroken, train_shards, tmp_path):
    config = tiny_config(train_shards, tmp_path, flags)
    train(2, config, at_step(5, (tmp_path / "STOP").touch))
    assert saved_steps(tmp_path) == [5]
    assert not metrics(tmp_path, "val_top1")
    train(2, config)
    assert_same_run(tmp_path, unbroken)


def test_a_stop_cuts_an_evaluation_short_and_the_resumed_run_makes_it_up(
    flags, unbroken, train_shards, tmp_path
):
    class Signalled:
        def score(self, *inputs):
            if not self.training and os.environ["RANK"] == "1":
                signal.raise_signal(signal.SIGTERM)
            return super().score(*inputs)

    config = tiny_config(train_shards, tmp_path, flags)
    train(2, config, lambda: extend_objectives(Signalled))
    assert (saved_steps(tmp_path), metrics(tmp_path, "val_top1")) == ([5], [])
    train(2, config)
    assert_same_run(tmp_path, unbroken)


class Launch:
    """A long run under a real launcher."""

    def __init__(self, launcher, shards, folder, flags):
        self.tag, self.log, self.folder = uuid.uuid4().hex, folder / "log", folder
        flags = tiny_flags(shards, folder, flags | {"train.duration": 10**6, "data.workers": 1})
        count = {"deepspeed": "--num_gpus", "torchrun": "--nproc_per_node"}[launcher]
        words = launcher, count, 2, "--master_port", free_port(), SCRIPT, *as_arguments(flags)
        self.launcher = start(*words, log=self.log, env={"TEST_TAG": self.tag})
        wait_for(lambda: last_step(folder) >= 3)

    def processes(self):
        return processes_with("TEST_TAG", self.tag)

    def end(self):
        status = self.launcher.wait(90)
        wait_for(lambda: not self.processes(), seconds=30)
        return status


@pytest.fixture
def launch(train_shards, tmp_path):
    launched = []

    def begin(launcher, flags=None):
        launched.append(Launch(launcher, train_shards, tmp_path, flags or {}))
        return launched[0]

    yield begin
    for process in launched[0].processes() if launched else ():
        process.kill()


@pytest.mark.slow
def test_ctrl_c_under_the_deepspeed_launcher_saves_and_leaves_no_process(launch):
    job = launch("deepspeed")
    os.killpg(job.launcher.pid, signal.SIGINT)
    job.end()
    assert saved_steps(job.folder) == column(job.folder, "step")[-1:]
    assert "Stopped after step" in job.log.read_text()


@pytest.mark.slow
def test_a_dead_rank_ends_the_job_and_leaves_no_process(launch):
    job = launch("torchrun")
    rank_process(job.processes(), 1).kill()
    assert job.end() != 0


@pytest.mark.slow
def test_a_stalled_rank_has_the_watchdog_print_stacks_and_end_the_job(launch):
    job = launch("deepspeed", {"train.stall_timeout": "4s"})
    (worker,) = rank_process(job.processes(), 1).children()
    worker.suspend()
    assert job.end() != 0
    assert "no progress for 4 s" in job.log.read_text()
    assert 'loop.py", line' in job.log.read_text()


@pytest.mark.slow
def test_two_nodes_train_under_the_deepspeed_launcher(flags, train_shards, tmp_path):
    (tmp_path / "hostfile").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    launcher = "deepspeed", "--hostfile", tmp_path / "hostfile", "--no_ssh"
    master = "--master_addr", "127.0.0.1", "--master_port", free_port()
    job = SCRIPT, *as_arguments(tiny_flags(train_shards, tmp_path / "run", flags))
    one_thread = {"OMP_NUM_THREADS": "1"}
    nodes = [
        start(*launcher, *master, "--node_rank", node, *job, log=tmp_path / "log", env=one_thread)
        for node in (0, 1)
    ]
    assert [node.wait(200) for node in nodes] == [0, 0], (tmp_path / "log").read_text()
    one_node = train(2, tiny_config(train_shards, tmp_path / "one node", flags), random_head=False)
    assert_same_run(tmp_path / "run", one_node)
