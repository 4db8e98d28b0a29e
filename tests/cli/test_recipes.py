"""The shipped recipes, against the papers' tables."""

import json
import re

import pytest

from tests.support.backbones import save_backbone
from tests.support.commands import call, succeed
from tests.support.marks import shares_the_demo, shares_traces, slow
from tests.support.models import save_small_model
from tests.support.ranks import run_ranks
from tests.support.runs import TINY, as_arguments, column
from vitscale import load_model
from vitscale.config import dotted_settings, load_config
from vitscale.config.loading import read_recipe, shipped_recipes
from vitscale.training.configuration import run_config_and_source
from vitscale.weights.adapting import architecture_differences
from vitscale.weights.sources import shapes_of

OF_BACKBONES = [name for name in shipped_recipes() if name.endswith("/finetune")]
OF_METHODS = [
    name for name in shipped_recipes() if re.match(r"dino/|distill/|dinov2/(l|adapt)", name)
]
OF_HEADS = [name for name in shipped_recipes() if name.startswith("segment/")]
OF_PIXELS = [name for name in shipped_recipes() if name.startswith("igpt/")]
OF_BOXES = [name for name in shipped_recipes() if name.startswith("detect/")]
OF_PAIRS = ["clip/b16", "clip/l14", "clip/h14", "siglip/b16", "siglip/so400m"]
OTHERS = [*OF_BACKBONES, *OF_METHODS, *OF_HEADS, *OF_PIXELS, *OF_BOXES, *OF_PAIRS, "clip/adapt"]
PUBLISHED = [name for name in shipped_recipes() if "/" in name and name not in OTHERS]
# A family's sizes differ only in numbers, which the tests below hold against the papers.
ONE_OF_EACH = {re.sub(r"/\w\d\d", "", name): name for name in PUBLISHED[::-1]}.values()
SIZES = {"s16": 384, "b16": 768, "l16": 1024, "h14": 1280}

# Optimiser, rate, decay and batch; then epochs or steps, pixels and drop path for B, L and H.
TABLE = {
    "deit3/{}": ("lamb", 3e-3, 0.05, 2048, ["800ep"] * 3, [192, 192, 154], [0.2, 0.45, 0.6]),
    "deit3/{}_finetune": ("adamw", 1e-5, 0.1, 512, ["20ep"] * 3, [224] * 3, [0.2, 0.45, 0.55]),
    "deit3/{}_21k": (
        *("lamb", 1e-3, 0.02, 2048),
        *(["240ep", "240ep", "90ep"], [224, 224, 126], [0.1, 0.3, 0.5]),
    ),
    "deit3/{}_21k_finetune": ("lamb", 3e-4, 0.02, 2048, ["50ep"] * 3, [224] * 3, [0.15, 0.4, 0.45]),
    "mae/{}": ("adamw", 1.5e-4 * 16, 0.05, 4096, ["1600ep"] * 3, [224] * 3, [0] * 3),
    "vit/{}": ("adamw", 3e-3, 0.3, 4096, ["300ep"] * 3, [224] * 3, [0] * 3),
    "vit/{}_21k": ("adamw", 1e-3, 0.03, 4096, ["90ep"] * 3, [224] * 3, [0] * 3),
    "vit/{}_finetune": ("sgd", 0.01, 0, 512, [20_000] * 3, [384, 384, 518], [0] * 3),
}


@pytest.mark.parametrize("family", TABLE)
def test_the_settings_are_the_papers(family):
    *shared, durations, pixels, drop_paths = TABLE[family]
    for size, *own in zip(["b16", "l16", "h14"], durations, pixels, drop_paths, strict=True):
        config = load_config([family.format(size)], demo=False)
        optim, train, model = config.optim, config.train, config.model
        assert [optim.name, optim.lr, optim.weight_decay, train.batch_size] == shared
        assert [train.duration, model.image_size, model.drop_path] == own


