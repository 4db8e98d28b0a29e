"""A short run's curve costs a GPU no wait."""

from tests.support.runs import column, metrics, tiny_config
from vitscale.training.loop import pretrain


def syncs_of(config):
    from null_gpu import fakes

    before = fakes.counts()
    pretrain(config)
    return (fakes.counts() - before)["syncs"]


def test_every_step_is_a_point_with_no_more_syncs_than_one_point_takes(
    one_gpu, train_shards, tmp_path
):
    flags = {"model.depth": 1, "model.width": 32, "train.duration": 6, "train.compile": False}
    flags |= {"train.self_check": False, "train.cuda_graphs": False}
    syncs = {}
    for every in 50, None:
        config = tiny_config(train_shards, tmp_path / str(every), flags | {"log.every": every})
        (syncs[every],) = one_gpu.run(syncs_of, config)
    assert 0 < syncs[None] <= syncs[50]
    assert [line["step"] for line in metrics(tmp_path / "None", "loss")] == [1, 2, 3, 4, 5, 6]
    assert column(tmp_path / "None", "loss")[-1:] == column(tmp_path / "50", "loss")
