import gzip
import json

import pytest

from tests.support.runs import assert_same_run, tiny_config, train
from vitscale import UserError
from vitscale.config import load_config


def traced(folder):
    (file,) = (folder / "profiles").iterdir()
    names = {
        event["name"] for event in json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    }
    assert "aten::addmm" in names
    return file.name, sorted(name for name in names if name.startswith("step "))


def test_the_chosen_steps_are_traced_and_the_run_is_the_same(train_shards, tmp_path):
    folder = train(2, tiny_config(train_shards, tmp_path / "traced", {"log.profile": "3-4"}))
    assert traced(folder) == ("steps-3-4.pt.trace.json.gz", ["step 3", "step 4"])
    assert_same_run(folder, train(2, tiny_config(train_shards, tmp_path / "plain")))


def test_a_run_that_ends_within_the_steps_keeps_its_trace(train_shards, tmp_path):
    folder = train(1, tiny_config(train_shards, tmp_path, {"log.profile": "10-12"}))
    assert traced(folder) == ("steps-10-10.pt.trace.json.gz", ["step 10"])


@pytest.mark.parametrize("span", ["0", "5-3", "3,4", "1ep", "-2", "1-5000", True])
def test_what_is_not_a_range_of_steps_is_refused(span):
    with pytest.raises(UserError, match=r"log\.profile"):
        load_config([], {"log.profile": span})