@pytest.mark.parametrize("size", ["b16", "l16", "h14"])
def test_what_the_papers_leave_to_their_code(size):
    def settings(family, *names):
        values = dotted_settings(load_config([family.format(size)], demo=False))
        return [values[name] for name in names]

    for family in "vit/{}", "vit/{}_21k", "vit/{}_jft", "vit/{}_finetune", "big_vision/s16":
        assert settings(family, "augment.crop_scale", "augment.crop_by") == [[0.05, 1], "height"]
    assert settings("vit/{}", "objective.loss", "optim.final_lr") == ["sigmoid", 0]
    assert settings("vit/{}_21k", "objective.loss", "optim.final_lr") == ["sigmoid", 1e-5]
    assert settings("vit/{}_finetune", "objective.loss") == ["cross_entropy"]
    assert settings("deit3/{}_finetune", "optim.clip") == [0]
    assert settings("deit3/{}_21k_finetune", "optim.clip") == [1]
    assert settings("mae/{}_finetune", "optim.final_lr", "finetune.final_norm") == [1e-6, "new"]


def test_each_states_its_source_and_that_it_was_not_reproduced():
    listed = {about["name"]: about for about in json.loads(succeed("recipes", "--json"))}
    table = succeed("recipes")
    for name in PUBLISHED + OF_HEADS + OF_BOXES + OF_PAIRS:
        assert "arXiv" in listed[name]["source"]
        assert listed[name]["published"]
        caveat = (
            "accuracy is unknown" if name.endswith(("_fast", "small")) else "not been reproduced"
        )
        assert caveat in listed[name]["note"]
        assert name in table


def test_a_printed_recipe_is_the_same_recipe(tmp_path):
    (tmp_path / "mine.yaml").write_text(succeed("recipes", "deit3/h14_21k"))
    assert load_config([str(tmp_path / "mine.yaml")]) == load_config(["deit3/h14_21k"])


def test_each_has_the_width_of_its_name():
    for name in PUBLISHED:
        assert load_config([name], demo=False).model.width == SIZES[name.split("/")[1][:3]]


@shares_traces
@pytest.mark.parametrize(
    "name",
    [n if n in ONE_OF_EACH else pytest.param(n, marks=pytest.mark.recipes) for n in PUBLISHED],
)
def test_plan_accepts_it_at_full_size(name):
    plan = json.loads(succeed("plan", "--recipe", name, "--gpus", 32, "--json"))
    assert plan["recommended"]["fits"]


@pytest.mark.parametrize("name", [n if "pup" in n else slow(n) for n in OF_HEADS])
def test_plan_counts_a_segmentation_head(name):
    def planned(recipe, *flags):
        words = "plan", "--recipe", recipe, "--model.name", "L/16", "--model.num_classes", 150
        status, out, err = call(*words, "--gpus", 2, "--json", *flags)
        assert (status, "warning" in err) == (0, False)
        return json.loads(out)

    plan = planned(name)
    assert plan["recommended"]["fits"]
    tokens, width = 32 * 32 + 1, 1024
    forward = 24 * (24 * tokens * width**2 + 4 * tokens**2 * width)
    if name == "segment/linear":  # The frozen backbone has no backward pass.
        assert plan["flops_per_image"] == pytest.approx(forward, rel=0.01)
    elif name == "segment/setr_pup":
        first, later = 5 * 32**2 * width, (64**2 + 128**2 + 256**2) * 256
        head = 2 * 9 * 256 * (first + later) + 2 * 256 * 150 * (256**2 + 4 * 32**2)
        assert plan["flops_per_image"] == pytest.approx(3 * (forward + head), rel=0.01)


@pytest.mark.parametrize(
    ("size", "global_blocks", "paper"),
    [
        ("b16", [2, 5, 8, 11], ("100ep", 0.7, 0.1)),
        ("l16", [5, 11, 17, 23], ("100ep", 0.8, 0.4)),
        ("h14", [7, 15, 23, 31], ("75ep", 0.9, 0.5)),
    ],
)
def test_vitdets_settings_are_the_papers(size, global_blocks, paper):
    config = load_config([f"detect/vitdet_{size}"], demo=False)
    model = config.model
    assert [n for n in range(model.depth) if model.pattern_of(n) == "global"] == global_blocks
    assert (config.train.duration, config.optim.layer_decay, model.drop_path) == paper
    assert (model.tokens, model.final_norm) == (model.patches, False)


