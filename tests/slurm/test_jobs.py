"""Tests real jobs on a Slurm cluster of two nodes."""

import json
import re
import shlex
import shutil
import sys

import pytest

from tests.support.processes import (
    REPOSITORY,
    SCRIPT,
    command,
    processes_with,
    rank_process,
    wait_for,
)
from tests.support.runs import (
    EVERYTHING_RANDOM,
    TINY,
    as_arguments,
    assert_same_run,
    last_step,
    saved_steps,
    tiny_config,
    tiny_flags,
    train,
)
from tests.support.servers import Server, web

# One xdist worker runs all these tests, since they share a cluster.
pytestmark = pytest.mark.xdist_group("slurm")

TWO_NODES = {"slurm.nodes": 2, "slurm.cpus_per_gpu": 2, "slurm.mem_gb": 2, "slurm.time": 60}
TWO_NODES |= {"slurm.gpus_per_node": 0}

# While the file exists, looking for the stop file is slow, so that a short run outlasts a test.
SLOW_FILE_SERVER = """
import os, pathlib, time
exists = pathlib.Path.exists
def slowly(path, **options):
    if path.name == "STOP" and os.path.exists({flag!r}):
        time.sleep(0.5)
    return exists(path, **options)
pathlib.Path.exists = slowly
"""

BAD_GPU_ON_THE_FIRST_NODE = """
import os, sys
def fail(event, arguments):
    if event == "import" and arguments[0] == "torch":
        # As NCCL's watchdog does it: no Python runs afterwards.
        os.write(2, b"what(): CUDA error: uncorrectable ECC error encountered\\n")
        os.abort()
if os.environ.get("SLURMD_NODENAME") == "127.0.0.1":
    sys.addaudithook(fail)
"""


class Job:
    def __init__(self, slurm, folder, flags, cwd=None, env=None):
        self.slurm, self.folder = slurm, folder
        submit = sys.executable, REPOSITORY / "launch" / "submit.py", "pretrain"
        self.words = *submit, *as_arguments(TWO_NODES | flags)
        result = command(*self.words, cwd=cwd, env=env)
        assert result.returncode == 0, result.stdout
        self.id = re.search(r"Submitted job (\d+)", result.stdout)[1]

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.slurm("scontrol", "show", "job", self.id))[1]

    def log(self):
        return "".join(path.read_text() for path in self.folder.glob("slurm/*/*_0_log.out"))

    def wait_until_training(self, restarts):
        """Wait until the attempt after this many restarts has saved a checkpoint."""

        def has_saved():
            assert self.field("JobState") not in ("FAILED", "COMPLETED"), self.log()
            attempts = self.log().split("Run folder:")[1:]
            return len(attempts) > restarts and "Saved" in attempts[restarts]

        wait_for(has_saved)
        assert self.field("Restarts") == str(restarts)

    def wait_until_gone(self):
        wait_for(lambda: not self.slurm("squeue", "-h", "-j", self.id))
        wait_for(lambda: not self.processes(), seconds=30)
        return self.field("JobState")

    def set_time_limit(self, limit):
        def is_set():  # Slurm refuses the update while it requeues.
            self.slurm("scontrol", "update", f"JobId={self.id}", f"TimeLimit={limit}")
            return self.field("TimeLimit") == limit

        wait_for(is_set)

    def preempt(self):
        self.slurm(
            "sbatch", "-p", "high", "-N", 2, "--exclusive", "-o", "/dev/null", "--wrap", "true"
        )

    def processes(self):
        return processes_with("SLURM_JOB_ID", self.id)

    def status(self):
        return json.loads(command("vitscale", "status", self.folder, "--json").stdout)


