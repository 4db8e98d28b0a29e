"""A run that diverges keeps a way back, says so, and leaves no model."""

import json
import random
import shlex
import sys

import pytest
import torch
from timm.models import VisionTransformer

from tests.support.commands import refusal, succeed
from tests.support.runs import (
    column,
    in_training,
    last_step,
    learning,
    metrics,
    saved_steps,
    saved_tensors,
    shipped_with,
    tiny_config,
    train,
)
from vitscale.errors import Failure
from vitscale.training.health import Diverged, Monitor
from vitscale.training.loss_level import LossLevel
from vitscale.weights.checkpoint import Health
from vitscale.weights.sources import model_part


def spoiling(steps, factor=torch.nan):
    def action(images, key):
        if key.step + 1 in steps:
            images *= factor

    return in_training(action)


def logging_to(path, prepare=None):
    return lambda: (setattr(sys, "stdout", path.open("a")), prepare and prepare())


def status_of(folder):
    return json.loads(succeed("status", folder, "--json"))


def test_the_last_healthy_checkpoint_outlasts_a_divergence(train_shards, tmp_path):
    folder, flags = tmp_path / "run", {"train.duration": 40, "checkpoint.every": 2}
    flags |= {"train.max_skipped": 8}
    train(1, tiny_config(train_shards, folder, flags | {"train.stop_at": 4}))
    wild = flags | {"checkpoint.allow_changes": True}

    train(
        2, tiny_config(train_shards, folder, wild | {"train.stop_at": 10}), spoiling(range(5, 99))
    )
    with pytest.raises(Failure, match="8 steps in a row, up to step 12,") as failure:
        train(1, tiny_config(train_shards, folder, wild), spoiling(range(5, 99)))
    assert saved_steps(folder) == [2, 4, 8, 10]
    status = status_of(folder)
    assert (status["state"], status["message"]) == ("FAILED", str(failure.value))
    assert "step-00000004" in refusal("export", folder, tmp_path / "out", "--format", "timm")

    advised = shlex.split(str(failure.value).partition("branch_from")[2])[0]
    assert advised == str(folder / "checkpoints" / "step-00000004")
    back = wild | {"checkpoint.branch_from": advised, "optim.lr": 1e-3, "train.duration": 6}
    assert (
        status_of(train(1, tiny_config(train_shards, tmp_path / "back", back)))["state"]
        == "FINISHED"
    )


@pytest.mark.parametrize(("lr", "ds_config"), [(1e30, "zero2"), (1e39, "zero3")])
def test_weights_that_are_not_finite_are_never_saved(lr, ds_config, train_shards, tmp_path):
    flags = {"checkpoint.every": 1, "checkpoint.keep": 1, "ds_config": ds_config}
    train(1, tiny_config(train_shards, tmp_path, flags | {"train.duration": 4}))
    flags |= {"optim.lr": lr, "checkpoint.allow_changes": True}
    with pytest.raises(Failure, match=r"after step 5, \S+ is not finite. .*step-00000004"):
        train(2, tiny_config(train_shards, tmp_path, flags))
    assert saved_steps(tmp_path) == [4]
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("steps", "symptom"),
    [
        (range(1, 11), "10 of all its steps.* no healthy checkpoint"),
        ((1, 2, 4, 5, 7, 8), "6 of all its steps"),
        (range(6, 11), "5 steps in a row.*step-00000003"),
    ],
)
def test_a_run_that_was_mostly_skipped_does_not_finish(steps, symptom, train_shards, tmp_path):
    config = tiny_config(train_shards, tmp_path, {"checkpoint.every": 3, "optim.ema": 0.9})
    for _ in range(2):
        with pytest.raises(Failure, match=symptom):
            train(1, config, spoiling(steps))
        assert not list(tmp_path.glob("model*"))
        assert status_of(tmp_path)["state"] == "FAILED"


def test_skips_that_are_never_many_in_a_row_end_a_run_too():
    monitor = Monitor(LossLevel(Health()), max_skipped=20)
    for step in range(1, 1000, 2):
        monitor.note_skip(step)
    with pytest.raises(Diverged, match="51 of the last 100 steps"):
        monitor.note_skip(1000)


