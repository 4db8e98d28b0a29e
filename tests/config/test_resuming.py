"""On a resume, the checkpoint wins over shipped recipes and defaults, but not over the user."""

import json
import logging

import pytest

from vitscale.cluster.submission import Submission
from vitscale.config import dotted_settings, load_config, loading
from vitscale.config.slurm import SlurmConfig
from vitscale.store.run_folder import RunFolder
from vitscale.training.configuration import run_config
from vitscale.weights.card import describe_model
from vitscale.weights.checkpoint import Checkpoint, Header, checkpoint_path


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    (folder := tmp_path / "shipped").mkdir()
    monkeypatch.setattr(loading, "RECIPES", folder)
    (folder / "base.yaml").write_text("optim: {clip: 2}")
    (folder / "a.yaml").write_text("extends: base\noptim: {lr: 0.1}")
    (folder / "b.yaml").write_text("optim: {lr: 0.2}")
    return folder


@pytest.fixture
def start(tmp_path):
    """Return a function that starts the run with these flags, saves a header, and returns it."""

    def start(*recipes, **flags):
        flags = {name.replace("__", "."): value for name, value in flags.items()}
        config = run_config({"recipe": recipes, "output": str(tmp_path), **flags}, demo=False)
        header = Header(
            step=1,
            optimizer_steps=1,
            settings=dotted_settings(config),
            presets=config.origins.presets,
            data={"train": "9 samples"},
            card=describe_model(config, None),
            score=None,
            branched_from=None,
            shapes={},
        )
        (path := checkpoint_path(tmp_path / "checkpoints", 1)).mkdir(parents=True, exist_ok=True)
        Checkpoint(path, header).write_header()
        return config

    return start


def test_a_run_outlasts_any_change_of_its_shipped_recipe(shipped, start, caplog):
    first = start("a")
    (shipped / "a.yaml").write_text("optim: {lr: 0.3}\nmodel: {name: S/16}\naugment: {mixup: 1}")
    caplog.set_level(logging.INFO, "vitscale")
    for _ in range(2):
        assert start("a").with_model(name="B/16") == first
    assert "augment.mixup 0.0, optim.lr 0.1, optim.clip 2.0" in caplog.text
    assert load_config(["a"], demo=False).optim.lr == 0.3


def test_a_run_outlasts_a_change_of_a_default(shipped, start, tmp_path):
    start("a")
    path = tmp_path / "checkpoints/step-00000001/checkpoint.json"
    header = Header.read(path)
    header.presets.values["optim.weight_decay"] = 0.5
    del header.presets.values["optim.ema_warmup"], header.settings["optim.ema_warmup"]
    header.write(path)
    optim = start("a").optim
    assert (optim.weight_decay, optim.ema_warmup) == (0.5, False)


def test_what_the_user_gives_or_takes_away_is_left_to_be_compared(shipped, start, tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("extends: a\naugment: {mixup: 1}")
    start(str(mine), optim__lr=0.5, train__stop_at=3)
    mine.write_text("extends: a\noptim: {clip: 7}")
    config = start(str(mine), model__name="S/16")
    assert (config.optim.lr, config.optim.clip, config.augment.mixup) == (0.1, 7, 0)
    assert (config.train.stop_at, config.model.width) == (None, 384)


def test_a_switch_of_recipe_keeps_nothing(shipped, start):
    start("a")
    assert (start("b").optim.lr, start().optim.lr) == (0.2, 1e-3)


def test_a_job_carries_the_presets_to_its_checkpoints(tmp_path):
    config = load_config(["vit/l16"], {"optim.lr": 0.5}, demo=False)
    submission = Submission.create(RunFolder(tmp_path), config, SlurmConfig(), code=tmp_path)
    presets = submission.job.config.origins.presets
    assert presets.recipes == ["vit/l16"]
    assert presets.values == json.loads(json.dumps(config.origins.presets.values))
    assert ("optim.lr" in presets.values, "optim.clip" in presets.values) == (False, True)
