"""Detect that a run has lost what it had learned, by a spike or by a loss that creeps up."""

import math
import statistics
from dataclasses import dataclass

from vitscale.weights.checkpoint import Health

_WINDOW, _LATEST = 50, 10  # Steps.
# The loss is high once it has given back a quarter of its gain. Half of it may end the run early.
_HIGH, _VERY_HIGH = 0.25, 0.5
_LEAST_RISE = 0.1  # As a fraction. It is twice that until the loss has fallen by as much.
# An untrained model's loss is taken to be at least this many times a trained one's.
_UNTRAINED_FACTOR = 5
_SPIKE_AT_THE_END = 3  # Steps.


@dataclass(frozen=True)
class LossLevel:
    """Judges the loss by quartiles of the last steps, so that a few bad batches don't count."""

    health: Health
    untrained: float | None = None  # The loss of a model that knows nothing, if that is known.
    is_pretrained: bool = False
    has_moving_targets: bool = False  # Then a healthy loss may rise from 0 to `untrained`.

    def note(self, step: int, loss: float) -> None:
        """Record a step's loss, and update whether the loss is high."""
        health = self.health
        health.recent_losses = recent = [*health.recent_losses, loss][-_WINDOW:]
        if len(recent) < _LATEST:
            return
        lower, median, upper = statistics.quantiles(recent)
        if health.first_loss is None:
            health.first_loss = median
        if health.lowest_loss is None or median < health.lowest_loss:
            health.lowest_loss, health.spread_at_lowest = median, upper - lower
        health.is_high = statistics.median(recent[-_LATEST:]) > self._threshold(_HIGH)
        is_very_high = health.is_high and lower > self._threshold(_VERY_HIGH)
        health.high_since = (health.high_since or step) if is_very_high else None

    def ends_high(self, step: int) -> bool:
        """Return whether a run that ends with this step has lost much of what it had learned."""
        health, recent = self.health, self.health.recent_losses
        if health.lowest_loss is None:
            return False
        in_spike = recent[health.spike_since - step - 1 :] if health.spike_since else []
        is_lasting = len(in_spike) >= _SPIKE_AT_THE_END
        if is_lasting and min(in_spike[-_LATEST:]) > self._threshold(_VERY_HIGH):
            return True
        return health.is_high and statistics.quantiles(recent)[0] > self._threshold(_HIGH)

    def expect_another_level(self) -> None:
        """After a change of the data or the input, allow any loss that is no worse than chance."""
        health = self.health
        if health.lowest_loss is not None and not health.is_high:
            health.lowest_loss = max(health.lowest_loss, self._ceiling(health.lowest_loss))
            health.recent_losses = []

    @property
    def in_words(self) -> str:
        latest = statistics.median(self.health.recent_losses[-_LATEST:])
        return f"the loss has risen from about {self.health.lowest_loss:.4g} to {latest:.4g}"

    def _threshold(self, given_back: float) -> float:
        """Return the loss at which this fraction of the run's gain has been lost."""
        lowest = self.health.lowest_loss or 0.0
        if self.has_moving_targets:
            return math.inf if self.untrained is None else 2 * self.untrained
        ceiling = self._ceiling(lowest)
        gain = ceiling - lowest
        least = _LEAST_RISE * (1 if gain > _LEAST_RISE * abs(ceiling) else 2) * abs(lowest)
        return lowest + max(given_back * gain, least, self.health.spread_at_lowest)

    def _ceiling(self, lowest: float) -> float:
        """Return the loss of an untrained model. Unless it is known, it is the run's first."""
        if self.untrained is not None and lowest <= self.untrained:
            return self.untrained
        first = lowest if self.health.first_loss is None else self.health.first_loss
        is_unknown = self.is_pretrained and self.untrained is None
        return max(first, _UNTRAINED_FACTOR * lowest) if is_unknown else first
