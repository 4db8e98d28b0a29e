"""Distillation on real ranks, against a plain loop around timm's models."""

import re
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.support.backbones import save_backbone
from tests.support.commands import refusal, succeed
from tests.support.marks import slow
from tests.support.models import save_small_model
from tests.support.peers import plain_batch, plain_evaluation, plain_optimizer, timm_twin
from tests.support.ranks import run_ranks
from tests.support.runs import (
    column,
    final_weights,
    objective_with_random_head,
    saved_tensors,
    shipped_with,
    tiny_config,
    train,
    train_across_layouts,
)
from tests.support.shards import (
    CLASSES,
    flat_png,
    read_with_tarfile,
    training_set,
    write_files,
    write_tar,
)
from vitscale import UserError, load_model
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.engine.engine import Engine
from vitscale.training.loop import pretrain
from vitscale.training.spec import make_spec

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)


@pytest.fixture
def teacher(tmp_path):
    """At 20 px, where the student has 16, and with a normalisation of its own."""
    save_small_model(tmp_path / "teacher", None, {"mean": MEAN, "std": STD}, num_classes=CLASSES)
    return {"objective.name": "distill", "objective.teacher": str(tmp_path / "teacher")}


def plain_run(config):
    settings, size = config.objective, config.train.batch_size
    teacher = timm_twin(load_model(settings.teacher)).eval()
    torch.manual_seed(config.train.seed)
    ours = objective_with_random_head(config)
    student, projection = timm_twin(ours.model), ours.projection
    optimizer = plain_optimizer(student, config.optim)
    for parameter in projection.parameters():
        decay = config.optim.weight_decay * (parameter.ndim > 1)
        optimizer.add_param_group({"params": [parameter], "weight_decay": decay})
    batches = TrainBatches(training_set(config), config, BatchShard(0, 1, size, 1))
    cosine, losses = (1 + np.cos(np.pi * np.arange(7) / 7)) / 2, []
    for step, lr in enumerate(config.optim.lr * np.concatenate([[1 / 3, 2 / 3, 1], cosine])):
        images, labels = plain_batch(batches[step], CLASSES)
        seen = F.interpolate(images / 2 + 0.5, 20, mode="bicubic", antialias=True)
        seen = (seen - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
        with torch.no_grad():
            taught, its_features = teacher(seen), teacher.forward_features(seen)[:, 0]
        logits, t = student(images), settings.temperature
        if settings.match == "features":
            loss = F.mse_loss(projection(student.forward_features(images)[:, 0]), its_features)
        elif settings.match == "hard":
            loss = F.cross_entropy(logits, taught.argmax(1))
        else:
            loss = t**2 * F.kl_div(
                (logits / t).log_softmax(1), (taught / t).softmax(1), reduction="batchmean"
            )
        if weight := settings.label_weight:
            loss = (1 - weight) * loss + weight * F.cross_entropy(
                logits, labels, label_smoothing=0.1
            )
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_([*student.parameters(), *projection.parameters()], 1.0)
        for group in optimizer.param_groups:
            group["lr"] = float(lr)
        optimizer.step()
        losses.append(loss.item())
    return losses, student.state_dict()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 3},
        slow({"match": "hard", "label_weight": 0.5, "smoothing": 0.1}),
        {"match": "features", "label_weight": 0.25, "smoothing": 0.1},
    ],
    ids=str,
)
def test_stopped_in_stage_2_and_resumed_in_stage_3_it_follows_plain_torch(
    settings, teacher, train_shards, few_val_shards, tmp_path
):
    flags = teacher | {f"objective.{name}": value for name, value in settings.items()}
    flags |= {"augment.mixup": 0.8, "augment.cutmix": 1.0, "data.val": str(few_val_shards)}
    folder, config = train_across_layouts(train_shards, tmp_path, flags)
    losses, weights = plain_run(config)
    assert column(folder, "loss") == pytest.approx(losses, abs=2e-5)
    torch.testing.assert_close(final_weights(folder), dict(weights), atol=2e-5, rtol=0)
    assert column(folder, "val_top1") == [
        pytest.approx(plain_evaluation(folder, few_val_shards)["val_top1"])
    ]
    assert not [name for name in saved_tensors(folder, 10) if "teacher" in name]
    succeed("export", folder, tmp_path / "out", "--format", "timm")
    assert "teacher: teacher\n" in (tmp_path / "out" / "README.md").read_text()


def test_a_teacher_may_move_but_not_change(teacher, train_shards, tmp_path):
    def run(flags):
        return train(1, tiny_config(train_shards, tmp_path / "run", teacher | flags))

    run({"train.stop_at": 2})
    shutil.move(tmp_path / "teacher", tmp_path / "moved")
    assert (
        len(column(run({"objective.teacher": str(tmp_path / "moved"), "train.stop_at": 4}), "loss"))
        == 4
    )
    for changed in (
        {"data": {"mean": STD, "std": STD}},
        {"data": {"mean": MEAN, "std": STD}, "depth": 2},
    ):
        shutil.rmtree(tmp_path / "teacher", ignore_errors=True)
        save_small_model(tmp_path / "teacher", None, num_classes=CLASSES, **changed)
        with pytest.raises(UserError, match=r"objective\.teacher: weights \w+, settings \w+ -> "):
            run({})


