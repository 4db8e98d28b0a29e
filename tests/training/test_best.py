"""Which weights are the best, and ending early."""

import json

import pytest
import torch

from tests.support.commands import evaluate, refusal, succeed
from tests.support.peers import plain_run
from tests.support.runs import (
    column,
    last_step,
    metrics,
    objective_with_random_head,
    saved_steps,
    saved_tensors,
    tiny_config,
    train,
)
from tests.support.shards import write_noise
from vitscale import UserError, load_model
from vitscale.training.spec import make_spec


def best_step(run):
    return json.loads(succeed("status", run, "--json"))["best_step"]


@pytest.mark.parametrize(("lr", "kind"), [(0.1, "ema"), (1e-3, "val")])
def test_the_best_weights_evaluate_to_the_score_that_status_gives(lr, kind, val_shards, tmp_path):
    flags = {"data.val": str(val_shards), "eval.every": 3, "eval.best_by": "loss"}
    flags |= {"eval.seen": "val", "optim.ema_warmup": False}
    train(1, tiny_config(val_shards, tmp_path, flags | {"optim.ema": 0.7, "optim.lr": lr}))
    status = json.loads(succeed("status", tmp_path, "--json"))
    lowest = min(column(tmp_path, "val_loss") + column(tmp_path, "ema_loss"))
    assert lowest == min(column(tmp_path, f"{kind}_loss"))
    assert (status["best_score"], status["best_is_ema"]) == (lowest, kind == "ema")
    found = evaluate(1, "--init", f"{tmp_path}:best", "--data.val", val_shards)
    assert found["val_loss"] == pytest.approx(lowest)

    last = min(column(tmp_path, "val_loss")[-1], column(tmp_path, "ema_loss")[-1])
    found = evaluate(1, "--init", tmp_path, "--data.val", val_shards)
    assert found["val_loss"] == pytest.approx(last)
    succeed("export", tmp_path, tmp_path / "out", "--format", "timm")
    assert "some that it was trained on" in (tmp_path / "out" / "README.md").read_text()


def test_a_run_ends_when_its_metric_stops_improving_wherever_it_was_stopped(
    train_shards, few_val_shards, tmp_path
):
    flags = {"eval.sets": f"other={few_val_shards}", "eval.best_by": "loss/other"}
    flags |= {"eval.every": 1, "eval.patience": 3, "train.duration": 100, "optim.lr": 0.02}
    config = tiny_config(train_shards, tmp_path / "unbroken", flags)
    losses = column(unbroken := train(1, config), "val_loss/other")
    waited = [step - losses.index(min(losses[: step + 1])) for step in range(len(losses))]
    end = last_step(unbroken)
    assert waited.index(3) + 1 == end < 100

    train(2, tiny_config(train_shards, tmp_path / "run", flags | {"train.stop_at": end - 1}))
    for _ in "resumed", "asked again":
        run = train(1, tiny_config(train_shards, tmp_path / "run", flags))
        assert last_step(run) == end
    status = json.loads(succeed("status", run, "--json"))
    assert (status["state"], status["best_step"]) == ("FINISHED", end - 3)
    expected = {name[14:]: t for name, t in saved_tensors(run, end - 3).items() if name[0] == "w"}
    for source in run, f"{run}:best":
        torch.testing.assert_close(load_model(source).state_dict(), expected)

    flags |= {"checkpoint.branch_from": str(run / "checkpoints" / f"step-{end:08d}")}
    assert last_step(train(1, tiny_config(train_shards, tmp_path / "branch", flags))) > end


