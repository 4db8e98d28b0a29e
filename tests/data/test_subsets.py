import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.runs import tiny_config
from tests.support.shards import contents, open_samples, read_with_tarfile
from vitscale import UserError
from vitscale.config import DataConfig
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.data.sets.subsets import training_subset
from vitscale.training.spec import make_spec


@pytest.fixture(scope="module")
def whole(train_shards):
    return open_samples(train_shards)


@given(seed=st.integers(0, 99), percent=st.integers(1, 50))
def test_a_share_lies_within_a_larger_one(seed, percent, whole, train_shards):
    small, large = (
        contents(training_subset(whole, DataConfig(subset=n / 100, subset_seed=seed)))
        for n in (percent, 2 * percent)
    )
    assert (len(set(small)), len(set(large))) == (percent, 2 * percent)
    assert set(small) < set(large) <= set(read_with_tarfile(train_shards))


@given(seed=st.integers(0, 99), count=st.integers(1, 20))
def test_so_many_of_each_class_or_all_that_it_has(seed, count, whole):
    part = training_subset(whole, DataConfig(images_per_class=count, subset_seed=seed))
    have, taken = (np.bincount([label for _, label in contents(found)]) for found in (whole, part))
    assert taken.tolist() == np.minimum(have, count).tolist()
    keys = {whole.read(i): whole.key(i) for i in range(len(whole))}
    assert all(part.key(i) == keys[part.read(i)] for i in range(len(part)))


def test_a_runs_epoch_is_its_subset_whatever_its_own_seed(train_shards):
    def plan(**flags):
        flags = {"data.subset": 0.36, "train.duration": "2ep", "model.num_classes": None} | flags
        return make_spec(tiny_config(train_shards, flags=flags), 1, on_gpu=False)

    first = plan()
    assert (first.schedule.total, first.config.model.classes) == (6, 7)
    batches = TrainBatches(first.train, first.config, BatchShard(0, 1, 12, 1))
    seen = [label for step in range(3) for label in batches[step].labels.tolist()]
    assert sorted(seen) == sorted(label for _, label in contents(first.train))
    assert plan(**{"train.seed": 1}).fingerprints == first.fingerprints
    assert plan(**{"data.subset_seed": 1}).fingerprints != first.fingerprints
    with pytest.raises(UserError, match="not both"):
        plan(**{"data.images_per_class": 2})
