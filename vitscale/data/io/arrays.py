"""Arrays with a number for each sample, read in parts so that billions take no memory."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

_ROWS_AT_A_TIME = 2**20


class Joined:
    """Several arrays read as one, with no copy. It takes a slice or an array of indices."""

    def __init__(self, parts: Sequence[np.ndarray]) -> None:
        self._parts, self.dtype = parts, parts[0].dtype
        self._starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, rows: Any) -> np.ndarray:
        if isinstance(rows, slice):
            rows = range(len(self))[rows]
            if rows.step == 1:
                pairs = zip(self._parts, self._starts, strict=False)
                return np.concatenate(
                    [p[max(0, rows.start - at) : max(0, rows.stop - at)] for p, at in pairs]
                )
            rows = np.arange(rows.start, rows.stop, rows.step)
        rows = np.asarray(rows)
        values, owners = np.empty(rows.shape, self.dtype), np.digitize(rows, self._starts) - 1
        for number, (part, start) in enumerate(zip(self._parts, self._starts, strict=False)):
            values[owners == number] = part[rows[owners == number] - start]
        return values


def joined_if_known(parts: Sequence[np.ndarray | None]) -> Any:
    """Return the parts as one array, or None if any is None."""
    known = [part for part in parts if part is not None]
    return Joined(known) if len(known) == len(parts) else None


def in_parts(values: np.ndarray) -> Iterator[np.ndarray]:
    return (values[n : n + _ROWS_AT_A_TIME] for n in range(0, len(values), _ROWS_AT_A_TIME))
