import os

import pytest
import torch

from vitscale import launcher
from vitscale.data.loader import default_workers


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