@pytest.mark.parametrize("seed", range(20))
def test_a_spike_is_told_from_noise(seed):
    rng, monitor = random.Random(seed), Monitor(LossLevel(Health()), 20)
    scale, noise = 10 ** rng.uniform(-3, 3), rng.uniform(0, 0.05)
    losses = [scale * (1 + 2 * 0.99**step) * rng.gauss(1, noise) for step in range(2000)]
    losses[1500:1600] = [2.5 * loss for loss in losses[1500:1600]]
    in_spike = []
    for step, loss in enumerate(losses):
        monitor.note_loss(step, loss)
        monitor.note_step(step, {"loss": loss})
        in_spike += [step] * (monitor.health.spike_since is not None)
    assert in_spike == list(range(1500, 1600))


def test_a_spike_is_explained_and_keeps_the_checkpoints_before_it(train_shards, tmp_path):
    flags = {"train.duration": 30, "checkpoint.every": 3, "checkpoint.keep": 1, "log.every": 5}
    flags |= {"optim.lr": 1e-4, "optim.schedule": "constant"}
    train(1, tiny_config(train_shards, tmp_path, flags | {"train.stop_at": 15}), random_head=False)
    flags |= {"optim.lr": 10, "checkpoint.allow_changes": True}
    with pytest.raises(Failure, match=r"has risen .* at its end.*step-00000015.*max_spike null"):
        train(1, tiny_config(train_shards, tmp_path, flags), logging_to(tmp_path / "log"))
    log = (tmp_path / "log").read_text()
    assert "The loss has spiked at step 17, from about 1.9" in log
    assert "At step 19 the largest are: attention_logit" in log
    assert (status_of(tmp_path)["state"], (tmp_path / "model").exists()) == ("FAILED", False)
    assert saved_steps(tmp_path) == [15, 30]
    assert column(tmp_path, "step") == [5, 10, 15, 17, 19, 20, 25, 30]

    # The loss stays high. More steps at a rate of 10 would overflow on some processors.
    flags |= {"train.duration": 45, "model.drop_path": 0.1, "optim.lr": 1e-4}
    train(1, tiny_config(train_shards, tmp_path, flags | {"train.max_spike": None}))
    assert (saved_steps(tmp_path), status_of(tmp_path)["state"]) == ([15, 45], "FINISHED")


@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_gross_rise_counts_while_the_loss_is_learned_afresh(is_format_1, train_shards, tmp_path):
    flags = {"train.duration": 24, "checkpoint.every": 4, "checkpoint.keep": 1}
    train(1, tiny_config(train_shards, tmp_path, flags | {"train.stop_at": 12}))
    if is_format_1:
        (path,) = tmp_path.glob("checkpoints/*/checkpoint.json")
        header = json.loads(path.read_text()) | {"format_version": 1}
        path.write_text(json.dumps({k: header[k] for k in header.keys() - {"checksum", "health"}}))
    flags |= {"optim.lr": 30, "augment.flip": 0.4, "checkpoint.allow_changes": True}
    with pytest.raises(Failure, match="step-00000012"):
        train(1, tiny_config(train_shards, tmp_path, flags))
    assert saved_steps(tmp_path) == [12, 24]


def test_a_collapse_ends_the_run_on_all_ranks(train_shards, tmp_path):
    flags = {"objective.name": "dino", "objective.local_crops": 0, "model.num_classes": 0}
    flags |= {"train.duration": 40, "train.max_spike": 6, "objective.teacher_temperature": "9,9"}
    with pytest.raises(Failure, match="has collapsed: the teacher's targets have been uniform"):
        train(2, tiny_config(train_shards, tmp_path, flags))
    assert last_step(tmp_path) == 9
    assert (status_of(tmp_path)["state"], (tmp_path / "model").exists()) == ("FAILED", False)


