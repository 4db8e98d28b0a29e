"""Tests submitting and requeueing without a cluster."""

import os
import signal
import sys

import psutil
import pytest

from tests.support.commands import refusal, succeed
from tests.support.models import save_small_model
from tests.support.processes import command, start, wait_for
from tests.support.runs import as_arguments, last_step, saved_steps, tiny_config, tiny_flags
from vitscale import UserError
from vitscale.cluster import after_attempt
from vitscale.cluster.job import ATTEMPT_MARKER
from vitscale.cluster.slurm import job_state
from vitscale.cluster.submission import Report, Submission
from vitscale.cluster.submit import submit
from vitscale.config.slurm import SlurmConfig
from vitscale.errors import Failure
from vitscale.store.run_folder import RunFolder


def test_a_dry_run_prints_the_script_and_writes_nothing(train_shards, tmp_path, capsys):
    slurm = SlurmConfig(
        nodes=2,
        gpus_per_node=6,
        time="2-12",
        account="my lab",
        constraint="h100|h200",
        options=("qos=high", "--exclusive"),
        setup=("module load cuda",),
        dry_run=True,
    )
    submit(tiny_config(train_shards, tmp_path / "run"), slurm)
    lines = capsys.readouterr().out.splitlines()
    assert {line.removeprefix("#SBATCH --") for line in lines} >= {
        *("nodes=2", "ntasks-per-node=6", "gpus-per-node=6", "cpus-per-task=10", "mem=288G"),
        *("time=3600", "signal=USR2@300", "requeue", "job-name=run", "account='my lab'"),
        *("constraint='h100|h200'", "qos=high", "exclusive", "module load cuda"),
        "distribution=block:block",
    }
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"data.train": "missing.tar"}, "missing.tar: No such file"),
        ({"train.batch_size": 9}, "doesn't divide among 2 ranks"),
        ({"model.num_classes": 3}, "out of range"),
        ({"output": "50%j"}, "Give --output no %"),
        ({"train.warmup": 11}, "would outlast the run"),
    ],
)
def test_mistakes_are_found_before_anything_is_queued(flags, message, train_shards, tmp_path):
    with pytest.raises(UserError, match=message):
        submit(tiny_config(train_shards, tmp_path, flags), SlurmConfig(nodes=2, dry_run=True))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"account": "a\nrm -r x"}, "slurm.account: .* no line break"),
        ({"options": ["signal=TERM"]}, "set by vitscale"),
        ({"options": ["a b"]}, "not an sbatch option"),
        ({"time": "3 days"}, "must be minutes"),
        ({"time": "1:30", "warning_seconds": 120}, "longer than warning_seconds"),
        ({"local": True, "nodes": 2}, "one node"),
    ],
)
def test_bad_slurm_settings_are_named(fields, message):
    with pytest.raises(UserError, match=message):
        SlurmConfig.parse(fields, section="slurm")


@pytest.mark.parametrize(
    ("fields", "asked"),
    [
        ({"gpus_per_node": 4, "options": ["gres=nvme:200"]}, {"gpus-per-node=4", "gres=nvme:200"}),
        ({"options": ["gres=gpu:a100:4", "gres=nvme:200"]}, {"gres=gpu:a100:4,nvme:200"}),
        ({"nodes": 3, "options": ["gpus=12"]}, {"gpus-per-node=4", "gpus=12"}),
    ],
)
def test_resources_combine_and_each_gpu_has_a_rank(fields, asked, train_shards, tmp_path, capsys):
    submit(tiny_config(train_shards, tmp_path), SlurmConfig.parse(fields | {"dry_run": True}))
    lines = {line.removeprefix("#SBATCH --") for line in capsys.readouterr().out.splitlines()}
    assert {line for line in lines if line.startswith(("gpus", "gres"))} == asked
    assert "ntasks-per-node=4" in lines


def test_the_demo_is_queued_only_by_its_name(tmp_path):
    words = "submit", "pretrain", "--output", tmp_path, "--slurm.dry_run", True
    for flags in (), ("--recipe", "deit3/h14"):
        assert "There is no data.train" in refusal(*words, *flags)
    assert "#SBATCH" in succeed(*words, "--recipe", "demo")
    save_small_model(tmp_path / "model")
    for name in "finetune", "fewshot":
        assert "There is no data.train" in refusal(name, "--init", tmp_path / "model")


def test_times_are_read_as_sbatch_reads_them():
    times = ["90", "90:30", "1:30:00", "2-1", "2-1:30", "2-01:30:00"]
    assert [SlurmConfig(time=time).minutes for time in times] == [90, 91, 90, 2940, 2970, 2970]


def test_the_login_nodes_lack_of_a_gpu_does_not_reach_the_job():
    script = (
        "import os; del os.environ['DS_ACCELERATOR']; import vitscale.cluster.submit;"
        "assert 'DS_ACCELERATOR' not in os.environ"
    )
    assert command(sys.executable, "-c", script).returncode == 0


