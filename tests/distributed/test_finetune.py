"""Fine-tuning from a source's weights, against the same done by hand in timm."""

import shutil

import pytest
import torch
import yaml
from safetensors.torch import save_file

from tests.support.commands import call, refusal, succeed
from tests.support.marks import slow
from tests.support.models import save_small_model
from tests.support.peers import assert_follows_plain_torch, timm_twin
from tests.support.processes import REPOSITORY, command
from tests.support.ranks import free_port, run_ranks
from tests.support.runs import (
    TINY,
    as_arguments,
    assert_same_run,
    final_weights,
    metrics,
    shipped_with,
)
from tests.support.shards import CLASSES, flat_png, write_labelled, write_tar
from vitscale import create_model, load_model
from vitscale.config import load_config
from vitscale.training.configuration import run_config
from vitscale.training.spec import make_spec

TRAINING = {name: value for name, value in TINY.items() if not name.startswith("model.")}


def words(init, shards, output, flags=None):
    named = TRAINING | {"init": init, "data.train": shards, "output": output} | (flags or {})
    return as_arguments(named)


def finetune(ranks, *arguments):
    """Gives the log."""
    status, out, err = run_ranks(ranks, call, "finetune", *words(*arguments))[0]
    assert status == 0, out + err
    return out


def config_of(run):
    return load_config([str(run / "config.yaml")])


def with_a_zero_head(model):
    del model.pre_logits.fc
    twin = timm_twin(model)
    twin.reset_classifier(CLASSES)
    for parameter in twin.head.parameters():
        torch.nn.init.zeros_(parameter)
    return twin


@pytest.mark.slow
def test_under_deepspeed_at_another_size_it_follows_timm(train_shards, few_val_shards, tmp_path):
    old = save_small_model(tmp_path / "old", pre_logits=True, gelu="tanh")
    flags = {"model.image_size": "16x28", "optim.layer_decay": 0.7, "data.val": few_val_shards}
    flags |= {"augment.cutmix": 1, "model.drop_path": 0.2, "optim.ema": 0.9}
    launcher = "deepspeed", "--num_gpus", 2, "--master_port", free_port()
    arguments = words(tmp_path / "old", train_shards, run := tmp_path / "run", flags)
    result = command(*launcher, REPOSITORY / "launch" / "finetune.py", *arguments)
    assert result.returncode == 0, result.stdout
    for once in "dropped  pre_logits.fc.weight", "new      head.bias (7,)", "resized  pos_embed":
        assert result.stdout.count(once) == 1

    twin = with_a_zero_head(old)
    twin.set_input_size((16, 28))
    assert_follows_plain_torch(run, config_of(run), model=twin)
    assert metrics(run, "ema_top1")[-1]["val_samples"] == 11


@pytest.mark.parametrize(
    ("stage", "freeze"),
    [
        ("zero2", 2),
        ("zero3", 1),
        slow("zero0", 0),
        slow("zero1", "all"),
        slow("zero3", 0),
        slow("zero3", "all"),
    ],
)
def test_frozen_layers_stay_as_they_are(stage, freeze, train_shards, tmp_path):
    twin = with_a_zero_head(save_small_model(tmp_path / "old", pre_logits=True))
    flags = {"model.freeze": freeze, "ds_config": shipped_with(stage, tmp_path)}
    finetune(2, tmp_path / "old", train_shards, tmp_path / "run", flags)
    twin.requires_grad_(False)
    for module in twin.head, *([] if freeze == "all" else [twin.norm, twin.blocks[freeze:]]):
        module.requires_grad_(True)
    assert_follows_plain_torch(tmp_path / "run", config_of(tmp_path / "run"), model=twin)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.slow
def test_stage_3_trains_alike_when_it_keeps_small_frozen_tensors_whole(
    bf16, train_shards, tmp_path
):
    save_small_model(init := tmp_path / "old")
    for name, most in ("sharded", 0), ("whole", 100):
        sections = {"zero_optimization": {"stage3_param_persistence_threshold": most}}
        sections |= {"bf16": {"enabled": bf16}, "torch_autocast": {"enabled": False}}
        flags = {"model.freeze": 2, "ds_config": shipped_with("zero3", tmp_path, **sections)}
        finetune(2, init, train_shards, tmp_path / name, flags | {"train.duration": 3})
    assert_same_run(tmp_path / "whole", tmp_path / "sharded")


@pytest.mark.parametrize("stage", ["zero2_bf16", slow("zero3")])
def test_it_resumes_exactly_once_its_source_is_gone(stage, train_shards, few_val_shards, tmp_path):
    old = save_small_model(init := tmp_path / "old")
    flags = {"model.freeze": 1, "optim.ema": 0.9, "data.val": few_val_shards, "eval.every": 4}
    flags |= {"ds_config": shipped_with(stage, tmp_path), "model.pool": "mean"}
    finetune(2, init, train_shards, tmp_path / "unbroken", flags)
    finetune(2, init, train_shards, tmp_path / "broken", flags | {"train.stop_at": 5})
    shutil.rmtree(init)
    finetune(2, init, train_shards, tmp_path / "broken", flags)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    frozen = final_weights(tmp_path / "broken")["blocks.0.mlp.fc1.weight"]
    assert torch.equal(frozen, old.blocks[0].mlp.fc1.weight)  # never rounded to bf16


