"""A user's objective on real ranks: its views, metrics, state and averaged modules."""

import copy
import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensor
from torch.utils.flop_counter import FlopCounterMode

import vitscale
from tests.support.commands import succeed
from tests.support.marks import slow
from tests.support.models import save_small_model
from tests.support.ranks import run_ranks
from tests.support.runs import (
    assert_same_run,
    column,
    metrics,
    saved_steps,
    saved_tensors,
    shipped_with,
    tiny_flags,
)
from tests.support.shards import training_set
from vitscale.config import load_config
from vitscale.config.plugins import registering
from vitscale.data.pipeline import views
from vitscale.data.pipeline.batches import BatchShard, TrainBatches
from vitscale.objectives import create_objective
from vitscale.objectives.spec import views_of
from vitscale.planning.trace import run_flops, trace_of

EVERY_STEP = {"checkpoint.every": 1, "checkpoint.keep": 9, "train.duration": 4}
SKIPPED = 3


def define():
    """In a function, so that ranks are sent the class itself."""

    class Taught(vitscale.Objective):
        needs_labels = False
        best_by = "error"

        @classmethod
        def spec(cls, config):
            small = vitscale.View.of(config, size=8, color_jitter=0.4)
            return vitscale.Spec(views=[vitscale.View.of(config), small])

        def __init__(self, model, config):
            super().__init__(model, config)
            self.teacher = vitscale.ema(model, lambda step: step / 8)
            self.projection = vitscale.frozen(nn.Linear(model.num_features, 3))
            self.scalar = nn.Linear(1, 1, bias=False).requires_grad_(False)
            nn.init.zeros_(self.scalar.weight)
            self.register_buffer("seen", torch.tensor(0))

        def score(self, images, batch, key):
            with torch.no_grad():  # before the pass that needs the same weights' gradients
                target = self.teacher(images, output="features") + self.model(
                    images, output="features"
                )
            found = self.model(batch.views[1], key, output="features")
            error = self.projection(found - target).float().square().mean(dim=1)
            poison = torch.nan if self.training and key.step + 1 == SKIPPED else 1
            losses = poison * error / (1 + self.scalar.weight[0, 0])
            ones = torch.ones_like(losses)
            return vitscale.Scores(losses, None, {"error": error, "one": ones}, {"n": ones.sum()})

        def after_step(self, step, sums):
            for parameter in self.scalar.parameters():
                parameter += 1
            self.seen = self.seen + sums["n"].long()

    return Taught


def train(ranks, objective, *calls):
    def rank():
        return [vitscale.train(settings=flags, objective=objective) for flags in calls]

    return run_ranks(ranks, rank)[0]


@pytest.mark.parametrize(
    ("stage", "sections"),
    [
        ("zero2", {"torch_autocast": {"enabled": True}}),
        ("zero3", {}),
        slow("zero0", {}),
        slow("zero2", {"zero_optimization": {"reduce_scatter": False}}),
        slow("zero3_offload", {}),
        slow("zero2_bf16", {}),
    ],
    ids=str,
)
def test_state_and_averages_follow_their_rules_and_are_resumed(
    stage, sections, train_shards, few_val_shards, tmp_path
):
    flags = EVERY_STEP | {"data.val": few_val_shards, "eval.every": 2, "train.micro_batch_size": 3}
    flags["ds_config"] = shipped_with(stage, tmp_path, **sections)
    whole, parts = (tiny_flags(train_shards, tmp_path / name, flags) for name in ("whole", "parts"))
    run, stopped, resumed = train(2, define(), whole, parts | {"train.stop_at": 2}, parts)
    assert (run.ending, stopped.ending, resumed.ending) == ("finished", "stopped", "finished")
    assert_same_run(resumed.folder, run.folder)

    saved = {step: saved_tensors(run.folder, step) for step in saved_steps(run.folder)}
    assert [each["weights/scalar.weight"].item() for each in saved.values()] == [1, 2, 2, 3]
    assert [each["buffer/seen"].item() for each in saved.values()] == [12, 24, 24, 36]
    assert saved[1]["weights/projection.weight"].equal(saved[4]["weights/projection.weight"])
    assert not saved[1]["weights/model.blocks.0.mlp.fc1.weight"].equal(
        saved[2]["weights/model.blocks.0.mlp.fc1.weight"]
    )
    for step, momentum in (2, 2 / 8), (SKIPPED, 1), (4, 4 / 8):
        for name in (name for name in saved[step] if name.startswith("weights/teacher.")):
            student = saved[step][name.replace("teacher", "model")]
            expected = momentum * saved[step - 1][name] + (1 - momentum) * student
            torch.testing.assert_close(saved[step][name], expected, rtol=0, atol=1e-6)

    assert column(run.folder, "one") == [1] * 4
    assert column(run.folder, "val_one") == [1, 1]
    first = metrics(run.folder, "error")[0]
    assert first["error"] == first["loss"]
    best = min(metrics(run.folder, "val_error"), key=lambda line: line["val_error"])
    status = json.loads(succeed("status", run.folder, "--json"))
    assert (status["best_step"], status["best_score"]) == (best["step"], best["val_error"])
    assert run.metrics["val_error"] == column(run.folder, "val_error")[-1]
    assert "val_error" in succeed("compare", run.folder, resumed.folder)


