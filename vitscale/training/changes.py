"""Check that a resumed run is still the experiment that its checkpoint belongs to."""

import json
import logging
import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from vitscale.config import Config, dotted_settings
from vitscale.config.free import free_settings
from vitscale.config.loading import to_sections
from vitscale.config.plugins import declared_settings, objective_class
from vitscale.errors import UserError
from vitscale.store.run_folder import RunFolder
from vitscale.training.schedule import Schedule
from vitscale.training.spec import RunSpec
from vitscale.weights.card import Change
from vitscale.weights.checkpoint import Checkpoint, Header
from vitscale.weights.sources import listed

log = logging.getLogger(__name__)

# Under a constant or rsqrt schedule, these may bear only on the steps that are still to come.
_FUTURE_ONLY = (
    "train.duration",
    "train.cooldown",
    "optim.final_lr",
    "train.early_sizes_until",
    "train.patch_dropout_until",
)
_LEAST_JUMP = 0.01  # the smallest relative change of the learning rate that is reported


def changed_settings(checkpoint: Checkpoint, config: Config) -> dict[str, tuple[Any, Any]]:
    """Return the checkpoint's value and the config's, for each setting in which they differ."""
    then, now = checkpoint.header.all_settings, dotted_settings(config)
    # If a user's plug-in has gained a setting since, the run is taken to have had its default.
    declared = {name: setting.field.default for name, setting in declared_settings().items()}
    then = json.loads(to_json(declared, serialize_unknown=True)) | then
    return {name: (then.get(name), new) for name, new in now.items() if new != then.get(name)}


def continued_schedule(checkpoint: Checkpoint, spec: RunSpec) -> Schedule:
    """Return the schedule to go on with.

    A warm-up that is given in percent keeps its steps when an open-ended run is made longer.
    """
    then, now, warmup = _schedule_of(checkpoint), spec.schedule, spec.config.train.warmup
    is_same_fraction = "%" in str(warmup) and warmup == checkpoint.header.settings["train.warmup"]
    is_pinned = is_same_fraction and then.optim.is_open_ended and now.optim.is_open_ended
    return replace(now, warmup=then.warmup) if is_pinned else now


def learned_changes(checkpoint: Checkpoint, spec: RunSpec) -> list[Change]:
    """Return the changes of the settings and of the data that affect what is learned."""
    header, free = checkpoint.header, free_settings(spec.config)
    found = {
        n: pair for n, pair in changed_settings(checkpoint, spec.config).items() if n not in free
    }
    found |= _changed_data(header, spec) | _changed_classes(header, spec)
    inputs = ((name, header.inputs.get(name, now), now) for name, now in spec.inputs.items())
    found |= {name: (then, now) for name, then, now in inputs if then != now}
    return [Change(step=header.step, name=n, before=b, after=a) for n, (b, a) in found.items()]


def _changed_data(header: Header, spec: RunSpec) -> dict[str, tuple[str, str]]:
    """Return the sets whose samples or order have changed. Sharding and file names don't count."""
    found = {}
    for split, now in spec.fingerprints.items():
        then, old, new = header.data.get(split, now), header.files.get(split, []), spec.files[split]
        is_sharded_alike = [count for _, count, _ in old] == [count for _, count, _ in new]
        if then != now or (is_sharded_alike and [f[2] for f in old] != [f[2] for f in new]):
            found[f"data.{split}"] = then, (now + _changed_files(old, new) if old else now)
    return found


def _changed_files(old: list[tuple[str, int, str]], new: list[tuple[str, int, str]]) -> str:
    before, after = ({name for name, *_ in files} for files in (old, new))
    altered = {name for name, *_ in set(new) - set(old)} & before
    kinds = {"added": after - before, "gone": before - after, "replaced or relabelled": altered}
    return "".join(f"; {kind}: {listed(names)}" for kind, names in kinds.items() if names)


