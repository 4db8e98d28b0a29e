"""The examples, as a user runs them, and the check that they call."""

import math
import os
import re
import runpy
import sys

import pytest
import torch

import vitscale
from tests.support.commands import succeed
from tests.support.marks import slow
from tests.support.processes import REPOSITORY, command
from tests.support.ranks import free_port, run_ranks
from tests.support.runs import as_arguments, column, tiny_flags

EXAMPLES = REPOSITORY / "examples"
PLUGINS = ["self_distillation", "lars", "sqlite_source", "key_point", "dense_detector"]


@pytest.mark.usefixtures("forked_check")
@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugin_passes_the_check_in_stages_2_and_3(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1]) < 1e-4


@pytest.mark.slow
def test_it_does_as_a_script_too(tmp_path):
    result = command("python", EXAMPLES / "key_point.py", cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert float(result.stdout.split()[-1]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 1])
def test_the_run_from_python(ranks, tmp_path):
    launcher = ("torchrun", "--nproc_per_node", ranks, "--master_port", free_port())
    script = EXAMPLES / "train_from_python.py"
    result = command(*(launcher if ranks > 1 else ["python"]), script, tmp_path, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count("Top-1 100.0% in the run, 100.0% after it.") == 1
    assert "vertical Guess(index=1" in result.stdout
    assert vitscale.load_model(tmp_path / "saved").card.class_names == ["horizontal", "vertical"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        slow("state", "after a resume from stage 2"),
        slow("layout", "on 2 ranks"),
        slow("draws", "on 2 ranks"),
    ],
)
@pytest.mark.usefixtures("forked_check")
def test_the_check_finds_a_broken_promise(fault, message):
    class Faulty(vitscale.Objective):
        steps = 0

        def score(self, images, batch, key):
            logits = self.model(images + torch.randn_like(images) * (fault == "draws"), key)
            logits = logits - logits.mean(dim=0) * (fault == "layout")
            losses = torch.nn.functional.cross_entropy(logits, batch.labels, reduction="none")
            return vitscale.Scores(losses + self.steps)

        def after_step(self, step, sums):
            self.steps += fault == "state"

    with pytest.raises(AssertionError, match=message):
        vitscale.check_plugin(objective=Faulty, stages=[2])


@pytest.mark.slow
@pytest.mark.usefixtures("forked_check")
def test_the_check_finds_a_shard_taken_for_the_whole_however_small_the_steps():
    class Faulty(vitscale.Optimizer):
        def step(self, update):
            for t in update.tensors:
                t.weight.sub_(update.lr * t.grad / (1e-9 + t.grad.norm()))

    with pytest.raises(AssertionError, match="The weights on 2 ranks"):
        vitscale.check_plugin(optimizer=Faulty, settings={"optim.lr": 1e-4}, stages=[2])


def test_the_plugin_that_is_shown_trains(train_shards, tmp_path):
    page = (REPOSITORY / "docs" / "reference" / "plugins.md").read_text()
    (tmp_path / "focal.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    words = re.search("vitscale (pretrain --plugins focal.py.*)", page)[1].split()
    words += as_arguments(tiny_flags(train_shards, "run", {"train.warmup": 0, "train.duration": 1}))
    run_ranks(1, lambda: (os.chdir(tmp_path), succeed(*words)))
    # The head starts at zero, so each of the 7 classes has a probability of 1/7.
    assert column(tmp_path / "run", "loss") == pytest.approx([6 / 7 * math.log(7)])