def test_mistakes_that_would_be_silent_are_named(train_shards, few_val_shards, tmp_path):
    def rank():
        class Base(vitscale.Objective):
            def score(self, images, batch, key):
                losses = F.cross_entropy(self.model(images, key), batch.labels, reduction="none")
                return self.wrap(losses)

            wrap = staticmethod(vitscale.Scores)

        class Mean(Base):
            wrap = staticmethod(lambda losses: vitscale.Scores(losses.mean()))

        class Clash(Base):
            wrap = staticmethod(lambda losses: vitscale.Scores(losses, metrics={"lr": losses}))

        class Peeking(Base):
            def after_step(self, step, sums):
                self.model.head.weight.norm()

        class Penalty(Base):
            def wrap(self, losses):
                return vitscale.Scores(losses + sum(p.sum() for p in self.model.head.parameters()))

        class Wavering(Base):
            def score(self, images, batch, key):
                losses = super().score(images, batch, key).losses
                return vitscale.Scores(losses, metrics={"late": losses} if key.step else {})

        class Unmixed(Base):
            pass

        class Tied(Base):
            def __init__(self, model, config):
                super().__init__(model, config)
                self.model.blocks[1].mlp.fc1.weight = self.model.blocks[0].mlp.fc1.weight

        class Misnamed(Base):
            best_by = "absent"

        messages = []
        for objective in Mean, Clash, Peeking, Tied, Penalty, Wavering, Unmixed, Misnamed:
            flags = tiny_flags(train_shards, tmp_path / objective.__name__)
            flags["augment.mixup"] = float(objective is Unmixed)
            flags |= {"data.val": str(few_val_shards)} if objective is Misnamed else {}
            with pytest.raises(vitscale.UserError) as refusal:
                vitscale.train(settings=flags, objective=objective)
            messages.append(str(refusal.value))
        return messages

    expected = "a loss for each sample", "metric lr", "vitscale.ema", "is tied to"
    expected += "can't list or freeze", "the same metrics", "mixes_labels", "no metric absent"
    for message, words in zip(run_ranks(1, rank)[0], expected, strict=True):
        assert words in message


OWN = """
import vitscale

SCALE = {scale}  # {comment}


@vitscale.register("own")
class Own(vitscale.Objective):
    def __init__(self, model, config):
        super().__init__(model, config)
        self.register_buffer("seen", model.head.bias.new_zeros(config.log.every))

    def score(self, images, batch, key):
        if self.config.train.seed:
            self.seen += images.mean()
        return vitscale.Scores(SCALE * self.model(images, key).square().mean(dim=1))
"""


