"""The commands as functions."""

import io
import logging
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
import torch.distributed as dist
from PIL import Image
from torchvision.transforms import v2

import vitscale
from tests.support.models import images, save_small_model, small_model
from tests.support.ranks import run_ranks
from tests.support.runs import TINY, at_step, column, saved_steps, tiny_config, tiny_flags, train
from tests.support.shards import read_with_tarfile, training_set
from vitscale.config.plugins import registering
from vitscale.data.pipeline.batches import BatchShard, TrainBatches


def decoded(shards):
    return [
        (Image.open(io.BytesIO(data)).copy(), label) for data, label in read_with_tarfile(shards)
    ]


def test_a_dataset_of_the_same_images_gives_the_commands_run(train_shards, val_shards, tmp_path):
    expected = train(
        1,
        tiny_config(train_shards, tmp_path / "shards", {"data.val": str(val_shards)}),
        random_head=False,
    )
    data = {"dataset": decoded(train_shards), "val_dataset": decoded(val_shards)}

    def rank():
        run = vitscale.train(settings=TINY | {"data.workers": 1}, output=tmp_path / "run", **data)
        return run, [
            vitscale.evaluate(run.folder, each) for each in (val_shards, data["val_dataset"])
        ]

    run, scores = run_ranks(2, rank)[1]
    assert column(run.folder, "loss") == pytest.approx(column(expected, "loss"), abs=1e-5)
    assert (run.metrics["step"], run.metrics["loss"]) == (10, column(run.folder, "loss")[-1])
    for each in *scores, run.metrics:
        assert each["val_loss"] == pytest.approx(column(expected, "val_loss")[-1], abs=1e-5)
        assert each["val_samples"] == 103


def test_it_leaves_the_process_as_it_was_and_inherits_the_preprocessing(train_shards, tmp_path):
    save_small_model(tmp_path / "old", data={"mean": (0.1, 0.2, 0.3)})
    settings = {
        "data": {"train": train_shards, "workers": 0},
        "train": {"duration": 2, "batch_size": 4},
    }

    def state():
        logger, of_signal = logging.getLogger("vitscale"), signal.getsignal(signal.SIGTERM)
        of_draws = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return (
            os.environ.get("RANK"),
            dist.is_initialized(),
            logger.handlers[:],
            of_signal,
            of_draws,
        )

    def call(name):
        before = state()
        run = vitscale.train(settings=settings, init=tmp_path / "old", output=tmp_path / name)
        assert state() == before
        return column(run.folder, "loss")

    def notebook():
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
        losses = [call("first"), ThreadPoolExecutor().submit(call, "in a thread").result()]
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return *losses, call("in the caller's group")

    first, *others = run_ranks(1, notebook)[0]
    assert others == [first, first]
    assert vitscale.load_model(tmp_path / "first").card.preprocessing.mean == (0.1, 0.2, 0.3)


def test_an_interrupt_saves_and_then_reaches_the_caller(train_shards, tmp_path):
    def notebook():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        at_step(3, lambda: signal.raise_signal(signal.SIGINT))()
        with pytest.raises(KeyboardInterrupt):
            vitscale.train(settings=tiny_flags(train_shards, tmp_path))
        return saved_steps(tmp_path), vitscale.train(
            settings=tiny_flags(train_shards, tmp_path)
        ).ending

    assert run_ranks(1, notebook)[0] == ([3], "finished")


def test_a_transform_is_seeded_by_the_position_and_leaves_the_generators_alone(train_shards):
    def pixels(transform, shard):
        with registering("mine", transform):
            config = tiny_config(train_shards, flags={"augment.transform": "mine"})
            return TrainBatches(training_set(config), config, shard)[0].pixels

    def own(image, seed, size):
        return np.random.default_rng(seed).integers(256, size=(*size, 3), dtype=np.uint8)

    for transform in v2.Compose([v2.RandomCrop(16), v2.ColorJitter(0.5)]), own:
        before = torch.get_rng_state()
        whole = pixels(transform, BatchShard(0, 1, 12, 1))
        assert torch.get_rng_state().equal(before)
        torch.rand(1)
        assert whole[6:].equal(pixels(transform, BatchShard(1, 2, 6, 1)))
        assert len(whole.unique(dim=0)) == 12
    for wrong, message in (
        (v2.RandomCrop(8), "needs"),
        (lambda image: torch.rand(3, 16, 16), "ToTensor"),
    ):
        with pytest.raises(vitscale.UserError, match=message):
            pixels(wrong, BatchShard(0, 1, 12, 1))


class Noise:
    def __len__(self):
        return 20

    def __getitem__(self, _):
        return np.random.default_rng().integers(256, size=(8, 8, 3), dtype=np.uint8), 0


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ({"dataset": Noise()}, "another image each time"),
        ({"dataset": [(torch.rand(3, 8, 8), 0)] * 20}, "Leave ToTensor and Normalize out"),
        ({"dataset": iter([])}, "must have a length"),
        ({"dataset": []}, "no samples"),
        ({"dataset": [Image.new("RGB", (8, 8))] * 20}, "have no labels"),
        ({"dataset": [(Image.new("RGB", (8, 8)), [0, 1])] * 20}, "one class for each sample"),
        ({"optimizer": torch.optim.SGD}, "subclass of vitscale.Optimizer"),
        ({"settings": {"lr": 1}}, "Use --optim.lr"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_objects_are_named(objects, message, tmp_path):
    with pytest.raises(vitscale.UserError, match=message):
        vitscale.train(output=tmp_path / "run", **objects)
    assert not (tmp_path / "run").exists()


def test_a_model_in_memory_is_saved_exported_and_asked(photograph, tmp_path):
    model, photo = small_model().eval(), Image.open(photograph)
    vitscale.save_model(model, tmp_path / "saved")
    vitscale.export(model, tmp_path / "timm", "timm")
    theirs = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    for other in theirs, vitscale.load_model(tmp_path / "saved"):
        torch.testing.assert_close(other(images()), model(images()))
    with pytest.raises(vitscale.UserError, match="already exists"):
        vitscale.save_model(model, tmp_path / "saved")

    hook = model.head.register_forward_hook(lambda *_: None)
    with pytest.raises(vitscale.UserError, match="hooks on head"):
        vitscale.predict(model, photo)
    hook.remove()

    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    torch.testing.assert_close(model.transform(photo), transform(photo))
    expected = theirs(transform(photo)[None]).softmax(dim=1).max().item()
    for prediction in vitscale.predict(model, [photo, photograph], top=1):
        assert prediction.top[0].probability == pytest.approx(expected, abs=1e-5)