@pytest.mark.parametrize(
    ("names", "head", "rows"),
    [
        ("abcde", "auto", [2, 1, 4, 0, 3]),
        ("abcde", "new", None),
        ("vwxyz", "auto", None),
        ("bd", "auto", None),
        ("bd", "keep", [1, 0]),
    ],
    ids=str,
)
def test_a_head_is_kept_by_its_classes_names(names, head, rows, tmp_path):
    data = {"mean": (0.1, 0.2, 0.3), "center_crop": 0.7, "interpolation": "bicubic"}
    old = save_small_model(tmp_path / "old", "dbaec", data)
    members = [(f"{name}/{i}.png", flat_png(i)) for name in names for i in range(6)]
    flags = {"finetune.head": head, "optim.lr": 0, "train.duration": 1, "train.warmup": 0}
    finetune(1, tmp_path / "old", write_tar(tmp_path / "a.tar", members), tmp_path / "run", flags)
    new = load_model(tmp_path / "run")
    expected = old.head.weight[rows] if rows else torch.zeros(len(names), 32)
    assert torch.equal(new.head.weight, expected)
    assert new.card.class_names == list(names)
    assert dict(new.card.preprocessing).items() >= data.items()


def test_folders_named_by_numbers_get_those_rows_of_the_head(tmp_path):
    old = save_small_model(tmp_path / "old", None, num_classes=12)
    shard = write_tar(tmp_path / "a.tar", [(f"{n}/a.png", flat_png()) for n in range(12)])
    flags = {"optim.lr": 0, "train.duration": 1, "train.warmup": 0, "data.task": "single_label"}
    finetune(1, tmp_path / "old", shard, tmp_path / "run", flags)
    new = load_model(tmp_path / "run")
    assert torch.equal(new.head.weight, old.head.weight[list(map(int, new.card.class_names))])


@pytest.mark.parametrize(("head", "names"), [("auto", None), ("keep", ["cat", "dog"])])
def test_numbered_classes_get_the_heads_names_only_if_it_is_kept_on_purpose(head, names, tmp_path):
    save_small_model(tmp_path / "old", ["cat", "dog"], num_classes=2)
    flags = {"init": str(tmp_path / "old"), "finetune.head": head, "train.batch_size": 4}
    flags |= {"data.train": str(write_labelled(tmp_path / "a.tar", [0, 1] * 2)), "train.warmup": 0}
    assert make_spec(run_config(flags), 1, on_gpu=False).class_names == names


def test_a_head_is_not_kept_for_names_that_match_in_part(tmp_path):
    save_small_model(tmp_path / "old")
    shard = write_tar(tmp_path / "a.tar", [(f"{name}/a.png", flat_png()) for name in "bcdz"])
    arguments = words(tmp_path / "old", shard, tmp_path / "run", {"finetune.head": "keep"})
    assert "not all among them" in refusal("finetune", *arguments)


def test_a_recipe_does_not_set_a_bare_files_heads(tmp_path):
    model = create_model("Ti/16", image_size=32, num_classes=2)
    save_file(model.state_dict(), tmp_path / "ti.safetensors")
    flags = {"init": str(tmp_path / "ti.safetensors"), "recipe": ["demo"]}
    assert run_config(flags).model.heads == 3
    assert run_config(flags | {"model.heads": "6"}).model.heads == 6


def test_mistakes_stop_it_before_the_first_step(train_shards, tmp_path):
    save_small_model(old := tmp_path / "old")
    assert "--init SOURCE" in refusal("finetune", "--data.train", train_shards)
    for init, flags, message in [
        (tmp_path / "absent", {}, "No model at"),
        (old, {"model.depth": 2}, "model.depth is 2"),
        (old, {"finetune.head": "keep"}, "has 5 classes and the run has 7"),
        (old, {"init_ema": True}, "no averaged weights"),
    ]:
        assert message in refusal("finetune", *words(init, train_shards, tmp_path / "run", flags))
    assert not (tmp_path / "run").exists()


def test_a_recipes_architecture_gives_way_to_the_weights(train_shards, tmp_path):
    save_small_model(tmp_path / "old")
    flags = {"recipe": "vit/l16_finetune", "model.image_size": 24, "train.duration": 1}
    flags |= {"optim.name": "adamw", "train.warmup": 0}
    log = finetune(1, tmp_path / "old", train_shards, tmp_path / "run", flags)
    assert "model.patch_size, model.depth, model.width" in log
    saved = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert (saved["model"]["depth"], saved["finetune"]["head"]) == (3, "new")


def test_it_can_be_submitted_and_planned(train_shards, tmp_path):
    save_small_model(tmp_path / "old")
    arguments = words(tmp_path / "old", train_shards, tmp_path / "run")
    script = succeed(
        "submit", "finetune", "--slurm.dry_run", "--slurm.gpus_per_node", 2, *arguments
    )
    assert "#SBATCH" in script
    assert "at 20 px" in succeed("plan", "--gpus", 2, *arguments)


def test_a_new_final_norm_starts_at_gain_1_and_bias_0(train_shards, tmp_path):
    old = save_small_model(tmp_path / "old", None, num_classes=CLASSES)
    flags = {"finetune.final_norm": "new", "model.pool": "mean", "model.fc_norm": True}
    log = finetune(1, tmp_path / "old", train_shards, tmp_path / "run", flags | {"optim.lr": 0})
    weights = final_weights(tmp_path / "run")
    assert weights["fc_norm.weight"].eq(1).all()
    assert not weights["fc_norm.bias"].any()
    assert torch.equal(weights["blocks.0.norm1.weight"], old.blocks[0].norm1.weight)
    assert "dropped  norm.weight" in log