@pytest.mark.slow
def test_a_job_survives_everything_and_ends_with_the_unbroken_weights(
    cluster, train_shards, tmp_path
):
    folder, slow = tmp_path / """it's a "run" $HOME #1""", tmp_path / "slow"
    flags = EVERYTHING_RANDOM | {
        "train.duration": 160,
        "train.stall_timeout": "8s",
        "checkpoint.every": 3,
        "optim.ema": 0.9,
        "data.workers": 1,
    }
    # It is submitted from a checkout and a recipe that are ruined while it is queued.
    checkout = tmp_path / "checkout"
    shutil.copytree(REPOSITORY / "vitscale", checkout / "vitscale")
    shutil.copy(REPOSITORY / "ds_configs" / "zero2.json", checkout / "ds.json")
    (checkout / "sitecustomize.py").write_text(SLOW_FILE_SERVER.format(flag=str(slow)))
    slow.touch()
    submitted = tiny_flags(train_shards, folder, flags | {"ds_config": "ds.json"})
    submitted |= {
        "slurm.options": "hold",
        "slurm.partition": "graceful",
        "slurm.warning_seconds": 120,
    }
    job = Job(cluster, folder, submitted, cwd=checkout, env={"PYTHONPATH": str(checkout)})
    for path in checkout / "vitscale" / "__init__.py", checkout / "ds.json":
        path.write_text("ruined")
    assert job.status()["state"] == "PENDING"
    cluster("scontrol", "release", job.id)

    job.wait_until_training(restarts=0)
    status = job.status()
    assert (status["state"], status["job_id"], status["total_steps"]) == ("RUNNING", job.id, 160)
    assert status["seconds_left"] == (160 - status["step"]) * 12 / status["images_per_s"]
    job.preempt()

    job.wait_until_training(restarts=1)
    assert job.log().count("Stopped after step") == 1
    job.set_time_limit("00:02:00")  # inside the warning time
    wait_for(lambda: job.field("Restarts") == "2")
    job.set_time_limit("01:00:00")

    job.wait_until_training(restarts=2)
    assert job.log().count("Stopped after step") == 2
    rank_process(job.processes(), 0).kill()

    job.wait_until_training(restarts=3)
    rank_process(job.processes(), 1).suspend()

    job.wait_until_training(restarts=4)
    assert "no progress for 8 s" in job.log()
    slow.unlink()
    assert job.wait_until_gone() == "COMPLETED", job.log()
    assert (job.status()["state"], job.field("Restarts")) == ("FINISHED", "4")
    unbroken = train(2, tiny_config(train_shards, tmp_path / "unbroken", flags), random_head=False)
    assert_same_run(folder, unbroken)


@pytest.fixture
def url_with_password(train_shards):
    with Server(web(train_shards, secret="hunter2")) as server:
        yield server.url.replace("://", "://user:hunter2@") + "/part-{00..02}.tar"


def test_a_job_saves_when_pre_empted_without_grace_and_when_cancelled(
    cluster, url_with_password, tmp_path
):
    flags = tiny_flags(url_with_password, tmp_path, {"train.duration": 10**6, "data.workers": 1})
    job = Job(cluster, tmp_path, flags)
    twice = command(*job.words)
    assert (twice.returncode, f"Job {job.id} is already" in twice.stdout) == (2, True)

    wait_for(lambda: last_step(tmp_path) >= 3)
    job.preempt()
    wait_for(lambda: "Resumed from" in job.log())
    (resumed_at,) = saved_steps(tmp_path)
    wait_for(lambda: last_step(tmp_path) > resumed_at)
    cluster("scancel", job.id)
    assert job.wait_until_gone() == "CANCELLED"
    assert job.field("Restarts") == "1"
    assert saved_steps(tmp_path) == [resumed_at, last_step(tmp_path)], job.log()
    assert job.status()["state"] == "STOPPED"
    assert not any(b"hunter2" in p.read_bytes() for p in tmp_path.rglob("*") if p.is_file())


@pytest.mark.slow
def test_a_crash_loop_stops(cluster, train_shards, tmp_path):
    crashing = {
        "slurm.setup": "export DS_ACCELERATOR=broken",
        "slurm.max_crashes": 2,
        "slurm.nodes": 1,
    }
    job = Job(cluster, tmp_path, tiny_flags(train_shards, tmp_path, crashing))
    assert job.wait_until_gone() == "FAILED"
    assert job.field("Restarts") == "1"
    assert "2 attempts in a row crashed" in job.status()["message"]