def test_what_would_spoil_an_exact_resume_stops_the_run(train_shards, tmp_path):
    def run(ranks, scale, name, flags):
        (tmp_path / "own.py").write_text(OWN.format(scale=scale, comment=flags))
        own = {"plugins": str(tmp_path / "own.py"), "objective.name": "own"}
        flags = tiny_flags(train_shards, tmp_path / name, own | flags)
        return run_ranks(ranks, lambda: vitscale.train(settings=flags).ending)[0]

    with pytest.raises(vitscale.UserError, match="After step 1, seen differs among the ranks"):
        run(2, 1, "unequal", {"train.seed": 1})
    run(1, 1, "run", {"train.stop_at": 2})
    for scale, flags, message in [
        (20, {}, "the code of objective.name"),
        (1, {"log.every": 2}, "no seen of this shape"),
        (1, {"ds_config": "zero2_bf16"}, "precision: fp32 -> bf16"),
    ]:
        with pytest.raises(vitscale.UserError, match=f"(?s){message}.*allow_changes true"):
            run(1, scale, "run", flags)
    assert run(1, 1, "run", {}) == "finished"


def test_it_is_built_on_the_weights_of_init_and_may_have_a_head_of_its_own(
    train_shards, few_val_shards, tmp_path
):
    old = save_small_model(tmp_path / "old")

    class Turned(vitscale.Objective):
        needs_labels = False

        @classmethod
        def spec(cls, config):
            return vitscale.Spec(settings={"model.num_classes": 2})

        def __init__(self, model, config):
            super().__init__(model, config)
            self.anchor = vitscale.frozen(copy.deepcopy(model))
            model.blocks[0].attn.qkv = nn.Sequential(model.blocks[0].attn.qkv)
            self.register_buffer("schedule", torch.zeros(self.total_steps))

        def score(self, images, batch, key):
            turned = key.rand("turn", [len(images)], images.device) < 0.5
            logits = self.model(
                torch.where(turned[:, None, None, None], images.flip(2), images), key
            )
            return vitscale.Scores(F.cross_entropy(logits, turned.long(), reduction="none"), logits)

    flags = {"init": tmp_path / "old", "output": tmp_path / "run", "optim.lr": 0, "data.workers": 0}
    flags |= {"data.train": train_shards, "data.val": few_val_shards}
    (run,) = train(1, Turned, flags | {"train.batch_size": 4, "train.duration": 2})
    saved, qkv = saved_tensors(run.folder, 2), old.blocks[0].attn.qkv.weight
    assert saved["weights/model.blocks.0.attn.qkv.0.weight"].equal(qkv)
    assert saved["weights/anchor.blocks.0.attn.qkv.weight"].equal(qkv)
    assert saved["buffer/schedule"].shape == (2,)
    assert (run.metrics["val_samples"], "val_top1" in run.metrics) == (11, False)


def test_views_come_from_one_decode_and_the_first_is_the_usual_one(train_shards, monkeypatch):
    def batch(objective, shard):
        config = load_config([], tiny_flags(train_shards, "unused", {"objective.name": objective}))
        return TrainBatches(training_set(config), config, shard, views_of=views_of)[0]

    usual, decodes, decode = batch("supervised", BatchShard(0, 1, 12, 1)), [], views.decode_boxes
    monkeypatch.setattr(views, "decode_boxes", lambda *given: decodes.append(1) or decode(*given))
    with registering("taught", define()):
        whole, half = (
            batch("taught", BatchShard(0, 1, 12, 1)),
            batch("taught", BatchShard(1, 2, 6, 1)),
        )
    assert len(decodes) == 12 + 6
    assert whole.pixels.equal(usual.pixels)
    assert whole.views[1].pixels.shape == (12, 8, 8, 3)
    assert whole.views[1].pixels[6:].equal(half.views[1].pixels)


