"""What is kept, what is refused, and what survives damage."""

import json
import os
import shutil
import sys
import time

import psutil
import pytest
import torch

from tests.support.processes import limit_file_size, wait_for
from tests.support.runs import (
    assert_same_run,
    at_step,
    column,
    final_weights,
    last_step,
    saved_steps,
    saved_tensors,
    tiny_config,
    tiny_flags,
    train,
)
from tests.support.shards import write_random_shards
from vitscale import UserError, load_model
from vitscale.errors import Failure, Fault
from vitscale.evaluation.evaluators.base import SetEvaluator
from vitscale.store.run_folder import RunFolder
from vitscale.training import checkpointing
from vitscale.training.checkpointing import check_resumable
from vitscale.training.configuration import run_config
from vitscale.training.spec import make_spec

EVERY_3 = {"checkpoint.every": 3, "checkpoint.keep": 9}


@pytest.fixture(scope="module")
def unbroken(train_shards, tmp_path_factory):
    return train(2, tiny_config(train_shards, tmp_path_factory.mktemp("unbroken"), EVERY_3))


@pytest.fixture
def stopped(unbroken, tmp_path):
    """A run with checkpoints at steps 3 and 6."""
    folder = shutil.copytree(unbroken, tmp_path / "stopped")
    for late in folder / "model", checkpoint(folder, 9), checkpoint(folder, 10):
        shutil.rmtree(late)
    return folder


def checkpoint(folder, step):
    return folder / "checkpoints" / f"step-{step:08d}"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-50] ^= 1
    path.write_bytes(content)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-50])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("part-00001.safetensors", flip_a_bit),
        ("part-00000.safetensors", cut_short),
        ("part-00001.safetensors", lambda path: path.unlink()),
        ("checkpoint.json", cut_short),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(
    name, damage, stopped, unbroken, train_shards
):
    damage(checkpoint(stopped, 6) / name)
    train(2, tiny_config(train_shards, stopped, EVERY_3), log_to(stopped / "log"))
    log = (stopped / "log").read_text()
    assert f"{checkpoint(stopped, 6)} is damaged" in log
    assert name in log
    assert f"Resumed from {checkpoint(stopped, 3)}" in log
    assert_same_run(stopped, unbroken)
    assert len(list(stopped.glob("checkpoints/damaged-step-00000006-*"))) == 1


def log_to(path):
    return lambda: setattr(sys, "stdout", path.open("a"))


def test_a_run_never_restarts_from_zero_silently(stopped, train_shards):
    config = tiny_config(train_shards, stopped, {"train.stop_at": 1})
    for step in 3, 6:
        flip_a_bit(checkpoint(stopped, step) / "part-00000.safetensors")
    with pytest.raises(UserError, match=r"All 2 checkpoints .* are damaged"):
        train(1, config)
    assert saved_steps(stopped) == [3, 6]
    assert len(column(stopped, "loss")) == 10

    shutil.rmtree(stopped / "checkpoints")
    with pytest.raises(UserError, match=r"checkpoints that this run saved .* are gone"):
        train(1, config)

    (stopped / ".has_saved").unlink()  # as if it had died before its first checkpoint
    train(1, config, log_to(stopped / "log"))
    assert "reached step 10 but left no checkpoint" in (stopped / "log").read_text()


def test_a_finished_run_stays_as_it_is_until_it_is_lengthened(unbroken, train_shards, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "again")
    train(1, tiny_config(train_shards, folder))
    assert_same_run(folder, unbroken)

    longer = {"train.duration": 12, "train.stop_at": 11, "checkpoint.allow_changes": True}
    train(1, tiny_config(train_shards, folder, longer))
    expected = saved_tensors(folder, 11)["weights/model.head.weight"]
    assert torch.equal(load_model(folder).head.weight, expected)
    assert len(list(folder.glob("superseded-model-*"))) == 1


def test_a_read_error_is_not_taken_for_damage(stopped, train_shards):
    part = checkpoint(stopped, 6) / "part-00001.safetensors"
    part.unlink()
    part.symlink_to(part)  # it can't be opened, but is not missing
    with pytest.raises(Fault, match=r"part-00001\.safetensors"):
        train(2, tiny_config(train_shards, stopped))
    assert saved_steps(stopped) == [3, 6]


def check(shards, folder, flags):
    check_resumable(RunFolder(folder), make_spec(tiny_config(shards, folder, flags), 1, False))


def test_changes_to_the_experiment_are_listed_and_refused(stopped, train_shards, tmp_path):
    other_data = write_random_shards(tmp_path / "other", [37, 13, 50], seed=5)
    settings = (stopped / "config.yaml").read_text()
    with pytest.raises(UserError) as refusal:
        train(2, tiny_config(other_data, stopped, {"optim.lr": 0.001, "train.duration": "2ep"}))
    _, *changes, jump, mend = str(refusal.value).splitlines()
    assert jump.startswith("After step 6 the learning rate jumps from")
    assert changes[:2] == ["  optim.lr: 0.003 -> 0.001", "  train.duration: 10 -> 2ep"]
    assert [change[:25] for change in changes[2:]] == ["  data.train: 100 samples"]
    assert "--checkpoint.allow_changes" in mend
    assert (stopped / "config.yaml").read_text() == settings


def test_a_switch_of_shipped_recipes_is_refused_and_named(stopped, train_shards):
    flags = tiny_flags(train_shards, stopped) | {"recipe": ["demo"]}
    with pytest.raises(UserError, match="shipped recipes were none, and are now demo"):
        train(1, run_config(flags))


