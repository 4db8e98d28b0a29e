"""Every architecture and objective in the one loop: free of the layout, and resumed exactly."""

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.commands import call, succeed
from tests.support.marks import slow
from tests.support.ranks import run_ranks
from tests.support.runs import (
    assert_same_run,
    column,
    final_weights,
    learning,
    shipped_with,
    tiny_config,
    train,
)
from tests.support.shards import read_with_tarfile, write_tar
from vitscale import load_model

RESNET = {"model.name": "R26x1", "model.resnet_stages": "1,2", "model.resnet_width": 0.5}
RESNET |= {"model.depth": 0, "model.width": 768, "model.heads": 12, "model.patch_size": 16}
# A gentle SGD, or a ReLU at its kink would magnify rounding.
GENTLE = {"optim.name": "sgd", "optim.lr": 1e-3}
ROPE = {"model.positions": "rope", "model.width": 24, "model.rope_rescale": 2, "model.registers": 2}
ROPE |= {"model.mlp": "swiglu", "model.qkv_bias": "qv", "model.drop_path": 0.3}
IGPT = {"model.image_size": 6, "model.patch_size": 1, "model.palette": 16, "model.pool": "mean"}
IGPT |= {"model.start_token": True, "model.causal": True, "model.norm": "rms"}
VARIANTS = {
    "hybrid": GENTLE
    | {"model.resnet_stages": "1", "model.resnet_width": 0.5, "model.positions": "2d"},
    "resnet": GENTLE | RESNET | {"optim.layer_decay": 0.8},
    "relative": {"model.positions": "relative", "model.drop_path": 0.3},
    "patterns": {"model.block_attention": "neighbourhood,strided", "model.window": 3}
    | {"model.pool": "mean", "model.registers": 1, "model.drop_path": 0.3},
    "vitdet": {"model.block_attention": "window", "model.window": 3, "model.global_blocks": "0"}
    | {"model.pad_windows": True, "model.decomposed_positions": True, "model.pool": "mean"},
    "dinov3": ROPE | {"model.patch_dropout": 0.25, "model.freeze": 0, "optim.layer_decay": 0.8},
    "clip and siglip": {"model.pre_norm": True, "model.patch_bias": False, "model.gelu": "quick"}
    | {"model.pool": "attention", "model.proj_bias": False, "model.layer_scale": 0.5},
    "dino": {"objective.name": "dino", "objective.local_crops": 2, "model.drop_path": 0.3}
    | {"objective.ibot": 1, "objective.koleo": 0.1, "objective.koleo_group": 4, "model.freeze": 0}
    | {"objective.sinkhorn": True, "optim.ema": None, "optim.name": "muon"},
    "mae with rope": ROPE | {"objective.name": "mae"},
    "next_pixel": IGPT | {"objective.name": "next_pixel", "eval.block": 0},
    "masked_patch": {"objective.name": "masked_patch", "model.positions": "none"},
    "mae": {"objective.name": "mae", "model.positions": "sincos", "model.drop_path": 0.3},
}
RARE = "hybrid", "resnet", "relative", "masked_patch", "clip and siglip", "dino", "mae with rope"
RARE += ("vitdet",)


@pytest.fixture(scope="module")
def unlabelled(train_shards, tmp_path_factory):
    members = [(f"{i}.jpg", image) for i, (image, _) in enumerate(read_with_tarfile(train_shards))]
    return write_tar(tmp_path_factory.mktemp("unlabelled") / "images.tar", members)


@pytest.fixture
def config_of(train_shards, unlabelled, few_val_shards, tmp_path):
    def make(variant, name, flags):
        flags = {"train.duration": 6, "optim.ema": 0.9, "eval.every": 3} | VARIANTS[variant] | flags
        flags |= {"data.val": str(few_val_shards), "fewshot.train": str(train_shards)}
        flags |= {"fewshot.every": 4, "fewshot.shots": "2", "fewshot.draws": 1}
        return tiny_config(
            unlabelled if "objective.name" in flags else train_shards, tmp_path / name, flags
        )

    return make


@pytest.mark.parametrize("variant", [slow(v) if v in RARE else v for v in VARIANTS])
def test_a_chain_through_the_stages_follows_one_plain_rank(variant, config_of, tmp_path):
    plain = train(1, config_of(variant, "plain", {"ds_config": "zero0"}))
    for stage, recompute, stop_at in (
        ("zero1", "cheap", 1),
        ("zero3", "full", 5),
        ("zero2", "mlp", None),
    ):
        layout = {"ds_config": shipped_with(stage, tmp_path), "model.recompute": recompute}
        layout |= {"train.micro_batch_size": 3, "train.stop_at": stop_at}
        chain = train(2, config_of(variant, "chain", layout))
    assert learning(chain) == [pytest.approx(line, rel=2e-4) for line in learning(plain)]
    assert len(column(chain, "fewshot_2")) == len(column(chain, "val_loss")) == 2
    torch.testing.assert_close(final_weights(chain), final_weights(plain), atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("variant", "stage"),
    [
        ("hybrid", "zero2_bf16"),
        ("mae", "zero2_bf16"),
        ("masked_patch", "zero3"),
        ("clip and siglip", "zero2_bf16"),
        ("dinov3", "zero3"),
        ("dino", "zero3"),
        ("patterns", "zero2_bf16"),
        ("vitdet", "zero3"),
        ("next_pixel", "zero2_bf16"),
        ("next_pixel", "zero3"),
    ],
)
@pytest.mark.slow
def test_it_resumes_bit_for_bit(variant, stage, config_of, tmp_path):
    flags = {"ds_config": shipped_with(stage, tmp_path), "model.recompute": "cheap"}
    unbroken = train(2, config_of(variant, "unbroken", flags))
    train(2, config_of(variant, "broken", flags | {"train.stop_at": 4}))
    assert_same_run(train(2, config_of(variant, "broken", flags)), unbroken)


@pytest.mark.parametrize("variant", ["mae", "masked_patch"])
def test_a_self_supervised_checkpoint_is_a_source(variant, config_of, train_shards, tmp_path):
    run = train(1, config_of(variant, "run", {}))
    board = EventAccumulator(str(run / "tensorboard")).Reload()
    if variant == "mae":
        assert [event.step for event in board.Images("reconstructions")] == [1, 3, 6]
    checkpoint = run / "checkpoints" / "step-00000006"
    succeed("export", checkpoint, tmp_path / "out", "--format", "transformers")
    pixels = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(load_model(tmp_path / "out")(pixels), load_model(run)(pixels))

    def go_on(name, source, *flags):
        flags += "--data.train", train_shards, "--train.batch_size", 12, "--train.duration", 1
        words = "finetune", "--init", source, "--output", tmp_path / name, *flags
        status, out, err = run_ranks(1, call, *words)[0]
        assert status == 0, err
        return out

    recipe = "--recipe", "mae/b16_finetune", "--model.image_size", 24
    assert f"dropped  all that only {variant} uses" in go_on("tuned", checkpoint, *recipe)
    tuned = load_model(tmp_path / "tuned").config
    assert (tuned.classes, tuned.pool, tuned.has_class_token) == (7, "mean", True)
    assert tuned.positions == ("learned" if variant == "mae" else "none")
    assert "kept     the objective's" in go_on("more", run, "--objective.name", variant)
