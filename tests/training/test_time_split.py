"""The warning that names what limits a run, from given timings."""

from types import SimpleNamespace

import pytest
import torch

from vitscale.config import load_config
from vitscale.config.layout import derive_layout
from vitscale.training.time_split import TimeSplit

HOST, LOADER, KERNELS = (90, 0), (90, 20), (50, 5)  # milliseconds of a step's 100


@pytest.mark.parametrize(
    ("reports", "named"),
    [
        ([HOST] * 6, ["host"]),
        ([LOADER] * 6, ["loader"]),
        ([KERNELS] * 6, []),
        ([HOST, HOST], []),  # the first includes compiling
        ([HOST, HOST, KERNELS, HOST], []),
        ([HOST] * 3 + [LOADER] * 2, ["host", "loader"]),
    ],
)
def test_a_lasting_limit_is_named_once(reports, named, monkeypatch):
    warnings = []
    monkeypatch.setattr("vitscale.training.time_split.log.warning", lambda *a: warnings.append(a))
    layout = derive_layout(load_config(), ranks=2, on_gpu=True)
    world = SimpleNamespace(device=torch.device("cuda"))
    split = TimeSplit(SimpleNamespace(layout=layout, world=world, exchange=object()), loader=None)
    for host, loader in reports:
        split.warn_of_limit({"step_ms": 100, "host_ms": host, "loader_wait_ms": loader}, steps=15)
    assert [limit for _, limit, *_ in warnings] == named