@pytest.mark.slow
def test_a_job_moves_off_a_node_whose_gpu_fails(cluster, train_shards, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(BAD_GPU_ON_THE_FIRST_NODE)
    flags = tiny_flags(train_shards, tmp_path / "run", {"slurm.nodes": 1})
    # It is submitted from inside another job, whose ranks it must not take for its own.
    env = {"PYTHONPATH": str(tmp_path), "SLURM_JOB_ID": "1", "RANK": "0", "WORLD_SIZE": "4"}
    job = Job(cluster, tmp_path / "run", flags, env=env)
    assert job.wait_until_gone() == "FAILED"
    job.id = job.status()["job_id"]
    assert job.wait_until_gone() == "COMPLETED", job.log()
    assert (job.field("ExcNodeList"), job.field("NodeList")) == ("127.0.0.1", "127.0.0.2")
    assert job.status()["state"] == "FINISHED"


@pytest.mark.slow
def test_the_users_environment_does_not_override_the_script(cluster, train_shards, tmp_path):
    env = {"SBATCH_EXPORT": "NONE", "SLURM_EXPORT_ENV": "NONE", "SUBMITIT_PREEMPT_SIGNAL": "USR1"}
    env |= {"SBATCH_TIMELIMIT": "7", "SBATCH_NO_REQUEUE": "1", "SBATCH_OUTPUT": "/dev/null"}
    env |= {"SBATCH_MEM_PER_CPU": "1", "SBATCH_ARRAY_INX": "0-1", "SBATCH_PARTITION": "high"}
    flags = {"slurm.nodes": 1, "slurm.setup": "export MARK=kept"}
    job = Job(cluster, tmp_path, tiny_flags(train_shards, tmp_path, flags), env=env)
    fields = [job.field(name) for name in ("TimeLimit", "Requeue", "Partition")]
    assert fields == ["01:00:00", "1", "high"]
    assert "--signal=USR2@" in cluster("scontrol", "write", "batch_script", job.id, "-")
    wait_for(lambda: "an attempt begins" in job.log())
    variables = rank_process(job.processes(), 0).environ()
    assert (variables["MARK"], "/code" in variables["PYTHONPATH"]) == ("kept", True)
    assert job.wait_until_gone() == "COMPLETED", job.log()


@pytest.mark.slow
def test_a_job_that_holds_gpus_never_trains_on_cpus(cluster, train_shards, tmp_path):
    flags = {"slurm.nodes": 1, "slurm.gpus_per_node": 2}
    job = Job(cluster, tmp_path, tiny_flags(train_shards, tmp_path, flags))
    assert (job.wait_until_gone(), job.field("Restarts")) == ("FAILED", "0")
    assert "has asked for GPUs, but torch sees none" in job.status()["message"]


def test_slurms_refusal_is_one_message(cluster, train_shards, tmp_path):
    flags = tiny_flags(train_shards, tmp_path, TWO_NODES | {"slurm.partition": "nowhere"})
    result = command("vitscale", "submit", "pretrain", *as_arguments(flags))
    assert result.returncode == 2
    assert "nvalid partition" in result.stdout
    assert "Traceback" not in result.stdout


@pytest.mark.slow
def test_a_users_own_sbatch_script(cluster, train_shards, tmp_path):
    words = (
        "srun",
        sys.executable,
        str(SCRIPT),
        *as_arguments(tiny_flags(train_shards, tmp_path / "run")),
    )
    lines = "#!/bin/bash", "#SBATCH --nodes=2", shlex.join(words[1:]), shlex.join(words)
    (tmp_path / "job.sh").write_text("\n".join(lines))
    cluster("sbatch", "-o", tmp_path / "log", tmp_path / "job.sh")
    wait_for(lambda: not cluster("squeue", "-h"))
    assert re.search("started without srun.*2 ranks", (tmp_path / "log").read_text(), re.DOTALL)
    unbroken = train(2, tiny_config(train_shards, tmp_path / "unbroken"), random_head=False)
    assert_same_run(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_the_scaling_sweep_reports_each_node_count(cluster, train_shards, tmp_path):
    options = {
        "runs": tmp_path,
        "gpus_per_node": 0,
        "samples_per_rank": 4,
        "steps": 2,
        "repeats": 2,
    }
    flags = {name: value for name, value in TINY.items() if name.startswith(("model.", "data."))}
    flags |= {"data.train": train_shards, "slurm.cpus_per_gpu": 2, "slurm.mem_gb": 2}
    sweep = sys.executable, "-m", "benchmarks", "scaling", "--nodes", 1, 2
    result = command(*sweep, *as_arguments(options | flags))
    assert result.returncode == 0, result.stdout

    (group,) = json.loads((tmp_path / "scaling.json").read_text())["groups"]
    assert [(row["ranks"], len(row["images_per_s"])) for row in group["rows"]] == [(1, 2), (2, 2)]
    assert "2 x CPU" in (tmp_path / "scaling.md").read_text()
