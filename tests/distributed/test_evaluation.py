import pytest

from tests.support.marks import slow
from tests.support.peers import plain_evaluation
from tests.support.runs import metrics, shipped_with, tiny_config, train
from tests.support.shards import write_random_shards


@pytest.mark.parametrize(
    ("samples", "stage", "ranks", "workers"),
    [
        (103, "zero0", 1, 0),
        (103, "zero2", 2, 2),
        (2, "zero3", 3, 1),  # One rank has no sample.
        slow(103, "zero3", 3, 1),
        slow(2, "zero2", 2, 2),
    ],
)
def test_every_sample_counts_once(
    samples, stage, ranks, workers, train_shards, val_shards, tmp_path
):
    shards = val_shards if samples == 103 else write_random_shards(tmp_path / "two", [1, 1], 3)
    flags = {
        "ds_config": shipped_with(stage, tmp_path),
        "data.val": str(shards),
        "data.workers": workers,
        "eval.every": 3,
        "train.duration": 4,
        "objective.smoothing": 0.1,
        "model.dropout": 0.1,
        "model.drop_path": 0.1,
    }
    folder = train(ranks, tiny_config(train_shards, tmp_path / "run", flags))
    first, last = metrics(folder, "val_top1")
    assert (first["step"], first["val_samples"]) == (3, samples)
    assert last == pytest.approx({"step": 4} | plain_evaluation(folder, shards), abs=1e-5)
