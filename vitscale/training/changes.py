"""Whether a run is still the experiment that its checkpoint belongs to."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vitscale.config import Config, dotted_settings
from vitscale.config.free import is_free
from vitscale.config.recipe_files import to_sections
from vitscale.errors import UserError
from vitscale.training.plan import Plan
from vitscale.training.schedule import Schedule
from vitscale.weights.checkpoint import Checkpoint

log = logging.getLogger(__name__)

# Under a constant or rsqrt schedule, these may bear only on the steps that are still to come.
_OF_THE_FUTURE = (
    *("train.duration", "train.cooldown", "optim.final_lr"),
    *("train.early_sizes_until", "train.patch_dropout_until"),
)
_LEAST_JUMP = 0.01


def changed_settings(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    """By dotted name, the value then and now."""
    then, now = checkpoint.header.all_settings, dotted_settings(config)
    return {name: (then[name], value) for name, value in now.items() if value != then[name]}


def continued_schedule(checkpoint: Checkpoint, plan: Plan) -> Schedule:
    """A warm-up that is given in percent keeps its steps when an open-ended run is made longer."""
    then, now, warmup = _schedule_of(checkpoint), plan.schedule, plan.config.train.warmup
    is_same_fraction = "%" in str(warmup) and warmup == checkpoint.header.settings["train.warmup"]
    is_pinned = is_same_fraction and then.optim.is_open_ended and now.optim.is_open_ended
    return replace(now, warmup=then.warmup) if is_pinned else now


def check_changes(checkpoint: Checkpoint, plan: Plan) -> None:
    header, step = checkpoint.header, checkpoint.header.step
    then, now = _schedule_of(checkpoint), continued_schedule(checkpoint, plan)
    is_open_ended = then.optim.is_open_ended and now.optim.is_open_ended
    obstacles = list(_changes_of_the_past(then, now, step)) if is_open_ended else []
    free = _OF_THE_FUTURE if is_open_ended and not obstacles else ()
    changes = [
        f"  {name}: {before} -> {after}"
        for name, (before, after) in changed_settings(checkpoint, plan.config).items()
        if not is_free(name) and name not in free
    ]
    changes += [
        f"  data.{split}: {header.data[split]} -> {fingerprint}"
        for split, fingerprint in plan.fingerprints.items()
        if header.data.get(split, fingerprint) != fingerprint
    ]
    if changes:
        title = f"The run differs from its checkpoint {checkpoint.path}:"
        listing = "\n".join([title, *changes, *_jump(then, now, step), *obstacles])
        if not plan.config.checkpoint.allow_changes:
            raise UserError(
                f"{listing}\nIf that is meant, add --checkpoint.allow_changes true. "
                "For a new experiment, change --output."
            )
        log.warning("%s", listing)
    if step > now.total:
        raise UserError(
            f"The checkpoint {checkpoint.path} is past the run's {now.total:,} steps. "
            "Raise train.duration."
        )
    if now.warmup != plan.schedule.warmup:
        log.info("The warm-up keeps its length of %d steps.", now.warmup)


def _schedule_of(checkpoint: Checkpoint) -> Schedule:
    header = checkpoint.header
    config = Config.parse(to_sections(header.all_settings))
    schedule = Schedule.of(config, header.train_samples // config.train.batch_size)
    return schedule if header.warmup is None else replace(schedule, warmup=header.warmup)


def _changes_of_the_past(then: Schedule, now: Schedule, step: int) -> Iterator[str]:
    """Why the steps so far would have gone otherwise under the new length."""

    def so_far(schedule: Schedule) -> list[tuple[int, str]]:
        return [(p.steps.start, p.words) for p in schedule.phases if p.steps.start < step]

    def ending(schedule: Schedule) -> tuple[float, ...]:
        return schedule.total, schedule.cooldown, schedule.optim.final_lr

    if ending(then) != ending(now):
        if step > then.cooldown_start:
            yield (
                f"The checkpoint has cooled down since step {then.cooldown_start:,}. Branch from "
                "that step's, with --checkpoint.branch_from."
            )
        elif step > now.cooldown_start and now.cooldown:
            yield (
                "The cool-down would begin before this step. A train.duration of "
                f"{step + now.cooldown} and a train.cooldown of {now.cooldown} begin it here."
            )
    if so_far(then) != so_far(now):
        yield "The resolution or the patch dropout would have changed at other steps."


def _jump(then: Schedule, now: Schedule, step: int) -> Iterator[str]:
    before, after = (each.lr(min(step, each.total - 1)) for each in (then, now))
    if not math.isclose(before, after, rel_tol=_LEAST_JUMP):
        yield f"After step {step:,} the learning rate jumps from {before:.3g} to {after:.3g}."
