import io

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import create_transform

from tests.support.peers import timm_twin
from tests.support.runs import metrics, shipped_with, tiny_config, train
from tests.support.shards import read_with_tarfile, write_random_shards
from vitscale import load_model


def plain_evaluation(folder, shards):
    transform = create_transform(16, crop_pct=0.875, mean=(0.5,) * 3, std=(0.5,) * 3)
    encoded, labels = zip(*read_with_tarfile(shards), strict=True)
    images = torch.stack([transform(Image.open(io.BytesIO(each))) for each in encoded])
    logits, labels = timm_twin(load_model(folder))(images), torch.tensor(labels)
    better = (logits > logits.gather(1, labels[:, None])).sum(1)
    return {
        "step": 4,
        "val_top1": 100 * (better < 1).sum().item() / len(labels),
        "val_top5": 100 * (better < 5).sum().item() / len(labels),
        "val_loss": F.cross_entropy(logits, labels).item(),
        "val_samples": len(labels),
    }


@pytest.mark.parametrize("samples", [103, 2])
@pytest.mark.parametrize(
    ("stage", "ranks", "workers"), [("zero0", 1, 0), ("zero2", 2, 2), ("zero3", 3, 1)]
)
def test_every_sample_counts_once(
    samples, stage, ranks, workers, train_shards, val_shards, tmp_path
):
    shards = val_shards if samples == 103 else write_random_shards(tmp_path / "two", [1, 1])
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
    assert last == pytest.approx(plain_evaluation(folder, shards), abs=1e-5)
