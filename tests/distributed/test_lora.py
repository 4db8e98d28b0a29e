"""LoRA on real ranks, against peft on timm."""

import os
import shutil
import signal

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import vitscale
from tests.support.backbones import save_timm
from tests.support.captions import PAIR, on_bars, save_pair
from tests.support.commands import refusal
from tests.support.detectors import BACKBONE, DETECTORS
from tests.support.marks import slow
from tests.support.models import save_small_model
from tests.support.runs import (
    EVERYTHING_RANDOM,
    as_arguments,
    assert_same_run,
    at_step,
    column,
    extend_objectives,
    final_weights,
    saved_steps,
    saved_tensors,
    shipped_with,
    tiny_flags,
    train,
)
from tests.support.scenes import SMALL, as_data, draw_scenes
from tests.support.shards import CLASSES
from vitscale import UserError
from vitscale.training.configuration import run_config

pytestmark = pytest.mark.xdist_group("lora")

MATRICES = r"blocks\.\d+\.(attn\.(qkv|proj)|mlp\.fc[12])"
NOISY = EVERYTHING_RANDOM | {"optim.ema": 0.9, "model.dropout": 0.1, "train.duration": 6}
NOISY |= {"optim.lora_lr_scale": 1}
_OF_THE_WEIGHTS = "model.depth", "model.width", "model.heads", "model.patch_size", "model.name"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base") / "model"
    sizes = {"depth": 2, "width": 20, "heads": 2, "patch_size": 4, "image_size": 16}
    save_small_model(folder, None, num_classes=0, layer_scale=0.5, **sizes)
    return str(folder)


def adapting(base, flags, recipes=()):
    flags = {name: value for name, value in flags.items() if name not in _OF_THE_WEIGHTS}
    return run_config({"recipe": list(recipes), "init": str(base), "model.lora_rank": 2} | flags)


def recording(path):
    """A `prepare` that saves each training batch."""

    class Recorded:
        def score(self, images, batch, key):
            if self.training and type(images) is torch.Tensor:
                torch.save((images, batch.labels), path / f"{key.step}-{key.first:02}.pt")
            return super().score(images, batch, key)

    return lambda: extend_objectives(Recorded)


@pytest.mark.parametrize(
    ("ranks", "stage", "recompute"),
    [
        (2, "zero3", "full"),
        slow(1, "zero0", "none"),
        slow(2, "zero1", "cheap"),
        slow(3, "zero2", "mlp"),
        slow(2, "zero3_offload", "full"),
    ],
)
def test_the_losses_and_the_merged_weights_are_pefts(
    ranks, stage, recompute, train_shards, tmp_path
):
    timm_model = save_timm(tmp_path / "timm", num_classes=CLASSES).train()
    flags = {"ds_config": shipped_with(stage, tmp_path), "model.recompute": recompute}
    flags |= {"train.micro_batch_size": 2, "optim.weight_decay": 0, "optim.clip": 0.5}
    flags |= {"model.lora_alpha": 3, "optim.lora_lr_scale": 2}
    flags |= {"train.duration": 5, "checkpoint.milestones": 1}
    flags |= {"optim.schedule": "constant", "train.warmup": 0, "finetune.head": "keep"}
    flags = tiny_flags(train_shards, tmp_path / "run", flags)
    del flags["model.image_size"]
    run = train(ranks, config := adapting(tmp_path / "timm", flags), recording(tmp_path))

    settings = peft.LoraConfig(r=2, lora_alpha=3, target_modules=MATRICES, modules_to_save=["head"])
    peer, first = peft.get_peft_model(timm_model, settings), saved_tensors(run, 1)
    for name, layer in timm_model.named_modules():
        if isinstance(layer, peft.tuners.lora.Linear):  # While B is zero, A has no gradient.
            layer.lora_A["default"].weight.data = first[f"weights/model.{name}.lora_A"]
    trained, losses = [p for p in peer.parameters() if p.requires_grad], []
    head = list(timm_model.head.modules_to_save.parameters())
    groups = [{"params": head}, {"params": [*{*trained} - {*head}], "lr": 6e-3}]
    optimizer = torch.optim.AdamW(groups, 3e-3, config.optim.betas, 1e-5, weight_decay=0)
    for step in range(5):
        parts = map(torch.load, sorted(tmp_path.glob(f"{step}-*.pt")))
        images, labels = map(torch.cat, zip(*parts, strict=True))
        losses.append(loss := F.cross_entropy(peer(images), labels))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 0.5)
        optimizer.step()
        optimizer.zero_grad()
    assert column(run, "loss") == pytest.approx([loss.item() for loss in losses], rel=1e-5)
    expected = peer.merge_and_unload().state_dict()
    torch.testing.assert_close(final_weights(run), dict(expected), atol=2e-5, rtol=0)
    before = load_file(tmp_path / "timm" / "model.safetensors")
    changed = {
        name for name, tensor in final_weights(run).items() if not tensor.equal(before[name])
    }
    assert len(changed) == 2 + 4 * len(timm_model.blocks)


