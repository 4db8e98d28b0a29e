"""The commands as a user types them."""

import os
import pty
import re
import subprocess
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.marks import shares_the_demo, slow
from tests.support.processes import REPOSITORY, SCRIPT, TOOLS, command
from tests.support.ranks import free_port
from tests.support.runs import as_arguments, metrics, tiny_flags
from tests.support.shards import flat_png
from vitscale import load_model
from vitscale.cli.parser import Parser
from vitscale.config import load_config
from vitscale.training.configuration import run_config


def two_deepspeed_ranks():
    return "deepspeed", "--num_gpus", 2, "--master_port", free_port(), SCRIPT


@shares_the_demo
@pytest.mark.parametrize(
    ("flags", "steps", "top1"), [(["--train.duration", 80], 80, 75), slow([], 300, 90)]
)
def test_the_demo_learns_on_two_ranks_and_leaves_a_whole_run_folder(flags, steps, top1, tmp_path):
    ds_config = REPOSITORY / "ds_configs" / "zero2.json"
    result = command(*two_deepspeed_ranks(), "--ds_config", ds_config, *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    for once in (
        "this is the demo",
        "kernel: flash",
        "stage 2, fp32",
        f"step 54/{steps}",
        "Finished",
    ):
        assert result.stdout.count(once) == 1
    assert "\x1b" not in result.stdout

    (folder,) = (tmp_path / "runs").iterdir()
    assert metrics(folder, "val_top1")[-1]["val_top1"] >= top1
    assert metrics(folder, "val_top1")[-1]["val_samples"] == 1000
    names = {"loss", "lr", "grad_norm", "images_per_s", "mfu", "data_wait", "peak_memory_gib"}
    times = {"step_ms", "kernels_ms", "loader_wait_ms", "network_wait_ms"}
    assert set(metrics(folder, "loss")[0]) == names | times | {"step"}
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert names | {"val_top1"} <= set(board.Tags()["scalars"])
    assert board.Tags()["images"] == ["augmented_samples"]
    recipe = load_config([str(folder / "config.yaml")])
    assert recipe.model == load_model(folder).config.model_copy(update={"recompute": "auto"})


@pytest.mark.slow
def test_a_packed_folder_trains_under_torchrun(tmp_path):
    for i in range(24):
        (tmp_path / "tree" / f"class {i % 3}").mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / f"class {i % 3}" / f"{i}.png").write_bytes(flat_png(i))
    packed = command("vitscale", "pack", "tree", "it's packed", cwd=tmp_path)
    assert "Packed 24 images of 3 classes" in packed.stdout

    flags = tiny_flags("it's packed", "my run", {"model.num_classes": None, "data.workers": 1})
    torchrun = "torchrun", "--nproc_per_node", 2, "--master_port", free_port(), SCRIPT
    result = command(*torchrun, *as_arguments(flags), cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert load_model(tmp_path / "my run").head.out_features == 3


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_instead_of_lines(train_shards, tmp_path):
    screen, terminal = pty.openpty()
    arguments = as_arguments(tiny_flags(train_shards, tmp_path))
    process = subprocess.Popen(
        [TOOLS / "vitscale", "pretrain", *arguments],
        stdout=terminal,
        env=os.environ | {"TERM": "xterm"},
    )
    shown = b""
    while b"Finished" not in shown:
        shown += os.read(screen, 65536)
    assert process.wait() == 0
    assert "━".encode() in shown
    assert b"step 5/10" not in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["pretrain", "--optim.weight_decy", "1"], "Did you mean --optim.weight_decay?"),
        (["pretrain", "--train.batch", "8"], "Unknown flag --train.batch."),
        (["pretrain", "--optim.lr", "fast"], "optim.lr (from the command line)"),
        (["pretrain", "--data.train", "none-{0..3}.tar"], "none-0.tar: No such file"),
        (["pack", "only-one"], "required: dest"),
        (["pretain"], "invalid choice"),
    ],
)
def test_a_mistake_exits_with_2_and_one_line(arguments, message, tmp_path):
    result = command("vitscale", *arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stdout
    assert len(result.stdout.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_mistake_is_printed_once_under_a_launcher(train_shards, tmp_path):
    flags = tiny_flags(train_shards, tmp_path, {"train.batch_size": 13})
    result = command(*two_deepspeed_ranks(), *as_arguments(flags))
    assert result.returncode == 2
    assert result.stdout.count("13 doesn't divide among 2 ranks") == 1
    assert "Traceback" not in result.stdout


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        ("pretrain --help", "--model.recompute auto|none|cheap|mlp|full"),
        ("plan --help", "--objective.decoder_depth"),
        ("submit pretrain --optim.beta 1", "Did you mean --optim.betas?"),
    ],
)
def test_help_and_a_mistyped_flag_need_no_torch(words, answer):
    result = command(sys.executable, "-X", "importtime", "-m", "vitscale", *words.split())
    assert answer in result.stdout
    assert not re.search(r"\| +torch$", result.stdout, re.MULTILINE)


def test_flags_of_every_kind():
    parser = Parser()
    parser.add_run_settings()
    words = (
        "--optim.lr=1e-4 --recipe demo --model.pre_logits true --model.qk_norm --data.train a b "
        "--data.train {0..1}.tar --optim.betas 0.8,0.9 --augment.crop_scale null "
        "--model.recompute none --output 2024"
    )
    config = run_config(parser.parse(words.split()))
    assert (config.optim.lr, config.optim.betas) == (1e-4, (0.8, 0.9))
    assert (config.model.pre_logits, config.model.qk_norm) == (True, True)
    assert config.data.train == ("a", "b", "{0..1}.tar")
    assert (config.augment.crop_scale, config.output) == (None, "2024")