def test_the_planner_counts_what_it_has_never_heard_of():
    with registering("taught", define()):
        config = load_config([], {"objective.name": "taught", "model.attention": "math"})
        objective = create_objective(config.with_model(num_classes=0))
        large, small = torch.rand(2, 3, 32, 32), torch.rand(2, 3, 8, 8)
        batch = vitscale.Batch([large, small], torch.zeros(2).long(), 2)
        with FlopCounterMode(display=False) as counter:
            objective(batch, vitscale.RandomKey(0, 0, 0)).losses.sum().backward()
        assert 2 * run_flops(config) == pytest.approx(counter.get_total_flops(), rel=1e-3)
        assert trace_of(config).averaged == sum(map(torch.numel, objective.model.parameters()))


def test_an_objective_that_needs_data_is_planned_as_its_model_with_a_warning(caplog):
    class Choosy(vitscale.Objective):
        def score(self, images, batch, key):
            return vitscale.Scores(self.model(images)[:, batch.labels.max().item()])

    with registering("choosy", Choosy):
        flops = run_flops(load_config([], {"objective.name": "choosy"}))
    assert "can't be traced" in caplog.text
    assert flops == pytest.approx(run_flops(load_config([], {"model.pool": "mean"})), rel=0.1)


def test_a_module_that_a_method_would_hide_is_refused_by_name():
    class Clashing(vitscale.Objective):
        def __init__(self, model, config):
            super().__init__(model, config)
            self.head, self.result = torch.nn.Identity(), torch.nn.Identity()

    with registering("clashing", Clashing), pytest.raises(vitscale.UserError, match="result is"):
        create_objective(load_config([], {"objective.name": "clashing", "model.num_classes": 2}))


@pytest.mark.parametrize(
    ("hook", "replacement"),
    {
        "check": "in spec",
        "classes": "model.num_classes",
        "for_task": "Spec(tasks=",
        "fixed_head": "FixedClasses",
        "fingerprints": "Spec(fingerprints=",
        "views": "Spec(views=",
        "initialise": "Spec(initialise=",
        "collapse": "Spec(collapse=",
        "see_classes": "class_frequencies()",
        "illustrate": "pictures=",
        **dict.fromkeys(["previews", "preview", "couple"], "prepare("),
        **dict.fromkeys(["frozen", "unsaved"], "vitscale.frozen("),
        **dict.fromkeys(["averaged", "momentum"], "vitscale.ema("),
        **dict.fromkeys(["treatment", "treatment_schedule"], "param_options("),
    }.items(),
)
def test_a_hook_of_release_0_1_fails_at_once_and_names_its_replacement(hook, replacement):
    with pytest.raises(vitscale.UserError, match=f"Mine.{hook} .*{re.escape(replacement)}"):
        type("Mine", (vitscale.Objective,), {hook: classmethod(lambda cls, config: None)})


def test_a_loss_over_the_global_batch_and_two_averages_keep_the_layout_promise(forked_check):
    class Ranked(vitscale.Objective):
        """Each sample's weight is its rank in the global batch, which no sum could give."""

        def __init__(self, model, config):
            super().__init__(model, config)
            self.quick, self.slow = vitscale.ema(model, 0.0), vitscale.ema(model, 1.0)

        def prepare(self, micro_batches, ranks):
            own = [self.model(batch.images, key)[:, 0] for batch, key in micro_batches]
            everyones = ranks.gather(torch.cat(own))
            if not isinstance(everyones, FakeTensor):
                assert len(everyones) == ranks.sum(torch.tensor(sum(map(len, own)))) == 12
                for logits, (_, key) in zip(own, micro_batches, strict=True):
                    assert everyones[key.first :][: len(logits)].equal(logits)
            return [(logits[:, None] > everyones).float().mean(dim=1) for logits in own]

        def score(self, images, batch, key):
            losses = F.cross_entropy(self.model(images, key), batch.labels, reduction="none")
            if not isinstance(images, FakeTensor):
                assert self.quick.head.bias.allclose(self.model.head.bias, atol=1e-7)
                assert not self.slow.head.bias.any()
            return vitscale.Scores(losses * batch.prepared if self.training else losses)

    assert vitscale.check_plugin(objective=Ranked, stages=[3]) < 1e-4