def test_the_layout_changes_nothing_and_frozen_weights_are_written_once(
    base, train_shards, few_val_shards, tmp_path
):
    init = shutil.copytree(base, tmp_path / "init")

    def run(name, ranks, flags):
        flags = NOISY | {"data.val": str(few_val_shards), "eval.every": 3} | flags
        return train(ranks, adapting(init, tiny_flags(train_shards, tmp_path / name, flags)))

    plain = run("plain", 1, {"ds_config": "zero0"})
    first = run("other", 3, {"ds_config": "zero2", "train.micro_batch_size": 2, "train.stop_at": 2})
    written = (first / "checkpoints" / "frozen.safetensors").stat().st_mtime_ns
    shutil.rmtree(init)
    first.rename(tmp_path / "moved")
    other = run("moved", 2, {"ds_config": shipped_with("zero3", tmp_path), "log.diagnostics": 4})
    for name in "loss", "grad_norm", "val_loss", "ema_loss":
        assert column(other, name) == pytest.approx(column(plain, name), rel=1e-4)
    torch.testing.assert_close(final_weights(other), final_weights(plain), atol=1e-4, rtol=1e-3)

    frozen = other / "checkpoints" / "frozen.safetensors"
    assert frozen.stat().st_mtime_ns == written
    stored = {key.partition("/")[2] for key in saved_tensors(other, 6)}
    assert all("lora_" in name or name.startswith("model.head.") for name in stored)
    of_base = {f"weights/model.{n}": t for n, t in load_file(f"{base}/model.safetensors").items()}
    torch.testing.assert_close(load_file(frozen), of_base, atol=0, rtol=0)
    last = other / "checkpoints" / "step-00000006"
    for ema, folder in (False, "model"), (True, "model_ema"):
        weights = vitscale.load_model(last, ema=ema).state_dict()
        torch.testing.assert_close(weights, load_file(other / folder / "model.safetensors"))
    with pytest.raises(UserError, match="has the run's frozen weights"):
        vitscale.load_model(shutil.copytree(last, tmp_path / "elsewhere" / "checkpoint"))


