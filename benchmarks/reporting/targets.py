"""The ratios that vitscale aims for, each against a peer from the same group of cases."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

from reporting.rows import Row, groups, matching, speed_ratios

_NO_DROP_PATH = {"B/16": 1.05, "L/16": 1.02, "H/14": 1.02}
_DROP_PATH = {"B/16": 1.2, "L/16": 1.6, "H/14": 2.0}
# By level: timm's setting that it is held against, the most memory and the least speed.
_RECOMPUTATION = {"cheap": ("none", 0.65, 0.97), "mlp": ("none", 0.4, 0.88), "full": ("full", 1, 1)}
_BARE_LOOP = 0.95


@dataclass(frozen=True)
class Ratio:
    what: str
    subject: str
    values: list[float]
    target: float | None
    at_most: bool = False

    @property
    def is_met(self) -> bool:
        margin = median(self.values) - (self.target or 0)
        return margin <= 0 if self.at_most else margin >= 0


def ratios(results: Row) -> list[Ratio]:
    """Those whose two sides were both measured."""
    return [ratio for ratio in _all(results) if ratio.values]


def _all(results: Row) -> Iterator[Ratio]:
    for kind, what, targets in (
        ("passes", "Speed, no drop path", _NO_DROP_PATH),
        ("drop_path", "Speed, DeiT III's drop path", _DROP_PATH),
    ):
        for model, rows in groups(results, kind):
            yield Ratio(
                what, model, speed_ratios(*_sides(rows, "none", "none")), targets.get(model)
            )

    for level, (timms, memory, speed) in _RECOMPUTATION.items():
        peer = "timm's checkpointing" if timms == "full" else "no checkpointing"
        sides = [(m, _sides(rows, level, timms)) for m, rows in groups(results, "passes")]
        for model, (ours, peers) in sides:
            least = [min(row["activation_bytes"] for row in side) for side in (ours, peers) if side]
            shares = [least[0] / least[1]] if len(least) == 2 else []
            yield Ratio(f"Activations, `{level}` against {peer}", model, shares, memory, True)
        for model, (ours, peers) in sides:
            yield Ratio(f"Speed, `{level}` against {peer}", model, speed_ratios(ours, peers), speed)

    for model, rows in groups(results, "overhead"):
        ours, bare = (matching(rows, library=name) for name in ("vitscale", "bare loop"))
        what = "Whole step, against a bare DeepSpeed loop"
        yield Ratio(what, model, speed_ratios(ours, bare), _BARE_LOOP)


def _sides(rows: list[Row], ours: str, timms: str) -> tuple[list[Row], list[Row]]:
    return (
        matching(rows, library="vitscale", recompute=ours, attention="auto"),
        matching(rows, library="timm", recompute=timms),
    )
