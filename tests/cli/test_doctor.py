import json
from dataclasses import replace

import pytest
import torch

from tests.support.commands import call
from tests.support.ranks import run_ranks
from vitscale.cluster.doctor import diagnose, gather_facts
from vitscale.config import Config

GIB = 2**30


def test_on_two_ranks_the_first_reports_for_both():
    first, second = run_ranks(2, call, "doctor", "--json", "--recipe", "demo")
    report = json.loads(first.out)
    assert (first.status, second) == (0, (0, "", ""))
    assert [facts["kernel"] for facts in report["ranks"]] == ["flash", "flash"]
    assert report["ranks"][1]["versions"]["torch"] in torch.__version__
    assert report["self_check"] == "eager, flash attention"
    assert report["all_reduce_bytes_per_s"] > 0
    assert [finding["effect"] for finding in report["findings"]] == ["slows"]


def test_all_that_would_stop_a_run_is_named_at_once(monkeypatch, photograph):
    monkeypatch.setenv("VITSCALE_CACHE", str(photograph))
    monkeypatch.setenv("CXX", "no-such-compiler")
    flags = "--train.compile", "--model.attention", "cudnn", "--data.workers", 10**6
    status, out, _ = run_ranks(1, call, "doctor", *flags)[0]
    stops = [line for line in out.splitlines() if line.startswith("stops a run")]
    assert status == 1
    for line, cause in zip(stops, ["cudnn", "VITSCALE_CACHE", "no-such", "/dev/shm"], strict=True):
        assert cause in line


@pytest.fixture(scope="module")
def healthy():
    gpu = {"device": "H100", "on_gpu": True, "gpus_on_host": 1, "precision": "bf16 autocast"}
    room = {"memory_bytes": 80 * GIB, "free_bytes": 78 * GIB, "free_shared_bytes": 64 * GIB}
    return replace(gather_facts(Config(), torch.device("cpu")), cpus=12, **gpu | room)


@pytest.mark.parametrize(
    ("change", "effect", "words"),
    [
        ({"free_bytes": 40 * GIB}, "stops", "Another process"),
        ({"versions": {"torch": "1.0"}}, "stops", "torch is 1.0"),
        ({"free_shared_bytes": 2**26, "workers": 11}, "stops", "1.2 GiB of /dev/shm"),
        ({"on_gpu": False}, "slows", "check the driver"),
        ({"gpus_on_host": 8}, "slows", "1 of 8 GPUs"),
        ({"has_bf16": False}, "slows", "emulates bf16"),
        ({"kernel": "math"}, "slows", "math kernel"),
        ({"cpus": 1}, "slows", "only 1 CPUs"),
        ({"device": "A100"}, "slows", "slower one's pace"),
    ],
)
def test_a_fault_is_found_on_its_host(change, effect, words, healthy):
    (finding,) = diagnose(Config(), [healthy, replace(healthy, host="other", **change)], 100e9)
    assert (finding.effect, finding.hosts) == (effect, ["other"])
    assert words in finding.message


def test_a_slow_network(healthy):
    assert not diagnose(Config(), [healthy, healthy], 100e9)
    assert "TCP" in diagnose(Config(), [healthy, healthy], 1e9)[0].message
