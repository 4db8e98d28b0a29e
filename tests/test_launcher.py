import os

import pytest
import torch

from vitscale import UserError
from vitscale.data.pipeline.loader import default_workers
from vitscale.runtime import launcher


@pytest.mark.parametrize("name", ["LOCAL_WORLD_SIZE", "LOCAL_SIZE"])
def test_the_ranks_of_a_node_share_its_cpus(name, monkeypatch):
    monkeypatch.setattr(launcher, "_usable_cpus", lambda: 96)
    for variable, value in {"RANK": 11, "WORLD_SIZE": 16, "LOCAL_RANK": 3, name: 8}.items():
        monkeypatch.setenv(variable, str(value))
    assert launcher.placement() == launcher.Placement(11, 16, 3, 8)
    assert default_workers(torch.device("cuda")) == 11


def test_only_cpus_that_the_process_may_use_count():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert launcher.cpus_per_rank() == 1
    finally:
        os.sched_setaffinity(0, allowed)


SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "rack[3-4]-gpu[007,010-011],other",
    "SLURM_STEP_TASKS_PER_NODE": "8(x3),4",
    "SLURM_PROCID": "26",
    "SLURM_LOCALID": "2",
    "SLURM_NODEID": "3",
    "SLURM_CPUS_ON_NODE": "40",
}


def test_srun_tasks_become_ranks(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(SRUN))
    monkeypatch.setattr(launcher, "_usable_cpus", lambda: 10)  # bound to its share already
    before = launcher.placement()
    launcher.export_placement()
    assert before == launcher.placement() == launcher.Placement(26, 28, 2, 4)
    assert os.environ["MASTER_ADDR"] == "rack3-gpu007"
    assert launcher.cpus_per_rank() == 10


def test_an_interactive_slurm_shell_is_not_a_rank(monkeypatch):
    monkeypatch.setattr(os, "environ", SRUN | {"SLURM_PTY_PORT": "4000"})
    monkeypatch.setattr(os, "isatty", lambda _: True)
    assert launcher.placement() == launcher.Placement()
    monkeypatch.setattr(os, "isatty", lambda _: False)  # a task that was started from that shell
    assert launcher.placement().ranks == 28


def test_a_batch_script_for_several_tasks_needs_srun(monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    script = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}
    for accepted in SRUN, {"RANK": "0"}, {"SLURM_NTASKS": "1"}:
        monkeypatch.setattr(os, "environ", script | accepted)
        launcher.refuse_idle_tasks()
    monkeypatch.setattr(os, "environ", script)
    with pytest.raises(UserError, match=r"8 tasks.*Put srun before it"):
        launcher.refuse_idle_tasks()
