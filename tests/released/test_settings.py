"""A run that a release began keeps its settings, whatever has become of recipes and defaults.

Each release's recipes.json holds its defaults, and each recipe as it differed from them.
"""

import json
from itertools import permutations
from pathlib import Path

import pytest

from vitscale.cluster.submission import Submission
from vitscale.config import Config, dotted_settings, load_config
from vitscale.config.free import is_free
from vitscale.config.loading import read_saved_config
from vitscale.config.plugins import declared_settings
from vitscale.store import upgrade
from vitscale.store.json_files import StoredFile
from vitscale.training.configuration import run_config
from vitscale.weights.checkpoint import Checkpoint
from vitscale.weights.tensor_files import read_card

HERE = Path(__file__).parent
RUNS = {"a84cd1c": HERE / "a84cd1c/lamb", "4ba36d8": HERE / "4ba36d8/begun/lamb"}
STEP = "checkpoints/step-00000005"


def stored_recipes(release):
    recipes = json.loads((HERE / release / "recipes.json").read_text())
    defaults = recipes.pop("defaults")
    return {name: defaults | values for name, values in recipes.items()}


def begun_with(release, settings, folder):
    """Write the release's stored header into `folder`, with other settings."""
    header = json.loads((RUNS[release] / STEP / "checkpoint.json").read_text())
    header["settings"] = settings
    if header.pop("checksum", None):
        header["checksum"] = StoredFile._checksum(header)
    (folder / STEP).mkdir(parents=True)
    (folder / STEP / "checkpoint.json").write_text(json.dumps(header))
    return Checkpoint.open(folder / STEP)


def differences(checkpoint, config):
    then, now = checkpoint.header.settings, dotted_settings(config)
    return {name: then.get(name, "missing") for name in now if then.get(name, ...) != now[name]}


@pytest.mark.parametrize("release", RUNS)
def test_every_setting_has_a_stored_or_a_frozen_value(release):
    headers = [Checkpoint.open(path).header for path in RUNS[release].parent.glob(f"*/{STEP}")]
    for header in headers:
        chosen = {name: header.settings[name] for name in ("objective.name", "optim.name")}
        owned = {n for n, d in declared_settings().items() if chosen.get(d.seam) in d.owners}
        today = dotted_settings(Config()).keys() | owned
        assert not today - header.settings.keys(), (
            "Old checkpoints lack these settings. In vitscale/store/upgrade.py, add each to "
            "ADDED_AFTER under the newest release, with the value that gives the old behaviour."
        )
        assert not header.settings.keys() - today - declared_settings().keys(), (
            "These settings are gone. Add them to RENAMED_SETTINGS in vitscale/store/upgrade.py."
        )


def test_the_frozen_values_are_the_defaults_of_the_release_that_added_them():
    first, second = (json.loads((HERE / r / "recipes.json").read_text())["defaults"] for r in RUNS)
    assert upgrade.ADDED_AFTER["a84cd1c"] == {n: v for n, v in second.items() if n not in first}


@pytest.mark.parametrize("release", RUNS)
def test_a_run_keeps_the_values_that_its_recipe_had(release, tmp_path):
    for number, (name, then) in enumerate(stored_recipes(release).items()):
        output = tmp_path / str(number)
        checkpoint = begun_with(release, then | {"output": str(output)}, output)
        assert checkpoint.header.settings["optim.ema_warmup"] is then.get("optim.ema_warmup", False)
        branching = {"output": str(tmp_path / "new"), "checkpoint.branch_from": str(output / STEP)}
        for flags in {"output": str(output)}, branching:
            config = run_config({"recipe": [name], **flags}, demo=False)
            lost = {n: v for n, v in differences(checkpoint, config).items() if n not in flags}
            lost.pop("train.cuda_graphs", None)  # It changes only the speed.
            assert not lost, (
                f"{name} or a default has changed, so a run of {release} would lose these values. "
                "Add them to REPLACED_PRESETS in vitscale/store/upgrade.py."
            )
            now = dotted_settings(config)
            assert all(now[n] == then[n] for n in now.keys() & then.keys() if not is_free(n))


@pytest.mark.parametrize("release", RUNS)
def test_a_switch_of_recipe_shows_in_a_setting_that_an_old_run_does_not_keep(release, tmp_path):
    recipes = stored_recipes(release)
    today = {name: load_config([name], demo=False) for name in recipes}
    today = {name: dotted_settings(config) for name, config in today.items()}
    headers = {
        name: begun_with(release, then, tmp_path / name).header for name, then in recipes.items()
    }
    for begun, given in permutations(recipes, 2):
        then, kept = headers[begun].settings, headers[begun].presets.values
        changed = {name for name, value in today[given].items() if then.get(name) != value}
        is_alike = all(is_free(n) or today[begun].get(n) == v for n, v in today[given].items())
        assert is_alike or not all(map(is_free, changed - kept.keys())), (begun, given)


def test_a_flag_still_wins_over_an_old_checkpoint(tmp_path):
    begun_with("a84cd1c", stored_recipes("a84cd1c")["vit/l16"], tmp_path)
    flags = {"recipe": ["vit/l16"], "output": str(tmp_path), "objective.loss": "bce"}
    config = run_config(flags, demo=False)
    assert (config.objective.loss, config.augment.crop_scale) == ("bce", (0.08, 1))


def test_renamed_settings_and_values_are_followed_in_every_stored_file(monkeypatch):
    monkeypatch.setitem(upgrade.RENAMED_SETTINGS, "model.dropout", "model.drop_path")
    monkeypatch.setitem(upgrade.RENAMED_SETTINGS, "model.drop_path", "model.dropout")
    monkeypatch.setitem(upgrade.RENAMED_VALUES, "model.gelu", {"exact": "tanh"})
    run = HERE / "a84cd1c/adamw"
    header = Checkpoint.open(run / STEP).header
    assert (header.settings["model.dropout"], header.settings["model.gelu"]) == (0.4, "tanh")
    for model in header.card.model, read_saved_config(run / "config.yaml").model:
        assert (model.dropout, model.drop_path, model.gelu) == (0.4, 0, "tanh")
    assert Submission(run.parent).job.config.model.gelu == "tanh"
    assert read_card(run.parent / "model").model.gelu == "tanh"
