"""Plug-ins by flag and recipe, their settings, and what may never import one."""

import json
import re
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file

import vitscale
from tests.support.commands import refusal, succeed
from tests.support.models import images, save_small_model
from tests.support.processes import command
from tests.support.runs import column, tiny_flags
from vitscale.cli.parser import Parser
from vitscale.cluster.submission import Submission
from vitscale.config import load_config, to_yaml
from vitscale.config.built_in import BUILT_IN
from vitscale.config.plugins import SEAMS_WITH_SETTINGS, find, registered
from vitscale.config.slurm import SlurmConfig
from vitscale.config.timm_flags import TIMM_FLAGS
from vitscale.store.run_folder import RunFolder
from vitscale.training.configuration import run_config

PLUGIN = '''
import vitscale
from helper_of_mine import LOSS

@vitscale.register("constant")
class Constant(vitscale.Objective):
    class Settings(vitscale.Section):
        times: int = 1
        """A factor of 100%."""
        ends: tuple[float, float] = (0, 1)

    def score(self, images, batch, key):
        return vitscale.Scores(0 * self.model(images).sum(dim=1) + LOSS * self.settings.times)
'''


@pytest.fixture
def plugin(tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "helper_of_mine.py").write_text("LOSS = 2")
    (folder / "mine.py").write_text(PLUGIN)
    return folder / "mine.py"


def test_a_recipe_names_a_file_beside_it_whose_settings_are_like_ours(plugin):
    recipe = plugin.with_name("recipe.yaml")
    recipe.write_text("plugins: mine.py\nobjective: {name: constant, times: 3}")
    shown = " ".join(succeed("pretrain", "--recipe", recipe, "--help").split())
    assert "--objective.times VALUE For constant. A factor of 100%. Default: 1." in shown
    config = load_config([str(recipe)], {"objective.times": "4", "objective.ends": "2,3"})
    assert yaml.safe_load(to_yaml(config))["objective"] == {
        "name": "constant",
        "times": 4,
        "ends": [2, 3],
    }
    wrong = refusal("pretrain", "--recipe", recipe, "--objective.times", "many")
    assert "objective.times (from the command line)" in wrong
    assert "Did you mean --objective.times?" in refusal(
        "pretrain", "--plugins", plugin, "--objective.tims", "1"
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "There is no plug-in file"),
        ("x = 1\n1 / 0", "ZeroDivisionError: division by zero (FILE, line 2)"),
        ("import vitscale\nvitscale.register('a')(int)", "must subclass"),
        ("import vitscale\nvitscale.register('mae')(vitscale.Objective)", "is built in"),
    ],
)
def test_a_broken_plugin_gives_one_line(text, message, tmp_path):
    file = tmp_path / "broken.py"
    if text:
        file.write_text(text)
    assert message.replace("FILE", str(file)) in refusal("pretrain", "--plugins", file)


def test_a_job_runs_the_plugin_as_it_was_and_stored_files_import_nothing(
    plugin, train_shards, tmp_path
):
    flags = {"plugins": str(plugin), "objective.name": "constant", "objective.times": 3}
    config = load_config([], tiny_flags(train_shards, tmp_path / "run", flags))
    run = RunFolder.create(config.output)
    submission = Submission.create(run, config, SlurmConfig(local=True, gpus_per_node=0))
    for file in plugin.parent.glob("*.py"):
        file.write_text("raise SystemExit('It was imported.')")
    result = command(sys.executable, "-m", "vitscale.cluster.job", submission.path)
    assert result.returncode == 0, result.stdout
    assert set(column(run.path, "loss")) == {6}

    del sys.modules["mine"], registered["objective.name"]["constant"]
    assert "mine" not in (run.model / "vitscale.json").read_text()
    assert vitscale.load_model(run.checkpoints / "step-00000010").num_classes == 7
    succeed("compare", run.path)
    succeed("status", run.path)
    succeed("export", run.path, tmp_path / "exported", "--format", "timm")
    assert "mine" not in sys.modules


@pytest.mark.parametrize("seam", SEAMS_WITH_SETTINGS)
def test_the_table_of_built_ins_names_the_settings_that_each_class_has(seam):
    for name, built_in in BUILT_IN[seam].items():
        assert built_in.settings is find(seam, name).Settings


def test_timms_flags_name_ours():
    known = succeed("pretrain", "--help")
    for theirs, ours in TIMM_FLAGS.items():
        assert all(f"{flag} " in known for flag in re.findall(r"--[\w.]*\w", ours))
        for word in theirs.split():
            flag = f"-{word}" if len(word) <= 2 and word not in ("lr", "gp", "aa") else f"--{word}"
            assert f"Use {ours}." in refusal("pretrain", flag, "1")


def test_timms_names_and_hyphens_work_and_help_opens_with_what_most_need():
    words = "--model.name deit3_large_patch16_384 --model.drop-path=0.2 --train.batch-size 8"
    parser = Parser()
    parser.add_run_settings()
    config = run_config(parser.parse(words.split()))
    model = config.model
    assert (model.depth, model.image_size, model.layer_scale, model.drop_path) == (
        24,
        384,
        1e-6,
        0.2,
    )
    assert config.train.batch_size == 8
    opening = "\n".join(succeed("pretrain", "--help").splitlines()[:45])
    assert all(words in opening for words in ("examples:", "--data.train", "--optim.lr"))


def test_a_weight_format_is_written_and_read(tmp_path):
    @vitscale.register("shouting")
    class Shouting(vitscale.WeightFormat):
        def detect(self, file):
            return file.with_name("SHOUT.json").exists()

        def open(self, name, file, hints):
            card = vitscale.make_card(name, json.loads(file.with_name("SHOUT.json").read_text()))
            return vitscale.Source(
                name, card, lambda: {k.lower(): t for k, t in load_file(file).items()}
            )

        def convert(self, model, card):
            tensors = {name.upper(): tensor for name, tensor in model.state_dict().items()}
            return vitscale.Converted(tensors, {"SHOUT.json": model.config.model_dump()}, [])

    model = save_small_model(tmp_path / "model")
    succeed("export", tmp_path / "model", tmp_path / "loud", "--format", "shouting")
    assert "HEAD.BIAS" in load_file(tmp_path / "loud" / "model.safetensors")
    torch.testing.assert_close(vitscale.load_model(tmp_path / "loud")(images()), model(images()))
    assert "only be read" in refusal(
        "export", tmp_path / "model", tmp_path / "n", "--format", "npz"
    )
