"""The learning rate, the phases and the recurring events, each a pure function of the step."""

import math
from dataclasses import dataclass

from vitscale.config import Config, OptimConfig
from vitscale.config.duration import to_seconds, to_steps
from vitscale.config.phases import Phase, phase_at, phases_of

_USUAL_TIMESCALE = 10_000  # big_vision's


@dataclass(frozen=True)
class Schedule:
    optim: OptimConfig
    steps_per_epoch: int
    total: int
    warmup: int
    cooldown: int
    phases: list[Phase]
    milestones: set[int]

    @classmethod
    def of(cls, config: Config, steps_per_epoch: int) -> "Schedule":
        train, total = config.train, to_steps(config.train.duration, steps_per_epoch)
        warmup, cooldown, *milestones = (
            to_steps(length, steps_per_epoch, total)
            for length in (train.warmup, train.cooldown, *config.checkpoint.milestones)
        )
        if cooldown and config.optim.is_open_ended:  # A longer run can branch only from there.
            milestones.append(total - cooldown)
        phases = phases_of(config, steps_per_epoch)
        return cls(config.optim, steps_per_epoch, total, warmup, cooldown, phases, set(milestones))

    @property
    def cooldown_start(self) -> int:
        return self.total - self.cooldown

    def lr(self, done: int) -> float:
        """Return the learning rate of the update that follows `done` steps."""
        lr, final = self._before_cooling(done), self.optim.final_lr
        if done <= self.cooldown_start:
            return lr
        return final + (lr - final) * (self.total - done) / self.cooldown

    def phase(self, done: int) -> Phase:
        return phase_at(self.phases, done)

    def is_due(self, every: int | str | None, step: int) -> bool:
        """Return whether an event that recurs, and also happens at the end, follows this step."""
        return step == self.total or self.recurs_at(every, step)

    def recurs_at(self, every: int | str | None, step: int) -> bool:
        if every is None or to_seconds(every):  # Clocks differ, so the ranks vote on timed events.
            return False
        return step % to_steps(every, self.steps_per_epoch, self.total) == 0

    def _before_cooling(self, done: int) -> float:
        optim, peak, final = self.optim, self.optim.lr, self.optim.final_lr
        if done < self.warmup:
            return peak * (done + 1) / self.warmup
        if optim.schedule == "rsqrt":
            timescale = optim.timescale or self.warmup or _USUAL_TIMESCALE
            elapsed = (done - self.warmup) / to_steps(timescale, self.steps_per_epoch)
            return peak / math.sqrt(1 + elapsed)
        progress = (done - self.warmup) / (self.total - self.warmup)
        falls = (to_steps(at, self.steps_per_epoch, self.total) for at in optim.steps_at)
        left = {
            "step": 0.1 ** sum(done >= step for step in falls),
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "poly": (1 - progress) ** 0.9,
            "constant": 1,
        }[optim.schedule]
        return final + (peak - final) * left