def test_a_backbone_teaches_unlabelled_images_and_stage_3_shards_it(train_shards, tmp_path):
    save_backbone(tmp_path / "dinov3", "dinov3")
    members = [(f"{i}.jpg", image) for i, (image, _) in enumerate(read_with_tarfile(train_shards))]
    flags = {"objective.name": "distill", "objective.teacher": str(tmp_path / "dinov3")}
    flags["ds_config"] = shipped_with("zero3", tmp_path)
    config = tiny_config(write_tar(tmp_path / "images.tar", members), tmp_path / "run", flags)

    def rank():
        held, close = [], Engine.close
        Engine.close = lambda engine: (
            held.extend(p.ds_tensor.numel() for p in engine.module.teacher.parameters()),
            close(engine),
        )
        pretrain(config)
        return sum(held)

    whole = sum(p.numel() for p in load_model(tmp_path / "dinov3").parameters())
    assert run_ranks(2, rank) == [whole / 2] * 2
    first, *_, last = column(tmp_path / "run", "teacher_cosine")
    assert last > first + 0.2
    assert load_model(tmp_path / "run").num_classes == 0


def test_labels_are_matched_to_the_teachers_classes_by_name(tmp_path):
    save_small_model(tmp_path / "teacher", ["elm", "oak", "ash"], num_classes=3)
    flags = {
        "objective.name": "distill",
        "objective.teacher": str(tmp_path / "teacher"),
        "model.num_classes": None,
    }

    def spec(classes, weight):
        members = [(f"{name}/{n}.png", flat_png()) for name in classes for n in range(6)]
        shard = write_tar(tmp_path / f"{classes[0]}.tar", members)
        own = {"objective.label_weight": weight, "data.val": str(shard)}
        return make_spec(tiny_config(shard, flags=flags | own), 1, False)

    for weight in 0, 0.5:
        found = spec(["ash", "elm"], weight)
        assert found.class_names == ["elm", "oak", "ash"]
        assert "top1" in found.set_evaluators["val"].names
        assert found.val.classes_of(np.array([0, 6])).tolist() == [2, 0]
    assert found.train.classes_of(np.array([0, 6])).tolist() == [2, 0]
    assert not spec(["cat", "dog"], 0).set_evaluators["val"].names
    with pytest.raises(UserError, match="classes that distill fixes"):
        spec(["cat", "dog"], 0.5)


def test_a_sigmoid_teacher_gives_a_sigmoid_student(train_shards, tmp_path):
    save_small_model(tmp_path / "teacher", None, num_classes=1, image_size=16)
    flags = {"objective.name": "distill", "objective.teacher": str(tmp_path / "teacher")}
    config = tiny_config(
        train_shards, tmp_path / "run", flags | {"train.duration": 1, "train.warmup": 0}
    )
    folder = train(1, config, random_head=False)
    batch = TrainBatches(training_set(config), config, BatchShard(0, 1, 12, 1))[0]
    taught = torch.distributions.Bernoulli(
        logits=load_model(tmp_path / "teacher")(plain_batch(batch, CLASSES)[0])
    )
    expected = torch.distributions.kl_divergence(taught, torch.distributions.Bernoulli(0.5))
    assert column(folder, "loss") == pytest.approx([expected.mean().item()], rel=1e-4)


def test_mistakes_are_named(tmp_path):
    words = "pretrain", "--objective.name", "distill"
    assert "--objective.teacher SOURCE" in refusal(*words)
    assert "No model at" in refusal(*words, "--objective.teacher", tmp_path / "gone")
    save_small_model(tmp_path / "bare", None, num_classes=0)
    message = refusal(*words, "--objective.teacher", tmp_path / "bare", "--objective.match", "hard")
    assert "Set objective.match to features" in message


def test_other_classes_than_the_teachers_get_advice_that_works(tmp_path):
    save_small_model(tmp_path / "teacher")
    members = [(f"{name}/{n}.png", flat_png(n)) for name in ("ash", "elm") for n in range(6)]
    flags = {"objective.name": "distill", "objective.teacher": str(tmp_path / "teacher")}
    flags |= {"objective.label_weight": 0.5, "model.num_classes": None}
    shard = write_tar(tmp_path / "0.tar", members)
    with pytest.raises(UserError, match="must be of the 5 classes") as refused:
        make_spec(tiny_config(shard, flags=flags), 1, on_gpu=False)
    advice = re.findall(r"--(objective\.\w+) (\w+)", str(refused.value))
    specs = [make_spec(tiny_config(shard, flags=flags | {n: v}), 1, False) for n, v in advice]
    assert [spec.config.model.classes for spec in specs] == [2, 5]


def test_a_student_carries_its_teachers_licence(train_shards, tmp_path):
    save_backbone(source := tmp_path / "teacher", "dinov2")
    write_files(source, {"README.md": "---\nlicense: other\n---\n", "LICENSE.md": "The terms."})
    flags = {"objective.name": "distill", "objective.teacher": str(source), "train.duration": 1}
    run = train(1, tiny_config(train_shards, tmp_path / "run", flags | {"model.num_classes": 0}))
    succeed("export", run, out := tmp_path / "out", "--format", "timm")
    assert "distilled from a model that derives from teacher" in (out / "README.md").read_text()
    assert (out / "teacher1-LICENSE.md").read_text() == "The terms."