@pytest.mark.parametrize("change", ["metric", "data.val", "eval.sets"])
def test_a_score_is_compared_only_with_those_of_its_metric_and_set(
    change, train_shards, val_shards, few_val_shards, tmp_path
):
    """The loss on the training images is far lower than on any others."""
    first, second = {
        "metric": ({"data.val": few_val_shards}, {"eval.best_by": "top1"}),
        "data.val": ({"data.val": train_shards}, {"data.val": val_shards}),
        "eval.sets": ({"eval.sets": f"held={train_shards}"}, {"eval.sets": f"held={val_shards}"}),
    }[change]
    name, metric = ("held", "loss/held") if change == "eval.sets" else ("val", "loss")
    flags = {"eval.best_by": metric, "eval.seen": name, "eval.every": 5}
    flags |= {} if change == "metric" else {"eval.patience": 3}
    flags |= {"train.duration": 45, "checkpoint.keep": 1, "checkpoint.allow_changes": True}
    flags |= {n: str(value) for n, value in first.items()}
    train(1, tiny_config(train_shards, tmp_path, flags | {"train.stop_at": 30}))
    earlier = best_step(tmp_path)
    train(1, tiny_config(train_shards, tmp_path, flags | {n: str(v) for n, v in second.items()}))
    assert (earlier in saved_steps(tmp_path), last_step(tmp_path)) == (True, 45)
    if change != "metric":
        later = [line for line in metrics(tmp_path, f"val_{metric}") if line["step"] > 30]
        assert best_step(tmp_path) == min(later, key=lambda line: line[f"val_{metric}"])["step"]


def test_only_finished_or_named_weights_are_handed_on(train_shards, few_val_shards, tmp_path):
    flags = {"data.val": str(few_val_shards), "eval.every": 2, "train.stop_at": 4}
    run = train(1, tiny_config(train_shards, tmp_path / "run", flags))
    newest = run / "checkpoints" / "step-00000004"
    message = refusal("export", run, tmp_path / "out", "--format", "timm")
    assert ("step 4 of 10" in message, message.split()[-1]) == (True, str(newest))
    succeed("export", newest, tmp_path / "out", "--format", "timm")
    for own in {"init": str(run)}, {"objective.name": "distill", "objective.teacher": str(run)}:
        with pytest.raises(UserError, match="has not finished"):
            make_spec(tiny_config(train_shards, flags=own), 1, on_gpu=False).check_data()

    (newest / "checkpoint.json").write_text("cut")
    with pytest.raises(UserError, match="may be the best"):
        load_model(f"{run}:best")


def test_a_test_split_chooses_no_weights(tmp_path):
    names = [f"{split}/{'ab'[n % 2]}/{n}.png" for split in ("train", "test") for n in range(12)]
    write_noise(photos := tmp_path / "photos", names)
    flags = {"data.val": str(photos), "train.duration": 4}
    run = train(1, tiny_config(photos, tmp_path / "run", flags))
    assert "has no best checkpoint" in refusal("predict", f"{run}:best", photos)
    succeed("export", run, tmp_path / "out", "--format", "timm")
    assert "12 test images" in (tmp_path / "out" / "README.md").read_text()
    with pytest.raises(UserError, match="is no test"):
        make_spec(tiny_config(photos, flags=flags | {"eval.best_by": "loss"}), 1, on_gpu=False)


def test_a_metric_that_the_run_lacks_is_refused_with_those_that_it_has(train_shards, tmp_path):
    flags = {"data.val": str(train_shards), "eval.best_by": "map"}
    with pytest.raises(UserError, match=r"no metric map.* mean_class_top1"):
        make_spec(tiny_config(train_shards, flags=flags), 1, on_gpu=False)
    flags |= {"objective.name": "mae", "model.num_classes": 0, "eval.best_by": "los"}
    with pytest.raises(UserError, match=r"no metric los.* loss"):
        make_spec(tiny_config(train_shards, flags=flags), 1, on_gpu=False)
    assert "no run folder" in refusal("predict", f"{tmp_path}:best", tmp_path)


def test_the_average_warms_up_as_tensorflows_does_across_a_resume(train_shards, tmp_path):
    flags = {"optim.ema": 0.45}
    train(1, tiny_config(train_shards, tmp_path, flags | {"train.stop_at": 3}))
    train(1, config := tiny_config(train_shards, tmp_path, flags))
    torch.manual_seed(0)
    expected, steps = objective_with_random_head(config).model.state_dict(), iter(range(1, 11))

    def after_step(model, _):
        decay = min(0.45, (1 + (step := next(steps))) / (10 + step))
        for name, parameter in model.state_dict().items():
            expected[name].mul_(decay).add_((1 - decay) * parameter)

    plain_run(config, after_step=after_step)
    torch.testing.assert_close(
        load_model(tmp_path, ema=True).state_dict(), expected, atol=2e-5, rtol=0
    )
