import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_inverse_sqrt_schedule, get_wsd_schedule

from vitscale import UserError
from vitscale.config import load_config
from vitscale.training.schedule import Schedule


def schedule(shape="cosine", **more):
    flags = {"optim.lr": 1, "optim.final_lr": 0.2, "optim.schedule": shape}
    config = load_config([], flags | {"train.duration": "3ep", "train.warmup": "1ep"} | more)
    return Schedule.of(config, steps_per_epoch=4)


@pytest.mark.parametrize(
    ("shape", "decay"),
    [("cosine", [1, 0.88284, 0.6, 0.31716]), ("linear", [1, 0.8, 0.6, 0.4]), ("constant", [1] * 4)],
)
def test_warm_up_then_decay(shape, decay):
    rates = [schedule(shape).lr(done) for done in range(12)]
    assert rates[:4] == [0.25, 0.5, 0.75, 1]
    assert rates[4::2] == pytest.approx(decay, abs=1e-5)


@pytest.mark.parametrize(("every", "steps"), [(5, [5, 10, 12]), ("1ep", [4, 8, 12]), (None, [12])])
def test_what_recurs_also_happens_at_the_end(every, steps):
    assert [step for step in range(1, 13) if schedule().is_due(every, step)] == steps


def rates_of(scheduler, **settings):
    (rate,) = scheduler(torch.optim.SGD([torch.zeros(1)], lr=1), **settings).lr_lambdas
    return [rate(done) for done in range(4, 12)]


def test_steps_are_those_of_torch():
    ours = schedule("step", **{"optim.steps_at": "50%,2ep,11", "optim.final_lr": 0})
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs, expected = torch.optim.lr_scheduler.MultiStepLR(optimizer, [6, 8, 11]), []
    for _ in range(12):
        expected += theirs.get_last_lr()
        optimizer.step()
        theirs.step()
    assert [ours.lr(done) for done in range(4, 12)] == pytest.approx(expected[4:])


@pytest.mark.parametrize("timescale", [None, 9])
def test_rsqrt_is_that_of_transformers(timescale):
    ours = schedule("rsqrt", **{"optim.timescale": timescale})
    expected = rates_of(get_inverse_sqrt_schedule, num_warmup_steps=4, timescale=timescale)
    assert [ours.lr(done) for done in range(4, 12)] == pytest.approx(expected)


def test_a_constant_with_a_cool_down_is_that_of_transformers():
    ours = schedule("constant", **{"train.cooldown": "25%"})
    lengths = {"num_warmup_steps": 4, "num_decay_steps": 3, "num_training_steps": 12}
    expected = rates_of(get_wsd_schedule, **lengths, decay_type="linear", min_lr_ratio=0.2)
    assert [ours.lr(done) for done in range(4, 12)] == pytest.approx(expected)


@given(st.sampled_from(["cosine", "linear", "constant", "rsqrt"]), st.integers(1, 8))
def test_a_cool_down_begins_without_a_jump_and_ends_at_the_final_rate(shape, length):
    plain, cooled = schedule(shape), schedule(shape, **{"train.cooldown": length})
    rates = [cooled.lr(done) for done in range(13)]
    assert rates[: 13 - length] == [plain.lr(done) for done in range(13 - length)]
    assert rates[4:] == sorted(rates[4:], reverse=True)
    assert rates[12] == 0.2


@pytest.mark.parametrize(
    ("flags", "phases"),
    [
        ({"train.early_sizes": "8 16x24"}, {0: "8 px", 4: "16x24 px", 8: "32 px"}),
        ({"train.early_sizes": 16, "train.early_sizes_until": "2ep"}, {0: "16 px", 8: "32 px"}),
        (
            {
                "train.early_sizes": 16,
                "model.patch_dropout": 0.5,
                "train.patch_dropout_until": "75%",
            },
            {0: "16 px, patch dropout 0.5", 6: "32 px, patch dropout 0.5", 9: "32 px"},
        ),
    ],
    ids=str,
)
def test_phases(flags, phases):
    assert {phase.steps.start: phase.words for phase in schedule(**flags).phases} == phases


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"train.early_sizes": "8 48"}, "48 px, which exceeds the final size"),
        ({"train.early_sizes": 15}, "no multiple of the patch"),
        ({"train.early_sizes": "8 16", "train.early_sizes_until": 3}, "an end for each"),
        ({"train.early_sizes": "8 16", "train.early_sizes_until": "2ep 5"}, "They must rise"),
        ({"train.early_sizes": 8, "train.early_sizes_until": "100%"}, "come before"),
        ({"train.patch_dropout_until": 3}, "needs a model.patch_dropout"),
    ],
    ids=str,
)
def test_phases_that_cannot_be_meant(flags, message):
    with pytest.raises(UserError, match=message):
        schedule(**flags)