@pytest.mark.parametrize("name", [n if "frcnn" in n else slow(n) for n in OF_BOXES])
def test_plan_counts_a_detector(name):
    status, out, err = call(
        "plan", "--recipe", name, "--model.num_classes", 80, "--gpus", 8, "--json"
    )
    assert (status, "warning" in err) == (0, False)
    plan = json.loads(out)
    assert plan["recommended"]["fits"]
    if name == "detect/vit_frcnn":
        points, conv = 50 * 50, 2 * 9 * 256**2
        backbone = 0.95 * 12 * (24 * (points + 1) * 768**2 + 4 * (points + 1) ** 2 * 768)
        neck, an_anchor = points * (2 * 768 * 256 + 8 * conv), conv + 2 * 256 * 75
        regions = 512 * 2 * 1024 * (49 * 256 + 1024 + 401)
        trained = backbone + neck + 256 * an_anchor + regions
        assert plan["flops_per_image"] == pytest.approx(3 * trained + points * an_anchor, rel=0.005)


@pytest.mark.parametrize("name", [n if n == "igpt/s" else slow(n) for n in OF_PIXELS])
def test_plan_counts_igpt(name):
    status, out, err = call("plan", "--recipe", name, "--gpus", 8, "--json")
    assert (status, "warning" in err) == (0, False)
    plan, model = json.loads(out), load_config([name]).model
    assert plan["recommended"]["fits"]
    tokens, width = 1024, model.width
    forward = model.depth * (24 * tokens * width**2 + 4 * tokens**2 * width)
    forward += 2 * tokens * width * 512
    assert plan["flops_per_image"] == pytest.approx(3 * forward, rel=0.001)
    assert "not been reproduced" in read_recipe(name).about["note"]


@pytest.mark.parametrize("name", ["demo", *ONE_OF_EACH])
def test_it_takes_steps_at_a_reduced_size(name, train_shards, few_val_shards, tmp_path):
    flags = {k: v for k, v in TINY.items() if not k.startswith("optim.")} | {"recipe": name}
    flags |= {"data.train": train_shards, "data.val": few_val_shards, "output": tmp_path / "run"}
    flags |= {"train.duration": 3, "train.warmup": 1}
    if is_finetuning := name.endswith("finetune"):
        save_small_model(tmp_path / "old", depth=2, width=20, positions="sincos")
        flags["init"] = tmp_path / "old"
    words = "finetune" if is_finetuning else "pretrain", *as_arguments(flags)
    status, out, err = run_ranks(1, call, *words)[0]
    assert status == 0, out + err
    assert len(set(column(tmp_path / "run", "loss")) - {None}) == 3
    assert column(tmp_path / "run", "val_samples") == [11]
    recipe = load_config([name], demo=False)
    used = load_config([str(tmp_path / "run" / "config.yaml")])
    for section in "optim", "augment", "objective":
        assert getattr(used, section) == getattr(recipe, section)
    assert max(column(tmp_path / "run", "lr")) == pytest.approx(recipe.optim.lr)


@pytest.mark.parametrize("name", OF_BACKBONES)
def test_a_backbones_recipe_keeps_its_architecture_and_licence(name, train_shards, tmp_path):
    family = name.partition("/")[0]
    save_backbone(tmp_path / "old", family)
    (tmp_path / "old" / "README.md").write_text("---\nlicense: cc-by-nc-4.0\n---\n")
    flags = {"recipe": name, "init": tmp_path / "old", "output": tmp_path / "run"}
    flags |= {"data.train": train_shards, "data.workers": 0, "model.image_size": 12}
    flags |= {"train.batch_size": 12, "train.duration": 3, "log.every": 1}
    status, out, err = run_ranks(1, call, "finetune", *as_arguments(flags))[0]
    assert status == 0, out + err
    assert "warning" not in out + err
    assert len(set(column(tmp_path / "run", "loss"))) == 3
    old, new = (load_model(tmp_path / each) for each in ("old", "run"))
    assert not architecture_differences(old.config, new.config)
    assert (new.config.pool, new.card.preprocessing) == (old.config.pool, old.card.preprocessing)
    assert (new.card.family, new.card.origin.licence) == (family, {"license": "cc-by-nc-4.0"})


