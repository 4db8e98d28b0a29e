"""Reading the rows of a results file."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import Any

Row = dict[str, Any]

_MODEL_ORDER = ("B/16", "L/16", "H/14")


def groups(results: Row, *kinds: str) -> Iterator[tuple[str, list[Row]]]:
    """Each group's subject and rows, with the models from small to large."""
    chosen = [group for group in results["groups"] if group["kind"] in kinds]
    rank = {name: number for number, name in enumerate(_MODEL_ORDER)}
    for group in sorted(chosen, key=lambda group: rank.get(group["subject"], 0)):
        yield group["subject"], group["rows"]


def matching(rows: Iterable[Row], **fields: object) -> list[Row]:
    return [row for row in rows if "failure" not in row and fields.items() <= row.items()]


def rate(row: Row) -> float:
    return median(row["images_per_s"])


def speed_ratios(ours: Sequence[Row], peers: Sequence[Row]) -> list[float]:
    """Round by round, between the fastest variant of each side. Empty if either has none."""
    if not (ours and peers):
        return []
    first, second = (max(rows, key=rate)["images_per_s"] for rows in (ours, peers))
    return [a / b for a, b in zip(first, second, strict=True)]


def label(row: Row) -> str:
    """Of a forward-and-backward case."""
    compiled = {"no": "eager", "by block": "compiled", "whole": "compiled whole"}[row["compiled"]]
    words = [row["library"], compiled]
    if row["recompute"] != "none":
        words.append(row["recompute"] if row["library"] == "vitscale" else "checkpointing")
    if row["attention"] != "auto":
        words.append(f"{row['attention']} attention")
    return ", ".join(words)


def with_spread(values: Sequence[float], digits: int | None = None) -> str:
    """The median, then the lowest and the highest."""
    if digits is None:
        digits = 0 if median(values) >= 100 else 3 if median(values) < 0.5 else 2
    middle, low, high = (f"{f(values):,.{digits}f}" for f in (median, min, max))
    return f"{middle} ({low} to {high})" if len(values) > 1 else middle


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    padded = [[*line, *[""] * (len(header) - len(line))] for line in lines]
    rows = [header, ["---"] * len(header), *padded]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)