@pytest.mark.parametrize(("ranks", "name"), [(1, "zero0"), (2, "zero2"), (2, "zero3")])
def test_the_diagnostics_are_those_of_timm_and_plain_torch(ranks, name, train_shards, tmp_path):
    def note(images, key):
        if key.step == 3:
            torch.save(images.clone(), tmp_path / f"images-{key.first}")

    (tmp_path / "zero0.json").write_text("{}")
    ds_config = str(tmp_path / "zero0.json") if name == "zero0" else shipped_with(name, tmp_path)
    flags = {"ds_config": ds_config, "log.diagnostics": 4, "train.stop_at": 5, "model.pool": "mean"}
    flags |= {
        "checkpoint.every": 1,
        "checkpoint.keep": 9,
        "train.batch_size": 40,
        "optim.clip": 0.1,
    }
    flags |= {"train.micro_batch_size": 10}
    flags |= {"optim.name": "sgd", "optim.momentum": 0, "optim.weight_decay": 0, "optim.lr": 0.5}
    folder = train(ranks, tiny_config(train_shards, tmp_path / "run", flags), in_training(note))
    (line,) = metrics(folder, "attention_logit")
    assert line["step"] == 4

    before, after = (
        model_part(
            {key.removeprefix("weights/"): t for key, t in saved_tensors(folder, step).items()}
        )
        for step in (3, 4)
    )
    for part in "blocks.0", "blocks.1", "patch_embed", "head":
        moved = torch.cat([(after[n] - before[n]).flatten() for n in after if n.startswith(part)])
        assert line[f"update_norm/{part}"] == pytest.approx(moved.norm().item(), rel=1e-4)
        gradient = moved.norm().item() / line["lr"] * line["grad_norm"] / 0.1  # plain, clipped SGD
        assert line[f"grad_norm/{part}"] == pytest.approx(gradient, rel=1e-3)

    peer = VisionTransformer(16, 4, 3, 7, "avg", 20, 2, 2, class_token=False, fc_norm=False)
    peer.load_state_dict(after)
    largest = []

    def watch(_, __, qkv):
        q, k, _ = qkv.unflatten(-1, (3, 2, 10)).permute(2, 0, 3, 1, 4)
        largest.append((q @ k.mT / 10**0.5).max().item())

    for block in peer.blocks:
        block.attn.qkv.register_forward_hook(watch)
    peer(torch.cat([torch.load(tmp_path / f"images-{first}") for first in (0, 10)])[:16])
    assert [line[f"attention_logit/blocks.{n}"] for n in (0, 1)] == pytest.approx(largest, rel=1e-4)
    assert line["attention_logit"] == pytest.approx(max(largest), rel=1e-4)


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_diagnostics_change_nothing_that_is_learned(name, train_shards, tmp_path):
    flags = {"ds_config": shipped_with(name, tmp_path), "model.dropout": 0.1, "train.duration": 4}
    runs = [
        train(
            2, tiny_config(train_shards, tmp_path / str(every), flags | {"log.diagnostics": every})
        )
        for every in (1, None)
    ]
    assert [len(metrics(run, "update_norm")) for run in runs] == [4, 0]
    torch.testing.assert_close(*(saved_tensors(run, 4) for run in runs), rtol=0, atol=0)


def test_a_models_record_says_how_it_was_really_trained(train_shards, tmp_path):
    def record():
        return json.loads((folder / "model" / "vitscale.json").read_text())["training"]

    folder, allowed = tmp_path / "run", {"checkpoint.allow_changes": True}
    train(1, tiny_config(train_shards, folder, {"train.stop_at": 6}))
    train(1, tiny_config(train_shards, folder, allowed | {"optim.lr": 0.001}))
    true, settings = record(), (folder / "config.yaml").read_text()
    assert true["changes"] == [{"step": 6, "name": "optim.lr", "before": 0.003, "after": 0.001}]
    succeed("export", folder, tmp_path / "out", "--format", "timm")
    assert "Until step 6, optim.lr was 0.003." in (tmp_path / "out" / "README.md").read_text()

    (folder / "model" / "model.safetensors").unlink()
    train(1, tiny_config(train_shards, folder, allowed | {"optim.lr": 0.5, "train.seed": 9}))
    train(1, tiny_config(train_shards, folder, allowed | {"train.batch_size": 48}))
    assert json.loads((folder / "run.json").read_text())["batch_size"] == 12
    assert (record(), (folder / "config.yaml").read_text()) == (true, settings)
    assert (true["settings"]["optim.lr"], true["settings"]["train.seed"]) == (0.001, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "sections", "flags"),
    [
        ("zero2_bf16", {}, {"objective.name": "mae"}),
        ("zero2", {}, {"train.cuda_graphs": True, "model.freeze": 1}),
        ("zero3", {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, {}),
        ("zero1", {}, {"optim.name": "lamb", "model.positions": "relative"}),
    ],
    ids=str,
)
def test_diagnostics_agree_across_layouts(name, sections, flags, train_shards, tmp_path):
    flags = flags | {"log.diagnostics": 2, "train.duration": 2}
    layout = {"ds_config": shipped_with(name, tmp_path, **sections)}
    found, expected = (
        learning(train(ranks, tiny_config(train_shards, tmp_path / str(ranks), flags | own)))[-1]
        for ranks, own in [(2, layout), (1, {})]
    )
    assert {"attention_logit/blocks.1", "update_norm/blocks.1"} < found.keys()
    assert found == pytest.approx(expected, rel=0.1 if "bf16" in name else 1e-3)