@shares_traces
@pytest.mark.parametrize("name", [name if "21k" in name else slow(name) for name in OF_METHODS])
def test_a_methods_recipe_is_planned_and_takes_steps(name, train_shards, few_val_shards, tmp_path):
    save_small_model(tmp_path / "teacher", None, num_classes=7)
    own = {"objective.teacher": tmp_path / "teacher"} if "distill" in name else {}
    plan = succeed("plan", "--recipe", name, "--gpus", 32, "--json", *as_arguments(own))
    assert json.loads(plan)["recommended"]["fits"]
    assert re.search("not been reproduced|is unknown", read_recipe(name).about["note"])

    flags = {k: v for k, v in TINY.items() if not k.startswith("optim.")} | {"recipe": name}
    flags |= {"data.train": train_shards, "data.val": few_val_shards, "output": tmp_path / "run"}
    flags |= {"train.duration": 3, "train.warmup": 1} | (own or {"objective.prototypes": 64})
    status, out, err = run_ranks(1, call, "pretrain", *as_arguments(flags))[0]
    assert status == 0, out + err
    assert "warning" not in out + err
    assert len(set(column(tmp_path / "run", "loss")) - {None}) == 3


@shares_the_demo
@pytest.mark.parametrize(
    ("flag", "name", "metric"),
    [
        ("objective", "dino", "val_knn_top1"),
        slow("objective", "distill", "val_loss"),
        slow("optim", "muon", "val_top1"),
    ],
)
def test_a_method_runs_on_the_demo_by_its_name_alone(flag, name, metric, tmp_path):
    save_small_model(tmp_path / "teacher")
    flags = {f"{flag}.name": name, "train.duration": 2, "output": tmp_path / "run"}
    flags |= {"objective.teacher": tmp_path / "teacher"} if name == "distill" else {}
    status, out, err = run_ranks(1, call, "pretrain", *as_arguments(flags | {"data.workers": 0}))[0]
    assert status == 0, out + err
    assert "warning" not in out + err
    assert column(tmp_path / "run", metric)[-1] > 0


def test_vitdet_keeps_a_backbones_class_token(tmp_path):
    save_small_model(tmp_path, depth=3)
    config, _ = run_config_and_source(
        {"init": str(tmp_path), "recipe": ["detect/vitdet_b16"]}, False
    )
    assert config.model.prefix_tokens == 1


@shares_traces
@pytest.mark.parametrize("name", [n if n == "clip/b16" else slow(n) for n in OF_PAIRS])
def test_plan_counts_both_towers_and_the_second_pass(name):
    def planned(micro_steps):
        words = "--train.batch_size", 64 * 32 * micro_steps, "--train.micro_batch_size", 32
        status, out, err = call("plan", "--recipe", name, "--gpus", 64, "--json", *words)
        assert (status, "warning" in err) == (0, False)
        return json.loads(out)

    def forward(tower, tokens, whole_blocks):
        linear = 2 * tokens * tower.width * (4 * tower.width + 2 * tower.mlp_width)
        keys_and_values = 4 * tokens * tower.width**2 * (tower.depth - whole_blocks)
        return whole_blocks * (linear + 4 * tokens**2 * tower.width) + keys_and_values

    config, once, twice = load_config([name], demo=False), planned(1), planned(4)
    model, text = config.model, config.text
    flops = forward(model, model.tokens, model.depth - (model.pool == "token"))
    flops += forward(text, text.context, text.depth - 1)
    assert once["flops_per_image"] == pytest.approx(3 * flops, rel=0.02)
    kernels = [plan["options"][1]["milliseconds"]["kernels"] for plan in (once, twice)]
    assert 1.2 < kernels[1] / kernels[0] / 4 < 1.4


@shares_traces
def test_the_pairs_have_open_clips_and_transformers_numbers_of_parameters():
    for name, count in (
        ("clip/b16", 149_620_737),
        ("clip/h14", 986_109_441),
        ("siglip/b16", 203_155_970),
    ):
        config = load_config([name], {"model.num_classes": 0}, demo=False)
        assert (
            sum(shape.numel() for shape in shapes_of(config.model, config.text).values()) == count
        )
