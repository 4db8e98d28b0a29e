"""Drop path, chosen on the host so that the dropped samples are never computed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_GROUP = 8
_STREAM = 1  # sets these draws apart from others that are keyed by the seed and the step


class DropKey(NamedTuple):
    """Where a micro-batch stands in a run. Its drop-path choices depend on nothing else."""

    seed: int
    step: int
    first: int  # the position of its first sample in the global batch


class Kept(NamedTuple):
    """The samples that one residual branch computes."""

    rows: Tensor  # (kept,) int64
    scale: Tensor  # (kept,) 1 / keep, or 0 for a row that is only padding


def keep_mask(key: DropKey, count: int, keep: np.ndarray) -> np.ndarray:
    """(branches, count) booleans, for branches that keep the shares `keep`.

    Systematic sampling over positions shuffled in small groups: each sample is kept with exactly
    that probability, and any run of positions, so any rank, keeps nearly the same number.
    """
    first_group, skip = divmod(key.first, _GROUP)
    groups = np.arange(first_group, first_group + -(-(skip + count) // _GROUP))

    bits = np.random.PCG64([_STREAM, key.seed, key.step])
    rng = np.random.Generator(bits)
    offset = rng.random((len(keep), 1))
    bits.advance(first_group * len(keep) * _GROUP)  # past the draws of the groups before ours
    within_group = rng.random((len(groups), len(keep), _GROUP)).argsort()

    shuffled = (groups[:, None, None] * _GROUP + within_group).transpose(1, 0, 2)
    q = shuffled.reshape(len(keep), -1)[:, skip : skip + count]
    return np.floor(offset + (q + 1) * keep[:, None]) > np.floor(offset + q * keep[:, None])


def choose_kept(
    rates: Sequence[float], count: int, key: DropKey | None, device: torch.device, at_least: int
) -> list[Kept | None]:
    """For each branch, which of `count` samples it computes; None where its rate is 0."""
    if not any(rates):
        return [None] * len(rates)
    key = key or DropKey(int(torch.randint(2**62, (), device="cpu")), 0, 0)
    keep = 1 - np.asarray(rates)
    mask = keep_mask(key, count, keep)

    kept_counts = mask.sum(axis=1)
    sizes = np.maximum(kept_counts, at_least)
    slots = np.arange(sizes.max())
    used = slots < sizes[:, None]
    rows = np.argsort(~mask, axis=1, kind="stable")[:, slots % count]  # the kept ones first
    scales = ((slots < kept_counts[:, None]) / keep[:, None]).astype(np.float32)

    def upload(values: np.ndarray) -> list[Tensor]:
        # One pinned copy for all branches: a pageable one would make the host wait for the GPU.
        host = torch.from_numpy(values[used])
        whole = (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)
        # Copies, because the compiler would specialise on a view's offset.
        return torch.ops.aten.split_with_sizes_copy(whole, sizes.tolist())

    branches = zip(rates, upload(rows), upload(scales), strict=True)
    return [Kept(rows, scale) if rate else None for rate, rows, scale in branches]


def select(x: Tensor, kept: Kept | None) -> Tensor:
    """(batch, tokens, width) -> (kept, tokens, width)"""
    return x if kept is None else x.index_select(0, kept.rows)


def add_back(x: Tensor, update: Tensor, kept: Kept | None) -> Tensor:
    """Add a branch's `update` to the rows of `x` that it was computed from."""
    if kept is None:
        return x + update
    update = (update * kept.scale[:, None, None]).to(x.dtype)
    # Not index_add, which would save `update` for the backward pass only to know its shape.
    return x.scatter_add(0, kept.rows[:, None, None].expand_as(update), update)
