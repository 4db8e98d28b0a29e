"""Detect divergence from skipped steps, a rising loss or collapsed features, and end the run."""

import logging
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from vitscale.config.duration import to_steps
from vitscale.engine.world import World
from vitscale.errors import Failure, UserError
from vitscale.objectives import Objective
from vitscale.objectives.markers import averaged_modules
from vitscale.objectives.spec import spec_of
from vitscale.store.atomic import set_aside
from vitscale.store.run_folder import Divergence, RunFolder
from vitscale.training.loss_level import LossLevel
from vitscale.training.spec import RunSpec
from vitscale.weights.card import Change
from vitscale.weights.checkpoint import Checkpoint, Health, checkpoint_path, read_headers
from vitscale.weights.tensor_files import not_finite, read_mapped

log = logging.getLogger(__name__)

_WINDOW_IN_STREAKS = 5  # Skips are counted over this many times train.max_skipped steps.
_FINAL_STREAK = 5  # A run fails if it ends with this many skips in a row.
# A spike is a loss this far above its moving mean, both in standard deviations and as a fraction.
_DEVIATIONS, _LEAST_RISE = 8, 0.2
_HORIZON, _LEAST_SEEN = 50, 10  # steps
_SHORTEST_PATIENCE = 500  # steps, if train.max_spike is a percentage
# A change of these settings leaves the loss comparable with the loss before it.
_KEEPING_THE_LOSS = "optim.", "train.duration", "train.warmup", "train.cooldown", "train.seed"
_GROSS_RISE = 2  # the fraction, while too few losses are seen to know their deviation


class Diverged(Failure):
    """The run has diverged. The text is only the symptom: `ending_if_diverged` adds the fix."""

    verb = "diverged"
    way_out = ""


class Relapsed(Diverged):
    way_out = " If this is meant, add --train.max_spike null."


class Collapsed(Relapsed):
    verb = "collapsed"


