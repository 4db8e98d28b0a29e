"""The order of the samples: a pure function of the seed, the epoch and the position."""

from dataclasses import dataclass

import numpy as np

from vitscale.rng import keyed_seed

_ROUNDS = 8


@dataclass(frozen=True)
class Order:
    """Maps a position in an epoch to a sample. Runs of `run_length` neighbours stay together."""

    samples: int
    batch_size: int
    seed: int
    run_length: int = 1
    repeats: int = 1

    @property
    def steps_per_epoch(self) -> int:
        return self.samples // self.batch_size

    def locate(self, step: int) -> tuple[int, int]:
        """Return a step's epoch, and the position of its first sample within that epoch."""
        epoch, batches_before = divmod(step, self.steps_per_epoch)
        return epoch, batches_before * self.batch_size

    def samples_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return the samples at these positions. Repeats come in pairs: a b a b a b c d ..."""
        if self.repeats == 1:
            return self._shuffled(epoch, positions)
        # With r repeats, it takes r epochs to go through one permutation.
        length = self.steps_per_epoch * self.batch_size
        permutation, epochs_before = divmod(epoch, self.repeats)
        pair, within = np.divmod(epochs_before * length + positions, 2 * self.repeats)
        # If the length is odd, the last sample has no other to alternate with.
        return self._shuffled(permutation, np.minimum(2 * pair + within % 2, length - 1))

    def _shuffled(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        if self.run_length == 1:
            return self._permute(self.samples, epoch, positions)
        # Two runs are dealt alternately, so that mixing partners are not neighbours.
        pair, within = np.divmod(positions, 2 * self.run_length)
        runs = 2 * (self.samples // (2 * self.run_length))
        in_a_run = 2 * pair < runs
        run = self._permute(runs, epoch, (2 * pair + within % 2)[in_a_run])
        indices = positions.astype(np.int64)
        indices[in_a_run] = run * self.run_length + within[in_a_run] // 2
        # Each epoch cuts the runs at different points, and leaves different samples over.
        return (indices + keyed_seed("cut", self.seed, epoch) % self.samples) % self.samples

    def _permute(self, count: int, epoch: int, positions: np.ndarray) -> np.ndarray:
        keys = [np.uint64(keyed_seed("order", self.seed, epoch, i)) for i in range(_ROUNDS)]
        return permute(positions, np.full(len(positions), count), np.array(keys)[:, None])


def permute(positions: np.ndarray, counts: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Map each position into range(count), with its column of keys (rounds, positions or 1).

    A Feistel network permutes up to the next power of four. Values past the count go round again.
    """
    bits = np.frexp(counts - 1)[1]
    half_bits = np.maximum(3, (bits + 1) // 2).astype(np.uint64)  # Fewer bits mix unevenly.
    keys = np.broadcast_to(keys, (len(keys), len(positions)))
    values, pending = positions.astype(np.uint64), np.arange(len(positions))
    while len(pending):
        values[pending] = _feistel(values[pending], keys[:, pending], half_bits[pending])
        pending = pending[values[pending].astype(np.int64) >= counts[pending]]
    return values.astype(np.int64)


def keys_of(seed: int, *numbers: np.ndarray) -> np.ndarray:
    """Return keys for `permute`, with a column for each tuple of these numbers."""
    keys = np.arange(_ROUNDS, dtype=np.uint64)[:, None] + np.uint64(seed)
    for array in numbers:
        keys = _splitmix(_splitmix(keys) + array.astype(np.uint64))
    return keys


def _feistel(values: np.ndarray, keys: np.ndarray, shift: np.ndarray) -> np.ndarray:
    mask = (np.uint64(1) << shift) - np.uint64(1)
    left, right = values >> shift, values & mask
    for key in keys:
        left, right = right, left ^ (_splitmix(right + key) & mask)
    return (left << shift) | right


def _splitmix(x: np.ndarray) -> np.ndarray:
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
