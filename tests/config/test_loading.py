import runpy

import pytest

from vitscale import UserError
from vitscale.config import Config, load_config, to_yaml
from vitscale.config.duration import to_steps
from vitscale.config.loading import RECIPES, shipped_recipes

DATA = {"data.train": "shards"}


@pytest.fixture
def recipe(tmp_path):
    def write(text, name="recipe.yaml"):
        (tmp_path / name).write_bytes(text.encode())
        return str(tmp_path / name)

    return write


def test_later_recipes_win_and_flags_win_over_all(recipe):
    first = recipe("optim: {lr: 1, clip: 2, eps: 3}", "first.yaml")
    second = recipe("optim: {lr: 4, clip: 5}", "second.yaml")
    optim = load_config([first, second], DATA | {"optim.lr": "6"}).optim
    assert (optim.lr, optim.clip, optim.eps) == (6, 5, 3)


def test_the_demo_lies_under_a_run_without_data():
    assert load_config() == load_config(["demo"])
    assert not load_config().data.train
    assert all(load_config().train.batch_size % ranks == 0 for ranks in (1, 2, 3, 4, 8))
    assert load_config([], DATA).model.width == 768


def test_a_later_name_replaces_earlier_sizes():
    model = load_config(["demo"], {"model.name": "S/4", "model.depth": 2}).model
    assert (model.width, model.patch_size, model.depth, model.image_size) == (384, 4, 2, 32)


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_resolved_config_is_a_recipe(name, recipe):
    config = load_config([name], {"data.train": ["a b/{0..3}.tar", "ü: #1"], "eval.every": None})
    assert load_config([recipe(to_yaml(config))]) == config


@pytest.mark.parametrize(
    "text",
    [
        "optim:\n  lr: 1e-3\ntrain:\n  duration: 1e3",
        "\ufeffoptim:\r\n  lr: 0.001\r\ntrain:\r\n  duration: 1000\r\n",
        "optim.lr: '0.001'\nmodel:\ntrain.duration: 1_000",
    ],
)
def test_recipes_as_people_save_them(text, recipe):
    config = load_config([recipe(text)])
    assert (config.optim.lr, config.train.duration) == (0.001, 1000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim: {weight_decy: 1}", r"optim.weight_decy in the recipe .*mean optim.weight_decay"),
        ("optimiser: {lr: 1}", "Unknown setting optimiser.lr"),
        ("optim: {lr: 1}\noptim: {clip: 1}", "optim is given twice"),
        ("optim: {lr: -1}", r"optim.lr \(from the recipe .*greater than or equal to 0, not -1"),
        ("optim: {lr: .nan}", "finite"),
        ("augment: {flip: true}", "augment.flip .* not true"),
        ("train: {duration: 3 weeks}", "train.duration.* 90ep"),
        ("train: {duration: 0}", "more than 0"),
        ("train: {duration: 1.5}", "not a length"),
        ("model: {width: 65}", "width 65 must be a multiple of heads 4"),
        ("model: {image_size: 30}", "multiple of patch_size 8"),
        ("model: {recompute: most}", "'none', 'cheap', 'mlp' or 'full'"),
        ("augment: {rand_augment: rand-m9-mstd}", "not like rand-m9"),
        ("augment: {crop_scale: [1, 0.5]}", "smaller end"),
        ("data: {val: shards}", "data.train is not"),
        ("- 1", "must hold sections"),
        ("a: [", "Can't read the recipe"),
        ("a: !!python/object/apply:os.getcwd []", "Can't read the recipe"),
    ],
)
def test_mistakes_are_named(text, message, recipe):
    with pytest.raises(UserError, match=message):
        load_config([recipe(text)])


def test_an_unknown_recipe_lists_the_shipped_ones():
    with pytest.raises(UserError, match=r"No recipe dem: .* demo, .*Did you mean demo"):
        load_config(["dem"])


def test_durations_in_steps():
    lengths = [1000, "90ep", "0.5ep", "5%", "0.001ep", 0]
    assert [to_steps(length, 312, 2000) for length in lengths] == [1000, 28080, 156, 100, 1, 0]


def test_the_manuals_settings_are_those_of_the_code():
    generator = runpy.run_path(str(RECIPES.parents[2] / "docs" / "settings.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "Run python docs/settings.py"
    assert all(field.description for _, field in Config.settings())


def test_a_recipe_extends_another_beside_it_or_a_shipped_one(recipe):
    recipe("extends: deit3/h14\noptim: {lr: 1, clip: 2}", "base.yaml")
    config = load_config([recipe("extends: base.yaml\noptim: {lr: 3}")], DATA)
    assert (config.model.width, config.optim.clip, config.optim.lr) == (1280, 2, 3)
    with pytest.raises(UserError, match="extends itself"):
        load_config([recipe("extends: recipe.yaml")])


@pytest.mark.parametrize("size", ["256x384", "256X384", "256,384", [256, 384]])
def test_a_size_that_is_not_square(size):
    assert load_config([], {"model.image_size": size}).model.grid == (32, 48)
