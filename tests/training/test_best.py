"""Which weights are the best, and ending early."""

import json

import pytest
import torch

from tests.support.commands import evaluate, refusal, succeed
from tests.support.peers import plain_run
from tests.support.runs import (
    column,
    last_step,
    objective_with_random_head,
    saved_tensors,
    tiny_config,
    train,
)
from vitscale import UserError, load_model
from vitscale.training.spec import make_spec


@pytest.mark.parametrize(("lr", "kind"), [(0.1, "ema"), (1e-3, "val")])
def test_the_best_weights_evaluate_to_the_score_that_status_gives(lr, kind, val_shards, tmp_path):
    flags = {"data.val": str(val_shards), "eval.every": 3, "eval.best_by": "loss"}
    train(1, tiny_config(val_shards, tmp_path, flags | {"optim.ema": 0.7, "optim.lr": lr}))
    status = json.loads(succeed("status", tmp_path, "--json"))
    lowest = min(column(tmp_path, "val_loss") + column(tmp_path, "ema_loss"))
    assert lowest == min(column(tmp_path, f"{kind}_loss"))
    assert (status["best_score"], status["best_is_ema"]) == (lowest, kind == "ema")
    found = evaluate(1, "--init", f"{tmp_path}:best", "--data.val", val_shards)
    assert found["val_loss"] == pytest.approx(lowest)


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
    torch.testing.assert_close(load_model(f"{run}:best").state_dict(), expected)


def test_a_metric_that_the_run_lacks_is_refused_with_those_that_it_has(train_shards, tmp_path):
    flags = {"data.val": str(train_shards), "eval.best_by": "map"}
    with pytest.raises(UserError, match=r"no metric map.* mean_class_top1"):
        make_spec(tiny_config(train_shards, flags=flags), 1, on_gpu=False)
    assert "no run folder" in refusal("predict", f"{tmp_path}:best", tmp_path)


def test_the_average_warms_up_as_tensorflows_does_across_a_resume(train_shards, tmp_path):
    flags = {"optim.ema": 0.45, "optim.ema_warmup": True}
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
