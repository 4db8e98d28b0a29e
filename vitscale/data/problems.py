"""Problems with a data set, each naming the shard and the key where it was found."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from vitscale.errors import UserError

log = logging.getLogger(__name__)

_SHOWN = 5


class Problem(NamedTuple):
    message: str  # With a shard, this continues "KEY in SHARD" or "The shard SHARD".
    shard: str | None = None
    key: str | None = None
    stops_training: bool = True

    def __str__(self) -> str:
        if self.shard is None:
            return self.message
        subject = "The shard" if self.key is None else f"{printable(self.key)} in"
        return f"{subject} {self.shard} {self.message}"


def printable(name: str) -> str:
    """Return the name, escaped if it holds control characters or bytes that aren't UTF-8."""
    return name if name.isprintable() else repr(name)


def any_fatal(problems: Sequence[Problem]) -> bool:
    return any(problem.stops_training for problem in problems)


def refuse(problems: Sequence[Problem]) -> None:
    """Raise a UserError if any of the problems stops training."""
    if fatal := [problem for problem in problems if problem.stops_training]:
        raise UserError("\n".join(first_few(fatal)))


def log_remarks(notes: Sequence[str], warnings: Sequence[Problem]) -> None:
    for note in notes:
        log.info("%s", note)
    for warning in first_few(warnings):
        log.warning("%s", warning)


def first_few(problems: Sequence[Problem]) -> list[str]:
    lines = list(map(str, problems[:_SHOWN]))
    if more := len(problems) - len(lines):
        lines.append(f"There are {more:,} more. `vitscale check` lists them all.")
    return lines