class Monitor:
    """Watches each step, and raises Diverged. All ranks see the same figures, so they agree."""

    def __init__(
        self,
        level: LossLevel,
        max_skipped: int,
        max_spike: int | None = None,
        warmup: int = 0,
        find_collapse: Callable[[Mapping[str, float]], str | None] = lambda _: None,
    ) -> None:
        self.health = level.health
        self.wants_diagnosis = False
        self._level = level
        self._max_skipped = max_skipped
        self._max_spike = max_spike
        self._warmup = warmup
        self._find_collapse = find_collapse

    @classmethod
    def of(
        cls, spec: RunSpec, objective: Objective, health: Health, changes: Sequence[Change]
    ) -> Self:
        """Return the monitor of a run that goes on with `health`, after those changes."""
        config, schedule = spec.config, spec.schedule
        has_moving_targets = bool(averaged_modules(objective))
        level = LossLevel(health, objective.untrained_loss, bool(config.init), has_moving_targets)
        if steps := config.train.max_spike:
            least = _SHORTEST_PATIENCE if "%" in str(steps) else 0
            steps = max(least, to_steps(steps, schedule.steps_per_epoch, schedule.total))
        monitor = cls(
            level,
            config.train.max_skipped,
            int(steps or 0),
            schedule.warmup,
            spec_of(config).collapse,
        )
        names = [change.name for change in changes]
        if any(not name.startswith(_KEEPING_THE_LOSS) for name in names):
            monitor.expect_another_loss(is_comparable=not any("objective" in n for n in names))
        return monitor

    def note_step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Judge a step that was not skipped, by its loss and the objective's own metrics."""
        health, patience = self.health, self._max_spike or math.inf
        if math.isfinite(metrics["loss"]):
            self._level.note(step, metrics["loss"])
        sign = self._find_collapse(metrics)
        health.collapsed_steps = health.collapsed_steps + 1 if sign else health.collapsed_steps // 2
        health.collapse = sign or health.collapse
        if health.high_since and step - health.high_since >= patience:
            raise Relapsed(
                f"{self._level.in_words}, and stayed high since step {health.high_since:,}"
            )
        # A new network gives all images nearly the same features, until the warm-up parts them.
        if min(health.collapsed_steps, step - self._warmup) >= patience:
            raise Collapsed(f"{health.collapse}, for {health.collapsed_steps:,} steps")

    def note_skip(self, step: int) -> None:
        """Count a skipped step, and raise Diverged if there are too many."""
        log.warning("Step %d was skipped: its gradient is not finite.", step)
        health, window = self.health, _WINDOW_IN_STREAKS * self._max_skipped
        health.skipped_steps += 1
        health.recent_skips = [*(s for s in health.recent_skips if s > step - window), step]
        if (streak := self._streak(step)) >= self._max_skipped:
            raise _skipped(f"{streak} steps in a row", step)
        if 2 * len(health.recent_skips) > window:
            raise _skipped(f"{len(health.recent_skips)} of the last {window} steps", step)
        self.wants_diagnosis |= streak == 1

    def note_loss(self, step: int, loss: float) -> bool:
        """Update the loss's moving mean, and return whether a spike begins at this step."""
        health = self.health
        if not math.isfinite(loss):
            return False
        rise = loss - health.loss_mean
        usual = max(_DEVIATIONS * health.loss_variance**0.5, _LEAST_RISE * abs(health.loss_mean))
        if health.losses_seen < _LEAST_SEEN:
            is_known = step > _LEAST_SEEN and health.loss_mean
            usual = _GROSS_RISE * abs(health.loss_mean) if is_known else math.inf
        # The mean stands still in a spike, or a loss that stays high would come to look normal.
        if health.spike_since is not None:
            if rise <= usual / 2:
                log.info("The loss has come back from its spike at step %d.", health.spike_since)
            elif step - health.spike_since >= _HORIZON and not health.is_high:
                health.losses_seen = 0  # It has found a new level, which has lost little.
            else:
                return False
            health.spike_since = None
        elif rise > usual:
            health.spike_since, self.wants_diagnosis = step, True
            log.warning(
                "The loss has spiked at step %d, from about %.4g to %.4g. The checkpoints from "
                "before that are kept until it comes back.",
                step,
                health.loss_mean,
                loss,
            )
            return True
        health.losses_seen += 1
        weight = 1 / min(health.losses_seen, _HORIZON)
        health.loss_mean += weight * rise
        health.loss_variance = (1 - weight) * (health.loss_variance + weight * rise**2)
        return False

    def expect_another_loss(self, is_comparable: bool = True) -> None:
        """Learn the loss's level afresh, as when the resolution or the objective changes."""
        health = self.health
        if not is_comparable:
            health.loss_mean, health.losses_seen, health.spike_since = 0, 0, None
            health.recent_losses, health.first_loss, health.lowest_loss = [], None, None
            health.is_high, health.high_since, health.collapsed_steps = False, None, 0
        elif health.spike_since is None:
            health.losses_seen = 0
            self._level.expect_another_level()

    def check_end(self, step: int) -> None:
        """Raise Diverged if the run must not count as finished at its last step."""
        if 2 * self.health.skipped_steps > step:
            raise _skipped(f"{self.health.skipped_steps:,} of all its steps", step)
        if (streak := self._streak(step)) >= _FINAL_STREAK:
            raise _skipped(f"{streak} steps in a row", step)
        if self._max_spike and self._level.ends_high(step):
            raise Relapsed(f"{self._level.in_words} at its end")
        if self._max_spike and self.health.collapsed_steps >= _HORIZON:
            raise Collapsed(
                f"{self.health.collapse}, in its last {self.health.collapsed_steps:,} steps"
            )

    def _streak(self, step: int) -> int:
        skips = self.health.recent_skips[::-1]
        return sum(skipped == step - back for back, skipped in enumerate(skips))


def _skipped(which: str, step: int) -> Diverged:
    return Diverged(f"{which}, up to step {step:,}, had non-finite gradients")


@contextmanager
def ending_if_diverged(
    folder: RunFolder, world: World, branched_from: str | None, finish_saving: Callable[[], None]
) -> Iterator[None]:
    """Turn Diverged into a Failure that names the checkpoint to go back to, and record it."""

    def record(symptom: Diverged) -> str:
        if healthy := _last_healthy(folder.checkpoints) or branched_from:
            fix = (
                f"Go back to the last healthy checkpoint: --checkpoint.branch_from "
                f"{shlex.quote(str(healthy))} --checkpoint.allow_changes true, with a lower "
                "optim.lr and a new --output."
            )
        else:
            fix = (
                "It has no healthy checkpoint. Start again in a new --output, with a lower "
                "optim.lr or a longer train.warmup, and check data.mean and data.std."
            )
        message = f"The run has {symptom.verb}: {symptom}. {fix}{symptom.way_out}"
        set_aside("diverged", (folder.model, folder.ema_model))
        Divergence(message=message).write(folder.divergence)
        return message

    try:
        yield
    except Diverged as error:
        symptom = error
        with suppress(Diverged):
            finish_saving()  # The save in flight may be the last healthy one.
        raise Failure(world.on_first(lambda: record(symptom))) from None


def _last_healthy(folder: Path) -> Path | None:
    """Return the newest checkpoint whose header is healthy and whose weights are finite."""
    for step, header in reversed(read_headers(folder, aloud=False).items()):
        checkpoint = Checkpoint(checkpoint_path(folder, step), header)
        weights = ({name: read_mapped(checkpoint, "weights", name)} for name in header.shapes)
        with suppress(UserError):
            if header.is_healthy and not any(map(not_finite, weights)):
                return checkpoint.path
    return None