@pytest.mark.slow
def test_local_mode_listens_only_on_loopback_and_saves_when_stopped(train_shards, tmp_path):
    flags = {"slurm.local": True, "slurm.gpus_per_node": 2, "optim.schedule": "constant"}
    words = (
        "vitscale",
        "submit",
        "pretrain",
        *as_arguments(tiny_flags(train_shards, tmp_path, flags)),
    )
    job = start(*words, "--train.duration", 10**6, log=tmp_path / "log")
    wait_for(lambda: last_step(tmp_path))
    ranks = psutil.Process(job.pid).children(recursive=True)
    sockets = [
        socket for rank in ranks for socket in rank.net_connections() if socket.status == "LISTEN"
    ]
    os.killpg(job.pid, signal.SIGINT)
    job.wait(60)
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    assert saved_steps(tmp_path) == [last_step(tmp_path)]

    result = command(*words, "--train.duration", end := last_step(tmp_path) + 10)
    assert (result.returncode, "2 ranks" in result.stdout) == (0, True), result.stdout
    status = command("vitscale", "status", tmp_path).stdout
    assert status.splitlines()[:2] == ["state       FINISHED", f"step        {end:,} of {end:,}"]


@pytest.fixture
def attempt(train_shards, tmp_path, monkeypatch):
    """Return a function that ends one attempt, and tells whether the job was requeued."""
    submission = Submission.create(RunFolder(tmp_path), tiny_config(train_shards), SlurmConfig())

    def end(ending=None, state="RUNNING"):
        requeued = []
        monkeypatch.setattr(after_attempt, "requeue", requeued.append)
        monkeypatch.setattr(after_attempt, "job_state", lambda _: state)
        submission.report_file.unlink(missing_ok=True)
        if ending:
            submission.record_report(Report(ending=ending))
        after_attempt.after_attempt(submission, "7", 1)
        return requeued == ["7"]

    return end


def test_only_a_running_job_that_was_interrupted_or_crashed_is_requeued(attempt):
    assert [attempt(ending) for ending in ("finished", "stopped", "failed")] == [False] * 3
    assert [attempt(ending, "COMPLETING") for ending in ("interrupted", None)] == [False] * 2
    assert all(attempt("interrupted") for _ in range(10))


def test_crashes_are_forgiven_for_as_long_as_checkpoints_advance(attempt, tmp_path):
    for step in range(1, 5):
        (tmp_path / "checkpoints" / f"step-{step:08d}").mkdir(parents=True)
        assert [attempt(), attempt()] == [True, True]
    with pytest.raises(Failure, match="3 attempts in a row"):
        attempt()


def test_a_busy_controller_is_asked_again(tmp_path, monkeypatch):
    squeue = tmp_path / "squeue"
    squeue.write_text(
        '#!/bin/sh\n[ -e "$0.2" ] && echo RUNNING && exit\n'
        '[ -e "$0.1" ] && : > "$0.2" && echo SIGNALING && exit\n'
        ': > "$0.1"; exit 1\n'
    )
    squeue.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert job_state("7") == "RUNNING"
    squeue.unlink()
    with pytest.raises(Failure, match="Can't run squeue"):
        job_state("7")


def test_a_rank_that_is_stuck_at_the_time_limit_exits_in_time_to_be_requeued():
    script = (
        "import os, signal, time; from vitscale.cluster import job;"
        "signal.signal(signal.SIGUSR2, print); job._exit_ahead_of_the_time_limit(2);"
        "os.kill(os.getpid(), signal.SIGUSR2); time.sleep(100)"
    )
    result = command(sys.executable, "-c", script, timeout=50)
    assert result.returncode == 1
    assert "not saved 1 s after the warning" in result.stdout


WATCHDOG = "terminate called after throwing an instance of 'c10::DistBackendError'\n  what(): "


@pytest.mark.parametrize(
    ("last_line", "node"),
    [
        (WATCHDOG + "CUDA error: uncorrectable ECC error encountered", "b"),
        (WATCHDOG + "CUDA error: uncorrectable NVLink error detected during the execution", "b"),
        ("error on rank 1: No CUDA device works on this node, though it has GPUs.", "b"),
        ("error on rank 7: No CUDA device for local rank 7, which sees 7.", "b"),
        ("RuntimeError: No CUDA GPUs are available", "b"),
        (WATCHDOG + "CUDA error: an illegal memory access was encountered", None),
        ("RuntimeError: CUDA error: device-side assert triggered", None),
        ("torch.OutOfMemoryError: CUDA out of memory.", None),
    ],
)
def test_only_this_attempts_hardware_errors_mark_a_node_as_bad(last_line, node, tmp_path):
    earlier = f"{ATTEMPT_MARKER}c\nCUDA error: uncorrectable ECC error encountered\n"
    (tmp_path / "7_0_log.out").write_text(f"{earlier}{ATTEMPT_MARKER}a\nAnother rank has died\n")
    (tmp_path / "7_1_log.out").write_text(f"{ATTEMPT_MARKER}b\n{last_line}\n")
    (tmp_path / "6_0_log.out").write_text(earlier)
    assert after_attempt.find_bad_node(Submission(tmp_path), "7") == node
