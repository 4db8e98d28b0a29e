"""Telling that a run diverges: skipped updates, loss spikes, and how such a run ends."""

import logging
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from vitscale.engine.world import World
from vitscale.errors import Failure, UserError
from vitscale.files import set_aside
from vitscale.run_folder import Divergence, RunFolder, read_metrics
from vitscale.weights.card import Change
from vitscale.weights.checkpoint import Checkpoint, Health, checkpoint_path, read_headers
from vitscale.weights.tensor_files import not_finite, read_mapped

log = logging.getLogger(__name__)

_WINDOW_IN_STREAKS = 5  # of train.max_skipped
_FINAL_STREAK = 5
# A spike is a loss this far above its moving mean, both in standard deviations and as a fraction.
_DEVIATIONS, _LEAST_RISE = 8, 0.2
_HORIZON, _LEAST_SEEN = 50, 10  # steps
_GROSS_RISE = 2  # the fraction, while too few losses are seen to know their deviation


class Diverged(Failure):
    """Its text is the symptom. `ending_if_diverged` makes the message."""


class Monitor:
    """All ranks give it the same figures, so they come to the same verdict."""

    def __init__(self, health: Health, max_skipped: int) -> None:
        self.health = health
        self.wants_diagnosis = False
        self._max_skipped = max_skipped

    def note_skip(self, step: int) -> None:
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
        """Returns whether a spike begins with it."""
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
            if rise > usual / 2:
                return False
            log.info("The loss has come back from its spike at step %d.", health.spike_since)
            health.spike_since = None
        elif rise > usual:
            health.spike_since, self.wants_diagnosis = step, True
            log.warning(
                "The loss has spiked at step %d, from about %.4g to %.4g. The checkpoints from "
                "before that are kept until it comes back.",
                *(step, health.loss_mean, loss),
            )
            return True
        health.losses_seen += 1
        weight = 1 / min(health.losses_seen, _HORIZON)
        health.loss_mean += weight * rise
        health.loss_variance = (1 - weight) * (health.loss_variance + weight * rise**2)
        return False

    def expect_another_loss(self) -> None:
        """As the resolution or the patch dropout changes."""
        if self.health.spike_since is None:
            self.health.losses_seen = 0

    def check_end(self, step: int) -> None:
        if 2 * self.health.skipped_steps > step:
            raise _skipped(f"{self.health.skipped_steps:,} of all its steps", step)
        if (streak := self._streak(step)) >= _FINAL_STREAK:
            raise _skipped(f"{streak} steps in a row", step)
        if since := self.health.spike_since:
            log.warning("The loss has not come back from its spike at step %d.", since)

    def _streak(self, step: int) -> int:
        skips = self.health.recent_skips[::-1]
        return sum(skipped == step - back for back, skipped in enumerate(skips))


def health_after(checkpoint: Checkpoint, changes: Sequence[Change]) -> Health:
    """Where a change may shift the loss, its deviation is learned afresh."""
    header, health = checkpoint.header, checkpoint.header.health.model_copy(deep=True)
    if not health.loss_mean:  # in format 1
        lines = read_metrics(RunFolder(checkpoint.path.parent.parent).metrics)
        losses = (
            line["loss"] for line in lines if line["step"] <= header.step and line.get("loss")
        )
        health.loss_mean = max(islice(losses, 3), default=0)
    sections = {change.name.partition(".")[0] for change in changes}
    if health.spike_since is None and sections - {"optim", "train"}:
        health.losses_seen = 0
        health.loss_mean *= "objective" not in sections  # another loss has another scale
    return health


def _skipped(which: str, step: int) -> Diverged:
    return Diverged(f"{which}, up to step {step:,}, had non-finite gradients")


@contextmanager
def ending_if_diverged(
    folder: RunFolder, world: World, branched_from: str | None, finish_saving: Callable[[], None]
) -> Iterator[None]:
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
        message = f"The run has diverged: {symptom}. {fix}"
        set_aside("diverged", (folder.model, folder.ema_model))
        Divergence(message=message).write(folder.divergence)
        return message

    try:
        yield
    except Diverged as error:
        symptom = error
        with suppress(Diverged):
            finish_saving()  # the save in flight may be the last healthy one
        raise Failure(world.on_first(lambda: record(symptom))) from None


def _last_healthy(folder: Path) -> Path | None:
    """The weights are looked at too, since format 1 says nothing of its health."""
    for step, header in reversed(read_headers(folder, aloud=False).items()):
        checkpoint = Checkpoint(checkpoint_path(folder, step), header)
        weights = ({name: read_mapped(checkpoint, "weights", name)} for name in header.shapes)
        with suppress(UserError):
            if header.is_healthy and not any(map(not_finite, weights)):
                return checkpoint.path
    return None
