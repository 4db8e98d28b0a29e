"""Divide a run into phases, within which the resolution and the patch dropout are constant."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from vitscale.config.duration import to_steps
from vitscale.config.run import Config
from vitscale.errors import UserError


class Phase(NamedTuple):
    steps: range  # counted as the steps done before each
    config: Config  # with this phase's image size and patch dropout, as if for a whole run

    @property
    def words(self) -> str:
        model = self.config.model
        dropout = f", patch dropout {model.patch_dropout:g}" if model.patch_dropout else ""
        return model.pixels + dropout


def phases_of(config: Config, steps_per_epoch: int) -> list[Phase]:
    train, model = config.train, config.model
    total = to_steps(train.duration, steps_per_epoch)
    stages = len(train.early_sizes) + 1
    ends = [to_steps(end, steps_per_epoch, total) for end in train.early_sizes_until]
    if any(a >= b for a, b in pairwise([*ends, total])):
        raise UserError(
            f"train.early_sizes_until comes to the steps {ends}. They must rise, and come before "
            f"the run's {total:,}."
        )
    ends = ends or [total * number // stages for number in range(1, stages)]
    dropping = to_steps(train.patch_dropout_until or total, steps_per_epoch, total)

    phases = []
    for start, stop in pairwise(sorted({0, *ends, min(dropping, total), total})):
        size = [*train.early_sizes, model.image_size][sum(end <= start for end in ends)]
        dropout = model.patch_dropout if start < dropping else 0.0
        phase_config = last_phase(config).with_model(image_size=size, patch_dropout=dropout)
        phases.append(Phase(range(start, stop), phase_config))
    return phases


def phase_at(phases: Sequence[Phase], done: int) -> Phase:
    """Return the phase of the step that follows `done` steps."""
    return next((phase for phase in phases if done < phase.steps.stop), phases[-1])


def last_phase(config: Config) -> Config:
    """Return the last phase's config. It needs the most memory, so it sets the micro-batch."""
    whole = config.with_model(patch_dropout=0.0) if config.train.patch_dropout_until else config
    return whole.with_train(early_sizes=(), early_sizes_until=(), patch_dropout_until=None)
