"""How many rows a residual branch computes under drop path, for the model and the planner."""

import math
from functools import cache

GROUP = 8  # positions are shuffled in groups of this many, and then sampled systematically
_MOST_PADDING = 1.1


@cache
def most_kept(count: int, keep: float) -> int:
    """The most samples that a branch keeps of any micro-batch of `count` in a global batch."""

    def of_groups(groups: int) -> int:
        return math.ceil(groups * GROUP * keep - 1e-9)

    def starting_at(offset: int) -> int:
        head = min(count, -offset % GROUP)
        whole, tail = divmod(count - head, GROUP)
        # A part of a group may hold all that the group keeps.
        by_parts = of_groups(whole) + min(head, of_groups(1)) + min(tail, of_groups(1))
        return min(by_parts, of_groups(whole + bool(head) + bool(tail)))

    return min(count, max(starting_at(count * i % GROUP) for i in range(GROUP)))


def padded_rows(count: int, keep: float, compiled: bool, static: bool) -> int:
    """A branch computes its kept samples, and padding up to this many rows.

    One that keeps nothing still runs, since under ZeRO every rank must produce every gradient.
    The compiler would build another graph for a single row, and is faster with a fixed number.
    """
    bound = most_kept(count, keep)
    is_fixed = static or (compiled and bound <= _MOST_PADDING * count * keep)
    return max(bound if is_fixed else 0, 2 if compiled else 1)
