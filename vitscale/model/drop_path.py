"""Drop path, chosen on the host so that the dropped samples are never computed."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitscale.rng import DROP_PATH_STREAM, RandomKey, uniform, upload

GROUP = 8  # Positions are shuffled in groups of this many, and then sampled systematically.
_MOST_PADDING = 1.1  # A compiled branch has a fixed size if that takes at most this factor of rows.


@cache
def most_kept(count: int, keep: float) -> int:
    """Return the most samples that a branch can keep of any micro-batch of `count`."""

    def kept_in_groups(groups: int) -> int:
        return math.ceil(groups * GROUP * keep - 1e-9)

    def starting_at(offset: int) -> int:
        head = min(count, -offset % GROUP)
        whole, tail = divmod(count - head, GROUP)
        # A part of a group may hold all that the group keeps.
        by_parts = (
            kept_in_groups(whole) + min(head, kept_in_groups(1)) + min(tail, kept_in_groups(1))
        )
        return min(by_parts, kept_in_groups(whole + bool(head) + bool(tail)))

    return min(count, max(starting_at(count * i % GROUP) for i in range(GROUP)))


def padded_rows(count: int, keep: float, compiled: bool, static: bool) -> int:
    """Return the number of rows to which a branch pads its kept samples.

    A branch that keeps nothing still runs, since under ZeRO every rank must produce every gradient.
    The compiler would build another graph for a single row, and is faster with a fixed number.
    """
    bound = most_kept(count, keep)
    is_fixed = static or (compiled and bound <= _MOST_PADDING * count * keep)
    return max(bound if is_fixed else 0, 2 if compiled else 1)


class Kept(NamedTuple):
    """The samples that one residual branch computes."""

    rows: Tensor  # (kept,) int64: each kept sample's row in the micro-batch
    scale: Tensor  # (kept,) 1 / keep, or 0 for a row that is only padding
    slots: Tensor  # (batch,) int64: each row's index among the kept, or -1


def keep_mask(key: RandomKey, count: int, keep: np.ndarray) -> np.ndarray:
    """Return (branches, count) booleans, for branches that keep the fractions `keep`.

    This is systematic sampling over positions that are shuffled in small groups. Each sample is
    kept with exactly that probability, and every rank keeps nearly the same number.
    """
    branches, (first_group, skip) = len(keep), divmod(key.first, GROUP)
    groups = np.arange(first_group, first_group + -(-(skip + count) // GROUP))

    offset = uniform(DROP_PATH_STREAM, key, 0, (branches, 1))
    drawn_before = branches * (1 + first_group * GROUP)
    draws = uniform(DROP_PATH_STREAM, key, drawn_before, (len(groups), branches, GROUP))

    shuffled = (groups[:, None, None] * GROUP + draws.argsort()).transpose(1, 0, 2)
    q = shuffled.reshape(branches, -1)[:, skip : skip + count]
    return np.floor(offset + (q + 1) * keep[:, None]) > np.floor(offset + q * keep[:, None])


def choose_kept(
    rates: Sequence[float],
    count: int,
    key: RandomKey,
    device: torch.device,
    compiled: bool,
    static: bool = False,  # every call must give the same shapes, whatever the padding costs
) -> list[Kept | None]:
    """Choose which of `count` samples each branch computes. A branch with rate 0 gets None."""
    keep = 1 - np.asarray(rates)
    mask = keep_mask(key, count, keep)
    kept_counts = mask.sum(axis=1)
    least = {k: padded_rows(count, k, compiled, static) for k in set(keep.tolist())}
    sizes = np.maximum(kept_counts, [least[k] for k in keep.tolist()])
    indices = np.arange(sizes.max())
    used = indices < sizes[:, None]

    def split(values: np.ndarray, sizes: list[int]) -> list[Tensor]:
        # Upload once for all branches. Then copy, as the compiler specialises on a view's offset.
        return torch.ops.aten.split_with_sizes_copy(upload(values, device), sizes)

    kept_first = np.argsort(~mask, axis=1, kind="stable")[:, indices % count]
    weights = ((indices < kept_counts[:, None]) / keep[:, None]).astype(np.float32)
    rows, scales = (split(values[used], sizes.tolist()) for values in (kept_first, weights))
    slots = split(np.where(mask, mask.cumsum(axis=1) - 1, -1).ravel(), [count] * len(rates))
    # Rates that rise with depth share one graph too, though each block's size may be fixed.
    if compiled and (len(least) > 1 or any(n < most_kept(count, k) for k, n in least.items())):
        # With the first step's count as the hint, a resumed run could sum in another order.
        usual = max(2, round(count * float(keep.mean())))
        for tensor in *rows, *scales:
            torch._dynamo.mark_dynamic(tensor, 0, hint_override=usual)
    branches = zip(rates, rows, scales, slots, strict=True)
    return [Kept(*kept) if rate else None for rate, *kept in branches]


def select(x: Tensor, kept: Kept | None) -> Tensor:
    """Take the kept rows: (batch, tokens, width) -> (kept, tokens, width)."""
    return x if kept is None else _Select.apply(x, kept.rows, kept.slots)


def weigh(update: Tensor, kept: Kept | None, dtype: torch.dtype) -> Tensor:
    """Scale a branch's output by 1 / keep, and cast it to the residual stream's type."""
    return (update if kept is None else update * kept.scale[:, None, None]).to(dtype)


def spread(update: Tensor, kept: Kept | None) -> Tensor:
    """Spread (kept, tokens, width) to (batch, tokens, width), with zeros in the dropped rows."""
    return update if kept is None else _Spread.apply(update, kept.rows, kept.slots)


def select_sum(x: Tensor, update: Tensor, earlier: Kept | None, kept: Kept | None) -> Tensor:
    """Return `select(x + spread(update, earlier), kept)` with no pass over the whole batch."""
    if earlier is None or kept is None:
        return select(x + spread(update, earlier), kept)
    return select(x, kept) + _Match.apply(
        update, earlier.slots[kept.rows], kept.slots[earlier.rows]
    )


# These functions only gather, in both directions. Autograd's own gradients would scatter, which
# takes atomic adds and a copy of the whole batch, and which the compiler can't fuse.


class _Select(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(slots)
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _spread(gradient, *ctx.saved_tensors), None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, update: Tensor, rows: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return _spread(update, slots)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, *ctx.saved_tensors), None, None


class _Match(torch.autograd.Function):
    """Move one branch's rows to another's. Padding rows needn't match, as they are weighted 0."""

    @staticmethod
    def forward(ctx: Any, update: Tensor, there: Tensor, back: Tensor) -> Tensor:
        ctx.save_for_backward(back)
        return _spread(update, there)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _spread(gradient, *ctx.saved_tensors), None, None


def _spread(kept: Tensor, slots: Tensor) -> Tensor:
    """Return rows where row i is `kept[slots[i]]`, or zeros where the slot is -1."""
    # Compiled by torch 2.11, a Function that ends in an in-place step has no gradient.
    return kept.index_select(0, slots.clamp(min=0)) * (slots[:, None, None] >= 0)
