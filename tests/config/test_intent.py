"""A setting that would have no effect is refused if the user meant it, and else dropped."""

import pytest
import yaml

from vitscale import UserError
from vitscale.config import load_config, to_yaml
from vitscale.config.intent import with_fitting_warmup, without_idle_settings
from vitscale.config.loading import shipped_recipes


def settled(recipes, flags=None, begun=None):
    return without_idle_settings(load_config(recipes, flags or {}, demo=False), begun or {})


@pytest.mark.parametrize(
    ("flags", "message", "mended"),
    [
        ({"objective.teacher": "x"}, "Set objective.name to distill", None),
        ({"optim.name": "sgd", "optim.betas": "0.8,0.9"}, "optim.betas has no effect", None),
        ({"optim.momentum": 0.5}, "Set optim.name to sgd", {"optim.name": "sgd"}),
        ({"objective.decoder_depth": 2}, "objective.name to mae", {"objective.name": "mae"}),
        ({"log.wandb_project": "a"}, "Set log.sinks to wandb", {"log.sinks": "wandb"}),
        ({"optim.schedule": "constant", "optim.final_lr": 1e-5}, "cooldown", {"train.cooldown": 9}),
        ({"init_ema": True}, "without an --init", {"init": "x"}),
        ({"model.freeze": "all"}, "--from_scratch true", {"from_scratch": True}),
        ({"fewshot.train": "x", "fewshot.val": "y"}, "fewshot.every", {"fewshot.every": 5}),
    ],
    ids=str,
)
def test_a_flag_or_a_users_recipe_is_refused_and_the_advice_mends_it(
    flags, message, mended, tmp_path
):
    (recipe := tmp_path / "mine.yaml").write_text(yaml.safe_dump(flags))
    for given in ([], flags), ([str(recipe)], {}):
        with pytest.raises(UserError, match=message):
            settled(*given)
    if mended:
        settled([], flags | mended)


def test_what_a_flag_overrules_in_a_recipe_is_dropped(tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text(to_yaml(settled(["deit3/h14_fast"])))
    for name in "deit3/h14_fast", str(recipe):
        config = settled([name], {"optim.schedule": "cosine", "train.cooldown": 0})
        assert config.optim.timescale is None
        assert "betas" not in settled([name], {"optim.name": "sgd"}).optim.plugin_settings


def test_a_flag_may_unset_a_setting_that_has_no_effect():
    assert settled([], {"optim.momentum": None}) == settled([])


def test_no_shipped_recipe_has_a_setting_without_effect():
    for name in shipped_recipes():
        of_weights = {"model.positions": "rope"} if name.startswith("dinov3") else {}
        config = load_config([name], {"init": "x"} | of_weights, demo=False)
        assert without_idle_settings(config, {}) == config


def test_a_warm_up_that_outlasts_the_run_is_refused_or_if_a_recipes_cut():
    short = {"train.duration": 500}
    assert with_fitting_warmup(settled(["vit/b16"], short), 10, {}).train.warmup == "5%"
    config = settled(["vit/b16"], short | {"train.warmup": 10_000})
    with pytest.raises(UserError, match="10,000 steps would outlast the run of 500"):
        with_fitting_warmup(config, 10, {})
    assert with_fitting_warmup(config, 10, {"train.warmup": 10_000}) == config
