"""What happens at which step. All of it is a pure function of the step."""

import math
from dataclasses import dataclass

from vitscale.config import Config, OptimConfig
from vitscale.config.duration import to_seconds, to_steps


@dataclass(frozen=True)
class Schedule:
    optim: OptimConfig
    steps_per_epoch: int
    total: int
    warmup: int

    @classmethod
    def of(cls, config: Config, steps_per_epoch: int) -> "Schedule":
        total = to_steps(config.train.duration, steps_per_epoch)
        warmup = to_steps(config.train.warmup, steps_per_epoch, total)
        return cls(config.optim, steps_per_epoch, total, warmup)

    def lr(self, done: int) -> float:
        """The rate of the update that follows `done` steps."""
        peak, final = self.optim.lr, self.optim.final_lr
        if done < self.warmup:
            return peak * (done + 1) / self.warmup
        progress = (done - self.warmup) / (self.total - self.warmup)
        left = {
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "constant": 1,
        }[self.optim.schedule]
        return final + (peak - final) * left

    def is_due(self, every: int | str | None, step: int) -> bool:
        """Whether something that recurs, and also happens at the end, follows this step."""
        if step == self.total:
            return True
        if every is None or to_seconds(every):  # clocks differ, so the ranks must agree on those
            return False
        return step % to_steps(every, self.steps_per_epoch, self.total) == 0
