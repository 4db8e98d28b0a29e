"""Image-text training on real ranks."""

import math
import os
import shutil
import signal

import pytest
import torch
import transformers

import vitscale
from tests.support.captions import (
    PAIR,
    as_input,
    draw_bars,
    save_pair,
    save_tokenizer,
    tokens_of,
    write_captioned,
    write_classes,
)
from tests.support.commands import evaluate
from tests.support.marks import slow
from tests.support.models import save_small_model
from tests.support.runs import (
    assert_same_run,
    at_step,
    column,
    final_weights,
    saved_steps,
    shipped_with,
    train,
)
from vitscale import UserError
from vitscale.training.configuration import run_config
from vitscale.training.spec import make_spec

pytestmark = pytest.mark.xdist_group("contrastive")

# After one such step, the weights have moved by exactly their gradient.
ONE_STEP = {"optim.name": "sgd", "optim.lr": 1, "optim.momentum": 0, "optim.weight_decay": 0}
ONE_STEP |= {"optim.clip": 0, "optim.schedule": "constant", "train.duration": 1, "train.warmup": 0}
ONE_STEP |= {"augment.crop_scale": None, "train.batch_size": 12, "data.workers": 0}
NOISY = {"model.drop_path": 0.3, "model.dropout": 0.1, "model.patch_dropout": 0.25}
NOISY |= {"train.early_sizes": 8, "train.patch_dropout_until": 5, "optim.ema": 0.9}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Flags for a tokenizer, and for captioned sets of which a few samples have no caption."""
    folder = tmp_path_factory.mktemp("bars")
    pixels, _, captions = draw_bars(96)
    captions[5], captions[40] = None, [" "]
    held_out, colours, their_captions = draw_bars(23, seed=1)
    their_captions[7] = None
    return {
        "text.tokenizer": save_tokenizer(folder / "tokenizer"),
        "data.train": str(write_captioned(folder / "train.tar", pixels, captions)),
        "data.val": str(write_captioned(folder / "val.tar", held_out, their_captions)),
        "eval.sets": f"colours={write_classes(folder / 'colours', held_out, colours)}",
        "eval.prompts": ["a {} bar", "the top is {}"],
        "eval.retrieval": "val",
    }


def config_of(recipe, output, flags):
    return run_config({"recipe": [recipe], "output": str(output)} | flags)


@pytest.mark.parametrize(
    ("family", "ranks", "stage", "micro"),
    [
        ("clip", 2, "zero2", 6),
        ("clip", 3, "zero3", 2),
        ("siglip", 2, "zero1", 2),
        slow("siglip", 3, "zero3", 4),
        slow("siglip", 1, "zero0", 12),
        slow("clip", 1, "zero0", 1),
        slow("clip", 2, "zero3_offload", 3),
    ],
)
def test_the_loss_and_every_gradient_are_those_of_one_large_batch(
    family, ranks, stage, micro, tmp_path
):
    reference = save_pair(tmp_path / "pair", family)
    pixels, _, captions = draw_bars(12)
    texts = [own[number % 2] for number, own in enumerate(captions)]
    loss = reference(tokens_of(texts), as_input(pixels), return_loss=True).loss
    loss.backward()

    shard = write_captioned(tmp_path / "train.tar", pixels, [[text] for text in texts])
    flags = {"init": str(tmp_path / "pair"), "data.train": str(shard), "optim.lr": 0.1}
    flags |= {"ds_config": shipped_with(stage, tmp_path), "train.micro_batch_size": micro}
    run = train(ranks, config_of("clip/adapt", tmp_path / "run", ONE_STEP | flags))
    assert column(run, "loss") == pytest.approx([loss.item()], rel=1e-5)
    vitscale.export(run, tmp_path / "stepped", "transformers")
    stepped = transformers.AutoModel.from_pretrained(tmp_path / "stepped").state_dict()
    for name, before in reference.named_parameters():
        gradient = (before.detach() - stepped[name]) / 0.1
        torch.testing.assert_close(gradient, before.grad, atol=2e-5, rtol=1e-3, msg=name)


@pytest.mark.parametrize("recipe", ["clip/b16", slow("siglip/b16")])
def test_ranks_stages_and_micro_batches_give_the_same_run(recipe, data, tmp_path):
    def run(name, ranks, flags):
        flags = PAIR | NOISY | data | {"eval.every": 3, "log.diagnostics": 2} | flags
        return train(ranks, config_of(recipe, tmp_path / name, flags))

    plain = run("plain", 1, {"ds_config": "zero0"})
    run("other", 3, {"ds_config": "zero2", "train.micro_batch_size": 2, "train.stop_at": 2})
    sharded = {"ds_config": shipped_with("zero3", tmp_path), "model.recompute": "full"}
    other = run("other", 2, sharded | {"train.micro_batch_size": 3, "data.workers": 1})
    names = "loss", "grad_norm", "logit_scale", "val_loss", "val_mean_recall", "val_top1/colours"
    for name in *names, "val_loss/colours", "ema_mean_recall", "attention_logit":
        assert column(other, name) == pytest.approx(column(plain, name), rel=1e-4)
    assert column(other, "val_undecodable") == [1, 1]
    torch.testing.assert_close(final_weights(other), final_weights(plain), atol=1e-4, rtol=1e-3)


def test_a_killed_run_resumes_bit_for_bit_without_its_tokenizers_folder(data, tmp_path):
    flags = PAIR | NOISY | data | {"checkpoint.every": 1, "train.micro_batch_size": 3}
    flags["text.tokenizer"] = str(shutil.copytree(data["text.tokenizer"], tmp_path / "tokenizer"))
    whole, killed = (config_of("clip/b16", tmp_path / name, flags) for name in "ab")
    expected = train(2, whole)
    with pytest.raises(EOFError):  # The rank never answers.
        train(2, killed, at_step(4, lambda: os.kill(os.getpid(), signal.SIGKILL)))
    assert saved_steps(tmp_path / "b")[-1] in (2, 3)
    shutil.rmtree(tmp_path / "tokenizer")
    assert_same_run(train(2, config_of("clip/b16", tmp_path / "b", flags)), expected)

    other = {"text.tokenizer": save_tokenizer(tmp_path / "other", ["other", "words"])}
    with pytest.raises(UserError, match="trained with another tokenizer"):
        make_spec(config_of("clip/b16", tmp_path / "b", flags | other), 1, False)


@pytest.mark.parametrize("recipe", [slow("clip/b16"), "siglip/b16"])
def test_a_pair_learns_and_its_saved_model_scores_the_same(recipe, data, tmp_path):
    flags = PAIR | data | {"train.duration": 120, "train.warmup": 10, "optim.lr": 5e-3}
    run = train(1, config_of(recipe, tmp_path / "run", flags | {"log.every": 60}))
    (top1,), (recall,) = column(run, "val_top1/colours"), column(run, "val_text_to_image_r5")
    assert min(top1, recall) > 90
    words = "--data.val", data["data.val"], "--eval.sets", data["eval.sets"], "--eval.retrieval"
    scores = evaluate(2, "--init", run, *words, "val", "--eval.prompts", *data["eval.prompts"])
    for name in "val_top1/colours", "val_loss/colours", "val_mean_recall", "val_loss":
        assert scores[name] == pytest.approx(column(run, name)[0], rel=1e-4)


@pytest.mark.parametrize("stage", ["zero3", slow("zero2")])
def test_lit_leaves_the_image_tower_as_it_was_and_resumes(stage, data, tmp_path):
    backbone = save_small_model(tmp_path / "backbone", image_size=16).state_dict()
    flags = {name: value for name, value in PAIR.items() if not name.startswith("model.")} | data
    flags |= {"init": str(tmp_path / "backbone")}
    plain = train(1, config_of("lit", tmp_path / "plain", flags))
    flags |= {"ds_config": shipped_with(stage, tmp_path), "train.micro_batch_size": 3}
    train(2, config_of("lit", tmp_path / "run", flags | {"train.stop_at": 3}))
    run = train(2, config_of("lit", tmp_path / "run", flags))
    assert column(run, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)
    of_images = {n: t for n, t in final_weights(run).items() if not n.startswith("text.")}
    assert all(tensor.equal(backbone[name]) for name, tensor in of_images.items())
    with pytest.raises(UserError, match=r"can't hold this pair.*--headless"):
        vitscale.export(run, tmp_path / "exported", "transformers")


def test_clips_scale_is_held_at_100(tmp_path):
    model = save_pair(tmp_path / "pair", "clip")
    model.logit_scale.data.fill_(5)
    model.save_pretrained(tmp_path / "pair")
    pixels, _, captions = draw_bars(12)
    flags = ONE_STEP | {"init": str(tmp_path / "pair"), "optim.lr": 1e-6}
    flags["data.train"] = str(write_captioned(tmp_path / "train.tar", pixels, captions))
    run = train(2, config_of("clip/adapt", tmp_path / "run", flags))
    assert final_weights(run)["text.logit_scale"].item() == pytest.approx(math.log(100))


@pytest.mark.parametrize("family", ["clip", slow("siglip")])
def test_a_zero_shot_head_starts_a_fine_tuning_as_the_zero_shot_classifier(family, tmp_path):
    reference = save_pair(tmp_path / "pair", family)
    pixels, colours, _ = draw_bars(24)
    flags = ONE_STEP | {"init": str(tmp_path / "pair"), "finetune.head": "zero_shot", "optim.lr": 0}
    flags |= {"data.train": str(write_classes(tmp_path / "photos", pixels, colours))}
    config = config_of("finetune", tmp_path / "run", flags | {"eval.prompts": ["a {} thing"]})
    classifier = vitscale.load_model(train(1, config, random_head=False))
    assert classifier.text is None

    tokens = tokens_of([f"a {name} thing" for name in sorted(set(colours))])
    expected = reference(tokens, as_input(pixels)).logits_per_image
    expected, found = expected - expected.mean(dim=1, keepdim=True), classifier(as_input(pixels))
    torch.testing.assert_close(torch.cosine_similarity(found, expected), torch.ones(24))
    assert (found.norm() / expected.norm()).item() == pytest.approx(1, abs=0.1)