def _changed_classes(header: Header, spec: RunSpec) -> dict[str, tuple[str, str]]:
    """Return the first class that has taken another's name. A wholly new name is no change."""
    old, new = header.card.class_names or [], spec.class_names or []
    names = set(old)
    for number, (before, after) in enumerate(zip(old, new, strict=False)):
        if before != after and after in names:
            return {f"class {number} of the class list": (repr(before), repr(after))}
    return {}


def check_changes(checkpoint: Checkpoint, spec: RunSpec, unknown: Collection[str] = ()) -> None:
    """Refuse a run that differs from its checkpoint, unless checkpoint.allow_changes is set.

    `unknown` names the values that can't be known yet, and so aren't compared.
    """
    header, step = checkpoint.header, checkpoint.header.step
    then, now = _schedule_of(checkpoint), continued_schedule(checkpoint, spec)
    is_open_ended = then.optim.is_open_ended and now.optim.is_open_ended
    is_open_ended &= then.total == now.total or not objective_class(spec.config).follows_length
    obstacles = list(_changes_of_the_past(then, now, step)) if is_open_ended else []
    ignored = set(unknown)
    if is_open_ended and not obstacles:
        ignored.update(_FUTURE_ONLY)
    found = [change for change in learned_changes(checkpoint, spec) if change.name not in ignored]
    if found:
        changes = [f"  {change.name}: {change.before} -> {change.after}" for change in found]
        obstacles += _possible_causes({change.name for change in found}, header, spec)
        title = f"The run differs from its checkpoint {checkpoint.path}:"
        listing = "\n".join([title, *changes, *_jump(then, now, step), *obstacles])
        if not spec.config.checkpoint.allow_changes:
            raise UserError(
                f"{listing}\nIf that is meant, add --checkpoint.allow_changes true. "
                "For a new experiment, change --output."
            )
        log.warning("%s", listing)
    names = zip(header.card.class_names or (), spec.class_names or (), strict=False)
    if renamed := next(((old, new) for old, new in names if old != new), None):
        log.warning("Classes have other names than in the checkpoint: %r is now %r.", *renamed)
    if step > now.total:
        raise UserError(
            f"The checkpoint {checkpoint.path} is past the run's {now.total:,} steps. "
            "Raise train.duration."
        )
    if now.warmup != spec.schedule.warmup:
        log.info("The warm-up keeps its length of %d steps.", now.warmup)


def _possible_causes(changed: set[str], header: Header, spec: RunSpec) -> Iterator[str]:
    """Yield explanations for changes that the user may not have meant."""
    then, now = header.presets.recipes, spec.config.origins.presets.recipes
    if then is not None and now is not None and then != now:
        yield (
            f"The shipped recipes were {', '.join(then) or 'none'}, "
            f"and are now {', '.join(now) or 'none'}."
        )
    for split, samples in spec.sets.items():
        yield from samples.notes if f"data.{split}" in changed else ()
    teacher = getattr(spec.config.objective, "teacher", None)
    if "objective.teacher" in changed and RunFolder(Path(str(teacher))).ema_model.exists():
        yield f"For the teacher's own weights, not their average, name {teacher}/model."


def _schedule_of(checkpoint: Checkpoint) -> Schedule:
    header = checkpoint.header
    config = Config.parse(to_sections(header.all_settings))
    schedule = Schedule.of(config, header.train_samples // config.train.batch_size)
    return schedule if header.warmup is None else replace(schedule, warmup=header.warmup)


def _changes_of_the_past(then: Schedule, now: Schedule, step: int) -> Iterator[str]:
    """Yield the ways in which the steps so far would have differed under the new length."""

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
    before, after = (schedule.lr(min(step, schedule.total - 1)) for schedule in (then, now))
    if not math.isclose(before, after, rel_tol=_LEAST_JUMP):
        yield f"After step {step:,} the learning rate jumps from {before:.3g} to {after:.3g}."
