import pytest

from vitscale.config import load_config
from vitscale.training.schedule import Schedule


def schedule(shape="cosine"):
    flags = {"optim.lr": 1, "optim.final_lr": 0.2, "optim.schedule": shape}
    config = load_config([], flags | {"train.duration": "3ep", "train.warmup": "1ep"})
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