def test_layout_paths_and_logging_may_change(stopped, train_shards, val_shards, tmp_path, caplog):
    moved = shutil.copytree(train_shards, tmp_path / "moved", copy_function=shutil.copy)
    flags = {"ds_config": "zero3", "train.micro_batch_size": 2, "model.recompute": "mlp"}
    flags |= {"log.every": 5, "data.workers": 1, "data.val": str(val_shards), "eval.every": 1}
    check(moved, stopped, flags | {"train.deterministic": True})
    assert "differs" not in caplog.text


def test_a_run_can_be_lengthened_and_given_an_ema_when_that_is_meant(stopped, train_shards):
    flags = {"train.duration": 12, "optim.ema": 0.999, "checkpoint.allow_changes": True}
    train(2, tiny_config(train_shards, stopped, flags | {"optim.ema_warmup": False}))
    assert column(stopped, "step") == list(range(1, 13))
    ema, start = (saved_tensors(stopped, 12)["ema/model.pos_embed"], saved_tensors(stopped, 6))
    torch.testing.assert_close(ema, start["weights/model.pos_embed"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [({"model.depth": 1}, "other tensors"), ({"train.duration": 5}, "is past")],
)
def test_what_no_flag_can_allow(flags, message, stopped, train_shards):
    with pytest.raises(UserError, match=message):
        train(1, tiny_config(train_shards, stopped, flags | {"checkpoint.allow_changes": True}))


def test_a_newer_format_is_refused_and_not_taken_for_damage(stopped, train_shards):
    (checkpoint(stopped, 6) / "checkpoint.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer vitscale"):
        check(train_shards, stopped, {})


def test_a_branch_starts_from_an_older_checkpoint_and_then_resumes_itself(
    stopped, unbroken, train_shards, tmp_path
):
    flags = {"checkpoint.branch_from": str(checkpoint(stopped, 3))}
    branch = train(2, tiny_config(train_shards, tmp_path / "branch", flags | {"train.stop_at": 5}))
    shutil.rmtree(checkpoint(stopped, 3))
    train(2, tiny_config(train_shards, branch, flags))
    assert column(branch, "loss") == column(unbroken, "loss")[3:]
    torch.testing.assert_close(final_weights(branch), final_weights(unbroken), rtol=0, atol=0)
    with pytest.raises(UserError, match="Give the branch a new --output"):
        check(train_shards, stopped, flags)
    with pytest.raises(UserError, match="No checkpoint at"):
        check(train_shards, tmp_path / "new", flags)


def test_an_unfinished_run_gives_its_newest_checkpoints_model(stopped):
    expected = saved_tensors(stopped, 6)["weights/model.head.weight"]
    assert torch.equal(load_model(stopped).head.weight, expected)


def test_the_last_k_and_the_best_are_kept_across_resumes(train_shards, val_shards, tmp_path):
    def scoring(*scores):
        def prepare():
            left = list(scores)
            SetEvaluator.run = lambda *_: {"val_top1": left.pop(0)}

        return prepare

    flags = {"data.val": str(val_shards), "eval.every": 1, "checkpoint.every": "0.25ep"}
    train(
        1,
        tiny_config(train_shards, tmp_path, flags | {"train.stop_at": 6}),
        scoring(1, 2, 9, 3, 4, 5),
    )
    assert saved_steps(tmp_path) == [3, 4, 6]
    train(1, tiny_config(train_shards, tmp_path, flags), scoring(6, 7, 8, 8))
    assert saved_steps(tmp_path) == [3, 8, 10]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3


def test_a_failed_write_on_one_rank_is_clear_and_loses_nothing(stopped, unbroken, train_shards):
    def run_out_of_room():
        limit_file_size(10_000)

    config = tiny_config(train_shards, stopped, {"checkpoint.every": 2, "checkpoint.keep": 1})
    with pytest.raises(Failure, match=r"Can't save step 8 .*File too large.* untouched"):
        train(2, config, at_step(7, run_out_of_room, rank=1))
    assert saved_steps(stopped) == [3, 6]
    train(2, config)
    assert_same_run(stopped, unbroken)
    assert [path.name for path in (stopped / "checkpoints").iterdir()] == ["step-00000010"]


def test_a_full_disk_under_the_metrics_is_clear(train_shards, tmp_path):
    def fill_the_disk():
        path = str(tmp_path / "metrics.jsonl")
        (file,) = (file for file in psutil.Process().open_files() if file.path == path)
        os.dup2(os.open("/dev/full", os.O_WRONLY), file.fd)

    with pytest.raises(Failure, match="No space left on device"):
        train(1, tiny_config(train_shards, tmp_path), at_step(2, fill_the_disk))


def test_training_goes_on_while_a_save_is_written(unbroken, train_shards, tmp_path):
    def write_slowly():
        write = checkpointing.write_tensors

        def slowly(*arguments):
            wait_for(lambda: last_step(tmp_path) >= 7, seconds=30)
            return write(*arguments)

        checkpointing.write_tensors = slowly

    train(2, tiny_config(train_shards, tmp_path, {"checkpoint.every": 6}), write_slowly)
    torch.testing.assert_close(
        saved_tensors(tmp_path, 6), saved_tensors(unbroken, 6), rtol=0, atol=0
    )


def test_ranks_with_skewed_clocks_save_together(unbroken, train_shards, tmp_path):
    def an_hour_passes():
        monotonic, wall = time.monotonic, time.time
        time.monotonic, time.time = (lambda: monotonic() + 3600), (lambda: wall() - 86400)

    config = tiny_config(train_shards, tmp_path, {"checkpoint.every": "30min"})
    train(2, config, at_step(4, an_hour_passes, rank=1))
    assert saved_steps(tmp_path) == [4, 10]
    assert_same_run(tmp_path, unbroken)
