"""Tests a sweep of chains on a real Slurm cluster."""

import json
import re

import pytest

from tests.slurm.test_jobs import SLOW_FILE_SERVER
from tests.support.commands import succeed
from tests.support.processes import REPOSITORY, command, wait_for
from tests.support.runs import as_arguments, column, last_step, tiny_flags

pytestmark = pytest.mark.xdist_group("slurm")


@pytest.mark.slow
def test_a_chain_survives_preemption_in_each_part_and_a_failed_run_is_listed(
    cluster, train_shards, few_val_shards, tmp_path
):
    folder, slow = tmp_path / "sweep", tmp_path / "slow"
    (tmp_path / "sitecustomize.py").write_text(SLOW_FILE_SERVER.format(flag=str(slow)))
    flags = {"data.val": few_val_shards, "train.duration": 60, "train.max_skipped": 2}
    flags = tiny_flags(train_shards, folder, flags) | {"slurm.partition": "graceful"}
    flags |= {
        "slurm.cpus_per_gpu": 2,
        "slurm.mem_gb": 2,
        "slurm.time": 60,
        "slurm.gpus_per_node": 0,
    }
    del flags["optim.lr"]
    tuning = {"train.duration": 60, "train.batch_size": 6, "model.image_size": 24, "log.every": 1}
    words = "vitscale", "submit", "pretrain", *as_arguments(flags), "--sweep", "optim.lr", "1e30"
    words += "3e-3", "--then", "finetune", *as_arguments(tuning)

    def statuses():
        rows = json.loads(succeed("status", folder, "--json"))
        return {row["run"].rpartition("/")[2]: row for row in rows}

    slow.touch()
    submitted = command(*words, env={"PYTHONPATH": f"{tmp_path}:{REPOSITORY}"})
    assert submitted.stdout.count("Submitted job") == 2, submitted.stdout
    assert statuses()["2-optim.lr=3e-3"]["message"] == "for 1-optim.lr=3e-3 to finish"

    for name in "1-optim.lr=3e-3", "2-optim.lr=3e-3":
        wait_for(lambda name=name: last_step(folder / name) >= 2)
        job = statuses()[name]["job_id"]
        cluster("sbatch", "-p", "high", "-N", 2, "--exclusive", "-o", "/dev/null", "--wrap", "true")
        wait_for(lambda job=job: re.search("Restarts=1", cluster("scontrol", "show", "job", job)))
        assert last_step(folder / name) < 60
        slow.unlink()
        wait_for((folder / name / "model").exists)
        slow.touch()
    wait_for(lambda: not cluster("squeue", "-h"))

    states = {name: row["state"] for name, row in statuses().items()}
    assert list(states.values()) == ["FINISHED", "FINISHED", "FAILED", "WAITING"]
    assert "has diverged" in statuses()["1-optim.lr=1e30"]["message"]
    tuned = folder / "2-optim.lr=3e-3"
    assert sorted(set(column(tuned, "step"))) == list(range(1, 61))
    (log,) = tuned.glob("slurm/*/*_0_log.out")
    assert f"tensors from {folder}/1-optim.lr=3e-3/model" in log.read_text()

    rows = json.loads(succeed("compare", folder, "--json"))
    assert [row["state"] for row in rows] == list(states.values())
    assert rows[0]["best_val_top1"] >= rows[1]["best_val_top1"]
    again = command(*words).stdout
    assert (again.count("has finished"), again.count("Submitted job")) == (2, 1)
