import copy
import os
import sys
from unittest.mock import patch

import cloudpickle
import pytest

from tests.support.ranks import run_ranks
from vitscale import testing
from vitscale.config.plugins import registered


@pytest.fixture(autouse=True)
def _own_registry(tmp_path):
    """Other tests, and the manual's list of settings, must see only the built-ins."""
    with patch.dict(registered, copy.deepcopy(registered)), patch.object(sys, "path", sys.path[:]):
        yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def forked_check(monkeypatch):
    """The check's ranks come from the tests' server, which spares each its imports."""

    def launch(ranks, calls, folder):
        job = folder / f"{ranks}.pickle"
        job.write_bytes(cloudpickle.dumps((registered, calls)))
        run_ranks(ranks, lambda: testing._run_rank(job, ranks, int(os.environ["RANK"])))

    monkeypatch.setattr(testing, "_launch", launch)
    for seam, plugins in registered.items():
        monkeypatch.setitem(registered, seam, plugins.copy())
