"""The rules for divergence and collapse, on drawn curves. The health experiment has real runs."""

import math

import numpy as np
import pytest

from vitscale.objectives.dino import _collapse
from vitscale.training.health import Collapsed, Monitor, Relapsed
from vitscale.training.loss_level import LossLevel
from vitscale.weights.checkpoint import Health

STEPS, CHANCE = 1500, math.log(10)
DONE = np.arange(STEPS) / STEPS
FALLING = 0.5 + (CHANCE - 0.5) * np.exp(-8 * DONE)


def between(start, end):
    return (start <= DONE) & (end > DONE)


def follow(curve, seed, batch=256, changes=(), signs=None, warmup=0, **level):
    """Each sample's loss is exponential, so a small batch's is noisy and has a long tail."""
    losses = curve * np.random.default_rng(seed).gamma(batch, 1 / batch, STEPS)
    level = LossLevel(Health(), **{"untrained": CHANCE} | level)
    collapse = _collapse if signs else lambda _: None
    monitor = Monitor(level, 20, 100, warmup, collapse)
    for step, loss in enumerate(losses.tolist(), start=1):
        if step / STEPS in changes:
            monitor.expect_another_loss()
        monitor.note_loss(step, loss)
        monitor.note_step(step, {"loss": loss} | (signs(step) if signs else {}))
    monitor.check_end(STEPS)
    return monitor.health


HEALTHY = {
    "falling": (FALLING, {}),
    "flat at chance": (np.full(STEPS, CHANCE), {}),
    "batch 8": (FALLING, {"batch": 8}),
    "batch 8, near 0": (0.01 + np.exp(-20 * DONE), {"batch": 1}),
    "a spike that recovers": (FALLING + 9 * between(0.5, 0.55), {}),
    "a bad last batch": (FALLING + 9 * between(0.999, 1), {}),
    "a hump at the peak rate": (FALLING + 0.5 * np.sin(np.pi * DONE) ** 8, {}),
    "harder data": (FALLING + 1.2 * between(0.6, 1), {"changes": [0.6]}),
    "a tuned model that rises a little": (0.3 + 0.1 * DONE, {"is_pretrained": True}),
    "the same with an unknown loss": (0.3 + 0.1 * DONE, {"is_pretrained": True, "untrained": None}),
    "moving targets": (0.01 + 7 * DONE, {"has_moving_targets": True, "untrained": None}),
}
DIVERGED = {
    "a wreck": (np.where(DONE < 0.5, FALLING, 30), {}),
    "back to chance": (np.where(DONE < 0.5, FALLING, CHANCE), {"batch": 8}),
    "creeping up": (FALLING + 30 * DONE**4, {}),
    "a wreck in the last steps": (FALLING + 9 * between(0.996, 1), {}),
    "a wreck of an unknown loss": (np.where(DONE < 0.5, FALLING, 2), {"untrained": None}),
    "a wreck at a change": (np.where(DONE < 0.6, FALLING, 9), {"changes": [0.6]}),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_passes(name):
    curve, options = HEALTHY[name]
    for seed in range(5):
        assert follow(curve, seed, **options).high_since is None


@pytest.mark.parametrize("name", DIVERGED)
def test_a_diverged_run_fails(name):
    curve, options = DIVERGED[name]
    for seed in range(3):
        with pytest.raises(Relapsed, match="the loss has risen"):
            follow(curve, seed, **options)


def signs(each, of_batch, spread):
    return {"teacher_entropy": each, "prototype_entropy": of_batch, "feature_spread": spread}


@pytest.mark.parametrize(
    ("collapsed", "message"),
    [
        (signs(0.6, 0.6, 0.001), "the same features"),
        (signs(1, 1, 0.5), "uniform"),
        (signs(0, 0.001, 0.5), "one prototype"),
    ],
)
def test_each_kind_of_collapse_fails_unless_the_warm_up_ends_it(collapsed, message):
    def during(start, end):
        return lambda step: collapsed if start <= step < end else signs(0.99, 0.995, 0.3)

    assert not follow(FALLING, 0, signs=during(0, 350), warmup=300).collapsed_steps
    for start, end in (700, 850), (STEPS - 60, STEPS + 1):
        with pytest.raises(Collapsed, match=message):
            follow(FALLING, 0, signs=during(start, end), warmup=300)