@slow
def test_a_killed_run_resumes_bit_for_bit_and_a_branch_has_its_own_weights(
    base, train_shards, tmp_path
):
    def config(name, flags=None):
        own = {"checkpoint.every": 1, "ds_config": shipped_with("zero3", tmp_path)} | (flags or {})
        return adapting(base, tiny_flags(train_shards, tmp_path / name, NOISY | own))

    expected = train(2, config("whole"))
    with pytest.raises(EOFError):  # The rank never answers.
        train(2, config("killed"), at_step(4, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    step = saved_steps(tmp_path / "killed")[-1]
    assert step in (2, 3)
    origin = {"checkpoint.branch_from": f"{tmp_path}/killed/checkpoints/step-{step:08d}"}
    branch = train(2, config("branch", origin))
    assert_same_run(train(2, config("killed")), expected)
    shutil.rmtree(tmp_path / "killed")
    found = vitscale.load_model(branch / "checkpoints" / "step-00000006").state_dict()
    torch.testing.assert_close(found, final_weights(expected), atol=0, rtol=0)

    changed = {"model.lora_unfrozen": "norm", "checkpoint.allow_changes": True}
    with pytest.raises(UserError, match="can't change what is frozen"):
        train(1, config("whole", changed))


def _task(name, tmp_path, base, train_shards):
    """Return a task's base, recipes and flags, and what it trains outside the blocks."""
    if name == "captions":
        save_pair(tmp_path / "pair", "siglip")
        flags = {n: v for n, v in on_bars(tmp_path).items() if n not in PAIR or "train." in n}
        del flags["text.tokenizer"]
        return tmp_path / "pair", ["clip/adapt"], flags | {"optim.lr": 1e-3}, ("text.logit_",)
    if name == "segmentation":
        flags = SMALL | as_data(draw_scenes(tmp_path / "scenes", 12))
        return base, ["segment/setr_pup"], flags, ("head.",)
    if name == "detection":
        flags = (
            BACKBONE | DETECTORS["vitdet_b16"] | {"recipe": ["demo_detect", "detect/vitdet_b16"]}
        )
        return base, [], flags | {"data.subset": 0.02, "eval.every": None}, ("head.",)
    flags = {"objective.name": name, "model.num_classes": 0, "objective.prototypes": 32}
    flags |= {"objective.local_crops": 2, "objective.local_size": 8, "objective.head_width": 16}
    return base, [], tiny_flags(train_shards, "", flags), ()


@pytest.mark.parametrize("name", ["segmentation", *map(slow, ("captions", "detection", "dino"))])
def test_every_task_trains_its_terms_and_its_head_alone(name, base, train_shards, tmp_path):
    init, recipes, flags, trained = _task(name, tmp_path, base, train_shards)
    flags |= {"output": str(tmp_path / "run"), "ds_config": shipped_with("zero3", tmp_path)}
    run = train(2, adapting(init, flags | {"train.duration": 4, "train.warmup": 1}, recipes))
    before, after = vitscale.load_model(init).state_dict(), final_weights(run)
    for key in (key for key in after if key in before and "pos_embed" not in key):
        is_matrix = ".blocks." in f".{key}" and after[key].ndim == 2
        assert after[key].equal(before[key]) != (is_matrix or key.startswith(trained)), key
    assert all(after[key].any() for key in after if ".rel_pos_" in key)  # They are new.

    vitscale.export(run, tmp_path / "adapter", "peft")
    assert not any(bytes(tmp_path) in file.read_bytes() for file in tmp_path.glob("adapter/*"))
    loaded = vitscale.load_model(f"{tmp_path}/adapter#{init}")
    assert not loaded.text or loaded.text.tokenize(["a red bar"]).any()
    torch.testing.assert_close(loaded.state_dict(), after, atol=1e-6, rtol=0)
    assert loaded.card.class_names == vitscale.load_model(run).card.class_names


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"optim.name": "lamb"}, "never grow from zero"),
        ({"train.fp8": True}, "no FP8 form"),
        ({"model.freeze": "all"}, "no block to adapt"),
        ({"model.lora_unfrozen": "nrom"}, "has nrom, but the model has nothing of that name"),
        ({"model.lora_rank": "null", "model.lora_alpha": 4}, "no effect without a model.lora_rank"),
    ],
)
def test_settings_that_would_spoil_it_are_refused(flags, cause, base, train_shards, tmp_path):
    flags = {"init": base, "model.lora_rank": 2, "data.train": train_shards} | flags
    words = as_arguments(flags | {"train.batch_size": 12, "output": tmp_path / "run"})
    assert cause in refusal("submit", "finetune", "--slurm.dry_run", "true", *words)
    assert "no --init" in refusal("pretrain", "--model.lora_rank", 2)
