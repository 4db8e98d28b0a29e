"""Parse lengths of training that are given in steps, epochs, percent or time."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

_PATTERN = re.compile(r"(\d+(?:\.\d+)?(?:e\+?\d{1,2})?) *(.*)")
_EXAMPLES = {"": "1000 (steps)", "ep": "90ep (epochs)", "%": "5% (of the run)", "min": "30min"}
_SECONDS = {"s": 1, "min": 60, "h": 3600}
_LONGEST_RANGE = 1000


def _split(duration: int | str) -> tuple[float, str]:
    match = _PATTERN.fullmatch(str(duration).strip().lower())
    return (float(match[1]), match[2]) if match else (0, "unreadable")


def _in_units(*units: str, allow_zero: bool = False) -> BeforeValidator:
    def check(value: Any) -> int | str:
        amount, unit = _split(value)
        if unit not in units or (unit == "" and not amount.is_integer()):
            forms = " or ".join(_EXAMPLES[unit] for unit in units if unit in _EXAMPLES)
            raise ValueError(f"{value!r} is not a length. Write it as {forms}.")
        if amount == 0 and not allow_zero:
            raise ValueError("It must be more than 0.")
        return f"{amount:.10g}{unit}" if unit else int(amount)

    return BeforeValidator(check)


def _check_range(value: Any) -> str:
    span = str(value).replace(" ", "")
    if not re.fullmatch(r"[1-9]\d{0,11}(-\d{1,12})?", span) or not steps_in(span):
        raise ValueError(f"{value!r} is not a step or a range of steps. Write it as 20 or 20-22.")
    if len(steps_in(span)) > _LONGEST_RANGE:
        raise ValueError(f"Choose at most {_LONGEST_RANGE} steps: a trace is held in memory.")
    return span


Length = Annotated[int | str, _in_units("", "ep")]
Warmup = Annotated[int | str, _in_units("", "ep", "%", allow_zero=True)]
Interval = Annotated[int | str, _in_units("", "ep", "%")]
Period = Annotated[int | str, _in_units("", "ep", "%", *_SECONDS)]
Time = Annotated[str, _in_units(*_SECONDS)]
StepRange = Annotated[str, BeforeValidator(_check_range)]


def steps_in(span: str) -> range:
    """Return the steps of a span such as 20 or 20-22, with both ends included."""
    first, _, last = span.partition("-")
    return range(int(first), int(last or first) + 1)


def to_seconds(duration: int | str) -> float | None:
    """Return a length of time in seconds, or None for a length in any other unit."""
    amount, unit = _split(duration)
    return amount * _SECONDS[unit] if unit in _SECONDS else None


def to_steps(duration: int | str, steps_per_epoch: int, total_steps: int = 0) -> int:
    """Return the nearest whole number of steps. A length above 0 gives at least 1."""
    amount, unit = _split(duration)
    steps = amount * {"": 1, "ep": steps_per_epoch, "%": total_steps / 100}[unit]
    return max(1, round(steps)) if amount else 0
